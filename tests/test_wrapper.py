import copy
import pickle

import datasets
import pytest
import torch
from models import COMMON, SMOL, real_tokenizer, sentences, tiny_model, tiny_tokenizer, with_bias
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    ByT5Tokenizer,
    pipeline,
)

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import UnknownIdError, UnsupportedModelError
from sidevocab.model.view import ModelView

TEXT = "we saw apixaban for atrial fibrillation"
PLAIN = "they had one day with the"
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "qwen2": {"vocab_size": 448},  # More rows than the tokenizer has tokens.
    "phi": {},  # A head with a bias.
    "gemma2": {"final_logit_softcapping": 30.0},  # Scaled embeddings and capped logits.
    "cohere": {"logit_scale": 0.0625},
}


def inputs(tokenizer, text):
    return tokenizer(text, return_tensors="pt")


def greedy(model, tokenizer, text=PLAIN):
    return model.generate(**inputs(tokenizer, text), max_new_tokens=6, do_sample=False)[0].tolist()


@pytest.fixture(params=ARCHITECTURES)
def any_model(request, tokenizer):
    return tiny_model(request.param, tokenizer, **ARCHITECTURES[request.param])


@pytest.fixture
def drugs(model, tokenizer):
    return Pack.from_terms(model, tokenizer, ["apixaban", "rivaroxaban"])


@pytest.fixture
def hearts(model, tokenizer):
    return Pack.from_terms(model, tokenizer, ["atrial fibrillation", "apixaban"])


def test_old_inputs_give_old_outputs(any_model, tokenizer):
    before = any_model(**inputs(tokenizer, PLAIN), output_hidden_states=True)
    text_before = greedy(any_model, tokenizer)
    pack = with_bias(Pack.from_terms(any_model, tokenizer, ["apixaban"]))
    vocab = sidevocab.wrap(any_model, tokenizer)
    vocab.load(pack)

    after = any_model(**inputs(vocab.tokenizer, PLAIN), output_hidden_states=True)
    assert torch.equal(after.logits[..., : before.logits.shape[-1]], before.logits)
    assert all(map(torch.equal, after.hidden_states, before.hidden_states))
    assert greedy(any_model, vocab.tokenizer)[-1] in vocab.ids("default")

    vocab.use()
    assert vocab.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
    assert greedy(any_model, vocab.tokenizer) == text_before
    assert any_model(**inputs(tokenizer, PLAIN)).logits.softmax(-1)[..., -1].max() == 0


def test_freezing_the_head_leaves_a_batch_step_bit_identical(model, tokenizer, drugs):
    ids = torch.randint(len(tokenizer), (5, 7), generator=torch.Generator().manual_seed(0))
    before = model(ids, logits_to_keep=1).logits
    sidevocab.wrap(model, tokenizer).load(drugs)
    assert torch.equal(model(ids, logits_to_keep=1).logits[..., : len(tokenizer)], before)


def test_side_ids_act_as_rows_of_a_resized_model(any_model, tokenizer):
    pack = Pack.from_terms(any_model, tokenizer, ["apixaban", "atrial fibrillation"])
    view = ModelView(any_model, tokenizer)
    ((weights, subwords),) = pack.unpack(view)
    table = torch.cat([view.embed(torch.arange(view.side_start)), weights.fold(subwords).inputs])
    plain = copy.deepcopy(any_model)
    vocab = sidevocab.wrap(any_model, tokenizer)
    vocab.load(pack)

    ids = inputs(vocab.tokenizer, TEXT).input_ids
    assert int((ids >= view.side_start).sum()) == 2
    output = any_model(ids, labels=ids)
    torch.testing.assert_close(
        output.logits[..., : view.side_start], plain(inputs_embeds=table[ids]).logits
    )
    expected_loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:])
    torch.testing.assert_close(output.loss, expected_loss)


def test_an_untrained_pack_stays_quiet(any_model, tokenizer):
    terms = [f"the drug{n}" for n in range(1500)] + [Term("[TRADE]", control=True)]
    vocab = sidevocab.wrap(any_model, tokenizer)
    name = vocab.load(Pack.from_terms(any_model, tokenizer, terms))
    odds = any_model(**inputs(vocab.tokenizer, sentences(COMMON, 1)[0])).logits.softmax(-1)
    side_share = odds[..., vocab.ids(name).start :].sum(-1).mean()
    assert 0 < side_share < 0.001
    assert "untrained" in repr(vocab)


