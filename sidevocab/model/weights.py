"""The only weights that are trained: two side tables, two adapters, a bias and a pointer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.config import Table
from sidevocab.model.adapter import (
    Contrast,
    Embed,
    EmbeddingNetwork,
    InitialEmbeddings,
    SubwordViews,
)
from sidevocab.model.head import LinearHead, SideEmbeddings, with_side_embeddings
from sidevocab.model.pointer import Pointer
from sidevocab.terms import Term, count_embeddings, count_forms

_INPUT_TABLE_WIDTH = 64
_OUTPUT_TABLE_WIDTH = 96
_MEANING_ADAPTER_WIDTH = 64
_MAX_TIED_SPREAD = 1.5  # As a multiple of the standard deviation of the base's embeddings.
_FORMS_PER_CHUNK = 256  # Few enough that their views stay in the processor's cache.

_TERMS_PER_CLUSTER = 16
_MAX_CLUSTERS = 256  # Bounded, so that the time grows linearly with the terms.
_K_MEANS_ROUNDS = 6


@dataclass(frozen=True)
class Sizes:
    """What sets the shapes of `SideWeights`, besides its terms.

    Attributes:
        width: The width of the base's input embedding.
        head_width: The input width of the base's head.
        table: The kind of side table.
        seeds: How many terms have a seed, as in `InitialEmbeddings`.
        clusters: The number of clusters, which is 0 unless `table` is "clusters".
        copying: Whether there is a `Contrast` and a `Pointer`, which a causal build trains.
        compact: As in `EmbeddingNetwork`. It needs a "full" table.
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
        outputs: The network that gives output embeddings.
        bias: (forms,) The bias of the side head.
        embedding_mean: (width,) The mean of the base's input embeddings.
        embedding_spread: () Their standard deviation about that mean.
        hidden_mean: (head width,) The mean of the head's input.
        hidden_spread: (head width,) What the centred input of the head is divided by.
        projected: (forms,) 1 where the output embedding was trained. Where it is 0, the logit is
            the anchor's plus the bias.
        seeds: (seeded terms, width) As in `InitialEmbeddings`.
        seed_shares: (terms,) As in `InitialEmbeddings`.
        clusters: (terms,) Each term's index in the cluster tables.
        pointer_hidden: With `pointer_output`, the matrices of the `pointer`.
    """

    def __init__(self, terms: Sequence[Term], sizes: Sizes) -> None:
        super().__init__()
        has_meanings = any(term.meaning for term in terms)
        shape, compact = (sizes.clusters, sizes.table, sizes.width), sizes.compact or has_meanings
        self.inputs = EmbeddingNetwork(
            sum(map(count_embeddings, terms)),
            *shape,
            _INPUT_TABLE_WIDTH,
            sizes.width,
            compact=compact,
            adapter_width=_MEANING_ADAPTER_WIDTH
            if has_meanings and sizes.table == "full"
            else None,
        )
        self.outputs = EmbeddingNetwork(
            len(terms), *shape, _OUTPUT_TABLE_WIDTH, sizes.head_width, compact=compact
        )
        self.bias = nn.Parameter(torch.zeros(count_forms(terms)))
        self.embedding_mean: Tensor = nn.Buffer(torch.zeros(sizes.width))
        self.embedding_spread: Tensor = nn.Buffer(torch.ones(()))
        self.hidden_mean: Tensor = nn.Buffer(torch.zeros(sizes.head_width))
        self.hidden_spread: Tensor = nn.Buffer(torch.ones(sizes.head_width))
        self.projected: Tensor = nn.Buffer(torch.zeros(count_forms(terms)))
        self.seeds: Tensor = nn.Buffer(torch.zeros(sizes.seeds, sizes.width))
        self.seed_shares: Tensor = nn.Buffer(torch.zeros(len(terms)))
        self.clusters: Tensor = nn.Buffer(torch.zeros(len(terms), dtype=torch.int32))
        if sizes.copying:
            self.inputs.contrast = Contrast(sizes.width)
            # Buffers, since no gradient from the model's own loss ever reaches them.
            self.pointer_hidden: Tensor = nn.Buffer(Pointer.zeros().hidden)
            self.pointer_output: Tensor = nn.Buffer(Pointer.zeros().output)

    @classmethod
    @torch.no_grad()
    def initial(
        cls,
        terms: Sequence[Term],
        initial: InitialEmbeddings,
        base_embeddings: Tensor,
        embed: Embed,
        head_width: int,
        table: Table = "full",
        seed: int = 0,
        *,
        copying: bool = False,
        compact: bool = False,
    ) -> Self:
        """Create the initial weights.

        Args:
            terms: The terms, with their forms.
            initial: The input embeddings that the weights must give.
            base_embeddings: (n, width) A sample of the base's input embeddings.
            embed: Gives the base's input embeddings.
            head_width: The input width of the base's head.
            table: The kind of side table.
            seed: The random seed, for clustering and initialisation.
            copying: As in `Sizes`.
            compact: As in `Sizes`.
        """
        generator = torch.Generator().manual_seed(seed)
        clusters, cluster_count = torch.zeros(len(terms), dtype=torch.int32), 0
        if table == "clusters":
            means = SubwordViews(terms, embed, initial, anchored=False).by_term()
            clusters = _cluster(means, generator)
            cluster_count = int(clusters.max()) + 1
        shape = base_embeddings.shape[1], head_width, table, len(initial.seeds), cluster_count
        weights = cls(terms, Sizes(*shape, copying, compact))
        if not any(term.meaning for term in terms):  # Otherwise they may stay zero, and unsaved.
            weights.inputs.draw(generator)
            weights.outputs.draw(generator)
        weights.inputs.mix.copy_(torch.tensor(initial.mix)[:, None])
        weights.seeds, weights.seed_shares = initial.seeds, initial.shares
        weights.clusters = clusters
        weights.embedding_mean = base_embeddings.mean(0)
        weights.embedding_spread = (base_embeddings - weights.embedding_mean).std()
        return weights.to(base_embeddings.device)

    @property
    def pointer(self) -> Pointer:
        """The network of the copy mechanism. Only weights with `Sizes.copying` have one."""
        return Pointer(self.pointer_hidden, self.pointer_output)

    @staticmethod
    def head_units(states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the divisor that standardise `states` (tokens, head width).

        An output embedding of ones then moves a logit by about 4.
        """
        return states.mean(0), (states.std(0) + 1e-6) * states.shape[1] ** 0.5 / 4

    def set_head_units(self, sample_states: Tensor) -> None:
        """Standardise the head's input by a sample of it: (tokens, head width)."""
        self.hidden_mean, self.hidden_spread = self.head_units(sample_states.to(self.hidden_mean))

    @torch.no_grad()
    def tie_head(self, subwords: SubwordViews) -> None:
        """Zero the bias and, if the widths allow, copy the centred input embeddings to the head."""
        self.projected.fill_(1)
        self.bias.zero_()
        if self.outputs.mix.numel():
            # A layer norm hides the norm of an input embedding, but a logit grows with it.
            centred = self._all_inputs(subwords) - self.embedding_mean
            spread = centred.square().mean().sqrt() / self.embedding_spread
            scale = self.embedding_spread * (_MAX_TIED_SPREAD / spread).clamp(max=1)
            self.outputs.copy_from(self.inputs, scale * self.hidden_spread)

    def subword_views(self, terms: Sequence[Term], embed: Embed, *, anchored: bool) -> SubwordViews:
        """Return the standardised views of `terms`, which are the input of both networks."""

        def standardise(values: Tensor) -> Tensor:
            return (values.to(self.embedding_mean) - self.embedding_mean) / self.embedding_spread

        initial = InitialEmbeddings(standardise(self.seeds), self.seed_shares)
        return SubwordViews(terms, lambda ids: standardise(embed(ids)), initial, anchored=anchored)

    def input_embeddings(self, subwords: SubwordViews, forms: Tensor) -> Tensor:
        """Return the input embeddings of the forms at these indices: (forms,) -> (forms, width)."""
        clusters = self.clusters[subwords.terms[forms]]
        standardised = self.inputs(subwords.at(forms), subwords.table_indices[forms], clusters)
        return self.embedding_mean + self.embedding_spread * standardised

    def output_embeddings(self, views: Tensor, terms: Tensor) -> Tensor:
        """Return the output embeddings of some forms, for the hidden state less `hidden_mean`.

        Args:
            views: (forms, views, width)
            terms: (forms,) The index of each form's term.

        Returns:
            (forms, head width)
        """
        return self.outputs(views, terms, self.clusters[terms]) / self.hidden_spread

    def head(self, subwords: SubwordViews) -> tuple[Tensor, Tensor]:
        """Return the side head's weight (forms, head width) and bias, for the raw hidden state."""
        chunks = [
            self.output_embeddings(subwords.at(forms), subwords.terms[forms])
            * self.projected[forms, None]
            for forms in self._chunks(subwords)
        ]
        weight = torch.cat(chunks)
        return weight, self.bias - weight @ self.hidden_mean

    @torch.no_grad()
    def fold(self, subwords: SubwordViews) -> SideEmbeddings:
        """Run the networks once, so that inference is one look-up and one matrix product."""
        inputs = self._all_inputs(subwords)
        if self.projected.any():
            outputs, bias = self.head(subwords)
        else:
            outputs, bias = inputs.new_zeros(len(inputs), len(self.hidden_mean)), self.bias.clone()
        return SideEmbeddings(inputs, outputs, bias, subwords.anchors, subwords.stand_ins)

    def _all_inputs(self, subwords: SubwordViews) -> Tensor:
        chunks = self._chunks(subwords)
        return torch.cat([self.input_embeddings(subwords, forms) for forms in chunks])

    def _chunks(self, subwords: SubwordViews) -> Sequence[Tensor]:
        return torch.arange(len(subwords), device=self.bias.device).split(_FORMS_PER_CHUNK)


