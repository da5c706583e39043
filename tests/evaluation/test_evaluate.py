import json
import math
import re
from dataclasses import replace

import pytest
from models import (
    COMMON,
    QUICK,
    domain_documents,
    masked_tokenizer,
    sentences,
    tiny_bert,
    tiny_model,
    tiny_tokenizer,
    with_bias,
)
from scoring import TextScores
from transformers import AutoModelForMaskedLM

import sidevocab
from sidevocab import Pack, Term
from sidevocab.building.merged import encoder
from sidevocab.building.merged.budget import Validation, fit_budget
from sidevocab.evaluation.report import Report
from sidevocab.model.router import Router
from sidevocab.tokenization.backend import MergingBackend

TEXTS = [document[:100].strip() for document in domain_documents(8, seed=5)]
DENSE = [f"{text} apixaban for atrial fibrillation" for text in TEXTS]
ORDINARY = [document[:100].strip() for document in sentences(COMMON, 4)]


def evaluate(model, tokenizer, pack, texts=TEXTS, **options):
    return sidevocab.evaluate(model, tokenizer, pack, texts, progress=False, **options)


def failed(report):
    return [check.label for check in report.checks if check.passed is False]


@pytest.fixture(scope="module")
def built():
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    return sidevocab.build(model, tokenizer, domain_documents(40), progress=False, **QUICK)


def test_the_figures_are_those_that_plain_scoring_gives(model, tokenizer, built):
    report = evaluate(model, tokenizer, built, ordinary=ORDINARY)
    base, vocab = TextScores.of(model, tokenizer, TEXTS, 8), sidevocab.wrap(model, tokenizer)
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
    assert report.curves == built.manifest.training.curves
    assert [curve[-1] < curve[0] for curve in report.curves.values()] == [True] * 4
    shown = ["".join(token for tokens, _ in spans for token in tokens) for spans in report.samples]
    assert [text.replace("…", "") for text in shown] == [TEXTS[0], TEXTS[2], TEXTS[5]]


def test_only_the_bytes_that_fit_the_context_count_on_long_passages(tokenizer):
    model = tiny_model("llama", tokenizer, max_position_embeddings=128)
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    figures = evaluate(model, tokenizer, pack, ordinary=ORDINARY, passages=8).figures
    assert figures["long"].base == pytest.approx(figures["domain"].base, rel=0.2)


def test_a_wrapped_model_is_built_on_measured_and_exported_as_its_base(tokenizer, tmp_path):
    def outcomes(model, tokenizer):
        pack = sidevocab.build(model, tokenizer, domain_documents(40), progress=False, **QUICK)
        comparison = sidevocab.export(model, tokenizer, pack, tmp_path, TEXTS, overwrite=True)
        return pack.files(), evaluate(model, tokenizer, pack).figures["domain"], comparison

    model = tiny_model("phi", tokenizer)
    expected, vocab = outcomes(model, tokenizer), sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, ["one day"])), is_trainable=True)
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    text = vocab.generate("we saw", max_new_tokens=5)
    assert any(trainable) and "one day" in text
    assert outcomes(model, vocab.tokenizer) == expected
    assert [parameter.requires_grad for parameter in model.parameters()] == trainable
    assert vocab.generate("we saw", max_new_tokens=5) == text


def test_a_masked_pack_is_measured_beside_its_terms():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, pad_token_id=0)
    pack = Pack.from_terms(model, tokenizer, [Term("apixaban", full_form="day"), "肌", "梗"])
    report = evaluate(model, tokenizer, pack, DENSE, ordinary=ORDINARY)
    figures = report.figures
    assert report.passed and figures["unknown"].base > figures["unknown"].pack == 0
    assert figures["domain"].change and figures["ordinary"].change == pytest.approx(0, abs=0.01)
    assert report.terms[0].nearest[0] == "day" and report.terms[1].is_near_related is None


def test_a_sample_shows_the_unknown_token_that_a_term_replaces():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, pad_token_id=0)
    pack = Pack.from_terms(model, tokenizer, ["肌"])
    report = sidevocab.evaluate(model, tokenizer, pack, ["we saw 心肌 one day"], progress=False)
    (spans,) = report.samples
    assert [(tokens, term) for tokens, term in spans if term] == [([" [UNK]"], "肌")]


@pytest.mark.parametrize(
    ("texts", "ordinary", "label"),
    [
        (ORDINARY, ORDINARY, "In-domain loss within 2%"),
        (DENSE[:3], ORDINARY, "In-domain loss within 2%"),
        (DENSE, ["one day"], "Ordinary (out-of-domain) loss within 2%"),
    ],
)
def test_a_check_with_too_few_cases_has_not_passed(texts, ordinary, label):
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer, pad_token_id=0)
    pack = Pack.from_terms(model, tokenizer, ["apixaban", "atrial fibrillation"])
    report = evaluate(model, tokenizer, pack, texts, ordinary=ordinary)
    assert [check.label for check in report.checks if not check.passed] == [label]
    assert not report.passed and not failed(report)
    assert f'too few cases to check "{label}"' in report.verdict


