"""Percentages, samples, and the rise in loss with its uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sidevocab.pack.manifest import Rate

_BOOTSTRAP_DRAWS = 1000

T = TypeVar("T")

Trial = tuple[float, float]
"""Whether, or with what probability, something happened with the base and with the pack."""


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of `items`, at even steps from the first."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def percent(part: float, whole: float) -> float:
    """Return `part` as a percentage of `whole`, to two places, or 0 if `whole` is 0."""
    return round(100 * part / whole, 2) if whole else 0.0


def rate_of(trials: Sequence[Trial]) -> Rate:
    """Return the base's and the pack's mean over `trials`, in percent."""
    base, pack = (percent(sum(trial[side] for trial in trials), len(trials)) for side in (0, 1))
    return Rate(base=base, pack=pack, trials=len(trials))


@dataclass(frozen=True)
class PairedLoss:
    """The summed loss of the base and of the pack on each of some passages, in nats.

    Args:
        base: The base's loss, by passage.
        pack: The pack's loss on the same passages.
        groups: By passage, a label that dependent passages share, such as their document.
            Uncertainty is estimated over groups.
    """

    base: Sequence[float]
    pack: Sequence[float]
    groups: Sequence[int]

    @property
    def cost(self) -> float:
        """The relative rise in the loss, in percent."""
        return percent(sum(self.pack) - sum(self.base), sum(self.base))

    @property
    def standard_error(self) -> float:
        """The standard error of `cost`, as a ratio estimator."""
        base, pack = self._by_group()
        residuals = pack - base * sum(self.pack) / (sum(self.base) or 1)
        variance = float(residuals @ residuals) * len(base) / max(1, len(base) - 1)
        return percent(math.sqrt(variance), sum(self.base))

    @property
    def interval(self) -> tuple[float, float] | None:
        """A 90% bootstrap interval for `cost`, or None with fewer than two groups."""
        base, pack = self._by_group()
        base, pack = base[base > 0], pack[base > 0]
        if len(base) < 2:
            return None
        draws = np.random.default_rng(0).integers(len(base), size=(_BOOTSTRAP_DRAWS, len(base)))
        low, high = 100 * (np.percentile(pack[draws].sum(1) / base[draws].sum(1), [5, 95]) - 1)
        return round(low, 2), round(high, 2)

    def _by_group(self) -> tuple[np.ndarray, np.ndarray]:
        _, groups = np.unique(self.groups, return_inverse=True)
        return np.bincount(groups, self.base), np.bincount(groups, self.pack)
