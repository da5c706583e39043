"""Picking the candidates that are worth most, once their overlaps are counted."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.mining.candidates import Candidate, find_candidates, is_readable
from sidevocab.mining.prices import Prices
from sidevocab.terms import Term
from sidevocab.tokenization.speller import Speller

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
    prices: Prices, speller: Speller, size: int, cost: float, ordinary_cost: float
) -> Selection:
    """At most `size` terms that save the most for about these predicted costs, in percent."""
    offers = [
        _Offer(
            each,
            prices.per_use(each.starts, each.length),
            prices.recurrence(each.starts),
            prices.in_ordinary_text(each.starts[0], each.length),
        )
        for each in find_candidates(prices.text, speller)
    ]
    # Each limit has a price that moves until it is met: of a saved token, and of an ordinary nat.
    rate, weight = 1.5, _LEAST_ORDINARY_WEIGHT
    for step in _SEARCH_STEPS:
        picked, nats = _pick(offers, len(prices.surprise), rate, weight, size)
        ordinary_nats = sum(offer.ordinary_nats for offer in picked)
        rate *= step if 100 * nats < cost * prices.total_nats else 1 / step
        weight *= step**2 if 100 * ordinary_nats > ordinary_cost * prices.total_nats else step**-2
        weight = max(weight, _LEAST_ORDINARY_WEIGHT)

    runs = (offer.candidate for offer in picked)
    texts = dict.fromkeys(prices.text.excerpt(run.starts[0], run.length, speller) for run in runs)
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
