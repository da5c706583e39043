"""The pointer: a tiny network that shares probability among terms, their pieces and the context.

The forward pass may not change base logits. So it counts a term twice, whole and as its first
piece, it copies merged text poorly, and it offers terms in text that has left the domain. The
pointer corrects these, as a logits processor.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.model.context import FEATURE_COUNT, ROUTE_COUNT, Candidates, Context
from sidevocab.model.term_table import TermTable

_WIDTH = 48
_GAIN = 3.0  # A few hundred steps must be able to move a route by several nats.
_MAX_SHIFT = 20.0


class Pointer(NamedTuple):
    """An MLP from a candidate's features to a shift of each of its routes.

    Each matrix has its bias as the last column. With zeros, the routes' fixed rule stands.
    """

    hidden: Tensor
    output: Tensor

    @classmethod
    def zeros(cls) -> "Pointer":
        """Return a pointer that hasn't been trained."""
        return cls(torch.zeros(_WIDTH, FEATURE_COUNT + 1), torch.zeros(ROUTE_COUNT, _WIDTH + 1))

    def predict(self, context: Context, positions: Tensor, log_probs: Tensor) -> Tensor:
        """Return what `generate` draws from. The arguments are as for `Context.candidates`."""
        corrected = self.correct(context.candidates(positions, log_probs), log_probs, context.table)
        return context.keep_words_whole(positions, corrected)

    def correct(self, candidates: Candidates, log_probs: Tensor, table: TermTable) -> Tensor:
        """Return `log_probs` (queries, vocabulary) with the candidates and terms weighed anew."""
        new, term_shift, total = self._weigh(candidates)
        # Where an id stands twice, both places must write the value of the first.
        is_same = candidates.ids[:, :, None] == candidates.ids[:, None, :]
        new = new.gather(1, is_same.byte().argmax(2))
        shifts = term_shift[:, None].expand(-1, len(table.written_ids))
        shifted = log_probs.index_add(1, table.written_ids, shifts)
        return shifted.scatter_(1, candidates.ids, new).sub_(total[:, None])

    def nll(
        self, candidates: Candidates, targets: Tensor, log_probs: Tensor, is_term: Tensor
    ) -> Tensor:
        """Return the loss that `correct` leaves on `targets`, of which the rest are properties."""
        new, term_shift, total = self._weigh(candidates)
        is_target = (candidates.ids == targets[:, None]) & candidates.is_active
        corrected = new.masked_fill(~is_target, 0).sum(1)
        return total - corrected.where(is_target.any(1), log_probs + term_shift * is_term)

    def _weigh(self, candidates: Candidates) -> tuple[Tensor, Tensor, Tensor]:
        """Return logs: of each candidate's new mass, the factor on other terms, and the new total.

        They are (queries, candidates), (queries,) and (queries,).
        """
        is_active, old = candidates.is_active, candidates.log_probs
        activations = functional.gelu(_affine(candidates.features.float(), self.hidden))
        shifts = (_GAIN * _affine(activations, self.output)).clamp(-_MAX_SHIFT, _MAX_SHIFT)
        # The floor keeps gradients finite where no route is open.
        routes, term_shift = candidates.routes.clamp(min=-1e4), shifts[:, -1, 0]
        new = (routes + shifts[:, :-1]).logsumexp(2).where(is_active, old)
        untouched = (1 - (old.exp() * is_active).sum(1) - candidates.other_terms).clamp(min=0)
        total = (
            untouched + candidates.other_terms * term_shift.exp() + (new.exp() * is_active).sum(1)
        )
        return new, term_shift, total.clamp(min=1e-30).log()


def _affine(values: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(values, matrix[:, :-1], matrix[:, -1])
