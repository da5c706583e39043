"""A regular expression, for Oniguruma, that finds the terms where the pack's tokenizer does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby, pairwise
from string import punctuation
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.scripts import starts_word

OPEN, CLOSE = "\ufdd0", "\ufdd1"  # Noncharacters, which no text should hold.

NESTED_OPEN = rf"(?:{OPEN}|\G(?!\A))[^{OPEN}{CLOSE}]*+\K{OPEN}"

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{_UNSPACED}]]"
_BYTE_LEVEL = ByteLevel(add_prefix_space=False, use_regex=False)
_SPLIT_CHARACTERS = range(0x3000, 0xA000)  # Kana and the common Han characters.


class Patterns:
    """`surfaces` are the forms as normalised text. `letters` are those that match inside words."""

    def __init__(
        self, surfaces: Iterable[str], letters: set[str], base_encoder: BaseEncoder
    ) -> None:
        self._tree: dict[str, Any] = {}
        self._surfaces, self._letters, self._base_encoder = set(surfaces), letters, base_encoder
        for surface in sorted(self._surfaces):
            node = self._tree
            for character in surface:
                node = node.setdefault(character, {})
        self._joins: dict[tuple[str, str], list[str]] = {}
        ids = range(base_encoder.bare.get_vocab_size())
        tokens = base_encoder.bare.decode_batch([[token_id] for token_id in ids])
        in_tokens = {c for text in tokens if len(text) > 1 for c in text if not starts_word(c)}
        self._alphabet = {*punctuation, " ", *"".join(self._surfaces), *in_tokens}
        self._splits = _Splits(
            base_encoder.bare.id_to_token(i) for i in ids if "\ufffd" in tokens[i]
        )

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

        by_blockers = defaultdict(list)
        for first, node in self._tree.items():
            by_blockers[self._before(first)].append(_escaped(first) + rest(node, first))
        branches = (f"{before}(?:{'|'.join(ways)})" for before, ways in by_blockers.items())
        return f"(?:{'|'.join(branches) or '(?!)'})"

    def _before(self, first: str) -> str:
        is_word = starts_word(first) and first not in self._letters
        blockers = [_WORD] if is_word else []
        if is_word and not self._base_encoder.continuation:
            blockers.append(" ")
        elif first != " " and not self._base_encoder.continuation:
            # Whether two marks share a token depends on a space before them.
            for lead, pattern in ((" ", " "), ("a", "[^ ]")):
                blockers += [pattern + each for each in self._joining(lead, first, len(lead) + 1)]
        return "".join(f"(?<!{each})(?<!{each}{CLOSE})" for each in blockers)

    def _after(self, surface: str) -> str:
        if starts_word(surface[-1]) and surface.strip() not in self._letters:
            return f"(?!{_WORD})"
        blockers = [] if self._base_encoder.continuation else self._joining(surface[-1], "", 1)
        return "".join(f"(?!{each})" for each in blockers)

    def _joining(self, head: str, tail: str, edge: int) -> list[str]:
        """As a class: the characters between `head` and `tail` that put a token across `edge`."""
        if (head, tail) not in self._joins:
            tried = sorted({*self._alphabet, *self._splits.beside(head, tail)})
            texts = [head + character + tail for character in tried]
            encodings = self._base_encoder.bare.encode_batch(texts, add_special_tokens=False)
            joining = [
                character
                for character, encoding in zip(tried, encodings, strict=True)
                if any(start < edge < end for start, end in encoding.offsets)
            ]
            self._joins[head, tail] = [_class_of(joining)] if joining else []
        return self._joins[head, tail]


class _Splits:
    """Byte-level tokens that hold the end of one character and the start of the next.

    GPT-2 has them for Chinese, so characters that are in no term or token can block a match.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        self._pairs = {pair for token in tokens for pair in pairwise(token)}
        self._by_first_byte, self._by_last_byte = defaultdict(list), defaultdict(list)
        for character in map(chr, _SPLIT_CHARACTERS if self._pairs else ()):
            spelled = _bytes_of(character)
            self._by_first_byte[spelled[0]].append(character)
            self._by_last_byte[spelled[-1]].append(character)

    def beside(self, head: str, tail: str) -> list[str]:
        """The characters that may share such a token with `tail`, or without one with `head`."""
        if tail:
            first = _bytes_of(tail)[0]
            groups = (
                each for last, each in self._by_last_byte.items() if (last, first) in self._pairs
            )
        else:
            last = _bytes_of(head)[-1]
            groups = (
                each for first, each in self._by_first_byte.items() if (last, first) in self._pairs
            )
        return list(chain.from_iterable(groups))


def _bytes_of(character: str) -> str:
    return str(_BYTE_LEVEL.pre_tokenize_str(character)[0][0])


def _class_of(characters: Sequence[str]) -> str:
    """They are in order, and runs of them become ranges."""
    runs = (list(run) for _, run in groupby(enumerate(characters), lambda at: ord(at[1]) - at[0]))
    ranges = ("-".join(map(_escaped, dict.fromkeys([run[0][1], run[-1][1]]))) for run in runs)
    return f"[{''.join(ranges)}]"


def _escaped(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
