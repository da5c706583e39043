"""Which side ids get logits: for the whole model, or for one thread's call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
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
    """The latest request, for compiled code, which can't read a `ContextVar`."""

    def __init__(self) -> None:
        self.open: dict[object, tuple[Any, Any]] = {}
        self.router: object = None
        self.emission: Any = None


_this_thread = _ThisThread()
_this_call: ContextVar[tuple[tuple[object, Emission], ...]] = ContextVar("emissions", default=())


def requested(router: object) -> Emission | None:
    if torch.compiler.is_compiling():
        return _this_thread.emission if _this_thread.router is router else None
    return next((emission for owner, emission in _this_call.get() if owner is router), None)


@contextmanager
def emitting(router: object, emission: Emission) -> Iterator[None]:
    """For a block, and in this thread or task alone, have `router` follow `emission`."""
    thread, key = _this_thread, object()
    token = _this_call.set(((router, emission), *_this_call.get()))
    thread.router, thread.emission = thread.open[key] = router, emission
    try:
        yield
    finally:
        del thread.open[key]  # Tasks may end in any order.
        thread.router, thread.emission = [(None, None), *thread.open.values()][-1]
        _this_call.reset(token)
