"""The model's likeliest tokens after each token, from the last pass that held that token.

Rejected drafts count too, so each pass teaches much for free. This is Token Recycling (arXiv
2408.08696), but within one sequence: nothing crosses between calls or between a server's clients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_COUNT = 8
_BORROWED_TRUST = 0.4
_BLOCK = 128
_UNKNOWN = [0] * _COUNT, [0.0] * _COUNT


class Successors:
    """A table that starts empty."""

    def __init__(self) -> None:
        self._table: dict[int, tuple[list[int], list[float]]] = {}

    def add(self, tokens: Sequence[int], logits: Tensor) -> None:
        """Record the logits (tokens, vocabulary) after each token. A repeat's are ignored."""
        values, ids = _top(logits)
        rows = zip(ids.tolist(), values.float().softmax(1).nan_to_num().tolist(), strict=True)
        self._table.update(reversed(list(zip(tokens, rows, strict=True))))

    def borrow(self, token: int, lender: int) -> None:
        """Give an unknown token the successors of one that could have stood in its place."""
        ids, probabilities = self._table[lender]
        self._table.setdefault(token, (ids, [_BORROWED_TRUST * p for p in probabilities]))

    def after(self, tokens: Sequence[int]) -> tuple[list[int], list[float]]:
        """Return as many successors for each token, end to end, and their probabilities or 0."""
        rows = [self._table.get(token, _UNKNOWN) for token in tokens]
        return [id_ for ids, _ in rows for id_ in ids], [p for _, shares in rows for p in shares]


def _top(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `topk` would, several times sooner, by looking only in the best blocks."""
    size = logits.shape[1]
    padding = max(-size % _BLOCK, _COUNT * _BLOCK - size)
    blocks = functional.pad(logits, (0, padding), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    best = blocks.amax(2).topk(_COUNT).indices
    values, at = blocks.take_along_dim(best[..., None], 1).flatten(1).topk(_COUNT)
    return values, (best.gather(1, at // _BLOCK) * _BLOCK + at % _BLOCK).clamp(max=size - 1)
