"""Making `generate`'s bans hold for the text, however its tokens are merged."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from sidevocab.terms import Form


class SpelledBans(LogitsProcessor):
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
