"""Flags for each character, by the rule for word boundaries."""

import sys
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

from sidevocab.terms import WORD_CHARACTER

_WORD = regex.compile(rf"(?V1){WORD_CHARACTER}+")
_MARKS = regex.compile(r"\p{M}+")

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
