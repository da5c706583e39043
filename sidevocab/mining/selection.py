"""Picking the candidates that are worth most, once their overlaps are counted."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from sidevocab.mining.candidates import NOT_IN_A_TERM, Candidate, find_candidates
from sidevocab.mining.prices import NATS_PER_TERM, Prices
from sidevocab.terms import MAX_TERM_CHARACTERS, Term
from sidevocab.tokenization.speller import Speller

_RATES = 0.3, 8.0  # The least and the most that a saved token may be worth, in nats.
_BISECTIONS = 4


@dataclass(frozen=True, slots=True)
class _Offer:
    candidate: Candidate
    nats_per_use: float
    recurrence: float


def select_terms(prices: Prices, speller: Speller, size: int, max_cost: float) -> list[Term]:
    """At most `size` terms that save the most for a predicted `max_cost` percent, or just over."""
    offers = [
        _Offer(each, prices.per_use(each.starts, each.length), prices.recurrence(each.starts))
        for each in find_candidates(prices.text, speller)
    ]
    low, high = _RATES
    chosen = None
    for _ in range(_BISECTIONS):
        rate = math.sqrt(low * high)
        picked, nats = _pick(offers, prices, rate, size)
        if 100 * nats / prices.total_nats < max_cost:
            low = rate
        else:
            high, chosen = rate, picked
    texts = [
        prices.text.excerpt(each.starts[0], each.length, speller) for each in chosen or picked
    ]
    return [Term(text) for text in dict.fromkeys(texts) if _is_readable(text)]


def _pick(
    offers: Sequence[_Offer], prices: Prices, rate: float, size: int
) -> tuple[list[Candidate], float]:
    """Greedily pick the best offers when a saved token is worth `rate` nats, and sum their cost."""
    token_count = len(prices.text.stream.symbols)
    is_boundary = np.ones(token_count + 1, dtype=np.bool_)
    worth_at = np.zeros(token_count)  # Of the picked term that starts at each token.
    picked: list[Candidate] = []

    def worth(offer: _Offer) -> float:
        return rate * (offer.candidate.length - 1) - offer.nats_per_use

    # An offer's gain mostly shrinks as others are picked, so stale gains serve as upper bounds.
    bounds = (len(each.candidate.starts) * worth(each) * each.recurrence for each in offers)
    queue = [(-bound, index) for index, bound in enumerate(bounds) if bound > NATS_PER_TERM]
    heapq.heapify(queue)
    while queue and len(picked) < size:
        _, index = heapq.heappop(queue)
        offer, length = offers[index], offers[index].candidate.length
        starts = offer.candidate.starts
        starts = starts[is_boundary[starts] & is_boundary[starts + length]]
        starts = starts[np.diff(starts, prepend=-length) >= length]  # A run may overlap itself.
        covered = starts[:, None] + np.arange(length)
        gain = (len(starts) * worth(offer) - worth_at[covered].sum()) * offer.recurrence
        gain -= NATS_PER_TERM
        if gain > 0:
            gain -= prices.in_ordinary_text(offer.candidate.starts[0], length)
        if gain <= 0:
            continue
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, index))
            continue
        is_boundary[covered[:, 1:]], worth_at[covered] = False, 0
        worth_at[starts] = worth(offer)
        picked.append(offer.candidate)
    return picked, rate * int(np.count_nonzero(~is_boundary)) - float(worth_at.sum())


def _is_readable(text: str) -> bool:
    has_letter = regex.search(r"\p{L}", text) is not None
    return has_letter and len(text) <= MAX_TERM_CHARACTERS and not NOT_IN_A_TERM.search(text)
