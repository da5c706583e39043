"""Regular expressions, for Oniguruma, that find the terms where the pack's tokenizer does.

Both use `terms.WORD_CHARACTER` for word boundaries. But the pack's tokenizer merges whole base
tokens, and a normaliser sees only characters. So a merged term is also guarded against the
neighbouring characters that would share a base token with it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import groupby, pairwise
from string import punctuation

from tokenizers import Tokenizer

from sidevocab.terms import WORD_CHARACTER, Term, starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import ALIKE, SENTENCE_START, is_capitalized
from sidevocab.tokenization.tokens import byte_level_name

# Noncharacters, which no text should hold.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
PLACEHOLDER_OPEN, PLACEHOLDER_CLOSE = "\ufdd2", "\ufdd3"

ANY_BRACKET = f"[{OPEN}{CLOSE}]"

NESTED_OPEN = rf"(?:{OPEN}|\G(?!\A))[^{OPEN}{CLOSE}]*+\K{OPEN}"
"""Matches an `OPEN` inside another's brackets, as where a phrase ends with a shorter term."""

_NEVER_MATCHES = "(?!)"
_KANA_AND_COMMON_HAN = range(0x3000, 0xA000)

_Trie = dict[str, "_Trie"]


def literal(text: str) -> str:
    """Return a pattern that matches `text`."""
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)


def mention_pattern(term: Term, spelling: str, versioned: Collection[str]) -> str:
    """Return a pattern that matches a spelling of a term with a meaning as `Glossary` does.

    Args:
        term: The term.
        spelling: One of its `spellings_of`.
        versioned: The glossary's spellings that are `VERSIONED`, which no digit may follow.
    """
    pattern = rf"{SENTENCE_START}\K" if is_capitalized(term, spelling) else ""
    if starts_word(spelling):
        pattern += f"(?<!{WORD_CHARACTER})(?<!{PLACEHOLDER_OPEN})"
    for longer in versioned:
        if longer.startswith(spelling):
            pattern += rf"(?!{literal(longer)}\p{{Nd}})"
    for character in spelling:
        others = ALIKE.get(character)
        pattern += f"[{literal(character + others)}]" if others else literal(character)
    return f"{pattern}(?!{WORD_CHARACTER})" if starts_word(spelling[-1]) else pattern


class TermPatterns:
    """The patterns that match at the start and at the end of each merged term.

    Args:
        surfaces: The terms' forms, as normalised text.
        letters: Those of them, stripped, that match inside words too.
        base_encoder: The base's tokenizer.
    """

    def __init__(
        self, surfaces: Iterable[str], letters: set[str], base_encoder: BaseEncoder
    ) -> None:
        self._surfaces = set(surfaces)
        self._letters = letters
        self._is_wordpiece = bool(base_encoder.continuation)
        boundaries = _TokenBoundaries(base_encoder.bare, "".join(self._surfaces))
        self._joining_before = boundaries.joining_before
        self._joining_after = cache(boundaries.joining_after)  # Many terms end alike.
        self._trie: _Trie = {}
        for surface in sorted(self._surfaces):
            node = self._trie
            for character in surface:
                node = node.setdefault(character, {})
        self._lookbehinds = {first: self._lookbehind(first) for first in self._trie}

    @property
    def ends(self) -> str:
        """A pattern for the empty string after each term."""
        return rf"{self._any_term(self._lookahead)}\K"

    @property
    def starts(self) -> str:
        """A pattern for the empty string before any term that `CLOSE` follows, nested or not."""
        return f"(?={self._any_term(lambda surface: CLOSE)})"

    def _any_term(self, ending_for: Callable[[str], str]) -> str:
        """Return a pattern for any surface, followed by the pattern that `ending_for` gives it.

        It has the shape of the trie, so that matching is fast and tries the longest term first.
        """

        def pattern_below(node: _Trie, prefix: str) -> str:
            alternatives = [
                literal(character) + pattern_below(child, prefix + character)
                for character, child in node.items()
            ]
            if prefix in self._surfaces:
                alternatives.append(ending_for(prefix))
            return alternatives[0] if len(alternatives) == 1 else _any_of(alternatives)

        by_lookbehind = defaultdict(list)
        for first, node in self._trie.items():
            pattern = literal(first) + pattern_below(node, first)
            by_lookbehind[self._lookbehinds[first]].append(pattern)
        branches = [
            lookbehind + _any_of(alternatives) for lookbehind, alternatives in by_lookbehind.items()
        ]
        return _any_of(branches or [_NEVER_MATCHES])

    def _lookbehind(self, first: str) -> str:
        """Return the guard before any term that starts with the character `first`."""
        blockers = []
        if starts_word(first) and first not in self._letters:
            blockers.append(WORD_CHARACTER)
            if not self._is_wordpiece:  # After a space, the form that includes it matches.
                blockers.append(" ")
        elif first not in (" ", PLACEHOLDER_OPEN) and not self._is_wordpiece:
            # Whether two punctuation marks share a token depends on a space before them.
            for context, context_pattern in ((" ", " "), ("a", "[^ ]")):
                joining = self._joining_before(first, context)
                if joining:
                    blockers.append(context_pattern + _character_class(joining))
        return "".join(f"(?<!{blocker})(?<!{blocker}{CLOSE})" for blocker in blockers)

    def _lookahead(self, surface: str) -> str:
        """Return the guard after `surface`."""
        last = surface[-1]
        if starts_word(last) and surface.strip() not in self._letters:
            return f"(?!{WORD_CHARACTER})"
        is_apart = self._is_wordpiece or last == PLACEHOLDER_CLOSE
        joining = [] if is_apart else self._joining_after(last)
        return f"(?!{_character_class(joining)})" if joining else ""


