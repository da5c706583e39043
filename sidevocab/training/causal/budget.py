"""The part of a causal pack's budget that isn't a loss: copying, recall and the rate of terms."""

import logging
import math
from dataclasses import replace

from sidevocab.evaluation import fidelity
from sidevocab.pack.manifest import MAX_TERM_RATE_RATIO, Fidelity, Rate
from sidevocab.training.budget import BudgetFit, Validator, fit_budget
from sidevocab.training.causal.data import CausalData
from sidevocab.training.causal.student import CausalStudent

logger = logging.getLogger(__name__)

_QUOTES = 32
_RECALLED_TERMS = 96
_RECALL_MARGIN = 0.94
_FEWEST_WRITTEN = 3
_MAX_QUIETINGS = 3
_MAX_WORDINGS = 3  # In which listed terms are asked for. Mined ones are too many for more than one.
_MOST_NATS_AT_ONCE = 2.0
_SHRINK = 0.6


def fit_causal_budget(student: CausalStudent, validator: Validator, data: CausalData) -> BudgetFit:
    """Keep the terms that fit every limit, and find how many of them fit read-only use too."""
    fit = _fit_one_mode(student, validator, data)
    if fit.failure or student.read_only or not validator.config.fidelity:
        return fit
    assert isinstance(fit.student, CausalStudent)
    # Reading costs most just after the prompt, so short passages are the harder test.
    short_only = replace(data, long_held_out=[], ordinary_source=None)
    reader = replace(fit.student, read_only=True)
    reading = _fit_one_mode(reader, replace(validator, data=short_only), data, may_change=False)
    count = min([reading.student.count, *reading.student.dropped - reader.dropped])
    count = student.side.inherited_count if reading.failure else count
    return replace(fit, read_only_terms=len(reader.with_first(count).new_indices))


def _fit_one_mode(
    student: CausalStudent, validator: Validator, data: CausalData, *, may_change: bool = True
) -> BudgetFit:
    """Fit the costs, and then mend what else is outside the budget, until all of it holds.

    With `may_change` False, the only means is to leave out the dearest terms.
    """
    side, config = student.side, validator.config
    fixed, first_droppable = side.fixed_count, side.inherited_count
    first_droppable = fixed if config.keep_terms else first_droppable
    quietings = may_change * _MAX_QUIETINGS
    wordings = list(range(_MAX_WORDINGS, 0, -1)) if may_change else []
    measured: Fidelity | None = None
    while True:
        fit = fit_budget(student, validator)
        if fit.failure:
            return replace(fit, failure=_why_not(measured)) if measured else fit
        student = replace(student, count=fit.student.count, dropped=fit.student.dropped)
        measured = _measure(student, validator, data)
        fit, verdicts = replace(fit, fidelity=measured), _verdicts(measured)
        if not config.fidelity:
            return fit
        if quietings and _is_loud(measured.written):
            quietings -= 1
            _quieten(student, measured.written)
        elif student.count == first_droppable or False not in verdicts.values():
            return fit
        elif verdicts["recalled"] is False and wordings:
            lost = _unrecalled(student, validator, first_droppable, wordings.pop())
            student = replace(student, dropped=student.dropped | lost)
            wordings = wordings if student.count == fixed else []
        elif student.count > fixed:
            student = student.with_first(fixed + int(_SHRINK * (student.count - fixed)))
        else:
            return replace(fit, failure=_why_not(measured))
        if not student.new_indices:
            return replace(fit, failure=_why_not(measured))


def _quieten(student: CausalStudent, written: Rate) -> None:
    """Lower every term's bias by about as much as the pack writes terms too often."""
    ratio = written.pack / written.base if written.base else math.inf
    student.side.weights.bias.data -= min(math.log(ratio), _MOST_NATS_AT_ONCE)


def _measure(student: CausalStudent, validator: Validator, data: CausalData) -> Fidelity:
    distributed = validator.distributed
    predictor = student.predictor(validator.config.micro_batch_tokens)
    quotes = max(1, _QUOTES // distributed.size)
    terms = [student.terms[index] for index in student.new_indices]
    asked = distributed.share(fidelity.terms_to_recall(terms, _RECALLED_TERMS))
    copied = fidelity.copying_trials(predictor, data.held_out, quotes)
    recalled = fidelity.recall_trials(predictor, asked)
    written = [] if student.read_only else fidelity.term_rate_trials(predictor, data.continuations)
    measured = Fidelity(
        copied=fidelity.rate_of(distributed.join(copied)),
        recalled=fidelity.rate_of(distributed.join(recalled)),
        written=fidelity.rate_of(distributed.join(written)),
    )
    logger.info("With %d terms: %s", len(terms), measured)
    return measured


def _verdicts(measured: Fidelity) -> dict[str, bool | None]:
    """Judge with a margin, since a user will ask in other words."""
    recalled = measured.recalled
    recalled = recalled.model_copy(update={"pack": _RECALL_MARGIN * recalled.pack})
    return measured.model_copy(update={"recalled": recalled}).verdicts


def _is_loud(written: Rate) -> bool:
    """Judge on less evidence than the budget asks for, since a lower bias costs little."""
    is_high = written.pack > MAX_TERM_RATE_RATIO * written.base
    return is_high and written.most_hits >= _FEWEST_WRITTEN


def _unrecalled(
    student: CausalStudent, validator: Validator, start: int, wording: int
) -> frozenset[int]:
    """Return the indices, from `start`, of the terms that the base recalls and the student doesn't.

    With `wording` above 0, each term gets another one than it is then measured with.
    """
    indices = validator.distributed.share([i for i in student.new_indices if i >= start])
    predictor = student.predictor(validator.config.micro_batch_tokens)
    trials = fidelity.recall_trials(predictor, [student.terms[i] for i in indices], wording)
    lost = [i for i, (base, pack) in zip(indices, trials, strict=True) if base and not pack]
    return frozenset(validator.distributed.join(lost))


def _why_not(measured: Fidelity) -> str:
    return (
        f"No terms keep the model's fidelity: it copies {measured.copied}, recalls "
        f"{measured.recalled}, and writes terms as {measured.written}. More text or more --tokens "
        "would help. To trade these for savings, pass --no-fidelity (fidelity=False), or "
        "--keep-terms (keep_terms=True) for listed terms."
    )
