"""Listed terms keep the budget too."""

from contextlib import suppress

import pytest
import torch
from models import COMMON, masked_tokenizer, sentences, tiny_bert

import sidevocab
from sidevocab import Outcome, Pack
from sidevocab.building.merged import budget, encoder
from sidevocab.errors import BudgetError
from sidevocab.evaluation.synthetic import sample_out_of_domain
from sidevocab.model.view import ModelView

TERMS = ["apixaban", "renal stenosis", "warfarin"]
DOCUMENTS = sentences([*COMMON * 2, *TERMS], 200)


@pytest.fixture
def base():
    tokenizer = masked_tokenizer()
    return tiny_bert(tokenizer, pad_token_id=0, initializer_range=0.3), tokenizer


def build(base, **options):
    options = {"tokens": 3000, "max_cost": 30, "max_ordinary_cost": 50} | options
    return sidevocab.build(
        *base, DOCUMENTS, terms=TERMS, merge_terms=True, progress=False, **options
    )


def with_harm(monkeypatch, harm_of):
    """Add to the measured cost, and to each use's, for as long as a term is kept."""
    measure = budget.Validation._measure

    def harmed(result, kind):
        figures, uses = measure(result, kind)
        harms = {i: harm_of.get(term.text, 0) for i, (term, _) in result.student.entries}
        cost = figures.cost + 100 * sum(harms[i] for i in {use.token_id for use in uses})
        uses = [use._replace(cost=harms[use.token_id]) for use in uses]
        return figures.model_copy(update={"cost": cost}), uses

    monkeypatch.setattr(budget.Validation, "_measure", harmed)


def test_the_dearest_term_stays_in_base_tokens_and_the_account_says_so(base, monkeypatch):
    with_harm(monkeypatch, {"renal stenosis": 1})
    pack = build(base)
    assert [term.text for term in pack.terms] == ["apixaban", "warfarin"]
    assert [entry.outcome for entry in pack.account][1] is Outcome.HARMFUL
    assert pack.manifest.training.held_out.cost < 30

    kept = build(base, keep_terms=True)
    assert len(kept.terms) == 3 and b"OVER the budget" in kept.files()["README.md"]


def test_no_pack_is_made_if_every_term_does_harm(base, monkeypatch):
    with_harm(monkeypatch, dict.fromkeys(TERMS, 1))
    with pytest.raises(BudgetError, match="--keep-terms"):
        build(base)


def test_eval_fails_an_untrained_pack_that_does_harm(base):
    model, tokenizer = base
    ids = tokenizer(DOCUMENTS[0], return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(40):  # The base learns one text by heart, so it has much to lose.
        inputs = ids.clone()
        inputs[0, step % 4 :: 4] = tokenizer.mask_token_id
        model(inputs, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    pack = Pack.from_terms(model, tokenizer, TERMS)
    report = sidevocab.evaluate(model, tokenizer, pack, DOCUMENTS[:1], progress=False)
    assert "In-domain loss within 2%" in [
        check.label for check in report.checks if check.passed is False
    ]
    assert report.figures["neighbours"].pack > report.figures["neighbours"].base


def test_a_term_that_the_corpus_lacks_is_checked_on_synthetic_text(base, monkeypatch):
    with_harm(monkeypatch, {"zolpidem": 3})
    options = {"tokens": 3000, "max_cost": 30, "max_ordinary_cost": 500, "progress": False}
    options["merge_terms"] = True
    pack = sidevocab.build(*base, DOCUMENTS, terms=["apixaban", "zolpidem"], **options)
    assert [term.text for term in pack.terms] == ["apixaban"]

    unseen = sidevocab.build(*base, DOCUMENTS, terms=["zolpidem"], keep_terms=True, **options)
    assert b"within the budget of 30%" not in unseen.files()["README.md"]


def test_high_side_logits_are_lowered_before_any_term_is_left_out(base, monkeypatch):
    monkeypatch.setattr(encoder, "_OVERCONFIDENCE", -4.0)
    pack = build(base, max_cost=2)
    assert len(pack.terms) == 3 and pack.manifest.training.held_out.cost < 2
    monkeypatch.setattr(budget, "_MAX_LOWERINGS", 0)
    with suppress(BudgetError):
        assert len(build(base, max_cost=2).terms) < 3


def test_no_synthetic_text_is_made_around_what_the_base_cannot_read(base):
    texts = sample_out_of_domain(ModelView(*base), ["𬭊𬬻", "one day"] * 4, 12, show=False)
    assert all("one" in text and "𬭊" not in text for text in texts)
