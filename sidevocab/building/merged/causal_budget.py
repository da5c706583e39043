"""The rest of a causal pack's budget: copying, recalling and sampling terms as the base does."""

import logging
import math
from dataclasses import replace

from sidevocab.building.merged.budget import BudgetFit, fit_budget, lower_bias
from sidevocab.building.merged.causal_data import CausalStudent
from sidevocab.building.merged.student import StudentPredictor
from sidevocab.building.merged.text import HeldOut
from sidevocab.evaluation import fidelity
from sidevocab.evaluation.stats import rate_of
from sidevocab.pack.manifest import MAX_TERM_RATE_RATIO, Fidelity, Rate

logger = logging.getLogger(__name__)

_QUOTES = 32
_RECALLED_TERMS = 96
_FEWEST_SAMPLED = 3  # Fewer cases than a limit needs, since a lower bias costs little.
_MOST_NATS_AT_ONCE = 2.0
_WORDINGS = 3  # In which listed terms are asked for. Mined ones are too many for more than one.
_SHRINK = 0.6


def fit_causal_budget(student: CausalStudent) -> BudgetFit:
    """Keep the terms that fit every limit, and find how many of them fit read-only use too."""
    if student.read_only or not student.side.job.config.fidelity:
        return _fit_one_mode(student, _WORDINGS)
    _limit_sampling(student)
    fit = _fit_one_mode(student, _WORDINGS)
    if fit.failure:
        return fit
    # The loss rises most just after the prompt, so short passages are the harder test.
    short_only: HeldOut = {"held-out": student.held_out["held-out"]}
    kept = fit.result.student
    reader = replace(
        student, count=kept.count, dropped=kept.dropped, held_out=short_only, read_only=True
    )
    reading = _fit_one_mode(reader, wordings=0)
    count = min([reading.result.student.count, *reading.result.student.dropped - kept.dropped])
    count = student.side.inherited_count if reading.failure else count
    return replace(fit, read_only_terms=len(kept.with_first(count).new_indices))


def _fit_one_mode(student: CausalStudent, wordings: int) -> BudgetFit:
    """Fit the losses, and then deal with any rate that is outside its limit, until all hold.

    Terms that aren't recalled are sought in up to `wordings` wordings. After that, the only means
    is to leave out the last mined terms.
    """
    side, config, fixed = student.side, student.side.job.config, student.side.fixed_count
    first_droppable = fixed if config.keep_terms else side.inherited_count
    measured: Fidelity | None = None
    may_lower_bias = True
    while student.new_indices:
        fit = fit_budget(student)
        if fit.failure:
            break
        kept = fit.result.student
        student = replace(student, count=kept.count, dropped=kept.dropped)
        measured = _measure(student)
        fit, verdicts = replace(fit, fidelity=measured), measured.verdicts
        if not config.fidelity or False not in verdicts.values():
            return fit
        if verdicts["written"] is False and may_lower_bias:
            may_lower_bias = False
            _limit_sampling(student)
        elif student.count == first_droppable:
            return fit
        elif verdicts["recalled"] is False and wordings:
            lost = _unrecalled(student, first_droppable, _WORDINGS - wordings + 1)
            student = replace(student, dropped=student.dropped | lost)
            wordings = wordings - 1 if student.count == fixed else 0
        elif student.count > fixed:
            student = student.with_first(fixed + int(_SHRINK * (student.count - fixed)))
        else:
            break
    return replace(fit, failure=_why_not(measured)) if measured else fit


def _limit_sampling(student: CausalStudent) -> None:
    """Lower every term's bias while terms are sampled too often."""

    def excess_nats() -> float:
        rate = _term_rate(student)
        if rate.pack <= MAX_TERM_RATE_RATIO * rate.base or rate.most_hits < _FEWEST_SAMPLED:
            return 0
        return min(math.log(rate.pack / rate.base) if rate.base else math.inf, _MOST_NATS_AT_ONCE)

    lower_bias(student, excess_nats)


def _term_rate(student: CausalStudent) -> Rate:
    texts = [] if student.read_only else student.data.continuations
    trials = fidelity.term_rate_trials(StudentPredictor(student), texts)
    return rate_of(student.side.job.distributed.join(trials))


def _measure(student: CausalStudent) -> Fidelity:
    predictor, distributed = StudentPredictor(student), student.side.job.distributed
    terms = [student.terms[index] for index in student.new_indices]
    asked = distributed.share(fidelity.terms_to_recall(terms, _RECALLED_TERMS))
    texts = distributed.share([passage.text for passage in student.held_out["held-out"]])
    copied = fidelity.copying_trials(predictor, texts, max(1, _QUOTES // distributed.size))
    measured = Fidelity(
        copied=rate_of(distributed.join(copied)),
        recalled=rate_of(distributed.join(fidelity.recall_trials(predictor, asked))),
        written=_term_rate(student),
    )
    logger.info("With %d terms: %s", len(terms), measured)
    return measured


def _unrecalled(student: CausalStudent, start: int, wording: int) -> frozenset[int]:
    """Return the indices, from `start`, of the terms that the base recalls and the student doesn't.

    With `wording` above 0, each term gets another one than it is then measured with.
    """
    distributed = student.side.job.distributed
    indices = distributed.share([index for index in student.new_indices if index >= start])
    terms = [student.terms[index] for index in indices]
    trials = fidelity.recall_trials(StudentPredictor(student), terms, wording)
    lost = [index for index, (base, pack) in zip(indices, trials, strict=True) if base and not pack]
    return frozenset(distributed.join(lost))


def _why_not(measured: Fidelity) -> str:
    return (
        f"No terms keep the model's fidelity: it copies {measured.copied}, recalls "
        f"{measured.recalled}, and samples terms as {measured.written}. More text or more --tokens "
        "would help. To trade these for shorter text, pass --no-fidelity (fidelity=False), or "
        "--keep-terms (keep_terms=True) for listed terms."
    )
