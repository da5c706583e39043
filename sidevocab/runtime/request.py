"""The packs that one caller asked for, in place of the model's active ones.

All request state is in `open_requests`.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from sidevocab.runtime.selection import LogitMask, Selection


class Request:
    """The packs for each row of one batch.

    Attributes:
        router: The router of the model that the request is for.
        rows: A selection for each row, or a single one if all rows share it.
        logit_mask: The side ids that those rows may write.
    """

    def __init__(self, router: nn.Module, rows: Sequence[Selection]) -> None:
        self.router = router
        if len(set(rows)) == 1:
            self.rows = rows[:1]
            self.logit_mask = rows[0].logit_mask
        else:
            self.rows = rows
            self.logit_mask = LogitMask.by_row([row.logit_mask for row in rows])


class _OpenRequests:
    """Keeps the open requests of each thread or asyncio task.

    Compiled code can't read a `ContextVar`, so it follows its thread's latest request instead.
    """

    class _PerThread(threading.local):
        def __init__(self) -> None:
            self.requests: list[Request] = []
            self.latest: Request | None = None

    def __init__(self) -> None:
        self._context: ContextVar[tuple[Request, ...]] = ContextVar("requests", default=())
        self._thread = self._PerThread()

    @contextmanager
    def open(self, request: Request) -> Iterator[None]:
        """Have the model follow `request` for a block, in this thread or task alone."""
        thread_requests = self._thread.requests
        token = self._context.set((request, *self._context.get()))
        thread_requests.append(request)
        self._thread.latest = request
        try:
            yield
        finally:
            thread_requests.remove(request)  # Tasks may end in any order.
            self._thread.latest = thread_requests[-1] if thread_requests else None
            self._context.reset(token)

    def current(self, router: nn.Module) -> Request | None:
        """Return the caller's innermost request on the model that has `router`, if any."""
        if torch.compiler.is_compiling():
            latest = self._thread.latest
            return latest if latest is not None and latest.router is router else None
        for request in self._context.get():
            if request.router is router:
                return request
        return None


open_requests = _OpenRequests()
