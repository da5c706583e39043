"""A batch of texts with the active packs' terms merged."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sidevocab.tokenization.base_encoder import BaseEncoder, Token
from sidevocab.tokenization.stream import END, to_form
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.trie import merge


class MergedBatch:
    def __init__(
        self, texts: Sequence[str], base_encoder: BaseEncoder, term_indexes: Sequence[TermIndex]
    ) -> None:
        # As with base special tokens, `split_special_tokens=True` reads a control term as text.
        owners = () if base_encoder.bare.encode_special_tokens else reversed(term_indexes)
        self._base_encoder, self._term_indexes = base_encoder, term_indexes
        self._spelling = base_encoder.spell(
            texts,
            unknown_characters=any(
                term_index.has_unknown_characters for term_index in term_indexes
            ),
            controls={text: entry for owner in owners for text, entry in owner.controls.items()},
        )
        stream = self._spelling.stream
        merged = merge(
            stream.symbols, stream.edges, [term_index.trie for term_index in term_indexes]
        )
        self._ids, self._starts = merged.ids, merged.starts
        if self._spelling.respelled:
            self._close_unknown()
        self._rows = self._starts.searchsorted(stream.text_starts).tolist()

    def ids(self, text_index: int) -> list[int]:
        return self._ids[self._rows[text_index] : self._rows[text_index + 1] - 1].tolist()

    def tokens(self, text_index: int) -> list[Token]:
        """One text's tokens. Words that a term joins count as one, so no number is skipped."""
        pieces = self._spelling.tokens(text_index)
        starts = self._starts[self._rows[text_index] : self._rows[text_index + 1]]
        spans = pairwise((starts - starts[0]).tolist())
        tokens, joined_words = [], 0
        for token_id, (start, end) in zip(self.ids(text_index), spans, strict=True):
            first, last = pieces[start], pieces[end - 1]
            text = first.text if token_id == first.symbol else self._name(token_id)
            tokens.append(Token(token_id, text, first.start, last.end, first.word - joined_words))
            joined_words += last.word - first.word
        return tokens

    def _name(self, token_id: int) -> str:
        names = (
            term_index.names[token_id]
            for term_index in self._term_indexes
            if token_id in term_index.ids
        )
        return next(names, None) or self._base_encoder.bare.id_to_token(token_id)

    def _spell_beside_letters(self, resumes: NDArray[np.bool_]) -> None:
        """WordPiece loses a whole word to one unknown letter. Give its other letters their ids."""
        stream, words = self._spelling.stream, (~resumes).cumsum()[self._starts]
        was_unknown = stream.symbols[self._starts] < END
        has_a_letter = np.isin(words, words[was_unknown & (self._ids >= 0)])
        for index in np.flatnonzero(has_a_letter & (self._ids < END)):
            mark = self._base_encoder.continuation * int(not stream.edges[self._starts[index]])
            token_id = self._base_encoder.bare.token_to_id(
                f"{mark}{to_form([self._ids[index]])[0]}"
            )
            self._ids[index] = self._ids[index] if token_id is None else token_id

    def _close_unknown(self) -> None:
        """Turn characters that no term took back into the unknown tokens that they came from."""
        stream = self._spelling.stream
        resumes = np.zeros(len(stream.symbols), dtype=np.bool_)
        for index, tokens in self._spelling.respelled.items():
            start = stream.text_starts[index]
            resumes[start : start + len(tokens)] = [token.resumes_unknown for token in tokens]
        if self._base_encoder.continuation and any(
            each.trie.letters for each in self._term_indexes
        ):
            self._spell_beside_letters(resumes)
        unknown = self._ids < END
        keep = ~(unknown & np.roll(unknown, 1) & resumes[self._starts])
        self._ids[unknown] = self._base_encoder.unknown_id or 0
        self._ids, self._starts = self._ids[keep], self._starts[keep]
