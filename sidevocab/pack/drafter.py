"""A pack's drafter, with its weights as they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sidevocab.model.drafter import Drafter
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.part import compress, expand, fill_in_zeros


@dataclass(frozen=True, eq=False)
class StoredDrafter:
    """The state dict of a `Drafter`, on the CPU and as `compress` gives it."""

    stored: Mapping[str, Tensor]

    @classmethod
    def of(cls, drafter: Drafter) -> "StoredDrafter":
        """Round the weights of `drafter`, and store them."""
        return cls(compress({name: tensor.cpu() for name, tensor in drafter.state_dict().items()}))

    @classmethod
    def checked(
        cls, saved: Mapping[str, Tensor], token_count: int, base: BaseFingerprint
    ) -> "StoredDrafter":
        """Take the tensors from a file. Raise `ValueError` unless they make a drafter."""
        with torch.device("meta"):
            blank = blank_drafter(base, token_count).state_dict()
        stored = fill_in_zeros(saved, blank)
        tokens = stored["tokens"]
        if tokens[0] < 0 or tokens[-1] >= base.vocabulary_size or (tokens.diff() <= 0).any():
            raise ValueError("the drafter's tokens aren't base ids in ascending order")
        return cls(stored)

    def weights(self, base: BaseFingerprint) -> Drafter:
        """Return a new copy of the weights, in fp32 on the CPU."""
        drafter = blank_drafter(base, len(self.stored["tokens"]))
        drafter.load_state_dict(expand(self.stored))
        return drafter


def blank_drafter(base: BaseFingerprint, token_count: int = 0) -> Drafter:
    """Return a drafter of zeros that fits `base`. With no tokens, it copies by a fixed rule."""
    head_width = base.head_width or base.embedding_width
    return Drafter(token_count, base.embedding_width, head_width).requires_grad_(False)