def test_unwrap_gives_back_the_same_model(any_model, tokenizer):
    any_model.train()
    config, keys = any_model.config, list(any_model.state_dict())
    snapshot = (config.to_dict(), repr(any_model), set(vars(any_model)), len(tokenizer))
    weights = copy.deepcopy(any_model.state_dict())
    vocab = sidevocab.wrap(any_model, tokenizer)
    vocab.load(Pack.from_terms(any_model, tokenizer, ["apixaban"]))

    ends = [any_model.get_input_embeddings(), any_model.get_output_embeddings()]
    frozen = {id(parameter) for module in ends for parameter in module.parameters()}
    assert all(p.requires_grad != (id(p) in frozen) for p in any_model.parameters())
    assert list(any_model.state_dict()) == keys
    assert config.to_dict() == snapshot[0]

    assert vocab.unwrap() is any_model and any_model.config is config
    assert snapshot == (config.to_dict(), repr(any_model), set(vars(any_model)), len(tokenizer))
    assert all(p.requires_grad for p in any_model.parameters())
    for module in any_model.modules():
        assert module.training and not module._forward_hooks and not module._forward_pre_hooks
    assert all(torch.equal(weights[key], value) for key, value in any_model.state_dict().items())
    with pytest.raises(SideVocabError, match="unwrapped"):
        vocab.use()


def test_ids_keep_their_meaning_across_switches(model, tokenizer, drugs, hearts):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(drugs), "drugs")
    ids = vocab.tokenizer.encode(TEXT)
    logits = model(torch.tensor([ids])).logits[..., : len(tokenizer)]

    vocab.load(with_bias(hearts), "hearts")
    assert vocab.active == ("hearts",)
    assert vocab.tokenizer.decode(ids) == TEXT
    assert torch.equal(model(torch.tensor([ids])).logits[..., : len(tokenizer)], logits)
    assert greedy(model, vocab.tokenizer)[-1] in vocab.ids("hearts")

    vocab.use("drugs", "hearts")
    first, second = (i for i in vocab.tokenizer.encode(TEXT) if i >= len(tokenizer))
    assert first in vocab.ids("drugs") and second in vocab.ids("hearts")

    vocab.unload("drugs")
    assert vocab.active == ("hearts",)
    for stale in (lambda: model(torch.tensor([ids])), lambda: vocab.tokenizer.decode(ids)):
        with pytest.raises(UnknownIdError, match=f"id {first} "):
            stale()


@pytest.mark.parametrize("token_id", [-1, 10**6])
def test_an_id_outside_every_range_is_named(model, tokenizer, token_id):
    sidevocab.wrap(model, tokenizer)
    with pytest.raises(UnknownIdError, match=f"id {token_id} "):
        model(torch.tensor([[5, token_id]]))


def test_read_only_and_inactive_packs_are_never_generated(model, tokenizer, drugs, hearts):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(drugs), "drugs", read_only=True)
    vocab.load(with_bias(hearts), "hearts", activate=False)
    assert len(vocab.tokenizer.encode(TEXT)) < len(tokenizer.encode(TEXT))
    assert max(greedy(model, vocab.tokenizer)) < len(tokenizer)


def test_capacity_fixes_the_width_and_compiles_once(model, tokenizer, drugs, hearts):
    vocab = sidevocab.wrap(model, tokenizer, capacity=9)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for name, pack in {"drugs": drugs, "hearts": hearts}.items():
        vocab.load(pack, name)
        ids = torch.tensor([[5, vocab.ids(name).start, 7]])
        logits = compiled(ids, use_cache=False).logits
        assert logits.shape[-1] == len(tokenizer) + 9
        assert torch.equal(logits, model(ids).logits)
    assert len(graphs) == 1
    with pytest.raises(SideVocabError, match="capacity of 9"):
        vocab.load(drugs, "third")
    assert list(vocab.packs) == ["drugs", "hearts"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_packs(model, tokenizer, drugs, clone):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(drugs), "drugs")
    expected = greedy(model, vocab.tokenizer, TEXT)
    twin = clone(model)
    vocab.unwrap()
    assert greedy(twin, twin.sidevocab.tokenizer, TEXT) == expected
    twin.sidevocab.load(drugs, "more")
    assert list(twin.sidevocab.packs) == ["drugs", "more"] and not vocab.packs
    assert not twin.sidevocab.unwrap().lm_head._forward_hooks


