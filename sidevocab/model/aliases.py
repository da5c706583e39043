"""Base tokens that packs have given side rows, and that keep their old ids.

Such a token's rows are stored under a side id, its alias, which is never encoded or generated.
While its pack is active, the token is read with the alias's row and written with its logit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

_NONE = -1


class Aliases(nn.Module):
    """The aliases of all loaded packs. It is replaced and never edited, as passes may be running.

    Several packs may have an alias for one token. The caller's `LogitMask` allows at most one.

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

    def read(self, ids: Tensor, mask: Tensor, side_start: int) -> Tensor:
        """Return `ids` (batch, ...) with active aliases in place of their tokens.

        Args:
            ids: Token ids. The beams of each of the mask's rows follow one another.
            mask: (slots,) or (rows, slots), as in `LogitMask`.
            side_start: The id of the first slot.
        """
        active = self._active(mask)
        if ids.ndim < 2:  # They are no batch, as when a model looks up its image token.
            active = active[:1]
        by_row = ids.to(self.base_ids).reshape(len(active), -1).contiguous()
        tokens = torch.bucketize(by_row, self.base_ids).clamp(max=len(self.base_ids) - 1)
        aliases = active.gather(1, tokens)
        has_alias = (self.base_ids[tokens] == by_row) & (aliases != _NONE)
        alias_ids = side_start + self.slots[aliases]
        return torch.where(has_alias, alias_ids, by_row).view(ids.shape).to(ids)

    def write(self, logits: Tensor, alias_logits: Tensor, mask: Tensor) -> None:
        """Put the logits of the active aliases in their tokens' columns, in place.

        Args:
            logits: (batch, ..., ids), contiguous.
            alias_logits: (batch, ..., aliases)
            mask: As for `read`.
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

    def hidden_from(self, is_written: Tensor) -> Tensor:
        """Return a mask (..., slots) with the aliases taken out, since they are never generated."""
        slots = torch.arange(is_written.shape[-1], device=is_written.device)
        return is_written & ~torch.isin(slots, self.slots.to(slots.device))

    def _active(self, mask: Tensor) -> Tensor:
        """Return the index of each token's active alias, or `_NONE`: (rows, tokens)."""
        rows = torch.atleast_2d(mask.to(self.slots.device))
        # A request's mask keeps its width while other packs are loaded.
        is_active = functional.pad(rows, (0, self._slot_count))[:, self.slots]
        indices = torch.arange(len(self), device=rows.device).where(is_active, _NONE)
        nothing = indices.new_full((len(rows), len(self.base_ids)), _NONE)
        return nothing.scatter_reduce(1, self.tokens.expand_as(indices), indices, "amax")
