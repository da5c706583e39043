"""Estimates of how long passes and drafts take, from the model's size, dtype and device.

Nothing is timed, since a choice that followed the clock could change the text.
"""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from sidevocab.generation.drafting.kernels import has_avx512

# In milliseconds on a CPU. Only their ratios matter.
_LAYER_TIME = 0.35
_TIME_PER_BYTE = 3e-8
_DRAFTER_TIME = 1.2

_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_RECURRENT_LAYERS = frozenset({"linear_attention", "hybrid", "hybrid_sliding"})


@dataclass(frozen=True)
class Costs:
    """Times, with a plain step of one row as the unit.

    Attributes:
        token: What each further token adds to a pass.
        level: One call of the drafter, which adds a level to one row's tree.
        block: The kernel takes as long for part of a block of tokens as for a whole one.
    """

    token: float
    level: float
    block: int = 1

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Costs":
        """Estimate them for `model`, where it is now."""
        config = model.config.get_text_config()
        step = _LAYER_TIME * (1 + getattr(config, "num_hidden_layers", 1))
        # Each token of a mixture of experts brings weights of its own to read.
        has_experts = any(getattr(config, name, None) for name in _EXPERT_COUNTS)
        # Recurrent layers take a draft's tokens one by one, to keep the state after each.
        is_recurrent = not _RECURRENT_LAYERS.isdisjoint(getattr(config, "layer_types", None) or ())
        if model.device.type not in ("cpu", "meta"):  # A step is bound by launching its kernels.
            token = 0.2 if is_recurrent else 0.05 if has_experts else 0.002
            return cls(token, _DRAFTER_TIME / step)
        weights = _TIME_PER_BYTE * sum(weight.nbytes for weight in model.parameters())
        if multiplies_row_by_row(model):
            token, block = 0.8, 1
        elif has_experts or is_recurrent:
            token, block = 0.5, 1
        elif model.dtype == torch.float32:
            token, block = 0.06 if has_avx512() else 0.12, 4
        else:
            token, block = 0.03, 4
        step += weights
        return cls(0.02 + token * weights / step, _DRAFTER_TIME / step, block)

    def of_pass(self, rows: int, width: int) -> float:
        """Return the time of a pass, in plain steps of as many rows."""
        return self._time(rows * width) / self._time(rows)

    def of_drafting(self, rows: int, levels: int) -> float:
        """Return the time of drafting so many levels in all, in plain steps of `rows` rows."""
        return self.level * levels / self._time(rows)

    def _time(self, tokens: int) -> float:
        padding = -tokens % self.block if tokens > 1 else 0
        return 1 + self.token * (tokens + padding - 1)


def multiplies_row_by_row(model: PreTrainedModel) -> bool:
    """Return whether the model is in half precision on a CPU for which oneDNN has no such kernel.

    torch then takes a dot product for each output, so a row rounds alike in any pass.
    """
    if model.device.type != "cpu" or model.dtype not in (torch.bfloat16, torch.float16):
        return False
    name = "bf16" if model.dtype == torch.bfloat16 else "fp16"
    has_onednn = torch.backends.mkldnn.is_available()
    return not (has_onednn and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
