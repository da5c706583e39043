"""A pack's tensors in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm import SamplingParams

from sidevocab.errors import PackError
from sidevocab.model.head import LinearHead, Rows, fold_anchors
from sidevocab.model.hooks import cloned_rows
from sidevocab.pack import Pack
from sidevocab.pack.logits_processors import TermLogitsProcessor
from sidevocab.pack.selection import LoadedPack, LoadOptions, Selection
from sidevocab.serving.vllm.base import Base
from sidevocab.serving.vllm.chains import ChainDrafter
from sidevocab.serving.vllm.settings import NAME
from sidevocab.tokenization.term_index import TermIndex


@dataclass(frozen=True, eq=False)
class Writer:
    """What a pack does to the logits of one kind of request.

    Attributes:
        columns: (written,) The ids that it scores: side ids, and base tokens that it trained.
        head: Their rows, with their anchors' folded in.
        pointer: As `TermLogitsProcessor.correct`, if the pack has one.
        drafter: Its drafter, unless the pack is loaded without.
    """

    columns: Tensor
    head: LinearHead
    pointer: Callable[..., Tensor] | None
    drafter: ChainDrafter | None

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits of `columns`, before any scale: (rows, width) -> (rows, written)."""
        return functional.linear(states, self.head.weight).float() + self.head.bias


class DevicePack:
    """One pack at its ids. It never changes, so a request keeps it whatever is unloaded.

    Args:
        base: The model, which the caller has checked to be the pack's.
        pack: The pack.
        options: How it is used.
        first_id: Where its ids start.

    Attributes:
        embed: Takes ids and the base's embeddings of them, and puts the pack's in their places.
        longest: The most base tokens that one of its ids stands for.
    """

    def __init__(self, base: Base, pack: Pack, options: LoadOptions, first_id: int) -> None:
        view, encoder = base.view, base.tokenizer.backend_tokenizer.base_encoder
        index = TermIndex(options.terms_of(pack), first_id, encoder)
        rows = cloned_rows(view, []) if options.exact else pack.rows(view)
        rows = rows.for_head(view.head_width, base.scale.factor)
        if not rows.fit_in(base.dtype):
            raise PackError("The pack's weights overflow. Get a fresh copy, or build it again.")

        # An id that isn't this pack's has the slot -1.
        slots = torch.full((base.width,), -1, dtype=torch.int32)
        slots[index.ids.start : index.ids.stop] = torch.arange(len(index.ids))
        slots[list(index.aliases.values())] = slots[list(index.aliases)]
        self.embed = embed = partial(
            _embed, rows.inputs.to(base.device, base.dtype), slots.to(base.device)
        )
        self._extra_pieces = np.zeros(base.width, dtype=np.int32)
        self._extra_pieces[list(index.entries)] = [
            max(len(form) - 1, 0) for _, form in index.entries.values()
        ]

        self.longest = 1 + int(self._extra_pieces.max())

        def selected(use: LoadOptions) -> Selection:
            side_ids = range(view.side_start, base.width)
            return Selection({NAME: LoadedPack(pack, index, use, [])}, side_ids, base.device)

        def embed_all(ids: Tensor) -> Tensor:
            return embed(ids, base.embed(ids))

        selection = selected(options)
        drafter = ChainDrafter(base, selection, embed_all) if options.drafting else None
        self._writers = self._read_only_writers = _writers(base, selection, rows, drafter)
        if selection.logit_mask.spans:
            selection = selected(options.model_copy(update={"read_only": True}))
            drafter = drafter and ChainDrafter(base, selection, embed_all, drafter.rows)
            self._read_only_writers = _writers(base, selection, rows, drafter)

    def extra_pieces(self, ids: list[int]) -> int:
        """Return how many more base tokens than ids there are in `ids`."""
        return int(self._extra_pieces[ids].sum())

    def writer_for(self, params: SamplingParams) -> Writer:
        """Return the writer. Grammars and bad words know only base tokens, so they get those."""
        is_read_only = bool(params.structured_outputs or params.bad_words)
        return (self._read_only_writers if is_read_only else self._writers)[params.temperature > 0]


PACKS: dict[str, DevicePack] = {}
"""This worker's packs, by the key that a request carries."""


def pack_of(params: SamplingParams | None) -> DevicePack | None:
    """Return the pack that a request is for, if any."""
    key = (params.extra_args or {}).get(NAME) if params else None
    return PACKS.get(key) if isinstance(key, str) else None


def _embed(table: Tensor, slots: Tensor, ids: Tensor, base_rows: Tensor) -> Tensor:
    own = slots[ids]
    return torch.where(own[:, None] >= 0, table[own], base_rows) if len(table) else base_rows


def _writers(
    base: Base, selection: Selection, rows: Rows, drafter: ChainDrafter | None
) -> tuple[Writer, Writer]:
    """Return the writers for greedy and for sampled requests."""
    loaded = selection.packs[NAME]
    index, device = loaded.term_index, base.device
    slots = loaded.is_written.nonzero()[:, 0]
    ids = [index.ids[slot] for slot in slots.tolist()]
    columns = torch.tensor([index.aliases.get(i, i) for i in ids], dtype=torch.long, device=device)
    head = fold_anchors(
        base.head, LinearHead(rows.outputs[slots], rows.bias[slots]), rows.anchors[slots]
    )
    head = LinearHead(head.weight.to(device, base.dtype), head.bias.to(device))

    def writer(do_sample: bool) -> Writer:
        pointer = TermLogitsProcessor(selection, device, do_sample) if selection.pointer else None
        return Writer(columns, head, pointer.correct if pointer else None, drafter)

    greedy = writer(do_sample=False)
    return greedy, greedy if selection.restraints() is None else writer(do_sample=True)
