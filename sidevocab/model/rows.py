"""The plain rows that a pack is folded into for inference, and the formula for side logits."""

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
    """Everything that inference needs for some side ids.

    Attributes:
        inputs: (side ids, width), the input embeddings.
        outputs: (side ids, head width), the rows of the side head.
        bias: (side ids,), the bias of the side head.
        anchors: (side ids,), the base id whose logit each side logit starts from, or `NO_ANCHOR`.
        stand_ins: (side ids,), the base id to look up in tables other than the embedding.
    """

    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    stand_ins: Tensor

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        """Concatenate `parts` along the side ids."""
        return cls(
            inputs=torch.cat([part.inputs for part in parts]),
            outputs=torch.cat([part.outputs for part in parts]),
            bias=torch.cat([part.bias for part in parts]),
            anchors=torch.cat([part.anchors for part in parts]),
            stand_ins=torch.cat([part.stand_ins for part in parts]),
        )

    def fit_in(self, dtype: torch.dtype) -> bool:
        """Return whether every value is a number that stays finite when it is cast to `dtype`."""
        limit = torch.finfo(dtype).max
        tensors = [tensor for tensor in (self.inputs, self.outputs, self.bias) if tensor.numel()]
        return all(tensor.min() > -limit and tensor.max() < limit for tensor in tensors)

    def for_head(self, width: int, factor: float) -> "Rows":
        """Return these rows, adapted to one output head.

        Args:
            width: The head's input width, or 0 if the model has no head.
            factor: What the model multiplies the head's logits by.
        """
        return replace(self, outputs=self.outputs[:, :width] / factor, bias=self.bias / factor)


@dataclass(frozen=True)
class LinearHead:
    """An output head as plain tensors: `weight` is (ids, width), and `bias` is (ids,)."""

    weight: Tensor
    bias: Tensor

    def at(self, ids: Tensor) -> "LinearHead":
        """Return the rows and biases of `ids`, in fp32. `NO_ANCHOR` gives their mean."""
        is_mean = ids == NO_ANCHOR
        mean_row, mean_bias = self._means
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

    Args:
        base: The base's head.
        own: The side ids' own rows and biases.
        anchors: (side ids,), the base id that each starts from.
        center: (width,). If given, both `own` and the result take the hidden state less this.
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
