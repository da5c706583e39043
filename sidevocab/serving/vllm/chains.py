"""Drafting a chain for each of many sequences at once, with no wait for the device."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.generation.drafting.sources import DraftSources
from sidevocab.generation.drafting.tree import NOISE_WEIGHT
from sidevocab.model.drafter import LONGEST_MATCH, UNSEEN, Places, match_lengths
from sidevocab.pack.selection import Selection
from sidevocab.serving.vllm.base import Base

_WINDOW = 2048  # How many of the latest tokens a draft may copy from.
_PLACES_AT_ONCE = 2**17
_ROWS_AT_ONCE = 4096
_NONE = -1

Pick = Callable[[Tensor, int], Tensor]
"""Chooses an id for each row of some logits (rows, all ids), with the noise of a coming step."""


class ChainDrafter:
    """A pack's drafter, with tables in place of the dictionaries that `TreeBuilder` keeps.

    It keeps nothing about a sequence, so a prompt from the prefix cache drafts like any other.

    Args:
        base: The model.
        selection: The pack, which drafts.
        embed: Gives the input embeddings of ids, with the pack's.
        rows: (ids, width), the drafter's output row of each id, if they are at hand.
    """

    def __init__(
        self,
        base: Base,
        selection: Selection,
        embed: Callable[[Tensor], Tensor],
        rows: Tensor | None = None,
    ) -> None:
        view = SimpleNamespace(device=base.device, embed=embed)
        runner: Any = SimpleNamespace(
            device=base.device, view=view, without_user_hooks=lambda make: make()
        )
        source = DraftSources().of(selection, runner)
        assert source
        self._source, self._embed, self._width = source, embed, base.width
        every_id = range(selection.id_stop)
        chunks = (every_id[first : first + _ROWS_AT_ONCE] for first in every_id[::_ROWS_AT_ONCE])
        if rows is None:
            rows = torch.cat([source.rows(ids)[1].to(base.dtype) for ids in chunks])
        self.rows = rows
        self._phrases = source.tokens.new_tensor([_NONE, *source.phrases])

        # A term is read as its last piece. One that is never written is copied piece by piece.
        forms, _ = selection.spellings()
        written = [source.as_written([token_id]) for token_id in every_id]
        tensor = source.tokens.new_tensor
        self._last_pieces = tensor([forms.get(i, [i])[-1] for i in every_id])
        self._pieces = tensor([piece for pieces in written for piece in pieces])
        self._lengths = tensor(list(map(len, written)))
        self._ends = self._lengths.cumsum(0)
        self._longest = max(map(len, written))

    def window(self, length: int) -> tuple[int, int]:
        """Return how many places sequences of `length` ids need, and how many to draft at once."""
        size = min(len(self._phrases) + length * self._longest, _WINDOW)
        return size, _PLACES_AT_ONCE // size

    def draft(
        self, states: Tensor, ids: Tensor, temperatures: Tensor, pick: Pick, count: int
    ) -> Tensor:
        """Return `count` ids for each sequence: (rows, count).

        Args:
            states: (rows, head width), from which each one's last id was chosen.
            ids: (rows, places), each one's latest ids, with -1 before its start.
            temperatures: (rows,), those of sampling.
            pick: The sampler.
            count: The length of a chain.
        """
        source, ids = self._source, self._as_written(ids)
        size, is_unseen = ids.shape[1], ids[:, None] == _NONE
        slot_ids = torch.cat([source.tokens.expand(len(ids), -1), ids.clamp(min=0)], dim=1)
        rows = self.rows[ids].float()
        log_distances = torch.arange(size, 0, -1, device=ids.device).log()[None]
        matches = match_lengths(ids, ids.new_full((1,), size - 1))
        # This weighs the drafter's guess against the noise as `TreeBuilder` does.
        trust = 1 / (NOISE_WEIGHT * temperatures.clamp(min=0.01))

        state, chain = source.drafter.first_state(states)[:, None], [ids[:, -1]]
        for level in range(count):
            read = self._last_pieces[chain[-1]]
            inputs, _ = source.drafter.rows(read, self._embed(read))
            places = Places(rows, matches.masked_fill(is_unseen, UNSEEN), log_distances)
            state, *logits = source.drafter(state, inputs[:, None], places, source.head)
            by_slot = torch.cat(logits, dim=2).softmax(2)[:, 0, :-1]
            masses = by_slot.new_zeros(len(ids), self._width).scatter_add_(1, slot_ids, by_slot)
            chain.append(pick(masses.log_().mul_(trust[:, None]), level))
            is_same = (ids == chain[-1][:, None])[:, None]
            matches = functional.pad((matches + 1).clamp(max=LONGEST_MATCH) * is_same, (1, -1))
        return torch.stack(chain[1:], dim=1)

    def _as_written(self, ids: Tensor) -> Tensor:
        """Return as many of the last tokens of each text, once it is spelled as a copy would be.

        The source's phrases come before the text, and -1 before those.
        """
        is_known = (ids >= 0) & (ids < len(self._lengths))
        ids = ids * is_known
        ends = (self._lengths[ids] * is_known).cumsum(1)
        places = ends[:, -1:] + torch.arange(-ids.shape[1], 0, device=ids.device)
        owners = torch.searchsorted(ends, places, right=True).clamp(max=ids.shape[1] - 1)
        pieces = self._ends[ids.gather(1, owners)] + places - ends.gather(1, owners)
        phrases = self._phrases[(places + len(self._phrases)).clamp(0, len(self._phrases) - 1)]
        return torch.where(places >= 0, self._pieces[pieces.clamp(min=0)], phrases)
