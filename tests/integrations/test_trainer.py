"""`Trainer` and peft, with no class or callback of ours."""

import copy
import pickle
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from models import masked_tokenizer, tiny_model, tiny_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import UnsupportedModelError, WrongBaseError
from sidevocab.integrations.patches import _apply_liger_kernel

TERMS = ["apixaban", Term("[TRADE]", control=True)]
TEXTS = ["we saw apixaban[TRADE]", "they had one day", "one day with apixaban[TRADE]", "it is not"]


@pytest.fixture
def base(tmp_path):
    tokenizer = tiny_tokenizer("byte_level")
    tiny_model("llama", tokenizer, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def frozen(base, auto=AutoModelForCausalLM, **options):
    model = auto.from_pretrained(base, **options).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(base)


def with_pack(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, TERMS), "desk", is_trainable=True)
    return vocab


def trainer(model, folder, labels=None, optimizer=None, **settings):
    tokenizer = model.sidevocab.tokenizer
    rows = [
        dict(tokenizer(text)) | ({"labels": n % 3} if labels else {})
        for n, text in enumerate(TEXTS)
    ]
    defaults = {
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder, use_cpu=True, disable_tqdm=True, **defaults | settings
        ),
        None if labels else transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        optimizers=(optimizer, None),
    )


@torch.no_grad()
def logits(vocab):
    inputs = vocab.tokenizer(TEXTS[0], return_tensors="pt").to(vocab.model.device)
    return vocab.model.eval()(**inputs).logits.cpu()


