"""From a student's losses on windows of text to the figures that all packs report."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from sidevocab.evaluation.attribution import TermUse
from sidevocab.evaluation.scoring import PairedLoss, percent
from sidevocab.pack.manifest import AnyMeasure, Measure

_GROUPS = 16


class Measurement(NamedTuple):
    """A student's figures on some text, and what each use of a term in it cost."""

    figures: AnyMeasure
    uses: list[TermUse]


@dataclass(frozen=True)
class WindowScore:
    """One window, scored by the base in its tokens and by the pack in its own."""

    bytes: int
    base_tokens: float
    pack_tokens: float
    term_uses: int
    base_nll: float
    pack_nll: float
    read_only_excess: float
    """How much the loss among base tokens alone rises once the model reads terms, in nats."""


ScoreT = TypeVar("ScoreT", bound=WindowScore)


def sum_scores(scores: Sequence[ScoreT]) -> ScoreT:
    """Return the sum of `scores`, field by field."""
    return type(scores[0])(*map(sum, zip(*map(astuple, scores), strict=True)))


def summarize(scores: Sequence[WindowScore]) -> Measure:
    """Return the savings and costs over `scores`, which are in corpus order."""
    # Neighbours are alike, so the error is taken over stretches of them.
    stretches = np.array_split(np.arange(len(scores)), min(_GROUPS, len(scores)))
    loss = PairedLoss(
        base=[score.base_nll for score in scores],
        pack=[score.pack_nll for score in scores],
        groups=[group for group, stretch in enumerate(stretches) for _ in stretch],
    )
    total = sum_scores(scores)
    return Measure(
        bytes=total.bytes,
        term_uses=total.term_uses,
        tokens_saved=percent(total.base_tokens - total.pack_tokens, total.base_tokens),
        cost=loss.cost,
        cost_error=loss.standard_error,
        read_only_cost=percent(total.read_only_excess, total.base_nll),
    )
