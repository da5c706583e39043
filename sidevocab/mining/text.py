"""Documents cut into windows that a model can read, and spelled in base tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.data.corpus import cut, source_numbers
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Ints, TokenStream

_WINDOWS_AT_ONCE = 1000
_PARTS = 100


@dataclass(frozen=True)
class WindowedText:
    windows: list[str]
    documents: Ints
    """By window: the number of the document that it comes from."""
    sources: Ints
    """By window: the number of the whole record or file that it comes from."""
    stream: TokenStream

    @classmethod
    def of(
        cls, documents: Sequence[str], base_encoder: BaseEncoder, max_tokens: int
    ) -> "WindowedText":
        """Cut every document into windows of at most `max_tokens`. None of its text is lost."""
        sample = documents[:: 1 + len(documents) // 50]
        bytes_per_token = len("".join(sample).encode()) / max(
            1, sum(_lengths(sample, base_encoder))
        )
        size = int(0.85 * max_tokens * bytes_per_token)
        pieces = [(i, part) for i, document in enumerate(documents) for part in cut(document, size)]

        numbers, windows, streams = [], [], []
        for start in range(0, len(pieces), _WINDOWS_AT_ONCE):
            fitting = list(_fit(pieces[start : start + _WINDOWS_AT_ONCE], base_encoder, max_tokens))
            numbers += [number for number, _ in fitting]
            windows += [window for _, window in fitting]
            streams.append(base_encoder.spell([window for _, window in fitting]).stream)
        sources = np.array(source_numbers(documents))[numbers]
        return cls(windows, np.array(numbers), sources, TokenStream.concatenate(streams))

    def with_unknown_characters(self, base_encoder: BaseEncoder) -> TokenStream:
        """The stream, with each unknown token spelled out so that terms can be found in it."""
        starts = range(0, len(self.windows), _WINDOWS_AT_ONCE)
        parts = (self.windows[start : start + _WINDOWS_AT_ONCE] for start in starts)
        return TokenStream.concatenate(
            [base_encoder.spell(p, unknown_characters=True).stream for p in parts]
        )

    def span(self, window: int) -> slice:
        """Where a window's tokens are in the stream."""
        return slice(*(self.stream.text_starts[window : window + 2] - (0, 1)).tolist())

    def by_token(self, by_window: Ints) -> Ints:
        return np.repeat(by_window, np.diff(self.stream.text_starts))

    @property
    def parts(self) -> Ints:
        """By window: which hundredth of the documents it lies in. Neighbours share their topics."""
        return self.documents * _PARTS // (self.documents[-1] + 1)

    def excerpt(self, start: int, length: int, base_encoder: BaseEncoder) -> str:
        """The source text of `length` tokens of the stream."""
        window = int(self.stream.text_starts.searchsorted(start, side="right")) - 1
        first = start - self.span(window).start
        encoding = base_encoder.bare.encode(self.windows[window], add_special_tokens=False)
        begin, end = encoding.token_to_chars(first), encoding.token_to_chars(first + length - 1)
        return self.windows[window][begin[0] : end[1]].strip()


def _lengths(texts: Sequence[str], base_encoder: BaseEncoder) -> list[int]:
    return [
        len(each) for each in base_encoder.bare.encode_batch_fast(texts, add_special_tokens=False)
    ]


def _fit(
    pieces: list[tuple[int, str]], base_encoder: BaseEncoder, max_tokens: int
) -> Iterator[tuple[int, str]]:
    lengths = _lengths([text for _, text in pieces], base_encoder)
    for (number, text), length in zip(pieces, lengths, strict=True):
        if length > max_tokens and len(text) > 1:
            halves = cut(text, (len(text.encode()) + 1) // 2)
            yield from _fit([(number, half) for half in halves], base_encoder, max_tokens)
        elif length:
            yield number, text