def lora(**changes):
    return LoraConfig(
        **{"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 2} | changes
    )


def test_a_checkpoint_holds_what_is_trainable_and_resumes(base, tmp_path, caplog):
    def start():
        model, tokenizer = frozen(base)
        model.model.norm.requires_grad_(True)
        return with_pack(model, tokenizer)

    whole, resumed = start(), start()
    trainer(whole.model, tmp_path / "whole", label_smoothing_factor=0.1).train()
    saved = load_file(tmp_path / "whole" / "checkpoint-2" / "model.safetensors")
    trainable = {name for name, p in whole.model.named_parameters() if p.requires_grad}
    assert trainable <= saved.keys() and "model.norm.weight" in trainable
    assert saved.keys() & dict(whole.model.named_parameters()).keys() == trainable

    later = trainer(resumed.model, tmp_path / "resumed", label_smoothing_factor=0.1)
    later.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    assert torch.equal(logits(resumed), logits(whole)) and "missing keys" not in caplog.text

    last = tmp_path / "whole" / "checkpoint-4"
    torch.testing.assert_close(logits(sidevocab.from_pretrained(last, base)), logits(whole))
    assert Pack.from_pretrained(last / "sidevocab_packs" / "desk").trained


def test_a_new_head_and_a_random_pooler_come_back(tmp_path):
    tokenizer = masked_tokenizer()
    tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    names = {0: "drug", 1: "time", 2: "other"}
    model, _ = frozen(
        tmp_path / "base", transformers.AutoModelForSequenceClassification, id2label=names
    )
    model.classifier.requires_grad_(True)
    vocab = with_pack(model, tokenizer)
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    tuning = trainer(model, tmp_path / "out", labels=True, **best)
    tuning.train()
    tuning.save_model(tmp_path / "final")
    reloaded = sidevocab.from_pretrained(tmp_path / "final", tmp_path / "base")
    torch.testing.assert_close(logits(reloaded), logits(vocab))
    assert reloaded.model.config.id2label == names


def test_a_weight_that_was_trained_and_frozen_again_is_saved(base, tmp_path):
    vocab = with_pack(*frozen(base))
    vocab.model.model.norm.weight.data += 0.5
    vocab.model.to(torch.bfloat16).save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")
    assert [key for key in saved if not key.startswith("sidevocab.")] == ["model.norm.weight"]


def test_a_checkpoint_neither_replaces_a_model_nor_loads_on_another(base, tmp_path):
    vocab, before = with_pack(*frozen(base)), sorted(base.iterdir())
    with pytest.raises(SideVocabError, match="holds a whole model"):
        vocab.model.save_pretrained(base)
    assert sorted(base.iterdir()) == before
    vocab.model.save_pretrained(tmp_path / "out")
    other = tiny_model("llama", vocab.tokenizer.base_tokenizer, seed=1, tie_word_embeddings=True)
    with pytest.raises(WrongBaseError):
        sidevocab.from_pretrained(tmp_path / "out", other)
    assert not hasattr(other, "sidevocab")


def test_side_weights_have_their_own_rate(base, tmp_path):
    model, tokenizer = frozen(base)
    norm = model.model.norm.requires_grad_(True).weight
    vocab = with_pack(model, tokenizer)
    side = next(vocab.parameters())
    before = norm.clone(), side.clone()
    optimizer = torch.optim.AdamW(vocab.parameter_groups(side_lr=0.1), lr=1e-3)
    trainer(
        model, tmp_path / "out", optimizer=optimizer, max_steps=1, per_device_train_batch_size=4
    ).train()
    steps = [(now - old).abs().max().item() for now, old in zip((norm, side), before, strict=True)]
    assert steps == pytest.approx([1e-3, 0.1], rel=0.05)


def test_a_pack_trains_on_a_quantised_base(base, tmp_path):
    quantised = {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}
    vocab = with_pack(*frozen(base, **quantised))
    trainer(vocab.model, tmp_path / "out").train()
    reloaded = sidevocab.from_pretrained(tmp_path / "out" / "checkpoint-4", base, **quantised)
    torch.testing.assert_close(logits(reloaded), logits(vocab))
    assert vocab.packs["desk"].trained and vocab.unwrap().is_quantized


def with_lora(base, order):
    model, tokenizer = frozen(base)
    torch.manual_seed(0)
    if order == "wrap first":
        with_pack(model, tokenizer)
        return get_peft_model(model, lora())
    with_pack(outer := get_peft_model(model, lora()), tokenizer)
    return outer


@pytest.mark.parametrize("tune_both", [True, False])
@pytest.mark.parametrize("order", ["wrap first", "LoRA first"])
def test_a_control_token_learned_with_lora_is_written_after_a_reload(
    base, tmp_path, order, tune_both
):
    model = with_lora(base, order)
    vocab, settings = model.sidevocab, {"max_steps": 25, "save_strategy": "no"}
    assert all(p.requires_grad and "lora" not in n for n, p in vocab.named_parameters())
    warm_up = torch.optim.Adam(vocab.parameters(), 3e-2)
    trainer(model, tmp_path / "warm", optimizer=warm_up, **settings).train()
    vocab.requires_grad_(tune_both)
    trainer(model, tmp_path / "tune", **settings).train()
    model.save_pretrained(tmp_path / "out")
    keys = [key for file in (tmp_path / "out").glob("*.safetensors") for key in load_file(file)]
    assert all("lora_" in key or key.startswith("sidevocab.") for key in keys)

    by_hand = sidevocab.wrap(*frozen(base))
    PeftModel.from_pretrained(by_hand.model, tmp_path / "out")
    for reloaded in (sidevocab.from_pretrained(tmp_path / "out", base), by_hand):
        torch.testing.assert_close(logits(reloaded), logits(vocab), atol=1e-4, rtol=0)
        text = reloaded.generate("we saw apixaban", max_new_tokens=1, skip_special_tokens=False)
        assert text == "[TRADE]" and isinstance(reloaded.peft_model, PeftModel)


@pytest.mark.parametrize("order", ["wrap first", "LoRA first"])
def test_lora_resumes_with_its_pack_and_can_be_copied(base, tmp_path, order):
    whole, resumed = with_lora(base, order), with_lora(base, order)
    trainer(whole, tmp_path / "whole", gradient_checkpointing=True).train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(logits(resumed.sidevocab), logits(whole.sidevocab))
    for twin in (copy.deepcopy(resumed), pickle.loads(pickle.dumps(resumed))):
        assert twin.sidevocab.peft_model is twin
        torch.testing.assert_close(logits(twin.sidevocab), logits(whole.sidevocab))


@pytest.mark.parametrize("order", ["wrap first", "LoRA first"])
def test_after_unwrap_peft_saves_its_adapter_alone(base, tmp_path, order):
    model = with_lora(base, order)
    model.sidevocab.unwrap()
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "adapter_config.json").exists()
    assert not list((tmp_path / "out").glob("sidevocab*"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_lora_on_a_copy_keeps_the_copys_pack(base, clone):
    vocab = with_pack(*frozen(base))
    twin = clone(vocab.model)
    tuned = get_peft_model(twin, lora())
    assert twin.sidevocab.peft_model is tuned and vocab.peft_model is None
    assert {weight.requires_grad for weight in twin.sidevocab.parameters()} == {True}


def test_lora_merged_into_the_body_is_saved_with_it(base, tmp_path):
    model = with_lora(base, "wrap first")
    trainer(model, tmp_path / "tune", save_strategy="no").train()
    expected = logits(model.sidevocab)
    model.merge_and_unload().save_pretrained(tmp_path / "out")
    reloaded = sidevocab.from_pretrained(tmp_path / "out", base)
    torch.testing.assert_close(logits(reloaded), expected, atol=1e-4, rtol=0)


def test_an_adapter_on_the_head_is_refused_in_either_order(base):
    model, tokenizer = frozen(base)
    with pytest.raises(UnsupportedModelError, match="modules_to_save"):
        sidevocab.wrap(get_peft_model(model, lora(modules_to_save=["lm_head"])), tokenizer)
    with pytest.raises(UnsupportedModelError, match="target_modules"):
        get_peft_model(with_pack(*frozen(base)).model, lora(target_modules=["lm_head"]))


def test_a_control_token_that_ends_a_text_comes_back_as_one(base, tmp_path):
    vocab = with_pack(*frozen(base))
    vocab.tokenizer.add_special_tokens({"eos_token": "[TRADE]"})
    vocab.model.generation_config.eos_token_id = end = vocab.ids("desk")[-1]
    vocab.model.save_pretrained(tmp_path / "out")
    reloaded = sidevocab.from_pretrained(tmp_path / "out", base, is_trainable=True)
    alone = sidevocab.PackTokenizer.from_pretrained(tmp_path / "out")
    assert reloaded.tokenizer.eos_token_id == alone.eos_token_id == end
    assert reloaded.model.generation_config.eos_token_id == vocab.tokenizer.eos_token_id == end
    assert {p for p in reloaded.model.parameters() if p.requires_grad} == {*reloaded.parameters()}


def test_named_and_further_adapters_keep_their_own_packs(base, tmp_path):
    expected = {}
    for name, steps in {"first": 2, "second": 4}.items():
        model = get_peft_model(with_pack(*frozen(base)).model, lora(), name)
        trainer(model, tmp_path / "tune", max_steps=steps, save_strategy="no").train()
        model.save_pretrained(tmp_path / name)
        expected[name] = logits(model.sidevocab)
    vocab = sidevocab.from_pretrained(tmp_path / "first", base)
    vocab.peft_model.load_adapter(tmp_path / "second" / "second", "second")
    for adapter, pack in {"first": "desk", "second": "second/desk"}.items():
        vocab.peft_model.set_adapter(adapter)
        vocab.use(pack)
        columns = [*range(vocab.ids("desk").start), *vocab.ids(pack)]
        torch.testing.assert_close(logits(vocab)[..., columns], expected[adapter])
    vocab.peft_model.load_adapter(tmp_path / "second" / "second", "third", is_trainable=True)
    assert all(p.requires_grad for n, p in vocab.model.named_parameters() if ".third." in n)
    with pytest.raises(SideVocabError, match="private=True"):
        vocab.peft_model.push_to_hub("ward/desk")


def test_a_body_that_was_tuned_before_wrapping_comes_back(base, tmp_path):
    model, tokenizer = frozen(base)
    model.model.norm.requires_grad_(True).weight.data += 0.5
    vocab = with_pack(model, tokenizer)
    model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(
        logits(sidevocab.from_pretrained(tmp_path / "out", base)), logits(vocab)
    )


def test_a_changed_quantised_weight_is_never_dropped_in_silence(base, tmp_path):
    vocab = with_pack(
        *frozen(base, quantization_config=transformers.TorchAoConfig(Int8WeightOnlyConfig()))
    )
    first, second = (layer.mlp.up_proj for layer in vocab.model.model.layers)
    first.weight = second.weight
    with pytest.raises(SideVocabError, match="before you merge"):
        vocab.model.save_pretrained(tmp_path / "out")


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["write_bytes", "rename"])
def test_a_save_that_fails_half_way_leaves_the_earlier_checkpoint(
    base, tmp_path, monkeypatch, has_lora, failure, step
):
    model = with_lora(base, "wrap first") if has_lora else with_pack(*frozen(base)).model
    vocab, folder = model.sidevocab, tmp_path / "out"
    model.save_pretrained(folder)
    (folder / "optimizer.pt").write_text("Not ours")
    before = contents_of(folder)
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad
    vocab.load(vocab.packs["desk"], "next")
    vocab.unload("desk")

    original = getattr(Path, step)

    def fail_on_the_new_index(path, argument):
        if path.parts[-2:] == ("new", "sidevocab.json"):
            raise failure
        return original(path, argument)

    with monkeypatch.context() as patch, pytest.raises((SideVocabError, KeyboardInterrupt)):
        patch.setattr(Path, step, fail_on_the_new_index)
        model.save_pretrained(folder)
    assert contents_of(folder) == before

    (folder / "sidevocab.json").chmod(0o600)
    model.save_pretrained(folder)
    assert [path.name for path in (folder / "sidevocab_packs").iterdir()] == ["next"]
    assert (folder / "optimizer.pt").exists() and not list(folder.glob(".*"))
    assert (folder / "sidevocab.json").stat().st_mode & 0o777 == 0o600
    torch.testing.assert_close(logits(sidevocab.from_pretrained(folder, base)), logits(vocab))


def test_a_saved_end_token_follows_its_pack_to_other_ids(base, tmp_path):
    tuned = with_lora(base, "wrap first")
    tuned.generation_config.eos_token_id = tuned.sidevocab.ids("desk")[-1]
    tuned.save_pretrained(tmp_path / "out")
    vocab = sidevocab.wrap(*frozen(base))
    vocab.load(Pack.from_terms(vocab.model, vocab.tokenizer, ["warfarin", "heparin"]))
    PeftModel.from_pretrained(vocab.model, tmp_path / "out")
    assert vocab.tokenizer.decode(vocab.model.generation_config.eos_token_id) == "[TRADE]"


def with_removed_term(base):
    model, tokenizer = frozen(base)
    terms = [Term("Jane Doe", similar="day"), Term("JD", full_form="Jane Doe")]
    pack = Pack.from_terms(model, tokenizer, [*terms, Term("apixaban", similar="one")])
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack.remove_terms(["Jane Doe"]), "desk", is_trainable=True)
    return vocab


