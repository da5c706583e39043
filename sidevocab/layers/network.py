"""The small table and the shared adapter that together make a row for each form."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.config import Table
from sidevocab.layers.pieces import VIEWS

_ADAPTER_WIDTH = 128
_OFFSET_WIDTH = 8


class Projection(nn.Module):
    """Not an `nn.Linear`, which peft's "all-linear" and quantisers would take for the model's."""

    def __init__(self, in_width: int, out_width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_width, in_width))
        self.bias = nn.Parameter(torch.zeros(out_width)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


class RowNetwork(nn.Module):
    """A row for each form: a mix of its pieces, plus an MLP over them, plus its term's table row.

    The MLP is shared, so rare terms learn from frequent ones and the table can be narrow.
    """

    def __init__(
        self, terms: int, clusters: int, table: Table, width: int, table_width: int, row_width: int
    ) -> None:
        super().__init__()
        # Pieces can't be mixed into a row of another width, as RemBERT's head has.
        self.mix = nn.Parameter(torch.zeros(len(VIEWS), width if width == row_width else 0))
        self.adapter_in = Projection(len(VIEWS) * width, _ADAPTER_WIDTH)
        self.adapter_out = Projection(_ADAPTER_WIDTH, row_width)
        own_width = {"full": table_width, "clusters": _OFFSET_WIDTH, "none": 0}[table]
        self.table = nn.Parameter(torch.zeros(terms, own_width)) if own_width else None
        self.cluster_table = nn.Parameter(torch.zeros(clusters, table_width)) if clusters else None
        self.table_out = Projection(table_width, row_width, bias=False) if own_width else None

    @property
    def tables(self) -> list[nn.Parameter]:
        return [table for table in (self.table, self.cluster_table) if table is not None]

    @property
    def table_projection(self) -> list[nn.Parameter]:
        return [self.table_out.weight] if self.table_out else []

    @torch.no_grad()
    def draw(self, generator: torch.Generator) -> None:
        """Break the symmetry. The other half of each path is zero, so the rows don't change."""
        bound = self.adapter_in.weight.shape[1] ** -0.5
        for parameter in self.adapter_in.parameters():
            parameter.uniform_(-bound, bound, generator=generator)
        for weight in self.table_projection:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)

    def forward(self, views: Tensor, terms: Tensor, clusters: Tensor) -> Tensor:
        """(forms, views, width), (forms,), (forms,) -> (forms, row width)"""
        rows = self.adapter_out(functional.gelu(self.adapter_in(views.flatten(1))))
        if self.mix.numel():
            rows = rows + (views * self.mix.to(views)).sum(1)
        if self.table is None or self.table_out is None:
            return rows
        own = functional.embedding(terms, self.table)
        if self.cluster_table is not None:
            shared = functional.embedding(clusters, self.cluster_table)
            own = shared + functional.pad(own, (0, shared.shape[1] - own.shape[1]))
        return rows + self.table_out(own)


_TERMS_IN_A_CLUSTER = 16
_MOST_CLUSTERS = 256  # Bounded, so that the time grows linearly with the terms.
_ROUNDS = 6


def cluster(rows: Tensor, generator: torch.Generator) -> Tensor:
    """(terms, width) -> (terms,), by k-means on directions. They count up as they first appear."""
    rows = (rows - rows.mean(0)).cpu()
    count = min(_MOST_CLUSTERS, 1 + len(rows) // _TERMS_IN_A_CLUSTER)
    firsts = rows[torch.randperm(len(rows), generator=generator)[:count]]
    clusters = nearest_cluster(rows, firsts, torch.arange(len(firsts)))
    for _ in range(_ROUNDS):
        clusters = nearest_cluster(rows, rows, clusters)
    numbers = {old: new for new, old in enumerate(dict.fromkeys(clusters.tolist()))}
    return torch.tensor([numbers[old] for old in clusters.tolist()], dtype=torch.int32)


def nearest_cluster(rows: Tensor, members: Tensor, clusters: Tensor) -> Tensor:
    """For each of `rows`, the one of `clusters` whose `members` point most like it."""
    sums = members.new_zeros(int(clusters.max()) + 1, members.shape[1])
    centres = functional.normalize(sums.index_add_(0, clusters, members))
    return (rows @ centres.T).argmax(1).int()
