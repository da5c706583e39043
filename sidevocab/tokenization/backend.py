"""A stand-in for the Rust tokenizer that merges terms after the base has run."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

from tokenizers import AddedToken, Encoding, Tokenizer

from sidevocab.errors import SideVocabError
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.added_tokens import as_added_token
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.batch import (
    LazyEncoding,
    MergedBatch,
    PostProcessor,
    make_encoding,
    pad_batch,
)
from sidevocab.tokenization.term_index import SideVocabulary, TermIndex, literal_token, token_table

InputSequence: TypeAlias = str | Sequence[str]
"""A text, or its words if it is pretokenized."""

EncodeInput: TypeAlias = InputSequence | Sequence[InputSequence]
"""One item of a batch: a sequence, or a pair of them."""

IS_TARGET = ContextVar("is_target", default=False)
"""Whether the texts are an encoder-decoder's targets, which get no meaning ids."""

# These involve no side ids. The Rust tokenizer's other attributes would silently ignore packs.
_FORWARDED = frozenset(
    "decoder enable_padding enable_truncation encode_special_tokens model "
    "no_padding no_truncation normalizer num_special_tokens_to_add padding post_process "
    "post_processor pre_tokenizer truncation".split()
)


class MergingBackend:
    """Offers the `tokenizers.Tokenizer` methods that transformers calls, over base and side ids.

    Attributes:
        base: The base's Rust tokenizer, which holds the padding and truncation settings.
        base_encoder: Encodes texts as `base` does, without those settings.
        side_start: The first id that can belong to a pack.
        get_active: Returns the active packs, where they depend on the calling thread or task.
    """

    def __init__(self, base: Tokenizer, base_encoder: BaseEncoder, side_start: int) -> None:
        self.base = base
        self.base_encoder = base_encoder
        self.side_start = side_start
        self.get_active: Callable[[], tuple[TermIndex, ...]] | None = None
        self._vocabulary = SideVocabulary()
        self._active: tuple[TermIndex, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        """Give a copy the packs that are active for the caller, and no link to the model."""
        active = self.get_active() if self.get_active else self._active
        return vars(self) | {"get_active": None, "_active": active}

    def __copy__(self) -> "MergingBackend":
        """Give a copy its own padding and truncation, as a copy of a Rust tokenizer has."""
        view = self.with_active(self.active)
        view.base = copy.copy(self.base)
        return view

    # Packs

    @property
    def loaded(self) -> tuple[TermIndex, ...]:
        """The packs whose ids can be decoded."""
        return self._vocabulary.loaded

    @property
    def active(self) -> tuple[TermIndex, ...]:
        """The packs whose terms are merged. Of two equal matches, the earlier pack's wins.

        Raises:
            SideVocabError: This is a view, and one of its packs was unloaded.
        """
        if self.get_active:
            return self.get_active()
        self._check_not_stale()
        return self._active

    @active.setter
    def active(self, term_indexes: Sequence[TermIndex]) -> None:
        self._active = tuple(term_indexes)

    def add(self, terms: Sequence[Term], start: int) -> TermIndex:
        """Load a pack's terms at consecutive ids from `start`, without activating them."""
        term_index = TermIndex(terms, start, self.base_encoder)
        self._vocabulary.loaded += (term_index,)
        return term_index

    def remove(self, term_index: TermIndex) -> None:
        """Deactivate and unload a pack's terms."""
        self._active = tuple(other for other in self._active if other is not term_index)
        self._vocabulary.loaded = tuple(other for other in self.loaded if other is not term_index)

    def use_only(self, terms: Sequence[Term]) -> None:
        """Replace all packs with `terms`, active, at the ids of a pack that is loaded alone."""
        self._vocabulary.loaded = ()
        self.active = (self.add(terms, self.side_start),)

    def with_active(self, active: Sequence[TermIndex]) -> "MergingBackend":
        """Return a view with these packs active, which sees later loads but no switches."""
        view = MergingBackend(self.base, self.base_encoder, self.side_start)
        view._vocabulary = self._vocabulary
        view.active = tuple(active)
        return view

    # Side ids

    def entry(self, token_id: int) -> tuple[Term, Form]:
        """Return the term and form behind a side id, whether or not its pack is active."""
        self._check_not_stale()
        return self._vocabulary.owner(token_id).entries[token_id]

    def base_ids(self, ids: Iterable[int]) -> list[int]:
        """Return `ids` as the base tokenizer would have them, with its unknown tokens."""
        base_ids = []
        for token_id in ids:
            if token_id < self.side_start:
                base_ids.append(token_id)
            else:
                base_ids += self.base_encoder.base_ids(*self.entry(token_id))
        return base_ids

    def expand(self, ids: Iterable[int]) -> list[int | str]:
        """Return `ids` as base ids. A term with unknown characters gives a token string."""
        subwords: list[int | str] = []
        for token_id in _as_ints(ids):
            if 0 <= token_id < self.side_start:
                subwords.append(token_id)
                continue
            term, form = self.entry(token_id)
            if has_unknown(form):
                subwords.append(literal_token(term, form, self.base_encoder))
            else:
                subwords += form
        return subwords

    def base_tokens(self, ids: Iterable[int]) -> list[str | Term]:
        """Return the base's token strings for `ids`. An added token stays a term, for `join`."""
        tokens: list[str | Term] = []
        for token_id in ids:
            if token_id >= self.side_start and (term := self.entry(token_id)[0]).is_added_token:
                tokens.append(term)
                continue
            for subword in self.expand([token_id]):
                if token := subword if isinstance(subword, str) else self.base.id_to_token(subword):
                    tokens.append(token)
        return tokens

    def without_controls(self, ids: Iterable[int]) -> list[int]:
        """Drop the control terms. One that has a base id counts only while its pack is active."""
        has_aliases = any(term_index.aliases for term_index in self.loaded)
        base_controls = {
            base_id
            for term_index in (self.active if has_aliases else ())
            for base_id in term_index.aliases.values()
            if term_index.added_tokens[base_id].control
        }
        return [
            token_id
            for token_id in ids
            if token_id not in base_controls
            and (token_id < self.side_start or not self.entry(token_id)[0].control)
        ]

    def _check_not_stale(self) -> None:
        """Raise if this is a view whose pack was unloaded, and follow one that was reloaded."""
        present = tuple(map(self._vocabulary.still_loaded, self._active))
        if present != self._active:
            self._active = present

    # The interface of `tokenizers.Tokenizer`, with its argument names

    def encode(
        self,
        sequence: InputSequence,
        pair: InputSequence | None = None,
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> Encoding:
        """Encode one sequence or pair, with the active packs' terms merged."""
        item = sequence if pair is None else (sequence, pair)
        return self.encode_batch([item], is_pretokenized, add_special_tokens)[0]

    def encode_batch(
        self,
        input: Sequence[EncodeInput],
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> list[Encoding]:
        """Encode a batch. Terms are merged before truncation, special tokens and padding."""
        active = self.active  # Another thread may switch packs meanwhile.
        if not active:
            return self.base.encode_batch(input, is_pretokenized, add_special_tokens)

        texts, items = _flatten(input, is_pretokenized)
        self.base_encoder.bare.encode_special_tokens = self.base.encode_special_tokens
        batch = MergedBatch(texts, self.base_encoder, active, meanings=not IS_TARGET.get())
        post_processor = PostProcessor(self.base, add_special_tokens)
        encode = partial(_encode_sequence, batch, is_pretokenized)

        encodings: list[LazyEncoding | Encoding] = []
        for sequences in items:
            first = sequences[0]
            if len(sequences) == 2:
                encoding = post_processor.process(encode(first), encode(sequences[1], type_id=1))
            elif is_pretokenized:
                encoding = post_processor.process(encode(first))
            else:
                ids = batch.ids(first.start)
                encoding = post_processor.process_lazily(ids, partial(encode, first))
            encodings.append(encoding)
        padding = self.base.padding
        if padding:
            pad_batch(encodings, padding)
        return encodings

    encode_batch_fast = encode_batch

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Decode by way of base ids, since joining token strings would lose spaces."""
        ids = _as_ints(ids)
        if skip_special_tokens:
            ids = self.without_controls(ids)
        entries = (self.entry(token_id) for token_id in ids if token_id >= self.side_start)
        if not any(term.is_added_token or has_unknown(form) for term, form in entries):
            return self.base.decode(self.expand(ids), skip_special_tokens)

        # Some term decodes as it is written, so do here what `Tokenizer.decode` does.
        skipped = set(self.base_encoder.special_ids if skip_special_tokens else ())
        tokens = self.base_tokens(token_id for token_id in ids if token_id not in skipped)
        decode = self.base.decoder.decode if self.base.decoder else " ".join
        return self.base_encoder.spacing.join(tokens, decode)

    def decode_batch(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = True
    ) -> list[str]:
        """Decode several sequences of ids."""
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def token_to_id(self, token: str) -> int | None:
        """Return the id of a token string of the base or of a loaded pack, or else None."""
        token_id: int | None = self.base.token_to_id(token)
        return self._vocabulary.token_to_id(token, self.active) if token_id is None else token_id

    def id_to_token(self, id: int) -> str | None:
        """Return an id's token string. A side id of no loaded pack raises `UnknownIdError`."""
        if 0 <= id < self.side_start:
            return self.base.id_to_token(id)
        return self._vocabulary.id_to_token(id, self.active)

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        """Return ids by token string. The loaded packs' terms count as added tokens."""
        vocabulary: dict[str, int] = self.base.get_vocab(with_added_tokens)
        if with_added_tokens:
            vocabulary |= self._vocabulary.ids_by_token(self.active)
        return vocabulary

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        """Return the base's added tokens and those of the loaded packs, by id."""
        added: dict[int, AddedToken] = self.base.get_added_tokens_decoder()
        for term_index in self.loaded:
            for token_id, term in term_index.added_tokens.items():
                added.setdefault(token_id, as_added_token(term))
        return added

    def get_vocab_size(self, with_added_tokens: bool = True) -> int:
        """Return the size up to any gap between packs, since collators draw ids from below it."""
        stop = self._vocabulary.first_gap(self.side_start)
        if with_added_tokens and stop > self.side_start:
            return stop
        return self.base.get_vocab_size(with_added_tokens)

    def to_str(self) -> str:
        """Return the token table that grammar engines read. It doesn't merge terms."""
        size = max((term_index.ids.stop for term_index in self.loaded if term_index.ids), default=0)
        return token_table(self.base, self.active, size)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.base, name)
        raise AttributeError(
            f"A pack tokenizer's backend has no {name!r}, which would leave the packs out. "
            "Call it on the base tokenizer if that is what you mean."
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("model", "normalizer", "pre_tokenizer"):
            raise SideVocabError(f"Set the base tokenizer's {name} before sidevocab.wrap().")
        if name in _FORWARDED:
            setattr(self.base, name, value)
        else:
            super().__setattr__(name, value)


def _as_ints(ids: Iterable[int]) -> list[int]:
    """Convert the elements of an array or tensor. A `SideId` stays one."""
    return [token_id if isinstance(token_id, int) else int(token_id) for token_id in ids]


def _flatten(
    batch: Sequence[EncodeInput], is_pretokenized: bool
) -> tuple[list[str], list[list[range]]]:
    """Return a batch's texts in one list, and for each item the indices of each sequence's texts.

    Each word of a pretokenized sequence is a text of its own, so that no term joins two words and
    labels still line up.
    """
    texts: list[str] = []
    items = []
    for item in batch:
        sequences = []
        for sequence in _sequences_of(item, is_pretokenized):
            start = len(texts)
            texts += sequence if is_pretokenized else [sequence]
            sequences.append(range(start, len(texts)))
        items.append(sequences)
    return texts, items


def _sequences_of(item: EncodeInput, is_pretokenized: bool) -> Sequence[Any]:
    """Return the one or two sequences in an item of a batch."""
    if isinstance(item, str) or (is_pretokenized and all(isinstance(word, str) for word in item)):
        return [item]
    if not isinstance(item, list | tuple) or len(item) != 2:
        raise TypeError(f"Expected a text or a pair of texts, not {item!r:.80}.")
    return item


def _encode_sequence(
    batch: MergedBatch, is_pretokenized: bool, text_indices: range, type_id: int = 0
) -> Encoding:
    """Return the encoding of one sequence, before truncation and special tokens."""
    tokens = [
        token._replace(word=word) if is_pretokenized else token
        for word, text_index in enumerate(text_indices)
        for token in batch.tokens(text_index)
    ]
    return make_encoding(tokens, type_id)
