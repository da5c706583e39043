"""One call of `build`: what its steps share, the defaults that suit its model, and Ctrl-C."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from sidevocab.building.teacher import FrozenModel, training_device
from sidevocab.config import BuildConfig, Precision
from sidevocab.distributed import Distributed
from sidevocab.model.view import ModelView, has_fast_bfloat16
from sidevocab.pack import Pack, history
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import Drafting, Manifest, Version
from sidevocab.pack.weights import Part, StoredDrafter

# Tokens times parameters, for about 15 minutes on two cores. A time limit wouldn't be reproducible.
_CPU_TRAINING_WORK = {"bfloat16": 1.35e13, "float32": 0.55e13}
_CPU_SAMPLING_WORK = {"bfloat16": 1.55e14, "float32": 2.5e13}
_STORED_STATE_BYTES = 4e9
_MOST_COPIED_PARAMETERS = 5e8

# For merged terms.
_CPU_TOKENS = 20_000, 250_000
_READ_ONLY_WORK = 1.5  # With no head to train, there is time for more text.
_ACCELERATOR_ROUNDS = 12
_ENCODER_WORK_PER_TERM = 6e10
_ENCODER_TOKENS_PER_TERM = 900, 2500
_FEWEST_TERMS = 16

# For a drafter alone.
_CPU_TRANSCRIPT_TOKENS = 20_000, 200_000
_TRANSCRIPT_TOKENS_PER_CORPUS_TOKEN = 5


class TrainedDrafter(NamedTuple):
    """A drafter's weights and its record, as a pack holds them."""

    weights: StoredDrafter
    record: Drafting


@dataclass(frozen=True)
class Job:
    """One call of `sidevocab.build`.

    Attributes:
        view: The base.
        config: The options.
        extend: The pack to add to.
        distributed: The processes that share the build.
        show: Whether to show progress.
    """

    view: ModelView
    config: BuildConfig
    extend: Pack | None
    distributed: Distributed
    show: bool

    @cached_property
    def base(self) -> BaseFingerprint:
        """The base's fingerprint."""
        return BaseFingerprint.of(self.view)

    @cached_property
    def frozen(self) -> FrozenModel:
        """The teacher, which is the copy of the base that training runs."""
        dtype = getattr(torch, self.precision)
        return FrozenModel(self.view, dtype, checkpointing=self.config.gradient_checkpointing)

    @property
    def can_merge(self) -> bool:
        """Whether terms may become single tokens, which on a causal model is only on request."""
        return self.config.merge_terms or not self.view.is_causal

    @property
    def has_drafter(self) -> bool:
        """Whether the pack to extend has a drafter already."""
        return bool(self.extend and self.extend.drafter)

    @property
    def is_on_cpu(self) -> bool:
        return training_device(self.view).type == "cpu"

    @property
    def precision(self) -> Precision:
        """The dtype that the teacher computes in."""
        model = self.view.model
        # In another dtype the teacher is a second copy, which a large model has no room for.
        is_copied = self.is_on_cpu and model.dtype != torch.bfloat16
        fits = not is_copied or model.num_parameters() <= _MOST_COPIED_PARAMETERS
        is_fast = has_fast_bfloat16(training_device(self.view))
        return self.config.precision or ("bfloat16" if is_fast and fits else "float32")

    @property
    def affordable_tokens(self) -> float:
        """How many tokens a CPU can train on in about 15 minutes."""
        return _CPU_TRAINING_WORK[self.precision] / self._parameters

    def transcript_tokens(self, corpus_tokens: int) -> int:
        """Return how many tokens of prompts and replies to train a drafter on."""
        tokens = _STORED_STATE_BYTES / (self.view.head_width * self.frozen.dtype.itemsize)
        if self.is_on_cpu:
            affordable = _CPU_SAMPLING_WORK[self.precision] / self._parameters
            tokens = _clamp(affordable, *_CPU_TRANSCRIPT_TOKENS)
        most = _TRANSCRIPT_TOKENS_PER_CORPUS_TOKEN * corpus_tokens
        return self.config.tokens or int(min(tokens, most))

    def merging_config(self, listed_count: int) -> BuildConfig:
        """Return `config` with the `precision`, `tokens` and `rounds` for merged terms."""
        config, view, precision = self.config, self.view, self.precision
        # Each token has three hidden states in memory: two of the teacher's, and one for the head.
        value_bytes = getattr(torch, precision).itemsize
        storable = _STORED_STATE_BYTES / (3 * value_bytes * view.embedding.embedding_dim)
        tokens, rounds = storable, 1 if config.tokens else _ACCELERATOR_ROUNDS
        if self.is_on_cpu:
            affordable = (_READ_ONLY_WORK if config.read_only else 1) * self.affordable_tokens
            tokens, rounds = min(storable, _clamp(affordable, *_CPU_TOKENS)), 1
        if listed_count and not (view.is_causal or config.size):
            per_term = _clamp(_ENCODER_WORK_PER_TERM / self._parameters, *_ENCODER_TOKENS_PER_TERM)
            tokens = min(tokens, per_term * max(listed_count, _FEWEST_TERMS))
        tokens, rounds = config.tokens or int(round(tokens, -3)), config.rounds or rounds
        if not view.is_causal:
            return config.replace(precision=precision, tokens=tokens, rounds=1)
        parts = math.ceil(config.tokens / storable) if config.tokens else 1
        return config.replace(precision=precision, tokens=tokens // parts, rounds=rounds * parts)

    def pack(
        self, version: Version, parts: tuple[Part, ...], drafter: TrainedDrafter | None
    ) -> Pack:
        """Return what a step has made as one version, after those of any pack that it extends."""
        weights, record = drafter or (None, None)
        versions = (version.model_copy(update={"drafting": record}),)
        manifest = Manifest(base=self.base, anchored=self.view.is_autoregressive, versions=versions)
        new = Pack(manifest, parts, weights)
        return history.merged(self.extend, new) if self.extend else new

    @property
    def _parameters(self) -> int:
        return int(self.view.model.num_parameters(exclude_embeddings=not self.view.is_causal))


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Let the first Ctrl-C set an event, so that work can stop cleanly. A second is raised."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def handle(*args: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


def _clamp(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))
