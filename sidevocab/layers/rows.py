"""A pack as it is run: plain rows, one for each side id."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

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


@dataclass(frozen=True)
class LinearHead:
    """An output head as plain tensors: `weight` is (ids, width), and `bias` is (ids,)."""

    weight: Tensor
    bias: Tensor

    def at(self, ids: Tensor) -> "LinearHead":
        """Return the rows and biases of `ids`, in fp32. `NO_ANCHOR` gives their mean."""
        is_mean, (mean_row, mean_bias) = ids == NO_ANCHOR, self._means
        return LinearHead(
            torch.where(is_mean[:, None], mean_row, self.weight[ids].float()),
            torch.where(is_mean, mean_bias, self.bias[ids].float()),
        )

    @cached_property
    def _means(self) -> tuple[Tensor, Tensor]:
        return self.weight.mean(0, dtype=torch.float32), self.bias.mean(dtype=torch.float32)


def side_logits(
    hidden: Tensor, base_logits: Tensor, own: LinearHead, anchors: Tensor, *, any_free: bool = True
) -> Tensor:
    """Return the side logits: each is its anchor's logit, plus its own row's, plus its bias.

    Args:
        hidden: (..., width), the input of the base's head.
        base_logits: (..., base ids), its output.
        own: The side ids' own rows and biases.
        anchors: (side ids,), the base id that each starts from.
        any_free: False if no anchor is `NO_ANCHOR`, which spares a mean over the base logits.

    Returns:
        (..., side ids)
    """
    logits = functional.linear(hidden, own.weight, own.bias).to(base_logits)
    return logits + at_anchors(base_logits, anchors.to(base_logits.device), any_free=any_free)


def fold_anchors(
    base: LinearHead, own: LinearHead, anchors: Tensor, center: Tensor | None = None
) -> LinearHead:
    """Return one plain head that gives what `side_logits` does, which is linear in the state.

    With a `center`, both `own` and the result are for states from which it has been subtracted.
    """
    anchor = base.at(anchors)
    bias = anchor.bias if center is None else anchor.bias + anchor.weight @ center
    return LinearHead(anchor.weight + own.weight, bias + own.bias)


def at_anchors(base_values: Tensor, anchors: Tensor, *, any_free: bool = True) -> Tensor:
    """Pick each side id's anchor out of `base_values`: (..., base ids) -> (..., side ids)."""
    values = base_values.index_select(-1, anchors.clamp(min=0))
    if not any_free:
        return values
    return torch.where(anchors == NO_ANCHOR, base_values.mean(-1, keepdim=True), values)
