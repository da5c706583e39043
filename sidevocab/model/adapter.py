"""The side table and the MLP adapter, which compute a term's embedding from its subwords.

A form is one sequence of subwords that spells a term, and has one side id. The adapter can't take a
sequence, so each form is summarised by five vectors, its `VIEWS`. For an id that carries a meaning,
its share of the definition's tokens takes the place of the subwords.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.config import Table
from sidevocab.model.head import NO_ANCHOR
from sidevocab.terms import (
    Form,
    Term,
    count_embeddings,
    embedding_indices,
    has_unknown,
    is_base_token,
)

T = TypeVar("T")

Embed = Callable[[Tensor], Tensor]
"""Looks base ids up in the input embedding: (ids,) -> (ids, width)."""

VIEWS = "first", "second", "next to last", "last", "mean"

# Weights on the views, which give an initial embedding.
WEIGHTED_MIX = 0.25, 0, 0, 0.5, 0.25
PLAIN_MIX = 0, 0, 0, 0, 1
LAST_MIX = 0, 0, 0, 1, 0

COMPACT_ADAPTER_WIDTH = 4  # It only has to tell one term's forms apart.
COMPACT_TABLE_GAIN = 16  # So that an optimiser step moves it about as far as a plain embedding.

_ADAPTER_WIDTH = 128
_CONTRAST_RANK = 512
_OFFSET_WIDTH = 8  # Of a term's offset from the table entry of its cluster.


def end_views(subwords: Sequence[T]) -> tuple[T, ...]:
    """Return the first, second, next to last and last subword. A lone subword is all four."""
    return subwords[0], subwords[:2][-1], subwords[-2:][0], subwords[-1]


@dataclass(frozen=True)
class InitialEmbeddings:
    """The initial input embeddings: a mix of each form's views, interpolated towards a seed.

    A seed is an embedding from an initialiser that doesn't use the term's subwords.

    Attributes:
        seeds: (seeded terms, width) The seed of each term whose share isn't 0.
        shares: (terms,) From 0 for a term's subwords alone, to 1 for its seed alone.
        mix: The weight of each of the `VIEWS`.
    """

    seeds: Tensor
    shares: Tensor
    mix: Sequence[float] = WEIGHTED_MIX


class SubwordViews(nn.Module):
    """The adapter's input for every form of some terms, in the order of their side ids.

    Nothing in it is trained or saved.

    Args:
        terms: The terms, with their forms.
        embed: Gives the base's input embeddings, less their mean.
        initial: The seeds that the views are interpolated towards.
        anchored: Whether a form's logit is added to that of its first subword.

    Attributes:
        terms: (forms,) The index of each form's term.
        table_indices: (forms,) The index of each form's entry in the input side table.
        anchors: (forms,) As in `SideEmbeddings`.
        stand_ins: (forms,) As in `SideEmbeddings`. Each is the form's last subword.
    """

    def __init__(
        self, terms: Sequence[Term], embed: Embed, initial: InitialEmbeddings, *, anchored: bool
    ) -> None:
        super().__init__()
        subwords = [ids for term in terms for ids in _known_subwords(term)]
        used_ids = sorted({token_id for ids in subwords for token_id in ids})
        # Index 0 is the mean embedding, for a form of which the base knows no subword.
        embeddings = _after_zeros(embed(torch.tensor(used_ids, dtype=torch.long)))
        index_of = {token_id: index for index, token_id in enumerate(used_ids, start=1)}
        runs = [[index_of[token_id] for token_id in ids] or [0] for ids in subwords]

        def indices(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=embeddings.device)

        lengths, flat = indices([len(run) for run in runs]), [i for run in runs for i in run]
        means = functional.embedding_bag(indices(flat), embeddings, lengths.cumsum(0) - lengths)
        self._embeddings = _buffer(embeddings)
        self._ends = _buffer(indices([end_views(run) for run in runs]))
        self._means = _buffer(means)

        self.terms = _buffer(indices([i for i, term in enumerate(terms) for _ in term.forms]))
        counts = indices([count_embeddings(term) for term in terms])
        within = indices([index for term in terms for index in embedding_indices(term)])
        self.table_indices = _buffer((counts.cumsum(0) - counts)[self.terms] + within)
        anchors = [_anchor(term, form, anchored) for term in terms for form in term.forms]
        self.anchors = _buffer(indices(anchors))
        self.stand_ins = _buffer(indices([ids[-1] if ids else 0 for ids in subwords]))

        # A term without a seed points at the seed before it, or at the zeros, with a share of 0.
        shares = initial.shares.to(embeddings)
        self._seeds = _buffer(_after_zeros(initial.seeds.to(embeddings)))
        self._seed_indices = _buffer((shares > 0).cumsum(0)[self.terms])
        self._shares = _buffer(shares[self.terms])

    def __len__(self) -> int:
        return len(self.terms)

    def at(self, forms: Tensor) -> Tensor:
        """Return the views of the forms at these indices: (forms,) -> (forms, views, width)."""
        views = torch.cat([self._embeddings[self._ends[forms]], self._means[forms, None]], dim=1)
        if len(self._seeds) == 1:  # No term has a seed.
            return views
        seeds = self._seeds[self._seed_indices[forms]]
        return views.lerp(seeds[:, None], self._shares[forms, None, None])

    def by_term(self) -> Tensor:
        """Return the mean view of each term's first form: (terms, width)."""
        is_first = self.terms.diff(prepend=self.terms[:1] - 1) != 0
        seeds = self._seeds[self._seed_indices[is_first]]
        return self._means[is_first].lerp(seeds, self._shares[is_first, None])


