"""The small table and the shared adapter that together make a row for each form."""

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.config import Table
from sidevocab.model.pieces import VIEWS

_ADAPTER_WIDTH = 128
_CONTRAST_RANK = 512
COMPACT_ADAPTER_WIDTH = 4  # It has only to tell one term's forms apart.
COMPACT_TABLE_GAIN = 16  # So that a step moves a row about as far as it would an embedding's.
_OFFSET_WIDTH = 8  # Of a term's own row, where its cluster has the full one.

_TERMS_PER_CLUSTER = 16
_MAX_CLUSTERS = 256  # Bounded, so that the time grows linearly with the terms.
_K_MEANS_ROUNDS = 6


class Projection(nn.Module):
    """A linear layer that starts at zero.

    It isn't an `nn.Linear`, which peft's "all-linear" and quantisers would take for the model's.
    """

    def __init__(self, in_width: int, out_width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_width, in_width))
        self.bias = nn.Parameter(torch.zeros(out_width)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


class Contrast(nn.Module):
    """A linear map of a form's first piece less its last. It starts at zero.

    A row must read like the last piece, and yet be copied as the first. The model looks in other
    directions for each, so this map can put the first piece into just those that it copies.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        rank = min(width, _CONTRAST_RANK)
        self.down = Projection(width, rank, bias=False)
        self.up = Projection(rank, width, bias=False)

    def forward(self, views: Tensor) -> Tensor:
        first, last = (views[:, VIEWS.index(name)] for name in ("first", "last"))
        return self.up(self.down(first - last))


class RowNetwork(nn.Module):
    """Computes a form's row: a mix of its views, plus an MLP over them, plus its term's table row.

    The MLP (the adapter) is shared, so rare terms learn from frequent ones and the table can be
    narrow. `sidevocab.model.pieces` explains forms and views.

    Args:
        terms: The number of rows in the table.
        clusters: The number of clusters, which is 0 unless `table` is "clusters".
        table: What each term has for itself.
        width: The width of a view, which is that of the base's embedding.
        table_width: The width of a table row, before it is projected to `row_width`.
        row_width: The width of the result.
        compact: Whether the table has whole rows and the adapter is narrow. For a few terms, that
            takes far fewer weights.
        adapter_width: The adapter's hidden width, if it isn't the one that `compact` implies.

    Attributes:
        is_compact: As it was given.
        contrast: Its `Contrast`, which only the input network of a causal build has.
    """

    def __init__(
        self,
        terms: int,
        clusters: int,
        table: Table,
        width: int,
        table_width: int,
        row_width: int,
        *,
        compact: bool = False,
        adapter_width: int | None = None,
    ) -> None:
        super().__init__()
        self.is_compact = compact
        # Pieces can't be mixed into a row of another width, as RemBERT's head has.
        self.mix = nn.Parameter(torch.zeros(len(VIEWS), width if width == row_width else 0))
        adapter_width = adapter_width or (COMPACT_ADAPTER_WIDTH if compact else _ADAPTER_WIDTH)
        self.adapter_in = Projection(len(VIEWS) * width, adapter_width)
        self.adapter_out = Projection(adapter_width, row_width)
        own_width = {
            "full": row_width if compact else table_width,
            "clusters": _OFFSET_WIDTH,
            "none": 0,
        }[table]
        self.table = nn.Parameter(torch.zeros(terms, own_width)) if own_width else None
        self.cluster_table = nn.Parameter(torch.zeros(clusters, table_width)) if clusters else None
        is_widened = own_width and not compact
        self.table_out = Projection(table_width, row_width, bias=False) if is_widened else None
        self.contrast: Contrast | None = None

    @property
    def tables(self) -> list[nn.Parameter]:
        """The term table and the cluster table, as far as this network has them."""
        return [table for table in (self.table, self.cluster_table) if table is not None]

    @property
    def table_projection(self) -> list[nn.Parameter]:
        """The weight that widens a table row, or nothing if there is no table."""
        return [self.table_out.weight] if self.table_out else []

    @torch.no_grad()
    def draw(self, generator: torch.Generator) -> None:
        """Initialise one factor of each path at random. The other is zero, so no row changes."""
        bound = self.adapter_in.weight.shape[1] ** -0.5
        for parameter in self.adapter_in.parameters():
            parameter.uniform_(-bound, bound, generator=generator)
        for weight in self.table_projection:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
        if self.contrast:
            nn.init.orthogonal_(self.contrast.down.weight, generator=generator)

    @torch.no_grad()
    def copy_from(self, other: "RowNetwork", scale: Tensor) -> None:
        """Give the rows of `other`, times `scale` (row width,). Its tables may be narrower."""
        self.mix.copy_(other.mix * scale)
        self.adapter_in.load_state_dict(other.adapter_in.state_dict())
        for name, value in other.adapter_out.named_parameters():
            self.adapter_out.get_parameter(name).copy_(
                einsum(value, scale, "row ..., row -> row ...")
            )
        for own, table in zip(self.tables, other.tables, strict=True):
            own.zero_()[:, : table.shape[1]] = table * scale if self.is_compact else table
        for own, weight in zip(self.table_projection, other.table_projection, strict=True):
            own[:, : weight.shape[1]] = weight * scale[:, None]

    def forward(self, views: Tensor, terms: Tensor, clusters: Tensor) -> Tensor:
        """Return a row for each form.

        Args:
            views: (forms, views, width), from `Pieces.views`.
            terms: (forms,), the index of each form's row in the table.
            clusters: (forms,), the cluster of each form's term.

        Returns:
            (forms, row width)
        """
        features = rearrange(views, "forms views width -> forms (views width)")
        rows = self.adapter_out(functional.gelu(self.adapter_in(features)))
        if self.mix.numel():
            weighted = views * self.mix.to(views)
            rows = rows + reduce(weighted, "forms views width -> forms width", "sum")
        if self.contrast:
            rows = rows + self.contrast(views)
        if self.table is None:
            return rows
        table_rows = functional.embedding(terms, self.table)
        if self.table_out is None:
            return rows + COMPACT_TABLE_GAIN * table_rows
        if self.cluster_table is not None:
            cluster_rows = functional.embedding(clusters, self.cluster_table)
            padding = cluster_rows.shape[1] - table_rows.shape[1]
            table_rows = cluster_rows + functional.pad(table_rows, (0, padding))
        return rows + self.table_out(table_rows)


def cluster(rows: Tensor, generator: torch.Generator) -> Tensor:
    """Group terms by spherical k-means.

    Args:
        rows: (terms, width), an embedding of each term.
        generator: Picks the first centroids.

    Returns:
        (terms,) in int32. Clusters are numbered in the order in which they first appear.
    """
    rows = (rows - rows.mean(0)).cpu()
    count = min(_MAX_CLUSTERS, 1 + len(rows) // _TERMS_PER_CLUSTER)
    centroids = rows[torch.randperm(len(rows), generator=generator)[:count]]
    clusters = nearest_cluster(rows, centroids, torch.arange(len(centroids)))
    for _ in range(_K_MEANS_ROUNDS):
        clusters = nearest_cluster(rows, rows, clusters)
    renumbered = {old: new for new, old in enumerate(dict.fromkeys(clusters.tolist()))}
    return torch.tensor([renumbered[old] for old in clusters.tolist()], dtype=torch.int32)


def nearest_cluster(rows: Tensor, members: Tensor, clusters: Tensor) -> Tensor:
    """Return, for each of `rows`, the cluster whose centroid has the highest cosine with it.

    Args:
        rows: (rows, width), the points to assign.
        members: (members, width), the points that make up the clusters.
        clusters: (members,), the cluster of each member.

    Returns:
        (rows,) in int32.
    """
    sums = members.new_zeros(int(clusters.max()) + 1, members.shape[1])
    centroids = functional.normalize(sums.index_add_(0, clusters, members))
    return (rows @ centroids.T).argmax(1).int()
