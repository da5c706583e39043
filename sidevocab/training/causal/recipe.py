"""How a build for a causal model begins, and the stages that follow."""

from collections.abc import Sequence

from sidevocab.mining.cost_model import CostModel
from sidevocab.mining.selection import rank_terms, select_terms
from sidevocab.progress import announce
from sidevocab.terms import Term
from sidevocab.training.brief import Brief
from sidevocab.training.causal.course import CausalCourse, prepare_course
from sidevocab.training.causal.stages import Distillation, HeadFit, JointTraining
from sidevocab.training.causal.student import CausalStudent, UntaughtWriter
from sidevocab.training.stage import Stage

_ROOM_FOR_LUCK = 1.8  # In points. Prices are estimates, and terms can be dropped but not added.


def prepare(brief: Brief) -> tuple[CausalStudent, CausalCourse, Sequence[type[Stage]]]:
    course = prepare_course(brief)
    announce("Choosing terms", show=brief.show)
    terms = brief.after_fixed(_mine(brief, course.cost_model) if brief.room else [])
    start = brief, terms, course.cost_model, course.sample_states
    if brief.given_corpus:
        return CausalStudent(*start), course, (HeadFit, Distillation, JointTraining)
    # Written text is thick with terms. A head that was fitted to it would offer them everywhere.
    return UntaughtWriter(*start), course, (Distillation,)


def _mine(brief: Brief, cost_model: CostModel) -> list[Term]:
    """In order of merit, and more than are likely to fit."""
    cost = 1.1 * brief.settings.max_cost + _ROOM_FOR_LUCK
    found = select_terms(
        cost_model, brief.base_encoder, brief.room, cost, brief.settings.max_ordinary_cost
    )
    return rank_terms(
        brief.fixed, brief.spell_mined(found.terms), cost_model, found.ordinary_weight
    )