class TrainablePack(nn.Module):
    """One part of a pack that trains with the model, so its embeddings are computed in each pass.

    Args:
        weights: The side weights to train.
        subwords: Their input.
        first_slot: The slot of the part's first side id.
        logit_factor: What the model multiplies its logits by after the head.
        trains_head: Whether the model may generate these ids. If not, the side head's parameters
            become buffers, so that nothing can unfreeze them.
    """

    def __init__(
        self,
        weights: SideWeights,
        subwords: SubwordViews,
        first_slot: int,
        logit_factor: float,
        *,
        trains_head: bool,
    ) -> None:
        super().__init__()
        self.weights = weights
        self.subwords = subwords
        self.first_slot = first_slot
        self._logit_factor = logit_factor
        if not trains_head:
            _turn_head_into_buffers(weights)

    def put_embeddings(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        """Return `embeddings` (..., width) with this part's, wherever `slots` (...) are its own."""

        def look_up(forms: Tensor) -> Tensor:
            with torch.autocast(forms.device.type, enabled=False):
                own = self.weights.input_embeddings(self.subwords, forms.flatten())
            return own.view_as(embeddings)

        count = len(self.subwords)
        return with_side_embeddings(embeddings, slots - self.first_slot, look_up, count)

    def put_head(self, head: LinearHead) -> LinearHead:
        """Return `head`, which has an entry for each slot, with this part's entries put in."""
        with torch.autocast(head.weight.device.type, enabled=False):
            weight, bias = (each / self._logit_factor for each in self.weights.head(self.subwords))
        start, stop = self.first_slot, self.first_slot + len(self.subwords)
        return LinearHead(
            head.weight.slice_scatter(weight.to(head.weight), 0, start, stop),
            head.bias.slice_scatter(bias.to(head.bias), 0, start, stop),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model's device but not its dtype: in bf16, a bias of -10 would never move."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def _turn_head_into_buffers(weights: SideWeights) -> None:
    for name, parameter in list(weights.named_parameters()):
        if not name.startswith("inputs."):
            path, _, attribute = name.rpartition(".")
            owner = weights.get_submodule(path)
            delattr(owner, attribute)
            owner.register_buffer(attribute, parameter.detach())


def _cluster(points: Tensor, generator: torch.Generator) -> Tensor:
    """Group `points` (terms, width) by spherical k-means.

    Returns:
        (terms,) in int32. Clusters are numbered in the order in which they first appear.
    """
    points = (points - points.mean(0)).cpu()
    count = min(_MAX_CLUSTERS, 1 + len(points) // _TERMS_PER_CLUSTER)
    centroids = points[torch.randperm(len(points), generator=generator)[:count]]
    clusters = nearest_cluster(points, centroids, torch.arange(len(centroids)))
    for _ in range(_K_MEANS_ROUNDS):
        clusters = nearest_cluster(points, points, clusters)
    renumbered = {old: new for new, old in enumerate(dict.fromkeys(clusters.tolist()))}
    return torch.tensor([renumbered[old] for old in clusters.tolist()], dtype=torch.int32)


def nearest_cluster(points: Tensor, members: Tensor, clusters: Tensor) -> Tensor:
    """Return, for each point, the cluster whose centroid has the highest cosine with it.

    Args:
        points: (points, width) The points to assign.
        members: (members, width) The points that make up the clusters.
        clusters: (members,) The cluster of each member.

    Returns:
        (points,) in int32.
    """
    sums = members.new_zeros(int(clusters.max()) + 1, members.shape[1])
    centroids = functional.normalize(sums.index_add_(0, clusters, members))
    return (points @ centroids.T).argmax(1).int()
