"""Attention as two plain matrix products, for a CPU.

In bf16, torch's fused CPU kernel is several times slower than this at most lengths.
"""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "sidevocab_cpu"
_QUERIES_AT_ONCE = 256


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
    scaled, blocks = query * (scaling or query.shape[3] ** -0.5), []
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        mask = None if attention_mask is None else attention_mask[:, :, rows, : key.shape[2]]
        seen = key.shape[2]
        if mask is not None and rows.stop < query.shape[2]:  # Skip keys that no query here sees.
            seen = int((mask.flatten(0, 2).amax(0) == 0).nonzero().max()) + 1
            mask = mask[..., :seen]
        blocks.append(_attend_block(scaled[:, :, rows], key[:, :, :seen], value[:, :, :seen], mask))
    return torch.cat(blocks, dim=1), None


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Return the outputs of some scaled queries: (batch, queries, heads, width)."""
    length, kv = query.shape[2], key.shape[1]
    # Heads that share keys are stacked along the queries, so the keys need no copies.
    stacked = rearrange(query, "b (kv group) q d -> b kv (group q) d", kv=kv)
    scores = rearrange(stacked @ key.mT, "b kv (group q) k -> b (kv group) q k", q=length)
    if mask is not None:
        scores += mask
    weights = rearrange(scores.softmax(-1), "b (kv group) q k -> b kv (group q) k", kv=kv)
    return rearrange(weights @ value, "b kv (group q) d -> b q (kv group) d", q=length)
