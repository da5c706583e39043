"""Picking the candidates that are worth most, once their overlaps are counted."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.mining.candidates import Candidate, find_candidates, is_readable
from sidevocab.mining.cost_model import CostModel
from sidevocab.mining.usage import Usage
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

_DROPPED_PER_ROUND = 0.06
_SEARCH_STEPS = (1.6, 1.6, 1.4, 1.25, 1.15, 1.1, 1.05, 1)
_LEAST_GAIN = 2.0  # In nats. Below it, a term isn't worth its place in the pack.
# A small sample misses most ordinary uses, and avoiding those that it shows costs next to nothing.
_LEAST_ORDINARY_WEIGHT = 0.3


@dataclass(frozen=True)
class Selection:
    terms: list[Term]
    ordinary_weight: float
    """How much a nat lost on ordinary text had to count against one lost in the domain."""


@dataclass(frozen=True, slots=True)
class _Offer:
    candidate: Candidate
    nats_per_use: float
    recurrence: float
    ordinary_nats: float


def select_terms(
    cost_model: CostModel, base_encoder: BaseEncoder, size: int, cost: float, ordinary_cost: float
) -> Selection:
    """At most `size` terms that save the most for about these predicted costs, in percent."""
    offers = [
        _Offer(
            each,
            cost_model.per_use(each.starts, each.length),
            cost_model.recurrence(each.starts),
            cost_model.in_ordinary_text(each.starts[0], each.length),
        )
        for each in find_candidates(cost_model.text, base_encoder)
    ]
    # Each limit has a price that moves until it is met: of a saved token, and of an ordinary nat.
    rate, weight = 1.5, _LEAST_ORDINARY_WEIGHT
    for step in _SEARCH_STEPS:
        picked, nats = _pick(offers, len(cost_model.nll), rate, weight, size)
        ordinary_nats = sum(offer.ordinary_nats for offer in picked)
        rate *= step if 100 * nats < cost * cost_model.total_nats else 1 / step
        weight *= (
            step**2 if 100 * ordinary_nats > ordinary_cost * cost_model.total_nats else step**-2
        )
        weight = max(weight, _LEAST_ORDINARY_WEIGHT)

    runs = (offer.candidate for offer in picked)
    texts = dict.fromkeys(
        cost_model.text.excerpt(run.starts[0], run.length, base_encoder) for run in runs
    )
    return Selection([Term(text) for text in texts if is_readable(text)], weight)


def most_saving(runs: Sequence[Candidate], token_count: int, size: int) -> list[Candidate]:
    """The `size` runs that together save the most tokens, whatever they may cost."""
    picked, _ = _pick([_Offer(run, 0, 1, 0) for run in runs], token_count, 1, 0, size)
    return [offer.candidate for offer in picked]


def _pick(
    offers: Sequence[_Offer], token_count: int, rate: float, ordinary_weight: float, size: int
) -> tuple[list[_Offer], float]:
    """Greedily pick the best offers when a saved token is worth `rate` nats, and sum their cost."""
    is_boundary = np.ones(token_count + 1, dtype=np.bool_)
    worth_at = np.zeros(token_count)  # Of the picked term that starts at each token.
    picked: list[_Offer] = []

    def worth(offer: _Offer) -> float:
        return rate * (offer.candidate.length - 1) - offer.nats_per_use

    def gain(offer: _Offer, uses: int, displaced: float) -> float:
        in_domain = (uses * worth(offer) - displaced) * offer.recurrence
        return in_domain - ordinary_weight * offer.ordinary_nats - _LEAST_GAIN

    # An offer's gain mostly shrinks as others are picked, so stale gains serve as upper bounds.
    bounds = (gain(offer, len(offer.candidate.starts), 0) for offer in offers)
    queue = [(-bound, index) for index, bound in enumerate(bounds) if bound > 0]
    heapq.heapify(queue)
    while queue and len(picked) < size:
        _, index = heapq.heappop(queue)
        offer = offers[index]
        starts, length = offer.candidate.starts, offer.candidate.length
        starts = starts[is_boundary[starts] & is_boundary[starts + length]]
        starts = np.delete(starts, 1 + np.flatnonzero(np.diff(starts) < length))  # Self-overlaps.
        covered = starts[:, None] + np.arange(length)
        current = gain(offer, len(starts), worth_at[covered].sum())
        if current <= 0:
            continue
        if queue and current < -queue[0][0]:
            heapq.heappush(queue, (-current, index))
            continue
        is_boundary[covered[:, 1:]], worth_at[covered] = False, 0
        worth_at[starts] = worth(offer)
        picked.append(offer)
    return picked, rate * int(np.count_nonzero(~is_boundary)) - float(worth_at.sum())


def rank_terms(
    listed: Sequence[Term], mined: Sequence[Term], cost_model: CostModel, ordinary_weight: float
) -> list[Term]:
    """Order `mined` by cost for each token saved, and leave out those that save nothing.

    The worst are taken away a few at a time, because that changes what the others save.
    """
    remaining = list(mined)
    worst_first: list[Term] = []
    while remaining:
        usage = Usage([*listed, *remaining], cost_model.text.stream)
        ratios = _cost_ratios(remaining, usage, cost_model, ordinary_weight)
        remaining = sorted(ratios, key=ratios.__getitem__)
        kept = int(len(remaining) * (1 - _DROPPED_PER_ROUND))
        worst_first += reversed(remaining[kept:])
        del remaining[kept:]
    return worst_first[::-1]


def _cost_ratios(
    terms: Sequence[Term], usage: Usage, cost_model: CostModel, ordinary_weight: float
) -> dict[Term, float]:
    """The nats that each term adds for a token that it saves, given all the others."""
    per_use = {form: cost_model.per_use(starts, len(form)) for form, starts in usage.starts.items()}
    ratios = {}
    for term in terms:
        saved, cost = 0.0, 0.0
        for form, starts, fallback in usage.of(term):
            uses = len(starts) * cost_model.recurrence(starts)
            saved += uses * (len(fallback) - 1)
            cost += uses * (per_use[form] - sum(per_use.get(part, 0) for part in fallback))
            cost += ordinary_weight * cost_model.in_ordinary_text(starts[0], len(form))
        if saved:
            ratios[term] = cost / saved
    return ratios
