"""What all the steps of one build share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch

from sidevocab.building.drafter import TrainedDrafter
from sidevocab.building.recipe import precision_of
from sidevocab.building.teacher import FrozenModel
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import Manifest, Version
from sidevocab.pack.weights import Part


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
        dtype = getattr(torch, precision_of(self.config, self.view))
        return FrozenModel(self.view, dtype, checkpointing=self.config.gradient_checkpointing)

    def pack(
        self, version: Version, parts: tuple[Part, ...], drafter: TrainedDrafter | None
    ) -> Pack:
        """Return what a step has made as one version, after those of any pack that it extends."""
        weights, record = drafter or (None, None)
        versions = (version.model_copy(update={"drafting": record}),)
        manifest = Manifest(base=self.base, anchored=self.view.writes_in_order, versions=versions)
        new = Pack(manifest, parts, weights)
        return history.merged(self.extend, new) if self.extend else new


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Let the first Ctrl-C set an event, for work to stop in good order. A second is raised."""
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
