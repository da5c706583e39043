"""A causal model merges terms only on request."""

from dataclasses import replace

import pytest
import torch
from drafts import built_pack, peaked_model
from models import FORMAT_1, JARGON, QUICK, domain_documents, save_base
from typer.testing import CliRunner

import sidevocab
from sidevocab import Pack, SideVocabError, Term, cli
from sidevocab.errors import ConfigError, CorpusError, ExportError, PackError

TEXT = domain_documents(1, seed=9)[0]
DRAFTING = {"tokens": 1000, "precision": "float32", "progress": False}


@pytest.fixture
def model(tokenizer):
    return peaked_model("llama", tokenizer)


def as_released(pack):
    """Return a built pack with the settings of a release that had no `merge_terms`."""
    (version,) = pack.versions
    settings = version.training.settings.replace(merge_terms=False)
    training = version.training.model_copy(update={"settings": settings})
    versions = (version.model_copy(update={"training": training}),)
    return replace(pack, manifest=pack.manifest.model_copy(update={"versions": versions}))


def loaded(model, tokenizer, pack, **options):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack, **options)
    return vocab


def merges(tokenizer, text=TEXT):
    return tokenizer.encode(text) != tokenizer.base_tokenizer.encode(text)


def test_a_default_build_is_an_exact_one(model, tokenizer, caplog):
    pack = sidevocab.build(model, tokenizer, domain_documents(), **DRAFTING)
    exact = sidevocab.build(model, tokenizer, domain_documents(), exact=True, **DRAFTING)
    assert pack.exact and not pack.merge_terms and pack.files() == exact.files()
    assert not merges(loaded(model, tokenizer, pack).tokenizer) and not caplog.text
    with pytest.raises(SideVocabError, match="build it again with --merge-terms"):
        model.sidevocab.load(pack, "other", merge_terms=True)


def test_options_that_need_merging_are_named(model, tokenizer, caplog):
    options = {"size": 5, "fidelity": False, "ordinary": ["a day"]}
    assert sidevocab.build(model, tokenizer, domain_documents(), **options, **DRAFTING).exact
    assert "no effect: size, fidelity, ordinary." in caplog.text and "--merge-terms" in caplog.text
    for options in {"terms": JARGON}, {"extend": as_released(built_pack())}:
        with pytest.raises(ConfigError, match="merge_terms=True"):
            sidevocab.build(model, tokenizer, domain_documents(), **options)
    with pytest.raises(ConfigError, match="no terms"):
        sidevocab.build(model, tokenizer, domain_documents(), exact=True, merge_terms=True)


def test_a_drafter_learns_from_text_of_which_none_could_be_held_out(model, tokenizer):
    templated = [f"Ticket {number}. {TEXT}" for number in range(40)]
    with pytest.raises(CorpusError, match="repeat each other"):
        sidevocab.build(model, tokenizer, templated, **QUICK)
    assert sidevocab.build(model, tokenizer, templated, **DRAFTING).drafter
    assert sidevocab.build(model, tokenizer, templated[:5], exact=True, **DRAFTING).drafter
    with pytest.raises(CorpusError, match="too few"):
        sidevocab.build(model, tokenizer, templated[:2], **DRAFTING)


@pytest.mark.parametrize(
    ("is_released", "options", "expected"),
    [
        (False, {}, True),
        (False, {"merge_terms": False}, False),
        (False, {"exact": True}, False),
        (True, {}, False),
        (True, {"read_only": False}, False),
        (True, {"merge_terms": True}, True),
        (True, {"read_only": True}, True),
        (True, {"is_trainable": True}, True),
    ],
)
def test_a_pack_merges_if_it_was_built_or_loaded_so(
    model, tokenizer, is_released, options, expected, caplog, tmp_path
):
    pack = as_released(built_pack()) if is_released else built_pack()
    vocab = loaded(model, tokenizer, pack, **options)
    assert merges(vocab.tokenizer) == expected == bool(vocab.ids("default"))
    assert vocab.registry.active.drafts and vocab.packs["default"] is pack
    assert caplog.text.count("merge_terms=True") == (is_released and not expected)
    if options.keys() <= {"merge_terms"}:
        assert pack.tokenizer(tokenizer, **options).encode(TEXT) == vocab.tokenizer.encode(TEXT)

    model.save_pretrained(tmp_path)
    restored = sidevocab.from_pretrained(tmp_path, peaked_model("llama", tokenizer))
    assert restored.tokenizer.encode(TEXT) == vocab.tokenizer.encode(TEXT)


