"""What a term will cost the model, in nats, worked out before anything is trained.

The base spells a term a piece at a time, and pays its surprise at each. The side head pays for the
first piece, and then for guessing that this term is the one meant. It also strands about a nat on
the first piece's own logit, which may not change. So a term is cheap when its first piece is
seldom anything else, and better than free when the base is always surprised by the rest of it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sidevocab.mining.text import WindowedText
from sidevocab.tokenization.stream import Ints

NATS_PER_TERM = 3.0
"""The cost of having one more row to learn from limited text."""

_STRANDED_NATS = 0.8
_READING_NATS = 0.8
_TYPICAL_GAIN = -0.3
_PRIOR_USES = 2
_ORDINARY_NATS = 0.7  # Charged for each use in as much ordinary text as there is domain text.


@dataclass(frozen=True)
class Prices:
    text: WindowedText
    surprise: NDArray[np.float64]
    """By token of the text: the base's loss on it, or NaN where the base didn't read it."""
    expected: NDArray[np.float64]
    """By base id: how often the base expects it in the whole text."""
    ordinary: WindowedText

    @property
    def total_nats(self) -> float:
        return float(np.nanmean(self.surprise)) * self.text.stream.token_count

    def recurrence(self, starts: Ints) -> float:
        """The share of these uses to expect again in new text: less, the more they are bunched."""
        return max(0.0, 1 - 1.5 / self._part_count(starts))

    def per_use(self, starts: Ints, length: int) -> float:
        """The cost of each use of the run of `length` tokens that occurs at `starts`."""
        gain = _TYPICAL_GAIN
        read = starts[~np.isnan(self.surprise[starts])]
        if len(read) and (parts := self._part_count(starts)) > 1:
            rest = (self._surprise_before[read + length] - self._surprise_before[read + 1]).mean()
            guess = math.log(self.expected[self.text.stream.symbols[starts[0]]] / len(starts))
            evidence = len(read) * parts / len(starts)
            measured = rest - guess + math.log(1 - 1 / parts)
            gain = (evidence * measured + _PRIOR_USES * gain) / (evidence + _PRIOR_USES)
        return _STRANDED_NATS + _READING_NATS - gain

    def in_ordinary_text(self, start: int, length: int) -> float:
        """What the run at `start` is charged in all for also occurring in ordinary text."""
        run = self.text.stream.symbols[start : start + length].astype(np.uint32) | 1 << 31
        uses = max(0.0, self._ordinary_bytes.count(run.tobytes()) - 0.5)
        scale = self.text.stream.token_count / self.ordinary.stream.token_count
        return _ORDINARY_NATS * uses * scale

    def _part_count(self, starts: Ints) -> int:
        parts = self._parts[starts]
        return 1 + int(np.count_nonzero(parts[1:] != parts[:-1]))

    @cached_property
    def _parts(self) -> Ints:
        return self.text.by_token(self.text.parts)

    @cached_property
    def _surprise_before(self) -> NDArray[np.float64]:
        return np.concatenate([[0], np.nancumsum(self.surprise)])

    @cached_property
    def _ordinary_bytes(self) -> bytes:
        # The top bit is set so that a match can't start in the middle of an id.
        return (self.ordinary.stream.symbols.astype(np.uint32) | 1 << 31).tobytes()
