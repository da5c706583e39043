"""A pack as it is run: plain rows, one for each side id."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

NO_ANCHOR = -1
"""Marks a row with no useful first piece. Its logit starts from the mean base logit."""


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    """The base id whose logit each side logit starts from, or `NO_ANCHOR`."""
    stand_ins: Tensor
    """The base id for each, in tables other than the embedding."""

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def fit_in(self, dtype: torch.dtype) -> bool:
        values = (each for each in (self.inputs, self.outputs, self.bias) if each.numel())
        return all(
            torch.stack(each.aminmax()).abs().max() < torch.finfo(dtype).max for each in values
        )

    def for_head(self, width: int, factor: float) -> "Rows":
        """For a head whose logits the model multiplies by `factor`. A missing head has width 0."""
        return replace(self, outputs=self.outputs[:, :width] / factor, bias=self.bias / factor)


def at_anchors(base_values: Tensor, anchors: Tensor, *, any_free: bool = True) -> Tensor:
    """(..., base ids), (side ids,) -> (..., side ids): what each side logit starts from."""
    values = base_values.index_select(-1, anchors.clamp(min=0))
    if not any_free:
        return values
    return torch.where(anchors == NO_ANCHOR, base_values.mean(-1, keepdim=True), values)
