"""The one thread that touches the model, and the queue in front of it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from sidevocab.batching.job import Job, Worker
from sidevocab.serving.config import ServerConfig
from sidevocab.serving.errors import ApiError

T = TypeVar("T")


class Scheduler:
    """Gives jobs to a worker in the order that they came, and runs calls between its steps."""

    def __init__(self, worker: Worker[Any], config: ServerConfig) -> None:
        self._worker, self._config = worker, config
        self._waiting: deque[Job] = deque()
        self._submitted: WeakSet[Job] = WeakSet()
        self._lock = threading.Lock()
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def load(self) -> dict[str, int]:
        """How many jobs are running, and how many are waiting."""
        return {"running": len(self._worker), "waiting": len(self._waiting)}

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
        room = self._config.max_batch + self._config.max_queue
        if count > room:
            raise ApiError(400, f"A request may ask for at most {room:,} sequences in all.")
        if count + len(self._worker) + len(self._waiting) > room:
            raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all of `jobs`, or raise an error and queue none."""
        with self._lock:
            self.check_room(len(jobs))
            self._waiting += jobs
            self._submitted.update(jobs)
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
            for job in list(self._submitted):
                job.fail(ApiError(503, "The server stopped before it could answer."))
                job.finish()

    def _step(self) -> None:
        if not (self._waiting or len(self._worker)):
            self._calls.get()()
        for _ in range(self._calls.qsize()):
            self._calls.get()()
        self._admit()
        if len(self._worker):
            self._worker.step()

    def _admit(self) -> None:
        with self._lock:
            for job in [job for job in self._waiting if job.is_stopped]:
                self._waiting.remove(job)
                job.finish()
            while self._waiting and len(self._worker) < self._config.max_batch:
                self._worker.add(self._waiting.popleft())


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
