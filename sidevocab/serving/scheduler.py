"""The one thread that touches the model, and the queue in front of it."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from sidevocab.generation.batching.job import Job, Worker
from sidevocab.serving.errors import ApiError

T = TypeVar("T")


@dataclass(eq=False)
class _Request:
    waiting: deque[Job]
    running: list[Job] = field(default_factory=list)

    def __len__(self) -> int:
        # A client may have its answer, and ask again, before the step has ended.
        return len(self.waiting) + sum(not job.has_finished for job in self.running)


class Scheduler:
    """Shares a worker's places among requests, and runs calls between its steps.

    Args:
        worker: Runs the jobs.
        places: The most jobs that it has at once.
        room: The most that are running or waiting.
    """

    def __init__(self, worker: Worker[Any], places: int, room: int) -> None:
        self._worker, self._places, self._room = worker, places, room
        self._requests: list[_Request] = []
        self._lock = threading.Lock()
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def load(self) -> dict[str, int]:
        """How many jobs are running, and how many are waiting."""
        waiting = sum(len(request.waiting) for request in self._requests)
        return {"running": len(self._worker), "waiting": waiting}

    def start(self) -> None:
        """Start its thread."""
        self._thread.start()

    def stop(self) -> None:
        """End its thread after the present step."""
        self._is_stopping = True
        self._wake()
        self._thread.join()

    def check_running(self) -> None:
        """Raise an error if its thread has ended."""
        if self._is_stopping:
            raise ApiError(503, "The model's thread has stopped. Restart the server.")

    def check_room(self, count: int) -> None:
        """Raise an error unless there is room for so many more jobs."""
        self.check_running()
        if count > self._room:
            raise ApiError(400, f"A request may ask for at most {self._room:,} sequences in all.")
        # No request counts for more than a batch, so that one can't shut out the others.
        if sum(min(size, self._places) for size in [count, *map(len, self._requests)]) > self._room:
            raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all of `jobs`, or raise an error and queue none."""
        with self._lock:
            self.check_room(len(jobs))
            self._requests = [*self._requests, _Request(deque(jobs))]
        self._wake()

    def call(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Run `function` between two steps. This takes no lock, so a finalizer may call it."""
        future: Future[T] = Future()
        self._calls.put(partial(_settle, future, partial(function, *args)))
        return future

    def _wake(self) -> None:
        self._calls.put(lambda: None)

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._step()
        finally:  # Whatever ends the thread, no client is left waiting.
            with self._lock:
                self._is_stopping = True
            for request in self._requests:
                for job in *request.running, *request.waiting:
                    job.fail(ApiError(503, "The server stopped before it could answer."))
                    job.finish()

    def _step(self) -> None:
        if not self._requests:
            self._calls.get()()
        for _ in range(self._calls.qsize()):
            self._calls.get()()
        with self._lock:
            self._admit()
        if len(self._worker):
            self._worker.step()
        with self._lock:
            self._forget_finished()

    def _admit(self) -> None:
        """Give each free place to the request that has fewest. Equals take turns."""
        # A job keeps its place to the end, so some are left for requests that have none yet.
        shared = self._places - math.ceil(self._places / 4)
        while waiting := [request for request in self._requests if request.waiting]:
            request = min(waiting, key=lambda request: len(request.running))
            if len(self._worker) >= (shared if request.running else self._places):
                return
            job = request.waiting.popleft()
            job.rank = len(request.running)
            request.running.append(job)
            self._worker.add(job)
            self._requests = sorted(self._requests, key=lambda other: other is request)

    def _forget_finished(self) -> None:
        for request in self._requests:
            for job in [job for job in request.waiting if job.is_stopped]:
                request.waiting.remove(job)
                job.finish()
            request.running = [job for job in request.running if not job.has_finished]
        self._requests = list(filter(len, self._requests))


def in_passing_thread(function: Callable[..., T], *args: object) -> Future[T]:
    """Run `function`, which uses torch, in a thread that then ends.

    A thread keeps its OpenMP workers. Once there are more than cores, the scheduler's sleep
    between operations where they would spin, and a pass takes a quarter longer.
    """
    future: Future[T] = Future()
    threading.Thread(target=_settle, args=(future, partial(function, *args)), daemon=True).start()
    return future


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
