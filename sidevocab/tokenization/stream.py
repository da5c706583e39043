"""A batch of texts as one flat array of base tokens, which matching and mining both work on."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sidevocab.terms import Form, Piece
from sidevocab.tokenization.scripts import MARK, WORD, character_kinds, code_points

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

END = -1
"""The symbol that follows each text, so that no match runs on into the next."""

INNER_SHIFT = sys.maxunicode + 1
"""How much further down an unknown character is numbered in the middle of a word."""


def to_symbol(piece: Piece) -> int:
    """Return a piece's symbol: a base id as it is, or a number below `END` for a character."""
    if isinstance(piece, int):
        return piece
    symbol = END - 1 - ord(piece[-1])
    is_inside_a_word = len(piece) > 1
    return symbol - INNER_SHIFT if is_inside_a_word else symbol


def to_form(symbols: Sequence[int]) -> Form:
    """Return the pieces that the symbols of a stream stand for."""
    return tuple(symbol if symbol >= 0 else chr(END - 1 - symbol) for symbol in symbols)


@dataclass(frozen=True)
class TokenStream:
    """The tokens of several texts, each text followed by `END`.

    An unknown token can be split into one symbol for each of its characters, so that terms are
    found inside it, and are told apart, by the same matching as everywhere else.

    Attributes:
        symbols: (symbols,) base ids, `END`, and the numbers below it for unknown characters.
        edges: (symbols,) whether a term may start at each symbol, and so may end just before it.
        text_starts: (texts + 1,) where each text starts, and where the last one ends.
    """

    symbols: Ints
    edges: Bools
    text_starts: Ints

    @classmethod
    def join(
        cls,
        texts: Sequence[str],
        symbols: Sequence[Sequence[int]],
        offsets: Sequence[Sequence[tuple[int, int]]],
    ) -> "TokenStream":
        """Make a stream from each text's symbols and their character offsets in that text."""
        flat_symbols, text_starts = _flatten(symbols)
        end_offsets = [(0, 0)]
        flat_offsets = chain.from_iterable(chain(row, end_offsets) for row in offsets)
        bounds = np.fromiter(chain.from_iterable(flat_offsets), np.int64, 2 * len(flat_symbols))

        text_sizes = np.array([len(text) + 1 for text in texts], dtype=np.int64)
        characters_before = np.repeat(text_sizes.cumsum() - text_sizes, np.diff(text_starts))
        starts = bounds[::2] + characters_before
        ends = bounds[1::2] + characters_before
        return cls._from_offsets(texts, flat_symbols, text_starts, starts, ends)

    @classmethod
    def join_bytes(
        cls, texts: Sequence[str], ids: Sequence[Sequence[int]], byte_counts: Ints
    ) -> "TokenStream | None":
        """Make a stream of byte-level tokens, whose offsets follow from their lengths.

        Args:
            texts: The texts.
            ids: The base ids of each text.
            byte_counts: (vocabulary + 1,) each token's length in bytes, then 1 for `END`.

        Returns:
            The stream, or None if the tokens don't add up to each text, as after a prefix space.
        """
        symbols, text_starts = _flatten(ids)
        encoded = [text.encode() for text in texts]
        token_sizes = byte_counts[symbols]
        byte_ends = token_sizes.cumsum()
        text_sizes = np.diff(byte_ends[text_starts[1:] - 1], prepend=0)
        if text_sizes.tolist() != [len(text) + 1 for text in encoded]:
            return None

        data = np.frombuffer(b"\n".join([*encoded, b""]), dtype=np.uint8)
        starts_character = (data & 0xC0) != 0x80  # In UTF-8, the other bytes are 0b10xxxxxx.
        characters_so_far = starts_character.cumsum()
        starts = characters_so_far[byte_ends - token_sizes] - 1
        ends = characters_so_far[byte_ends - 1]
        return cls._from_offsets(texts, symbols, text_starts, starts, ends)

    @classmethod
    def of_characters(cls, texts: Sequence[str]) -> "TokenStream":
        """Make a stream with a symbol for each character, so that matching sees the text itself."""
        symbols = END - 1 - code_points("\n".join([*texts, ""])).astype(np.int64)
        text_starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
        symbols[text_starts[1:] - 1] = END
        starts = np.arange(len(symbols))
        return cls._from_offsets(texts, symbols, text_starts, starts, starts + 1)

    @classmethod
    def _from_offsets(
        cls, texts: Sequence[str], symbols: Ints, text_starts: Ints, starts: Ints, ends: Ints
    ) -> "TokenStream":
        """Find the edges. `starts` and `ends` are offsets into the texts as lines of one string."""
        kinds = character_kinds("\n".join(texts) + "\n")
        first_character = kinds[starts[1:]]
        previous_character = kinds[starts[1:] - 1]
        # Two tokens that share a word, an accent or a character have no edge between them.
        continues_word = (first_character & previous_character & WORD) != 0
        starts_with_mark = (first_character & MARK) != 0
        shares_character = starts[1:] < ends[:-1]

        edges = np.ones(len(symbols), dtype=np.bool_)
        edges[1:] = ~(continues_word | starts_with_mark | shares_character)
        edges[text_starts[:-1]] = True
        edges[text_starts[1:] - 1] = True
        return cls(symbols, edges, text_starts)

    @classmethod
    def concatenate(cls, streams: Sequence["TokenStream"]) -> "TokenStream":
        """Make one stream of the texts of several, in order."""
        lengths = np.concatenate([np.diff(stream.text_starts) for stream in streams])
        return cls(
            np.concatenate([stream.symbols for stream in streams]),
            np.concatenate([stream.edges for stream in streams]),
            np.concatenate([[0], lengths.cumsum()]),
        )

    def with_ends(self, ends: Sequence[Sequence[int]]) -> "TokenStream":
        """Put other symbols in place of each text's `END`. Texts are joined where that goes."""
        is_end = self.symbols == END
        counts = np.ones_like(self.symbols)
        counts[is_end] = list(map(len, ends))
        symbols = self.symbols.repeat(counts)
        symbols[is_end.repeat(counts)] = list(chain.from_iterable(ends))
        edges = np.zeros(len(symbols), dtype=np.bool_)
        edges[counts.cumsum() - counts] = self.edges
        return TokenStream(symbols, edges, np.append(0, np.flatnonzero(symbols == END) + 1))

    @property
    def token_count(self) -> int:
        """The number of symbols, not counting the `END` of each text."""
        text_count = len(self.text_starts) - 1
        return len(self.symbols) - text_count


def _flatten(rows: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """Return the rows in one array, each followed by `END`, and the bounds of the rows."""
    flat: list[int] = []
    starts = [0]
    for row in rows:
        flat += row
        flat.append(END)
        starts.append(len(flat))
    return np.fromiter(flat, np.int64, len(flat)), np.array(starts)
