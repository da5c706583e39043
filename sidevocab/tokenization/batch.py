"""A batch of texts with the active packs' terms merged."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from sidevocab.terms import Term
from sidevocab.tokenization.added_tokens import AddedTokens
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.mentions import Glossary
from sidevocab.tokenization.respelling import Token
from sidevocab.tokenization.splicing import SideToken
from sidevocab.tokenization.stream import END, Bools, to_form
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.trie import merge


class MergedBatch:
    """Encodes texts and merges their terms, all at once. Offsets and words are found on request.

    Args:
        texts: The texts. No term spans two of them.
        base_encoder: The base tokenizer.
        term_indexes: The active packs. Of two equal matches, the earlier pack's wins.
        meanings: Whether terms with a meaning get their side ids.
    """

    def __init__(
        self,
        texts: Sequence[str],
        base_encoder: BaseEncoder,
        term_indexes: Sequence[TermIndex],
        *,
        meanings: bool = True,
    ) -> None:
        self._base_encoder = base_encoder
        self._term_indexes = term_indexes

        added = None
        if any(term_index.added_tokens for term_index in term_indexes):
            split_special = base_encoder.bare.encode_special_tokens
            added = _added_tokens(base_encoder, tuple(term_indexes), split_special)
        has_unknown = any(term_index.has_unknown_characters for term_index in term_indexes)
        self._encoded = base_encoder.spell(
            texts,
            unknown_characters=has_unknown,
            added=added,
            glossary=_glossary(tuple(term_indexes)) if meanings else None,
        )

        stream = self._encoded.stream
        tries = [term_index.trie for term_index in term_indexes]
        merged = merge(stream.symbols, stream.edges, tries)
        self._ids = merged.ids
        self._starts = merged.starts
        if self._encoded.resumes:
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
        resumes[stream.symbols < END] = self._encoded.resumes

        if self._base_encoder.continuation:
            self._spell_known_words(resumes)
            if any(term_index.trie.letters for term_index in self._term_indexes):
                self._spell_known_letters(resumes)

        is_unknown = self._ids < END
        joins_previous = is_unknown & np.roll(is_unknown, 1) & resumes[self._starts]
        self._ids[is_unknown] = self._base_encoder.unknown_id or 0
        self._ids = self._ids[~joins_previous]
        self._starts = self._starts[~joins_previous]

    def _spell_known_words(self, resumes: Bools) -> None:
        """Spell a word that WordPiece lost only to the term that touches it, as in "sick🦠".

        Args:
            resumes: (symbols,) whether each is of the same unknown token as the one before it.
        """
        stream, model = self._encoded.stream, self._base_encoder.bare.model
        is_left = self._left_beside_a_term(resumes)
        if not is_left.any():
            return
        bounds = np.flatnonzero(stream.edges[self._starts])
        is_kept = np.ones_like(is_left)
        is_whole_word = np.logical_and.reduceat(is_left, bounds)
        for word in np.flatnonzero(is_whole_word):  # Never the last, which is `END`.
            start, stop = bounds[word : word + 2]
            text = "".join(map(str, to_form(self._ids[start:stop].tolist())))
            pieces = model.tokenize(text)
            if all(piece.id != self._base_encoder.unknown_id for piece in pieces):
                is_kept[start:stop] = False
                for piece in pieces:  # Their offsets count bytes.
                    place = start + len(text.encode()[: piece.offsets[0]].decode())
                    self._ids[place], is_kept[place] = piece.id, True

        starts = self._starts[is_kept]  # The word may be a term too.
        tries = [term_index.trie for term_index in self._term_indexes]
        merged = merge(self._ids[is_kept], stream.edges[starts], tries)
        self._ids, self._starts = merged.ids, starts[merged.starts]

    def _spell_known_letters(self, resumes: Bools) -> None:
        """In an unknown word of which a term took a letter, give the other letters their base ids.

        WordPiece loses a whole word to one unknown letter, even if it knows all the others.

        Args:
            resumes: (symbols,) whether each is of the same unknown token as the one before it.
        """
        stream = self._encoded.stream
        for index in np.flatnonzero(self._left_beside_a_term(resumes)):
            (letter,) = to_form([self._ids[index]])
            starts_word = stream.edges[self._starts[index]]
            prefix = "" if starts_word else self._base_encoder.continuation
            token_id = self._base_encoder.bare.token_to_id(f"{prefix}{letter}")
            if token_id is not None:
                self._ids[index] = token_id

    def _left_beside_a_term(self, resumes: Bools) -> Bools:
        """Return which tokens are characters of an unknown token of which a term took a part."""
        base_token_of = (~resumes).cumsum()[self._starts]
        is_taken = (self._encoded.stream.symbols[self._starts] < END) & (self._ids >= 0)
        return np.isin(base_token_of, base_token_of[is_taken]) & (self._ids < END)


@lru_cache(maxsize=32)
def _glossary(term_indexes: tuple[TermIndex, ...]) -> Glossary | None:
    """Index the terms with a meaning of a stack of packs, if they have any."""
    tokens: dict[Term, list[SideToken]] = {}
    for term_index in term_indexes:
        for term, ids in term_index.meanings.items():
            sides = map(SideToken, ids, map(term_index.names.__getitem__, ids), term.forms)
            tokens.setdefault(term, list(sides))
    return Glossary(tokens) if tokens else None


@lru_cache(maxsize=32)
def _added_tokens(
    base_encoder: BaseEncoder, term_indexes: tuple[TermIndex, ...], split_special: bool
) -> AddedTokens:
    """Index the added tokens of a stack of packs. The cache is no part of a tokenizer's hash."""
    terms = (
        ((token_id,), term)
        for term_index in term_indexes
        for token_id, term in term_index.added_tokens.items()
    )
    tags = base_encoder.tags_as_text
    return AddedTokens(base_encoder.bare, terms, split_special=split_special, tags=tags)
