"""A batch of texts as one flat array of base tokens, which matching and mining both work on."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sidevocab.terms import Form, Piece
from sidevocab.tokenization.scripts import MARK, WORD, character_kinds

Ints = NDArray[np.int64]

END = -1
"""The symbol that follows each text, so that no match runs on into the next."""

INNER_SHIFT = sys.maxunicode + 1
"""How much further down an unknown character is numbered in the middle of a word."""


def to_symbol(piece: Piece) -> int:
    """Number a piece: base ids stay as they are, and unknown characters count down from `END`."""
    if isinstance(piece, int):
        return piece
    return END - 1 - ord(piece[-1]) - (INNER_SHIFT if len(piece) > 1 else 0)


def to_form(symbols: Sequence[int]) -> Form:
    return tuple(symbol if symbol >= 0 else chr(END - 1 - symbol) for symbol in symbols)


@dataclass(frozen=True)
class TokenStream:
    """The tokens of several texts, each text followed by `END`.

    An unknown token is spelled out as one symbol for each of its characters, so that terms are
    found inside it, and are told apart, by the same matching as everywhere else.
    """

    symbols: Ints
    edges: NDArray[np.bool_]
    """Whether a term may start at each token, which is also whether one may end before it."""
    text_starts: Ints
    """(texts + 1,): each text's first token."""

    @classmethod
    def join(
        cls,
        texts: Sequence[str],
        symbols: Sequence[Sequence[int]],
        offsets: Sequence[Sequence[tuple[int, int]]],
    ) -> "TokenStream":
        flat_symbols, text_starts = _flatten(symbols)
        ended_offsets = chain.from_iterable(chain(row, ((0, 0),)) for row in offsets)
        spans = np.fromiter(chain.from_iterable(ended_offsets), np.int64, 2 * len(flat_symbols))
        sizes = np.array([len(text) + 1 for text in texts], dtype=np.int64)
        shift = np.repeat(sizes.cumsum() - sizes, np.diff(text_starts))
        return cls._at(texts, flat_symbols, text_starts, spans[::2] + shift, spans[1::2] + shift)

    @classmethod
    def join_bytes(
        cls, texts: Sequence[str], ids: Sequence[Sequence[int]], byte_counts: Ints
    ) -> "TokenStream | None":
        """Like `join`, for tokens of known sizes. None unless they add up to each text."""
        symbols, text_starts = _flatten(ids)
        encoded = [text.encode() for text in texts]
        counts = byte_counts[symbols]
        ends = counts.cumsum()
        if np.diff(ends[text_starts[1:] - 1], prepend=0).tolist() != [len(t) + 1 for t in encoded]:
            return None
        data = np.frombuffer(b"\n".join([*encoded, b""]), dtype=np.uint8)
        characters_so_far = (data & 0xC0 != 0x80).cumsum()
        starts = characters_so_far[ends - counts] - 1
        return cls._at(texts, symbols, text_starts, starts, characters_so_far[ends - 1])

    @classmethod
    def of_characters(cls, texts: Sequence[str]) -> "TokenStream":
        """With every character as an unknown one, so that matching sees the text itself."""
        symbols, text_starts = _flatten([list(map(to_symbol, text)) for text in texts])
        starts = np.arange(len(symbols))
        return cls._at(texts, symbols, text_starts, starts, starts + 1)

    @classmethod
    def _at(
        cls, texts: Sequence[str], symbols: Ints, text_starts: Ints, starts: Ints, ends: Ints
    ) -> "TokenStream":
        """`starts` and `ends` count characters in all the texts, with a line end after each."""
        kinds = character_kinds("\n".join(texts) + "\n")
        # Two tokens that share a character, a word or an accent have no edge between them.
        joined = (kinds[starts[1:]] & kinds[starts[1:] - 1] & WORD) | (kinds[starts[1:]] & MARK)
        edges = np.ones(len(symbols), dtype=np.bool_)
        edges[1:] = (starts[1:] >= ends[:-1]) & (joined == 0)
        edges[text_starts[:-1]] = edges[text_starts[1:] - 1] = True
        return cls(symbols, edges, text_starts)

    @classmethod
    def concatenate(cls, streams: Sequence["TokenStream"]) -> "TokenStream":
        lengths = np.concatenate([np.diff(stream.text_starts) for stream in streams])
        return cls(
            np.concatenate([stream.symbols for stream in streams]),
            np.concatenate([stream.edges for stream in streams]),
            np.concatenate([[0], lengths.cumsum()]),
        )

    @property
    def token_count(self) -> int:
        return len(self.symbols) - len(self.text_starts) + 1


def _flatten(rows: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """The rows, each followed by `END`, and where each starts."""
    flat: list[int] = []
    starts = [0]
    for row in rows:
        flat += row
        flat.append(END)
        starts.append(len(flat))
    return np.fromiter(flat, np.int64, len(flat)), np.array(starts)