def side_weights(vocab):
    return {key: value for key, value in vocab.model.state_dict().items() if "learners" in key}


def test_a_checkpoints_unrounded_weights_hold_nothing_of_a_removed_term(base, tmp_path):
    vocab = with_removed_term(base)
    for weight in vocab.model.parameters():
        weight.data += 0.01 * weight.requires_grad
    before = copy.deepcopy(side_weights(vocab))
    vocab.model.save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")

    def rows_kept(name):
        (weight,) = (saved[key] for key in saved if key.endswith(f".weights.{name}"))
        return weight.any(1).tolist()

    assert rows_kept("inputs.table") == rows_kept("outputs.table") == [False, True, True]
    assert rows_kept("seeds") == [False, False, True]
    torch.testing.assert_close(side_weights(vocab), before, atol=0, rtol=0)
    reloaded = sidevocab.from_pretrained(tmp_path / "out", base)
    untouched = [*range(vocab.ids("desk").start), *vocab.ids("desk")[-2:]]
    torch.testing.assert_close(logits(reloaded)[..., untouched], logits(vocab)[..., untouched])


@pytest.mark.parametrize("has_lora", [False, True])
def test_resuming_keeps_a_loaded_pack_that_the_checkpoint_erased_from(base, tmp_path, has_lora):
    def start():
        vocab = with_removed_term(base)
        torch.manual_seed(0)
        return vocab, get_peft_model(vocab.model, lora()) if has_lora else vocab.model

    (whole, first), (resumed, second) = start(), start()
    trainer(first, tmp_path / "whole").train()
    trainer(second, tmp_path / "resumed").train(str(tmp_path / "whole" / "checkpoint-2"))
    assert list(resumed.packs) == ["desk"] and torch.equal(logits(resumed), logits(whole))
    seeds = [vocab.packs["desk"].parts[0].stored["seeds"] for vocab in (resumed, whole)]
    assert torch.equal(*seeds)


