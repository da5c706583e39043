"""Judging a pack on held-out text, and finding how many terms its budget allows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sidevocab.distributed import Distributed
from sidevocab.pack.manifest import AnyMeasure, BuildConfig, CausalMeasure, OrdinaryText
from sidevocab.training.course import Course
from sidevocab.training.student import Student

logger = logging.getLogger(__name__)

_MARGIN = 2.0
"""In standard errors. It covers the luck of our sample, and that of whoever checks on another."""

_WRITTEN_TEXT_MARGIN = 1.25
"""Real text is more varied than what the base writes, which the head has also trained on."""

_FEWEST_ORDINARY_USES = 20
_UNKNOWN_EXCESS = 100.0
_CLOSE_ENOUGH = 0.2
_QUICK_STRIDE = 3


@dataclass(frozen=True)
class Verdict:
    held_out: AnyMeasure
    ordinary: AnyMeasure | None
    ordinary_text: OrdinaryText

    @property
    def ordinary_if_fair(self) -> AnyMeasure | None:
        """A causal pack's figure says little unless enough terms occur in the text."""
        if isinstance(self.ordinary, CausalMeasure):
            return self.ordinary if self.ordinary.term_uses >= _FEWEST_ORDINARY_USES else None
        return self.ordinary

    def excess(self, settings: BuildConfig) -> float:
        """How far the worse of the two costs may lie over its limit, in points."""
        if not self.held_out.is_telling:
            return _UNKNOWN_EXCESS
        excess = _at_worst(self.held_out) - settings.max_cost
        if self.ordinary is None:
            return excess
        margin = 1 if self.ordinary_text == "given" else _WRITTEN_TEXT_MARGIN
        return max(excess, margin * _at_worst(self.ordinary) - settings.max_ordinary_cost)

    def why_nothing_fits(self, count: int, settings: BuildConfig) -> str:
        if not self.held_out.is_telling:
            return (
                "Terms occur too seldom in the held-out text for their cost to be measured. Give "
                "more text from the domain, or list the terms yourself."
            )
        costs = " and ".join(
            f"{measure.cost:+.1f}% ± {measure.cost_error:.1f} on {text} text"
            for measure, text in ((self.held_out, "held-out"), (self.ordinary, "ordinary"))
            if measure
        )
        return (
            f"No terms fit the budget of {settings.max_cost:g}%, with a margin for error. The "
            f"{count:,} best would save {self.held_out.tokens_saved:.1f}% of tokens, at {costs}. "
            "More text from the domain would help, as would more --tokens, or a larger --max-cost "
            "or --max-ordinary-cost."
        )


def _at_worst(measure: AnyMeasure) -> float:
    return measure.cost + _MARGIN * measure.cost_error


@dataclass(frozen=True)
class Judge:
    student: Student
    course: Course[Any]
    settings: BuildConfig
    distributed: Distributed

    def quick(self) -> AnyMeasure:
        """On a part of the held-out text: enough to compare two states of the same terms."""
        return self._measure(self.course.held_out[::_QUICK_STRIDE])

    def verdict(self, count: int, *, quick: bool = False) -> Verdict:
        """Keep the first `count` terms, and measure them."""
        self.student.keep(count)
        held_out = self.quick() if quick else self._measure(self.course.held_out)
        source = self.course.ordinary_text
        ordinary = self._measure(self.course.ordinary_held_out) if source else None
        verdict = Verdict(held_out, ordinary, source)
        logger.info("With %d terms: %s", count, verdict)
        return verdict

    def _measure(self, lessons: list[Any]) -> AnyMeasure:
        return self.student.measure(lessons, self.settings.micro_batch_tokens, self.distributed)


def largest_within(
    excess_of: Callable[[int], float], fewest: int, excess_at_fewest: float, most: int, tries: int
) -> int:
    """The largest count of terms found with no excess, or `fewest`. Each try takes a while.

    The excess is taken to be about linear in the count. Only counts that were tried are returned.
    """
    (low, low_excess), (high, high_excess) = (fewest, excess_at_fewest), (most, excess_of(most))
    if high_excess <= 0:
        return most
    while high - low > 1 and low_excess <= 0:
        if low > fewest and (tries <= 0 or low_excess > -_CLOSE_ENOUGH):
            break
        share = (-_CLOSE_ENOUGH / 2 - low_excess) / (high_excess - low_excess)
        # Once the tries are spent, shrink fast to reach a count that fits.
        share = min(max(share, 0.1), 0.9 if tries > 0 else 0.5)
        count = low + max(1, int(share * (high - low)))
        if (excess := excess_of(count)) <= 0:
            low, low_excess = count, excess
        else:
            high, high_excess = count, excess
        tries -= 1
    return low
