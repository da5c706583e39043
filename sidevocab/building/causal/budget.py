"""The part of a causal pack's budget that isn't a loss: copying, recall and the rate of terms."""

import logging
import math
from dataclasses import replace

from sidevocab.building.budget import BudgetFit, Validator, fit_budget
from sidevocab.building.causal.data import CausalData
from sidevocab.building.causal.student import CausalStudent
from sidevocab.evaluation import fidelity
from sidevocab.pack.manifest import MAX_TERM_RATE_RATIO, Fidelity, Rate

logger = logging.getLogger(__name__)

_QUOTES = 32
_RECALLED_TERMS = 96
_RECALL_MARGIN = 0.94
_FEWEST_WRITTEN = 3
_MAX_QUIETINGS = 4
_MAX_WORDINGS = 3  # In which listed terms are asked for. Mined ones are too many for more than one.
_MOST_NATS_AT_ONCE = 2.0
_SHRINK = 0.6


def fit_causal_budget(student: CausalStudent, validator: Validator, data: CausalData) -> BudgetFit:
    """Keep the terms that fit every limit, and find how many of them fit read-only use too."""
    if validator.config.fidelity and not student.read_only:
        _quieten(student, validator, data)
    fit = _fit_one_mode(student, validator, data, wordings=_MAX_WORDINGS)
    if fit.failure or student.read_only or not validator.config.fidelity:
        return fit
    assert isinstance(fit.student, CausalStudent)
    # Reading costs most just after the prompt, so short passages are the harder test.
    short_only = replace(data, long_held_out=[], ordinary_source=None)
    reader = replace(fit.student, read_only=True)
    reading = _fit_one_mode(reader, replace(validator, data=short_only), data, wordings=0)
    count = min([reading.student.count, *reading.student.dropped - reader.dropped])
    count = student.side.inherited_count if reading.failure else count
    return replace(fit, read_only_terms=len(reader.with_first(count).new_indices))


def _fit_one_mode(
    student: CausalStudent, validator: Validator, data: CausalData, *, wordings: int
) -> BudgetFit:
    """Fit the costs, and then mend what else is outside the budget, until all of it holds.

    Terms that aren't recalled are sought in up to `wordings` wordings. After that, the only means
    is to leave out the dearest terms.
    """
    side, config = student.side, validator.config
    fixed = side.fixed_count
    first_droppable = fixed if config.keep_terms else side.inherited_count
    wordings_left = list(range(wordings, 0, -1))
    measured: Fidelity | None = None
    may_quieten = True
    while True:
        fit = fit_budget(student, validator)
        if fit.failure:
            return replace(fit, failure=_why_not(measured)) if measured else fit
        student = replace(student, count=fit.student.count, dropped=fit.student.dropped)
        measured = _measure(student, validator, data)
        fit, verdicts = replace(fit, fidelity=measured), _verdicts(measured)
        if not config.fidelity or False not in verdicts.values():
            return fit
        if verdicts["written"] is False and may_quieten:
            may_quieten = False
            _quieten(student, validator, data)
            continue
        if student.count == first_droppable:
            return fit
        if verdicts["recalled"] is False and wordings_left:
            lost = _unrecalled(student, validator, first_droppable, wordings_left.pop())
            student = replace(student, dropped=student.dropped | lost)
            wordings_left = wordings_left if student.count == fixed else []
        elif student.count > fixed:
            student = student.with_first(fixed + int(_SHRINK * (student.count - fixed)))
        else:
            return replace(fit, failure=_why_not(measured))
        if not student.new_indices:
            return replace(fit, failure=_why_not(measured))


def _quieten(student: CausalStudent, validator: Validator, data: CausalData) -> None:
    """Lower every term's bias while terms are written too often."""
    for _ in range(_MAX_QUIETINGS):
        written = _term_rate(student, validator, data)
        if not _is_loud(written):
            return
        ratio = written.pack / written.base if written.base else math.inf
        student.side.weights.bias.data -= min(math.log(ratio), _MOST_NATS_AT_ONCE)


def _term_rate(student: CausalStudent, validator: Validator, data: CausalData) -> Rate:
    predictor = student.predictor(validator.config.micro_batch_tokens)
    trials = [] if student.read_only else fidelity.term_rate_trials(predictor, data.continuations)
    return fidelity.rate_of(validator.distributed.join(trials))


def _measure(student: CausalStudent, validator: Validator, data: CausalData) -> Fidelity:
    distributed = validator.distributed
    predictor = student.predictor(validator.config.micro_batch_tokens)
    quotes = max(1, _QUOTES // distributed.size)
    terms = [student.terms[index] for index in student.new_indices]
    asked = distributed.share(fidelity.terms_to_recall(terms, _RECALLED_TERMS))
    copied = fidelity.copying_trials(predictor, data.held_out, quotes)
    recalled = fidelity.recall_trials(predictor, asked)
    measured = Fidelity(
        copied=fidelity.rate_of(distributed.join(copied)),
        recalled=fidelity.rate_of(distributed.join(recalled)),
        written=_term_rate(student, validator, data),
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
