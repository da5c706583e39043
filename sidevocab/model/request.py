"""The packs that one caller asked for, in place of the model's active ones.

All request state is in `open_requests`.
"""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from sidevocab.model.selection import LogitMask, Selection


class Request:
    """The packs for each row of one batch.

    Attributes:
        router: The router of the model that the request is for.
        rows: A selection for each row, or a single one if all rows share it.
        logit_mask: The side ids that those rows may write.
        is_binding: Whether it still counts, for a task that was started inside its block.
    """

    def __init__(self, router: nn.Module, rows: Sequence[Selection]) -> None:
        self.router = router
        self.is_binding = True
        self.set_rows(rows)

    def set_rows(self, rows: Sequence[Selection]) -> None:
        """Give the rows these packs."""
        if len(set(rows)) == 1:
            self.rows = rows[:1]
            self.logit_mask = rows[0].logit_mask
        else:
            self.rows = rows
            self.logit_mask = LogitMask.by_row([row.logit_mask for row in rows])


class _OpenRequests:
    """Keeps the open requests of each thread or asyncio task.

    Compiled code can't read a `ContextVar`, so it follows its thread's requests instead. That is
    the same thing until a task opens one. While one does, it calls out to `_mask_of_caller`.
    """

    class _PerThread(threading.local):
        def __init__(self) -> None:
            self.requests: list[Request] = []

    def __init__(self) -> None:
        self._context: ContextVar[tuple[Request, ...]] = ContextVar("requests", default=())
        self._thread = self._PerThread()
        self._in_tasks: set[Request] = set()
        self._is_any_in_a_task = False
        self._lock = threading.Lock()

    @contextmanager
    def open(self, request: Request) -> Iterator[None]:
        """Have the model follow `request` for a block, in this thread or task alone."""
        thread_requests = self._thread.requests
        try:
            self._context.set((request, *self._context.get()))
            thread_requests.insert(0, request)
            self._set_in_task(request, asyncio._get_running_loop() is not None)
            yield
        finally:  # Blocks may end in any order, as those in tasks and generators do.
            self._context.set(tuple(other for other in self._context.get() if other is not request))
            thread_requests[:] = [other for other in thread_requests if other is not request]
            self._set_in_task(request, False)

    def of_caller(self, router_id: int) -> list[Request]:
        """Return the caller's requests on the router that has this `id`, innermost first."""
        requests = self._context.get()
        return [
            request
            for request in requests
            if id(request.router) == router_id and request.is_binding
        ]

    def current(self, router: nn.Module) -> Request | None:
        """Return the caller's innermost request on the model that has `router`, if any."""
        return next(iter(self.of_caller(id(router))), None)

    def logit_mask(self, router: nn.Module, default: LogitMask, batch_size: int) -> LogitMask:
        """Return the mask of the caller's request, or else `default`. It may be compiled."""
        if not torch.compiler.is_compiling():
            current = self.current(router)
            return default if current is None else current.logit_mask
        if self._is_any_in_a_task:
            return LogitMask(_mask_of_caller(default.mask, id(router), batch_size), ())
        for request in self._thread.requests:
            if request.router is router:
                return request.logit_mask
        return default

    def _set_in_task(self, request: Request, is_in_task: bool) -> None:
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
    rows = nn.functional.pad(rows, (0, len(default) - rows.shape[1]))
    return rows.repeat_interleave(batch_size // len(rows), dim=0)


@_mask_of_caller.register_fake
def _shape_of_mask(default: Tensor, router_id: int, batch_size: int) -> Tensor:
    return default.new_empty(batch_size, default.shape[0])