class _TokenBoundaries:
    """Finds the characters that would share a base token with a given neighbour, by trying them.

    Args:
        base: The base's Rust tokenizer.
        term_characters: The characters of the terms, which are tried too.
    """

    def __init__(self, base: Tokenizer, term_characters: str) -> None:
        self._base = base
        texts = base.decode_batch([[token_id] for token_id in range(base.get_vocab_size())])
        in_tokens = {character for text in texts if len(text) > 1 for character in text}
        self._candidates = {character for character in in_tokens if not starts_word(character)}
        self._candidates.update(punctuation, " ", term_characters)

        # A byte-level token can hold the end of one character and the start of the next. GPT-2
        # has such tokens for Chinese, so a character that is in no term or token can block a match.
        partial = [base.id_to_token(index) for index, text in enumerate(texts) if "\ufffd" in text]
        starting_with, ending_with = defaultdict(list), defaultdict(list)
        for character in map(chr, _KANA_AND_COMMON_HAN if partial else ()):
            name = byte_level_name(character)
            starting_with[name[0]].append(character)
            ending_with[name[-1]].append(character)
        self._before_byte: dict[str, list[str]] = defaultdict(list)
        self._after_byte: dict[str, list[str]] = defaultdict(list)
        for left, right in {pair for token in partial for pair in pairwise(token)}:
            self._before_byte[right] += ending_with[left]
            self._after_byte[left] += starting_with[right]

    def joining_before(self, character: str, context: str) -> list[str]:
        """Return the characters that, between `context` and `character`, share its token."""
        by_bytes = self._before_byte[byte_level_name(character)[0]]
        return self._spanning(context, by_bytes, character, boundary=len(context) + 1)

    def joining_after(self, character: str) -> list[str]:
        """Return the characters that share a token with `character` when they follow it."""
        by_bytes = self._after_byte[byte_level_name(character)[-1]]
        return self._spanning(character, by_bytes, "", boundary=1)

    def _spanning(self, left: str, extra: list[str], right: str, *, boundary: int) -> list[str]:
        """Return the candidates that, between `left` and `right`, put a token across `boundary`."""
        candidates = sorted(self._candidates.union(extra))
        texts = [left + candidate + right for candidate in candidates]
        encodings = self._base.encode_batch(texts, add_special_tokens=False)
        return [
            candidate
            for candidate, encoding in zip(candidates, encodings, strict=True)
            if any(start < boundary < end for start, end in encoding.offsets)
        ]


def _any_of(alternatives: Sequence[str]) -> str:
    return f"(?:{'|'.join(alternatives)})"


def _character_class(characters: Sequence[str]) -> str:
    """Return a class for sorted `characters`, with consecutive ones as ranges."""
    ranges = []
    for _, run in groupby(enumerate(characters), lambda item: ord(item[1]) - item[0]):
        first, *rest = (literal(character) for _, character in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else first)
    return f"[{''.join(ranges)}]"
