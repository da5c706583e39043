"""A regular expression, for Oniguruma, that finds the terms where the pack's tokenizer does."""

from collections.abc import Callable, Iterable
from string import punctuation
from typing import Any

from sidevocab.tokenization.scripts import starts_word
from sidevocab.tokenization.speller import Speller

OPEN, CLOSE = "\ufdd0", "\ufdd1"  # Noncharacters, which no text should hold.

NESTED_OPEN = rf"(?:{OPEN}|\G(?!\A))[^{OPEN}{CLOSE}]*+\K{OPEN}"

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{_UNSPACED}]]"


class Patterns:
    """`surfaces` are the forms as normalised text. `letters` are those that match inside words."""

    def __init__(self, surfaces: Iterable[str], letters: set[str], speller: Speller) -> None:
        self._tree: dict[str, Any] = {}
        self._surfaces, self._letters, self._speller = set(surfaces), letters, speller
        for surface in sorted(self._surfaces):
            node = self._tree
            for character in surface:
                node = node.setdefault(character, {})
        self._joins: dict[tuple[str, str], list[str]] = {}
        self._alphabet = sorted({*punctuation, " ", *"".join(self._surfaces), *self._in_tokens()})

    @property
    def ends(self) -> str:
        """Matches the empty string after each term."""
        return rf"{self._any_term(self._after)}\K"

    @property
    def starts(self) -> str:
        """Matches the empty string before any term that has `CLOSE` after it, nested or not."""
        return f"(?={self._any_term(lambda surface: CLOSE)})"

    def _any_term(self, ending: Callable[[str], str]) -> str:
        """As a tree, so that matching is quick and tries the longest term first."""

        def rest(node: dict[str, Any], text: str) -> str:
            ways = [_escaped(c) + rest(child, text + c) for c, child in node.items()]
            ways += [ending(text)] if text in self._surfaces else []
            return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"

        branches = (self._before(c) + _escaped(c) + rest(n, c) for c, n in self._tree.items())
        return f"(?:{'|'.join(branches) or '(?!)'})"

    def _before(self, first: str) -> str:
        is_word = starts_word(first) and first not in self._letters
        blockers = [_WORD] if is_word else []
        if is_word and not self._speller.continuation:
            blockers.append(" ")
        elif first != " " and not self._speller.continuation:
            # Whether two marks share a token depends on a space before them.
            for lead, pattern in ((" ", " "), ("a", "[^ ]")):
                blockers += [pattern + each for each in self._joining(lead, first, len(lead) + 1)]
        return "".join(f"(?<!{each})(?<!{each}{CLOSE})" for each in blockers)

    def _after(self, surface: str) -> str:
        if starts_word(surface[-1]) and surface.strip() not in self._letters:
            return f"(?!{_WORD})"
        blockers = [] if self._speller.continuation else self._joining(surface[-1], "", 1)
        return "".join(f"(?!{each})" for each in blockers)

    def _joining(self, head: str, tail: str, edge: int) -> list[str]:
        """As a class: the characters between `head` and `tail` that put a token across `edge`."""
        if (head, tail) not in self._joins:
            texts = [head + character + tail for character in self._alphabet]
            encodings = self._speller.bare.encode_batch(texts, add_special_tokens=False)
            joining = "".join(
                _escaped(character)
                for character, encoding in zip(self._alphabet, encodings, strict=True)
                if any(start < edge < end for start, end in encoding.offsets)
            )
            self._joins[head, tail] = [f"[{joining}]"] if joining else []
        return self._joins[head, tail]

    def _in_tokens(self) -> set[str]:
        bare = self._speller.bare
        texts = bare.decode_batch([[token_id] for token_id in range(bare.get_vocab_size())])
        return {c for text in texts if len(text) > 1 for c in text if not starts_word(c)}


def _escaped(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
