"""Selecting the terms that save the most tokens for their predicted rise in loss."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidevocab.building.mining.candidates import Candidate, find_candidates, texts_of
from sidevocab.building.mining.text import Usage, WindowedText
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokens import Ints, TokenStream

# The cost model.
_FIRST_SUBWORD_NATS = 0.45  # Its base logit is frozen, so it keeps its probability.
_NATS_PER_SUBWORD = 0.1
_FEW_EXAMPLES_NATS = 4.1  # Falls with the root of the number of examples.
_TYPICAL_GAIN = -0.3  # In nats for a use. It is the prior, and counts as `_PRIOR_USES` uses.
_COPYING_REACH = 1000  # In tokens.
_PRIOR_USES = 2
_AFTER_PROMPT_SHARE = 0.1  # Most of the cost of reading falls on the merged text itself.
_NATS_PER_ORDINARY_USE = 3.0
_PARTS = 100

# The searches.
_THRESHOLD_ROUNDS = 4
_DROPPED_PER_ROUND = 0.06
_FIRST_TOKEN_VALUE = 1.5  # In nats.
_SEARCH_STEPS = (1.6, 1.6, 1.4, 1.25, 1.15, 1.1, 1.05, 1)
_LEAST_GAIN = 2.0  # In nats. Below it, a term isn't worth its place in the pack.
# A small sample misses most out-of-domain uses, and avoiding those that it shows costs little.
_LEAST_ORDINARY_WEIGHT = 0.3


@dataclass(frozen=True)
class CostModel:
    """Predicts the change in a causal model's loss, in nats, from merging a run of tokens.

    The base has a loss on each subword of a term. With a side token, the model has a loss on the
    first subword, and then on guessing that this term is the one meant. So a term is cheap when its
    first subword seldom starts anything else, and lowers the loss when the base predicts the rest
    badly. Every term also has an overhead, which grows with its length and falls with its uses.

    The methods take a run as its `length` in tokens and its `starts`: (uses,) positions in the
    text's stream, in order.

    Attributes:
        text: The corpus.
        nll: (symbols,) the base's loss on each token of the stream, or NaN where it didn't read it.
        expected: (vocabulary,) how often the base expects each token in the whole text.
        ordinary: The base ids of some out-of-domain text.
        read_only: Whether terms will only be read, and are charged for the text after a prompt.
    """

    text: WindowedText
    nll: NDArray[np.float64]
    expected: NDArray[np.float64]
    ordinary: list[int]
    read_only: bool = False

    @cached_property
    def total_nats(self) -> float:
        """The base's loss on the whole text, estimated from the part that it read."""
        return float(np.nanmean(self.nll)) * self.text.stream.token_count

    def recurrence(self, starts: Ints) -> float:
        """Return the share of a run's uses to expect in new text: less, the more they bunch."""
        return max(0.0, 1 - 1.5 / self._part_count(starts))

    def per_use(self, starts: Ints, length: int) -> float:
        """Return the nats that each use of a run would cost as a term. It can be negative."""
        undertraining = _FEW_EXAMPLES_NATS / math.sqrt(len(starts) * self._share_read + 0.5)
        if self.read_only:
            return _AFTER_PROMPT_SHARE * (_NATS_PER_SUBWORD * length + undertraining)
        overhead = _FIRST_SUBWORD_NATS + _NATS_PER_SUBWORD * length + undertraining
        gain = self._gain(starts, length)
        # In a long text the base copies a repeated term at no loss, so only a first use can gain.
        repeats = np.count_nonzero(np.diff(starts) < _COPYING_REACH) / max(1, len(starts))
        return overhead - gain + repeats * max(0.0, gain - _TYPICAL_GAIN)

    def nll_after_first(self, starts: Ints, length: int) -> NDArray[np.float64]:
        """Return the base's loss on all of a run but its first token, for each use that it read."""
        read = starts[~np.isnan(self.nll[starts])]
        return self._cumulative_nll[read + length] - self._cumulative_nll[read + 1]

    def in_ordinary_text(self, start: int, length: int) -> float:
        """Return the nats that the run at `start` would cost in as much out-of-domain text."""
        run = self.text.stream.symbols[start : start + length].tolist()
        positions = self._ordinary_bigrams.get((run[0], run[1]), ())
        uses = sum(self.ordinary[position : position + length] == run for position in positions)
        if not uses:
            return 0
        share = _AFTER_PROMPT_SHARE if self.read_only else 1
        return share * _NATS_PER_ORDINARY_USE * uses * len(self.nll) / len(self.ordinary)

    def _gain(self, starts: Ints, length: int) -> float:
        """Return the nats that a use saves by guessing the term in place of its later subwords.

        The measured gain is shrunk towards a typical one, the more so for few or bunched uses.
        """
        rest_nll = self.nll_after_first(starts, length)
        parts = self._part_count(starts)
        if len(rest_nll) == 0 or parts == 1:
            return _TYPICAL_GAIN
        first_token = self.text.stream.symbols[starts[0]]
        guess_nll = math.log(self.expected[first_token] / len(starts))
        measured = rest_nll.mean() - guess_nll + math.log(1 - 1 / parts)
        evidence = len(rest_nll) * parts / len(starts)
        return (evidence * measured + _PRIOR_USES * _TYPICAL_GAIN) / (evidence + _PRIOR_USES)

    def _part_count(self, starts: Ints) -> int:
        """Return in how many hundredths of the corpus a run occurs. Neighbours share topics."""
        parts = self._part_at[starts]
        return 1 + int(np.count_nonzero(parts[1:] != parts[:-1]))

    @cached_property
    def _part_at(self) -> Ints:
        return self.text.document_at * _PARTS // (self.text.documents[-1] + 1)

    @cached_property
    def _share_read(self) -> float:
        return float(np.mean(~np.isnan(self.nll)))

    @cached_property
    def _cumulative_nll(self) -> NDArray[np.float64]:
        """(symbols + 1,) the sum of the losses before each position."""
        return np.concatenate([[0], np.nancumsum(self.nll)])

    @cached_property
    def _ordinary_bigrams(self) -> dict[tuple[int, int], list[int]]:
        """The positions of each pair of ids in the out-of-domain text."""
        positions = defaultdict(list)
        for position, bigram in enumerate(pairwise(self.ordinary)):
            positions[bigram].append(position)
        return positions


