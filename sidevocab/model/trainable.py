"""A pack that trains with the model, so that its rows are computed anew in each pass."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from sidevocab.model.pieces import Pieces
from sidevocab.model.weights import SideWeights


class TrainablePack(nn.Module):
    """Computes one part of a pack from its weights, in place of the router's stored rows.

    Args:
        weights: The side weights to train.
        pieces: The base tokens of each of the part's side ids.
        first_slot: Where its rows start in the router. A slot is a side id less the first one.
        logit_factor: What the model multiplies its logits by after the head.
        writes: Whether the model may generate these ids. If not, the output weights become
            buffers, where nothing can unfreeze them.
    """

    def __init__(
        self,
        weights: SideWeights,
        pieces: Pieces,
        first_slot: int,
        logit_factor: float,
        *,
        writes: bool,
    ) -> None:
        super().__init__()
        self.weights = weights
        self.pieces = pieces
        self.first_slot = first_slot
        self._logit_factor = logit_factor
        if not writes:
            _turn_head_into_buffers(weights)

    def read(self, slots: Tensor, rows: Tensor) -> Tensor:
        """Return `rows` (..., width) with this pack's input rows where `slots` (...) are its."""
        indexes = slots - self.first_slot
        # Every position is computed: a branch on the data would break DDP and compilation.
        nearest = indexes.clamp(0, len(self.pieces) - 1)
        with torch.autocast(slots.device.type, enabled=False):
            own_rows = self.weights.input_rows(self.pieces, nearest.flatten())
        is_own = (indexes == nearest).unsqueeze(-1)
        return torch.where(is_own, own_rows.view_as(rows).to(rows), rows)

    def write(self, rows: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the router's `rows` (slots, width) and `bias` (slots,) with this pack's put in."""
        with torch.autocast(rows.device.type, enabled=False):
            own_rows, own_bias = self.weights.head(self.pieces)
            own_rows, own_bias = own_rows / self._logit_factor, own_bias / self._logit_factor
        start, stop = self.first_slot, self.first_slot + len(self.pieces)
        return (
            rows.slice_scatter(own_rows.to(rows), 0, start, stop),
            bias.slice_scatter(own_bias.to(bias), 0, start, stop),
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
