"""The budget: finding how many terms keep the rise in loss within its limits on held-out text."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean, stdev

from sidevocab.building.merged.student import Student, StudentPredictor
from sidevocab.building.merged.text import TextKind
from sidevocab.config import BuildConfig
from sidevocab.evaluation.figures import max_term_cost
from sidevocab.evaluation.losses import TermUse, cloze_trials, score_passages, summarize
from sidevocab.evaluation.stats import rate_of
from sidevocab.pack.manifest import AnyMeasure, Fidelity, ReadoutMeasure, dilution
from sidevocab.terms import has_unknown

logger = logging.getLogger(__name__)

_MARGIN = 2.0
"""In standard errors. It covers the noise of our sample, and of whoever checks on another."""

_SYNTHETIC_TEXT_MARGIN = 1.25
"""Real text is more varied than synthetic text, which also resembles what the pack trained on."""

_LISTED_MARGIN = 0.25
"""The most margin for listed terms, as a share of the limit. A small sample shouldn't drop them."""

_LIMITS: tuple[TextKind, ...] = "ordinary", "long", "held-out", "synthetic"
"""In the order in which they are measured, with those that bind most often first."""

_READ_ONLY_COST_RECOVERED = 0.4  # About what joint training goes on to win back.
_UNKNOWN_EXCESS = 100.0
_CLOSE_ENOUGH = 0.2
_QUICK_STRIDE = 3
_MAX_LOWERINGS = 4
_ADVICE = (
    "More text from the domain would help, as would more --tokens, or a larger --max-cost or "
    "--max-ordinary-cost"
)


class Validation:
    """A student's figures on its held-out text. Read them before its weights change.

    Each is measured when it is first asked for, by all processes together. With `quick`, only a
    part of the short passages is read: enough to compare two states of a student.
    """

    def __init__(self, student: Student, *, quick: bool = False) -> None:
        self.student, self.quick = student, quick
        self.config, self._distributed = student.side.job.config, student.side.job.distributed
        self._has_mined_terms = student.count > student.side.fixed_count
        self._measured: dict[TextKind, tuple[AnyMeasure, list[TermUse]]] = {}

    @property
    def held_out(self) -> AnyMeasure:
        """The figures on short passages from the domain."""
        return self._measure("held-out")[0]

    def figures(self, kind: TextKind) -> AnyMeasure | None:
        """Return the figures on one kind of text, if there is any of it."""
        return self._measure(kind)[0] if self.student.held_out.get(kind) else None

    def harms(self) -> list[TermUse]:
        """Return how much each use of a term raised the loss, on short and synthetic passages."""
        kinds: list[TextKind] = ["held-out", "synthetic"]
        return [use for kind in kinds if self.figures(kind) for use in self._measure(kind)[1]]

    def held_out_with_cloze(self) -> AnyMeasure:
        """Return `held_out`, with how often a masked model predicts a masked term."""
        if not self.student.side.job.view.is_masked:
            return self.held_out
        passages = self._distributed.share(self.student.held_out["held-out"])
        rate = rate_of(
            self._distributed.join(cloze_trials(StudentPredictor(self.student), passages))
        )
        update = {"masked_terms": rate.trials, "term_accuracy": rate.pack}
        return self.held_out.model_copy(update=update)

    def broken_limit(self) -> TextKind | None:
        """Return the first kind of text on which the limit is broken, if there is one."""
        return next((kind for kind in _LIMITS if self.excess(kind) > 0), None)

    def worst_excess(self) -> float:
        """Return the excess over the first limit that is broken, or else over the nearest."""
        kind = self.broken_limit()
        return self.excess(kind) if kind else max(map(self.excess, _LIMITS))

    def excess(self, kind: TextKind) -> float:
        """Return how far the rise in loss, with its margins, is over its limit, in points."""
        config, text = self.config, self.student.side.text
        limit = config.max_ordinary_cost if kind == "ordinary" else config.max_cost
        is_waived = {"long": not config.fidelity, "synthetic": self._has_mined_terms}.get(kind)
        if is_waived or not (measure := self.figures(kind)):
            return -math.inf
        if kind != "ordinary" and not measure.is_telling:
            return _UNKNOWN_EXCESS if self._has_mined_terms else -limit

        most_margin = math.inf if self._has_mined_terms else _LISTED_MARGIN * limit
        cost = measure.cost + min(most_margin, _MARGIN * measure.cost_error)
        if kind == "ordinary":
            if text.ordinary_source != "given" and not config.read_only:
                cost *= _SYNTHETIC_TEXT_MARGIN
        elif kind == "synthetic" or not text.has_corpus:  # Such text is dense with terms.
            cost *= dilution(measure.bytes, measure.term_uses)
            if isinstance(measure, ReadoutMeasure):  # It trained on the same few templates.
                cost *= _SYNTHETIC_TEXT_MARGIN
        return cost - limit

    def _measure(self, kind: TextKind) -> tuple[AnyMeasure, list[TermUse]]:
        if kind not in self._measured:
            stride = _QUICK_STRIDE if self.quick and kind == "held-out" else 1
            passages = self._distributed.share(self.student.held_out[kind][::stride])
            predictor = StudentPredictor(self.student)
            scores = self._distributed.join(score_passages(predictor, passages))
            measure = summarize(predictor, scores, in_domain=kind != "ordinary")
            logger.info(
                "With %d new terms, on %s text: %s", len(self.student.new_indices), kind, measure
            )
            self._measured[kind] = measure, [use for score in scores for use in score.harms]
        return self._measured[kind]


