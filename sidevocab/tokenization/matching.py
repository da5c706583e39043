"""Finding terms: `merge` among base tokens, and `Glossary` in raw text.

Both search a `Trie` for the leftmost and then longest match between two word boundaries. They
differ in their symbols, which are token ids or characters.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np
import regex

from sidevocab.terms import Form, Term
from sidevocab.tokenization.tokens import (
    END,
    INNER_SHIFT,
    Bools,
    Ints,
    Mention,
    TokenStream,
    to_symbol,
)

ALIKE = {" ": "\n\t\u00a0\u202f", "-": "\u2011", "'": "\u2019"}
"""For a term with a meaning, the other characters that match each of these."""

SENTENCE_START = r"(?:\A|[.!?:>\n•。！？])[\s\p{P}]*"
"""A pattern for what precedes the first word of a sentence."""

VERSIONED = regex.compile(r"(?:\+|\b\p{L}#)\Z")
"""The endings after which a digit continues a term's name: "C++17" and "C#7", unlike "PO#123"."""

_NODE_STRIDE = 1 << 32
_NONE = _SHARED = -1
_SLOTS_PER_KEY = 8
# From this many symbols on, numpy is used: 3 times slower on a sentence, 5 times faster on a batch.
_LONG_STREAM = 2000
_HASH_FACTOR = -0x61C8864680B583EB  # 2**64 over the golden ratio, as a signed number.

_REMINDER_CHARACTERS = 2000
_SAME_CHARACTERS = {ord(other): plain for plain, others in ALIKE.items() for other in others}
_SENTENCE_START = regex.compile(rf"(?r){SENTENCE_START}\Z")
_LOOK_BACK = 20
# A chat template's header, such as "<|im_start|>user", isn't a use of a term.
_ROLE = regex.compile(
    r"(?<=>|<\|)(?:system|developer|user|assistant|model|tool|ipython|analysis|commentary|final)"
    r"(?=[\n<]|\|>)"
)
_BRACKET_BEFORE = regex.compile(r"\s*[(（]\Z")
_BRACKET_AFTER = regex.compile(r"\s*[(（]")
_PLURALS = (
    (regex.compile(r"(?<=[^aeiou\W])y$"), "ies"),
    (regex.compile(r"(?<=[a-z](?:[sxz]|[cs]h))$"), "es"),
    (regex.compile(r"(?<=..[a-z]|[A-Z].*[A-Z0-9])$"), "s"),  # "As" is no plural of "A".
)


def number_forms(terms: Iterable[Term], start: int) -> Iterator[tuple[int, tuple[Term, Form]]]:
    """Yield `(token id, (term, form))` for every form, with consecutive ids from `start`."""
    return enumerate(((term, form) for term in terms for form in term.forms), start)


class Trie:
    """A prefix tree of forms: in arrays for a long text, and in dictionaries for a short one.

    The root is node 0, and the key at index `i` leads to node `i + 1`.

    Args:
        forms: `(token id, form)` pairs. Of two equal forms the first one wins.

    Attributes:
        keys: (nodes - 1,) `parent * _NODE_STRIDE + symbol` for each other node, sorted.
        children: The node that each key leads to, times `_NODE_STRIDE`.
        token_ids: The id of the form that ends at a node, by the node times `_NODE_STRIDE`.
        letters: A trie of the forms that also match inside words, if there are any.
    """

    def __init__(self, forms: Iterable[tuple[int, Form]]) -> None:
        self.letters: Trie | None = None
        entries = list(forms)
        lengths = np.array([len(form) for _, form in entries], dtype=np.int64)
        subwords = chain.from_iterable(form for _, form in entries)
        symbols = np.fromiter(map(to_symbol, subwords), np.int64)
        firsts = lengths.cumsum() - lengths

        # Build it one depth at a time. `nodes` holds the node that each form has reached.
        levels, nodes = [symbols[:0]], np.zeros_like(lengths)
        for depth in range(lengths.max(initial=0)):
            longer = np.flatnonzero(lengths > depth)
            keys = nodes[longer] * _NODE_STRIDE + symbols[firsts[longer] + depth]
            level, indices = np.unique(keys, return_inverse=True)
            nodes[longer] = 1 + sum(map(len, levels)) + indices
            levels.append(level)
        self.keys = np.concatenate(levels)
        offsets = count(_NODE_STRIDE, _NODE_STRIDE)
        self.children = dict(zip(self.keys.tolist(), offsets, strict=False))
        leaves, first_entries = np.unique(nodes, return_index=True)
        token_ids = [entries[index][0] for index in first_entries]
        self.token_ids = dict(zip((leaves * _NODE_STRIDE).tolist(), token_ids, strict=True))
        self._id_at = np.full(len(self.keys) + 1, _NONE)
        self._id_at[leaves] = token_ids

        # A hash table of indices into `keys`. Collisions fall back to a binary search, which for
        # every key would make matching a batch two to three times as slow.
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
        """Index `(token id, (term, form))` entries. Control terms are left to `AddedTokens`."""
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
    find = _find_with_numpy if len(symbols) >= _LONG_STREAM else _find_in_a_loop
    starts, ends, match_ids = find(symbols, edges, tries)
    # Write each id over the first symbol of its match, and drop the match's other symbols.
    ids = symbols.copy()
    ids[starts] = match_ids
    depth_changes = np.zeros(len(symbols) + 1, dtype=np.int8)
    depth_changes[starts + 1] += 1
    depth_changes[ends] -= 1
    kept = np.flatnonzero(depth_changes[:-1].cumsum() == 0)
    return Merged(ids[kept], kept)


