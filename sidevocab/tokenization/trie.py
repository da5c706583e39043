"""Leftmost-longest matching of forms."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidevocab.terms import Form
from sidevocab.tokenization.stream import Ints, to_symbol

_NODE_STRIDE = 1 << 32


class Trie:
    """Forms by their pieces. Nodes lie far apart, so that `node + symbol` names an edge."""

    def __init__(self, forms: Iterable[tuple[int, Form]]) -> None:
        """Index `(token id, form)` pairs. Of two equal forms the first one wins."""
        self.children: dict[int, int] = {}
        self.token_ids: dict[int, int] = {}
        for token_id, form in forms:
            node = 0
            for piece in form:
                new_node = (len(self.children) + 1) * _NODE_STRIDE
                node = self.children.setdefault(node + to_symbol(piece), new_node)
            self.token_ids.setdefault(node, token_id)


@dataclass(frozen=True)
class Merged:
    """A stream after merging: token `i` has id `ids[i]` and starts at symbol `starts[i]`."""

    ids: Ints
    starts: Ints


def merge(symbols: Ints, edges: NDArray[np.bool_], tries: Iterable[Trie]) -> Merged:
    """Merge every match. The leftmost wins, then the longest, then the earliest trie's.

    This plain loop skips what a match covers, and so beats walking all starts at once in numpy.
    """
    tables = [(trie.children.get, trie.token_ids) for trie in tries]
    pieces, is_edge = symbols.tolist(), edges.tolist()
    starts, ends, matches = [], [], []
    end = match = 0
    for start in np.flatnonzero(edges).tolist():
        if start < end:
            continue
        end = start
        for child, token_ids in tables:
            node, at = child(pieces[start]), start + 1
            while node:  # No form holds `END`, so this stops with its text.
                if is_edge[at] and node in token_ids and at > end:
                    end, match = at, token_ids[node]
                node, at = child(node + pieces[at]), at + 1
        if end > start:
            starts.append(start)
            ends.append(end)
            matches.append(match)

    ids, inside = symbols.copy(), np.zeros(len(symbols) + 1, dtype=np.int8)
    at_matches = np.array(starts, dtype=np.int64)
    ids[at_matches] = matches
    inside[at_matches + 1] += 1
    inside[ends] -= 1
    kept = np.flatnonzero(inside[:-1].cumsum() == 0)
    return Merged(ids[kept], kept)
