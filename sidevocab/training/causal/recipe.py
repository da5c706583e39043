"""How a build for a causal model begins, and the stages that follow."""

from sidevocab.mining.prices import Prices
from sidevocab.mining.ranking import rank_terms
from sidevocab.mining.selection import select_terms
from sidevocab.progress import announce
from sidevocab.terms import Term
from sidevocab.training.brief import Brief
from sidevocab.training.causal.course import CausalCourse, prepare_course
from sidevocab.training.causal.stages import Distillation, HeadFit, JointTraining
from sidevocab.training.causal.student import CausalStudent

STAGES = HeadFit, Distillation, JointTraining

_ROOM_FOR_LUCK = 1.8  # In points. Prices are estimates, and terms can be dropped but not added.


def prepare(brief: Brief) -> tuple[CausalStudent, CausalCourse]:
    course = prepare_course(brief)
    announce("Choosing terms", show=brief.show)
    terms = brief.after_listed(_mine(brief, course.prices) if brief.room else [])
    seed = brief.settings.seed
    return CausalStudent(brief.frozen, terms, course.prices, course.sample_states, seed), course


def _mine(brief: Brief, prices: Prices) -> list[Term]:
    """In order of merit, and more than are likely to fit."""
    cost = 1.1 * brief.settings.max_cost + _ROOM_FOR_LUCK
    found = select_terms(prices, brief.speller, brief.room, cost, brief.settings.max_ordinary_cost)
    return rank_terms(brief.listed, brief.spell_mined(found.terms), prices, found.ordinary_weight)
