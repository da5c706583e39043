"""The plain tensors that inference uses, and the pure functions that embed and score side ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

NO_ANCHOR = -1
"""The anchor of a side id with no useful first subword. It stands for the mean base logit."""


@dataclass(frozen=True)
class SideEmbeddings:
    """The embeddings of some side ids, and all else that inference needs for them.

    Attributes:
        inputs: (side ids, width) The input embeddings.
        outputs: (side ids, head width) The output embeddings, which are the side head's weight.
        bias: (side ids,) The side head's bias.
        anchors: (side ids,) The base id whose logit each side logit is added to, or `NO_ANCHOR`.
        stand_ins: (side ids,) The base id to look up in tables other than the embedding.
    """

    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    stand_ins: Tensor

    @classmethod
    def join(cls, parts: Sequence["SideEmbeddings"]) -> "SideEmbeddings":
        """Concatenate `parts` along the side ids."""
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def fit_in(self, dtype: torch.dtype) -> bool:
        """Return whether every value is a number that stays finite when it is cast to `dtype`."""
        limit = torch.finfo(dtype).max
        tensors = [tensor for tensor in (self.inputs, self.outputs, self.bias) if tensor.numel()]
        return all(tensor.min() > -limit and tensor.max() < limit for tensor in tensors)

    def for_head(self, width: int, factor: float) -> "SideEmbeddings":
        """Adapt the side head to one model.

        Args:
            width: The input width of the model's head, or 0 if it has none.
            factor: What the model multiplies the head's logits by.
        """
        return replace(self, outputs=self.outputs[:, :width] / factor, bias=self.bias / factor)


@dataclass(frozen=True)
class LinearHead:
    """An output head as plain tensors: `weight` is (ids, width), and `bias` is (ids,)."""

    weight: Tensor
    bias: Tensor

    def at(self, ids: Tensor) -> "LinearHead":
        """Return the head for `ids` alone, in fp32. `NO_ANCHOR` gives the mean of all ids."""
        is_mean = ids == NO_ANCHOR
        mean_weight, mean_bias = self._means
        return LinearHead(
            torch.where(is_mean[:, None], mean_weight, self.weight[ids].float()),
            torch.where(is_mean, mean_bias, self.bias[ids].float()),
        )

    @cached_property
    def _means(self) -> tuple[Tensor, Tensor]:
        return self.weight.mean(0, dtype=torch.float32), self.bias.mean(dtype=torch.float32)


def with_side_embeddings(
    embeddings: Tensor, slots: Tensor, look_up: Callable[[Tensor], Tensor], count: int
) -> Tensor:
    """Return `embeddings` with those of a side table at the positions of its ids.

    Every position is looked up, since a branch on the ids would break DDP and compilation.

    Args:
        embeddings: (..., width)
        slots: (...) Each position's id, less the first id of the table.
        look_up: Gives the table's embeddings: (...) -> (..., width).
        count: How many embeddings the table has.
    """
    nearest = slots.clamp(0, count - 1)
    is_side = (slots == nearest).unsqueeze(-1).to(embeddings.device)
    return torch.where(is_side, look_up(nearest).to(embeddings), embeddings)


def side_logits(
    hidden: Tensor, base_logits: Tensor, own: LinearHead, anchors: Tensor, *, any_free: bool = True
) -> Tensor:
    """Return the side logits: each is the output of the side head, plus its anchor's logit.

    Args:
        hidden: (..., width) The input of the base's head.
        base_logits: (..., base ids) Its output.
        own: The side head.
        anchors: (side ids,) As in `SideEmbeddings`.
        any_free: False if no anchor is `NO_ANCHOR`, which saves a mean over the base logits.

    Returns:
        (..., side ids)
    """
    logits = functional.linear(hidden, own.weight, own.bias).to(base_logits)
    return logits + at_anchors(base_logits, anchors.to(base_logits.device), any_free=any_free)


def fold_anchors(
    base: LinearHead, own: LinearHead, anchors: Tensor, center: Tensor | None = None
) -> LinearHead:
    """Return one linear head that gives what `side_logits` does, from the hidden state alone.

    Args:
        base: The base's head.
        own: The side head.
        anchors: (side ids,) As in `SideEmbeddings`.
        center: (width,) If given, both `own` and the result take the hidden state less this.
    """
    anchor = base.at(anchors)
    bias = anchor.bias if center is None else anchor.bias + anchor.weight @ center
    return LinearHead(anchor.weight + own.weight, bias + own.bias)


def at_anchors(base_values: Tensor, anchors: Tensor, *, any_free: bool = True) -> Tensor:
    """Pick each side id's anchor out of `base_values`: (..., base ids) -> (..., side ids)."""
    if not any_free:
        return base_values.index_select(-1, anchors)
    values = base_values.index_select(-1, anchors.clamp(min=0))
    return torch.where(anchors == NO_ANCHOR, base_values.mean(-1, keepdim=True), values)