@pytest.mark.parametrize("other", ["read_only", "is_trainable"])
def test_options_that_contradict_each_other_are_refused(model, tokenizer, other):
    vocab = sidevocab.wrap(model, tokenizer)
    with pytest.raises(SideVocabError, match="Leave out merge_terms=False"):
        vocab.load(built_pack(), merge_terms=False, **{other: True})
    with pytest.raises(SideVocabError, match="Leave out exact"):
        vocab.load(built_pack(), merge_terms=True, exact=True)


def test_added_terms_keep_their_ids_beside_terms_that_are_not_merged(model, tokenizer):
    added = ["warfarin", Term("[TRADE]", control=True)]
    pack = as_released(built_pack()).add_terms(model, tokenizer, added)
    vocab, text = loaded(model, tokenizer, pack), "warfarin[TRADE]"
    ids = vocab.tokenizer.encode(text)
    assert len(ids) == 2 and ids == pack.tokenizer(tokenizer, merge_terms=True).encode(text)
    assert not merges(vocab.tokenizer) and vocab.registry.active.pointer is None
    built_ids = [vocab.ids("default")[slot] for slot in range(*pack.versions[0].ids)]
    assert model(torch.tensor([ids])).logits[..., built_ids].max() < -1000


def test_terms_that_the_user_has_tuned_are_tokens(model, tokenizer):
    vocab = loaded(model, tokenizer, as_released(built_pack()), is_trainable=True)
    next(vocab.parameters()).data += 0.1
    assert merges(vocab.packs["default"].tokenizer(tokenizer))


def test_a_released_pack_gives_tokens_for_its_added_terms_alone():
    vocab = sidevocab.from_pretrained(FORMAT_1 / "causal_pack", FORMAT_1 / "causal_base")
    assert merges(vocab.tokenizer, "[TRADE]") and not merges(vocab.tokenizer, "we saw apixaban")


def test_a_pack_is_used_in_one_way(model, tokenizer):
    options = QUICK | {"size": None, "keep_terms": True, "merge_terms": False, "progress": False}
    grown = sidevocab.build(model, tokenizer, terms=["zolpidem"], extend=built_pack(), **options)
    assert grown.manifest.training.settings.merge_terms
    with pytest.raises(PackError, match="--merge-terms"):
        Pack.merge([as_released(built_pack()), built_pack()])


def test_eval_and_export_take_a_pack_as_it_loads(model, tokenizer, tmp_path):
    pack, options = as_released(built_pack()), {"passages": 2, "progress": False}
    report = sidevocab.evaluate(model, tokenizer, pack, [TEXT], **options)
    assert list(report.figures) == ["drafting_speed"] and report.pack_digest == pack.digest
    report = sidevocab.evaluate(model, tokenizer, pack, [TEXT], merge_terms=True, **options)
    assert report.figures["tokens"].change < 0
    with pytest.raises(ExportError, match="--merge-terms"):
        sidevocab.export(model, tokenizer, pack, tmp_path / "plain")


@pytest.mark.parametrize("command", ["tokenize", "generate"])
def test_commands_take_the_option(model, tokenizer, command, tmp_path):
    save_base(model, tokenizer, tmp_path / "base")
    as_released(built_pack()).save_pretrained(tmp_path / "old")
    built_pack().save_pretrained(tmp_path / "new")

    def run(pack, *options):
        words = [command, str(tmp_path / pack), TEXT[:80], "--model", str(tmp_path / "base")]
        return CliRunner().invoke(cli.app, [*words, *options], catch_exceptions=False).stdout

    assert run("old", "--merge-terms") == run("new") != run("old")
    assert run("new", "--no-merge-terms") == run("old")


def test_a_pack_with_a_token_of_the_base_loads_as_exact(model, tokenizer):
    pack = built_pack().add_terms(model, tokenizer, [Term(tokenizer.unk_token, control=True)])
    ids = torch.tensor([[tokenizer.unk_token_id, *tokenizer.encode(TEXT)]])
    expected = model(ids).logits
    assert pack.terms[-1].base_id == tokenizer.unk_token_id
    assert not loaded(model, tokenizer, pack, exact=True).ids("default")
    assert torch.equal(model(ids).logits, expected)