class Projection(nn.Module):
    """A linear layer that is initialised to zero.

    It isn't an `nn.Linear`, which peft's "all-linear" and quantisers would take for the model's.
    """

    def __init__(self, in_width: int, out_width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_width, in_width))
        self.bias = nn.Parameter(torch.zeros(out_width)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


class Contrast(nn.Module):
    """A low-rank linear map of a form's first subword less its last, initialised to zero.

    The model should continue from a term as from its last subword, and yet copy it by its first.
    It reads other directions for each, so this map can add the first subword along those alone.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        rank = min(width, _CONTRAST_RANK)
        self.down = Projection(width, rank, bias=False)
        self.up = Projection(rank, width, bias=False)

    def forward(self, views: Tensor) -> Tensor:
        first, last = (views[:, VIEWS.index(name)] for name in ("first", "last"))
        return self.up(self.down(first - last))


class EmbeddingNetwork(nn.Module):
    """Computes embeddings: a mix of a form's views, plus an MLP over them, plus a table entry.

    All terms share the MLP (the adapter), so rare terms learn from frequent ones, and the side
    table can be narrow.

    Args:
        terms: The number of entries in the table.
        clusters: The number of clusters, which is 0 unless `table` is "clusters".
        table: The kind of table.
        width: The width of a view, which is that of the base's embedding.
        table_width: The width of a table entry, before it is projected to `out_width`.
        out_width: The width of the result.
        compact: Whether the table has the full width and the adapter is narrow. For a few terms,
            that takes far fewer weights.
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
        out_width: int,
        *,
        compact: bool = False,
        adapter_width: int | None = None,
    ) -> None:
        super().__init__()
        self.is_compact = compact
        # Views can't be mixed into an embedding of another width, as RemBERT's head has.
        self.mix = nn.Parameter(torch.zeros(len(VIEWS), width if width == out_width else 0))
        adapter_width = adapter_width or (COMPACT_ADAPTER_WIDTH if compact else _ADAPTER_WIDTH)
        self.adapter_in = Projection(len(VIEWS) * width, adapter_width)
        self.adapter_out = Projection(adapter_width, out_width)
        entry_width = {
            "full": out_width if compact else table_width,
            "clusters": _OFFSET_WIDTH,
            "none": 0,
        }[table]
        self.table = nn.Parameter(torch.zeros(terms, entry_width)) if entry_width else None
        self.cluster_table = nn.Parameter(torch.zeros(clusters, table_width)) if clusters else None
        is_projected = entry_width and not compact
        self.table_out = Projection(table_width, out_width, bias=False) if is_projected else None
        self.contrast: Contrast | None = None

    @property
    def tables(self) -> list[nn.Parameter]:
        """The term table and the cluster table, as far as this network has them."""
        return [table for table in (self.table, self.cluster_table) if table is not None]

    @property
    def table_projection(self) -> list[nn.Parameter]:
        """The weight that projects a table entry to the full width, if there is one."""
        return [self.table_out.weight] if self.table_out else []

    @torch.no_grad()
    def draw(self, generator: torch.Generator) -> None:
        """Initialise one factor of each path at random. As in LoRA, the other stays zero."""
        bound = self.adapter_in.weight.shape[1] ** -0.5
        for parameter in self.adapter_in.parameters():
            parameter.uniform_(-bound, bound, generator=generator)
        for weight in self.table_projection:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
        if self.contrast:
            nn.init.orthogonal_(self.contrast.down.weight, generator=generator)

    @torch.no_grad()
    def copy_from(self, other: "EmbeddingNetwork", scale: Tensor) -> None:
        """Give the output of `other`, times `scale` (out width,). Its tables may be narrower."""
        self.mix.copy_(other.mix * scale)
        self.adapter_in.load_state_dict(other.adapter_in.state_dict())
        for name, value in other.adapter_out.named_parameters():
            scaled = einsum(value, scale, "out ..., out -> out ...")
            self.adapter_out.get_parameter(name).copy_(scaled)
        for own, table in zip(self.tables, other.tables, strict=True):
            own.zero_()[:, : table.shape[1]] = table * scale if self.is_compact else table
        for own, weight in zip(self.table_projection, other.table_projection, strict=True):
            own[:, : weight.shape[1]] = weight * scale[:, None]

    def forward(self, views: Tensor, terms: Tensor, clusters: Tensor) -> Tensor:
        """Return an embedding for each form.

        Args:
            views: (forms, views, width) From `SubwordViews.at`.
            terms: (forms,) The index of each form's entry in the table.
            clusters: (forms,) The cluster of each form's term.

        Returns:
            (forms, out width)
        """
        features = rearrange(views, "forms views width -> forms (views width)")
        embeddings = self.adapter_out(functional.gelu(self.adapter_in(features)))
        if self.mix.numel():
            weighted = views * self.mix.to(views)
            embeddings = embeddings + reduce(weighted, "forms views width -> forms width", "sum")
        if self.contrast:
            embeddings = embeddings + self.contrast(views)
        if self.table is None:
            return embeddings
        entries = functional.embedding(terms, self.table)
        if self.table_out is None:
            return embeddings + COMPACT_TABLE_GAIN * entries
        if self.cluster_table is not None:
            shared = functional.embedding(clusters, self.cluster_table)
            entries = shared + functional.pad(entries, (0, shared.shape[1] - entries.shape[1]))
        return embeddings + self.table_out(entries)


def _known_subwords(term: Term) -> list[list[int]]:
    """Return the base ids of each form, without the characters that the base lacks."""
    forms = [term.meaning[i] for i in embedding_indices(term)] if term.meaning else term.forms
    return [[subword for subword in form if isinstance(subword, int)] for form in forms]


def _anchor(term: Term, form: Form, anchored: bool) -> int:
    # An erased term has empty forms, and a control token is no alternative to its own spelling.
    has_anchor = anchored and form and not (term.control or has_unknown(form))
    return int(form[0]) if has_anchor or is_base_token(term) else NO_ANCHOR


def _after_zeros(embeddings: Tensor) -> Tensor:
    return functional.pad(embeddings, (0, 0, 1, 0))


def _buffer(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor, persistent=False)
