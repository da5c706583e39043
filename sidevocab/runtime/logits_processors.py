"""Corrections for `generate` that the forward pass can't make, as it must keep base logits."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from sidevocab.layers.rows import NO_ANCHOR
from sidevocab.runtime.router import Router
from sidevocab.terms import Form

_SHARE_LEFT = 0.05  # A base token always keeps this much, so that no text becomes impossible.


class TermLogitsProcessor(LogitsProcessor):
    """For one call of `generate`. `spell` expands side ids to base ids.

    `restraints` has, for each of the `ids` to steer, the nats by which to make it less likely.
    """

    def __init__(
        self,
        router: Router,
        ids: Tensor,
        restraints: Tensor,
        spell: Callable[[list[int]], list[Any]],
    ) -> None:
        slots = ids.to(router.anchors.device) - router.side_start
        is_anchored = router.anchors[slots] != NO_ANCHOR
        slots = slots[is_anchored]
        self._restraints = restraints.to(slots.device)[is_anchored]
        self._terms = router.side_start + slots
        self._first_pieces, self._groups = router.anchors[slots].unique(return_inverse=True)
        self._side_start, self._spell = router.side_start, spell
        self._width = int(ids.max()) + 1

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.shape[1] < self._width:  # An assistant model's.
            return scores
        return self._copy_whole_terms(input_ids, self._share_first_pieces(scores))

    def _share_first_pieces(self, scores: Tensor) -> Tensor:
        """Take each term's probability out of its first piece's.

        The base still expects to spell the term out. Left alone, it would be counted twice.
        """
        terms, pieces, groups = (
            each.to(scores.device) for each in (self._terms, self._first_pieces, self._groups)
        )
        base_total = scores[:, : self._side_start].logsumexp(-1, keepdim=True)
        total = base_total.logaddexp(scores[:, self._side_start :].logsumexp(-1, keepdim=True))
        # Terms keep their probability among all ids, and base tokens get theirs among base ids.
        term_scores = scores.index_select(1, terms) + (base_total - total)
        term_scores -= self._restraints.to(scores)
        piece_scores = scores.index_select(1, pieces)
        shares = (term_scores - piece_scores.index_select(1, groups)).exp().nan_to_num(0)
        taken = torch.zeros_like(piece_scores).index_add_(1, groups, shares)
        left = (1 - taken).clamp(min=_SHARE_LEFT)
        scores = scores.index_copy(1, terms, term_scores)
        scores.index_copy_(1, pieces, piece_scores + left.log())
        return scores.add_(total - scores.logsumexp(-1, keepdim=True))  # Beams compare totals.

    def _copy_whole_terms(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Where the last two ids have led to a term before, give it the probability of its pieces.

        A term's row reads much like its last piece, so the model would copy that piece alone.
        """
        follows = ids[:, 2:]
        echoes = (ids[:, :-2] == ids[:, -2:-1]) & (ids[:, 1:-1] == ids[:, -1:])
        rows, places = (echoes & (follows >= self._side_start)).nonzero(as_tuple=True)
        latest = dict(zip(rows.tolist(), follows[rows, places].tolist(), strict=True))
        for row, term in latest.items():
            if term in self._terms:
                pieces = list(set(self._spell([term])))
                scores[row, term] = scores[row, [term, *pieces]].logsumexp(0)
                scores[row, pieces] += math.log(_SHARE_LEFT)
        return scores


class BadWordsProcessor(LogitsProcessor):
    """Bans each id that would complete a run of `banned` ids, once all are spelled in base ids."""

    def __init__(
        self,
        banned: Iterable[Sequence[int]],
        forms: Mapping[int, Form],
        spell: Callable[[Sequence[int]], list[Any]],
    ) -> None:
        runs = {tuple(spell(run)) for run in banned}
        self._spell, self._longest = spell, max(map(len, runs))
        self._banned_after: dict[Form, list[int]] = defaultdict(list)
        beginnings = defaultdict(list)  # Of the runs, by what is left of them.
        for run in runs:
            for cut in range(1, len(run)):
                beginnings[run[cut:]].append(run[:cut])
            if len(run) > 1 and isinstance(run[-1], int):
                self._banned_after[run[:-1]].append(run[-1])
        for token_id, form in forms.items():
            for end in range(1, len(form) + 1):
                for beginning in beginnings.get(form[:end], ()):
                    self._banned_after[beginning].append(token_id)
                if any(form[start:end] in runs for start in range(end)):
                    self._banned_after[()].append(token_id)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for row, ids in zip(scores, input_ids[:, -self._longest :].tolist(), strict=True):
            spelled = tuple(self._spell(ids))
            for start in range(len(spelled) + 1):
                banned = self._banned_after.get(spelled[start:], ())
                row[[token_id for token_id in banned if token_id < len(row)]] = -torch.inf
        return scores
