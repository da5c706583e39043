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


def can_branch(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> bool:
    """Return whether the mask and the position ids alone say what a token attends to."""
    # A user's own cache may not show a sliding window, which a tree's mask would replace.
    layers = model_kwargs["cache"].layers + DynamicCache(config=model.config).layers
    return (
        model._supports_attention_backend
        and model.config._attn_implementation in ("sdpa", "eager")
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
        with self._head_inputs() as hidden:
            logits = self._model._prefill(input_ids, config, self._kwargs).logits
        return Predictions(logits[:, -1:], hidden[-1][:, -1:])

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row."""
        self._width = width = max(map(len, trees))
        trees = [tree + tree[:1] * (width - len(tree)) for tree in trees]
        device = self._device
        inputs = {"input_ids": torch.tensor([[n.token for n in t] for t in trees], device=device)}
        if self._positions is not None:
            depths = torch.tensor([[node.depth for node in tree] for tree in trees], device=device)
            inputs["position_ids"] = self._positions.to(device) + depths
        if self.branching and width > 1:
            inputs["attention_mask"] = self._tree_mask(trees).to(device)
        elif self._mask is not None:
            inputs["attention_mask"] = functional.pad(self._mask, (0, width), value=1).to(device)
        with self._head_inputs() as hidden:
            logits = self._model(
                **inputs, cache=self.cache, use_cache=True, return_dict=True
            ).logits
        if not logits.is_cpu:
            torch.accelerator.synchronize(logits.device)  # The pass is timed.
        return Predictions(logits, hidden[-1])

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

    def _tree_mask(self, trees: Sequence[Tree]) -> Tensor:
        """Return what to add to attention scores: (rows, 1, nodes, past + nodes)."""
        past = self._past_mask(len(trees), self.cache.get_seq_length()).bool()
        own = torch.tensor(list(map(_ancestry, trees)), device=past.device)
        is_seen = torch.cat([past[:, None].expand(-1, self._width, -1), own], dim=2)[:, None]
        dtype = self._model.dtype
        return is_seen.new_zeros(is_seen.shape, dtype=dtype).masked_fill_(
            ~is_seen, torch.finfo(dtype).min
        )

    @contextmanager
    def _head_inputs(self) -> Iterator[list[Tensor]]:
        inputs: list[Tensor] = []
        thread = threading.get_ident()

        def record(head: nn.Module, args: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:
                inputs.append(args[0])

        with self._head.register_forward_pre_hook(record, prepend=True):
            yield inputs


def _ancestry(tree: Tree) -> list[list[bool]]:
    """Return, for each node, which nodes it attends to: itself and those that lead to it."""
    rows: list[list[bool]] = []
    for index, node in enumerate(tree):
        rows.append(list(rows[node.parent]) if node.depth else [False] * len(tree))
        rows[index][index] = True
    return rows
