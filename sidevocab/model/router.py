"""The side tables of all loaded packs, and the hooks that read and write side ids with them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.model.aliases import Aliases
from sidevocab.model.request import open_requests
from sidevocab.model.rows import (
    NO_ANCHOR,
    LinearHead,
    Rows,
    at_anchors,
    fold_anchors,
    side_logits,
)
from sidevocab.model.selection import LogitMask
from sidevocab.model.trainable import TrainablePack
from sidevocab.model.view import AS_THE_BASE

T = TypeVar("T")

MASKED = -1e4
"""The logit of an id that must not be generated. -inf would make a smoothed loss infinite."""

_ID_TYPES = torch.int32, torch.int64
_IS_DECODING = ContextVar("is_decoding", default=False)


class Router(nn.Module):
    """Holds a row for each slot, which is a side id less `side_start`.

    Its tables are buffers that follow the model's device and dtype, and are in no state dict.

    Args:
        side_start: The first side id.
        empty: Rows for no ids, from which the tables take their widths and device.
        base_rows: How many rows the embedding has, if the tokenizer may have more tokens.
        pad_id: The one token that needs no row, since it is masked. It is read as id 0.

    Attributes:
        inputs: (slots, embedding width) What the embedding gives for the id.
        outputs: (slots, head width) The id's row in the head.
        bias: (slots,) The id's bias in the head.
        anchors: (slots,) The base id whose logit the id's is added to, or `NO_ANCHOR`.
        stand_ins: (slots,) The base id that other tables of the model are given in its place.
        owned: (slots,) Whether a loaded pack owns the id.
        learners: The `TrainablePack`s, by first slot. Checkpoints have this name in their keys.
        is_frozen: Whether the user froze those themselves, and not as part of the whole model.
        aliases: The slots that hold the rows of base tokens.
        logit_mask: The ids that are written outside a request.
    """

    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    stand_ins: Tensor
    owned: Tensor

    def __init__(
        self, side_start: int, empty: Rows, base_rows: int | None = None, pad_id: int | None = None
    ) -> None:
        super().__init__()
        self.side_start = side_start
        self._base_rows = base_rows or side_start
        self._pad_id = pad_id
        for name, table in vars(empty).items():
            self.register_buffer(name, table, persistent=False)
        no_slots = torch.zeros(0, dtype=torch.bool, device=empty.inputs.device)
        self.register_buffer("owned", no_slots, persistent=False)
        self.learners = nn.ModuleDict()
        self.is_frozen = False
        self.aliases = Aliases({})
        self.logit_mask = LogitMask(no_slots, ())
        self._has_unanchored_rows = False

    @property
    def side_ids(self) -> range:
        """The ids that the tables have room for."""
        return range(self.side_start, self.side_start + len(self.owned))

    @property
    def device(self) -> torch.device:
        """Where the tables are."""
        return self.inputs.device

    def slots(self, ids: range) -> slice:
        """Return where `ids` are in the tables."""
        return slice(ids.start - self.side_start, ids.stop - self.side_start)

    @torch.inference_mode(False)  # Tables made in that mode couldn't be written outside it.
    def resize(self, stop: int) -> None:
        """Make room for the ids up to `stop`, and no more."""
        size = stop - self.side_start
        for name, old in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if len(old) != size:
                table = old.new_empty(size, *old.shape[1:])
                table[: len(old)] = old[:size]
                table[len(old) :] = 0
                setattr(self, name, table)

    def place(self, ids: range, rows: Rows) -> None:
        """Store `rows` for `ids`. Passes may run meanwhile, as they don't use these ids yet."""
        slots = self.slots(ids)
        for name, values in vars(rows).items():
            getattr(self, name)[slots] = values
        self.owned[slots] = True
        self._has_unanchored_rows |= bool((rows.anchors == NO_ANCHOR).any())

    @torch.inference_mode(False)
    def set_aliases(self, base_ids: Mapping[int, int]) -> None:
        """Have these side ids hold the rows of base tokens. Each is given with its token's id."""
        by_slot = {side_id - self.side_start: base_id for side_id, base_id in base_ids.items()}
        self.aliases = Aliases(by_slot).to(self.inputs.device)

    def add_trainable(self, part: TrainablePack) -> None:
        """Have `part` compute its rows in each pass, and make its weights the model's."""
        self.learners[str(part.first_slot)] = part.to(self.inputs.device)

    def release(self, ids: range) -> None:
        """Make `ids` unknown again, and drop the trainable packs that computed them."""
        for part in self._trainable_packs():
            if self.side_start + part.first_slot in ids:
                del self.learners[str(part.first_slot)]
        self.owned[self.slots(ids)] = False

    def with_aliases(self, ids: Tensor) -> Tensor:
        """Return `ids` (batch, ...) with the caller's active aliases in place of their tokens."""
        aliases = self.aliases
        if not len(aliases):
            return ids
        mask = self._current_mask(len(ids) if ids.ndim else 1).mask
        return aliases.read(ids, mask, self.side_start)

    def check_known(self, ids: Tensor) -> None:
        """Raise an error if the model has no row for one of `ids`. It waits for the device."""
        ids = ids.to(self.owned.device)
        # One entry in front stands for all base ids, and one behind for all ids past the tables.
        is_known = functional.pad(self.owned, (1, 1))
        is_known[0] = True
        entries = (ids - self.side_start).clamp(-1, len(is_known) - 2) + 1
        is_unknown = ~is_known[entries] | (ids < 0)
        if is_unknown.any():
            raise UnknownIdError(int(ids[is_unknown][0]))
        if self._base_rows < self.side_start:
            past_the_rows = ids[(ids >= self._base_rows) & (ids < self.side_start)]
            if rowless := set(past_the_rows.tolist()) - {self._pad_id}:
                raise SideVocabError(
                    f"Token id {min(rowless)} was added to the tokenizer, and the model has no row "
                    "for it. List that token in Pack.from_terms, and make the pack active."
                )

    def before_embedding(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Hide side ids from the base table."""
        if not args:  # The ids were passed by keyword.
            ids_keyword, *_ = kwargs
            args = (kwargs[ids_keyword],)
            kwargs = {key: value for key, value in kwargs.items() if key != ids_keyword}
        ids, *other_args = args
        is_compiled = torch.compiler.is_compiling()
        if is_compiled or not hasattr(ids, AS_THE_BASE):
            ids = self.with_aliases(ids)
        if not is_compiled and _may_wait_for(ids):
            self.check_known(ids)
        base_ids = ids.masked_fill(ids >= self._base_rows, 0)
        # The ids ride on the tensor to the next hook: state on `self` would mix up threads.
        base_ids.sidevocab_ids = ids
        return (base_ids, *other_args), kwargs

    def after_embedding(self, module: nn.Module, args: tuple[Any, ...], rows: Tensor) -> Tensor:
        """Return `rows` (..., width) with side rows at the positions of side ids."""
        inputs = self.inputs
        if len(inputs) == 0:
            return rows
        slots = args[0].sidevocab_ids.to(inputs.device) - self.side_start
        side_rows = functional.embedding(slots.clamp(0, len(inputs) - 1), inputs)
        for part in self._trainable_packs():
            side_rows = part.read(slots, side_rows)
        is_side = (slots >= 0).unsqueeze(-1).to(rows.device)
        return torch.where(is_side, side_rows.to(rows), rows)

    def before_id_reader(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give base ids to a table that is indexed by token id, and isn't the embedding."""
        return tuple(
            self._with_stand_ins(arg) if getattr(arg, "dtype", None) in _ID_TYPES else arg
            for arg in args
        )

    def after_head(self, module: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Tensor:
        """Append the side logits: (..., base width) -> (..., side_start + slots).

        The base columns are only copied, so they stay bit-identical unless an alias is active.
        """
        # Other threads may load packs meanwhile, so the caller's mask alone sets the width.
        logit_mask = self._current_mask(len(logits))
        width = logit_mask.mask.shape[-1]
        if width == 0:
            return logits
        aliases, outputs, bias, anchors = self.aliases, self.outputs, self.bias, self.anchors
        size = min(width, len(outputs), len(bias), len(anchors))
        for part in self._trainable_packs():
            outputs, bias = part.write(outputs, bias)
        hidden = args[0].to(outputs)
        is_written = self._is_written(logit_mask, logits)
        # A compiled graph computes every id, so that a switch changes a tensor and nothing else.
        is_compiled = torch.compiler.is_compiling()
        if is_compiled:
            spans = [slice(0, size)]
        else:
            spans = [span for span in logit_mask.spans if span.stop <= size]
        any_free = is_compiled or self._has_unanchored_rows

        # On a CPU, arithmetic is dearer than more calls, so a row skips the other rows' packs.
        is_sparse = logits.is_cpu and not is_compiled and len(logits) == len(logit_mask.mask)
        rows_by_start = logit_mask.rows_by_start if is_sparse else None

        added = self.side_start + width - logits.shape[-1]
        widened = torch.cat([logits, logits.new_full((*logits.shape[:-1], added), MASKED)], dim=-1)
        for span in spans:
            rows = rows_by_start[span.start] if rows_by_start else slice(None)
            head = LinearHead(outputs[span], bias[span])
            side = side_logits(hidden[rows], logits[rows], head, anchors[span], any_free=any_free)
            is_own = is_written[rows] if rows_by_start else is_written
            ids = slice(self.side_start + span.start, self.side_start + span.stop)
            widened[rows, ..., ids] = side.where(is_own[..., span], MASKED)
        if len(aliases):
            slots = aliases.slots.clamp(max=size - 1)  # Any further ones aren't the caller's.
            head = LinearHead(outputs[slots], bias[slots])
            own = side_logits(hidden, logits, head, anchors[slots], any_free=any_free)
            aliases.write(widened, own, logit_mask.mask)
        return widened

    def whole_head(self, base: LinearHead) -> LinearHead:
        """Return the plain head that gives what `after_head` makes of the logits of `base`."""
        outputs, bias = self.outputs.float(), self.bias.float()
        for part in self._trainable_packs():
            outputs, bias = part.write(outputs, bias)
        device, gap = base.weight.device, self.side_start - len(base.weight)
        own = LinearHead(outputs.to(device), bias.to(device))
        side = fold_anchors(base, own, self.anchors.to(device))
        mask, aliases = self._current_mask(batch_size=0).mask, self.aliases
        is_written = aliases.hidden_from(mask).to(device)
        rows = functional.pad(side.weight * is_written[:, None], (0, 0, gap, 0))
        bias = functional.pad(side.bias.where(is_written, MASKED), (gap, 0), value=MASKED)
        whole = LinearHead(
            torch.cat([base.weight, rows.to(base.weight)]),
            torch.cat([base.bias, bias.to(base.bias)]),
        )
        if len(aliases):
            slots, base_ids = (indices.to(device) for indices in aliases.in_use(mask))
            whole.weight[base_ids] = side.weight[slots].to(base.weight)
            whole.bias[base_ids] = side.bias[slots].to(base.bias)
        return whole

    def after_capped_model(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Mask again, for models whose cap on logits lifts masked ones back within reach."""
        if hasattr(output, "logits"):
            logits = output.logits
        elif isinstance(output, tuple):  # It may start with a scalar loss.
            logits = next(tensor for tensor in output if tensor.ndim > 0)
        else:  # A fused loss builds no logits.
            return
        width = logits.shape[-1] - self.side_start
        if width > 0:
            is_written = self._is_written(self._current_mask(len(logits)), logits)
            is_written = functional.pad(is_written, (0, width - is_written.shape[-1]))
            logits[..., self.side_start :].masked_fill_(~is_written, MASKED)

    def side_part_of(self, base_bias: Tensor) -> Tensor:
        """Return what to append to a bias on the base logits, so each id gets its anchor's."""
        width = self._current_mask(batch_size=0).mask.shape[-1]
        anchors = self.anchors[:width].to(base_bias.device)
        gap = self.side_start - base_bias.shape[-1] if width else 0
        return functional.pad(at_anchors(base_bias, anchors), (gap, width - len(anchors)))

    def _current_mask(self, batch_size: int) -> LogitMask:
        return open_requests.logit_mask(self, self.logit_mask, batch_size)

    def _is_written(self, logit_mask: LogitMask, logits: Tensor) -> Tensor:
        mask, aliases = logit_mask.mask_for(logits), self.aliases
        return aliases.hidden_from(mask) if len(aliases) else mask

    def _trainable_packs(self) -> list[TrainablePack]:
        return [part for part in self.learners.values() if isinstance(part, TrainablePack)]

    def _with_stand_ins(self, ids: Tensor) -> Tensor:
        base_ids = ids.masked_fill(ids >= self._base_rows, 0)
        if len(self.stand_ins) == 0:
            return base_ids
        slots = (ids - self.side_start).clamp(0, len(self.stand_ins) - 1)
        return torch.where(ids >= self.side_start, self.stand_ins.to(ids)[slots], base_ids)


def while_decoding(run: Callable[[], T]) -> T:
    """Call `run`, sparing steps of one token the check of their ids. The caller checks them all."""
    context = copy_context()  # No interrupt can leave the variable set outside a copy.
    context.run(_IS_DECODING.set, True)
    return context.run(run)


def _may_wait_for(ids: Tensor) -> bool:
    if _IS_DECODING.get() and ids.ndim == 2 and ids.shape[1] == 1:
        return False
    return not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
