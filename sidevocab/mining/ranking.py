"""Putting terms in order of merit, so that every leading part of the list is a good pack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sidevocab.mining.prices import Prices
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.stream import Ints, Stream
from sidevocab.tokenization.trie import Trie, merge

_DROPPED_PER_ROUND = 0.06


def rank_terms(
    listed: Sequence[Term], mined: Sequence[Term], prices: Prices, ordinary_weight: float
) -> list[Term]:
    """Order `mined` by cost for each token saved, and leave out those that save nothing.

    The worst are taken away a few at a time, because that changes what the others save.
    """
    remaining = list(mined)
    worst_first: list[Term] = []
    while remaining:
        usage = Usage([*listed, *remaining], prices.text.stream)
        ratios = _cost_ratios(remaining, usage, prices, ordinary_weight)
        remaining = sorted(ratios, key=ratios.__getitem__)
        kept = int(len(remaining) * (1 - _DROPPED_PER_ROUND))
        worst_first += reversed(remaining[kept:])
        del remaining[kept:]
    return worst_first[::-1]


def _cost_ratios(
    terms: Sequence[Term], usage: "Usage", prices: Prices, ordinary_weight: float
) -> dict[Term, float]:
    """The nats that each term adds for a token that it saves, given all the others."""
    per_use = {form: prices.per_use(starts, len(form)) for form, starts in usage.starts.items()}
    ratios = {}
    for term in terms:
        saved, cost = 0.0, 0.0
        for form, starts, fallback in usage.of(term):
            uses = len(starts) * prices.recurrence(starts)
            saved += uses * (len(fallback) - 1)
            cost += uses * (per_use[form] - sum(per_use.get(part, 0) for part in fallback))
            cost += ordinary_weight * prices.in_ordinary_text(starts[0], len(form))
        if saved:
            ratios[term] = cost / saved
    return ratios


def with_usage(terms: Sequence[Term], stream: Stream) -> list[Term]:
    """Fill in each term's uses, and the tokens that would come back if it alone were removed."""
    usage = Usage(terms, stream)
    return [
        replace(
            term,
            uses=sum(len(starts) for _, starts, _ in usage.of(term)),
            tokens_saved=sum(
                len(starts) * (len(rest) - 1)
                for form, starts, rest in usage.of(term)
                if not has_unknown(form)  # A whole unknown word may have been one token.
            ),
        )
        for term in terms
    ]


class Usage:
    """Where the tokenizer really uses each form of `terms` in `stream`."""

    def __init__(self, terms: Sequence[Term], stream: Stream) -> None:
        self._edges = stream.edges
        forms = [form for term in terms for form in term.forms]
        first_id = 2**30  # Above any base id.
        merged = merge(stream.symbols, stream.edges, [Trie.of(terms, first_id)])
        is_term = merged.ids >= first_id
        numbers, starts = merged.ids[is_term] - first_id, merged.starts[is_term]
        ends = np.bincount(numbers, minlength=len(forms)).cumsum()
        groups = np.split(starts[np.argsort(numbers, kind="stable")], ends)
        self.starts: dict[Form, Ints] = dict(reversed(list(zip(forms, groups, strict=False))))

    def of(self, term: Term) -> Iterator[tuple[Form, Ints, list[Form]]]:
        """Each form in use: where, and the tokens that would spell it without this term."""
        for form in term.forms:
            if len(starts := self.starts[form]):
                yield form, starts, self._fallback(form, int(starts[0]))

    def _fallback(self, form: Form, position: int) -> list[Form]:
        edges = self._edges[position : position + len(form) + 1].tolist()
        parts, start = [], 0
        while start < len(form):
            ends = range(len(form) - (start == 0), start + 1, -1) if edges[start] else ()
            matches = (end for end in ends if edges[end] and form[start:end] in self.starts)
            end = next(matches, start + 1)
            parts.append(form[start:end])
            start = end
        return parts
