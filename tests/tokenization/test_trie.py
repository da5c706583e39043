import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sidevocab.tokenization.trie import Trie, merge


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
