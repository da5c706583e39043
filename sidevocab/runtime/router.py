"""The hooks that send side ids to side rows and add side logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.errors import UnknownIdError
from sidevocab.layers.rows import NO_ANCHOR, LinearHead, Rows, at_anchors, side_logits
from sidevocab.layers.trainable import TrainablePack
from sidevocab.runtime.logit_mask import LogitMask, requested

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

    def __init__(self, side_start: int, empty: Rows) -> None:
        super().__init__()
        self.side_start = side_start
        nothing = torch.zeros(0, dtype=torch.bool, device=empty.inputs.device)
        for name, tensor in (vars(empty) | {"owned": nothing}).items():
            self.register_buffer(name, tensor, persistent=False)
        self.learners = nn.ModuleDict()
        self.logit_mask = LogitMask(nothing, ())
        self._has_free_rows = False

    @torch.inference_mode(False)  # Tables made in that mode couldn't be written outside it.
    def resize(self, stop: int) -> None:
        """Make room for the ids up to `stop`, and no more."""
        size = stop - self.side_start
        for name, old in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if len(old) != size:
                table = old.new_empty(size, *old.shape[1:])
                table[: len(old)], table[len(old) :] = old[:size], 0
                setattr(self, name, table)

    def place(self, ids: range, rows: Rows) -> None:
        """In place: passes that run meanwhile neither read nor emit these ids."""
        for name, tensor in (vars(rows) | {"owned": True}).items():
            getattr(self, name)[self.slots(ids)] = tensor
        self._has_free_rows |= bool((rows.anchors == NO_ANCHOR).any())

    def release(self, ids: range) -> None:
        self.owned[self.slots(ids)] = False

    def slots(self, ids: range) -> slice:
        return slice(ids.start - self.side_start, ids.stop - self.side_start)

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
        outputs, bias, logit_mask = self.outputs, self.bias, self._logit_mask()
        for learner in self._learners():
            outputs, bias = learner.write(outputs, bias)
        hidden, emitted = args[0].to(outputs), logit_mask.mask_for(logits)
        # A compiled graph works out every id, so that a switch changes a tensor and nothing else.
        is_compiled = torch.compiler.is_compiling()
        spans = (slice(0, len(outputs)),) if is_compiled else logit_mask.spans
        any_free = is_compiled or self._has_free_rows

        columns, done = [logits], logits.shape[-1] - self.side_start
        for span in spans:
            own = LinearHead(outputs[span], bias[span])
            side = side_logits(hidden, logits, own, self.anchors[span], any_free=any_free)
            columns += [_masked(logits, span.start - done), side.where(emitted[..., span], MASKED)]
            done = span.stop
        return torch.cat([*columns, _masked(logits, len(outputs) - done)], dim=-1)

    def side_part_of(self, base_bias: Tensor) -> Tensor:
        """What a bias on the base logits comes to for the ids that follow them."""
        gap = self.side_start - base_bias.shape[-1] if len(self.anchors) else 0
        return functional.pad(at_anchors(base_bias, self.anchors.to(base_bias.device)), (gap, 0))

    def after_capped_model(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Mask again, for models whose cap on logits lifts masked ones back within reach."""
        if len(self.outputs) == 0:
            return
        logits = output.logits if hasattr(output, "logits") else next(x for x in output if x.ndim)
        emitted = self._logit_mask().mask_for(logits)
        logits[..., self.side_start :].masked_fill_(~emitted, MASKED)

    def _logit_mask(self) -> LogitMask:
        logit_mask = requested(self)
        return self.logit_mask if logit_mask is None else logit_mask

    def _learners(self) -> list[TrainablePack]:
        return [each for each in self.learners.values() if isinstance(each, TrainablePack)]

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


def _masked(logits: Tensor, count: int) -> Tensor:
    return logits.new_full((*logits.shape[:-1], count), MASKED)
