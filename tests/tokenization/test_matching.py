import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sidevocab.tokenization.matching import Trie, merge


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

    # A long stream is searched in another way. The second trie only has what the first lacks.
    tries = [Trie(enumerate(forms[:3], 10)), Trie(enumerate(forms, 10))]
    assert (
        merge(np.tile(symbols, 2000), np.tile(edges, 2000), tries).ids.tolist() == expected * 2000
    )


def test_many_forms_that_share_slots_of_the_hash_table_are_all_found():
    rng = np.random.default_rng(0)
    forms = list(dict.fromkeys(map(tuple, rng.integers(50_000, size=(5000, 3)).tolist())))
    symbols = np.array([symbol for form in forms for symbol in (*form, -1)])
    merged = merge(symbols, np.ones(len(symbols), bool), [Trie(enumerate(forms, 50_000))])
    assert merged.ids[::2].tolist() == list(range(50_000, 50_000 + len(forms)))
