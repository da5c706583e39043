"""A window with masks in it, as the pack reads it and as the base does."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Cloze:
    """Each tensor but `spelled` has an entry for each of the pack's tokens."""

    answers: Tensor
    is_masked: Tensor
    ids: Tensor
    spelled: Tensor
    """The same text in base ids. A masked term is one mask here too."""
    lengths: Tensor
    """How many of `spelled` each token stands for."""

    def __len__(self) -> int:
        return len(self.spelled)

    def by_token(self, spelled_states: Tensor) -> Tensor:
        """(spelled, width) -> (tokens, width): a term gets the mean of its pieces' states."""
        owners = torch.arange(len(self.lengths)).repeat_interleave(self.lengths)
        shares = functional.one_hot(owners).T / self.lengths[:, None]
        return shares.to(spelled_states) @ spelled_states


def near(flags: Tensor, reach: int) -> Tensor:
    """Whether each position is at most `reach` from one that is flagged."""
    return functional.pad(flags, (reach, reach)).unfold(0, 2 * reach + 1, 1).any(1)
