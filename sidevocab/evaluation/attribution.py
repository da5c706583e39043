"""Sharing out a pack's extra loss among the uses of its terms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The tokens whose loss is attributed to a term, as offsets from it, in order of precedence.
CAUSAL_OFFSETS = (0, 1, 2, 3, 4)
MASKED_OFFSETS = (1, -1)
NO_TERM = -1


class TermUse(NamedTuple):
    """One use of a term, and how much more the pack lost than the base at and near it."""

    token_id: int
    cost: float


def owners_of(is_term: Tensor, offsets: Sequence[int]) -> Tensor:
    """Return, for each token, the position of the term that owns its loss, or `NO_TERM`."""
    owners = torch.full((len(is_term),), NO_TERM)
    term_positions = is_term.nonzero().flatten()
    for offset in reversed(offsets):
        owned = term_positions + offset
        is_inside = (owned >= 0) & (owned < len(owners))
        owners[owned[is_inside]] = term_positions[is_inside]
    return owners


def uses_by_owner(ids: Tensor, extra_loss: Tensor, owners: Tensor) -> list[TermUse]:
    """Sum the pack's extra loss over the tokens that each term owns. All are (length,)."""
    is_owned = owners != NO_TERM
    costs = torch.zeros(len(ids)).index_add_(0, owners[is_owned], extra_loss[is_owned])
    return [
        TermUse(int(ids[position]), float(costs[position]))
        for position in owners[is_owned].unique()
    ]


def uses_alike(side_ids: Sequence[int], extra_loss: float) -> list[TermUse]:
    """Share a whole text's extra loss equally among the terms in it."""
    return [TermUse(token_id, extra_loss / len(side_ids)) for token_id in side_ids]
