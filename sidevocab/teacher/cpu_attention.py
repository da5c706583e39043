"""Attention as two plain matrix products, for short windows on a CPU.

In bf16, torch's fused CPU kernel is several times slower than this at most lengths.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "sidevocab_cpu"


def use_plain_attention(model: PreTrainedModel) -> None:
    """Switch `model` over if it relies on nothing but what torch's own attention offers."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["eager"])
        model.set_attn_implementation(_NAME)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    batch, heads, length, width = query.shape
    # Heads that share keys are stacked along the queries, so the keys need no copies.
    stacked = (query * (scaling or width**-0.5)).reshape(batch, key.shape[1], -1, width)
    scores = (stacked @ key.mT).view(batch, heads, length, -1)
    if attention_mask is not None:
        scores += attention_mask[..., : key.shape[2]]
    mixed = torch.softmax(scores, -1).view(*stacked.shape[:3], -1) @ value
    return mixed.view(batch, heads, length, -1).transpose(1, 2).contiguous(), None
