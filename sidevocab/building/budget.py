"""Validating a student on held-out text, and finding how many terms the budget allows."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from statistics import fmean, stdev
from typing import Any, Generic, Literal

from sidevocab.building.data import PassageT, TrainingData
from sidevocab.building.scores import Measurement
from sidevocab.building.student import Student
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.pack.manifest import AnyMeasure, Fidelity, ReadoutMeasure, dilution
from sidevocab.terms import has_unknown

logger = logging.getLogger(__name__)

Limit = Literal["held-out", "long", "ordinary", "written"]

_MARGIN = 2.0
"""In standard errors. It covers the luck of our sample, and that of whoever checks on another."""

_SYNTHETIC_TEXT_MARGIN = 1.25
"""Real text is more varied than what the base writes, which the head has also trained on."""

_LISTED_MARGIN = 0.25
"""The most margin for listed terms, as a share of the limit. A small sample shouldn't drop them."""

_READ_ONLY_COST_RECOVERED = 0.4  # About what joint training goes on to win back.
_UNKNOWN_EXCESS = 100.0
_CLOSE_ENOUGH = 0.2
_QUICK_STRIDE = 3
_ADVICE = (
    "More text from the domain would help, as would more --tokens, or a larger --max-cost or "
    "--max-ordinary-cost"
)


@dataclass(frozen=True)
class ValidationResult:
    """A student's figures on held-out text. Each is measured when it is first asked for.

    With `quick`, it reads a part of the domain's text: enough to compare two states of a student.
    """

    validator: "Validator"
    student: Student
    quick: bool = False

    @cached_property
    def measurement(self) -> Measurement:
        """What was measured on short passages from the domain."""
        passages = self.validator.data.held_out[:: _QUICK_STRIDE if self.quick else 1]
        return self._measure("held-out", passages)

    @property
    def held_out(self) -> AnyMeasure:
        """The figures on those passages."""
        return self.measurement.figures

    @cached_property
    def long(self) -> AnyMeasure | None:
        """The figures on long passages, if there are any."""
        measurement = self._measure_any("long", self.validator.data.long_held_out)
        return measurement.figures if measurement else None

    @cached_property
    def written(self) -> Measurement | None:
        """What was measured on text written for listed terms that the corpus hardly holds."""
        return self._measure_any("written", self.validator.data.synthetic_held_out)

    @cached_property
    def ordinary(self) -> AnyMeasure | None:
        """The figures on text from outside the domain, if there is any."""
        data = self.validator.data
        passages = data.ordinary_held_out
        return self._measure("ordinary", passages).figures if data.ordinary_source else None

    def excess(self, limit: Limit | None = None) -> float:
        """Return how far a cost may lie over its limit, in points.

        By default that is the first limit that is broken, or else the nearest.
        """
        worst = -math.inf
        for name in [limit] if limit else self.validator.limits:
            worst = max(worst, self._excess_over(name))
            if worst > 0:
                break
        return worst

    def projected_excess(self) -> float:
        """Return the excess to expect after the last stage, with no margin for error."""
        config = self.validator.config
        cost = self.held_out.cost - _READ_ONLY_COST_RECOVERED * self.held_out.read_only_cost
        ordinary = self.ordinary.cost - config.max_ordinary_cost if self.ordinary else -math.inf
        return max(cost - config.max_cost, ordinary)

    def _excess_over(self, limit: Limit) -> float:
        config, source = self.validator.config, self.validator.data.ordinary_source
        most = config.max_ordinary_cost if limit == "ordinary" else config.max_cost
        if limit == "held-out":
            if not self.held_out.is_telling:
                return _UNKNOWN_EXCESS if self._has_mined_terms else -most
            is_thick = not self.validator.data.has_corpus
            return self._upper_bound(self.held_out, most, is_thick=is_thick) - most
        if limit == "written":
            if self._has_mined_terms or not (self.written and self.written.figures.is_telling):
                return -math.inf
            return self._upper_bound(self.written.figures, most, is_thick=True) - most
        measure = self.long if limit == "long" else self.ordinary
        is_synthetic = limit == "ordinary" and source != "given" and not config.read_only
        margin = _SYNTHETIC_TEXT_MARGIN if is_synthetic else 1
        return margin * self._upper_bound(measure, most) - most if measure else -math.inf

    @property
    def _has_mined_terms(self) -> bool:
        return self.student.count > self.student.side.fixed_count

    def _upper_bound(self, measure: AnyMeasure, limit: float, *, is_thick: bool = False) -> float:
        most = math.inf if self._has_mined_terms else _LISTED_MARGIN * limit
        factor = dilution(measure.bytes, measure.term_uses) if is_thick else 1
        if is_thick and isinstance(measure, ReadoutMeasure):  # It trained on the same few frames.
            factor *= _SYNTHETIC_TEXT_MARGIN
        return factor * (measure.cost + min(most, _MARGIN * measure.cost_error))

    def _measure_any(self, kind: str, passages: Sequence[object]) -> Measurement | None:
        has_any = any(self.validator.distributed.gather(bool(passages)))
        return self._measure(kind, passages) if has_any else None

    def _measure(self, kind: str, passages: Sequence[object]) -> Measurement:
        config, distributed = self.validator.config, self.validator.distributed
        measurement = self.student.measure(passages, config.micro_batch_tokens, distributed)
        term_count = len(self.student.new_indices)
        logger.info("With %d new terms, on %s text: %s", term_count, kind, measurement.figures)
        return measurement


