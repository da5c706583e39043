"""Running stages of training in order, keeping the best weights, and saving the state to resume."""

import copy
import hashlib
import math
import os
import pickle
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidevocab.building.merged.budget import Validation, trim_early
from sidevocab.building.merged.stage import Stage
from sidevocab.building.merged.student import Student
from sidevocab.distributed import Distributed
from sidevocab.errors import FileError, SideVocabError
from sidevocab.files import PRIVATE_FILE, FileStamp, replacing, user_path
from sidevocab.progress import announce, track

_SECONDS_BETWEEN_SAVES = 120
_CURVE_POINTS = 20
_LEAST_GAIN = 0.02  # In points of the rise in loss.


@dataclass
class _Progress:
    """How far training has come, and the best weights so far."""

    term_count: int
    best_cost: float
    best_weights: dict[str, Tensor]
    stage: int = 0
    step: int = 0
    has_converged: bool = False
    losses: dict[str, list[float]] = field(default_factory=dict)


class Trainer:
    """Trains a student's side weights, in place.

    Args:
        student: What to train.
        stages: What to run, in order. A stage that comes again runs a further round on new text.
            Once such a round hasn't helped, the rest are skipped.
        state_file: Where the state is saved: now and then, after each stage, and on stopping.
        interrupt: Once it is set on any process, all stop after the current step.

    Attributes:
        student: The student, less any terms that were dropped on the way.
    """

    def __init__(
        self,
        student: Student,
        stages: Sequence[type[Stage]],
        state_file: "StateFile",
        interrupt: threading.Event,
    ) -> None:
        self.student, self._stages = student, stages
        self._job, self._weights = student.side.job, student.side.weights
        self._state_file, self._interrupt = state_file, interrupt

    def train(self, checkpoint: "Checkpoint | None") -> bool:
        """Run the stages from the start or from `checkpoint`. Return False if interrupted."""
        if checkpoint:
            self._progress = progress = _Progress(**checkpoint.trainer)
            self.student = self.student.with_first(progress.term_count)
            self._weights.load_state_dict(checkpoint.weights)
        else:
            cost = Validation(self.student, quick=True).held_out.cost
            self._progress = progress = _Progress(self.student.count, cost, self._copy_of_weights())

        for index, kind in list(enumerate(self._stages))[progress.stage :]:
            round_number, progress.stage = self._stages[: index + 1].count(kind), index
            if round_number > 1 and progress.has_converged:
                continue
            if kind.trims_first and round_number == 1 and progress.step == 0:
                announce("Dropping the terms that raise the loss most", show=self._job.show)
                trimmed = trim_early(self.student)
                self.student, progress.best_cost = trimmed.student, trimmed.held_out.cost
                progress.term_count = self.student.count
            stage = kind(self.student, round_number)
            if checkpoint and progress.step:
                stage.load_state_dict(checkpoint.stage)
            finished, cost_before = self._run(stage), progress.best_cost
            if stage.is_validated:
                self._keep_best()
            if not finished:
                return False
            progress.has_converged = (
                round_number > 1 and progress.best_cost > cost_before - _LEAST_GAIN
            )
            progress.step = 0
            del stage  # Before the next one stores its own hidden states.
        return True

    def curves(self) -> dict[str, list[float]]:
        """Return the training loss of each stage by its name, averaged down to a few points."""
        curves = {}
        for name, losses in self._progress.losses.items():
            stretches = np.array_split(losses, min(len(losses), _CURVE_POINTS))
            curves[name] = [round(stretch.mean(), 4) for stretch in stretches]
        return curves

    def _run(self, stage: Stage) -> bool:
        """Run the stage's remaining steps. Return False if it was interrupted."""
        progress, saved_at = self._progress, time.monotonic()
        with track(stage.name, stage.steps, show=self._job.show, done=progress.step) as advance:
            while progress.step < stage.steps:
                stage.loss = 0.0
                stage.step(progress.step)
                progress.step += 1
                advance(1)
                # All processes must stop, and save, at the same step.
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                report = self._interrupt.is_set(), is_due, stage.loss
                interrupted, due, losses = zip(*self._job.distributed.gather(report), strict=True)
                if 0 < (loss := fmean(losses)) < math.inf:
                    progress.losses.setdefault(stage.name, []).append(loss)
                if any(interrupted) or any(due) or progress.step == stage.steps:
                    weights = self._weights.state_dict()
                    self._state_file.save(Checkpoint(weights, stage.state_dict(), vars(progress)))
                    saved_at = time.monotonic()
                if any(interrupted):
                    return False
        return True

    def _keep_best(self) -> None:
        """Record the weights if they are the best so far, or else go back to the best."""
        progress = self._progress
        try:
            measure = Validation(self.student, quick=True).held_out
            is_better = measure.cost <= progress.best_cost or not measure.is_telling
        except ValueError:  # The loss isn't finite.
            is_better = False
        if is_better:
            progress.best_cost, progress.best_weights = measure.cost, self._copy_of_weights()
        else:
            self._weights.load_state_dict(progress.best_weights)

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._weights.state_dict())


class Checkpoint(NamedTuple):
    """The state of the side weights, of the current stage and of the trainer, after some step."""

    weights: dict[str, Tensor]
    stage: dict[str, Any]
    trainer: dict[str, Any]


class StateFile:
    """Holds one process's checkpoint, which only the same build may resume.

    Args:
        path: The main process's file. Others add their rank to it. With None, nothing is saved.
        job: Strings that together identify the build.
        distributed: The processes that share the build.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, job: Iterable[str], distributed: Distributed
    ) -> None:
        suffixes = ["", *(f".{rank}" for rank in range(1, distributed.size))]
        self._paths = [Path(f"{user_path(path)}{suffix}") for suffix in suffixes] if path else []
        self._path, self._distributed = self._paths[distributed.rank] if path else None, distributed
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
            self.save(Checkpoint({}, {}, {}))  # Fail on a bad path before any training.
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
        return tuple(FileStamp.of(path) for path in self._paths if path.exists())

    def delete(self) -> None:
        """Remove the file, if there is one."""
        if self._path is not None:
            self._path.unlink(missing_ok=True)
