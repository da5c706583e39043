"""Leftmost-longest matching of forms."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidevocab.terms import Form, Term
from sidevocab.tokenization.stream import END, INNER_SHIFT, Ints, TokenStream, to_symbol

_NODE_STRIDE = 1 << 32


class Trie:
    """Forms by their pieces. Nodes lie far apart, so that `node + symbol` names an edge."""

    letters: "Trie | None" = None
    """The forms that also match inside words."""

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

    @classmethod
    def over(cls, entries: Iterable[tuple[int, tuple[Term, Form]]]) -> "Trie":
        """Of terms' forms by token id. Control terms are matched on the text, and not here."""
        plain = [(i, term, form) for i, (term, form) in entries if not term.control]
        trie = cls((i, form) for i, _, form in plain)
        if letters := [(i, form) for i, term, form in plain if term.is_letter]:
            trie.letters = cls(letters)
        return trie

    @classmethod
    def of(cls, terms: Iterable[Term], start: int) -> "Trie":
        """With consecutive token ids from `start`."""
        return cls.over(enumerate(((term, form) for term in terms for form in term.forms), start))


@dataclass(frozen=True)
class Merged:
    """A stream after merging: token `i` has id `ids[i]` and starts at symbol `starts[i]`."""

    ids: Ints
    starts: Ints


def merge(symbols: Ints, edges: NDArray[np.bool_], tries: Sequence[Trie]) -> Merged:
    """Merge every match. The leftmost wins, then the longest, then the earliest trie's.

    Letters then take what is left.
    """
    words = _merge(symbols, edges, tries)
    if not (letters := [trie.letters for trie in tries if trie.letters]):
        return words
    inner = [edge for trie in letters for edge in trie.children if edge < END - INNER_SHIFT]
    shifted = words.ids - INNER_SHIFT
    is_inner = ~edges[words.starts] & np.isin(shifted, inner)
    rest = _merge(np.where(is_inner, shifted, words.ids), np.ones_like(is_inner), letters)
    return Merged(rest.ids, words.starts[rest.starts])


def count_matches(stream: TokenStream, trie: Trie) -> Counter[int]:
    """By token id: the places where it could match, even if another would win there."""
    pieces, is_edge, counts = stream.symbols.tolist(), stream.edges.tolist(), Counter[int]()
    for start in np.flatnonzero(stream.edges).tolist():
        node, at = trie.children.get(pieces[start]), start + 1
        while node:
            if is_edge[at] and node in trie.token_ids:
                counts[trie.token_ids[node]] += 1
            node, at = trie.children.get(node + pieces[at]), at + 1
    return counts


def _merge(symbols: Ints, edges: NDArray[np.bool_], tries: Sequence[Trie]) -> Merged:
    """This plain loop skips what a match covers, and so beats walking all starts in numpy."""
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
