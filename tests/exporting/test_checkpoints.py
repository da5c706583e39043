"""`sidevocab export` on what a training script saved."""

import peft
import pytest
import torch
from drafts import exact_pack, peaked_model
from models import masked_tokenizer, save_base, tiny_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import sidevocab
from sidevocab import Pack, Term, cli
from sidevocab.errors import ExportError

TEXT = "we saw apixaban[TRADE]"


def export(folder, *options):
    words = ["export", folder / "tuned", "--model", folder / "base", "--out", folder / "plain"]
    return CliRunner().invoke(cli.app, [*map(str, words), *options], catch_exceptions=False)


def with_trained_packs(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    packs = {"unused": "heparin", "drugs": "apixaban", "tags": Term("[TRADE]", control=True)}
    for name, term in packs.items():
        vocab.load(Pack.from_terms(model, tokenizer, [term]), name, is_trainable=True)
    vocab.use("drugs", "tags")
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight) * weight.requires_grad
    return vocab


@pytest.mark.parametrize("adapter", ["get_peft_model", "add_adapter"])
def test_the_export_has_all_that_was_trained(tokenizer, tmp_path, adapter):
    model = tiny_model("phi", tokenizer)
    save_base(model, tokenizer, tmp_path / "base")
    vocab = with_trained_packs(model, tokenizer)
    vocab.tokenizer.eos_token = "[TRADE]"
    model.generation_config.eos_token_id = end = vocab.tokenizer.eos_token_id
    lora = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["final_layernorm"], init_lora_weights=False
    )
    if adapter == "add_adapter":
        model.add_adapter(lora)
    tuned = peft.get_peft_model(model, lora) if adapter == "get_peft_model" else model
    for weight in tuned.parameters():
        weight.data += 0.01 * weight.requires_grad
    tuned.save_pretrained(tmp_path / "tuned")
    assert "equal to" in export(tmp_path).stdout

    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    plain_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "plain")
    inputs = plain_tokenizer(TEXT, return_tensors="pt")
    assert not hasattr(plain, "sidevocab") and not isinstance(
        plain_tokenizer, type(vocab.tokenizer)
    )
    assert inputs.input_ids[0].tolist() == vocab.tokenizer.encode(TEXT)
    assert plain.generation_config.eos_token_id == plain_tokenizer.eos_token_id == end
    assert not plain.get_input_embeddings().weight[list(vocab.ids("unused"))].any()
    odds = [model(**inputs).logits.softmax(-1) for model in (plain, tuned.eval())]
    torch.testing.assert_close(*odds, atol=1e-5, rtol=0)


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_a_tag_that_two_packs_share_moves_no_other_id(tokenizer, tmp_path, order):
    model = tiny_model("phi", tokenizer)
    save_base(model, tokenizer, tmp_path / "base")
    vocab = sidevocab.wrap(model, tokenizer)
    for name, term in ("a", "heparin"), ("b", "apixaban"):
        vocab.load(Pack.from_terms(model, tokenizer, ["<think>", term]), name)
    vocab.use(*order)
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / "text.txt").write_text("we saw that it is not one day")
    export(tmp_path, "--text", str(tmp_path / "text.txt"))
    text = "<think>heparin and apixaban"
    plain_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "plain")
    assert plain_tokenizer.encode(text) == vocab.tokenizer.encode(text)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="There the base's dtype is kept.")
def test_a_small_update_to_a_bf16_base_is_not_rounded_away(tokenizer, tmp_path):
    model = tiny_model("phi", tokenizer).bfloat16()
    save_base(model, tokenizer, tmp_path / "base")
    with_trained_packs(model.float(), tokenizer)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    layer = model.model.layers[0].self_attn.q_proj
    layer.lora_B.default.weight.data += 1e-4
    tuned.save_pretrained(tmp_path / "tuned")
    export(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    update = plain.model.layers[0].self_attn.q_proj.weight - layer.weight
    torch.testing.assert_close(update, layer.get_delta_weight("default"), atol=1e-7, rtol=0)


def test_the_command_takes_a_dtype(tokenizer, tmp_path):
    model = tiny_model("phi", tokenizer).bfloat16()
    save_base(model, tokenizer, tmp_path / "base")
    Pack.from_terms(model, tokenizer, ["apixaban"]).save_pretrained(tmp_path / "tuned")
    assert "equal to" in export(tmp_path, "--dtype", "float32").stdout
    assert "in bfloat16" in export(tmp_path, "--dtype", "bfloat16", "--overwrite").stdout


def test_a_sentence_encoder_is_exported_as_one(tmp_path):
    tokenizer = masked_tokenizer()
    save_base(tiny_model("bert", tokenizer, auto=AutoModel), tokenizer, tmp_path / "base")
    encoder = SentenceTransformer(str(tmp_path / "base"), device="cpu", local_files_only=True)
    encoder[1].pooling_mode = "max"
    with_trained_packs(encoder, encoder.tokenizer)
    encoder.save(str(tmp_path / "tuned"))
    export(tmp_path)
    plain = SentenceTransformer(str(tmp_path / "plain"), device="cpu", local_files_only=True)
    assert plain.encode(TEXT) == pytest.approx(encoder.encode(TEXT), abs=1e-5)


def test_a_learned_prompt_is_never_dropped(model, tokenizer, tmp_path):
    save_base(model, tokenizer, tmp_path / "base")
    with_trained_packs(model, tokenizer)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "tuned")
    with pytest.raises(ExportError, match="learned prompt"):
        export(tmp_path)
    assert not (tmp_path / "plain").exists()


def test_a_checkpoint_with_only_a_drafter_is_refused(tokenizer, tmp_path):
    model = peaked_model("llama", tokenizer)
    save_base(model, tokenizer, tmp_path / "base")
    sidevocab.wrap(model, tokenizer).load(exact_pack())
    model.save_pretrained(tmp_path / "tuned")
    with pytest.raises(ExportError, match="no terms to export"):
        export(tmp_path)
