import json
import math
import re

import pytest
import torch
from models import (
    COMMON,
    QUICK,
    domain_documents,
    masked_tokenizer,
    sentences,
    tiny_model,
    tiny_tokenizer,
    with_bias,
)
from scoring import Reading
from transformers import AutoModelForMaskedLM

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.evaluation.report import Report
from sidevocab.evaluation.terms import related_row
from sidevocab.host.view import ModelView
from sidevocab.initializers.sources import Sources
from sidevocab.runtime.router import Router
from sidevocab.tokenization.backend import MergingBackend
from sidevocab.tokenization.base_encoder import BaseEncoder

TEXTS = [document[:100].strip() for document in domain_documents(8, seed=5)]
ORDINARY = [document[:100].strip() for document in sentences(COMMON, 4)]


def evaluate(model, tokenizer, pack, **options):
    return sidevocab.evaluate(model, tokenizer, pack, TEXTS, progress=False, **options)


def failed(report):
    return [check.label for check in report.checks if check.passed is False]


@pytest.fixture(scope="module")
def built():
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    return sidevocab.build(model, tokenizer, domain_documents(40), progress=False, **QUICK)


def test_the_figures_are_those_that_plain_scoring_gives(model, tokenizer, built):
    report = evaluate(model, tokenizer, built, ordinary=ORDINARY)
    base, vocab = Reading.of(model, tokenizer, TEXTS, 8), sidevocab.wrap(model, tokenizer)
    vocab.load(built)
    expected, domain = base.compare(model, vocab.tokenizer), report.figures["domain"]
    assert [domain.base, domain.pack] == pytest.approx(expected["bits_per_byte"], abs=1e-3)
    assert domain.interval[0] < domain.change < domain.interval[1]
    tokens = report.figures["tokens"]
    assert tokens.change == pytest.approx(-expected["tokens_saved"], abs=0.01)
    assert sum(term.tokens_saved for term in report.terms) == tokens.base - tokens.pack
    by_term = sum((term.cost or 0) * term.scored_uses for term in report.terms)
    nats = (domain.pack - domain.base) * math.log(2) * len("".join(TEXTS).encode())
    assert by_term + report.nats_elsewhere == pytest.approx(nats, abs=0.5)
    assert len(report.curves) == 3 and all(c[-1] < c[0] for c in list(report.curves.values())[:1])
    assert "".join(t for tokens, _ in report.samples[0] for t in tokens if t != "…") == TEXTS[0]


def test_a_wrapped_model_is_built_on_measured_and_exported_as_its_base(tokenizer, tmp_path):
    def outcomes(model, tokenizer):
        pack = sidevocab.build(model, tokenizer, domain_documents(40), progress=False, **QUICK)
        comparison = sidevocab.export(model, tokenizer, pack, tmp_path, TEXTS, overwrite=True)
        return pack.files(), evaluate(model, tokenizer, pack).figures["domain"], comparison

    model = tiny_model("phi", tokenizer)
    expected, vocab = outcomes(model, tokenizer), sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, ["one day"])), is_trainable=True)
    trainable, text = (
        [p.requires_grad for p in model.parameters()],
        vocab.generate("we saw", max_new_tokens=5),
    )
    assert outcomes(model, vocab.tokenizer) == expected
    assert [p.requires_grad for p in model.parameters()] == trainable
    assert vocab.generate("we saw", max_new_tokens=5) == text


def test_a_masked_pack_is_measured_beside_its_terms():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, pad_token_id=0)
    pack = Pack.from_terms(model, tokenizer, [Term("apixaban", full_form="day"), "肌", "梗"])
    report = evaluate(model, tokenizer, pack, ordinary=ORDINARY)
    figures = report.figures
    assert all("[UNK]" in tokens[0] for s in report.samples for tokens, term in s if term == "肌")
    assert report.passed and figures["unknown"].base > figures["unknown"].pack == 0
    assert figures["domain"].change and figures["ordinary"].change == pytest.approx(0, abs=0.01)
    assert report.terms[0].nearest[0] == "day" and report.terms[1].is_near_related is None


def test_each_check_can_fail(model, tokenizer, monkeypatch):
    terms = [Term("apixaban", similar=["day"]), "atrial fibrillation"]
    pack = Pack.from_terms(model, tokenizer, terms, initializer="similar")
    report = evaluate(model, tokenizer, pack)
    assert [check.passed for check in report.checks] == [True] * 5
    assert failed(evaluate(model, tokenizer, with_bias(pack, 20))) == ["Ordinary text within 2%"]

    loud = evaluate(model, tokenizer, with_bias(pack, 20), ordinary=ORDINARY)
    assert failed(loud) == ["Ordinary text within 2%"]
    assert (
        loud.figures["terms_written_outside"].pack > 50 > loud.figures["terms_written_outside"].base
    )
    far = Pack.from_terms(model, tokenizer, terms, initializer=lambda _, s: -s.row("day"))
    assert failed(evaluate(model, tokenizer, far)) == ["Terms near related words"]

    assert failed(evaluate(model, tokenizer, with_bias(pack, float("nan")))) == ["Finite rows"]

    after_head = Router.after_head
    monkeypatch.setattr(Router, "after_head", lambda *args: after_head(*args) * 1.0000002)
    monkeypatch.setattr(MergingBackend, "decode", lambda *args, **options: "lost")
    assert failed(evaluate(model, tokenizer, pack)) == ["Round trip", "Base unchanged"]


