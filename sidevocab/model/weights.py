"""The only weights that are trained: two small tables, two adapters, a bias and a pointer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from sidevocab.config import Table
from sidevocab.model.network import Contrast, RowNetwork, cluster
from sidevocab.model.pieces import Embed, Pieces, Start
from sidevocab.model.pointer import Pointer
from sidevocab.model.rows import Rows
from sidevocab.terms import Term, count_embeddings, count_forms

_INPUT_TABLE_WIDTH = 64
_OUTPUT_TABLE_WIDTH = 96
_MEANING_ADAPTER_WIDTH = 64
_MAX_TIED_SPREAD = 1.5  # Over that of the base's rows.
_FORMS_PER_CHUNK = 256  # Few enough that their views stay in the processor's cache.


@dataclass(frozen=True)
class Sizes:
    """What sets the shapes of `SideWeights`, beside its terms.

    Attributes:
        width: The width of the base's input embedding.
        head_width: The input width of the base's head.
        table: What each term has for itself.
        seeds: How many terms have a seed row.
        clusters: The number of clusters, which is 0 unless `table` is "clusters".
        copying: Whether there is a contrast and a pointer, which a causal build trains.
        compact: Whether the networks are compact, as in `RowNetwork`. It needs a "full" table.
    """

    width: int
    head_width: int
    table: Table
    seeds: int = 0
    clusters: int = 0
    copying: bool = False
    compact: bool = False


class SideWeights(nn.Module):
    """The weights of one part of a pack. Their names are those in weights.safetensors.

    Both networks work on standardised values, so the same learning rates suit every base.

    Attributes:
        inputs: The network that gives input embeddings.
        outputs: The network that gives the rows of the side head.
        bias: (forms,), the bias of the side head.
        embedding_mean: (width,), the mean of the base's input rows.
        embedding_spread: (), their standard deviation about that mean.
        hidden_mean: (head width,), the mean of the head's input.
        hidden_spread: (head width,), what the centred input of the head is divided by.
        projected: (forms,), 1 where the head row was trained. Where it is 0, the logit is the
            anchor's plus the bias.
        seeds: (seeded terms, width), as in `Start`.
        seed_shares: (terms,), as in `Start`.
        clusters: (terms,), each term's row in the cluster tables.
        pointer_hidden: With `pointer_output`, the matrices of the `pointer`.
    """

    embedding_mean: Tensor
    embedding_spread: Tensor
    hidden_mean: Tensor
    hidden_spread: Tensor
    projected: Tensor
    seeds: Tensor
    seed_shares: Tensor
    clusters: Tensor
    pointer_hidden: Tensor
    pointer_output: Tensor

    def __init__(self, terms: Sequence[Term], sizes: Sizes) -> None:
        super().__init__()
        shape, teaches = (sizes.clusters, sizes.table, sizes.width), any(t.meaning for t in terms)
        compact = sizes.compact or teaches
        self.inputs = RowNetwork(
            sum(map(count_embeddings, terms)),
            *shape,
            _INPUT_TABLE_WIDTH,
            sizes.width,
            compact=compact,
            adapter_width=_MEANING_ADAPTER_WIDTH if teaches and sizes.table == "full" else None,
        )
        self.outputs = RowNetwork(
            len(terms), *shape, _OUTPUT_TABLE_WIDTH, sizes.head_width, compact=compact
        )
        self.bias = nn.Parameter(torch.zeros(count_forms(terms)))
        self.register_buffer("embedding_mean", torch.zeros(sizes.width))
        self.register_buffer("embedding_spread", torch.ones(()))
        self.register_buffer("hidden_mean", torch.zeros(sizes.head_width))
        self.register_buffer("hidden_spread", torch.ones(sizes.head_width))
        self.register_buffer("projected", torch.zeros(count_forms(terms)))
        self.register_buffer("seeds", torch.zeros(sizes.seeds, sizes.width))
        self.register_buffer("seed_shares", torch.zeros(len(terms)))
        self.register_buffer("clusters", torch.zeros(len(terms), dtype=torch.int32))
        if sizes.copying:
            self.inputs.contrast = Contrast(sizes.width)
            # Buffers, since no gradient from the model's own loss ever reaches them.
            for name, matrix in Pointer.zeros()._asdict().items():
                self.register_buffer(f"pointer_{name}", matrix)

    @property
    def pointer(self) -> Pointer:
        """The network that corrects logits in `generate`, if there is one."""
        return Pointer(self.pointer_hidden, self.pointer_output)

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
        *,
        copying: bool = False,
        compact: bool = False,
    ) -> "SideWeights":
        """Create the weights from which training starts.

        Args:
            terms: The terms, with their forms.
            start: The input rows that the weights must give.
            base_rows: (rows, width), a sample of the base's input embedding.
            embed: Gives the base's input rows.
            head_width: The input width of the base's head.
            table: What each term has for itself.
            seed: Seeds the clustering and the random initialisation.
            copying: As in `Sizes`.
            compact: As in `Sizes`.
        """
        generator = torch.Generator().manual_seed(seed)
        if table == "clusters":
            clusters = cluster(Pieces(terms, embed, start, anchored=False).by_term(), generator)
            cluster_count = int(clusters.max()) + 1
        else:
            clusters = torch.zeros(len(terms), dtype=torch.int32)
            cluster_count = 0
        shape = base_rows.shape[1], head_width, table, len(start.seeds), cluster_count
        weights = cls(terms, Sizes(*shape, copying, compact))
        if not any(term.meaning for term in terms):  # Those may stay zeros, which aren't saved.
            weights.inputs.draw(generator)
            weights.outputs.draw(generator)
        weights.inputs.mix.copy_(rearrange(torch.tensor(start.mix), "views -> views 1"))
        weights.seeds = start.seeds
        weights.seed_shares = start.shares
        weights.clusters = clusters
        weights.embedding_mean = base_rows.mean(0)
        weights.embedding_spread = (base_rows - weights.embedding_mean).std()
        return weights.to(base_rows.device)

    @staticmethod
    def head_units(states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and spread that standardise `states` (tokens, head width).

        A row of ones then moves a logit by about 4.
        """
        return states.mean(0), (states.std(0) + 1e-6) * states.shape[1] ** 0.5 / 4

    def set_head_units(self, sample_states: Tensor) -> None:
        """Standardise the head's input by a sample of it: (tokens, head width)."""
        self.hidden_mean, self.hidden_spread = self.head_units(sample_states.to(self.hidden_mean))

    @torch.no_grad()
    def tie_head(self, pieces: Pieces) -> None:
        """Make each head row a copy of its centred input row, if the widths allow, with no bias."""
        self.projected.fill_(1)
        self.bias.zero_()
        if self.outputs.mix.numel():
            rows = torch.cat([self.input_rows(pieces, forms) for forms in self._chunks(pieces)])
            # A layer norm hides how long an input row is, but a logit shows it.
            spread = (rows - self.embedding_mean).square().mean().sqrt() / self.embedding_spread
            scale = self.embedding_spread * (_MAX_TIED_SPREAD / spread).clamp(max=1)
            self.outputs.copy_from(self.inputs, scale * self.hidden_spread)

    def pieces(self, terms: Sequence[Term], embed: Embed, *, anchored: bool) -> Pieces:
        """Return the standardised views of `terms`, which are the input of both networks."""

        def standardise(rows: Tensor) -> Tensor:
            return (rows.to(self.embedding_mean) - self.embedding_mean) / self.embedding_spread

        start = Start(standardise(self.seeds), self.seed_shares)
        return Pieces(terms, lambda ids: standardise(embed(ids)), start, anchored=anchored)

    def input_rows(self, pieces: Pieces, forms: Tensor) -> Tensor:
        """Return the embeddings of the forms at these indices: (forms,) -> (forms, width)."""
        clusters = self.clusters[pieces.terms[forms]]
        rows = self.inputs(pieces.views(forms), pieces.table_rows[forms], clusters)
        return self.embedding_mean + self.embedding_spread * rows

    def output_rows(self, views: Tensor, terms: Tensor) -> Tensor:
        """Return the head rows of some forms, for the hidden state less `hidden_mean`.

        Args:
            views: (forms, views, width)
            terms: (forms,), the index of each form's term.

        Returns:
            (forms, head width)
        """
        return self.outputs(views, terms, self.clusters[terms]) / self.hidden_spread

    def head(self, pieces: Pieces) -> tuple[Tensor, Tensor]:
        """Return the side head for the raw hidden state: (forms, head width) and (forms,)."""
        chunks = []
        for forms in self._chunks(pieces):
            rows = self.output_rows(pieces.views(forms), pieces.terms[forms])
            chunks.append(rows * self.projected[forms, None])
        rows = torch.cat(chunks)
        return rows, self.bias - rows @ self.hidden_mean

    @torch.no_grad()
    def fold(self, pieces: Pieces) -> Rows:
        """Run the networks once, so that inference is one look-up and one matrix product."""
        inputs = torch.cat([self.input_rows(pieces, forms) for forms in self._chunks(pieces)])
        if self.projected.any():
            outputs, bias = self.head(pieces)
        else:
            outputs, bias = inputs.new_zeros(len(inputs), len(self.hidden_mean)), self.bias.clone()
        return Rows(inputs, outputs, bias, pieces.anchors, pieces.stand_ins)

    def _chunks(self, pieces: Pieces) -> Sequence[Tensor]:
        return torch.arange(len(pieces), device=self.bias.device).split(_FORMS_PER_CHUNK)