@dataclass(frozen=True)
class BudgetFit:
    """The terms that fit the budget.

    Attributes:
        result: The figures of the student with the terms that are kept, or with all if none fits.
        fixed_only: The held-out figures of the fixed terms alone, if there are any.
        failure: If no new term fits, why not and what to do.
        fidelity: How a causal student copies, recalls and samples its terms.
        read_only_terms: How many of its new terms fit the budget in read-only use, if not all do.
    """

    result: Validation
    fixed_only: AnyMeasure | None = None
    failure: str | None = None
    fidelity: Fidelity | None = None
    read_only_terms: int | None = None


def fit_budget(student: Student) -> BudgetFit:
    """Find the terms that keep every loss in its limit: listed ones first, then the best mined."""
    side, config, fixed = student.side, student.side.job.config, student.side.fixed_count
    listed = Validation(student.with_first(fixed))
    if fixed > side.inherited_count and not config.keep_terms:
        everything, listed = listed, _without_harmful(listed)
        if listed.broken_limit() or not (listed.student.new_indices or student.count > fixed):
            return BudgetFit(everything, failure=_why_listed_terms_fail(everything))
        student = listed.student.with_first(student.count)

    result_of = cache(lambda n: listed if n == fixed else Validation(student.with_first(n)))

    def search(kind: TextKind, most: int) -> int:
        """Measure on the one kind of text alone, since measuring is what takes the time."""
        at_fixed = max(listed.excess(kind) if fixed else -math.inf, _excess_at_no_cost(config))
        tries = 6 if kind == "ordinary" else 3  # There is little of that text.
        return largest_within(lambda n: result_of(n).excess(kind), fixed, at_fixed, most, tries)

    count = student.count
    while count > fixed and (kind := result_of(count).broken_limit()):
        count = search(kind, count)
    kept = result_of(count)
    if kept.student.new_indices and (fixed or kept.held_out.term_uses):
        return BudgetFit(kept, listed.held_out if fixed else None)
    everything = result_of(student.count)
    return BudgetFit(everything, failure=_why_nothing_fits(everything))