def test_the_page_keeps_terms_as_data(model, tokenizer, tmp_path):
    terms = ["</script><script>alert(1)</script>", "心肌梗死", "REPORT_DATA"]
    report = evaluate(model, tokenizer, Pack.from_terms(model, tokenizer, terms))
    for name in ("report.html", "report.json"):
        report.save(tmp_path / name)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    data = json.loads(re.search('id="data">(.*?)</script>', page)[1])
    assert [term["text"] for term in data["terms"]] == terms and "<script>alert" not in page
    assert Report.load(tmp_path / "report.json") == report


@pytest.mark.parametrize("how", ["prune", "pull", "retrain"])
def test_poor_terms_are_mended_in_one_step(model, tokenizer, how):
    def away(term, sources):
        return -sources.row("day") / 2 if term.similar else None

    terms = [Term("apixaban", similar=["day"]), "never in the text"]
    pack = Pack.from_terms(model, tokenizer, terms, initializer=away)
    report = evaluate(model, tokenizer, pack)
    assert report.poor_terms == ["apixaban"]
    options = QUICK | {"size": None, "progress": False}
    mended = sidevocab.mend(model, tokenizer, pack, report, how, domain_documents(40), **options)
    assert mended.rollback(1).files() == pack.files()
    after = {term.text: term for term in evaluate(model, tokenizer, mended).terms}
    with pytest.raises(SideVocabError, match="another pack"):
        sidevocab.mend(model, tokenizer, mended, report, how)
    if how == "prune":
        assert "apixaban" not in after
    elif how == "pull":
        assert after["apixaban"].nearest[0] == "day"
    else:
        assert after["apixaban"].is_near_related and mended.versions[-1].training


@pytest.mark.parametrize("table", ["full", "clusters", "none"])
def test_pulling_moves_a_row_half_way_and_leaves_the_head_as_it_was(model, tokenizer, table):
    built = sidevocab.build(
        model, tokenizer, domain_documents(40), progress=False, table=table, **QUICK
    )
    pack = built.add_terms(model, tokenizer, [Term("warfarin", similar=["day"])])
    report, view = evaluate(model, tokenizer, pack), ModelView(model, tokenizer)
    poor = [report.terms[at].model_copy(update={"is_near_related": False}) for at in (1, 3, -1)]
    pulled = sidevocab.mend(
        model, tokenizer, pack, report.model_copy(update={"terms": poor}), "pull"
    )
    before, after = pack.rows(view), pulled.rows(view)
    for old, new in zip([pack.terms[at] for at in (1, 3, -1)], pulled.terms[-3:], strict=True):
        assert old == new and (old in pack.trained_terms) == (new in pulled.trained_terms)
        was, now = list(pack.slots(old)), list(pulled.slots(new))
        related = related_row(old, Sources(view, BaseEncoder(tokenizer)))
        distances = [
            (rows - related).norm(dim=1) for rows in (before.inputs[was], after.inputs[now])
        ]
        torch.testing.assert_close(distances[1], distances[0] / 2, atol=0.02, rtol=0)
        torch.testing.assert_close(after.outputs[now], before.outputs[was])
        torch.testing.assert_close(after.bias[now], before.bias[was])
    assert b"when version 1's terms were trained" in pulled.files()["README.md"]
    assert pulled.rollback(2).files() == pack.files() and len(pulled.terms) == len(pack.terms)


@pytest.mark.parametrize("how", ["pull", "retrain"])
def test_a_pack_of_one_poor_term_can_be_mended(model, tokenizer, how, tmp_path):
    pack = Pack.from_terms(model, tokenizer, ["apixaban"], initializer=lambda t, s: -s.row(t.text))
    arguments = model, tokenizer, pack, evaluate(model, tokenizer, pack)
    with pytest.raises(SideVocabError, match="none would be left"):
        sidevocab.mend(*arguments, "prune")
    options = QUICK | {"size": None, "progress": False}
    sidevocab.mend(*arguments, how, domain_documents(40), **options).save_pretrained(tmp_path)
    mended = Pack.from_pretrained(tmp_path)
    assert [t.text for t in mended.terms] == ["apixaban"] and mended.trained == (how == "retrain")


def test_no_term_is_blamed_for_the_quiet_of_an_untrained_one(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban", "atrial fibrillation"])
    texts = [f"{start} saw apixaban for atrial fibrillation" for start in ("we", "they", "it")]
    (first, _) = sidevocab.evaluate(model, tokenizer, pack, texts, progress=False).terms
    assert first.scored_uses == 3 and abs(first.cost) < 2
