"""`tokenizers.Encoding` objects for merged tokens."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Encoding, Tokenizer, models

from sidevocab.tokenization.respelling import Token


def make_encoding(tokens: Sequence[Token], type_id: int = 0) -> Encoding:
    """Return the `Encoding` of one sequence, without special tokens or padding."""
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
                    return self.process(encode())  # The library decides these corner cases.
                ids = ids[:room] if truncation["direction"] == "right" else ids[-room:]

        slot = self._template.special_tokens_mask.index(0)
        type_ids = [template_types[slot]] * len(ids)
        return LazyEncoding(
            template_ids[:slot] + ids + template_ids[slot + 1 :],
            template_types[:slot] + type_ids + template_types[slot + 1 :],
            lambda: self.process(encode()),
        )


class LazyEncoding:
    """An `Encoding` that works out offsets, words and token strings on first use.

    Most callers want ids alone, and the rest would cost as much again as the base tokenizer.

    Args:
        ids: The ids, truncated and with special tokens.
        type_ids: Their token type ids.
        encode: Returns the real `Encoding` of the same ids, which answers for all else.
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


def pad_batch(encodings: Sequence[LazyEncoding | Encoding], padding: dict[str, Any]) -> None:
    """Pad a batch in place, by a Rust tokenizer's `padding` settings."""
    settings = dict(padding)
    length = settings.pop("length") or max(map(len, encodings), default=0)
    multiple = settings.pop("pad_to_multiple_of") or 1
    length = math.ceil(length / multiple) * multiple
    for encoding in encodings:
        encoding.pad(length, **settings)
