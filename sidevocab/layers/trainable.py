"""A pack that trains with the model: its rows are worked out anew in each pass."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from sidevocab.layers.pieces import Pieces
from sidevocab.layers.weights import SideWeights


class TrainablePack(nn.Module):
    """Owns the router's rows from `first_slot` on. The model scales its logits by `factor`.

    Unless it `writes`, its head is kept in buffers, where nothing can unfreeze it.
    """

    def __init__(
        self, weights: SideWeights, pieces: Pieces, first_slot: int, factor: float, *, writes: bool
    ) -> None:
        super().__init__()
        self.weights, self.pieces = weights, pieces
        self._first_slot, self._factor = first_slot, factor
        for name, parameter in list(weights.named_parameters()):
            if not (writes or name.startswith("inputs.")):
                path, _, attribute = name.rpartition(".")
                owner = weights.get_submodule(path)
                delattr(owner, attribute)
                owner.register_buffer(attribute, parameter.detach())

    def read(self, slots: Tensor, rows: Tensor) -> Tensor:
        """(...), (..., width): put this pack's input rows where `slots` are its own."""
        forms = slots - self._first_slot
        # Every position is worked out: a branch on the data would break DDP and compilation.
        nearest = forms.clamp(0, len(self.pieces) - 1)
        with torch.autocast(slots.device.type, enabled=False):
            own = self.weights.input_rows(self.pieces, nearest.flatten())
        return torch.where((forms == nearest).unsqueeze(-1), own.view_as(rows).to(rows), rows)

    def write(self, rows: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The router's head, with this pack's rows and biases in their places."""
        with torch.autocast(rows.device.type, enabled=False):
            own_rows, own_bias = (each / self._factor for each in self.weights.head(self.pieces))
        start, stop = self._first_slot, self._first_slot + len(self.pieces)
        return (
            rows.slice_scatter(own_rows.to(rows), 0, start, stop),
            bias.slice_scatter(own_bias.to(bias), 0, start, stop),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model's device but not its dtype: in bf16, a bias of -10 would never move."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)
