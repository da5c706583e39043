"""Encoding a batch with the active packs' terms merged, and making `Encoding`s of the result."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer, models

from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import merge
from sidevocab.tokenization.term_index import TermIndex, added_tokens_of, glossary_of
from sidevocab.tokenization.tokens import END, Bools, Token, to_form


class MergedBatch:
    """Encodes texts and merges their terms, all at once. Offsets and word ids are computed lazily.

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
        term_indexes: tuple[TermIndex, ...],
        *,
        meanings: bool = True,
    ) -> None:
        self._base_encoder = base_encoder
        self._term_indexes = term_indexes
        self._tries = [term_index.trie for term_index in term_indexes]

        has_unknown = any(term_index.has_unknown_characters for term_index in term_indexes)
        self._encoded = base_encoder.spell(
            texts,
            unknown_characters=has_unknown,
            added=added_tokens_of(term_indexes, base_encoder),
            glossary=glossary_of(term_indexes) if meanings else None,
        )

        stream = self._encoded.stream
        merged = merge(stream.symbols, stream.edges, self._tries)
        self._ids, self._starts = merged.ids, merged.starts
        if self._encoded.resumes:
            self._restore_unknown()
        # Where each text starts among the merged tokens, and where the last one ends.
        self._bounds = self._starts.searchsorted(stream.text_starts).tolist()

        # As `SideId`s, so that decoding them after an unload is refused.
        self._id_objects = self._ids.astype(object)
        for term_index in term_indexes:
            is_own = (self._ids >= term_index.ids.start) & (self._ids < term_index.ids.stop)
            self._id_objects[is_own] = term_index.side_ids[self._ids[is_own] - term_index.ids.start]

    def ids(self, text_index: int) -> list[int]:
        """Return one text's ids."""
        start, stop = self._bounds[text_index], self._bounds[text_index + 1]
        return self._id_objects[start : stop - 1].tolist()  # The last is `END`.

    def tokens(self, text_index: int) -> list[Token]:
        """Return one text's tokens. The words that a term joins share one word id."""
        base_tokens = self._encoded.tokens(text_index)
        starts = self._starts[self._bounds[text_index] : self._bounds[text_index + 1]]
        spans = pairwise((starts - starts[0]).tolist())
        tokens = []
        joined_words = 0
        for token_id, (start, end) in zip(self.ids(text_index), spans, strict=True):
            first, last = base_tokens[start], base_tokens[end - 1]
            is_named = token_id == first.symbol and first.text
            text = first.text if is_named else self._id_to_token(token_id)
            tokens.append(Token(token_id, text, first.start, last.end, first.word - joined_words))
            joined_words += last.word - first.word
        return tokens

    def _id_to_token(self, token_id: int) -> str:
        for term_index in self._term_indexes:
            if token_id in term_index.ids:
                return term_index.names[token_id]
        return self._base_encoder.bare.id_to_token(token_id)

    def _restore_unknown(self) -> None:
        """Turn the unknown characters outside matches back into unknown tokens."""
        stream = self._encoded.stream
        # (symbols,) whether each comes from the same unknown token as the one before it.
        resumes = np.zeros(len(stream.symbols), dtype=np.bool_)
        resumes[stream.symbols < END] = self._encoded.resumes

        if self._base_encoder.continuation:
            self._retokenize_known_words(resumes)
            if any(trie.letters for trie in self._tries):
                self._retokenize_known_letters(resumes)

        is_unknown = self._ids < END
        joins_previous = is_unknown & np.roll(is_unknown, 1) & resumes[self._starts]
        self._ids[is_unknown] = self._base_encoder.unknown_id or 0
        self._ids = self._ids[~joins_previous]
        self._starts = self._starts[~joins_previous]

    def _retokenize_known_words(self, resumes: Bools) -> None:
        """Tokenize a word that was unknown only for the term that touches it, as in "sick🦠"."""
        stream, model = self._encoded.stream, self._base_encoder.bare.model
        is_unknown = self._unknown_beside_a_term(resumes)
        if not is_unknown.any():
            return
        bounds = np.flatnonzero(stream.edges[self._starts])
        is_kept = np.ones_like(is_unknown)
        is_whole_word = np.logical_and.reduceat(is_unknown, bounds)
        for word in np.flatnonzero(is_whole_word):  # Never the last, which is `END`.
            start, stop = bounds[word : word + 2]
            text = "".join(map(str, to_form(self._ids[start:stop].tolist())))
            subwords = model.tokenize(text)
            if all(subword.id != self._base_encoder.unknown_id for subword in subwords):
                is_kept[start:stop] = False
                for subword in subwords:  # Their offsets count bytes.
                    place = start + len(text.encode()[: subword.offsets[0]].decode())
                    self._ids[place], is_kept[place] = subword.id, True

        starts = self._starts[is_kept]  # The word may be a term too.
        merged = merge(self._ids[is_kept], stream.edges[starts], self._tries)
        self._ids, self._starts = merged.ids, starts[merged.starts]

    def _retokenize_known_letters(self, resumes: Bools) -> None:
        """Give the other letters their base ids, in an unknown word of which one letter is a term.

        One unknown letter makes a whole word unknown to WordPiece, even if it has all the others.
        """
        stream = self._encoded.stream
        for index in np.flatnonzero(self._unknown_beside_a_term(resumes)):
            (letter,) = to_form([self._ids[index]])
            starts_word = stream.edges[self._starts[index]]
            prefix = "" if starts_word else self._base_encoder.continuation
            token_id = self._base_encoder.bare.token_to_id(f"{prefix}{letter}")
            if token_id is not None:
                self._ids[index] = token_id

    def _unknown_beside_a_term(self, resumes: Bools) -> Bools:
        """Return which tokens are characters of an unknown token that also holds a term."""
        base_token_of = (~resumes).cumsum()[self._starts]
        is_taken = (self._encoded.stream.symbols[self._starts] < END) & (self._ids >= 0)
        return np.isin(base_token_of, base_token_of[is_taken]) & (self._ids < END)


