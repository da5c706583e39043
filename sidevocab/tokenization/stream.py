"""A batch of texts as one flat array of base tokens, which matching and mining both work on."""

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


def to_symbol(piece: Piece) -> int:
    """Number a piece: base ids stay as they are, and unknown characters count down from `END`."""
    return piece if isinstance(piece, int) else END - 1 - ord(piece)


def to_form(symbols: Sequence[int]) -> Form:
    return tuple(symbol if symbol >= 0 else chr(END - 1 - symbol) for symbol in symbols)


@dataclass(frozen=True)
class Stream:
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
    ) -> "Stream":
        lengths = np.array([len(row) + 1 for row in symbols], dtype=np.int64)
        text_starts = np.concatenate([[0], lengths.cumsum()])
        count = int(text_starts[-1])
        ended_symbols = chain.from_iterable(chain(row, (END,)) for row in symbols)
        ended_offsets = chain.from_iterable(chain(row, ((0, 0),)) for row in offsets)
        flat_symbols = np.fromiter(ended_symbols, np.int64, count)
        spans = np.fromiter(chain.from_iterable(ended_offsets), np.int64, 2 * count).reshape(-1, 2)

        sizes = np.array([len(text) + 1 for text in texts], dtype=np.int64)
        shift = np.repeat(sizes.cumsum() - sizes, lengths)
        starts, ends = spans[:, 0] + shift, spans[:, 1] + shift
        kinds = character_kinds("\n".join(texts) + "\n")
        # Two tokens that share a character, a word or an accent have no edge between them.
        joined = (kinds[starts[1:]] & kinds[starts[1:] - 1] & WORD) | (kinds[starts[1:]] & MARK)
        edges = np.ones(count, dtype=np.bool_)
        edges[1:] = (starts[1:] >= ends[:-1]) & (joined == 0)
        edges[text_starts[:-1]] = edges[text_starts[1:] - 1] = True
        return cls(flat_symbols, edges, text_starts)

    @classmethod
    def concatenate(cls, streams: Sequence["Stream"]) -> "Stream":
        lengths = np.concatenate([np.diff(stream.text_starts) for stream in streams])
        return cls(
            np.concatenate([stream.symbols for stream in streams]),
            np.concatenate([stream.edges for stream in streams]),
            np.concatenate([[0], lengths.cumsum()]),
        )

    @property
    def token_count(self) -> int:
        return len(self.symbols) - len(self.text_starts) + 1
