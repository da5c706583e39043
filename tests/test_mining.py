import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import SMOL, real_tokenizer

from sidevocab import Term
from sidevocab.mining.prices import Prices
from sidevocab.mining.ranking import rank_terms, with_usage
from sidevocab.mining.selection import select_terms
from sidevocab.mining.text import WindowedText
from sidevocab.tokenization.speller import Speller
from sidevocab.tokenization.trie import Trie, merge


@pytest.fixture(scope="module")
def speller():
    return Speller(real_tokenizer(SMOL))


def among_numbers(phrases, count=40, separator=" "):
    """Documents in which nothing but `phrases` can be mined."""
    rng = random.Random(0)
    return [
        separator.join(f"{rng.randrange(10**5)}{separator}{phrase}" for phrase in phrases)
        for _ in range(count)
    ]


def prices_of(documents, speller, ordinary="Nothing.", surprising=()):
    text = WindowedText.of(documents, speller, 64)
    symbols = text.stream.symbols
    surprise = np.where(np.isin(symbols, surprising), 6.0, 0.5)
    expected = np.maximum(np.bincount(symbols[symbols >= 0]), 1.0)
    return Prices(text, surprise, expected, speller.bare.encode(ordinary).ids)


def mine(prices, speller, size=50):
    found = select_terms(prices, speller, size, cost=100, ordinary_cost=100)
    ranked = rank_terms([], speller.with_forms(found.terms), prices, ordinary_weight=1)
    return [term.text for term in ranked]


def test_the_parts_of_a_phrase_are_not_counted_again(speller):
    prices = prices_of(among_numbers(["acute renal artery stenosis", "apixaban"]), speller)
    assert sorted(mine(prices, speller)) == ["acute renal artery stenosis", "apixaban"]


def test_text_without_spaces_is_mined_in_whole_characters(speller):
    prices = prices_of(among_numbers(["心肌梗死", "人民法院"], separator=""), speller)
    assert sorted(mine(prices, speller)) == ["人民法院", "心肌梗死"]


def test_what_only_two_documents_repeat_is_left_out(speller):
    documents = among_numbers(["apixaban"])
    documents[3] += " Wolfeschlegelstein" * 50
    documents[30] += " Wolfeschlegelstein" * 50
    assert mine(prices_of(documents, speller), speller) == ["apixaban"]


def test_numbers_stay_out_of_terms(speller):
    prices = prices_of(among_numbers(["apixaban 25 rivaroxaban", "interleukin２"]), speller)
    assert sorted(mine(prices, speller)) == ["apixaban", "rivaroxaban"]


def test_of_equal_savings_the_cheaper_term_comes_first(speller):
    documents = among_numbers(["blood pressure", "heart rate", "risk factor"])
    surprising = speller.bare.encode(" rate").ids
    prices = prices_of(documents, speller, "A risk factor. " + "Nothing. " * 500, surprising)
    assert mine(prices, speller)[:2] == ["heart rate", "blood pressure"]
    assert mine(prices, speller, size=1) == ["heart rate"]


def test_tokens_saved_are_those_that_would_come_back(speller):
    text = WindowedText.of(
        ["a renal artery stenosis in a renal artery or renal artery"], speller, 64
    )
    terms = speller.with_forms([Term("renal artery stenosis"), Term("renal artery")])
    stenosis = len(speller.bare.encode(" stenosis").ids)
    counted = [(term.uses, term.tokens_saved) for term in with_usage(terms, text.stream)]
    assert counted == [(1, stenosis), (2, 2)]


def test_long_documents_are_windowed_not_cut_off(speller):
    document = "plain words here " * 200 + "🩺心" * 200
    text = WindowedText.of([document], speller, 64)
    assert "".join("".join(text.windows).split()) == "".join(document.split())
    assert np.diff(text.stream.text_starts).max() - 1 <= 64


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=30),
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), max_size=6),
)
def test_merging_agrees_with_a_plain_leftmost_longest_scan(tokens, forms):
    symbols, edges = zip(*tokens, (-1, True), strict=True)
    expected, at = [], 0
    while at < len(symbols):
        fitting = [
            f for f in forms if symbols[at : at + len(f)] == f and edges[at] and edges[at + len(f)]
        ]
        form = max(fitting, key=len, default=None)
        expected.append(10 + forms.index(form) if form else symbols[at])
        at += len(form) if form else 1
    merged = merge(np.array(symbols), np.array(edges), [Trie(enumerate(forms, 10))])
    assert merged.ids.tolist() == expected
