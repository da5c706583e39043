"""A KV cache in which each row has its own length, so that rows can come and go."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from sidevocab.drafting.runner import Predictions, Runner
from sidevocab.drafting.tree import Tree
from sidevocab.drafting.verifier import TreeBatch, additive_mask

FULL, SLIDING = "full_attention", "sliding_attention"

_LENGTH_STEP = 128
_MOST_SLACK = 4  # Buffers shrink once they are this many times the size that is needed.


class _SlotLayer(DynamicLayer):
    """Writes each row's states into buffers (rows, heads, length, width), at its own places."""

    places: tuple[Tensor, Tensor]
    length: int

    def __init__(self, like: DynamicLayer) -> None:
        super().__init__()
        self.keys, self.values = like.keys[:0, :, :0].clone(), like.values[:0, :, :0].clone()
        self.device, self.is_initialized = like.keys.device, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        rows, places = (indices.to(self.device) for indices in self.places)
        self.keys[rows, :, places] = keys.transpose(1, 2)
        self.values[rows, :, places] = values.transpose(1, 2)
        used = slice(len(rows)), slice(None), slice(self.length)
        return self.keys[used], self.values[used]

    def get_seq_length(self) -> int:
        return self.length - self.places[1].shape[1]


class SlotVerifier:
    """A model with the cache of a changing batch. It checks trees, as `Verifier` does.

    Args:
        runner: Runs a causal model whose layers all have full or sliding attention.
    """

    branching = True

    def __init__(self, runner: Runner) -> None:
        self.runner, self._model, self._device = runner, runner.model, runner.device
        self._lengths: list[int] = []
        self._layers: list[_SlotLayer] = []

    def add(self, prompt: DynamicCache) -> None:
        """Add a last row, from the cache of one prompt."""
        row, length = len(self._lengths), prompt.get_seq_length()
        layers = self._layers or [_SlotLayer(layer) for layer in prompt.layers]
        _fit(layers, row + 1, max([length, *self._lengths]))
        for buffer, states in zip(_buffers(layers), _buffers(prompt.layers), strict=True):
            buffer[row, :, :length] = states[0]
            buffer[row, :, length:] = 0  # A mask can't hide a NaN that an earlier row has left.
        self._layers = layers
        self._lengths.append(length)

    def remove(self, row: int) -> None:
        """Drop a row. The last one takes its place."""
        last = len(self._lengths) - 1
        for buffer in _buffers(self._layers) if row < last else ():
            buffer[row] = buffer[last]
        self._lengths[row] = self._lengths[last]
        self._lengths.pop()
        if not self._lengths:
            self.clear()

    def clear(self) -> None:
        """Drop all rows, and free their memory."""
        self._lengths, self._layers = [], []

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row."""
        nodes, lengths = TreeBatch.of(trees), torch.tensor(self._lengths)[:, None]
        rows, width = nodes.ids.shape
        places, length = lengths + torch.arange(width), max(self._lengths) + width
        _fit(self._layers, rows, length)
        indices = torch.arange(rows, device=self._device)[:, None], places.to(self._device)
        for layer in self._layers:
            layer.places, layer.length = indices, length
        return self.runner.predict(
            Cache(layers=self._layers),
            input_ids=nodes.ids.to(self._device),
            position_ids=(lengths + nodes.depths).to(self._device),
            attention_mask=self._masks(nodes, places, length),
        )

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep a path of the last pass in each row. Later passes write over its other nodes."""
        moves = [
            (row, start + node, start + depth)
            for row, (start, path) in enumerate(zip(self._lengths, paths, strict=True))
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            indices = torch.tensor(moves, device=self._device).T
            for buffer in _buffers(self._layers):
                rows, sources, targets = indices.to(buffer.device)
                buffer[rows, :, targets] = buffer[rows, :, sources]
        self._lengths = [n + len(path) for n, path in zip(self._lengths, paths, strict=True)]

    def _masks(self, nodes: TreeBatch, places: Tensor, length: int) -> Tensor | dict[str, Tensor]:
        """Return the attention mask, or one for each kind of layer if the model has two."""
        config, starts = self._model.config.get_text_config(), places[:, :1]
        keys = torch.arange(length).repeat(len(places), 1)
        is_seen = (keys < starts)[:, None].repeat(1, places.shape[1], 1)
        is_seen.scatter_(2, places[:, None].expand_as(nodes.ancestry), nodes.ancestry)
        masks = {}
        for kind in layer_types(self._model):
            is_shown = is_seen
            if kind == SLIDING:
                positions = starts + nodes.depths
                distances = positions[..., None] - keys.scatter(1, places, positions)[:, None]
                is_shown = is_seen & (distances < config.sliding_window)
            masks[kind] = additive_mask(is_shown.to(self._device), self._model.dtype)
        return masks if len(masks) > 1 else masks.popitem()[1]


def layer_types(model: PreTrainedModel) -> set[str]:
    """Return the kinds of attention that the model's layers have, by transformers' names."""
    config = model.config.get_text_config()
    default = SLIDING if getattr(config, "sliding_window", None) else FULL
    return set(getattr(config, "layer_types", None) or [default])


def _buffers(layers: Sequence[DynamicLayer]) -> list[Tensor]:
    return [buffer for layer in layers for buffer in (layer.keys, layer.values)]


def _fit(layers: Sequence[_SlotLayer], rows: int, length: int) -> None:
    """Grow or shrink the buffers to hold so many rows of this length, with room to spare."""
    size = 1 << (rows - 1).bit_length(), math.ceil(1.25 * length / _LENGTH_STEP) * _LENGTH_STEP

    def fitted(old: Tensor) -> Tensor:
        old_rows, heads, old_length, width = old.shape
        is_too_large = old_rows * old_length >= _MOST_SLACK * math.prod(size)
        if rows <= old_rows and length <= old_length and not is_too_large:
            return old
        new, kept = old.new_zeros(size[0], heads, size[1], width), old[:rows, :, :length]
        new[: len(kept), :, : kept.shape[2]] = kept
        return new

    for layer in layers:
        layer.keys, layer.values = fitted(layer.keys), fitted(layer.values)
