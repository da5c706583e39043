"""What the usual loaders make of a folder that a wrapped model or its tokenizer saved."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from models import FORMAT_1, SMOL, real_tokenizer, save_base, tiny_model, tiny_tokenizer, with_bias
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    pipeline,
)

import sidevocab
from sidevocab import Pack, PackTokenizer, SideVocabError, Term, loading

TEXT = "we saw apixaban[TRADE]"
ADVICE = r"sidevocab\.from_pretrained"
KINDS = ["plain", "lora", "injected"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base, a folder of each kind, and the wrapper that each was saved from."""
    root, tokenizer, wrappers = tmp_path_factory.mktemp("saved"), tiny_tokenizer("byte_level"), {}
    save_base(tiny_model("llama", tokenizer), tokenizer, root / "base")
    for kind in KINDS:
        model = AutoModelForCausalLM.from_pretrained(root / "base").requires_grad_(False)
        model.config.name_or_path = "someone/base"
        vocab = wrappers[kind] = sidevocab.wrap(model, tokenizer)
        pack = Pack.from_terms(model, tokenizer, ["apixaban", Term("[TRADE]", control=True)])
        vocab.load(with_bias(pack, 16), "desk", is_trainable=True)
        model.generation_config.max_new_tokens = 5
        model.config.bos_token_id = vocab.ids("desk")[-1]
        model.model.norm.weight.data += 0.1 * (kind == "plain")
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
        )
        if kind == "injected":
            model.add_adapter(lora)
        (peft.get_peft_model(model, lora) if kind == "lora" else model).save_pretrained(root / kind)
    vocab.tokenizer.save_pretrained(root / "tokenizer")
    return root, wrappers


@pytest.fixture
def base_on_the_hub(saved, monkeypatch):
    monkeypatch.setattr(loading, "base_name", lambda base, given: (str(saved[0] / "base"), None))


@pytest.mark.parametrize("kind", KINDS)
def test_auto_classes_and_pipelines_load_the_packs(saved, base_on_the_hub, kind):
    folder, vocab = saved[0] / kind, saved[1][kind]
    inputs = vocab.tokenizer(TEXT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    torch.testing.assert_close(model(**inputs).logits, vocab.model(**inputs).logits)
    assert isinstance(model, peft.PeftModel) == (kind == "lora")
    assert model.config._attn_implementation == "eager"
    assert model.generation_config.max_new_tokens == 5
    assert model.config.bos_token_id == vocab.ids("desk")[-1]

    write = pipeline("text-generation", str(folder), device="cpu")
    (result,) = write(TEXT, return_tensors=True, do_sample=False, max_new_tokens=5)
    assert result["generated_token_ids"] == vocab.model.generate(**inputs)[0].tolist()


def test_a_checkpoint_loads_under_another_head_ready_to_train(saved, base_on_the_hub, tmp_path):
    folder, vocab = saved[0] / "plain", saved[1]["plain"]
    inputs = vocab.tokenizer(TEXT, return_tensors="pt")
    expected = vocab.model.model(**inputs).last_hidden_state
    config = AutoConfig.from_pretrained(folder, num_labels=3, finetuning_task="desk")
    config.attention_dropout, config.pad_token_id = 0.5, 0
    classifier = AutoModelForSequenceClassification
    models = [
        classifier.from_pretrained(folder, config=config),
        classifier.from_pretrained(folder, num_labels=3),
        sidevocab.from_pretrained(folder, model_class=classifier, num_labels=3).model,
    ]
    assert (models[0].config.attention_dropout, models[0].config.pad_token_id) == (0.5, 0)
    assert [len(model.score.weight) for model in models] == [3, 3, 3]
    models[0].save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).num_labels == 3
    for model in [*models, AutoModel.from_pretrained(tmp_path)]:
        torch.testing.assert_close(model.cpu().base_model(**inputs).last_hidden_state, expected)
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        assert frozen == [model.get_input_embeddings().weight]
    with pytest.raises(SideVocabError, match="is for a LlamaForCausalLM"):
        AutoModel.from_pretrained(saved[0] / "lora")


@pytest.mark.parametrize("kind", ["plain", "lora", "tokenizer"])
@pytest.mark.parametrize("loader", [AutoTokenizer, AutoProcessor])
def test_tokenizer_loaders_give_side_ids(saved, kind, loader):
    expected = saved[1]["plain"].tokenizer
    tokenizer = loader.from_pretrained(saved[0] / kind, padding_side="left", pad_token="[TRADE]")
    assert isinstance(tokenizer, PackTokenizer) and tokenizer.encode(TEXT) == expected.encode(TEXT)
    assert tokenizer.padding_side == "left" and tokenizer.pad_token_id == expected.encode(TEXT)[-1]


