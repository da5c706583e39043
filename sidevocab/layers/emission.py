"""Which side ids get logits: for the whole model, or for one thread's call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Emission(NamedTuple):
    mask: Tensor
    """(side ids,), or (rows, side ids) where the rows of a batch differ."""
    spans: tuple[slice, ...]
    """In order. They cover all that is emitted, so that other packs cost a step nothing."""

    @classmethod
    def by_row(cls, rows: Sequence["Emission"]) -> "Emission":
        spans = {span.start: span for row in rows for span in row.spans}
        masks = torch.stack([row.mask for row in rows])
        return cls(masks, tuple(spans[start] for start in sorted(spans)))

    def mask_for(self, logits: Tensor) -> Tensor:
        """To broadcast over (batch, length, side ids). A row's beams follow it in the batch."""
        mask = self.mask.to(logits.device)
        if mask.ndim == 1:
            return mask
        return mask.repeat_interleave(len(logits) // len(mask), dim=0)[:, None]


class _ThisThread(threading.local):
    """Not a `ContextVar`, which a full-graph compile can't read."""

    def __init__(self) -> None:
        self.router: object = None
        self.emission: Any = None


this_thread = _ThisThread()


@contextmanager
def emitting(router: object, emission: Emission) -> Iterator[None]:
    """For a block, and in this thread alone, have `router` follow `emission`."""
    previous = this_thread.router, this_thread.emission
    this_thread.router, this_thread.emission = router, emission
    try:
        yield
    finally:
        this_thread.router, this_thread.emission = previous