@dataclass(frozen=True)
class Validator(Generic[PassageT]):
    """Measures students on the held-out passages of `data`, and changes none of them."""

    data: TrainingData[Any, PassageT]
    config: BuildConfig
    distributed: Distributed

    @property
    def limits(self) -> list[Limit]:
        """The kinds of text on which a cost is limited. The one that most often binds is first."""
        long: list[Limit] = ["long"] if self.config.fidelity else []
        if self.config.read_only:
            return ["held-out", "ordinary", *long]
        return ["ordinary", *long, "held-out", "written"]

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
    """Find the terms that fit the budget: the listed ones that do no harm, then the best mined."""
    config, fixed = validator.config, student.side.fixed_count
    listed = validator.validate(student.with_first(fixed))
    if fixed > student.side.inherited_count and not config.keep_terms:
        everything, listed = listed, _without_harmful(listed)
        if listed.excess() > 0 or not (listed.student.new_indices or student.count > fixed):
            return BudgetFit(student, everything, None, _why_listed_terms_fail(everything))
        student = listed.student.with_first(student.count)

    result_of = cache(
        lambda count: listed if count == fixed else validator.validate(student.with_first(count))
    )

    def excess_over(limit: Limit, count: int) -> float:
        return result_of(count).excess(limit)

    count = student.count
    while count > fixed and result_of(count).excess() > 0:
        # Only the limit that is broken is measured on the way, since that is what takes the time.
        limit = next(name for name in validator.limits if result_of(count).excess(name) > 0)
        at_fixed = max(listed.excess(limit) if fixed else -math.inf, _excess_at_no_cost(config))
        tries = 6 if limit == "ordinary" else 3  # There is little of that text.
        count = largest_within(partial(excess_over, limit), fixed, at_fixed, count, tries)
    kept, fixed_only = student.with_first(count), listed.held_out if fixed else None
    if kept.new_indices and (fixed or result_of(count).held_out.term_uses):
        return BudgetFit(kept, result_of(count), fixed_only)
    result = result_of(student.count)
    return BudgetFit(student, result, fixed_only, _why_nothing_fits(result))


def _without_harmful(result: ValidationResult) -> ValidationResult:
    """Leave out any listed term that does great harm, and then the dearest until the rest fit."""
    student = result.student
    owners, harms = student.side.pieces.terms.tolist(), defaultdict(list)
    uses = result.measurement.uses + (result.written.uses if result.written else [])
    for token_id, cost in uses:
        harms[owners[token_id - student.side.side_start]].append(cost)

    typical = fmean([use.cost for use in uses] or [0])

    def harm_for_each_token_saved(index: int) -> float:
        return fmean(harms[index] or [typical]) / max(1, len(student.terms[index].forms[0]) - 1)

    # The base has nothing better for a term that it can't spell.
    spellable = [
        i for i in student.new_indices if not any(map(has_unknown, student.terms[i].forms))
    ]
    harmful = {index for index in spellable if _lower_bound(harms[index]) > student.max_harm}
    ranked = sorted(sorted(set(spellable) - harmful), key=harm_for_each_token_saved)

    @cache
    def result_of(count: int) -> ValidationResult:
        dropped = student.dropped | harmful | set(ranked[count:])
        if dropped == student.dropped:
            return result
        return result.validator.validate(replace(student, dropped=dropped))

    at_no_cost = _excess_at_no_cost(result.validator.config)
    count = largest_within(lambda n: result_of(n).excess(), 0, at_no_cost, len(ranked), tries=3)
    return result_of(count)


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
    least_share = 0.1
    while high - low > 1 and low_excess <= 0:
        if low > fewest and (tries <= 0 or low_excess > -_CLOSE_ENOUGH):
            break
        share = (-_CLOSE_ENOUGH / 2 - low_excess) / (high_excess - low_excess)
        # Once the tries are spent, shrink fast to reach a count that fits.
        share = min(max(share, least_share), 0.9 if tries > 0 else 0.5)
        count = low + max(1, int(share * (high - low)))
        if (excess := excess_of(count)) <= 0:
            # If that took little of the room, the late terms cost most, so halving is quicker.
            least_share = 0.5 if excess < low_excess / 2 else 0.1
            low, low_excess = count, excess
        else:
            high, high_excess = count, excess
        tries -= 1
    return low


def _lower_bound(costs: Sequence[float]) -> float:
    """Return the mean less its standard error."""
    return fmean(costs) - stdev(costs) / len(costs) ** 0.5 if len(costs) > 1 else -math.inf


def _excess_at_no_cost(config: BuildConfig) -> float:
    return -min(config.max_cost, config.max_ordinary_cost)


def _why_nothing_fits(result: ValidationResult) -> str:
    if not result.held_out.is_telling:
        return (
            "Terms occur too seldom in the held-out text for their cost to be measured. Give "
            "more text from the domain, or list the terms yourself."
        )
    return (
        f"No terms fit the budget of {result.validator.config.max_cost:g}%, with a margin for "
        f"error. The {result.student.count:,} best would save {_gain_and_costs(result)}. {_ADVICE}."
    )


def _why_listed_terms_fail(result: ValidationResult) -> str:
    return (
        f"The listed terms don't fit the budget of {result.validator.config.max_cost:g}%, even "
        f"with the dearest left out. All of them would save {_gain_and_costs(result)}. "
        f"{_ADVICE}. To keep them at any cost, pass --keep-terms (keep_terms=True)."
    )


def _gain_and_costs(result: ValidationResult) -> str:
    domain = "held-out" if result.validator.data.has_corpus else "written"
    texts = {domain: result.held_out, "long": result.long, "ordinary": result.ordinary}
    if result.written:
        texts["written"] = result.written.figures
    costs = ", ".join(f"{cost.cost_text} on {name} text" for name, cost in texts.items() if cost)
    return f"{result.held_out.tokens_saved:.1f}% of tokens, at {costs}"
