"""Stopping on Ctrl-C, and the state that lets a build go on later."""

import hashlib
import os
import pickle
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sidevocab.distributed import Distributed
from sidevocab.errors import SideVocabError


class StateFile:
    """One process's training state. It is only ever resumed by the very same job."""

    def __init__(self, path: Path | None, job: Iterable[str], distributed: Distributed) -> None:
        self._path = (
            path if path is None or distributed.is_main else Path(f"{path}.{distributed.rank}")
        )
        digest = hashlib.sha256(str(distributed.size).encode())
        for part in job:
            digest.update(f"{len(part)}:{part}".encode())
        self._job = digest.hexdigest()

    def load(self) -> dict[str, Any] | None:
        if self._path is None:
            return None
        if not os.path.lexists(self._path):
            self.save({})  # A place that can't be written should show before the work.
            self.delete()
            return None
        try:
            state = dict(torch.load(self._path, map_location="cpu", weights_only=True))
        except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            raise SideVocabError(
                f"{self._path} isn't the state of a build. Move it away to start afresh."
            ) from error
        if state.get("job") != self._job:
            raise SideVocabError(
                f"{self._path} is from a build with another model, corpus or settings. "
                "Repeat that build to resume it, or delete the file to start afresh."
            )
        return state

    def save(self, state: dict[str, Any]) -> None:
        if self._path is None:
            return
        unfinished = Path(f"{self._path}.part")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state | {"job": self._job}, unfinished)
            unfinished.replace(self._path)
        except (OSError, RuntimeError) as error:
            raise SideVocabError(
                f"Can't write the build's state to {self._path}. Check the path and the disk space."
            ) from error

    def delete(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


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