class SelectedTerms(NamedTuple):
    """The result of `select_terms`.

    Attributes:
        terms: The terms in the order of picking, without their forms.
        ordinary_weight: The weight that out-of-domain loss was given, for `rank_terms`.
    """

    terms: list[Term]
    ordinary_weight: float


class _Priced(NamedTuple):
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
    a nat on out-of-domain text. A search moves both in shrinking steps until the greedy pick fits.

    Args:
        cost_model: The corpus, and the base's loss on it.
        base_encoder: The base tokenizer.
        size: The most terms to select.
        cost: The rise in loss on the domain to aim for, in percent.
        ordinary_cost: The same for out-of-domain text.
    """
    priced = [
        _Priced(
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

    texts = texts_of((choice.candidate for choice in picked), cost_model.text, base_encoder)
    return SelectedTerms([Term(text) for text in dict.fromkeys(texts.values())], ordinary_weight)


def most_saving(candidates: Iterable[Candidate], stream_length: int, size: int) -> list[Candidate]:
    """Pick up to `size` candidates that together save the most tokens, whatever they may cost."""
    free = [_Priced(candidate) for candidate in candidates]
    picked, _ = _pick(free, stream_length, size, token_value=1, ordinary_weight=0)
    return [choice.candidate for choice in picked]


def _pick(
    choices: Sequence[_Priced],
    stream_length: int,
    size: int,
    token_value: float,
    ordinary_weight: float,
) -> tuple[list[_Priced], float]:
    """Pick up to `size` candidates by lazy greedy search, and return them with their cost in nats.

    A pick may contain earlier picks, whose value is then subtracted, but may not cut across one.
    """
    is_boundary = np.ones(stream_length + 1, dtype=np.bool_)  # False inside a picked term.
    value_at = np.zeros(stream_length)  # Of the picked term that starts at each token.

    def value_per_use(choice: _Priced) -> float:
        return token_value * (choice.candidate.length - 1) - choice.nats_per_use

    def gain_of(choice: _Priced, uses: int, displaced_value: float) -> float:
        in_domain = (uses * value_per_use(choice) - displaced_value) * choice.recurrence
        return in_domain - ordinary_weight * choice.ordinary_nats - _LEAST_GAIN

    # A gain mostly shrinks as others are picked, so stale gains serve as upper bounds.
    bounds = [gain_of(choice, len(choice.candidate.starts), 0) for choice in choices]
    queue = [(-bound, index) for index, bound in enumerate(bounds) if bound > 0]
    heapq.heapify(queue)

    picked: list[_Priced] = []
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
        ordinary_weight: How much a nat on out-of-domain text counts against one in the domain.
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


def most_used(
    listed: Sequence[Term], mined: Sequence[Term], stream: TokenStream, min_uses: float
) -> list[Term]:
    """Return the terms for a masked model: those that are used enough, the most used first.

    Args:
        listed: The terms that stay in any case, with their forms. They aren't returned.
        mined: The terms to choose from, with their forms.
        stream: The corpus.
        min_uses: The fewest uses that a term must keep.
    """
    remaining = list(mined)
    for round_number in range(1, _THRESHOLD_ROUNDS + 1):
        usage = Usage([*listed, *remaining], stream)
        uses = {term: sum(len(usage.starts[form]) for form in term.forms) for term in remaining}
        # The threshold rises slowly, since the uses of a dropped term go to shorter ones.
        threshold = min_uses * round_number / _THRESHOLD_ROUNDS
        remaining = [term for term in remaining if uses[term] >= threshold]
        remaining.sort(key=uses.__getitem__, reverse=True)
    return remaining
