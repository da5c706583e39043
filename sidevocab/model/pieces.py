"""What the adapter sees of a form: the base embeddings of its pieces.

A form is one way in which the base spells a term, and its pieces are the base tokens of that
spelling. An id that carries a meaning has its run of the meaning's tokens in their place. Forms
differ in length, so each is summarised by the same five vectors, its `VIEWS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.model.rows import NO_ANCHOR
from sidevocab.terms import (
    Form,
    Term,
    count_embeddings,
    embedding_indices,
    has_base_rows,
    has_unknown,
)

VIEWS = ("first", "second", "next to last", "last", "mean")

# Weights on the views, for the initialisers "weighted_pieces" and "pieces".
WEIGHTED_MIX = (0.25, 0, 0, 0.5, 0.25)
PLAIN_MIX = (0, 0, 0, 0, 1)
LAST_MIX = (0, 0, 0, 1, 0)

Embed = Callable[[Tensor], Tensor]
"""Looks base ids up in the input embedding: (ids,) -> (ids, width)."""

T = TypeVar("T")


def end_views(pieces: Sequence[T]) -> tuple[T, ...]:
    """Return the first, second, next to last and last piece. A lone piece is all four."""
    return pieces[0], pieces[:2][-1], pieces[-2:][0], pieces[-1]


@dataclass(frozen=True)
class Start:
    """The initial input rows: a mix of each form's views, interpolated towards its term's seed.

    Attributes:
        seeds: (seeded terms, width), an initialiser's row for each term whose share isn't 0.
        shares: (terms,), from 0 for a term's pieces alone, to 1 for its seed alone.
        mix: The weight of each of the `VIEWS`.
    """

    seeds: Tensor
    shares: Tensor
    mix: Sequence[float] = WEIGHTED_MIX


class Pieces(nn.Module):
    """The views of every form of some terms, in side id order. Nothing in it is trained or saved.

    Args:
        terms: The terms, with their forms.
        embed: Gives the base's input rows, less their mean.
        start: The seeds that the views are interpolated towards.
        anchored: Whether a form's logit starts from that of its first piece.

    Attributes:
        terms: (forms,), the index of each form's term.
        table_rows: (forms,), the index of each form's embedding in the side table.
        anchors: (forms,), the base id whose logit each form's starts from, or `NO_ANCHOR`.
        stand_ins: (forms,), the base id that stands for each form in the model's other tables.
    """

    def __init__(
        self, terms: Sequence[Term], embed: Embed, start: Start, *, anchored: bool
    ) -> None:
        super().__init__()
        known_ids = [_known_ids(pieces) for term in terms for pieces in _pieces_by_form(term)]
        used_ids = sorted({token_id for ids in known_ids for token_id in ids})
        # Row 0 is the table's mean. It stands for a form of which the base knows no piece.
        rows = _with_zero_row(embed(torch.tensor(used_ids, dtype=torch.long)))
        row_of = {token_id: row for row, token_id in enumerate(used_ids, start=1)}
        form_rows = [[row_of[token_id] for token_id in ids] or [0] for ids in known_ids]

        def indices(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=rows.device)

        lengths = indices([len(run) for run in form_rows])
        flat_rows = indices([row for run in form_rows for row in run])
        means = functional.embedding_bag(flat_rows, rows, offsets=lengths.cumsum(0) - lengths)
        self._rows = _buffer(rows)
        self._ends = _buffer(indices([end_views(run) for run in form_rows]))
        self._means = _buffer(means)

        owners = [index for index, term in enumerate(terms) for _ in term.forms]
        anchors = [_anchor(term, form, anchored) for term in terms for form in term.forms]
        self.stand_ins = _buffer(indices([ids[-1] if ids else 0 for ids in known_ids]))
        self.terms = _buffer(indices(owners))
        counts = indices([count_embeddings(term) for term in terms])
        within = indices([index for term in terms for index in embedding_indices(term)])
        self.table_rows = _buffer((counts.cumsum(0) - counts)[self.terms] + within)
        self.anchors = _buffer(indices(anchors))

        # A term without a seed points at the seed before it, or at row 0, with a share of 0.
        shares = start.shares.to(rows)
        self._seeds = _buffer(_with_zero_row(start.seeds.to(rows)))
        self._seed_rows = _buffer((shares > 0).cumsum(0)[self.terms])
        self._shares = _buffer(shares[self.terms])

    def __len__(self) -> int:
        return len(self.terms)

    def views(self, forms: Tensor) -> Tensor:
        """Return the views of the forms at these indices: (forms,) -> (forms, views, width)."""
        ends = self._rows[self._ends[forms]]
        means = rearrange(self._means[forms], "forms width -> forms 1 width")
        views = torch.cat([ends, means], dim=1)
        if len(self._seeds) == 1:  # No term has a seed.
            return views
        seeds = rearrange(self._seeds[self._seed_rows[forms]], "forms width -> forms 1 width")
        return views.lerp(seeds, rearrange(self._shares[forms], "forms -> forms 1 1"))

    def by_term(self) -> Tensor:
        """Return the mean view of each term's first form: (terms, width)."""
        begins_term = self.terms.diff(prepend=self.terms[:1] - 1) != 0
        seeds = self._seeds[self._seed_rows[begins_term]]
        shares = rearrange(self._shares[begins_term], "terms -> terms 1")
        return self._means[begins_term].lerp(seeds, shares)


def _pieces_by_form(term: Term) -> Sequence[Form]:
    return [term.meaning[i] for i in embedding_indices(term)] if term.meaning else term.forms


def _known_ids(form: Form) -> list[int]:
    return [piece for piece in form if isinstance(piece, int)]


def _anchor(term: Term, form: Form, anchored: bool) -> int:
    # An erased term has empty forms, and a control token doesn't compete with its spelling.
    competes = anchored and form and not (term.control or has_unknown(form))
    return int(form[0]) if competes or has_base_rows(term) else NO_ANCHOR


def _with_zero_row(rows: Tensor) -> Tensor:
    return functional.pad(rows, (0, 0, 1, 0))


def _buffer(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor, persistent=False)
