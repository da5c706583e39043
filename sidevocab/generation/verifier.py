"""Running the model on trees of drafts, and keeping only the accepted tokens in the KV cache.

`Verifier.check` is the pass. Its two subclasses keep the cache: transformers' own for one call of
`generate`, and a paged one for a batch that sequences join and leave.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer

from sidevocab.generation.drafts import Tree
from sidevocab.generation.patching import run_and_undo
from sidevocab.generation.planner import multiplies_row_by_row
from sidevocab.generation.runner import Predictions, Runner

FULL, SLIDING = "full_attention", "sliding_attention"

_SPARE_SLOTS = 256
_MOST_SLACK = 2  # Buffers shrink once they are this many times the size that they would be given.


class _Nodes(NamedTuple):
    """A tree for each row, padded with copies of its root, on the CPU.

    Attributes:
        ids: (rows, nodes)
        depths: (rows, nodes)
        ancestry: (rows, nodes, nodes), which nodes each attends to: itself and its ancestors.
    """

    ids: Tensor
    depths: Tensor
    ancestry: Tensor

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> Self:
        width = max(map(len, trees))
        trees = [tree + tree[:1] * (width - len(tree)) for tree in trees]
        return cls(
            torch.tensor([[node.token for node in tree] for tree in trees]),
            torch.tensor([[node.depth for node in tree] for tree in trees]),
            torch.tensor(list(map(_ancestry, trees))),
        )

    def attended(self, past: Tensor) -> Tensor:
        """Add the cached tokens, of which `past` is a mask: (rows, nodes, past + nodes)."""
        earlier = past.bool()[:, None].expand(-1, self.ids.shape[1], -1)
        return torch.cat([earlier, self.ancestry.to(past.device)], dim=2)


class Verifier(ABC):
    """A causal model with the KV cache of a batch.

    Attributes:
        branching: Whether it takes trees and several rows. If not, it takes one chain.
    """

    branching = True

    def __init__(self, runner: Runner) -> None:
        self.runner, self._model, self._device = runner, runner.model, runner.device

    def check(self, trees: Sequence[Tree]) -> Predictions:
        """Run one pass over a tree for each row. `keep` must be called next."""
        nodes, inputs = _Nodes.of(trees), {}
        cache, next_positions, mask = self._prepare(nodes)
        if next_positions is not None:
            inputs["position_ids"] = next_positions.to(self._device) + nodes.depths.to(self._device)
        if mask is not None:
            inputs["attention_mask"] = mask
        return self.runner.predict(cache, nodes.ids.to(self._device), **inputs)

    @abstractmethod
    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Drop the nodes of the last pass from the cache, but for a path in each row."""

    @abstractmethod
    def _prepare(self, nodes: _Nodes) -> tuple[Cache, Tensor | None, Any]:
        """Return the cache for a pass, each row's next position (rows, 1), and the mask."""

    def _additive(self, is_attended: Tensor) -> Tensor:
        """Return a 4D attention mask: (rows, queries, keys) -> (rows, 1, queries, keys)."""
        dtype, is_attended = self._model.dtype, is_attended.to(self._device)
        zeros = is_attended.new_zeros(is_attended.shape, dtype=dtype)
        return zeros.masked_fill_(~is_attended, torch.finfo(dtype).min)[:, None]


class DynamicVerifier(Verifier):
    """Verifies over the `DynamicCache` of one call of `generate`, which may be the user's.

    Args:
        runner: Runs a causal model.
        rows: The size of the batch.
        model_kwargs: What `generate` would call the model with.
    """

    def __init__(self, runner: Runner, rows: int, model_kwargs: dict[str, Any]) -> None:
        super().__init__(runner)
        self._kwargs = {name: value for name, value in model_kwargs.items() if name != "tokenizer"}
        self.cache: Cache = model_kwargs["cache"]
        self._mask: Tensor | None = model_kwargs.get("attention_mask")
        positions = model_kwargs.get("position_ids")  # Multimodal RoPE has a leading axis.
        self._positions: Tensor | None = None if positions is None else positions[..., -1:] + 1
        self._width = 0  # Of the last pass, whose tokens are in the cache but not in the mask.

        takes_trees = can_branch(self._model, model_kwargs)
        # There only attention rounds differently in a wider pass, and only a chain saves time.
        self._is_stepwise = (
            takes_trees
            and rows == 1
            and multiplies_row_by_row(self._model)
            and self._model.config._attn_implementation == "sdpa"
            and (self._mask is None or bool(self._mask.all()))
        )
        self.branching = takes_trees and not self._is_stepwise

    def prefill(self, input_ids: Tensor, config: GenerationConfig) -> Predictions:
        """Run the model on the prompts (rows, length). The last prediction of each row counts."""
        return self.runner.prefill(lambda: self._model._prefill(input_ids, config, self._kwargs))

    def while_checking(self, run: Callable[[], None]) -> None:
        """Call `run`, and then turn off the recording of past states that `check` turns on."""
        layers = [layer for layer in self.cache.layers if not getattr(layer, "record_past", True)]

        def stop() -> None:
            for layer in layers:
                layer.record_past = False

        run_and_undo(run, stop)

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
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

    def _prepare(self, nodes: _Nodes) -> tuple[Cache, Tensor | None, Tensor | None]:
        (rows, width), mask = nodes.ids.shape, self._mask
        self._width = width
        if width > 1 and (self.branching or self._is_stepwise):
            mask = self._additive(
                nodes.attended(self._past_mask(rows, self.cache.get_seq_length()))
            )
            mask = mask.as_subclass(_StepwiseMask) if self._is_stepwise else mask
        elif mask is not None:
            mask = functional.pad(mask, (0, width), value=1).to(self._device)
        # A recurrent layer pads any token whose state isn't kept to a whole chunk. That is several
        # times slower on a CPU, while a GPU's fused kernels may not take an empty chunk.
        states = width if self._device.type == "cpu" else width - 1
        self.cache.activate_past_recording(recurrent_states_to_keep=states)
        return self.cache, self._positions, mask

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


