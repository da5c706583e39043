"""Leftmost-longest matching of forms."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.terms import Form, Term
from sidevocab.tokenization.stream import END, INNER_SHIFT, Bools, Ints, TokenStream, to_symbol

_NODE_STRIDE = 1 << 32


def number_forms(terms: Iterable[Term], start: int) -> Iterator[tuple[int, tuple[Term, Form]]]:
    """Yield `(token id, (term, form))` for every form, with consecutive ids from `start`."""
    return enumerate(((term, form) for term in terms for form in term.forms), start)


class Trie:
    """A prefix tree of forms, kept in two flat dictionaries for speed.

    The root is node 0. Nodes are numbered so far apart that `node + symbol` is a unique key.

    Args:
        forms: `(token id, form)` pairs. Of two equal forms the first one wins.

    Attributes:
        children: The node that a symbol leads to, by `node + symbol`.
        token_ids: The id of the form that ends at a node, by node.
        letters: A trie of the forms that also match inside words, if there are any.
    """

    def __init__(self, forms: Iterable[tuple[int, Form]]) -> None:
        self.children: dict[int, int] = {}
        self.token_ids: dict[int, int] = {}
        self.letters: Trie | None = None
        for token_id, form in forms:
            node = 0
            for piece in form:
                new_node = (len(self.children) + 1) * _NODE_STRIDE
                node = self.children.setdefault(node + to_symbol(piece), new_node)
            self.token_ids.setdefault(node, token_id)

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
    inner_symbols = [
        key for trie in letter_tries for key in trie.children if key < END - INNER_SHIFT
    ]
    as_inner = words.ids - INNER_SHIFT
    is_inner = ~edges[words.starts] & np.isin(as_inner, inner_symbols)
    everywhere = np.ones_like(is_inner)
    letters = _merge_at_edges(np.where(is_inner, as_inner, words.ids), everywhere, letter_tries)
    return Merged(letters.ids, words.starts[letters.starts])


def count_matches(stream: TokenStream, trie: Trie) -> Counter[int]:
    """Count by token id the places where a form could match, even if another would win there."""
    symbols, is_edge = stream.symbols.tolist(), stream.edges.tolist()
    counts: Counter[int] = Counter()
    for start in np.flatnonzero(stream.edges).tolist():
        node = trie.children.get(symbols[start])
        position = start + 1
        while node:
            if is_edge[position] and node in trie.token_ids:
                counts[trie.token_ids[node]] += 1
            node = trie.children.get(node + symbols[position])
            position += 1
    return counts


def _merge_at_edges(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> Merged:
    """Merge the matches that start and end at edges.

    This is the inner loop of encoding. It skips what a match covers, and so beats walking all
    starts at once in numpy.
    """
    lookups = [(trie.children.get, trie.token_ids) for trie in tries]
    symbol_at, is_edge = symbols.tolist(), edges.tolist()
    starts, ends, match_ids = [], [], []
    end = match_id = 0
    for start in np.flatnonzero(edges).tolist():
        if start < end:
            continue
        end = start
        for child_of, token_ids in lookups:
            node = child_of(symbol_at[start])
            position = start + 1
            while node:  # No form holds `END`, so this stops with its text.
                if is_edge[position] and node in token_ids and position > end:
                    end, match_id = position, token_ids[node]
                node = child_of(node + symbol_at[position])
                position += 1
        if end > start:
            starts.append(start)
            ends.append(end)
            match_ids.append(match_id)

    # Write each id over the first symbol of its match, and drop the match's other symbols.
    match_starts = np.array(starts, dtype=np.int64)
    ids = symbols.copy()
    ids[match_starts] = match_ids
    depth_changes = np.zeros(len(symbols) + 1, dtype=np.int8)
    depth_changes[match_starts + 1] += 1
    depth_changes[ends] -= 1
    kept = np.flatnonzero(depth_changes[:-1].cumsum() == 0)
    return Merged(ids[kept], kept)
