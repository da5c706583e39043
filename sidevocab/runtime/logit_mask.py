"""Which side ids get logits: for the whole model, or for one thread's call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LogitMask(NamedTuple):
    mask: Tensor
    """(side ids,), or (rows, side ids) where the rows of a batch differ."""
    spans: tuple[slice, ...]
    """In order. They cover all that is emitted, so that other packs cost a step nothing."""

    @classmethod
    def by_row(cls, rows: Sequence["LogitMask"]) -> "LogitMask":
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
        self.logit_mask: Any = None


_this_thread = _ThisThread()
_this_call: ContextVar[tuple[tuple[object, LogitMask], ...]] = ContextVar("emissions", default=())


def requested(router: object) -> LogitMask | None:
    if torch.compiler.is_compiling():
        return _this_thread.logit_mask if _this_thread.router is router else None
    return next((logit_mask for owner, logit_mask in _this_call.get() if owner is router), None)


@contextmanager
def emitting(router: object, logit_mask: LogitMask) -> Iterator[None]:
    """For a block, and in this thread or task alone, have `router` follow `logit_mask`."""
    thread, key = _this_thread, object()
    token = _this_call.set(((router, logit_mask), *_this_call.get()))
    thread.router, thread.logit_mask = thread.open[key] = router, logit_mask
    try:
        yield
    finally:
        del thread.open[key]  # Tasks may end in any order.
        thread.router, thread.logit_mask = [(None, None), *thread.open.values()][-1]
        _this_call.reset(token)