def trim_early(student: Student) -> Validation:
    """Drop terms that are far over the budget, so that the last stages train what will be kept."""
    config, inherited = student.side.job.config, student.side.inherited_count
    result_of = cache(lambda count: Validation(student.with_first(count), quick=True))

    def excess_after_training(count: int) -> float:
        held_out, ordinary = result_of(count).held_out, result_of(count).figures("ordinary")
        cost = held_out.cost - _READ_ONLY_COST_RECOVERED * held_out.read_only_cost
        outside = ordinary.cost - config.max_ordinary_cost if ordinary else -math.inf
        return max(cost - config.max_cost, outside)

    fewest = max(student.side.fixed_count, inherited + max((student.count - inherited) // 8, 1))
    at_fewest = _excess_at_no_cost(config)
    return result_of(
        largest_within(excess_after_training, fewest, at_fewest, student.count, tries=2)
    )


def lower_bias(student: Student, excess_nats: Callable[[], float]) -> None:
    """Lower the bias of every term by what `excess_nats` measures, until that is 0."""
    for _ in range(_MAX_LOWERINGS):
        if not (nats := excess_nats()):
            return
        student.side.weights.bias.data -= nats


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


def _without_harmful(result: Validation) -> Validation:
    """Leave out any listed term that does great harm, and then the costliest until the rest fit."""
    student, view, uses = result.student, result.student.side.frozen.view, result.harms()
    owners, harms = student.side.subwords.terms.tolist(), defaultdict(list)
    for token_id, cost in uses:
        harms[owners[token_id - student.side.side_start]].append(cost)
    typical = fmean([use.cost for use in uses] or [0])

    def harm_for_each_token_saved(index: int) -> float:
        return fmean(harms[index] or [typical]) / max(1, len(student.terms[index].forms[0]) - 1)

    # The base has nothing better for a term that it can't spell.
    spellable = [
        i for i in student.new_indices if not any(map(has_unknown, student.terms[i].forms))
    ]
    most = math.inf if view.is_causal else max_term_cost(view)
    harmful = {index for index in spellable if _lower_bound(harms[index]) > most}
    ranked = sorted(sorted(set(spellable) - harmful), key=harm_for_each_token_saved)

    @cache
    def result_of(count: int) -> Validation:
        dropped = student.dropped | harmful | set(ranked[count:])
        return (
            result if dropped == student.dropped else Validation(replace(student, dropped=dropped))
        )

    at_none = _excess_at_no_cost(result.config)
    return result_of(
        largest_within(lambda n: result_of(n).worst_excess(), 0, at_none, len(ranked), tries=3)
    )


def _lower_bound(costs: Sequence[float]) -> float:
    """Return the mean less its standard error."""
    return fmean(costs) - stdev(costs) / len(costs) ** 0.5 if len(costs) > 1 else -math.inf


def _excess_at_no_cost(config: BuildConfig) -> float:
    return -min(config.max_cost, config.max_ordinary_cost)


def _why_nothing_fits(result: Validation) -> str:
    if not result.held_out.is_telling:
        return (
            "Terms occur too seldom in the held-out text for the loss to be measured. Give "
            "more text from the domain, or list the terms yourself."
        )
    return (
        f"No terms fit the budget of {result.config.max_cost:g}%, with a margin for "
        f"error. The {result.student.count:,} best would save {_gain_and_costs(result)}. {_ADVICE}."
    )


def _why_listed_terms_fail(result: Validation) -> str:
    return (
        f"The listed terms don't fit the budget of {result.config.max_cost:g}%, even "
        f"with the costliest left out. All of them would save {_gain_and_costs(result)}. "
        f"{_ADVICE}. To keep them at any cost, pass --keep-terms (keep_terms=True)."
    )


def _gain_and_costs(result: Validation) -> str:
    names: dict[TextKind, str] = {
        "held-out": "held-out" if result.student.side.text.has_corpus else "synthetic",
        "long": "long",
        "ordinary": "out-of-domain",
        "synthetic": "synthetic",
    }
    measures = ((result.figures(kind), name) for kind, name in names.items())
    costs = ", ".join(
        f"{measure.cost_text} on {name} text" for measure, name in measures if measure
    )
    return f"{result.held_out.tokens_saved:.1f}% of tokens, and change the loss by {costs}"
