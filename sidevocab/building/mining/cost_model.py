"""What a term will cost the model, in nats, worked out before anything is trained.

The base writes a term a piece at a time, and has a loss on each. With a side token, the model has a
loss on the first piece, and then on guessing that this term is the one meant. So a term is cheap
when its first piece is seldom anything else, and better than free when the base predicts the rest
of it badly. On top come two costs that every term has; docs/method.md says how they were measured.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sidevocab.building.mining.text import WindowedText
from sidevocab.tokenization.stream import Ints

_STRANDED_NATS = 0.45  # The first piece's own logit may not change, so it keeps its probability.
_NATS_PER_PIECE = 0.1
_INEXPERIENCE_NATS = 4.1  # Falls with the root of the number of examples.
_TYPICAL_GAIN = -0.3
_COPYING_REACH = 1000  # In tokens.
_PRIOR_USES = 2
_AFTER_PROMPT_SHARE = 0.1  # Most of the cost of reading falls on the merged text itself.
_NATS_PER_ORDINARY_USE = 3.0


@dataclass(frozen=True)
class CostModel:
    """Predicts the change in loss from merging a run of tokens.

    The methods take a run as its `length` in tokens and its `starts`: (uses,) positions in the
    text's stream, in order.

    Attributes:
        text: The corpus.
        nll: (symbols,) the base's loss on each token of the stream, or NaN where it didn't read it.
        expected: (vocabulary,) how often the base expects each token in the whole text.
        ordinary: The base ids of some text from outside the domain.
        read_only: Whether terms will only be read, and are charged for the text after a prompt.
    """

    text: WindowedText
    nll: NDArray[np.float64]
    expected: NDArray[np.float64]
    ordinary: list[int]
    read_only: bool = False

    @cached_property
    def total_nats(self) -> float:
        """The base's loss on the whole text, estimated from the part that it read."""
        return float(np.nanmean(self.nll)) * self.text.stream.token_count

    def recurrence(self, starts: Ints) -> float:
        """Return the share of a run's uses to expect in new text: less, the more they bunch."""
        return max(0.0, 1 - 1.5 / self._part_count(starts))

    def per_use(self, starts: Ints, length: int) -> float:
        """Return the nats that each use of a run would cost as a term. It can be negative."""
        inexperience = _INEXPERIENCE_NATS / math.sqrt(len(starts) * self._share_read + 0.5)
        if self.read_only:
            return _AFTER_PROMPT_SHARE * (_NATS_PER_PIECE * length + inexperience)
        overhead = _STRANDED_NATS + _NATS_PER_PIECE * length + inexperience
        gain = self._gain(starts, length)
        # In a long text the base copies a repeated term at no loss, so only a first use can gain.
        repeats = np.count_nonzero(np.diff(starts) < _COPYING_REACH) / max(1, len(starts))
        return overhead - gain + repeats * max(0.0, gain - _TYPICAL_GAIN)

    def nll_after_first(self, starts: Ints, length: int) -> NDArray[np.float64]:
        """Return the base's loss on all of a run but its first token, for each use that it read."""
        read = starts[~np.isnan(self.nll[starts])]
        return self._cumulative_nll[read + length] - self._cumulative_nll[read + 1]

    def in_ordinary_text(self, start: int, length: int) -> float:
        """Return the nats that the run at `start` would cost in ordinary text as long as ours."""
        run = self.text.stream.symbols[start : start + length].tolist()
        positions = self._ordinary_bigrams.get((run[0], run[1]), ())
        uses = sum(self.ordinary[position : position + length] == run for position in positions)
        if not uses:
            return 0
        share = _AFTER_PROMPT_SHARE if self.read_only else 1
        return share * _NATS_PER_ORDINARY_USE * uses * len(self.nll) / len(self.ordinary)

    def _gain(self, starts: Ints, length: int) -> float:
        """Return the nats that a use saves by guessing the term in place of writing its rest.

        The measured gain is shrunk towards a typical one, the more so for few or bunched uses.
        """
        rest_nll = self.nll_after_first(starts, length)
        if len(rest_nll) == 0:
            return _TYPICAL_GAIN
        parts = self._part_count(starts)
        if parts == 1:
            return _TYPICAL_GAIN
        first_piece = self.text.stream.symbols[starts[0]]
        guess_nll = math.log(self.expected[first_piece] / len(starts))
        measured = rest_nll.mean() - guess_nll + math.log(1 - 1 / parts)
        evidence = len(rest_nll) * parts / len(starts)
        return (evidence * measured + _PRIOR_USES * _TYPICAL_GAIN) / (evidence + _PRIOR_USES)

    def _part_count(self, starts: Ints) -> int:
        """Return in how many of `WindowedText.parts` a run occurs."""
        parts = self._part_of_token[starts]
        return 1 + int(np.count_nonzero(parts[1:] != parts[:-1]))

    @cached_property
    def _part_of_token(self) -> Ints:
        return self.text.by_token(self.text.parts)

    @cached_property
    def _share_read(self) -> float:
        return float(np.mean(~np.isnan(self.nll)))

    @cached_property
    def _cumulative_nll(self) -> NDArray[np.float64]:
        """(symbols + 1,) the sum of the losses before each position."""
        return np.concatenate([[0], np.nancumsum(self.nll)])

    @cached_property
    def _ordinary_bigrams(self) -> dict[tuple[int, int], list[int]]:
        """The positions of each pair of ids in the ordinary text."""
        positions = defaultdict(list)
        for position, bigram in enumerate(pairwise(self.ordinary)):
            positions[bigram].append(position)
        return positions
