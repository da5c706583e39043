"""What the adapter sees of a form: the base embeddings of its pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.layers.rows import NO_ANCHOR
from sidevocab.terms import Term

VIEWS = ("first", "second", "next to last", "last", "mean")
WEIGHTED_MIX = (0.25, 0, 0, 0.5, 0.25)
PLAIN_MIX = (0, 0, 0, 0, 1)


T = TypeVar("T")


def end_views(run: Sequence[T]) -> tuple[T, ...]:
    """All `VIEWS` but the mean."""
    return run[0], run[:2][-1], run[-2:][0], run[-1]


@dataclass(frozen=True)
class Start:
    """Where input rows start: at a `mix` of each form's views, drawn towards its term's seed."""

    seeds: Tensor
    """A row for each term that has a share, in order."""
    shares: Tensor
    """By term: from 0, for its pieces alone, to 1, for its seed alone."""
    mix: Sequence[float] = WEIGHTED_MIX


class Pieces(nn.Module):
    """The forms of `terms`, in side id order. `embed` maps base ids to their input rows."""

    def __init__(
        self,
        terms: Sequence[Term],
        embed: Callable[[Tensor], Tensor],
        start: Start,
        *,
        anchored: bool,
    ) -> None:
        super().__init__()
        forms = [(index, term, form) for index, term in enumerate(terms) for form in term.forms]
        known = [[piece for piece in form if isinstance(piece, int)] for _, _, form in forms]
        # Row 0 is the table's mean. It stands for a form of which the base knows no piece.
        vocabulary = sorted({piece for pieces in known for piece in pieces})
        row_of = {piece: row for row, piece in enumerate(vocabulary, start=1)}
        runs = [[row_of[piece] for piece in pieces] or [0] for pieces in known]
        rows = functional.pad(embed(torch.tensor(vocabulary, dtype=torch.long)), (0, 0, 1, 0))
        self._rows = nn.Buffer(rows, persistent=False)

        def indices(values: Sequence[object]) -> Tensor:
            tensor = torch.tensor(values, dtype=torch.long, device=rows.device)
            return nn.Buffer(tensor, persistent=False)

        self._ends = indices(list(map(end_views, runs)))
        lengths = indices([len(run) for run in runs])
        means = functional.embedding_bag(
            indices([row for run in runs for row in run]), rows, lengths.cumsum(0) - lengths
        )
        self._means = nn.Buffer(means, persistent=False)
        self.stand_ins = indices([pieces[-1] if pieces else 0 for pieces in known])
        self.terms = indices([index for index, _, _ in forms])
        self.anchors = indices(
            [
                form[0]
                if anchored and not term.control and 0 < len(pieces) == len(form)
                else NO_ANCHOR
                for (_, term, form), pieces in zip(forms, known, strict=True)
            ]
        )
        shares = start.shares.to(rows)
        self._seeds = nn.Buffer(
            functional.pad(start.seeds.to(rows), (0, 0, 1, 0)), persistent=False
        )
        self._seed_rows = nn.Buffer((shares > 0).cumsum(0)[self.terms], persistent=False)
        self._shares = nn.Buffer(shares[self.terms], persistent=False)

    def __len__(self) -> int:
        return len(self.terms)

    def views(self, forms: Tensor) -> Tensor:
        """(forms,) -> (forms, views, width)"""
        views = torch.cat([self._rows[self._ends[forms]], self._means[forms, None]], dim=1)
        if len(self._seeds) == 1:
            return views
        seeds = self._seeds[self._seed_rows[forms], None]
        return views.lerp(seeds, self._shares[forms, None, None])

    def by_term(self) -> Tensor:
        """(terms, width): the mean view of each term's first form."""
        firsts = self.terms.diff(prepend=self.terms[:1] - 1).nonzero()[:, 0]
        seeds = self._seeds[self._seed_rows[firsts]]
        return self._means[firsts].lerp(seeds, self._shares[firsts, None])
