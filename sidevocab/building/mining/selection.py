"""Picking the candidates that are worth most, once their overlaps are counted."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sidevocab.building.mining.candidates import Candidate, find_candidates, is_readable
from sidevocab.building.mining.cost_model import CostModel
from sidevocab.building.mining.usage import Usage
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

_DROPPED_PER_ROUND = 0.06
_FIRST_TOKEN_VALUE = 1.5  # In nats.
_SEARCH_STEPS = (1.6, 1.6, 1.4, 1.25, 1.15, 1.1, 1.05, 1)
_LEAST_GAIN = 2.0  # In nats. Below it, a term isn't worth its place in the pack.
# A small sample misses most ordinary uses, and avoiding those that it shows costs next to nothing.
_LEAST_ORDINARY_WEIGHT = 0.3


@dataclass(frozen=True)
class SelectedTerms:
    """The result of `select_terms`.

    Attributes:
        terms: The terms in the order of picking, without their forms.
        ordinary_weight: How much a nat lost on ordinary text had to count against one lost in the
            domain. `rank_terms` takes it.
    """

    terms: list[Term]
    ordinary_weight: float


@dataclass(frozen=True, slots=True)
class _PricedCandidate:
    """A candidate with what `CostModel` predicts of it. By default it is free."""

    candidate: Candidate
    nats_per_use: float = 0
    recurrence: float = 1
    ordinary_nats: float = 0


def select_terms(
    cost_model: CostModel, base_encoder: BaseEncoder, size: int, cost: float, ordinary_cost: float
) -> SelectedTerms:
    """Select the terms that save the most tokens for about the given predicted costs.

    Each of the two limits gets a multiplier: what a saved token is worth in nats, and the weight of
    a nat on ordinary text. A search moves both in shrinking steps until the greedy pick fits.

    Args:
        cost_model: The corpus, and the base's loss on it.
        base_encoder: The base tokenizer.
        size: The most terms to select.
        cost: The rise in loss on the domain to aim for, in percent.
        ordinary_cost: The same for ordinary text.
    """
    priced = [
        _PricedCandidate(
            candidate,
            nats_per_use=cost_model.per_use(candidate.starts, candidate.length),
            recurrence=cost_model.recurrence(candidate.starts),
            ordinary_nats=cost_model.in_ordinary_text(candidate.starts[0], candidate.length),
        )
        for candidate in find_candidates(cost_model.text, base_encoder)
    ]
    token_value = _FIRST_TOKEN_VALUE
    ordinary_weight = _LEAST_ORDINARY_WEIGHT
    for step in _SEARCH_STEPS:
        picked, nats = _pick(priced, len(cost_model.nll), size, token_value, ordinary_weight)
        ordinary_nats = sum(choice.ordinary_nats for choice in picked)
        has_room = 100 * nats < cost * cost_model.total_nats
        harms_ordinary = 100 * ordinary_nats > ordinary_cost * cost_model.total_nats
        token_value *= step if has_room else 1 / step
        ordinary_weight *= step**2 if harms_ordinary else step**-2
        ordinary_weight = max(ordinary_weight, _LEAST_ORDINARY_WEIGHT)

    runs = [choice.candidate for choice in picked]
    texts = [cost_model.text.excerpt(run.starts[0], run.length, base_encoder) for run in runs]
    terms = [Term(text) for text in dict.fromkeys(texts) if is_readable(text)]
    return SelectedTerms(terms, ordinary_weight)


def most_saving(candidates: Sequence[Candidate], stream_length: int, size: int) -> list[Candidate]:
    """Pick up to `size` candidates that together save the most tokens, whatever they may cost."""
    free = [_PricedCandidate(candidate) for candidate in candidates]
    picked, _ = _pick(free, stream_length, size, token_value=1, ordinary_weight=0)
    return [choice.candidate for choice in picked]


def _pick(
    choices: Sequence[_PricedCandidate],
    stream_length: int,
    size: int,
    token_value: float,
    ordinary_weight: float,
) -> tuple[list[_PricedCandidate], float]:
    """Pick up to `size` candidates by lazy greedy search, and return them with their cost in nats.

    A pick may swallow earlier picks whole, and then gives up their value, but may not cut one.
    """
    is_boundary = np.ones(stream_length + 1, dtype=np.bool_)  # False inside a picked term.
    value_at = np.zeros(stream_length)  # Of the picked term that starts at each token.

    def value_per_use(choice: _PricedCandidate) -> float:
        return token_value * (choice.candidate.length - 1) - choice.nats_per_use

    def gain_of(choice: _PricedCandidate, uses: int, displaced_value: float) -> float:
        in_domain = (uses * value_per_use(choice) - displaced_value) * choice.recurrence
        return in_domain - ordinary_weight * choice.ordinary_nats - _LEAST_GAIN

    # A gain mostly shrinks as others are picked, so stale gains serve as upper bounds.
    bounds = [gain_of(choice, len(choice.candidate.starts), 0) for choice in choices]
    queue = [(-bound, index) for index, bound in enumerate(bounds) if bound > 0]
    heapq.heapify(queue)

    picked: list[_PricedCandidate] = []
    while queue and len(picked) < size:
        _, index = heapq.heappop(queue)
        choice = choices[index]
        starts, length = choice.candidate.starts, choice.candidate.length
        starts = starts[is_boundary[starts] & is_boundary[starts + length]]
        overlapping_itself = 1 + np.flatnonzero(np.diff(starts) < length)
        starts = np.delete(starts, overlapping_itself)
        covered = starts[:, None] + np.arange(length)  # (uses, length)

        gain = gain_of(choice, len(starts), value_at[covered].sum())
        if gain <= 0:
            continue
        if queue and gain < -queue[0][0]:  # Another may be better by now.
            heapq.heappush(queue, (-gain, index))
            continue
        is_boundary[covered[:, 1:]] = False
        value_at[covered] = 0
        value_at[starts] = value_per_use(choice)
        picked.append(choice)

    tokens_saved = int(np.count_nonzero(~is_boundary))
    return picked, token_value * tokens_saved - float(value_at.sum())


def rank_terms(
    listed: Sequence[Term], mined: Sequence[Term], cost_model: CostModel, ordinary_weight: float
) -> list[Term]:
    """Order mined terms by their cost for each token saved, the cheapest first.

    The worst are taken away a few at a time, because that changes what the others save.

    Args:
        listed: The terms that stay in any case, with their forms. They aren't returned.
        mined: The terms to rank, with their forms. Those that save nothing are left out.
        cost_model: The corpus, and the base's loss on it.
        ordinary_weight: How much a nat on ordinary text counts against one in the domain.
    """
    remaining = list(mined)
    worst_first: list[Term] = []
    while remaining:
        usage = Usage([*listed, *remaining], cost_model.text.stream)
        costs = _costs_per_token_saved(remaining, usage, cost_model, ordinary_weight)
        best_first = sorted(costs, key=costs.__getitem__)
        keep = int(len(best_first) * (1 - _DROPPED_PER_ROUND))
        worst_first += reversed(best_first[keep:])
        remaining = best_first[:keep]
    return worst_first[::-1]


def _costs_per_token_saved(
    terms: Sequence[Term], usage: Usage, cost_model: CostModel, ordinary_weight: float
) -> dict[Term, float]:
    """Return the nats that each term adds for a token that it saves, given all the others."""
    per_use = {form: cost_model.per_use(starts, len(form)) for form, starts in usage.starts.items()}
    costs = {}
    for term in terms:
        saved, cost = 0.0, 0.0
        for form, starts, fallback in usage.of(term):
            uses = len(starts) * cost_model.recurrence(starts)
            fallback_cost = sum(per_use.get(part, 0) for part in fallback)
            saved += uses * (len(fallback) - 1)
            cost += uses * (per_use[form] - fallback_cost)
            cost += ordinary_weight * cost_model.in_ordinary_text(starts[0], len(form))
        if saved:
            costs[term] = cost / saved
    return costs
