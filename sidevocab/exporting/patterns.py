"""Regular expressions, for Oniguruma, that find the terms where the pack's tokenizer does.

The pack's tokenizer merges whole base tokens, but a normaliser sees only characters. So each term
is guarded against the neighbours that would make a longer word or share a base token with it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from string import punctuation

from tokenizers.pre_tokenizers import ByteLevel

from sidevocab.terms import WORD_CHARACTER, starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder

OPEN, CLOSE = "\ufdd0", "\ufdd1"  # Noncharacters, which no text should hold.
PLACEHOLDER = "\ufdd2", "\ufdd3"
"""What stands around a placeholder, which is a token wherever it is."""

ANY_BRACKET = f"[{OPEN}{CLOSE}]"

NESTED_OPEN = rf"(?:{OPEN}|\G(?!\A))[^{OPEN}{CLOSE}]*+\K{OPEN}"
"""Matches an `OPEN` inside another's brackets, as where a phrase ends with a shorter term."""

_NEVER_MATCHES = "(?!)"
_BYTE_LEVEL = ByteLevel(add_prefix_space=False, use_regex=False)
_KANA_AND_COMMON_HAN = range(0x3000, 0xA000)

_Trie = dict[str, "_Trie"]


class TermPatterns:
    """The patterns that match at the start and at the end of each term.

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
        self._boundaries = _TokenBoundaries(base_encoder, "".join(self._surfaces))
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

        It has the shape of the trie, so that matching is quick and tries the longest term first.
        """

        def pattern_below(node: _Trie, prefix: str) -> str:
            alternatives = [
                _escape(character) + pattern_below(child, prefix + character)
                for character, child in node.items()
            ]
            if prefix in self._surfaces:
                alternatives.append(ending_for(prefix))
            return alternatives[0] if len(alternatives) == 1 else _any_of(alternatives)

        by_lookbehind = defaultdict(list)
        for first, node in self._trie.items():
            pattern = _escape(first) + pattern_below(node, first)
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
        elif first not in (" ", *PLACEHOLDER) and not self._is_wordpiece:
            # Whether two marks share a token depends on a space before them.
            for context, context_pattern in ((" ", " "), ("a", "[^ ]")):
                joining = self._boundaries.joining_before(first, context)
                if joining:
                    blockers.append(context_pattern + _character_class(joining))
        return "".join(f"(?<!{blocker})(?<!{blocker}{CLOSE})" for blocker in blockers)

    def _lookahead(self, surface: str) -> str:
        """Return the guard after `surface`."""
        last = surface[-1]
        if starts_word(last) and surface.strip() not in self._letters:
            return f"(?!{WORD_CHARACTER})"
        is_apart = self._is_wordpiece or last in PLACEHOLDER
        joining = [] if is_apart else self._boundaries.joining_after(last)
        return f"(?!{_character_class(joining)})" if joining else ""


class _TokenBoundaries:
    """Finds the characters that would share a base token with a given neighbour, by trying them.

    Args:
        base_encoder: The base's tokenizer.
        term_characters: The characters of the terms, which are tried too.
    """

    def __init__(self, base_encoder: BaseEncoder, term_characters: str) -> None:
        self._base = base_encoder.bare
        ids = range(self._base.get_vocab_size())
        token_texts = self._base.decode_batch([[token_id] for token_id in ids])
        self._candidates = {*punctuation, " ", *term_characters}
        for text in token_texts:
            if len(text) > 1:
                self._candidates.update(
                    character for character in text if not starts_word(character)
                )

        # A byte-level token can hold the end of one character and the start of the next. GPT-2
        # has such tokens for Chinese, so a character that is in no term or token can block a match.
        self._byte_pairs: set[tuple[str, str]] = set()
        for token_id, text in enumerate(token_texts):
            if "\ufffd" in text:
                self._byte_pairs.update(pairwise(self._base.id_to_token(token_id)))
        self._by_first_byte: dict[str, list[str]] = defaultdict(list)
        self._by_last_byte: dict[str, list[str]] = defaultdict(list)
        if self._byte_pairs:
            for character in map(chr, _KANA_AND_COMMON_HAN):
                symbols = _byte_symbols(character)
                self._by_first_byte[symbols[0]].append(character)
                self._by_last_byte[symbols[-1]].append(character)

        self._joining_after: dict[str, list[str]] = {}  # Many terms end alike.

    def joining_before(self, character: str, context: str) -> list[str]:
        """Return the characters that, between `context` and `character`, share its token."""
        first_byte = _byte_symbols(character)[0]
        candidates = set(self._candidates)
        for last_byte, characters in self._by_last_byte.items():
            if (last_byte, first_byte) in self._byte_pairs:
                candidates.update(characters)
        return self._spanning(context, candidates, character, boundary=len(context) + 1)

    def joining_after(self, character: str) -> list[str]:
        """Return the characters that share a token with `character` when they follow it."""
        if character not in self._joining_after:
            last_byte = _byte_symbols(character)[-1]
            candidates = set(self._candidates)
            for first_byte, characters in self._by_first_byte.items():
                if (last_byte, first_byte) in self._byte_pairs:
                    candidates.update(characters)
            self._joining_after[character] = self._spanning(character, candidates, "", boundary=1)
        return self._joining_after[character]

    def _spanning(self, left: str, candidates: set[str], right: str, *, boundary: int) -> list[str]:
        """Return the candidates that, between `left` and `right`, put a token across `boundary`."""
        ordered = sorted(candidates)
        texts = [left + candidate + right for candidate in ordered]
        encodings = self._base.encode_batch(texts, add_special_tokens=False)
        return [
            candidate
            for candidate, encoding in zip(ordered, encodings, strict=True)
            if any(start < boundary < end for start, end in encoding.offsets)
        ]


def whole(text: str) -> str:
    """Return a pattern that matches `text` only where it is the whole string."""
    return rf"\A{literal(text)}\z"


def literal(text: str) -> str:
    """Return a pattern that matches `text`."""
    return "".join(map(_escape, text))


def _byte_symbols(character: str) -> str:
    """Return the symbols by which byte-level BPE writes the UTF-8 bytes of `character`."""
    symbols, _ = _BYTE_LEVEL.pre_tokenize_str(character)[0]
    return str(symbols)


def _any_of(alternatives: Sequence[str]) -> str:
    return f"(?:{'|'.join(alternatives)})"


def _character_class(characters: Sequence[str]) -> str:
    """Return a class for sorted `characters`, with consecutive ones as ranges."""
    runs: list[list[str]] = []
    for character in characters:
        if runs and ord(character) == ord(runs[-1][-1]) + 1:
            runs[-1].append(character)
        else:
            runs.append([character])
    ranges = [
        _escape(run[0]) if len(run) == 1 else f"{_escape(run[0])}-{_escape(run[-1])}"
        for run in runs
    ]
    return f"[{''.join(ranges)}]"


def _escape(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