@pytest.mark.parametrize(
    "config",
    [
        lora(trainable_token_indices=[1, 2]),
        lora(trainable_token_indices={"embed_tokens": [1]}),
        lora(modules_to_save=["embed_tokens"]),
        lora(target_modules=r".*(q_proj|embed_tokens)"),
        peft.TrainableTokensConfig(token_indices=[1]),
    ],
)
def test_training_rows_with_peft_is_refused_in_either_order(base, config):
    vocab = with_pack(*frozen(base))
    before = {name: weight.requires_grad for name, weight in vocab.model.named_parameters()}
    for add in (partial(get_peft_model, vocab.model), vocab.model.add_adapter):
        with pytest.raises(UnsupportedModelError, match="from_terms"):
            add(copy.deepcopy(config))
    assert {name: weight.requires_grad for name, weight in vocab.model.named_parameters()} == before
    vocab.model.add_adapter(lora())
    model, tokenizer = frozen(base)
    with pytest.raises(UnsupportedModelError, match="trainable_token_indices"):
        sidevocab.wrap(get_peft_model(model, copy.deepcopy(config)), tokenizer)


@pytest.mark.parametrize("order", ["wrap first", "peft first"])
@pytest.mark.parametrize("kind", ["PromptTuning", "PrefixTuning", "PromptEncoder"])
def test_a_learned_prompt_trains_with_a_pack_and_comes_back(base, tmp_path, kind, order):
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, tokenizer = frozen(base)
    if order == "wrap first":
        with_pack(model, tokenizer)
    tuned = get_peft_model(model, config)
    vocab = model.sidevocab if order == "wrap first" else with_pack(tuned, tokenizer)
    groups = vocab.parameter_groups(side_lr=1e-2)
    assert groups[0]["params"] == list(tuned.prompt_encoder.parameters())
    trainer(tuned, tmp_path / "run", optimizer=torch.optim.Adam(groups, 1e-2)).train()
    assert vocab.packs["desk"].trained

    reloaded = sidevocab.from_pretrained(tmp_path / "run" / "checkpoint-4", base)
    inputs, greedy = vocab.tokenizer(TEXTS[0], return_tensors="pt"), {"max_new_tokens": 6}
    expected = tuned.eval()(**inputs).logits
    torch.testing.assert_close(reloaded.peft_model.cpu()(**inputs).logits, expected)
    written = tuned.generate(**inputs, **greedy)[0, -6:]
    assert reloaded.generate(TEXTS[0], **greedy) == vocab.tokenizer.decode(written, True)
    again = sidevocab.from_pretrained(tmp_path / "run" / "checkpoint-4", base, is_trainable=True)
    prompt, pack = (set(group["params"]) for group in again.parameter_groups(side_lr=1e-2))
    assert (prompt, pack) == (
        {*again.peft_model.prompt_encoder.parameters()},
        {*again.parameters()},
    )


