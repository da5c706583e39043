"""Validating a student on held-out text, and finding how many terms the budget allows."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic

from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.pack.manifest import AnyMeasure, Fidelity
from sidevocab.training.data import PassageT, TrainingData
from sidevocab.training.student import Student

logger = logging.getLogger(__name__)

_MARGIN = 2.0
"""In standard errors. It covers the luck of our sample, and that of whoever checks on another."""

_SYNTHETIC_TEXT_MARGIN = 1.25
"""Real text is more varied than what the base writes, which the head has also trained on."""

_READ_ONLY_COST_RECOVERED = 0.4  # About what joint training goes on to win back.
_UNKNOWN_EXCESS = 100.0
_CLOSE_ENOUGH = 0.2
_QUICK_STRIDE = 3


@dataclass(frozen=True)
class ValidationResult:
    """A student's figures on held-out text. Each is measured when it is first asked for.

    With `quick`, it reads a part of the domain's text: enough to compare two states of a student.
    """

    validator: "Validator"
    student: Student
    quick: bool = False

    @cached_property
    def held_out(self) -> AnyMeasure:
        """The figures on short passages from the domain."""
        passages = self.validator.data.held_out[:: _QUICK_STRIDE if self.quick else 1]
        return self._measure("held-out", passages)

    @cached_property
    def long(self) -> AnyMeasure | None:
        """The figures on long passages, if there are any."""
        passages = self.validator.data.long_held_out
        has_any = any(self.validator.distributed.gather(bool(passages)))
        return self._measure("long", passages) if has_any else None

    @cached_property
    def ordinary(self) -> AnyMeasure | None:
        """The figures on text from outside the domain, if there is any."""
        data = self.validator.data
        return self._measure("ordinary", data.ordinary_held_out) if data.ordinary_source else None

    def excess(self) -> float:
        """Return how far a cost may lie over its limit, in points. If none does, the nearest's."""
        worst = -math.inf
        for excess in self._excesses():
            worst = max(worst, excess)
            if worst > 0:
                break
        return worst

    def projected_excess(self) -> float:
        """Return the excess to expect after the last stage, with no margin for error."""
        config = self.validator.config
        cost = self.held_out.cost - _READ_ONLY_COST_RECOVERED * self.held_out.read_only_cost
        ordinary = self.ordinary.cost - config.max_ordinary_cost if self.ordinary else -math.inf
        return max(cost - config.max_cost, ordinary)

    def _excesses(self) -> Iterator[float]:
        """Start with the limits that are quick to measure or often broken, to spare the rest."""
        config, source = self.validator.config, self.validator.data.ordinary_source
        if self.ordinary:
            margin = 1 if source == "given" or config.read_only else _SYNTHETIC_TEXT_MARGIN
            yield margin * _upper_bound(self.ordinary) - config.max_ordinary_cost
        if config.fidelity and self.long:
            yield _upper_bound(self.long) - config.max_cost
        is_telling = self.held_out.is_telling
        yield _upper_bound(self.held_out) - config.max_cost if is_telling else _UNKNOWN_EXCESS

    def _measure(self, kind: str, passages: Sequence[object]) -> AnyMeasure:
        config, distributed = self.validator.config, self.validator.distributed
        measure = self.student.measure(passages, config.micro_batch_tokens, distributed)
        logger.info("With %d terms, on %s text: %s", self.student.count, kind, measure)
        return measure


@dataclass(frozen=True)
class Validator(Generic[PassageT]):
    """Measures students on the held-out passages of `data`, and changes none of them."""

    data: TrainingData[Any, PassageT]
    config: BuildConfig
    distributed: Distributed

    def validate(self, student: Student[PassageT], *, quick: bool = False) -> ValidationResult:
        """Return the student's figures. Read them before its weights change."""
        return ValidationResult(self, student, quick)


@dataclass(frozen=True)
class BudgetFit:
    """The outcome of `fit_budget`.

    Attributes:
        student: The student with the terms that are kept, or with all if none fits.
        result: Its figures.
        fixed_only: The held-out figures of the fixed terms alone, if there are any.
        failure: If no new term fits, why not and what to do.
        fidelity: How a causal student copies, recalls and writes its terms.
        read_only_terms: How many of its new terms fit the budget in read-only use, if not all do.
    """

    student: Student
    result: ValidationResult
    fixed_only: AnyMeasure | None
    failure: str | None = None
    fidelity: Fidelity | None = None
    read_only_terms: int | None = None


def fit_budget(student: Student, validator: Validator) -> BudgetFit:
    """Find how many of the student's terms fit the budget. Fixed ones stay whatever they cost."""
    config, fixed = validator.config, student.side.fixed_count
    result_of = cache(lambda count: validator.validate(student.with_first(count)))
    count = largest_within(
        lambda count: result_of(count).excess(),
        fixed,
        result_of(fixed).excess() if fixed else _excess_at_no_cost(config),
        student.count,
        tries=3,
    )
    fixed_only = result_of(fixed).held_out if fixed else None
    if count > student.side.inherited_count and (fixed or result_of(count).held_out.term_uses):
        return BudgetFit(student.with_first(count), result_of(count), fixed_only)
    result = result_of(student.count)
    return BudgetFit(student, result, fixed_only, _why_nothing_fits(result, student.count, config))


def trim_early(student: Student, validator: Validator) -> tuple[Student, float]:
    """Drop terms that are far out of reach, so that the last stage trains what will be kept.

    Returns:
        The student with the remaining terms, and its quick held-out cost.
    """
    config, inherited = validator.config, student.side.inherited_count
    result_of = cache(lambda count: validator.validate(student.with_first(count), quick=True))
    count = largest_within(
        lambda count: result_of(count).projected_excess(),
        max(student.side.fixed_count, inherited + max((student.count - inherited) // 8, 1)),
        _excess_at_no_cost(config),
        student.count,
        tries=2,
    )
    return student.with_first(count), result_of(count).held_out.cost


def largest_within(
    excess_of: Callable[[int], float], fewest: int, excess_at_fewest: float, most: int, tries: int
) -> int:
    """Return the largest count of terms that was tried and had no excess, or else `fewest`.

    Args:
        excess_of: Measures a count. It is slow, and taken to be about linear in the count.
        fewest: The lower end of the search.
        excess_at_fewest: Its excess, measured or assumed.
        most: The upper end.
        tries: How many counts in between to try. More are tried while none has fitted.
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


def _upper_bound(measure: AnyMeasure) -> float:
    return measure.cost + _MARGIN * measure.cost_error


def _excess_at_no_cost(config: BuildConfig) -> float:
    return -min(config.max_cost, config.max_ordinary_cost)


def _why_nothing_fits(result: ValidationResult, count: int, config: BuildConfig) -> str:
    if not result.held_out.is_telling:
        return (
            "Terms occur too seldom in the held-out text for their cost to be measured. Give "
            "more text from the domain, or list the terms yourself."
        )
    texts = {"held-out": result.held_out, "long": result.long, "ordinary": result.ordinary}
    costs = ", ".join(f"{cost.cost_text} on {name} text" for name, cost in texts.items() if cost)
    return (
        f"No terms fit the budget of {config.max_cost:g}%, with a margin for error. The "
        f"{count:,} best would save {result.held_out.tokens_saved:.1f}% of tokens, at {costs}. "
        "More text from the domain would help, as would more --tokens, or a larger --max-cost "
        "or --max-ordinary-cost."
    )
