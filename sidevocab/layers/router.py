"""The hooks that send side ids to side rows and add side logits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.errors import UnknownIdError
from sidevocab.layers.learner import Learner
from sidevocab.layers.rows import NO_ANCHOR, Rows, at_anchors

MASKED = -1e4
"""The logit of an id that must not be generated. -inf would make a smoothed loss infinite."""

_ID_TYPES = torch.int32, torch.int64


class Router(nn.Module):
    """Holds the rows of all loaded packs, by side id. Its buffers are never in a checkpoint."""

    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    stand_ins: Tensor
    owned: Tensor
    emitted: Tensor

    def __init__(self, side_start: int, empty: Rows, *, fixed_shapes: bool) -> None:
        super().__init__()
        self.side_start, self._fixed_shapes = side_start, fixed_shapes
        nothing = torch.zeros(0, dtype=torch.bool, device=empty.inputs.device)
        for name, tensor in (vars(empty) | {"owned": nothing, "emitted": nothing}).items():
            self.register_buffer(name, tensor, persistent=False)
        self.learners = nn.ModuleDict()
        self._span = slice(0, 0)
        self._has_free_rows = fixed_shapes

    def place(self, packs: Mapping[range, Rows | None], stop: int) -> None:
        """Keep the ids in `packs`, up to `stop`. None stands for rows that are already in place."""
        size = stop - self.side_start
        tables = {}
        for name, old in self.named_buffers(recurse=False, remove_duplicate=False):
            tables[name] = old.new_zeros(size, *old.shape[1:])
            tables[name][: len(old)] = old[:size]
        tables["owned"].fill_(False)
        for ids, rows in packs.items():
            tables["owned"][self._slots(ids)] = True
            for name, tensor in vars(rows).items() if rows else ():
                tables[name][self._slots(ids)] = tensor
        for name, table in tables.items():
            setattr(self, name, table)
        self._has_free_rows = self._fixed_shapes or bool((self.anchors == NO_ANCHOR).any())

    def emit(self, ranges: Iterable[range]) -> None:
        """Give logits to the ids in `ranges`, and mask all other side ids."""
        slots = [self._slots(ids) for ids in ranges]
        emitted = torch.zeros_like(self.emitted)
        for slot in slots:
            emitted[slot] = True
        self.emitted = emitted
        if self._fixed_shapes:
            self._span = slice(0, len(emitted))
        else:
            self._span = slice(
                min((slot.start for slot in slots), default=0),
                max((slot.stop for slot in slots), default=0),
            )

    def before_embedding(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Hide side ids from the base table."""
        if not args:
            name, *_ = kwargs
            args, kwargs = (kwargs[name],), {k: v for k, v in kwargs.items() if k != name}
        ids, *rest = args
        if not torch.compiler.is_compiling():
            self._check(ids)
        base_ids = ids.masked_fill(ids >= self.side_start, 0)
        # The ids ride on the tensor to the next hook: state on `self` would mix up threads.
        base_ids.sidevocab_ids = ids
        return (base_ids, *rest), kwargs

    def after_embedding(self, module: nn.Module, args: tuple[Any, ...], rows: Tensor) -> Tensor:
        if len(self.inputs) == 0:
            return rows
        slots = args[0].sidevocab_ids.to(self.inputs.device) - self.side_start
        side_rows = functional.embedding(slots.clamp(min=0), self.inputs)
        for learner in self._learners():
            side_rows = learner.read(slots, side_rows)
        return torch.where((slots >= 0).unsqueeze(-1).to(rows.device), side_rows.to(rows), rows)

    def before_id_reader(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give base ids to a table that is indexed by token id, and isn't the embedding."""
        return tuple(
            self._standing_in(each) if getattr(each, "dtype", None) in _ID_TYPES else each
            for each in args
        )

    def after_head(self, module: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Tensor:
        """(..., base width) -> (..., side start + side ids). Base columns are only copied."""
        if len(self.outputs) == 0:
            return logits
        span, anchors = self._span, self.anchors[self._span].to(logits.device)
        outputs, bias = self.outputs, self.bias
        for learner in self._learners():
            outputs, bias = learner.write(outputs, bias)
        side = functional.linear(args[0].to(outputs), outputs[span], bias[span])
        anchored = at_anchors(logits, anchors, any_free=self._has_free_rows)
        side = torch.where(self.emitted[span].to(logits.device), side.to(logits) + anchored, MASKED)
        margins = self.side_start - logits.shape[-1] + span.start, len(self.outputs) - span.stop
        return torch.cat([logits, functional.pad(side, margins, value=MASKED)], dim=-1)

    def side_part_of(self, base_bias: Tensor) -> Tensor:
        """What a bias on the base logits comes to for the ids that follow them."""
        gap = self.side_start - base_bias.shape[-1] if len(self.anchors) else 0
        return functional.pad(at_anchors(base_bias, self.anchors.to(base_bias.device)), (gap, 0))

    def after_capped_model(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Mask again, for models whose cap on logits lifts masked ones back within reach."""
        if len(self.emitted) == 0:
            return
        logits = output.logits if hasattr(output, "logits") else next(x for x in output if x.ndim)
        logits[..., self.side_start :].masked_fill_(~self.emitted.to(logits.device), MASKED)

    def _learners(self) -> list[Learner]:
        return [each for each in self.learners.values() if isinstance(each, Learner)]

    def _slots(self, ids: range) -> slice:
        return slice(ids.start - self.side_start, ids.stop - self.side_start)

    def _standing_in(self, ids: Tensor) -> Tensor:
        if len(self.stand_ins) == 0:
            return ids
        stand_ins = self.stand_ins.to(ids)[(ids - self.side_start).clamp(min=0)]
        return torch.where(ids >= self.side_start, stand_ins, ids)

    def _check(self, ids: Tensor) -> None:
        slots = ids.to(self.owned.device) - self.side_start
        # Base ids all land on the first entry, and ids past the last range on the last.
        known = functional.pad(self.owned, (1, 1))
        known[0] = True
        unknown = ~known[slots.clamp(-1, len(self.owned)) + 1] | (slots < -self.side_start)
        if unknown.any():
            raise UnknownIdError(int(slots[unknown][0]) + self.side_start)