def _find_with_numpy(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> tuple[Ints, ...]:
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


def _find_in_a_loop(symbols: Ints, edges: Bools, tries: Sequence[Trie]) -> tuple[Ints, ...]:
    """Return what `_find_with_numpy` does, by walking from each start that no match covers."""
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


def spellings_of(text: str) -> list[str]:
    """Return the ways to write a term: as listed, in the plural, and capitalised or not.

    A term in lower case may get a capital, and a phrase such as "Blue ticket" may lose its own.
    Nothing else changes case, so that "CAN" never matches "can", nor "Phoenix" the bird.
    Accents may be composed or decomposed.
    """
    plural = next((end.sub(new, text) for end, new in _PLURALS if end.search(text)), text)
    texts = [text, plural]
    if text.islower() or (" " in text and text[1].islower() and text[1:].islower()):
        texts += [each[0].swapcase() + each[1:] for each in texts]
    return list(dict.fromkeys([*texts, *map(_decomposed, texts)]))


def is_capitalized(term: Term, spelling: str) -> bool:
    """Return whether a spelling is a capitalised word that matches only at a sentence's start."""
    return _decomposed(spelling)[0] != _decomposed(term.text)[0] and " " not in spelling


class Glossary:
    """Finds terms with a meaning in raw text, so that their letter case counts on any base.

    Args:
        ids: Each term's side ids, in order of precedence.

    Attributes:
        spellings: Each term with each of its `spellings_of`, in order of precedence.
    """

    def __init__(self, ids: Mapping[Term, Sequence[int]]) -> None:
        self.ids = ids
        # A listed term wins over another's plural or capital.
        self.spellings = [(term, term.text) for term in ids]
        self.spellings += [(term, text) for term in ids for text in spellings_of(term.text)[1:]]
        texts = (tuple(text.translate(_SAME_CHARACTERS)) for _, text in self.spellings)
        self._trie = Trie(enumerate(texts))

    def side_ids(self, term: Term) -> tuple[dict[Form, int], Sequence[int]]:
        """Return the id of each form of a term, which only encoders have, and its meaning ids."""
        forms, ids = list(filter(None, term.forms)), self.ids[term]
        return dict(zip(forms, ids, strict=False)), ids[len(forms) :]

    def matches(self, texts: Sequence[str]) -> Iterator[tuple[int, int, int, Term]]:
        """Yield each use of a term in order: its text's index, its start, its end, the term."""
        stream = TokenStream.of_characters([text.translate(_SAME_CHARACTERS) for text in texts])
        merged = merge(stream.symbols, stream.edges, [self._trie])
        matches = np.flatnonzero(merged.ids >= 0)
        indices = stream.text_starts.searchsorted(merged.starts[matches], "right") - 1
        bounds = merged.starts[[matches, matches + 1]] - stream.text_starts[indices]
        for index, start, end, at in np.stack([indices, *bounds, merged.ids[matches]], 1).tolist():
            (term, spelling), text = self.spellings[at], texts[index]
            if text[end : end + 1].isdecimal() and VERSIONED.search(spelling):
                continue
            before = text[max(0, start - _LOOK_BACK) : start]
            if not is_capitalized(term, spelling) or _SENTENCE_START.search(before):
                yield index, start, end, term

    def find(self, texts: Sequence[str]) -> dict[int, list[Mention]]:
        """Return the mentions that get side ids, by the index of each text that has any.

        On a causal model, that is a term's first mention, and the next only much later. So a reply
        that repeats the term is encoded in the next turn just as the model generated it.
        """
        found: dict[int, list[Mention]] = {}
        explained_until: dict[tuple[int, str], int] = {}
        for index, start, end, term in self.matches(texts):
            text = texts[index]
            if not any(term.forms):
                if _ROLE.match(text, start) or start < explained_until.get((index, term.text), 0):
                    continue
                explained_until[index, term.text] = start + _REMINDER_CHARACTERS
                if _is_spelled_out(term, text, start, end):
                    continue
            found.setdefault(index, []).append(Mention(start, end, *self.side_ids(term)))
        return found


def _is_spelled_out(term: Term, text: str, start: int, end: int) -> bool:
    """Return whether the text has "meaning (term" or "term (meaning".

    A meaning further on doesn't count, or a prompt's ids would depend on the answer to it.
    """
    gloss = term.gloss.rstrip(".。").casefold()
    reach = len(gloss) + _LOOK_BACK
    before = text[max(0, start - reach) : start].casefold()
    after = text[end : end + reach].casefold()
    opening, closing = _BRACKET_BEFORE.search(before), _BRACKET_AFTER.match(after)
    return bool(
        (opening and before.endswith(gloss, 0, opening.start()))
        or (closing and after.startswith(gloss, closing.end()))
    )


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)
