"""Leftmost-longest matching of forms."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from sidevocab.terms import Form, Term
from sidevocab.tokenization.stream import END, INNER_SHIFT, Bools, Ints, TokenStream, to_symbol

_NODE_STRIDE = 1 << 32
_NONE = _SHARED = -1
_SLOTS_PER_KEY = 8
_LONG_STREAM = 2000  # In symbols. Below it, numpy's calls take longer than a loop in Python.
_HASH_FACTOR = -0x61C8864680B583EB  # 2**64 over the golden ratio, as a signed number.


def number_forms(terms: Iterable[Term], start: int) -> Iterator[tuple[int, tuple[Term, Form]]]:
    """Yield `(token id, (term, form))` for every form, with consecutive ids from `start`."""
    return enumerate(((term, form) for term in terms for form in term.forms), start)


class Trie:
    """A prefix tree of forms: in arrays for a long text, and in dictionaries for a short one.

    The root is node 0, and the key at index `i` leads to node `i + 1`.

    Args:
        forms: `(token id, form)` pairs. Of two equal forms the first one wins.

    Attributes:
        keys: (nodes - 1,) in order: `parent * _NODE_STRIDE + symbol`.
        children: The node that each key leads to, times `_NODE_STRIDE`.
        token_ids: The id of the form that ends at a node, by such a multiple.
        letters: A trie of the forms that also match inside words, if there are any.
    """

    def __init__(self, forms: Iterable[tuple[int, Form]]) -> None:
        self.letters: Trie | None = None
        entries = list(forms)
        lengths = np.array([len(form) for _, form in entries], dtype=np.int64)
        pieces = chain.from_iterable(form for _, form in entries)
        symbols, firsts = np.fromiter(map(to_symbol, pieces), np.int64), lengths.cumsum() - lengths

        levels, nodes = [symbols[:0]], np.zeros_like(lengths)
        for depth in range(lengths.max(initial=0)):
            longer = np.flatnonzero(lengths > depth)
            keys = nodes[longer] * _NODE_STRIDE + symbols[firsts[longer] + depth]
            level, indices = np.unique(keys, return_inverse=True)
            nodes[longer] = 1 + sum(map(len, levels)) + indices
            levels.append(level)
        self.keys = np.concatenate(levels)
        self.children = dict(
            zip(self.keys.tolist(), count(_NODE_STRIDE, _NODE_STRIDE), strict=False)
        )
        self.token_ids: dict[int, int] = {}
        for node, (token_id, _) in zip(nodes.tolist(), entries, strict=True):
            self.token_ids.setdefault(node * _NODE_STRIDE, token_id)
        self._id_at = np.full(len(self.keys) + 1, _NONE)
        self._id_at[[node // _NODE_STRIDE for node in self.token_ids]] = list(
            self.token_ids.values()
        )

        # A hash table of indices into `keys`. It is several times as quick as a binary search.
        self._bits = (_SLOTS_PER_KEY * len(self.keys) + 1).bit_length()
        slots = self._slots_of(self.keys)
        self._table = np.zeros(1 << self._bits, dtype=np.int32)
        self._table[slots] = np.arange(len(slots))
        self._table[slots[self._table[slots] != np.arange(len(slots))]] = _SHARED

    def matches(self, symbols: Ints, edges: Bools) -> Iterator[tuple[Ints, int, Ints]]:
        """Yield the starts, length and token ids of all matches between edges, shortest first."""
        starts = np.flatnonzero(edges) if len(self.keys) else self.keys
        keys, length = symbols[starts], 0
        while len(starts):  # No form holds `END`, so this stops with each text.
            indices = self._table[self._slots_of(keys)].astype(np.int64)
            if len(shared := (indices == _SHARED).nonzero()[0]):
                indices[shared] = self.keys[:-1].searchsorted(keys[shared])
            found = (self.keys[indices] == keys).nonzero()[0]
            starts, nodes, length = starts[found], indices[found] + 1, length + 1
            ends, token_ids = starts + length, self._id_at[nodes]
            if len(whole := ((token_ids != _NONE) & edges[ends]).nonzero()[0]):
                yield starts[whole], length, token_ids[whole]
            keys = nodes * _NODE_STRIDE + symbols[ends]

    def _slots_of(self, keys: Ints) -> Ints:
        return (keys * _HASH_FACTOR) >> (64 - self._bits)  # Negative ones count from the end.

    @classmethod
    def over(cls, entries: Iterable[tuple[int, tuple[Term, Form]]]) -> "Trie":
        """Index `(token id, (term, form))` entries, less control terms, which match on raw text."""
        forms, letters = [], []
        for token_id, (term, form) in entries:
            if not term.control:
                forms.append((token_id, form))
                if term.is_letter:
                    letters.append((token_id, form))
        trie = cls(forms)
        if letters:
            trie.letters = cls(letters)
        return trie

    @classmethod
    def of(cls, terms: Iterable[Term], start: int) -> "Trie":
        """Index the forms of `terms` at consecutive token ids from `start`."""
        return cls.over(number_forms(terms, start))


@dataclass(frozen=True)
class Merged:
    """A stream after merging.

    Attributes:
        ids: (tokens,) the side id of each match, and the symbols outside matches as they were.
        starts: (tokens,) where each token starts in the stream.
    """

    ids: Ints
    starts: Ints


def merge(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> Merged:
    """Replace every match with its token id.

    The leftmost match wins, then the longest, then the earliest trie's. Letters, which also match
    inside words, then take what is left.

    Args:
        symbols: (symbols,) as in `TokenStream`.
        edges: (symbols,) as in `TokenStream`.
        tries: The forms to match.
    """
    words = _merge_at_edges(symbols, edges, tries)
    letter_tries = [trie.letters for trie in tries if trie.letters]
    if not letter_tries:
        return words

    # On WordPiece, an unknown letter inside a word has a form, and so a symbol, of its own.
    keys = np.concatenate([trie.keys for trie in letter_tries])
    inner_symbols = keys[keys < END - INNER_SHIFT]
    as_inner = words.ids - INNER_SHIFT
    is_inner = ~edges[words.starts] & np.isin(as_inner, inner_symbols)
    everywhere = np.ones_like(is_inner)
    letters = _merge_at_edges(np.where(is_inner, as_inner, words.ids), everywhere, letter_tries)
    return Merged(letters.ids, words.starts[letters.starts])


def count_matches(stream: TokenStream, trie: Trie) -> Counter[int]:
    """Count by token id the places where a form could match, even if another would win there."""
    found = trie.matches(stream.symbols, stream.edges)
    return Counter(chain.from_iterable(token_ids.tolist() for _, _, token_ids in found))


def _merge_at_edges(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> Merged:
    """Merge the matches that start and end at edges."""
    find = _find_at_once if len(symbols) >= _LONG_STREAM else _find_in_turn
    starts, ends, match_ids = find(symbols, edges, tries)
    # Write each id over the first symbol of its match, and drop the match's other symbols.
    ids = symbols.copy()
    ids[starts] = match_ids
    depth_changes = np.zeros(len(symbols) + 1, dtype=np.int8)
    depth_changes[starts + 1] += 1
    depth_changes[ends] -= 1
    kept = np.flatnonzero(depth_changes[:-1].cumsum() == 0)
    return Merged(ids[kept], kept)


def _find_at_once(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> tuple[Ints, ...]:
    """Return the starts, ends and token ids of the matches that win."""
    longest, match_ids = np.zeros_like(symbols), np.empty_like(symbols)  # By start.
    for trie in reversed(tries):
        for starts, length, token_ids in trie.matches(symbols, edges):
            wins = longest[starts] <= length
            longest[starts[wins]], match_ids[starts[wins]] = length, token_ids[wins]

    # From the left, each match that is taken leads to the first that starts after it.
    starts = np.flatnonzero(longest)
    ends = starts + longest[starts]
    following, is_taken = starts.searchsorted(ends).tolist(), bytearray(len(starts))
    index, stop = 0, len(starts)
    while index < stop:
        is_taken[index], index = True, following[index]
    taken = np.frombuffer(is_taken, np.bool_)
    return starts[taken], ends[taken], match_ids[starts[taken]]


def _find_in_turn(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> tuple[Ints, ...]:
    """Return what `_find_at_once` does, by walking from each start that no match covers."""
    lookups = [(trie.children.get, trie.token_ids) for trie in tries]
    symbol_at, is_edge = symbols.tolist(), edges.tolist()
    matches: list[int] = []
    end = match_id = 0
    for start in np.flatnonzero(edges).tolist():
        if start < end:
            continue
        end = start
        for child_of, token_ids in lookups:
            node = child_of(symbol_at[start])
            position = start + 1
            while node:
                if is_edge[position] and node in token_ids and position > end:
                    end, match_id = position, token_ids[node]
                node = child_of(node + symbol_at[position])
                position += 1
        if end > start:
            matches += start, end, match_id
    return tuple(np.array(matches, dtype=np.int64).reshape(-1, 3).T)
