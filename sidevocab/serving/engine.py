"""The one thread that runs the model: the packs that it loads, and the queue in front of it."""

import itertools
import math
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, TypeVar

import llguidance.hf

from sidevocab.generation.batching import Job, Worker
from sidevocab.generation.prompts import end_token_ids
from sidevocab.pack import Pack
from sidevocab.pack.selection import Selection
from sidevocab.pack.untrained import warn_of_untrained
from sidevocab.serving.rules import BASE, ApiError, ServerConfig, model_named
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

T = TypeVar("T")


@dataclass(frozen=True)
class ServedModel:
    """The base with one pack, or with none. The pack stays loaded while anything refers to this."""

    name: str
    selection: Selection
    tokenizer: PackTokenizer
    end_ids: list[int]
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def hidden_tokens(self) -> dict[int, str]:
        """The special tokens, control terms and end tokens by id. No reply shows them."""
        backend = self.tokenizer.backend_tokenizer
        ids = [*backend.base_encoder.special_ids, *self.end_ids]
        names = {token_id: backend.id_to_token(token_id) or "" for token_id in ids}
        for index in backend.active:
            names |= {i: term.text for i, term in index.added_tokens.items() if term.control}
        return names

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The ids of the hidden tokens, and of tags such as `<think>`, by name."""
        added = self.tokenizer.backend_tokenizer.base.get_added_tokens_decoder()
        tags = {t.content: i for i, t in added.items() if t.content[0] + t.content[-1] == "<>"}
        return tags | {name: token_id for token_id, name in self.hidden_tokens.items() if name}

    @cached_property
    def token_table(self) -> llguidance.LLTokenizer:
        """The bytes of each id that can be generated, as llguidance needs them."""
        try:
            return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=self.end_ids or None)
        except ValueError as error:
            message = "llguidance can't read this base's tokenizer, so no schema can be enforced."
            raise ApiError(400, message, param="model") from error

    @property
    def card(self) -> dict[str, object]:
        """Its entry in `/v1/models`."""
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "sidevocab",
        }


class Catalog:
    """Keeps the models by name. A request keeps the one it began with, whatever replaces it.

    Args:
        vocab: The wrapped model.
        config: The server's settings.
        scheduler: Runs the model's thread.
        checkpoint: The name of a checkpoint. Its base weights may be fine-tuned, so it is then the
            only model, with its active packs.
    """

    def __init__(
        self, vocab: SideVocab, config: ServerConfig, scheduler: "Scheduler", checkpoint: str | None
    ) -> None:
        self._vocab, self._config, self._scheduler = vocab, config, scheduler
        self._versions = itertools.count()
        model = self._served(checkpoint, *vocab.active) if checkpoint else self._served(BASE)
        self.models = {model.name: model}

    def get(self, name: str) -> ServedModel:
        """Return a model, or raise an error that lists the others."""
        return model_named(name, self.models)

    def put(self, name: str, pack: Pack) -> ServedModel:
        """Load a pack, replacing any of that name. Call it on the model's thread."""
        key = f"{name}#{next(self._versions)}"
        options: dict[str, Any] = self._config.load_options
        with warnings.catch_warnings():  # No id outlives its request, so ids are safe to reuse.
            warnings.filterwarnings("ignore", "This pack takes ids that an unloaded pack had")
            self._vocab.load(pack, key, activate=False, **options)
        model = self._served(name, key)
        (index,) = model.selection.term_indexes
        warn_of_untrained(name, pack, (term for term, _ in index.in_use.values()))
        weakref.finalize(model, self._scheduler.call, self._vocab.unload, key)
        self.models = self.models | {name: model}
        return model

    def remove(self, name: str) -> None:
        """Make a pack unavailable to new requests. Call it on the model's thread."""
        if self.get(name).name == BASE:
            raise ApiError(400, "The base can't be unloaded.", param="model")
        self.models = {other: model for other, model in self.models.items() if other != name}

    def _served(self, name: str, *keys: str) -> ServedModel:
        vocab, end_ids = self._vocab, []
        if vocab.registry.view.is_autoregressive:
            # A reply may have no limit but the context, so it needs an end token if there is one.
            end_ids = end_token_ids(vocab.model.generation_config) or end_token_ids(vocab.tokenizer)
        return ServedModel(name, vocab.registry.select(keys), vocab.tokenizer_for(*keys), end_ids)


@dataclass(eq=False)
class _Request:
    """The jobs of one HTTP request. Its length is the number that haven't finished."""

    waiting: deque[Job]
    running: list[Job] = field(default_factory=list)

    def __len__(self) -> int:
        # A client may have its answer, and ask again, before the step has ended.
        return len(self.waiting) + sum(not job.has_finished for job in self.running)


class Scheduler:
    """Shares a worker's batch fairly among requests, and runs calls between its steps.

    Args:
        worker: Runs the jobs.
        max_batch: The most jobs in its batch.
        max_jobs: The most that are running or waiting.
    """

    def __init__(self, worker: Worker[Any], max_batch: int, max_jobs: int) -> None:
        self._worker, self._max_batch, self._max_jobs = worker, max_batch, max_jobs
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
        """End its thread after the current step."""
        self._is_stopping = True
        self._wake()
        self._thread.join()

    def check_running(self) -> None:
        """Raise an error if its thread has ended."""
        if self._is_stopping:
            raise ApiError(503, "The model's thread has stopped. Restart the server.")

    def check_room(self, count: int) -> None:
        """Raise an error unless the queue has room for `count` more jobs."""
        self.check_running()
        if count > self._max_jobs:
            raise ApiError(400, f"A request may ask for at most {self._max_jobs:,} sequences.")
        # No request counts for more than a batch, so that one can't shut out the others.
        sizes = [count, *map(len, self._requests)]
        if sum(min(size, self._max_batch) for size in sizes) > self._max_jobs:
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
        self._calls.put(partial(_run_into, future, partial(function, *args)))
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
        """Give each free batch slot to the request that has fewest. Ties take turns."""
        # Jobs are never pre-empted, so a quarter of the slots are kept for requests with none.
        shared = self._max_batch - math.ceil(self._max_batch / 4)
        while waiting := [request for request in self._requests if request.waiting]:
            request = min(waiting, key=lambda request: len(request.running))
            if len(self._worker) >= (shared if request.running else self._max_batch):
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
    """Run `function`, which uses torch, in a short-lived thread.

    A thread keeps its OpenMP workers. Once there are more workers than cores, those of the
    scheduler's thread sleep between operations instead of spinning, and a pass takes 25% longer.
    """
    future: Future[T] = Future()
    threading.Thread(target=_run_into, args=(future, partial(function, *args)), daemon=True).start()
    return future


def _run_into(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
