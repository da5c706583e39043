"""What an initialiser has to work from."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sidevocab.host.view import ModelView
from sidevocab.layers.pieces import WEIGHTED_MIX, end_views
from sidevocab.tokenization.base_encoder import BaseEncoder


@dataclass(frozen=True)
class Sources:
    view: ModelView
    base_encoder: BaseEncoder
    documents: Sequence[str] = ()
    decomposition: str | os.PathLike[str] | None = None

    @cached_property
    def table(self) -> Tensor:
        """A sample of the base's input rows: (rows, width)."""
        return self.view.sample_rows()

    @cached_property
    def table_mean(self) -> Tensor:
        return self.table.mean(0)

    @cached_property
    def table_spread(self) -> Tensor:
        return self.table.std(0)

    def row(self, text: str) -> Tensor | None:
        """The base's rows for `text`, mixed by position. None if it knows no piece of it."""
        if not (ids := self.base_encoder.known_ids(text)):
            return None
        rows = self.view.embed(torch.tensor(ids))
        views = torch.stack([*end_views(rows.unbind()), rows.mean(0)])
        return rows.new_tensor(WEIGHTED_MIX) @ views


def blend(rows: Iterable[tuple[Tensor | None, float]]) -> Tensor | None:
    """The weighted mean of the rows that there are."""
    present = [(row, weight) for row, weight in rows if row is not None]
    total = sum(weight for _, weight in present)
    return torch.stack([row * weight / total for row, weight in present]).sum(0) if total else None
