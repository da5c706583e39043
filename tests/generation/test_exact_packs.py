"""Building, saving and loading packs that draft."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from drafts import always_drafting, exact_pack, pass_widths, peaked_model
from hypothesis import given
from hypothesis import strategies as st
from models import FORMAT_1, JARGON, domain_documents, masked_tokenizer, tiny_bert

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.errors import ConfigError, PackError
from sidevocab.generation.verifier import DynamicVerifier
from sidevocab.model.drafter import LONGEST_MATCH, extend_matches, match_lengths
from sidevocab.pack.weights import StoredDrafter

TEXT = domain_documents(1, seed=9)[0]


@pytest.fixture
def model(tokenizer):
    return peaked_model("llama", tokenizer)


def test_an_exact_pack_loads_that_way_and_adds_no_id(model, tokenizer, tmp_path):
    exact_pack().save_pretrained(tmp_path / "pack")
    assert Pack.from_pretrained(tmp_path / "pack").files() == exact_pack().files()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    logits = model(ids).logits
    vocab = sidevocab.from_pretrained(tmp_path / "pack", model, tokenizer)
    assert vocab.tokenizer.encode(TEXT) == ids[0].tolist()
    assert torch.equal(model(ids).logits, logits)
    for options in {"exact": False}, {"read_only": True}, {"is_trainable": True}:
        with pytest.raises(SideVocabError, match="a drafter and no terms"):
            vocab.load(exact_pack(), **options)


def test_a_model_that_has_drafted_can_be_copied(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(exact_pack())
    text = vocab.generate(TEXT[:50], max_new_tokens=12)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.sidevocab.generate(TEXT[:50], max_new_tokens=12) == text
    assert "generate" not in vars(vocab.unwrap())


def test_a_format_1_pack_drafts_by_copying():
    base = FORMAT_1 / "causal_base"
    vocab = sidevocab.from_pretrained(FORMAT_1 / "causal_pack", base, exact=True)
    options = {"min_new_tokens": 60, "max_new_tokens": 60}
    with always_drafting(), pass_widths(vocab.model) as widths:
        text = vocab.generate(TEXT[:80], **options)
    assert len(widths) < 60
    assert text == vocab.generate(TEXT[:80], None, **options)


def test_a_drafter_follows_a_pack_through_its_versions(model, tokenizer, tmp_path):
    listed = Pack.from_terms(model, tokenizer, JARGON)
    options = {"exact": True, "tokens": 1000, "progress": False}
    drafting = sidevocab.build(model, tokenizer, domain_documents(), extend=listed, **options)
    assert (drafting.terms, drafting.exact) == (listed.terms, False)
    assert drafting.remove_terms(JARGON[:1]).drafter is drafting.drafter
    assert drafting.rollback(1).files() == listed.files()
    grown = exact_pack().add_terms(model, tokenizer, JARGON)
    merged = Pack.merge([grown, drafting])
    assert merged.drafter is exact_pack().drafter
    merged.save_pretrained(tmp_path / "pack")
    assert Pack.from_pretrained(tmp_path / "pack").rollback(1).files() == exact_pack().files()


@pytest.mark.parametrize(
    "damage", [lambda ids: ids + 10**6, lambda ids: ids.flip(0), lambda ids: ids[1:]]
)
def test_a_drafter_with_wrong_tokens_is_refused(damage, tmp_path):
    stored = exact_pack().drafter.stored
    drafter = StoredDrafter({**stored, "tokens": damage(stored["tokens"])})
    replace(exact_pack(), drafter=drafter).save_pretrained(tmp_path / "pack")
    with pytest.raises(PackError, match="damaged"):
        Pack.from_pretrained(tmp_path / "pack")


def test_an_exact_build_needs_a_causal_model_and_a_corpus_and_takes_no_terms(model, tokenizer):
    documents, masked = domain_documents(), masked_tokenizer()
    with pytest.raises(ConfigError, match="corpus"):
        sidevocab.build(model, tokenizer, exact=True)
    with pytest.raises(ConfigError, match="no terms"):
        sidevocab.build(model, tokenizer, documents, terms=JARGON, exact=True)
    with pytest.raises(ConfigError, match="causal"):
        sidevocab.build(tiny_bert(masked), masked, documents, exact=True)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=30))
def test_match_lengths_are_those_of_common_suffixes(ids):
    def common(first, second):
        pairs = list(zip(first[::-1], second[::-1], strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    places = range(len(ids))
    expected = [
        [min(common(ids[:place], ids[: end + 1]), LONGEST_MATCH) for place in places]
        for end in places
    ]
    text, ends = torch.tensor(ids), torch.arange(len(ids))
    matches = match_lengths(text, ends)
    assert matches.tolist() == expected
    assert torch.equal(extend_matches(matches[:-1], text, text[1:]), matches[1:])


def test_eval_fails_a_pack_whose_drafted_text_differs(model, tokenizer, monkeypatch):
    def report():
        options = {"passages": 16, "progress": False}
        return sidevocab.evaluate(model, tokenizer, exact_pack(), domain_documents(4), **options)

    honest = report()
    assert honest.passed and honest.checks[0].detail == "2 of 2 greedy texts"
    assert honest.figures["drafting_speed"].pack > 0
    monkeypatch.setattr(DynamicVerifier, "keep", lambda self, paths: None)
    assert not report().passed
