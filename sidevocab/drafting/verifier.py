"""Running the model on trees of drafts, and keeping only the accepted ones in its cache."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from sidevocab.drafting.tree import Tree


class Predictions(NamedTuple):
    """What the model gives after each node: `logits` and its head's input, (rows, nodes, ...)."""

    logits: Tensor
    hidden: Tensor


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
        and all(type(layer) is DynamicLayer for layer in layers)
    )


class Verifier:
    """The model and its cache, during one call of `generate`.

    Args:
        model: A causal model.
        head: Its output head.
        device: Where its inputs go.
        model_kwargs: What `generate` would call it with.

    Attributes:
        branching: Whether it takes trees and several rows. If not, it takes one chain.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        head: nn.Module,
        device: torch.device,
        model_kwargs: dict[str, Any],
    ) -> None:
        self._model, self._head, self._device = model, head, device
        self._kwargs = {name: value for name, value in model_kwargs.items() if name != "tokenizer"}
        self.cache: Cache = model_kwargs["cache"]
        self.branching = can_branch(model, model_kwargs)
        self._mask: Tensor | None = model_kwargs.get("attention_mask")
        positions = model_kwargs.get("position_ids")
        self._positions: Tensor | None = None if positions is None else positions[:, -1:] + 1
        self._width = 0  # Of the last pass, whose tokens are in the cache but not in the mask.

    def prefill(self, input_ids: Tensor, config: GenerationConfig) -> Predictions:
        """Read the prompts, and return the prediction after each."""
        with _head_inputs(self._head) as hidden:
            logits = self._model._prefill(input_ids, config, self._kwargs).logits
        return Predictions(logits[:, -1:], hidden[-1][:, -1:])

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row."""
        nodes, device = TreeBatch.of(trees), self._device
        self._width = width = nodes.ids.shape[1]
        inputs = {"input_ids": nodes.ids.to(device)}
        if self._positions is not None:
            inputs["position_ids"] = self._positions.to(device) + nodes.depths.to(device)
        if self.branching and width > 1:
            inputs["attention_mask"] = self._tree_mask(nodes).to(device)
        elif self._mask is not None:
            inputs["attention_mask"] = functional.pad(self._mask, (0, width), value=1).to(device)
        return predict(self._model, self._head, self.cache, **inputs)

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Drop all nodes of the last pass from the cache, but for a path in each row."""
        lengths, start = list(map(len, paths)), self.cache.get_seq_length() - self._width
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

    @contextmanager
    def croppable(self) -> Iterator[None]:
        """Have sliding windows keep enough of their past to be cropped, for a block."""
        layers = [layer for layer in self.cache.layers if not getattr(layer, "record_past", True)]
        self.cache.activate_past_recording()
        try:
            yield
        finally:
            for layer in layers:
                layer.record_past = False

    def _move_to_front(self, row: int, path: Sequence[int], start: int) -> None:
        sources = torch.tensor(path, device=self._device) + start
        for layer in self.cache.layers:
            for states in (layer.keys, layer.values) if layer.is_initialized else ():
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


def predict(model: PreTrainedModel, head: nn.Module, cache: Cache, **inputs: Any) -> Predictions:
    """Run one pass, and wait until it is done, so that it can be timed."""
    with _head_inputs(head) as hidden:
        logits = model(**inputs, cache=cache, use_cache=True, return_dict=True).logits
    if not logits.is_cpu:
        torch.accelerator.synchronize(logits.device)
    return Predictions(logits, hidden[-1])


def additive_mask(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what to add to attention scores: (rows, queries, keys) -> (rows, 1, queries, keys)."""
    zeros = is_seen.new_zeros(is_seen.shape, dtype=dtype)
    return zeros.masked_fill_(~is_seen, torch.finfo(dtype).min)[:, None]


@contextmanager
def _head_inputs(head: nn.Module) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []
    thread = threading.get_ident()

    def record(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            inputs.append(args[0])

    with head.register_forward_pre_hook(record, prepend=True):
        yield inputs


def _ancestry(tree: Tree) -> list[list[bool]]:
    """Return, for each node, which nodes it attends to: itself and those that lead to it."""
    rows: list[list[bool]] = []
    for index, node in enumerate(tree):
        rows.append(list(rows[node.parent]) if node.depth else [False] * len(tree))
        rows[index][index] = True
    return rows