def test_a_further_prompt_leaves_the_pack_trainable(base):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    vocab = with_pack(*frozen(base))
    width = vocab.model.config.vocab_size
    tuned = get_peft_model(vocab.model, config)
    tuned.add_adapter("second", copy.deepcopy(config))
    assert tuned.word_embeddings is vocab.model.get_input_embeddings()
    assert all(weight.requires_grad for weight in vocab.parameters())
    assert vocab.model.config.vocab_size == width


def test_an_adapter_that_is_saved_over_a_checkpoint_leaves_none_of_its_weights(base, tmp_path):
    model = with_pack(*frozen(base)).model
    model.save_pretrained(tmp_path / "out")
    get_peft_model(model, lora()).save_pretrained(tmp_path / "out")
    names = {path.name for path in (tmp_path / "out").glob("*.safetensors")}
    assert names == {"adapter_model.safetensors", "sidevocab.safetensors"}


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_script_resumes_though_its_pack_now_has_other_shapes(
    base, tmp_path, monkeypatch, has_lora, has_optimizer
):
    def script(folder, checkpoint=None):
        model = with_lora(base, "wrap first") if has_lora else with_pack(*frozen(base)).model
        groups = model.sidevocab.parameter_groups(side_lr=0.03)
        optimizer = torch.optim.AdamW(groups, lr=1e-3) if has_optimizer else None
        trainer(model, folder, optimizer=optimizer).train(checkpoint)
        return model.sidevocab

    with monkeypatch.context() as patch:  # Release 0.1.0 made no compact packs.
        patch.setattr("sidevocab.pack.untrained._MAX_COMPACT_TERMS", 0)
        whole = script(tmp_path / "whole")
    resumed = script(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert resumed.active == ("desk",) and torch.equal(logits(resumed), logits(whole))


@pytest.mark.parametrize("has_lora", [False, True])
def test_resuming_with_other_terms_at_the_same_ids_is_refused(base, tmp_path, has_lora):
    def start(terms):
        vocab = sidevocab.wrap(*frozen(base))
        vocab.load(Pack.from_terms(vocab.model, vocab.tokenizer, terms), is_trainable=True)
        return get_peft_model(vocab.model, lora()) if has_lora else vocab.model

    trainer(start(["[TRADE]", "[QUOTE]"]), tmp_path / "first", max_steps=2).train()
    model = start(["[QUOTE]", "[TRADE]"])
    before = logits(model.sidevocab)
    with pytest.raises(SideVocabError, match="other terms or ids"):
        trainer(model, tmp_path / "second").train(str(tmp_path / "first" / "checkpoint-2"))
    assert torch.equal(logits(model.sidevocab), before)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_pack_still_trains_after_peft_prepares_the_model(base, is_frozen):
    vocab = with_pack(*frozen(base)).requires_grad_(not is_frozen)
    get_peft_model(peft.prepare_model_for_kbit_training(vocab.model), lora())
    assert {weight.requires_grad for weight in vocab.parameters()} == {not is_frozen}


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_loss_ignores_the_ids_of_a_read_only_pack(base, has_lora):
    vocab = sidevocab.wrap(*frozen(base))
    pack = Pack.from_terms(vocab.model, vocab.tokenizer, TERMS)
    vocab.load(pack, read_only=True, is_trainable=True)
    model = get_peft_model(vocab.model, lora()) if has_lora else vocab.model
    ids = vocab.tokenizer(TEXTS[2], return_tensors="pt").input_ids
    output = model(ids, labels=ids)
    is_base = ids[0, 1:] < vocab.ids("default").start
    expected = torch.nn.functional.cross_entropy(
        output.logits[0, :-1][is_base], ids[0, 1:][is_base]
    )
    assert not is_base.all() and output.loss.item() == pytest.approx(expected.item())


def test_ligers_fused_loss_is_turned_off_or_refused(base, tmp_path):
    model, configs = with_pack(*frozen(base)).model, []
    _apply_liger_kernel(
        model.sidevocab.patched, lambda _, given: configs.append(given), model, None
    )
    assert configs == [{"fused_linear_cross_entropy": False}]
    fused = {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": True}}
    with pytest.raises(SideVocabError, match="liger_kernel_config"):
        trainer(model, tmp_path, **fused).train()
    with pytest.raises(ImportError, match="liger"):  # Any other model gets as far as Liger.
        transformers.trainer.apply_liger_kernel(frozen(base)[0], fused["liger_kernel_config"])
