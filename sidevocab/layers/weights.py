"""The only weights that are trained: two small tables, two adapters and a bias."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sidevocab.config import Table
from sidevocab.layers.network import RowNetwork, cluster
from sidevocab.layers.pieces import Pieces, Start
from sidevocab.layers.rows import Rows
from sidevocab.terms import Term, count_forms

_INPUT_TABLE_WIDTH = 64
_OUTPUT_TABLE_WIDTH = 96
_FORMS_AT_ONCE = 256  # Few enough that their views stay in the processor's cache.

Embed = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sizes:
    width: int
    head_width: int
    table: Table
    seeds: int = 0
    clusters: int = 0


class SideWeights(nn.Module):
    """A pack's weights. Both networks work in standard units, so one recipe fits every base."""

    embedding_mean: Tensor
    embedding_spread: Tensor
    hidden_mean: Tensor
    hidden_spread: Tensor
    projected: Tensor
    """By form: whether its head row was trained. If not, its logit is its anchor and bias alone."""
    seeds: Tensor
    seed_shares: Tensor
    clusters: Tensor

    def __init__(self, terms: Sequence[Term], sizes: Sizes) -> None:
        super().__init__()
        shape = len(terms), sizes.clusters, sizes.table, sizes.width
        self.inputs = RowNetwork(*shape, _INPUT_TABLE_WIDTH, sizes.width)
        self.outputs = RowNetwork(*shape, _OUTPUT_TABLE_WIDTH, sizes.head_width)
        self.bias = nn.Parameter(torch.zeros(count_forms(terms)))
        self.register_buffer("embedding_mean", torch.zeros(sizes.width))
        self.register_buffer("embedding_spread", torch.ones(()))
        self.register_buffer("hidden_mean", torch.zeros(sizes.head_width))
        self.register_buffer("hidden_spread", torch.ones(sizes.head_width))
        self.register_buffer("projected", torch.zeros(count_forms(terms)))
        self.register_buffer("seeds", torch.zeros(sizes.seeds, sizes.width))
        self.register_buffer("seed_shares", torch.zeros(len(terms)))
        self.register_buffer("clusters", torch.zeros(len(terms), dtype=torch.int32))

    @classmethod
    @torch.no_grad()
    def starting(
        cls,
        terms: Sequence[Term],
        start: Start,
        base_rows: Tensor,
        embed: Embed,
        head_width: int,
        table: Table = "full",
        seed: int = 0,
    ) -> "SideWeights":
        """Weights that give the input rows of `start`, for a base table like `base_rows`."""
        generator = torch.Generator().manual_seed(seed)
        clusters = torch.zeros(len(terms), dtype=torch.int32)
        if table == "clusters":
            clusters = cluster(Pieces(terms, embed, start, anchored=False).by_term(), generator)
        count = int(clusters.max()) + 1 if table == "clusters" else 0
        weights = cls(terms, Sizes(base_rows.shape[1], head_width, table, len(start.seeds), count))
        weights.inputs.draw(generator)
        weights.outputs.draw(generator)
        weights.inputs.mix.copy_(torch.tensor(start.mix)[:, None])
        weights.seeds, weights.seed_shares, weights.clusters = start.seeds, start.shares, clusters
        weights.embedding_mean = base_rows.mean(0)
        weights.embedding_spread = (base_rows - weights.embedding_mean).std()
        return weights.to(base_rows.device)

    def set_head_units(self, sample_states: Tensor) -> None:
        """Suit the head to states like these. A row of ones then moves a logit by about 4."""
        states = sample_states.to(self.hidden_mean)
        self.hidden_mean = states.mean(0)
        self.hidden_spread = (states.std(0) + 1e-6) * states.shape[1] ** 0.5 / 4

    def pieces(self, terms: Sequence[Term], embed: Embed, *, anchored: bool) -> Pieces:
        def standard(rows: Tensor) -> Tensor:
            return (rows.to(self.embedding_mean) - self.embedding_mean) / self.embedding_spread

        start = Start(standard(self.seeds), self.seed_shares)
        return Pieces(terms, lambda ids: standard(embed(ids)), start, anchored=anchored)

    def input_rows(self, pieces: Pieces, forms: Tensor) -> Tensor:
        terms = pieces.terms[forms]
        rows = self.inputs(pieces.views(forms), terms, self.clusters[terms])
        return self.embedding_mean + self.embedding_spread * rows

    def output_rows(self, views: Tensor, terms: Tensor) -> Tensor:
        """What each form adds to its anchor's logit, as a row for the centred hidden state."""
        return self.outputs(views, terms, self.clusters[terms]) / self.hidden_spread

    def head(self, pieces: Pieces) -> tuple[Tensor, Tensor]:
        """Every form's row and bias, for the hidden state as it comes."""
        rows = torch.cat(
            [
                self.output_rows(pieces.views(forms), pieces.terms[forms])
                * self.projected[forms, None]
                for forms in self._in_parts(pieces)
            ]
        )
        return rows, self.bias - rows @ self.hidden_mean

    @torch.no_grad()
    def fold(self, pieces: Pieces) -> Rows:
        """Run the networks once, so that inference is one look-up and one matrix product."""
        inputs = torch.cat([self.input_rows(pieces, forms) for forms in self._in_parts(pieces)])
        blank = inputs.new_zeros(len(inputs), len(self.hidden_mean)), self.bias.clone()
        head = self.head(pieces) if self.projected.any() else blank
        return Rows(inputs, *head, pieces.anchors, pieces.stand_ins)

    def _in_parts(self, pieces: Pieces) -> Sequence[Tensor]:
        return torch.arange(len(pieces), device=self.bias.device).split(_FORMS_AT_ONCE)
