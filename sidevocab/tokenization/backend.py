"""A stand-in for the Rust tokenizer that merges terms after the base has run."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from tokenizers import Encoding, Tokenizer

from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.batch import MergedBatch
from sidevocab.tokenization.encoding import Finisher, LazyEncoding, make_encoding, pad_batch
from sidevocab.tokenization.term_index import TermIndex, literal_token

# These never deal in side ids. Anything else of the Rust tokenizer's would silently ignore packs.
_FORWARDED = frozenset(
    "decoder enable_padding enable_truncation encode_special_tokens get_added_tokens_decoder model "
    "no_padding no_truncation normalizer num_special_tokens_to_add padding post_process "
    "post_processor pre_tokenizer truncation".split()
)


class MergingBackend:
    """Offers the `tokenizers.Tokenizer` methods that transformers calls, over base and side ids."""

    def __init__(self, base: Tokenizer, base_encoder: BaseEncoder, side_start: int) -> None:
        self.base, self.base_encoder, self.side_start = base, base_encoder, side_start
        self.loaded: tuple[TermIndex, ...] = ()
        self.active: tuple[TermIndex, ...] = ()

    def add(self, terms: Sequence[Term], start: int) -> TermIndex:
        term_index = TermIndex(
            terms, start, self.base_encoder, lambda n: self.token_to_id(n) is not None
        )
        self.loaded += (term_index,)
        return term_index

    def remove(self, term_index: TermIndex) -> None:
        self.active = tuple(other for other in self.active if other is not term_index)
        self.loaded = tuple(other for other in self.loaded if other is not term_index)

    def use_only(self, terms: Sequence[Term]) -> None:
        """Have `terms` alone, active, at the ids that they get in a pack that is loaded alone."""
        self.loaded = ()
        self.active = (self.add(terms, self.side_start),)

    def with_active(self, active: Sequence[TermIndex]) -> "MergingBackend":
        """A view that later loads and switches don't affect."""
        view = MergingBackend(self.base, self.base_encoder, self.side_start)
        view.loaded, view.active = self.loaded, tuple(active)
        return view

    def base_ids(self, ids: Iterable[int]) -> list[int]:
        """`ids` as the base tokenizer would have them."""
        runs = (
            [i] if i < self.side_start else self.base_encoder.base_ids(*self.entry(i)) for i in ids
        )
        return [piece for run in runs for piece in run]

    def entry(self, token_id: int) -> tuple[Term, Form]:
        """The term and form behind a side id, whether or not its pack is active."""
        return self._owner(token_id).entries[token_id]

    def encode(
        self,
        sequence: Any,
        pair: Any = None,
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> Encoding:
        item = sequence if pair is None else (sequence, pair)
        return self.encode_batch([item], is_pretokenized, add_special_tokens)[0]

    def encode_batch(
        self, input: Sequence[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> list[Encoding]:
        active = self.active
        if not active:
            return self.base.encode_batch(input, is_pretokenized, add_special_tokens)

        texts: list[str] = []
        items: list[list[range]] = []
        for item in input:
            items.append([])
            for sequence in _sequences(item, is_pretokenized):
                # Words that the caller split are merged one by one, so labels still line up.
                words = sequence if is_pretokenized else [sequence]
                items[-1].append(range(len(texts), len(texts) + len(words)))
                texts += words

        self.base_encoder.bare.encode_special_tokens = self.base.encode_special_tokens
        batch = MergedBatch(texts, self.base_encoder, active)
        finisher = Finisher(self.base, add_special_tokens)
        encode = partial(_encode_sequence, batch, is_pretokenized)
        encodings: list[LazyEncoding | Encoding] = []
        for first, *second in items:
            if second or is_pretokenized:
                pair = encode(second[0], type_id=1) if second else None
                encodings.append(finisher.finish(encode(first), pair))
            else:
                encodings.append(
                    finisher.finish_lazily(batch.ids(first[0]), partial(encode, first))
                )
        if padding := self.base.padding:
            pad_batch(encodings, padding)
        return encodings

    encode_batch_fast = encode_batch

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        pieces = self.expand(ids, skip_special_tokens)
        if all(isinstance(piece, int) for piece in pieces):
            return self.base.decode(pieces, skip_special_tokens)
        skipped = self.base_encoder.special_ids if skip_special_tokens else ()
        tokens = [
            piece if isinstance(piece, str) else self.base.id_to_token(piece)
            for piece in pieces
            if piece not in skipped
        ]
        tokens = list(filter(None, tokens))
        return self.base.decoder.decode(tokens) if self.base.decoder else " ".join(tokens)

    def decode_batch(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = True
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def expand(self, ids: Iterable[int], skip_controls: bool = False) -> list[int | str]:
        """Base ids for `ids`. A term that the base can't spell gives a token string instead."""
        pieces: list[int | str] = []
        for token_id in ids:
            if 0 <= token_id < self.side_start:
                pieces.append(int(token_id))
                continue
            term, form = self.entry(int(token_id))
            if not (term.control and skip_controls):
                pieces += (
                    [literal_token(term, form, self.base_encoder)] if has_unknown(form) else form
                )
        return pieces

    def token_to_id(self, token: str) -> int | None:
        for term_index in self.loaded:
            if token in term_index.ids_by_name:
                return term_index.ids_by_name[token]
        return self.base.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        if 0 <= id < self.side_start:
            return self.base.id_to_token(id)
        return self._owner(id).names[id]

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        vocabulary: dict[str, int] = self.base.get_vocab(with_added_tokens)
        for term_index in self.loaded if with_added_tokens else ():
            vocabulary |= term_index.ids_by_name
        return vocabulary

    def get_vocab_size(self, with_added_tokens: bool = True) -> int:
        if with_added_tokens and self.loaded:
            return max(term_index.ids.stop for term_index in self.loaded)
        return self.base.get_vocab_size(with_added_tokens)

    def _owner(self, token_id: int) -> TermIndex:
        for term_index in self.loaded:
            if token_id in term_index.entries:
                return term_index
        raise UnknownIdError(token_id)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.base, name)
        raise AttributeError(
            f"A pack tokenizer's backend has no {name!r}, which would leave the packs out. "
            "Call it on the base tokenizer if that is what you mean."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "normalizer", "pre_tokenizer"):
            raise SideVocabError(f"Set the base tokenizer's {name} before sidevocab.wrap().")
        if name in _FORWARDED:
            setattr(self.base, name, value)
        else:
            super().__setattr__(name, value)


def _sequences(item: Any, is_pretokenized: bool) -> Sequence[Any]:
    """The one or two sequences in an item of a batch."""
    if isinstance(item, str) or (is_pretokenized and all(isinstance(word, str) for word in item)):
        return [item]
    if not isinstance(item, list | tuple) or len(item) != 2:
        raise TypeError(f"Expected a text or a pair of texts, not {item!r:.80}.")
    return item


def _encode_sequence(
    batch: MergedBatch, is_pretokenized: bool, texts: range, type_id: int = 0
) -> Encoding:
    tokens = [
        token._replace(word=word) if is_pretokenized else token
        for word, text_index in enumerate(texts)
        for token in batch.tokens(text_index)
    ]
    return make_encoding(tokens, type_id)
