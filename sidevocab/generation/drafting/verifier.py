"""Running the model on trees of drafts, and keeping only the accepted ones in its cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer

from sidevocab.generation.drafting.costs import multiplies_row_by_row
from sidevocab.generation.drafting.patching import run_and_undo
from sidevocab.generation.drafting.runner import Predictions, Runner
from sidevocab.generation.drafting.tree import Tree


class TreeBatch(NamedTuple):
    """A tree for each row, padded with copies of its root.

    Attributes:
        ids: (rows, nodes)
        depths: (rows, nodes)
        ancestry: (rows, nodes, nodes), which nodes each attends to.
    """

    ids: Tensor
    depths: Tensor
    ancestry: Tensor

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> "TreeBatch":
        """Return `trees` as tensors on the CPU."""
        width = max(map(len, trees))
        trees = [tree + tree[:1] * (width - len(tree)) for tree in trees]
        return cls(
            torch.tensor([[node.token for node in tree] for tree in trees]),
            torch.tensor([[node.depth for node in tree] for tree in trees]),
            torch.tensor(list(map(_ancestry, trees))),
        )


def takes_any_mask(model: PreTrainedModel) -> bool:
    """Return whether the model's attention uses a 4D mask as it is given."""
    is_masked_by_tensor = model.config._attn_implementation in ("sdpa", "eager")
    return is_masked_by_tensor and model._supports_attention_backend


def can_branch(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> bool:
    """Return whether the mask and the position ids alone say what a token attends to."""
    # A user's own cache may not show a sliding window, which a tree's mask would replace.
    layers = model_kwargs["cache"].layers + DynamicCache(config=model.config).layers
    return (
        takes_any_mask(model)
        and model_kwargs.get("position_ids") is not None
        and all(type(layer) in (DynamicLayer, DummyLayer) for layer in layers)
    )


class Verifier:
    """The model and its cache, during one call of `generate`.

    Args:
        runner: Runs a causal model.
        rows: The size of the batch.
        model_kwargs: What `generate` would call it with.

    Attributes:
        branching: Whether it takes trees and several rows. If not, it takes one chain.
    """

    def __init__(self, runner: Runner, rows: int, model_kwargs: dict[str, Any]) -> None:
        self.runner, self._model, self._device = runner, runner.model, runner.device
        self._kwargs = {name: value for name, value in model_kwargs.items() if name != "tokenizer"}
        self.cache: Cache = model_kwargs["cache"]
        self._mask: Tensor | None = model_kwargs.get("attention_mask")
        self.branching = can_branch(self._model, model_kwargs)
        # There attention is all that rounds differently, and only a chain is worth its time.
        self._is_stepwise = (
            self.branching
            and rows == 1
            and multiplies_row_by_row(self._model)
            and self._model.config._attn_implementation == "sdpa"
            and (self._mask is None or bool(self._mask.all()))
        )
        self.branching &= not self._is_stepwise
        positions = model_kwargs.get("position_ids")  # Multimodal RoPE has a leading axis.
        self._positions: Tensor | None = None if positions is None else positions[..., -1:] + 1
        self._width = 0  # Of the last pass, whose tokens are in the cache but not in the mask.

    def prefill(self, input_ids: Tensor, config: GenerationConfig) -> Predictions:
        """Read the prompts, and return the prediction after each."""
        logits, hidden = self.runner.read(
            lambda: self._model._prefill(input_ids, config, self._kwargs)
        )
        return Predictions(logits[:, -1:], hidden[:, -1:])

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row."""
        nodes, device = TreeBatch.of(trees), self._device
        self._width = width = nodes.ids.shape[1]
        inputs = {"input_ids": nodes.ids.to(device)}
        if self._positions is not None:
            inputs["position_ids"] = self._positions.to(device) + nodes.depths.to(device)
        if self._is_stepwise and width > 1:
            inputs["attention_mask"] = self._tree_mask(nodes).as_subclass(_StepwiseMask)
        elif self.branching and width > 1:
            inputs["attention_mask"] = self._tree_mask(nodes).to(device)
        elif self._mask is not None:
            inputs["attention_mask"] = functional.pad(self._mask, (0, width), value=1).to(device)
        # A recurrent layer pads any token whose state isn't kept to a whole chunk. That is several
        # times slower on a CPU, while a GPU's fused kernels may not take an empty chunk.
        states = width if device.type == "cpu" else width - 1
        self.cache.activate_past_recording(recurrent_states_to_keep=states)
        return self.runner.predict(self.cache, **inputs)

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Drop all nodes of the last pass from the cache, but for a path in each row."""
        lengths, start = list(map(len, paths)), int(self.cache.get_seq_length()) - self._width
        for row, path in enumerate(paths):
            if path and path[-1] != len(path) - 1:
                self._move_to_front(row, path, start)
        self.cache.crop(max(lengths) - self._width)
        if self._mask is not None or min(lengths) < max(lengths):
            # A row that accepted less is left with a gap, which the mask hides.
            is_kept = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            mask = self._past_mask(len(paths), start)
            self._mask = torch.cat([mask, is_kept.to(mask)], dim=1)
        if self._positions is not None:
            self._positions = self._positions + self._positions.new_tensor(lengths)[:, None]

    def while_checking(self, run: Callable[[], None]) -> None:
        """Call `run`, and then undo that `check` has the cache's layers record their past."""
        layers = [layer for layer in self.cache.layers if not getattr(layer, "record_past", True)]

        def stop() -> None:
            for layer in layers:
                layer.record_past = False

        run_and_undo(run, stop)

    def _move_to_front(self, row: int, path: Sequence[int], start: int) -> None:
        sources = torch.tensor(path, device=self._device) + start
        for layer in self.cache.layers:
            for states in (layer.keys, layer.values) if layer.keys is not None else ():
                moved = states[row].index_select(-2, sources.to(states.device))
                states[row, ..., start : start + len(path), :] = moved

    def _past_mask(self, rows: int, length: int) -> Tensor:
        if self._mask is not None:
            return self._mask
        return torch.ones(rows, length, dtype=torch.long, device=self._device)

    def _tree_mask(self, nodes: TreeBatch) -> Tensor:
        """Return what to add to attention scores: (rows, 1, nodes, past + nodes)."""
        past = self._past_mask(len(nodes.ids), self.cache.get_seq_length()).bool()
        own = nodes.ancestry.to(past.device)
        is_seen = torch.cat([past[:, None].expand(-1, self._width, -1), own], dim=2)
        return additive_mask(is_seen, self._model.dtype)


class _StepwiseMask(Tensor):
    """The mask of a chain. Given it, SDPA attends a token at a time, and rounds as plain steps."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not functional.scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        (queries, keys, values), kwargs = args, kwargs | {"attn_mask": None}
        first_end = keys.shape[2] - queries.shape[2] + 1
        steps = [
            func(query, keys[:, :, :end], values[:, :, :end], **kwargs)
            for end, query in enumerate(queries.split(1, dim=2), first_end)
        ]
        return torch.cat(steps, dim=2)


def additive_mask(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what to add to attention scores: (rows, queries, keys) -> (rows, 1, queries, keys)."""
    zeros = is_seen.new_zeros(is_seen.shape, dtype=dtype)
    return zeros.masked_fill_(~is_seen, torch.finfo(dtype).min)[:, None]


def _ancestry(tree: Tree) -> list[list[bool]]:
    """Return, for each node, which nodes it attends to: itself and those that lead to it."""
    rows: list[list[bool]] = []
    for index, node in enumerate(tree):
        rows.append(list(rows[node.parent]) if node.depth else [False] * len(tree))
        rows[index][index] = True
    return rows
