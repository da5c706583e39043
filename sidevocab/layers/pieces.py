"""What the adapter sees of a form: the base embeddings of its pieces."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.layers.rows import NO_ANCHOR
from sidevocab.terms import Term

VIEWS = ("first", "second", "next to last", "last", "mean")


class Pieces(nn.Module):
    """The forms of `terms`, in side id order. `embed` maps base ids to their input rows."""

    def __init__(
        self, terms: Sequence[Term], embed: Callable[[Tensor], Tensor], *, anchored: bool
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

        self._ends = indices([(run[0], run[:2][-1], run[-2:][0], run[-1]) for run in runs])
        lengths = indices([len(run) for run in runs])
        means = functional.embedding_bag(
            indices([row for run in runs for row in run]), rows, lengths.cumsum(0) - lengths
        )
        self._means = nn.Buffer(means, persistent=False)
        self.stand_ins = indices([pieces[-1] if pieces else 0 for pieces in known])
        self.terms = indices([index for index, _, _ in forms])
        self.anchors = indices(
            [
                form[0] if anchored and not term.control and len(pieces) == len(form) else NO_ANCHOR
                for (_, term, form), pieces in zip(forms, known, strict=True)
            ]
        )

    def __len__(self) -> int:
        return len(self.terms)

    def views(self, forms: Tensor) -> Tensor:
        """(forms,) -> (forms, views, width)"""
        return torch.cat([self._rows[self._ends[forms]], self._means[forms, None]], dim=1)
