"""Which side ids a caller may generate, when threads, tasks and the rows of a batch differ."""

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


@dataclass(eq=False)
class LogitMask:
    """The side ids that get logits.

    Attributes:
        mask: (slots,), or (rows, slots) where the rows of a batch differ.
        spans: Slices of slots, in order, that cover all that the mask allows. A pass computes only
            these, so that inactive packs cost it nothing.
        rows_by_start: Where the rows differ, those that need each span, by its first slot.
    """

    mask: Tensor
    spans: tuple[slice, ...]
    rows_by_start: Mapping[int, list[int]] | None = None

    @classmethod
    def by_row(cls, rows: Sequence["LogitMask"]) -> "LogitMask":
        """Stack one mask for each row of a batch. Those from before a load may be shorter."""
        spans = {span.start: span for row in rows for span in row.spans}
        masks = pad_sequence([row.mask.to(rows[0].mask.device) for row in rows], batch_first=True)
        rows_by_start = {
            start: [index for index, row in enumerate(rows) if span in row.spans]
            for start, span in spans.items()
        }
        return cls(masks, tuple(spans[start] for start in sorted(spans)), rows_by_start)

    def mask_for(self, logits: Tensor) -> Tensor:
        """Return the mask in a shape that broadcasts over (batch, length, slots)."""
        mask = self.mask.to(logits.device)
        if not torch.compiler.is_compiling():
            self.mask = mask  # If the model has moved, the mask is copied only once.
        if mask.ndim == 1:
            return mask
        beams = len(logits) // len(mask)  # The beams of a row are next to each other.
        return mask.repeat_interleave(beams, dim=0)[:, None]


class _Row(Protocol):
    logit_mask: LogitMask


RowT = TypeVar("RowT", bound=_Row)


class Request(Generic[RowT]):
    """One caller's choice of packs for each row of a batch, in place of the model's active ones.

    Attributes:
        router: The router of the model that the request is for.
        rows: The packs of each row, or a single entry if all rows have the same.
        logit_mask: The side ids that those rows may generate.
        has_ended: Whether its block is over. A task that was started inside may outlive it.
    """

    def __init__(self, router: nn.Module, rows: Sequence[RowT]) -> None:
        self.router = router
        self.has_ended = False
        self.set_rows(rows)

    def set_rows(self, rows: Sequence[RowT]) -> None:
        """Give the rows these packs."""
        if len(set(rows)) == 1:
            self.rows = rows[:1]
            self.logit_mask = rows[0].logit_mask
        else:
            self.rows = rows
            self.logit_mask = LogitMask.by_row([row.logit_mask for row in rows])


class _OpenRequests:
    """The open requests of each thread or asyncio task.

    Compiled code can't read a `ContextVar`, so it reads a thread-local list. That is wrong only
    while some task has a request open, and then it calls the custom operator `_mask_of_caller`.
    """

    class _PerThread(threading.local):
        def __init__(self) -> None:
            self.requests: list[Request[Any]] = []

    def __init__(self) -> None:
        self._context: ContextVar[tuple[Request[Any], ...]] = ContextVar("requests", default=())
        self._thread = self._PerThread()
        self._in_tasks: set[Request[Any]] = set()
        self._is_any_in_a_task = False  # Compiled code guards on this, and not on the whole set.
        self._lock = threading.Lock()

    @contextmanager
    def open(self, request: Request[RowT]) -> Iterator[None]:
        """Have the model follow `request` for a block, in this thread or task alone."""
        thread_requests = self._thread.requests
        try:
            self._context.set((request, *self._context.get()))
            thread_requests.insert(0, request)
            self._set_in_task(request, _is_loop_running())
            yield
        finally:  # Blocks may end in any order, as those in tasks and generators do.
            self._context.set(tuple(other for other in self._context.get() if other is not request))
            thread_requests[:] = [other for other in thread_requests if other is not request]
            self._set_in_task(request, False)

    def of_caller(self, router_id: int) -> list[Request[Any]]:
        """Return the caller's requests on the router that has this `id`, innermost first."""
        return [
            request
            for request in self._context.get()
            if id(request.router) == router_id and not request.has_ended
        ]

    def logit_mask(self, router: nn.Module, default: LogitMask, batch_size: int) -> LogitMask:
        """Return the mask of the caller's innermost request, or `default`. It can be compiled."""
        if not torch.compiler.is_compiling():
            requests = self.of_caller(id(router))
        elif self._is_any_in_a_task:
            return LogitMask(_mask_of_caller(default.mask, id(router), batch_size), ())
        else:
            requests = [request for request in self._thread.requests if request.router is router]
        return requests[0].logit_mask if requests else default

    def _set_in_task(self, request: Request[RowT], is_in_task: bool) -> None:
        with self._lock:
            (self._in_tasks.add if is_in_task else self._in_tasks.discard)(request)
            self._is_any_in_a_task = bool(self._in_tasks)


open_requests = _OpenRequests()


@torch.library.custom_op(
    "sidevocab::mask_of_caller", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _mask_of_caller(default: Tensor, router_id: int, batch_size: int) -> Tensor:
    """Look the mask up each time a compiled graph runs: (slots,) -> (batch_size, slots)."""
    requests = open_requests.of_caller(router_id)
    rows = torch.atleast_2d(requests[0].logit_mask.mask if requests else default).to(default)
    rows = functional.pad(rows, (0, len(default) - rows.shape[1]))
    return rows.repeat_interleave(batch_size // len(rows), dim=0)


@_mask_of_caller.register_fake
def _shape_of_mask(default: Tensor, router_id: int, batch_size: int) -> Tensor:
    return default.new_empty(batch_size, default.shape[0])


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