def test_ordinary_text_is_held_to_the_packs_own_limit(model, tokenizer, built):
    report = evaluate(model, tokenizer, built, ordinary=ORDINARY)
    (check,) = [check for check in report.checks if check.label.startswith("Ordinary")]
    assert check.label == "Ordinary (out-of-domain) loss within 50%" and check.passed
    assert b"within the budget of 50%" in built.files()["README.md"]


def test_a_build_with_no_corpus_and_eval_apply_one_budget():
    tokenizer = masked_tokenizer()
    model, terms = tiny_bert(tokenizer, pad_token_id=0).bert, ["apixaban", "atrial fibrillation"]

    def build(**options):
        return sidevocab.build(
            model, tokenizer, terms=terms, tokens=1000, progress=False, **options
        )

    limit = build(max_cost=100).manifest.training.held_out.cost / 2
    pack = build(max_cost=limit)
    assert len(pack.terms) == 2
    assert f"within the budget of {limit:g}%" in pack.files()["README.md"].decode()
    texts = [f"{word} saw {term} one day" for term in terms for word in COMMON[:8]]
    report = evaluate(model, tokenizer, pack, texts)
    assert report.figures["domain"].change > limit
    assert [check.label for check in report.checks if not check.passed] == []
    assert not any(check.label.startswith("Ordinary") for check in report.checks)

    over = build(max_cost=limit / 100, keep_terms=True)
    assert b"OVER the budget" in over.files()["README.md"]
    assert not evaluate(model, tokenizer, over, texts).passed


def test_text_whose_terms_are_left_out_does_not_dilute_the_cost_of_embeddings(monkeypatch):
    tokenizer = masked_tokenizer()
    model, measured = tiny_bert(tokenizer, pad_token_id=0).bert, []

    def measure_the_first_term(student):
        first = student.with_first(1)
        windows = student.held_out["held-out"]
        holding = [window for window in windows if "apixaban" in window.text]
        assert 0 < len(holding) < len(windows)
        for part in windows, holding:
            measured.append(Validation(replace(first, held_out={"held-out": part})).held_out.cost)
        return fit_budget(student)

    monkeypatch.setattr(encoder, "fit_budget", measure_the_first_term)
    terms = ["apixaban", "warfarin", "heparin", "zolpidem"]
    sidevocab.build(model, tokenizer, terms=terms, tokens=1000, keep_terms=True, progress=False)
    assert measured[0] == pytest.approx(measured[1], abs=0.011) and measured[0] > 0.1


def test_terms_added_without_training_are_excused_on_long_passages_too(model, tokenizer, built):
    pack = Pack.merge([built, with_bias(Pack.from_terms(model, tokenizer, ["warfarin"]), -500)])
    report = evaluate(model, tokenizer, pack, [f"{text} warfarin" for text in TEXTS], passages=8)
    assert min(report.figures[kind].change for kind in ("domain", "long")) > 2
    assert not {"In-domain loss within 2%", "Loss on long passages within 2%"} & {*failed(report)}


def test_a_pack_with_nothing_to_check_is_refused_and_not_passed(model, tokenizer):
    pack = sidevocab.build(model, tokenizer, TEXTS, exact=True, tokens=1000, progress=False)
    with pytest.raises(sidevocab.SideVocabError, match="causal model"):
        evaluate(model.model, tokenizer, pack)


def test_each_check_can_fail(model, tokenizer, monkeypatch):
    terms = [Term("apixaban", similar=["day"]), "atrial fibrillation"]
    pack = Pack.from_terms(model, tokenizer, terms, initializer="similar")
    report = evaluate(model, tokenizer, pack, DENSE)
    assert [check.passed for check in report.checks] == [True] * 7
    assert report.passed and report.verdict == "The pack passed every check."
    costs = ["In-domain loss within 2%", "Ordinary (out-of-domain) loss within 2%"]
    assert failed(evaluate(model, tokenizer, with_bias(pack, 20))) == costs

    lifted = evaluate(model, tokenizer, with_bias(pack, 20), ordinary=ORDINARY)
    assert failed(lifted) == costs and all(cost in lifted.verdict for cost in costs)
    terms_written = lifted.figures["terms_written_outside"]
    assert terms_written.pack > 50 > terms_written.base

    far = Pack.from_terms(model, tokenizer, terms, initializer=lambda _, s: -s.row("day"))
    assert failed(evaluate(model, tokenizer, far)) == ["Terms near related words"]

    assert failed(evaluate(model, tokenizer, with_bias(pack, float("nan")))) == ["Finite weights"]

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
    assert data["verdict"] == report.verdict
    assert Report.load(tmp_path / "report.json") == report


def test_no_term_is_blamed_for_the_low_logits_of_an_untrained_one(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban", "atrial fibrillation"])
    texts = [f"{start} saw apixaban for atrial fibrillation" for start in ("we", "they", "it")]
    (first, _) = sidevocab.evaluate(model, tokenizer, pack, texts, progress=False).terms
    assert first.scored_uses == 3 and abs(first.cost) < 2