class PostProcessor:
    """Applies the base's truncation and special tokens to merged tokens.

    It copies the settings of `base`, so a lazy encoding isn't affected by later calls.
    """

    def __init__(self, base: Tokenizer, add_special_tokens: bool) -> None:
        self._add_special_tokens = add_special_tokens
        self._tokenizer = Tokenizer(models.WordLevel())
        self._tokenizer.post_processor = base.post_processor
        # One placeholder token shows which special tokens go before and after a text.
        self._template = self.process(make_encoding([Token(0, "a", start=0, end=1, word=0)]))
        self._truncation = base.truncation
        if self._truncation:
            self._tokenizer.enable_truncation(**self._truncation)

    def process(self, first: Encoding, second: Encoding | None = None) -> Encoding:
        """Truncate a sequence or a pair, and add the special tokens."""
        return self._tokenizer.post_process(first, second, self._add_special_tokens)

    def process_lazily(
        self, ids: list[int], encode: Callable[[], Encoding]
    ) -> "LazyEncoding | Encoding":
        """Do what `process(encode())` does, but call `encode` only if more than ids is asked for.

        Args:
            ids: The merged ids of one sequence.
            encode: Returns the whole encoding of the same sequence.
        """
        template_ids, template_types = self._template.ids, self._template.type_ids
        truncation = self._truncation
        if truncation:
            room = truncation["max_length"] - (len(template_ids) - 1)
            if len(ids) > room:
                if truncation["strategy"] == "only_second" or room <= truncation["stride"]:
                    return self.process(encode())  # Leave these corner cases to the library.
                ids = ids[:room] if truncation["direction"] == "right" else ids[-room:]

        slot = self._template.special_tokens_mask.index(0)
        type_ids = [template_types[slot]] * len(ids)
        return LazyEncoding(
            template_ids[:slot] + ids + template_ids[slot + 1 :],
            template_types[:slot] + type_ids + template_types[slot + 1 :],
            lambda: self.process(encode()),
        )


class LazyEncoding:
    """An `Encoding` that computes offsets, word ids and token strings on first use.

    Most callers want only ids, and the rest takes ten times as long as the base tokenizer.

    Args:
        ids: The ids, truncated and with special tokens.
        type_ids: Their token type ids.
        encode: Returns the real `Encoding` of the same ids, for every other attribute.
    """

    n_sequences = 1

    def __init__(self, ids: list[int], type_ids: list[int], encode: Callable[[], Encoding]) -> None:
        self.ids = ids
        self.type_ids = type_ids
        self.attention_mask = [1] * len(ids)
        self._encode = encode
        self._padding: dict[str, Any] | None = None

    def pad(self, length: int, **settings: Any) -> None:
        """Pad in place, with the arguments of `Encoding.pad`."""
        self._padding = {"length": length, **settings}
        missing = length - len(self.ids)
        side = 0 if settings["direction"] == "left" else len(self.ids)
        self.ids[side:side] = [settings["pad_id"]] * missing
        self.type_ids[side:side] = [settings["pad_type_id"]] * missing
        self.attention_mask[side:side] = [0] * missing

    @cached_property
    def _whole(self) -> Encoding:
        encoding = self._encode()
        if self._padding:
            encoding.pad(**self._padding)
        return encoding

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a real `Encoding`."""
        return Encoding, (), self._whole.__getstate__()


def make_encoding(tokens: Sequence[Token], type_id: int = 0) -> Encoding:
    """Return the `Encoding` of one sequence, without special tokens or padding."""
    # Encoding has no constructor. Its pickled state is the only way in. Tests check its layout.
    state = {
        "ids": [token.symbol for token in tokens],
        "tokens": [token.text for token in tokens],
        "offsets": [(token.start, token.end) for token in tokens],
        "words": [token.word for token in tokens],
        "type_ids": [type_id] * len(tokens),
        "special_tokens_mask": [0] * len(tokens),
        "attention_mask": [1] * len(tokens),
        "overflowing": [],
        "sequence_ranges": {},
    }
    encoding = Encoding()
    encoding.__setstate__(json.dumps(state).encode())
    return encoding


def pad_batch(encodings: Sequence[LazyEncoding | Encoding], padding: dict[str, Any]) -> None:
    """Pad a batch in place, by a Rust tokenizer's `padding` settings."""
    settings = dict(padding)
    length = settings.pop("length") or max(map(len, encodings), default=0)
    multiple = settings.pop("pad_to_multiple_of") or 1
    length = math.ceil(length / multiple) * multiple
    for encoding in encodings:
        encoding.pad(length, **settings)
