"""Running a recipe's stages in order, keeping the best weights, and saving the state to resume."""

import copy
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from torch import Tensor

from sidevocab.building.budget import Validator, trim_early
from sidevocab.building.data import TrainingData
from sidevocab.building.resume import Checkpoint, StateFile
from sidevocab.building.stages import Stage
from sidevocab.building.student import Student
from sidevocab.progress import announce, track

_SECONDS_BETWEEN_SAVES = 120
_CURVE_POINTS = 20
_LEAST_GAIN = 0.02  # In points of cost.


@dataclass(frozen=True)
class Round:
    """One more run of a stage, on new text. Once a round hasn't helped, the rest are skipped.

    Attributes:
        stage: What to run.
        number: It counts from 2, since the stage's first run is the first round.
        read: Has the teacher read the text for a round. What it stores is freed after the round.
    """

    stage: type[Stage]
    number: int
    read: Callable[[int], TrainingData]


@dataclass(frozen=True)
class TrainingPlan:
    """All that the trainer needs from a recipe. Each stage is made when its turn comes."""

    student: Student
    data: TrainingData
    stages: Sequence[type[Stage] | Round]


@dataclass(frozen=True)
class TrainOutput:
    """The outcome of training.

    Attributes:
        student: The student with the best weights, and the terms that weren't dropped on the way.
        completed: False if training was interrupted.
        curves: By stage label: the training loss, averaged down to a few points.
    """

    student: Student
    completed: bool
    curves: dict[str, list[float]]


@dataclass
class _TrainerState:
    term_count: int
    best_cost: float
    best_weights: dict[str, Tensor]
    stage: int = 0
    step: int = 0
    has_converged: bool = False
    losses: dict[str, list[float]] = field(default_factory=dict)


class Trainer:
    """Trains the side weights of a plan's student, in place.

    Args:
        plan: What to train, on what, and in which stages.
        validator: Decides whether a stage helped, and which terms are out of reach.
        state_file: Where the state is saved: now and then, after each stage, and on stopping.
        interrupt: Once it is set on any process, all stop after the current step.
        show: Whether to show progress.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        validator: Validator,
        state_file: StateFile,
        interrupt: threading.Event,
        *,
        show: bool,
    ) -> None:
        self._plan, self._validator, self._weights = plan, validator, plan.student.side.weights
        self._config, self._distributed = validator.config, validator.distributed
        self._state_file, self._interrupt, self._show = state_file, interrupt, show

    def train(self, checkpoint: Checkpoint | None = None) -> TrainOutput:
        """Run the stages from the start, or from where `checkpoint` was saved."""
        student = self._plan.student
        if checkpoint:
            state = _TrainerState(**checkpoint.trainer)
            student = student.with_first(state.term_count)
            self._weights.load_state_dict(checkpoint.weights)
        else:
            cost = self._validator.validate(student, quick=True).held_out.cost
            state = _TrainerState(student.count, cost, self._copy_of_weights())

        for planned in self._plan.stages[state.stage :]:
            if isinstance(planned, Round) and state.has_converged:
                state.stage += 1
                continue
            if not isinstance(planned, Round) and planned.trims_first and state.step == 0:
                announce("Dropping the terms that cost most", show=self._show)
                student, state.best_cost = trim_early(student, self._validator)
                state.term_count = student.count
            stage = self._make(planned, student)
            if checkpoint and state.step:
                stage.load_state_dict(checkpoint.stage)
            finished, cost_before = self._run(stage, state), state.best_cost
            if stage.is_validated:
                self._keep_best(student, state)
            if not finished:
                return TrainOutput(student, completed=False, curves=_curves(state.losses))
            if isinstance(planned, Round):
                state.has_converged = state.best_cost > cost_before - _LEAST_GAIN
            state.stage, state.step = state.stage + 1, 0
            del stage  # Before the next one stores its own states.
        return TrainOutput(student, completed=True, curves=_curves(state.losses))

    def _make(self, planned: type[Stage] | Round, student: Student) -> Stage:
        if isinstance(planned, Round):
            data = planned.read(planned.number)
            return planned.stage(student, data, self._config, self._distributed, planned.number)
        return planned(student, self._plan.data, self._config, self._distributed)

    def _run(self, stage: Stage, state: _TrainerState) -> bool:
        """Run the stage's remaining steps. Return False if it was interrupted."""
        saved_at = time.monotonic()
        with track(stage.name, stage.steps, show=self._show, done=state.step) as advance:
            while state.step < stage.steps:
                stage.loss = 0.0
                stage.step(state.step)
                state.step += 1
                advance(1)
                # All processes must stop, and save, at the same step.
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                reports = self._distributed.gather((self._interrupt.is_set(), is_due, stage.loss))
                interrupted, due, losses = zip(*reports, strict=True)
                if 0 < (loss := fmean(losses)) < math.inf:
                    state.losses.setdefault(stage.name, []).append(loss)
                if any(interrupted) or any(due) or state.step == stage.steps:
                    weights = self._weights.state_dict()
                    self._state_file.save(Checkpoint(weights, stage.state_dict(), vars(state)))
                    saved_at = time.monotonic()
                if any(interrupted):
                    return False
        return True

    def _keep_best(self, student: Student, state: _TrainerState) -> None:
        """Record the weights if they are the best so far, or else go back to the best."""
        try:
            measure = self._validator.validate(student, quick=True).held_out
            is_better = measure.cost <= state.best_cost or not measure.is_telling
        except ValueError:  # Figures that aren't finite.
            is_better = False
        if is_better:
            state.best_cost, state.best_weights = measure.cost, self._copy_of_weights()
        else:
            self._weights.load_state_dict(state.best_weights)

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._weights.state_dict())


def _curves(losses_by_stage: dict[str, list[float]]) -> dict[str, list[float]]:
    curves = {}
    for label, losses in losses_by_stage.items():
        stretches = np.array_split(losses, min(len(losses), _CURVE_POINTS))
        curves[label] = [round(stretch.mean(), 4) for stretch in stretches]
    return curves
