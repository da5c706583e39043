"""Documents cut into windows that a model can read, and spelled in base tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.readers.corpus import cut
from sidevocab.readers.sources import Sources, find_sources
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Ints, TokenStream

_WINDOWS_AT_ONCE = 1000
_PARTS = 100
_DOCUMENTS_SAMPLED = 50
_WINDOW_FILL = 0.85  # Windows are cut by bytes, and few should then turn out too long.


@dataclass(frozen=True)
class WindowedText:
    """A corpus as windows of text, and as one stream of their base tokens.

    Attributes:
        windows: The text of each window.
        documents: (windows,) the index of the document that each comes from.
        divisions: The sources of those documents, which a mined term must recur across.
        stream: The base tokens, with one text for each window.
    """

    windows: list[str]
    documents: Ints
    divisions: list[Sources]
    stream: TokenStream

    @classmethod
    def of(
        cls, documents: Sequence[str], base_encoder: BaseEncoder, max_tokens: int
    ) -> "WindowedText":
        """Cut every document into windows of at most `max_tokens`. None of its text is lost."""
        texts = list(filter(None, documents))
        sample = texts[:: 1 + len(texts) // _DOCUMENTS_SAMPLED]
        sample_tokens = sum(base_encoder.token_counts(sample))
        bytes_per_token = len("".join(sample).encode()) / max(1, sample_tokens)
        window_bytes = int(_WINDOW_FILL * max_tokens * bytes_per_token)
        parts = [
            (index, part)
            for index, document in enumerate(documents)
            for part in cut(document, window_bytes)
        ]

        indices, windows, streams = [], [], []
        for start in range(0, len(parts), _WINDOWS_AT_ONCE):
            fitted = list(_fit(parts[start : start + _WINDOWS_AT_ONCE], base_encoder, max_tokens))
            batch = [window for _, window in fitted]
            indices += [index for index, _ in fitted]
            windows += batch
            streams.append(base_encoder.spell(batch).stream)
        stream = TokenStream.concatenate(streams)
        return cls(windows, np.array(indices), find_sources(documents), stream)

    def with_unknown_characters(self, base_encoder: BaseEncoder) -> TokenStream:
        """Return the stream with unknown tokens split up, so that terms can be found in them."""
        streams = []
        for start in range(0, len(self.windows), _WINDOWS_AT_ONCE):
            batch = self.windows[start : start + _WINDOWS_AT_ONCE]
            streams.append(base_encoder.spell(batch, unknown_characters=True).stream)
        return TokenStream.concatenate(streams)

    def span(self, window: int) -> slice:
        """Return where a window's tokens are in the stream, without its `END`."""
        start, next_start = self.stream.text_starts[window : window + 2].tolist()
        return slice(start, next_start - 1)

    def by_token(self, by_window: Ints) -> Ints:
        """Repeat each window's value for all of its symbols: (windows,) becomes (symbols,)."""
        return np.repeat(by_window, np.diff(self.stream.text_starts))

    def recurring(self, windows: Ints, labels: Ints) -> Ints:
        """Return the labels that occur in as many sources as a mined term must.

        Args:
            windows: (occurrences,) the window of each.
            labels: (occurrences,) what occurs there, as a number from 0.
        """
        size = labels.max(initial=0) + 1
        is_recurring = np.ones(size, dtype=np.bool_)
        for sources in self.divisions:
            pairs = np.unique(np.array(sources.numbers)[self.documents[windows]] * size + labels)
            is_recurring &= np.bincount(pairs % size, minlength=size) >= sources.needed
        return np.flatnonzero(is_recurring)

    def token_counts(self) -> Ints:
        """Return how often each base id occurs, or 0 if too few sources hold it.

        The source that uses an id most isn't counted, so that what one repeats doesn't show.
        """
        is_token = self.stream.symbols >= 0
        ids = self.stream.symbols[is_token]
        windows = self.by_token(np.arange(len(self.windows)))[is_token]
        size, sources = ids.max() + 1, np.array(self.divisions[0].numbers)[self.documents[windows]]
        pairs, uses = np.unique(sources * size + ids, return_counts=True)
        most = np.zeros(size, dtype=np.int64)
        np.maximum.at(most, pairs % size, uses)
        is_shared = np.isin(np.arange(size), self.recurring(windows, ids))
        return np.where(is_shared, np.bincount(ids) - most, 0)

    @property
    def parts(self) -> Ints:
        """(windows,) which hundredth of the documents each lies in. Neighbours share topics."""
        document_count = self.documents[-1] + 1
        return self.documents * _PARTS // document_count

    def excerpt(self, start: int, length: int, base_encoder: BaseEncoder) -> str:
        """Return the source text of the `length` tokens at `start` in the stream, stripped."""
        window = int(self.stream.text_starts.searchsorted(start, side="right")) - 1
        first_token = start - self.span(window).start
        offsets = base_encoder.offsets(self.windows[window])
        (begin, _), (_, end) = offsets[first_token], offsets[first_token + length - 1]
        return self.windows[window][begin:end].strip()


def _fit(
    parts: list[tuple[int, str]], base_encoder: BaseEncoder, max_tokens: int
) -> Iterator[tuple[int, str]]:
    """Halve each `(document index, text)` until it fits, and drop those that have no tokens."""
    counts = base_encoder.token_counts([text for _, text in parts])
    for (index, text), count in zip(parts, counts, strict=True):
        if count > max_tokens and len(text) > 1:
            halves = cut(text, (len(text.encode()) + 1) // 2)
            yield from _fit([(index, half) for half in halves], base_encoder, max_tokens)
        elif count:
            yield index, text
