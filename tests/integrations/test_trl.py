"""trl's trainers with their default settings, and other code that doesn't call the head."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trl
from accelerate.utils import set_module_tensor_to_device
from datasets import Dataset
from models import save_base, tiny_model, with_bias
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn import functional
from torch.nn.utils import parametrize
from trl.kernels import ChunkedLogProbFunction

import sidevocab
from sidevocab import Pack, SideVocabError, Term

TERMS = [Term("[CALL]", control=True), Term("[STOP]", control=True), "apixaban"]
TEXTS = ["we saw[CALL] one day[STOP]", "they had apixaban[CALL] it is not[STOP]"]
PAIRS = {
    "prompt": ["we saw", "they had apixaban"],
    "chosen": ["[CALL] one day[STOP]", "[CALL] it[STOP]"],
    "rejected": [" one day", " it is[STOP]"],
}
ADAPTERS = {
    None: lambda: None,
    "lora": lambda: LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2),
    "prompt": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def with_pack(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, TERMS), "tags", is_trainable=True)
    return vocab


@pytest.fixture
def vocab(model, tokenizer):
    return with_pack(model, tokenizer)


@pytest.fixture
def make(tmp_path):
    def make(kind, model, data, settings=(), **arguments):
        defaults = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
        config = getattr(trl, f"{kind}Config")(str(tmp_path / "run"), **defaults | dict(settings))
        return getattr(trl, f"{kind}Trainer")(
            model, args=config, train_dataset=Dataset.from_dict(data), **arguments
        )

    return make


def first_batch(trainer):
    return trainer.data_collator(list(trainer.train_dataset))


def gradients(loss, model):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


@pytest.mark.parametrize(
    ("model_type", "changes", "adapter"),
    [
        ("llama", {"tie_word_embeddings": True}, None),
        ("llama", {}, "lora"),
        ("llama", {}, "prompt"),
        ("phi", {}, None),  # A head with a bias.
        ("gemma2", {}, None),  # Capped logits.
        ("granite", {"logits_scaling": 4.0}, None),
        ("qwen2", {"vocab_size": 448}, "lora"),  # More rows than tokens.
    ],
)
def test_sft_has_the_models_own_loss_and_gradients(tokenizer, make, model_type, changes, adapter):
    model = tiny_model(model_type, tokenizer, **changes)
    vocab = sidevocab.wrap(model, tokenizer, capacity=40)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, ["warfarin"]), 20), "inactive")
    # The last is the base's own, and is trained under its old id.
    vocab.load(Pack.from_terms(model, tokenizer, [*TERMS, "</s>"]), "tags", is_trainable=True)
    assert len(vocab.router.aliases)
    for weight in vocab.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    trainer = make("SFT", model, {"text": TEXTS}, peft_config=ADAPTERS[adapter]())
    batch, model = first_batch(trainer), trainer.model.train()
    assert (batch["labels"] >= vocab.ids("tags").start).sum() == 5

    fused, own = trainer.compute_loss(model, dict(batch)), model(**batch).loss
    torch.testing.assert_close(fused, own)
    actual, expected = gradients(fused, model), gradients(own, model)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert next(value for name, value in actual.items() if name.endswith("weights.bias")).any()


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_a_model_that_sft_trained_writes_its_tags_after_a_reload(
    model, tokenizer, make, tmp_path, adapter
):
    save_base(model, tokenizer, tmp_path / "base")
    vocab = with_pack(model, tokenizer)
    settings = {"max_steps": 30, "learning_rate": 1e-2, "bf16": adapter is None}
    trainer = make("SFT", model, {"text": TEXTS}, settings, peft_config=ADAPTERS[adapter]())
    trainer.train()
    trainer.save_model(tmp_path / "out")
    reloaded = sidevocab.from_pretrained(tmp_path / "out", tmp_path / "base")
    reply = reloaded.generate("we saw", max_new_tokens=4, skip_special_tokens=False)
    assert reply == "[CALL] one day[STOP]" and vocab.packs["tags"].trained


def completion_log_odds(model, batch):
    """The log-probability of each chosen completion less that of the rejected one."""
    ids = batch["input_ids"]
    logits = model(ids, attention_mask=batch["attention_mask"]).logits[:, :-1]
    by_token = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    chosen, rejected = (by_token * batch["completion_mask"][:, 1:]).sum(1).chunk(2)
    return chosen - rejected


@pytest.mark.parametrize("reference", ["default", "given", "lora", "precomputed"])
def test_dpo_compares_with_the_model_as_it_started(vocab, make, reference):
    make("SFT", vocab.model, {"text": TEXTS}, {"max_steps": 1, "learning_rate": 1e-2}).train()
    start = copy.deepcopy(vocab.model).eval()
    del start.forward
    settings = {
        "max_steps": 2,
        "learning_rate": 1e-3,
        "precompute_ref_log_probs": reference == "precomputed",
    }
    arguments = {
        "ref_model": copy.deepcopy(start) if reference == "given" else None,
        "peft_config": ADAPTERS.get(reference, ADAPTERS[None])(),
    }
    trainer = make("DPO", vocab.model, PAIRS, settings, **arguments)
    batch, model = first_batch(trainer), trainer.model
    assert trainer.compute_loss(model, batch).item() == pytest.approx(math.log(2), abs=1e-5)
    trainer.train()

    margins = completion_log_odds(model, batch) - completion_log_odds(start, batch).detach()
    own, fused = -functional.logsigmoid(0.1 * margins).mean(), trainer.compute_loss(model, batch)
    assert margins.min() > 0.01
    torch.testing.assert_close(fused, own)
    torch.testing.assert_close(gradients(fused, model), gradients(own, model), atol=1e-5, rtol=1e-3)


def test_kto_starts_level_with_its_reference_and_trains_the_pack(vocab, make):
    trainer = make("KTO", vocab.model, PAIRS, {"max_steps": 1, "learning_rate": 1e-2})
    assert trainer.train().training_loss == pytest.approx(0.5, abs=1e-5)
    assert vocab.packs["tags"].trained


def test_grpo_learns_a_tag_from_rewards(model, tokenizer, make):
    vocab = sidevocab.wrap(model, tokenizer)
    pack = with_bias(Pack.from_terms(model, tokenizer, TERMS[:1]), 16)
    vocab.load(pack, is_trainable=True)
    (tag,), prompt = vocab.ids("default"), vocab.tokenizer("we saw", return_tensors="pt")
    before = model(**prompt).logits[0, -1].softmax(-1)[tag]

    def has_tag(completion_ids, **unused):
        return [float(tag in ids) for ids in completion_ids]

    settings = {"max_steps": 3, "max_completion_length": 1, "learning_rate": 1e-3, "beta": 0.01}
    make("GRPO", model, {"prompt": ["we saw"]}, settings, reward_funcs=has_tag).train()
    assert model(**prompt).logits[0, -1].softmax(-1)[tag] > 1.2 * before


def test_a_trainer_that_would_leave_the_packs_out_is_refused(model, tokenizer, make):
    plain = copy.deepcopy(model)
    with_pack(model, tokenizer)
    with pytest.raises(SideVocabError, match=r"processing_class=vocab\.tokenizer"):
        make("SFT", model, {"text": TEXTS}, processing_class=tokenizer)
    with pytest.raises(SideVocabError, match="ref_model lacks"):
        make("DPO", model, PAIRS, ref_model=plain)
    with pytest.raises(SideVocabError, match="use_vllm=False"):
        make("GRPO", model, {"prompt": ["we"]}, {"use_vllm": True}, reward_funcs=len)
    trainer = make("SFT", plain, {"text": TEXTS}, processing_class=tokenizer)
    batch = first_batch(trainer)
    torch.testing.assert_close(trainer.compute_loss(plain, dict(batch)), plain(**batch).loss)


def test_packs_stay_in_fp32_on_a_quantised_base(vocab, make):
    vocab.model.is_loaded_in_4bit = True  # As bitsandbytes marks a model.
    before = copy.deepcopy(list(vocab.parameters()))
    make("SFT", vocab.model, {"text": TEXTS}, {"bf16": True}, peft_config=ADAPTERS["lora"]())
    torch.testing.assert_close(list(vocab.parameters()), before, atol=0, rtol=0)


def test_a_compiled_model_has_the_same_fused_loss(vocab, make):
    torch.compiler.reset()
    trainer = make("SFT", vocab.model, {"text": TEXTS})
    batch, compiled = first_batch(trainer), torch.compile(vocab.model, backend="eager")
    torch.testing.assert_close(
        compiled(**batch, fused_lm_head=True).loss, vocab.model(**batch).loss
    )


BYPASSES = {
    "linear": lambda states, weight: functional.linear(states, weight),
    "cast and transposed": lambda states, weight: states.double() @ weight.double().T,
    "einsum": lambda states, weight: torch.einsum("nh,vh->nv", states, weight),
    "chunked": lambda states, weight: ChunkedLogProbFunction.apply(
        states, weight, None, torch.zeros(len(states), dtype=torch.long), 1.0, 64
    ),
}


@pytest.mark.parametrize("bypass", BYPASSES)
@pytest.mark.parametrize("has_gradients", [True, False])
def test_other_code_that_multiplies_by_the_heads_weight_is_stopped(vocab, bypass, has_gradients):
    model, ids = vocab.model, vocab.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    with torch.set_grad_enabled(has_gradients), pytest.raises(SideVocabError, match="Call the"):
        BYPASSES[bypass](model.model(ids).last_hidden_state[0], model.lm_head.weight)


def test_a_loss_from_the_returned_hidden_states_is_stopped_too(vocab):
    model, ids = vocab.model.train(), vocab.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    states = model(ids, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
    with pytest.raises(SideVocabError, match="Call the head"):
        functional.linear(states, model.get_output_embeddings().weight)


def test_the_guarded_weight_can_still_be_managed(vocab, tmp_path):
    model, ids = vocab.model, vocab.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    weight = model.lm_head.weight
    with torch.no_grad():
        expected = model(ids).logits
        model.model(ids)
    assert model.lm_head.weight is not weight
    model.get_parameter("lm_head.weight").requires_grad = True
    assert weight.requires_grad
    model.lm_head.weight.requires_grad_(False)
    model.lm_head.weight.data = values = weight.clone()
    assert not weight.requires_grad and weight.data_ptr() == values.data_ptr()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: model.lm_head.weight).result() is weight
    model.tie_weights()
    model.save_pretrained(tmp_path)
    twin = copy.deepcopy(model)
    for each in get_peft_model(model, ADAPTERS["lora"]()), twin.double():
        torch.testing.assert_close(each(ids).logits.float(), expected)


def test_a_peft_model_that_wrap_never_saw_has_the_same_fused_loss(model, tokenizer, make):
    tuned = get_peft_model(model, ADAPTERS["lora"]())
    with_pack(model, tokenizer)
    trainer = make("SFT", tuned, {"text": TEXTS})
    batch = first_batch(trainer)
    torch.testing.assert_close(trainer.compute_loss(tuned, dict(batch)), tuned(**batch).loss)


def test_a_fused_loss_that_is_not_recognised_is_stopped(vocab, make, monkeypatch):
    monkeypatch.setattr("sidevocab.integrations.losses._TRL_FUSED_LOSS", "an_earlier_name")
    with pytest.raises(SideVocabError, match="turn the fused loss off"):
        make("SFT", vocab.model, {"text": TEXTS}, {"max_steps": 1}).train()


def test_other_uses_of_the_body_and_the_weight_go_on(vocab):
    model, ids = vocab.model, vocab.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    weight, expected = model.lm_head.weight, model(ids).logits
    states = model.model(ids).last_hidden_state
    assert torch.equal(model.lm_head.weight, weight)
    assert torch.equal(model.lm_head(states.to(model.lm_head.weight.dtype)), expected)
    model.model(ids).last_hidden_state.square().sum().backward()
    assert model.lm_head.weight is weight
    with torch.no_grad():
        logits = model.model(ids[:, :2]).last_hidden_state @ model.lm_head.weight.T
    torch.testing.assert_close(logits, expected[:, :2, : len(weight)])
    assert type(vocab.unwrap().lm_head) is torch.nn.Linear


@pytest.fixture
def guarded(vocab):
    """The model, ids and logits, after a pass through the backbone alone."""
    model, ids = vocab.model, vocab.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(ids).logits
        model.model(ids)
    return model, ids, expected


REPLACEMENTS = {
    "itself": lambda head: setattr(head, "weight", head.weight),
    "a clone": lambda head: setattr(head, "weight", torch.nn.Parameter(head.weight.clone())),
    "a deep copy": lambda head: setattr(head, "weight", copy.deepcopy(head.weight)),
    "unpickled": lambda head: setattr(head, "weight", pickle.loads(pickle.dumps(head.weight))),
    "parametrized": lambda head: parametrize.register_parametrization(
        head, "weight", torch.nn.Identity()
    ),
    "by accelerate": lambda head: set_module_tensor_to_device(
        head, "weight", "cpu", head.weight.clone()
    ),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_weight_that_is_made_from_the_guarded_one_is_plain(guarded, replacement):
    model, ids, expected = guarded
    REPLACEMENTS[replacement](model.lm_head)
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model(ids).logits, expected)


def test_the_embedding_can_be_tied_to_the_guarded_weight(guarded):
    model, ids, _ = guarded
    model.model.embed_tokens.weight = model.lm_head.weight
    assert type(model(ids).logits) is torch.Tensor
    assert model.model.embed_tokens.weight is model.lm_head.weight


def test_states_that_were_cast_or_steered_by_the_weight_go_through_the_head(guarded):
    model, ids, expected = guarded
    states = model.model(ids).last_hidden_state.to(model.lm_head.weight)
    assert torch.equal(model.lm_head(states + 0 * model.lm_head.weight[5]), expected)


@pytest.mark.parametrize("place", ["backbone", "loss"])
def test_the_head_is_itself_after_a_fused_loss_is_interrupted(vocab, make, monkeypatch, place):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = vocab.model
    trainer = make("SFT", model, {"text": TEXTS})
    batch = first_batch(trainer)
    with monkeypatch.context() as change, pytest.raises(KeyboardInterrupt):
        if place == "backbone":
            change.setattr(model.model.norm, "forward", interrupt)
        else:
            change.setattr(ChunkedLogProbFunction, "apply", interrupt)
        trainer.compute_loss(model, dict(batch))
    assert model.get_output_embeddings() is model.lm_head
    model(**batch)
    assert model.get_output_embeddings() is model.lm_head