class PagedVerifier(Verifier):
    """Verifies over a cache with a slot for each token, so that rows can join and leave.

    Rows are padded to one length only while a layer attends, so memory follows the tokens held.

    Args:
        runner: Runs a causal model whose layers all have full or sliding attention.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.clear()

    def clear(self) -> None:
        """Drop all rows, and free their memory."""
        self._rows: list[Tensor] = []  # The slots of each, in order.
        self._layers: list[_PagedLayer] = []
        self._size = 1

    def add(self, prompt: DynamicCache) -> None:
        """Add a last row, from the cache of one prompt."""
        self._layers = self._layers or [_PagedLayer(layer) for layer in prompt.layers]
        slots = self._allocate(prompt.get_seq_length())
        for own, layer in zip(self._layers, prompt.layers, strict=True):
            own.write(slots[None], layer.keys, layer.values)
        self._rows.append(slots)

    def remove(self, row: int) -> None:
        """Drop a row. The later ones move up."""
        del self._rows[row]
        if not self._rows:
            self.clear()

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        self._rows = [
            torch.cat([slots, nodes[list(path)]])
            for slots, nodes, path in zip(self._rows, self._node_slots, paths, strict=True)
        ]

    def _prepare(self, nodes: _Nodes) -> tuple[Cache, Tensor, Tensor | dict[str, Tensor]]:
        self._shrink(nodes.ids.numel())
        self._node_slots = self._allocate(nodes.ids.numel()).view_as(nodes.ids)
        past = pad_sequence(self._rows, batch_first=True)
        written = self._node_slots.to(self._device)
        read = torch.cat([past.to(self._device), written], dim=1)
        for layer in self._layers:
            layer.written, layer.read = written, read

        lengths, is_attended = (past > 0).sum(1, keepdim=True), nodes.attended(past)
        masks = dict.fromkeys(layer_types(self._model), is_attended)
        if SLIDING in masks:
            queries = lengths + nodes.depths
            keys = torch.cat([torch.arange(past.shape[1]).expand_as(past), queries], dim=1)
            window = self._model.config.get_text_config().sliding_window
            masks[SLIDING] = is_attended & (queries[..., None] - keys[:, None] < window)
        masks = {kind: self._additive(mask) for kind, mask in masks.items()}
        # Only a model with two kinds of layer takes a mask for each.
        return Cache(layers=self._layers), lengths, masks if len(masks) > 1 else masks.popitem()[1]

    def _held(self) -> Tensor:
        return torch.cat([torch.zeros(1, dtype=torch.long), *self._rows])

    def _allocate(self, count: int) -> Tensor:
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


class _PagedLayer(DynamicLayer):
    """Keeps keys and values in buffers (slots, heads, width). Slot 0 is padding, and stays zero.

    Attributes:
        written: (rows, nodes), the slots for the tokens of this pass.
        read: (rows, length), the slots that each row attends over.
    """

    written: Tensor
    read: Tensor

    def __init__(self, like: DynamicLayer) -> None:
        super().__init__()
        self.keys, self.values = (torch.zeros_like(x[:, :, 0]) for x in (like.keys, like.values))
        self.device, self.is_initialized = like.keys.device, True

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Put `keys` and `values` (rows, heads, tokens, width) in `slots` (rows, tokens)."""
        slots = slots.to(self.device)
        self.keys[slots], self.values[slots] = keys.transpose(1, 2), values.transpose(1, 2)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        self.write(self.written, keys, values)
        read = self.read.to(self.device)
        return tuple(
            buffer.index_select(0, read.flatten()).unflatten(0, read.shape).transpose(1, 2)
            for buffer in (self.keys, self.values)
        )

    def get_seq_length(self) -> int:
        return self.read.shape[1] - self.written.shape[1]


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


def layer_types(model: PreTrainedModel) -> set[str]:
    """Return the kinds of attention that the model's layers have, by transformers' names."""
    config = model.config.get_text_config()
    default = SLIDING if getattr(config, "sliding_window", None) else FULL
    return set(getattr(config, "layer_types", None) or [default])


def _ancestry(tree: Tree) -> list[list[bool]]:
    rows: list[list[bool]] = []
    for index, node in enumerate(tree):
        rows.append(list(rows[node.parent]) if node.depth else [False] * len(tree))
        rows[index][index] = True
    return rows


def _with_room(slots: int) -> int:
    return slots + slots // 4 + _SPARE_SLOTS
