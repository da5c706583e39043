"""A batch of texts with the active packs' terms merged."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sidevocab.terms import Form
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.respelling import Token
from sidevocab.tokenization.stream import END, Bools, to_form
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.trie import merge


class MergedBatch:
    """Encodes texts and merges their terms, all at once. Offsets and words are found on request.

    Args:
        texts: The texts. No term spans two of them.
        base_encoder: The base tokenizer.
        term_indexes: The active packs. Of two equal matches, the earlier pack's wins.
    """

    def __init__(
        self, texts: Sequence[str], base_encoder: BaseEncoder, term_indexes: Sequence[TermIndex]
    ) -> None:
        self._base_encoder = base_encoder
        self._term_indexes = term_indexes

        controls: dict[str, tuple[int, Form]] = {}
        # As with base special tokens, `split_special_tokens=True` reads a control term as text.
        if not base_encoder.bare.encode_special_tokens:
            for term_index in reversed(term_indexes):
                controls |= term_index.controls
        has_unknown = any(term_index.has_unknown_characters for term_index in term_indexes)
        self._encoded = base_encoder.spell(texts, unknown_characters=has_unknown, controls=controls)

        stream = self._encoded.stream
        tries = [term_index.trie for term_index in term_indexes]
        merged = merge(stream.symbols, stream.edges, tries)
        self._ids = merged.ids
        self._starts = merged.starts
        if self._encoded.respelled:
            self._restore_unknown()
        # Where each text starts among the merged tokens, and where the last one ends.
        self._bounds = self._starts.searchsorted(stream.text_starts).tolist()

        self._id_objects = self._ids.astype(object)
        for term_index in term_indexes:
            is_own = (self._ids >= term_index.ids.start) & (self._ids < term_index.ids.stop)
            self._id_objects[is_own] = term_index.side_ids[self._ids[is_own] - term_index.ids.start]

    def ids(self, text_index: int) -> list[int]:
        """Return one text's ids."""
        start, stop = self._bounds[text_index], self._bounds[text_index + 1]
        return self._id_objects[start : stop - 1].tolist()  # The last is `END`.

    def tokens(self, text_index: int) -> list[Token]:
        """Return one text's tokens. Words that a term joins count as one, so no word id skips."""
        pieces = self._encoded.tokens(text_index)
        starts = self._starts[self._bounds[text_index] : self._bounds[text_index + 1]]
        spans = pairwise((starts - starts[0]).tolist())
        tokens = []
        joined_words = 0
        for token_id, (start, end) in zip(self.ids(text_index), spans, strict=True):
            first, last = pieces[start], pieces[end - 1]
            text = first.text if token_id == first.symbol else self._id_to_token(token_id)
            tokens.append(Token(token_id, text, first.start, last.end, first.word - joined_words))
            joined_words += last.word - first.word
        return tokens

    def _id_to_token(self, token_id: int) -> str:
        for term_index in self._term_indexes:
            if token_id in term_index.ids:
                return term_index.names[token_id]
        return self._base_encoder.bare.id_to_token(token_id)

    def _restore_unknown(self) -> None:
        """Turn characters that no term took back into the unknown tokens that they came from."""
        stream = self._encoded.stream
        resumes = np.zeros(len(stream.symbols), dtype=np.bool_)
        for text_index, tokens in self._encoded.respelled.items():
            start = stream.text_starts[text_index]
            resumes[start : start + len(tokens)] = [token.resumes_unknown for token in tokens]

        has_letters = any(term_index.trie.letters for term_index in self._term_indexes)
        if self._base_encoder.continuation and has_letters:
            self._spell_known_letters(resumes)

        is_unknown = self._ids < END
        joins_previous = is_unknown & np.roll(is_unknown, 1) & resumes[self._starts]
        self._ids[is_unknown] = self._base_encoder.unknown_id or 0
        self._ids = self._ids[~joins_previous]
        self._starts = self._starts[~joins_previous]

    def _spell_known_letters(self, resumes: Bools) -> None:
        """In an unknown word of which a term took a letter, give the other letters their base ids.

        WordPiece loses a whole word to one unknown letter, even if it knows all the others.

        Args:
            resumes: (symbols,) whether each is of the same unknown token as the one before it.
        """
        stream = self._encoded.stream
        base_token_of = (~resumes).cumsum()[self._starts]
        is_taken = (stream.symbols[self._starts] < END) & (self._ids >= 0)
        is_beside_a_term = np.isin(base_token_of, base_token_of[is_taken])
        for index in np.flatnonzero(is_beside_a_term & (self._ids < END)):
            (letter,) = to_form([self._ids[index]])
            starts_word = stream.edges[self._starts[index]]
            prefix = "" if starts_word else self._base_encoder.continuation
            token_id = self._base_encoder.bare.token_to_id(f"{prefix}{letter}")
            if token_id is not None:
                self._ids[index] = token_id
