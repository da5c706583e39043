"""The router: the side tables of all loaded packs, and the forward hooks that use them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.model.head import (
    NO_ANCHOR,
    LinearHead,
    SideEmbeddings,
    at_anchors,
    fold_anchors,
    side_logits,
    with_side_embeddings,
)
from sidevocab.model.request import LogitMask, open_requests
from sidevocab.model.view import AS_THE_BASE
from sidevocab.model.weights import TrainablePack

T = TypeVar("T")

MASKED = -1e4
"""The logit of an id that must not be generated. -inf would make a smoothed loss infinite."""

_NONE = -1
_IS_DECODING = ContextVar("is_decoding", default=False)


class Router(nn.Module):
    """Sends side ids to the side tables, and appends their logits to the base's.

    The tables are buffers that are in no state dict. They have the names and meanings of the fields
    of `SideEmbeddings`, and an entry for each slot, which is a side id less `side_start`.

    Args:
        side_start: The first side id.
        empty: Embeddings of no ids, from which the tables take their widths, dtypes and device.
        base_size: How many embeddings the base has. The tokenizer may have more tokens.
        pad_id: The one token that needs no embedding, since it is masked. It is read as id 0.

    Attributes:
        owned: (slots,) Whether a loaded pack owns the id.
        learners: The `TrainablePack`s, by first slot. Checkpoints have this name in their keys.
        is_frozen: Whether the user froze those themselves, and not as part of the whole model.
        aliases: The slots that hold new embeddings of base tokens.
        logit_mask: The ids that may be generated outside a request.
    """

    inputs: Tensor
    outputs: Tensor
    bias: Tensor
    anchors: Tensor
    stand_ins: Tensor

    def __init__(
        self, side_start: int, empty: SideEmbeddings, base_size: int, pad_id: int | None
    ) -> None:
        super().__init__()
        self.side_start = side_start
        self._base_size = base_size
        self._pad_id = pad_id
        for name, table in vars(empty).items():
            self.register_buffer(name, table, persistent=False)
        self.owned: Tensor = nn.Buffer(empty.anchors.bool(), persistent=False)
        self.learners = nn.ModuleDict()
        self.is_frozen = False
        self.aliases = Aliases({})
        self.logit_mask = LogitMask(empty.anchors.bool(), ())
        self._has_unanchored_ids = False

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
                if name == "outputs":  # Column-major, which makes a decoding step faster on a CPU.
                    table = old.new_zeros(old.shape[1], size).T
                else:
                    table = old.new_zeros(size, *old.shape[1:])
                table[: len(old)] = old[:size]
                setattr(self, name, table)

    def place(self, ids: range, embeddings: SideEmbeddings) -> None:
        """Store the embeddings of `ids`. Passes may run meanwhile, as none uses these ids yet."""
        self._has_unanchored_ids |= bool((embeddings.anchors == NO_ANCHOR).any())
        slots = self.slots(ids)
        for name, values in vars(embeddings).items():
            getattr(self, name)[slots] = values
        self.owned[slots] = True

    def add_trainable(self, part: TrainablePack) -> None:
        """Have `part` compute its embeddings in each pass, and make its weights the model's."""
        self.learners[str(part.first_slot)] = part.to(self.device)

    def release(self, ids: range) -> None:
        """Make `ids` unknown again, and drop the trainable packs that computed them."""
        for part in self._trainable_packs():
            if self.side_start + part.first_slot in ids:
                del self.learners[str(part.first_slot)]
        self.owned[self.slots(ids)] = False

    @torch.inference_mode(False)
    def set_aliases(self, base_ids: Mapping[int, int]) -> None:
        """Make these side ids the aliases of these base ids."""
        by_slot = {side_id - self.side_start: base_id for side_id, base_id in base_ids.items()}
        self.aliases = Aliases(by_slot).to(self.device)

    def with_aliases(self, ids: Tensor) -> Tensor:
        """Return `ids` (batch, ...) with the caller's active aliases in place of their tokens."""
        aliases = self.aliases
        if not len(aliases):
            return ids
        mask = self._current_mask(len(ids) if ids.ndim else 1).mask
        return aliases.replace_ids(ids, mask, self.side_start)

    def check_known(self, ids: Tensor) -> None:
        """Raise an error if one of `ids` has no embedding. This synchronises with the device."""
        if ids.clamp(0, self._base_size - 1).equal(ids):
            return
        owned, others = self.owned, ids[(ids < 0) | (ids >= self._base_size)].to(self.device)
        slots = others - self.side_start
        is_owned = functional.pad(owned, (0, 1))[slots.clamp(0, len(owned))]
        if unknown := others[(others < 0) | ((slots >= 0) & ~is_owned)].tolist():
            raise UnknownIdError(unknown[0])
        if self._base_size < self.side_start and (
            added := set(others[slots < 0].tolist()) - {self._pad_id}
        ):
            raise SideVocabError(
                f"Token id {min(added)} was added to the tokenizer, and the model has no embedding "
                "for it. List that token in Pack.from_terms, and make the pack active."
            )

    def before_embedding(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check the ids, and give the base's embedding id 0 in place of each side id."""
        if not args:  # The ids were passed by keyword.
            kwargs = dict(kwargs)
            args = (kwargs.pop(next(iter(kwargs))),)
        ids, *other_args = args
        is_compiled = torch.compiler.is_compiling()
        if is_compiled or not hasattr(ids, AS_THE_BASE):
            ids = self.with_aliases(ids)
        if not is_compiled and _may_synchronise(ids):
            self.check_known(ids)
        base_ids = ids.masked_fill(ids >= self._base_size, 0)
        # The tensor carries the real ids to the next hook: state on `self` would mix up threads.
        base_ids.sidevocab_ids = ids
        return (base_ids, *other_args), kwargs

    def after_embedding(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        """Return `output` (..., width) with side embeddings at the positions of side ids."""
        table = self.inputs
        if len(table) == 0:
            return output
        slots = args[0].sidevocab_ids.to(table.device) - self.side_start
        look_up = partial(functional.embedding, weight=table)
        output = with_side_embeddings(output, slots, look_up, len(table))
        for part in self._trainable_packs():
            output = part.put_embeddings(output, slots)
        return output

    def before_id_reader(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give stand-in base ids to a table, other than the embedding, that takes token ids."""
        id_types = torch.int32, torch.int64
        return tuple(
            self.with_stand_ins(arg) if getattr(arg, "dtype", None) in id_types else arg
            for arg in args
        )

    def with_stand_ins(self, ids: Tensor) -> Tensor:
        """Return `ids` with each side id's stand-in in its place."""
        base_ids = ids.masked_fill(ids >= self._base_size, 0)
        if len(self.stand_ins) == 0:
            return base_ids
        slots = (ids - self.side_start).clamp(0, len(self.stand_ins) - 1)
        return torch.where(ids >= self.side_start, self.stand_ins.to(ids)[slots], base_ids)

    def after_head(self, module: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Tensor:
        """Append the side logits: (..., base ids) -> (..., side_start + slots).

        The base logits are only copied, so they stay bit-identical unless an alias is active.
        """
        # Other threads may load packs meanwhile, so the caller's mask alone sets the width.
        logit_mask = self._current_mask(len(logits))
        width = logit_mask.mask.shape[-1]
        if width == 0:
            return logits
        head, anchors, aliases = self._side_head(self.outputs), self.anchors, self.aliases
        size = min(width, len(head.weight), len(head.bias), len(anchors))
        hidden, is_compiled = args[0].to(head.weight), torch.compiler.is_compiling()

        def score(slots: slice | Tensor, rows: slice | list[int]) -> Tensor:
            own = LinearHead(head.weight[slots], head.bias[slots])
            any_free = is_compiled or self._has_unanchored_ids
            return side_logits(hidden[rows], logits[rows], own, anchors[slots], any_free=any_free)

        # A compiled graph scores every id, so that a switch changes a tensor and nothing else.
        spans = [slice(0, size)] if is_compiled else [s for s in logit_mask.spans if s.stop <= size]
        # On a CPU, arithmetic costs more than extra calls, so a row skips the other rows' packs.
        is_sparse = logits.is_cpu and not is_compiled and len(logits) == len(logit_mask.mask)
        rows_by_start = logit_mask.rows_by_start if is_sparse else None

        is_allowed = aliases.hidden_from(logit_mask.mask_for(logits))
        added = self.side_start + width - logits.shape[-1]
        widened = torch.cat([logits, logits.new_full((*logits.shape[:-1], added), MASKED)], dim=-1)
        for span in spans:
            rows = rows_by_start[span.start] if rows_by_start else slice(None)
            ids = slice(self.side_start + span.start, self.side_start + span.stop)
            widened[rows, ..., ids] = score(span, rows).where(is_allowed[rows][..., span], MASKED)
        if len(aliases):
            slots = aliases.slots.clamp(max=size - 1)  # Any further ones aren't the caller's.
            aliases.replace_logits(widened, score(slots, slice(None)), logit_mask.mask)
        return widened

    def after_capped_model(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        """Mask again, for a model whose soft cap raises masked logits to minus the cap."""
        if hasattr(output, "logits"):
            logits = output.logits
        elif isinstance(output, tuple):  # It may start with a scalar loss.
            logits = next(tensor for tensor in output if tensor.ndim > 0)
        else:  # A fused loss builds no logits.
            return
        width = logits.shape[-1] - self.side_start
        if width > 0:
            is_allowed = self.aliases.hidden_from(self._current_mask(len(logits)).mask_for(logits))
            is_allowed = functional.pad(is_allowed, (0, width - is_allowed.shape[-1]))
            logits[..., self.side_start :].masked_fill_(~is_allowed, MASKED)

    def whole_head(self, base: LinearHead) -> LinearHead:
        """Return one linear head that gives the logits of `base` followed by `after_head`."""
        device, gap = base.weight.device, self.side_start - len(base.weight)
        own = self._side_head(self.outputs.float())
        own = LinearHead(own.weight.to(device), own.bias.to(device))
        side = fold_anchors(base, own, self.anchors.to(device))
        mask, aliases = self._current_mask(batch_size=0).mask, self.aliases
        is_allowed = aliases.hidden_from(mask).to(device)
        weight = functional.pad(side.weight * is_allowed[:, None], (0, 0, gap, 0))
        bias = functional.pad(side.bias.where(is_allowed, MASKED), (gap, 0), value=MASKED)
        whole = LinearHead(
            torch.cat([base.weight, weight.to(base.weight)]),
            torch.cat([base.bias, bias.to(base.bias)]),
        )
        if len(aliases):
            slots, base_ids = (indices.to(device) for indices in aliases.in_use(mask))
            whole.weight[base_ids] = side.weight[slots].to(base.weight)
            whole.bias[base_ids] = side.bias[slots].to(base.bias)
        return whole

    def side_part_of(self, base_bias: Tensor) -> Tensor:
        """Return what to append to a bias on the base logits, so each side id gets its anchor's."""
        width = self._current_mask(batch_size=0).mask.shape[-1]
        anchors = self.anchors[:width].to(base_bias.device)
        gap = self.side_start - base_bias.shape[-1] if width else 0
        return functional.pad(at_anchors(base_bias, anchors), (gap, width - len(anchors)))

    def _current_mask(self, batch_size: int) -> LogitMask:
        return open_requests.logit_mask(self, self.logit_mask, batch_size)

    def _side_head(self, weight: Tensor) -> LinearHead:
        """Return the stored head in the dtype of `weight`, with the trainable packs' put in."""
        head = LinearHead(weight, self.bias.to(weight))
        for part in self._trainable_packs():
            head = part.put_head(head)
        return head

    def _trainable_packs(self) -> list[TrainablePack]:
        return [part for part in self.learners.values() if isinstance(part, TrainablePack)]


class Aliases(nn.Module):
    """The base tokens that loaded packs have new embeddings for, and that keep their old ids.

    Those embeddings are stored under a side id, the token's alias, which is never encoded or
    generated. Several packs may have an alias for one token, but a `LogitMask` allows at most one.
    This module is replaced and never edited, as passes may be running.

    Args:
        base_ids_by_slot: The base id that each alias stands for, by the alias's slot.

    Attributes:
        slots: (aliases,) The slot of each alias.
        base_ids: (tokens,) The ids that have an alias, in ascending order.
        tokens: (aliases,) The index in `base_ids` of each alias's token.
    """

    def __init__(self, base_ids_by_slot: Mapping[int, int]) -> None:
        super().__init__()
        self._slot_count = max(base_ids_by_slot, default=-1) + 1
        slots = torch.tensor(list(base_ids_by_slot), dtype=torch.long)
        ids = torch.tensor(list(base_ids_by_slot.values()), dtype=torch.long)
        base_ids, tokens = ids.unique(return_inverse=True)
        self.slots: Tensor = nn.Buffer(slots, persistent=False)
        self.base_ids: Tensor = nn.Buffer(base_ids, persistent=False)
        self.tokens: Tensor = nn.Buffer(tokens, persistent=False)

    def __len__(self) -> int:
        return len(self.slots)

    def replace_ids(self, ids: Tensor, mask: Tensor, side_start: int) -> Tensor:
        """Return `ids` (batch, ...) with the active aliases in place of their tokens."""
        active = self._active(mask)
        if ids.ndim < 2:  # They are no batch, as when a model looks up its image token.
            active = active[:1]
        by_row = ids.to(self.base_ids).reshape(len(active), -1).contiguous()
        tokens = torch.bucketize(by_row, self.base_ids).clamp(max=len(self.base_ids) - 1)
        aliases = active.gather(1, tokens)
        has_alias = (self.base_ids[tokens] == by_row) & (aliases != _NONE)
        alias_ids = side_start + self.slots[aliases]
        return torch.where(has_alias, alias_ids, by_row).view(ids.shape).to(ids)

    def replace_logits(self, logits: Tensor, alias_logits: Tensor, mask: Tensor) -> None:
        """Put the logits of the active aliases in their tokens' columns, in place.

        Args:
            logits: (batch, ..., ids), contiguous.
            alias_logits: (batch, ..., aliases)
            mask: (slots,) or (rows, slots), as in `LogitMask`.
        """
        active = self._active(mask).to(logits.device)[:, None]
        by_row = logits.view(len(active), -1, logits.shape[-1])
        aliases = active.clamp(min=0).expand(-1, by_row.shape[1], -1)
        new = alias_logits.reshape(len(active), -1, len(self)).gather(2, aliases)
        columns = self.base_ids.to(logits.device)
        by_row[..., columns] = torch.where(active != _NONE, new, by_row[..., columns])

    def in_use(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots of the aliases that `mask` (slots,) allows, and their tokens' ids."""
        is_active = mask.to(self.slots.device)[self.slots]
        return self.slots[is_active], self.base_ids[self.tokens[is_active]]

    def hidden_from(self, mask: Tensor) -> Tensor:
        """Return `mask` (..., slots) with the aliases taken out, since they are never generated."""
        if not len(self):
            return mask
        slots = torch.arange(mask.shape[-1], device=mask.device)
        return mask & ~torch.isin(slots, self.slots.to(mask.device))

    def _active(self, mask: Tensor) -> Tensor:
        """Return the index of each token's active alias, or `_NONE`: (rows, tokens)."""
        rows = torch.atleast_2d(mask.to(self.slots.device))
        # A request's mask keeps its width while other packs are loaded.
        is_active = functional.pad(rows, (0, self._slot_count))[:, self.slots]
        indices = torch.arange(len(self), device=rows.device).where(is_active, _NONE)
        nothing = indices.new_full((len(rows), len(self.base_ids)), _NONE)
        return nothing.scatter_reduce(1, self.tokens.expand_as(indices), indices, "amax")


def while_decoding(run: Callable[[], T]) -> T:
    """Call `run`, with no check of ids in steps of one token. The caller checks them afterwards."""
    context = copy_context()  # No interrupt can leave the variable set outside a copy.
    context.run(_IS_DECODING.set, True)
    return context.run(run)


def _may_synchronise(ids: Tensor) -> bool:
    if _IS_DECODING.get() and ids.ndim == 2 and ids.shape[1] == 1:
        return False
    return not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
