"""Which characters continue a word, so that a term can't start or end between two of them."""

import sys
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

_UNSPACED = "".join(
    rf"\p{{Script_Extensions={script}}}"
    for script in ("Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan", "Yi")
)
# Han's extensions would take in marks that Latin shares, so it goes by its own script alone.
# U+FE0F, which ends many emoji, is a mark but no part of a word.
_SPACED = (
    rf"[[\w\p{{N}}]--\ufe0f"
    rf"--[[{_UNSPACED}\p{{Han}}]--\p{{Inherited}}--\p{{Script_Extensions=Latin}}]]"
)
_WORD = regex.compile(rf"(?V1){_SPACED}+")
_UNSPACED_LETTER = regex.compile(rf"(?V1)[\p{{L}}--{_SPACED}]")
_MARKS = regex.compile(r"\p{M}+")

_ANY_WORD = regex.compile(rf"(?V1){_SPACED}+|\p{{L}}")

WORD = 1
"""The flag of a letter or digit in a script that puts spaces between words."""

MARK = 2
"""The flag of a combining mark, such as an accent."""


def code_points(text: str) -> NDArray[np.uint32]:
    """Return the code point of each character, with shape (len(text),)."""
    return np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)


def character_kinds(text: str) -> NDArray[np.uint8]:
    """Return the `WORD` and `MARK` flags of each character, with shape (len(text),)."""
    return _kind_table()[code_points(text)]


def starts_word(text: str) -> bool:
    """Return whether a letter in front of `text` would make it part of a longer word."""
    return _WORD.match(text) is not None


def starts_unspaced(text: str) -> bool:
    """Return whether `text` starts in a script that is written without spaces."""
    return _UNSPACED_LETTER.match(text) is not None


def words_in(text: str) -> list[str]:
    """Return the words of `text`. In a script without spaces, each character counts as one."""
    return _ANY_WORD.findall(text)


@cache
def _kind_table() -> NDArray[np.uint8]:
    """Return the flags of every Unicode code point."""
    codes = np.arange(sys.maxunicode + 1, dtype=np.uint32)
    every_character = codes.tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(len(codes), dtype=np.uint8)
    for pattern, kind in ((_WORD, WORD), (_MARKS, MARK)):
        for run in pattern.finditer(every_character):
            table[run.start() : run.end()] |= kind
    return table
