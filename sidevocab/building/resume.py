"""Stopping on Ctrl-C, and the state that lets a build go on later."""

import hashlib
import os
import pickle
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidevocab.distributed import Distributed
from sidevocab.errors import FileError, SideVocabError
from sidevocab.files import PRIVATE_FILE, FileStamp, replacing, user_path


class Checkpoint(NamedTuple):
    """The state of the side weights, of the current stage and of the trainer, after some step."""

    weights: dict[str, Tensor]
    stage: dict[str, Any]
    trainer: dict[str, Any]


class StateFile:
    """Holds one process's checkpoint, which only the very same job may resume.

    Args:
        path: The main process's file. Others add their rank to it. With None, nothing is saved.
        job: Strings that together identify the build.
        distributed: The processes that share the build.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, job: Iterable[str], distributed: Distributed
    ) -> None:
        suffixes = ["", *(f".{rank}" for rank in range(1, distributed.size))]
        self._all_paths = (
            [Path(f"{user_path(path)}{suffix}") for suffix in suffixes] if path else []
        )
        self._path = self._all_paths[distributed.rank] if path else None
        self._distributed = distributed
        digest = hashlib.sha256(str(distributed.size).encode())
        for part in job:
            digest.update(f"{len(part)}:{part}".encode())
        self._job = digest.hexdigest()

    def load(self) -> Checkpoint | None:
        """Return the saved checkpoint, or None if there is no file yet.

        Raises:
            SideVocabError: If the file is something else, is another job's, or can't be written.
        """
        if self._path is None:
            return None
        # The main process decides: it can't delete a finished build's files on other machines.
        exists = os.path.lexists(self._path)
        if not (self._distributed.gather(exists)[0] and exists):
            self.save(Checkpoint({}, {}, {}))  # A bad path should show before the work.
            self.delete()
            return None
        try:
            saved = dict(torch.load(self._path, map_location="cpu", weights_only=True))
        except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            raise SideVocabError(
                f"{self._path} isn't the state of a build. Move it away to start afresh."
            ) from error
        if saved.pop("job", None) != self._job or saved.keys() != set(Checkpoint._fields):
            raise SideVocabError(
                f"{self._path} is from a build with another model, corpus or settings. "
                "Repeat that build to resume it, or delete the file to start afresh."
            )
        return Checkpoint(**saved)

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the file. If that fails, the earlier checkpoint stays whole."""
        if self._path is None:
            return
        try:
            with replacing(self._path, PRIVATE_FILE) as staged:
                torch.save(checkpoint._asdict() | {"job": self._job}, staged)
        except (FileError, RuntimeError) as error:  # torch reports a full disk as the latter.
            raise FileError(
                f"Can't write the build's state to {self._path}. Check the path and the disk space."
            ) from error

    def stamps(self) -> tuple[FileStamp, ...]:
        """Return the files of all processes as they are now, to delete once the pack is saved."""
        return tuple(FileStamp.of(path) for path in self._all_paths if path.exists())

    def delete(self) -> None:
        """Remove the file, if there is one."""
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
