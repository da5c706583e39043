"""Attention as two plain matrix products, for short windows on a CPU.

In bf16, torch's fused CPU kernel is several times slower than this at most lengths.
"""

from typing import Any

import torch
from einops import rearrange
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
    """Attend as transformers' eager attention does. Inputs are (batch, heads, length, width)."""
    length, width = query.shape[2:]
    scaled = query * (scaling or width**-0.5)
    # Heads that share keys are stacked along the queries, so the keys need no copies.
    stacked = rearrange(scaled, "b (kv group) q d -> b kv (group q) d", kv=key.shape[1])
    scores = rearrange(stacked @ key.mT, "b kv (group q) k -> b (kv group) q k", q=length)
    if attention_mask is not None:
        scores += attention_mask[..., : key.shape[2]]
    weights = torch.softmax(scores, -1)
    mixed = rearrange(weights, "b (kv group) q k -> b kv (group q) k", kv=key.shape[1]) @ value
    return rearrange(mixed, "b kv (group q) d -> b q (kv group) d", q=length).contiguous(), None
