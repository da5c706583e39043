"""`tokenizers.Encoding` objects for merged tokens."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Encoding, Tokenizer, models

from sidevocab.tokenization.base_encoder import Token


def make_encoding(tokens: Sequence[Token], type_id: int = 0) -> Encoding:
    # Encoding has no constructor. Its pickled state is the only way in, and the tests guard it.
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


class Finisher:
    """The base's truncation and special tokens, as they are set now, for use after merging."""

    def __init__(self, base: Tokenizer, add_special_tokens: bool) -> None:
        self._add_special_tokens = add_special_tokens
        self._tokenizer = Tokenizer(models.WordLevel())
        self._tokenizer.post_processor = base.post_processor
        self._frame = self.finish(make_encoding([Token(0, "a", 0, 1, 0)]))
        self._truncation = base.truncation
        if self._truncation:
            self._tokenizer.enable_truncation(**self._truncation)

    def finish(self, first: Encoding, second: Encoding | None = None) -> Encoding:
        return self._tokenizer.post_process(first, second, self._add_special_tokens)

    def finish_lazily(
        self, ids: list[int], encode: Callable[[], Encoding]
    ) -> "LazyEncoding | Encoding":
        """Like `finish(encode())`, but `encode` is only called if more than ids is asked for."""
        frame, types, truncation = self._frame.ids, self._frame.type_ids, self._truncation
        if truncation and len(ids) > (room := truncation["max_length"] - len(frame) + 1):
            if truncation["strategy"] == "only_second" or room <= truncation["stride"]:
                return self.finish(encode())
            ids = ids[:room] if truncation["direction"] == "right" else ids[-room:]
        at = self._frame.special_tokens_mask.index(0)
        return LazyEncoding(
            frame[:at] + ids + frame[at + 1 :],
            types[:at] + [types[at]] * len(ids) + types[at + 1 :],
            lambda: self.finish(encode()),
        )


class LazyEncoding:
    """An `Encoding` that works out offsets, words and token strings on first use.

    Most callers want ids alone, and the rest would cost as much again as the base tokenizer.
    """

    n_sequences = 1

    def __init__(self, ids: list[int], type_ids: list[int], encode: Callable[[], Encoding]) -> None:
        self.ids, self.type_ids, self.attention_mask = ids, type_ids, [1] * len(ids)
        self._encode = encode
        self._padding: dict[str, Any] | None = None

    def pad(self, length: int, **settings: Any) -> None:
        self._padding = {"length": length, **settings}
        missing = length - len(self.ids)
        at = 0 if settings["direction"] == "left" else len(self.ids)
        self.ids[at:at] = [settings["pad_id"]] * missing
        self.type_ids[at:at] = [settings["pad_type_id"]] * missing
        self.attention_mask[at:at] = [0] * missing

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
        return Encoding, (), self._whole.__getstate__()


def pad_batch(encodings: Sequence[LazyEncoding | Encoding], padding: dict[str, Any]) -> None:
    """Pad in place, by a Rust tokenizer's `padding` settings."""
    settings = dict(padding)
    length = settings.pop("length") or max(map(len, encodings), default=0)
    length += -length % (settings.pop("pad_to_multiple_of") or 1)
    for encoding in encodings:
        encoding.pad(length, **settings)
