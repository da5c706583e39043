"""A KV cache with a slot for each token that a row holds, so that rows can come and go.

Rows are padded to one length only while a layer attends, so memory follows the tokens held.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from sidevocab.generation.drafting.runner import Predictions, Runner
from sidevocab.generation.drafting.tree import Tree
from sidevocab.generation.drafting.verifier import TreeBatch, additive_mask

FULL, SLIDING = "full_attention", "sliding_attention"

_SPARE_SLOTS = 256
_MOST_SLACK = 2  # Buffers shrink once they are this many times the size that they would be given.


class _SlotLayer(DynamicLayer):
    """Keeps states in buffers (slots, heads, width). Slot 0 is padding, and stays zero.

    Attributes:
        written: (rows, nodes), the slots for the states of this pass.
        read: (rows, length), the slots that each row attends over.
    """

    written: Tensor
    read: Tensor

    def __init__(self, like: DynamicLayer) -> None:
        super().__init__()
        self.keys, self.values = (torch.zeros_like(x[:, :, 0]) for x in (like.keys, like.values))
        self.device, self.is_initialized = like.keys.device, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        written, read = self.written.to(self.device), self.read.to(self.device)
        self.keys[written], self.values[written] = keys.transpose(1, 2), values.transpose(1, 2)
        return tuple(
            buffer.index_select(0, read.flatten()).unflatten(0, read.shape).transpose(1, 2)
            for buffer in (self.keys, self.values)
        )

    def get_seq_length(self) -> int:
        return self.read.shape[1] - self.written.shape[1]


class SlotVerifier:
    """A model with the cache of a changing batch. It checks trees, as `Verifier` does.

    Args:
        runner: Runs a causal model whose layers all have full or sliding attention.
    """

    branching = True

    def __init__(self, runner: Runner) -> None:
        self.runner, self._model, self._device = runner, runner.model, runner.device
        self.clear()

    def clear(self) -> None:
        """Drop all rows, and free their memory."""
        self._rows: list[Tensor] = []  # The slots of each, in order.
        self._layers: list[_SlotLayer] = []
        self._size = 1

    def add(self, prompt: DynamicCache) -> None:
        """Add a last row, from the cache of one prompt."""
        self._layers = self._layers or [_SlotLayer(layer) for layer in prompt.layers]
        slots = self._free_slots(prompt.get_seq_length())
        for buffer, states in zip(_buffers(self._layers), _buffers(prompt.layers), strict=True):
            buffer[slots.to(buffer.device)] = states[0].transpose(0, 1)
        self._rows.append(slots)

    def remove(self, row: int) -> None:
        """Drop a row. The last one takes its place."""
        self._rows[row] = self._rows[-1]
        self._rows.pop()
        if not self._rows:
            self.clear()

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row."""
        nodes, lengths = TreeBatch.of(trees), torch.tensor(list(map(len, self._rows)))[:, None]
        self._shrink(nodes.ids.numel())
        self._nodes = self._free_slots(nodes.ids.numel()).view_as(nodes.ids)
        rows = list(map(torch.cat, zip(self._rows, self._nodes, strict=True)))
        written = self._nodes.to(self._device)
        read = pad_sequence(rows, batch_first=True).to(self._device)
        for layer in self._layers:
            layer.written, layer.read = written, read
        places = lengths + torch.arange(nodes.ids.shape[1])
        return self.runner.predict(
            Cache(layers=self._layers),
            input_ids=nodes.ids.to(self._device),
            position_ids=(lengths + nodes.depths).to(self._device),
            attention_mask=self._masks(nodes, places, read.shape[1]),
        )

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep a path of the last pass in each row. The slots of its other nodes are free again."""
        self._rows = [
            torch.cat([slots, nodes[list(path)]])
            for slots, nodes, path in zip(self._rows, self._nodes, paths, strict=True)
        ]

    def _held(self) -> Tensor:
        return torch.cat([torch.zeros(1, dtype=torch.long), *self._rows])

    def _free_slots(self, count: int) -> Tensor:
        """Return so many slots that no row holds. The buffers grow if they must."""
        held = self._held()
        if len(held) + count > self._size:
            self._resize(torch.arange(self._size), _with_room(len(held) + count))
        is_free = torch.ones(self._size, dtype=torch.bool).index_fill_(0, held, False)
        return is_free.nonzero()[:count, 0]

    def _shrink(self, count: int) -> None:
        """Move the rows into smaller buffers, if they and so many more tokens need far less."""
        lengths = list(map(len, self._rows))
        size = _with_room(1 + sum(lengths) + count)
        if self._size > _MOST_SLACK * size:
            self._resize(self._held(), size)
            self._rows = list(torch.arange(1, 1 + sum(lengths)).split(lengths))

    def _resize(self, kept: Tensor, size: int) -> None:
        """Make new buffers that start with the slots `kept`, a layer at a time."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_empty(size, *old.shape[1:])
            torch.index_select(old, 0, kept.to(old.device), out=new[: len(kept)])
            return new

        for layer in self._layers:
            layer.keys, layer.values = resized(layer.keys), resized(layer.values)
        self._size = size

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


def _with_room(slots: int) -> int:
    return slots + slots // 4 + _SPARE_SLOTS
