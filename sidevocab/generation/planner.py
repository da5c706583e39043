"""Choosing how many drafted tokens to verify, from their probabilities and the cost of a pass.

A pass's width changes its rounding. So that a call is repeatable, nothing is timed: costs are
estimated from the model, and the choice depends only on the text so far.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from sidevocab.generation.drafts import Tree
from sidevocab.generation.runner import has_avx512

# In milliseconds on a CPU. Only their ratios matter.
_LAYER_TIME = 0.35
_TIME_PER_BYTE = 3e-8
_DRAFTER_TIME = 1.2

_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_RECURRENT_LAYERS = frozenset({"linear_attention", "hybrid", "hybrid_sliding"})

_WIDTHS = 1, 2, 4, 8, 12, 16, 24, 32
_DECAY = 0.9  # Of the running sums, at each step.
_PRIOR_TOKENS = 2.0
_SMALL_DRAFT_TOKENS = 1.8  # What a tree of four nodes typically gives.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 12, 200


@dataclass(frozen=True)
class Costs:
    """Estimated times, with a one-token step of one row as the unit.

    Attributes:
        token: What each further token adds to a pass.
        level: One call of the drafter, which adds a level to one row's tree.
        block: The kernel takes as long for part of a block of tokens as for a whole one.
    """

    token: float
    level: float
    block: int = 1

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Estimate them from the model's size, kind, dtype and device."""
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


class Planner:
    """Plans the passes of one call of `generate`, and pauses drafting while it costs time.

    Args:
        costs: Those of the model.
        rows: About how many rows a pass has.

    Attributes:
        tree_size: How many nodes the next draft may have.
    """

    def __init__(self, costs: Costs, rows: int = 1) -> None:
        self._costs = costs
        self.tree_size = _WIDTHS[-1]
        # A batch that is bound by compute would lose time even on trying drafts.
        small_draft = costs.of_pass(rows, 4) + costs.of_drafting(rows, 2 * rows)
        self._pause = math.inf if rows > 1 and small_draft >= _SMALL_DRAFT_TOKENS else 0
        self._next_pause = _SHORTEST_PAUSE
        self._expected = self._accepted = 0.0
        self._steps_saved = _PRIOR_TOKENS

    @property
    def should_draft(self) -> bool:
        """Whether the next pass gets a draft."""
        return not self._pause

    def choose(self, trees: Sequence[Tree], rows: int) -> int:
        """Return the width of the pass with the most expected tokens for its time.

        Args:
            trees: The draft of each unfinished row.
            rows: How many rows the pass has, with the finished ones.
        """
        calibration = (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)
        largest = max(map(len, trees))

        def speed(width: int) -> float:
            tokens = 1 + calibration * _expected_drafts(trees, width)
            return tokens / self._costs.of_pass(rows, width)

        return max(sorted({min(width, largest) for width in _WIDTHS}), key=speed)

    def record(self, trees: Sequence[Tree], rows: int, width: int, accepted: float) -> None:
        """Take the result of a drafted step, in which a row accepted so many drafts on average."""
        self._expected = _DECAY * self._expected + _expected_drafts(trees, width)
        self._accepted = _DECAY * self._accepted + accepted
        levels = sum(max(1, *(node.depth for node in tree)) for tree in trees)
        spent = self._costs.of_pass(rows, width) + self._costs.of_drafting(rows, levels)
        self._steps_saved = _DECAY * self._steps_saved + 1 + accepted - spent
        self.tree_size = min(max(4 * width, _WIDTHS[-2]), _WIDTHS[-1])
        if self._steps_saved < -_PRIOR_TOKENS / 4:  # Back off exponentially.
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        elif self._steps_saved > _PRIOR_TOKENS:
            self._next_pause = _SHORTEST_PAUSE

    def rest(self) -> None:
        """Count a step that had no draft."""
        self._pause = max(0, self._pause - 1)


def _expected_drafts(trees: Sequence[Tree], width: int) -> float:
    return sum(node.probability for tree in trees for node in tree[1:width]) / len(trees)