def test_from_pretrained_gives_back_a_tokenizer_or_a_processor(saved, tmp_path):
    tokenizer = saved[1]["plain"].tokenizer
    assert sidevocab.from_pretrained(saved[0] / "tokenizer").encode(TEXT) == tokenizer.encode(TEXT)
    features = transformers.WhisperFeatureExtractor(feature_size=8)
    transformers.Wav2Vec2Processor(features, tokenizer).save_pretrained(tmp_path)
    for load in (sidevocab.from_pretrained, AutoProcessor.from_pretrained):
        processor = load(tmp_path)
        assert processor.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
        assert processor.feature_extractor.feature_size == 8
    saved[1]["plain"].model.save_pretrained(tmp_path)
    vocab = sidevocab.from_pretrained(tmp_path, saved[0] / "base")
    assert vocab.processor.tokenizer is vocab.tokenizer
    assert vocab.processor.feature_extractor.feature_size == 8


def test_loaders_that_cannot_bring_the_packs_say_what_can(saved, tmp_path):
    root = saved[0]
    base = AutoModelForCausalLM.from_pretrained(root / "base")
    for load in (
        lambda: peft.PeftModel.from_pretrained(base, root / "lora"),
        lambda: base.load_adapter(str(root / "lora")),
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(root / "lora"),
        lambda: transformers.LlamaForCausalLM.from_pretrained(root / "plain"),
        lambda: transformers.LlamaForCausalLM.from_pretrained(root / "lora"),
        lambda: transformers.GPT2Tokenizer.from_pretrained(root / "tokenizer"),
        lambda: pipeline("text-generation", str(FORMAT_1 / "checkpoint")),  # Its base is local.
    ):
        with pytest.raises(Exception, match=ADVICE):
            load()


WITH_AND_WITHOUT_SIDEVOCAB = """
import sys
import transformers
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline

for kind in ["plain", "lora", "tokenizer"]:
    loaders = [AutoTokenizer.from_pretrained, AutoProcessor.from_pretrained]
    if kind != "tokenizer":
        loaders += [AutoModelForCausalLM.from_pretrained, lambda f: pipeline("text-generation", f)]
    for load in loaders:
        try:
            load(f"{sys.argv[1]}/{kind}")
        except Exception as error:
            assert "sidevocab.from_pretrained" in str(error) and "upgrade" not in str(error), error
            assert "import sidevocab" in str(error), error
        else:
            sys.exit(f"{load} loaded {kind}")

import sidevocab

assert isinstance(AutoTokenizer.from_pretrained(f"{sys.argv[1]}/lora"), sidevocab.PackTokenizer)
"""


def test_without_sidevocab_every_loader_stops_and_names_it(saved):
    command = [sys.executable, "-c", WITH_AND_WITHOUT_SIDEVOCAB, str(saved[0])]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["checkpoint", "lora"])
def test_a_released_folder_can_be_saved_over(name, tmp_path):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    vocab = sidevocab.from_pretrained(folder, FORMAT_1 / "causal_base")
    (vocab.peft_model or vocab.model).save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT) == vocab.tokenizer.encode(TEXT)


def test_a_damaged_tokenizer_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "tokenizer", tmp_path / "tokenizer")
    (backend,) = folder.rglob("*.gz")
    backend.write_bytes(backend.read_bytes()[:200])
    with pytest.raises(SideVocabError, match="or a damaged one"):
        sidevocab.from_pretrained(folder)


def test_an_adapter_that_a_folder_describes_wrongly_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "injected", tmp_path / "injected")
    index = json.loads((folder / "sidevocab.json").read_bytes())
    index["injected_adapters"][0]["config"]["peft_type"] = "UNHEARD_OF"
    (folder / "sidevocab.json").write_text(json.dumps(index))
    with pytest.raises(SideVocabError, match="adapter doesn't fit"):
        sidevocab.from_pretrained(folder, saved[0] / "base")


@pytest.mark.downloads
def test_two_tokens_and_a_small_lora_take_under_3_mb(tmp_path):
    tokenizer = real_tokenizer(SMOL)
    model = tiny_model("llama", tokenizer, hidden_size=768, tie_word_embeddings=True)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["<call>", "</call>"]), is_trainable=True)
    for weight in vocab.parameters():
        weight.data += 0.01  # A pack's file leaves out tensors of zeros.
    lora = peft.LoraConfig(target_modules="all-linear", r=8)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 3e6
