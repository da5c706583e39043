"""What a term will cost the model, in nats, worked out before anything is trained.

The base spells a term a piece at a time, and pays its surprise at each. The side head pays for the
first piece, and then for guessing that this term is the one meant. So a term is cheap when its
first piece is seldom anything else, and better than free when the base is always surprised by the
rest of it. On top come two costs that every term has; docs/method.md says how they were measured.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sidevocab.mining.text import WindowedText
from sidevocab.tokenization.stream import Ints

_STRANDED_NATS = 0.45  # The first piece's own logit may not change, so it keeps its probability.
_NATS_PER_PIECE = 0.1
_INEXPERIENCE_NATS = 4.1  # Falls with the root of the number of examples.
_TYPICAL_GAIN = -0.3
_PRIOR_USES = 2
_NATS_PER_ORDINARY_USE = 3.0


@dataclass(frozen=True)
class CostModel:
    text: WindowedText
    nll: NDArray[np.float64]
    """By token of the text: the base's loss on it, or NaN where the base didn't read it."""
    expected: NDArray[np.float64]
    """By base id: how often the base expects it in the whole text."""
    ordinary: list[int]
    """The base ids of some ordinary text."""

    @cached_property
    def total_nats(self) -> float:
        return float(np.nanmean(self.nll)) * self.text.stream.token_count

    def recurrence(self, starts: Ints) -> float:
        """The share of these uses to expect again in new text: less, the more they are bunched."""
        return max(0.0, 1 - 1.5 / self._part_count(starts))

    def per_use(self, starts: Ints, length: int) -> float:
        """The cost of each use of the run of `length` tokens that occurs at `starts`."""
        gain = _TYPICAL_GAIN
        read = self.nll_after_first(starts, length)
        if len(read) and (parts := self._part_count(starts)) > 1:
            guess = math.log(self.expected[self.text.stream.symbols[starts[0]]] / len(starts))
            evidence = len(read) * parts / len(starts)
            measured = read.mean() - guess + math.log(1 - 1 / parts)
            gain = (evidence * measured + _PRIOR_USES * gain) / (evidence + _PRIOR_USES)
        inexperience = _INEXPERIENCE_NATS / math.sqrt(len(starts) * self._share_read + 0.5)
        return _STRANDED_NATS + _NATS_PER_PIECE * length + inexperience - gain

    def nll_after_first(self, starts: Ints, length: int) -> NDArray[np.float64]:
        """For each use that the base read: its loss on all of the run but its first token."""
        read = starts[~np.isnan(self.nll[starts])]
        return self._nll_before[read + length] - self._nll_before[read + 1]

    def in_ordinary_text(self, start: int, length: int) -> float:
        """What the run at `start` would cost in as much ordinary text as there is domain text."""
        run = self.text.stream.symbols[start : start + length].tolist()
        places = self._ordinary_pairs.get((run[0], run[1]), ())
        uses = sum(self.ordinary[at : at + length] == run for at in places)
        return uses and _NATS_PER_ORDINARY_USE * uses * len(self.nll) / len(self.ordinary)

    def _part_count(self, starts: Ints) -> int:
        parts = self._parts[starts]
        return 1 + int(np.count_nonzero(parts[1:] != parts[:-1]))

    @cached_property
    def _parts(self) -> Ints:
        return self.text.by_token(self.text.parts)

    @cached_property
    def _share_read(self) -> float:
        return float(np.mean(~np.isnan(self.nll)))

    @cached_property
    def _nll_before(self) -> NDArray[np.float64]:
        return np.concatenate([[0], np.nancumsum(self.nll)])

    @cached_property
    def _ordinary_pairs(self) -> dict[tuple[int, int], list[int]]:
        places = defaultdict(list)
        for at, pair in enumerate(pairwise(self.ordinary)):
            places[pair].append(at)
        return places
