"""From losses on windows of text to a pack's figures."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

import numpy as np

from sidevocab.pack.manifest import CausalMeasure, MaskedMeasure

_GROUPS = 16


@dataclass(frozen=True)
class Score:
    """One window, scored by the base in its tokens and by the pack in its own."""

    bytes: int
    base_tokens: int
    pack_tokens: int
    term_uses: int
    base_nats: float
    pack_nats: float
    reading_nats: float
    """How much more the model is surprised, among base tokens alone, once it reads terms."""


@dataclass(frozen=True)
class CausalScore(Score):
    lead_nats: float
    """How much less the pack is surprised by the terms than the base is by their pieces."""


@dataclass(frozen=True)
class MaskedScore(Score):
    """The nats are those of `masked_tokens`, which are base tokens on both sides."""

    masked_tokens: int
    masked_terms: int
    terms_guessed: int
    base_unknowns: int
    pack_unknowns: int


S = TypeVar("S", bound=Score)


def summarise(scores: Sequence[CausalScore]) -> CausalMeasure:
    total = _sum(scores)
    return CausalMeasure(
        **_savings_and_costs(scores),
        base_bits_per_byte=round(total.base_nats / math.log(2) / total.bytes, 4),
        pack_bits_per_byte=round(total.pack_nats / math.log(2) / total.bytes, 4),
        lead=round(total.lead_nats / max(1, total.base_tokens - total.pack_tokens), 3),
    )


def summarise_masked(scores: Sequence[MaskedScore]) -> MaskedMeasure:
    total = _sum(scores)
    return MaskedMeasure(
        **_savings_and_costs(scores),
        masked_tokens=total.masked_tokens,
        base_loss=round(total.base_nats / max(1, total.masked_tokens), 4),
        pack_loss=round(total.pack_nats / max(1, total.masked_tokens), 4),
        masked_terms=total.masked_terms,
        term_accuracy=_percent(total.terms_guessed, total.masked_terms),
        base_unknowns=total.base_unknowns,
        pack_unknowns=total.pack_unknowns,
    )


def _savings_and_costs(scores: Sequence[Score]) -> dict[str, Any]:
    """`scores` are in corpus order. Neighbours are alike, so the error is taken over stretches."""
    total = _sum(scores)
    ratio = total.pack_nats / (total.base_nats or 1)
    stretches = np.array_split(np.arange(len(scores)), min(_GROUPS, len(scores)))
    groups = [_sum([scores[index] for index in stretch]) for stretch in stretches]
    squares = sum((group.pack_nats - ratio * group.base_nats) ** 2 for group in groups)
    error = math.sqrt(squares * len(groups) / max(1, len(groups) - 1))
    return {
        "bytes": total.bytes,
        "term_uses": total.term_uses,
        "tokens_saved": _percent(total.base_tokens - total.pack_tokens, total.base_tokens),
        "cost": _percent(total.pack_nats - total.base_nats, total.base_nats),
        "cost_error": _percent(error, total.base_nats),
        "read_only_cost": _percent(total.reading_nats, total.base_nats),
    }


def _sum(scores: Sequence[S]) -> S:
    return type(scores[0])(*map(sum, zip(*map(astuple, scores), strict=True)))


def _percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2) if whole else 0.0
