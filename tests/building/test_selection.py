import random

import numpy as np
import pytest
from models import SMOL, real_tokenizer

from sidevocab import Term
from sidevocab.building.mining.selection import CostModel, rank_terms, select_terms
from sidevocab.building.mining.text import WindowedText, with_usage
from sidevocab.tokenization.base_encoder import BaseEncoder

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def base_encoder():
    return BaseEncoder(real_tokenizer(SMOL))


def among_numbers(phrases, count=40, separator=" "):
    """Documents in which nothing but `phrases` can be mined."""
    rng = random.Random(0)
    return [
        separator.join(f"{rng.randrange(10**5)}{separator}{phrase}" for phrase in phrases)
        for _ in range(count)
    ]


def cost_model_of(documents, base_encoder, ordinary="Nothing.", surprising=()):
    text = WindowedText.of(documents, base_encoder, 64)
    symbols = text.stream.symbols
    nll = np.where(np.isin(symbols, surprising), 6.0, 0.5)
    expected = np.maximum(np.bincount(symbols[symbols >= 0]), 1.0)
    return CostModel(text, nll, expected, base_encoder.bare.encode(ordinary).ids)


def mine(cost_model, base_encoder, size=50):
    found = select_terms(cost_model, base_encoder, size, cost=100, ordinary_cost=100)
    ranked = rank_terms([], base_encoder.with_forms(found.terms), cost_model, ordinary_weight=1)
    return [term.text for term in ranked]


def test_the_parts_of_a_phrase_are_not_counted_again(base_encoder):
    cost_model = cost_model_of(
        among_numbers(["acute renal artery stenosis", "apixaban"]), base_encoder
    )
    assert sorted(mine(cost_model, base_encoder)) == ["acute renal artery stenosis", "apixaban"]


def test_text_without_spaces_is_mined_in_whole_characters(base_encoder):
    cost_model = cost_model_of(among_numbers(["心肌梗死", "人民法院"], separator=""), base_encoder)
    assert sorted(mine(cost_model, base_encoder)) == ["人民法院", "心肌梗死"]


def test_what_only_two_documents_repeat_is_left_out(base_encoder):
    documents = among_numbers(["apixaban"])
    documents[3] += " Wolfeschlegelstein" * 50
    documents[30] += " Wolfeschlegelstein" * 50
    assert mine(cost_model_of(documents, base_encoder), base_encoder) == ["apixaban"]


def test_numbers_stay_out_of_terms(base_encoder):
    cost_model = cost_model_of(
        among_numbers(["apixaban 25 rivaroxaban", "interleukin２"]), base_encoder
    )
    assert sorted(mine(cost_model, base_encoder)) == ["apixaban", "rivaroxaban"]


def test_of_equal_savings_the_cheaper_term_comes_first(base_encoder):
    documents = among_numbers(["blood pressure", "heart rate", "risk factor"])
    surprising = base_encoder.bare.encode(" rate").ids
    cost_model = cost_model_of(
        documents, base_encoder, "A risk factor. " + "Nothing. " * 500, surprising
    )
    assert mine(cost_model, base_encoder)[:2] == ["heart rate", "blood pressure"]
    assert mine(cost_model, base_encoder, size=1) == ["heart rate"]


def test_tokens_saved_are_those_that_would_come_back(base_encoder):
    text = WindowedText.of(
        ["a renal artery stenosis in a renal artery or renal artery"], base_encoder, 64
    )
    terms = base_encoder.with_forms([Term("renal artery stenosis"), Term("renal artery")])
    stenosis = len(base_encoder.bare.encode(" stenosis").ids)
    counted = [(term.uses, term.tokens_saved) for term in with_usage(terms, text.stream)]
    assert counted == [(1, stenosis), (2, 2)]


def test_long_documents_are_windowed_not_cut_off(base_encoder):
    document = "plain words here " * 200 + "🩺心" * 200
    text = WindowedText.of([document], base_encoder, 64)
    assert "".join("".join(text.windows).split()) == "".join(document.split())
    assert np.diff(text.stream.text_starts).max() - 1 <= 64
