"""Leftmost-longest matching of forms, for a whole batch at once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidevocab.terms import Form
from sidevocab.tokenization.stream import Ints, to_symbol

_NODE_STRIDE = 1 << 32


class Trie:
    """Forms by their pieces. Every start in a stream walks down it together, a level at a time."""

    def __init__(self, forms: Iterable[tuple[int, Form]]) -> None:
        """Index `(token id, form)` pairs. Of two equal forms the first one wins."""
        children: dict[int, int] = {}
        token_ids: dict[int, int] = {}
        for token_id, form in forms:
            node = 0
            for piece in form:
                node = children.setdefault(
                    node * _NODE_STRIDE + to_symbol(piece), len(children) + 1
                )
            token_ids.setdefault(node, token_id)
        keys = sorted(children)
        # The last key is past every real one, so a search never runs off the end.
        self._keys = np.array([*keys, np.iinfo(np.int64).max])
        self._children = np.array([children[key] for key in keys], dtype=np.int64)
        self._token_ids = np.full(len(children) + 1, -1)
        self._token_ids[list(token_ids)] = list(token_ids.values())

    def extend(self, symbols: Ints, edges: NDArray[np.bool_], lengths: Ints, ids: Ints) -> None:
        """Write each match that is longer than `lengths` at its start into `lengths` and `ids`."""
        starts = np.flatnonzero(edges)
        nodes = np.zeros(len(starts), dtype=np.int64)
        depth = 0
        while len(starts):
            keys = nodes * _NODE_STRIDE + symbols[starts + depth]
            slots = self._keys.searchsorted(keys)
            alive = self._keys[slots] == keys
            starts, nodes = starts[alive], self._children[slots[alive]]
            depth += 1
            found = self._token_ids[nodes]
            whole = (found >= 0) & edges[starts + depth] & (lengths[starts] < depth)
            lengths[starts[whole]], ids[starts[whole]] = depth, found[whole]


@dataclass(frozen=True)
class Merged:
    """A stream after merging: token `i` has id `ids[i]` and starts at symbol `starts[i]`."""

    ids: Ints
    starts: Ints


def merge(symbols: Ints, edges: NDArray[np.bool_], tries: Iterable[Trie]) -> Merged:
    """Merge every match. The leftmost wins, then the longest, then the earliest trie's."""
    lengths = np.zeros(len(symbols), dtype=np.int64)
    ids = symbols.copy()
    for trie in tries:
        trie.extend(symbols, edges, lengths, ids)

    candidates = np.flatnonzero(lengths)
    taken, free = [], 0
    for start, end in zip(
        candidates.tolist(), (candidates + lengths[candidates]).tolist(), strict=True
    ):
        if start >= free:
            taken.append(start)
            free = end

    matches = np.array(taken, dtype=np.int64)
    inside = np.zeros(len(symbols) + 1, dtype=np.int8)
    inside[matches + 1] += 1
    inside[matches + lengths[matches]] -= 1
    starts = np.flatnonzero(inside[:-1].cumsum() == 0)
    return Merged(ids[starts], starts)