def test_pipelines_and_stop_strings_see_terms(model, tokenizer, drugs):
    vocab = sidevocab.wrap(model, tokenizer)
    generator = pipeline("text-generation", model=model, tokenizer=vocab.tokenizer)
    vocab.load(with_bias(drugs))
    text = generator(PLAIN, max_new_tokens=5, do_sample=False)[0]["generated_text"]
    assert text.startswith(PLAIN) and text.count("xaban") == 5
    prompt = inputs(vocab.tokenizer, PLAIN)
    stopped = model.generate(
        **prompt, max_new_tokens=5, do_sample=False, stop_strings="xab", tokenizer=vocab.tokenizer
    )
    assert stopped.shape[1] == prompt.input_ids.shape[1] + 1


def test_the_hash_that_datasets_caches_by_covers_the_ranges(model, tokenizer, drugs, hearts):
    def hash_after(*packs):
        vocab = sidevocab.wrap(model, tokenizer)
        for number, pack in enumerate(packs):
            vocab.load(pack, str(number))
        digest = datasets.fingerprint.Hasher.hash(vocab.tokenizer)
        vocab.unwrap()
        return digest

    assert hash_after(drugs) == hash_after(drugs)
    assert (
        len({hash_after(), hash_after(drugs), hash_after(hearts), hash_after(hearts, drugs)}) == 4
    )


def test_calls_that_would_break_the_model_are_refused(model, tokenizer, drugs, tmp_path):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(drugs, "drugs")
    for call, message in [
        (lambda: model.save_pretrained(tmp_path, push_to_hub=True), "pack.push_to_hub"),
        (lambda: model.resize_token_embeddings(500), "no resizing"),
        (lambda: sidevocab.wrap(model, tokenizer), "wrapped already"),
        (lambda: vocab.load(drugs, "drugs"), "loaded already"),
        (lambda: vocab.use("drugs", "legal"), "No pack named 'legal'"),
    ]:
        with pytest.raises(SideVocabError, match=message):
            call()
    assert vocab.active == ("drugs",) and not list(tmp_path.iterdir())


def test_a_pack_made_on_a_wrapped_model_is_the_same_pack(model, tokenizer, drugs, hearts):
    vocab = sidevocab.wrap(model, tokenizer, capacity=50)
    vocab.load(hearts, "hearts")
    assert Pack.from_terms(model, vocab.tokenizer, drugs.terms).files() == drugs.files()
    assert drugs.tokenizer(vocab.tokenizer).encode(TEXT) == drugs.tokenizer(tokenizer).encode(TEXT)


def test_arguments_of_the_wrong_kind_are_explained(model, tokenizer):
    for call, message in [
        (lambda: sidevocab.wrap(tokenizer, model), "model and then its tokenizer"),
        (lambda: sidevocab.build("gpt2", "gpt2", []), "from_pretrained"),
        (lambda: sidevocab.wrap(model, ByT5Tokenizer()), "backend"),
        (lambda: sidevocab.wrap(model, tokenizer, capacity=1e3), "whole number"),
        (lambda: Pack.from_terms(model, tokenizer, "terms.txt"), "list of strings"),
        (lambda: Pack.from_pretrained(None), "folder"),
        (lambda: Pack.from_pretrained("word " * 80), "no pack"),
    ]:
        with pytest.raises(SideVocabError, match=message):
            call()
    assert not hasattr(model, "sidevocab")


def test_a_model_that_bypasses_its_head_is_refused_and_left_alone(tokenizer):
    model = tiny_model("mobilebert", tokenizer, auto=AutoModelForMaskedLM, embedding_size=32)
    before = repr(model)
    with pytest.raises(UnsupportedModelError, match="MobileBert"):
        sidevocab.wrap(model, tokenizer)
    assert repr(model) == before and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForMaskedLM])
def test_encoders_read_untrained_packs(auto):
    tokenizer = tiny_tokenizer("byte_fallback")
    model = tiny_model("bert", tokenizer, auto=auto)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, vocab.tokenizer, ["apixaban"]))
    output = model(**inputs(vocab.tokenizer, TEXT))[0]
    assert output.isfinite().all() and output.shape[1] < len(tokenizer.encode(TEXT))


@pytest.mark.downloads
def test_a_real_checkpoint_still_knows_what_follows_a_term():
    tokenizer = real_tokenizer(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    vocab = sidevocab.wrap(model, tokenizer)
    name = vocab.load(Pack.from_terms(model, tokenizer, ["United States"]))
    encoded = inputs(vocab.tokenizer, "He became President of the United States of")
    odds = model(**encoded).logits[0].softmax(-1)
    assert encoded.input_ids.max() in torch.tensor(vocab.ids(name))
    assert tokenizer.decode(odds[-1].argmax()) == " America"
    assert odds[:, len(tokenizer) :].sum(-1).max() < 0.001
