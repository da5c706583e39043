"""Running the stages in order, keeping the best state, and trimming the terms to the budget."""

import copy
import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from sidevocab.errors import BudgetError
from sidevocab.pack.manifest import AnyMeasure
from sidevocab.pack.part import compress, expand
from sidevocab.progress import announce, track
from sidevocab.training.budget import Judge, Verdict, largest_within
from sidevocab.training.resume import StateFile
from sidevocab.training.stage import Stage

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 120
_POINTS = 20
_READING_COST_WON_BACK = 0.4  # About what joint training goes on to recover.
_STOPPED_TOO_SOON = (
    "Training stopped before any term fitted the budget, so there is no pack yet. To go on from "
    "what was learned, repeat the build with --resume (in Python, with the same state_file)."
)


@dataclass
class _Position:
    kept: int
    best_cost: float
    best_weights: dict[str, Tensor]
    stage: int = 0
    step: int = 0
    losses: dict[str, list[float]] = field(default_factory=dict)


class Trainer:
    """`listed` counts the leading terms that must stay."""

    def __init__(self, judge: Judge, listed: int, state_file: StateFile, *, show: bool) -> None:
        self._judge, self._student, self._distributed = judge, judge.student, judge.distributed
        self._listed, self._state_file, self._show = listed, state_file, show

    def train(
        self,
        stages: Sequence[type[Stage]],
        saved: dict[str, Any] | None,
        interrupt: threading.Event,
    ) -> bool:
        """Train from the start or from `saved`. False if `interrupt` cut it short."""
        student, judge = self._student, self._judge
        if saved:
            position = _Position(**saved["position"])
            student.keep(position.kept)
            student.weights.load_state_dict(saved["weights"])
        else:
            position = _Position(student.kept, judge.quick().cost, self._weights())

        self._losses = position.losses
        while position.stage < len(stages):
            if stages[position.stage].trims_first and position.step == 0:
                self._trim_early(position)
            stage = stages[position.stage](student, judge.course, judge.settings, self._distributed)
            if saved and position.step:
                stage.load_state_dict(saved["stage"])
            finished = self._run(stage, position, interrupt)
            if stage.is_judged:
                self._keep_best(position)
            if not finished:
                return False
            position.stage, position.step = position.stage + 1, 0
        return True

    @property
    def curves(self) -> dict[str, list[float]]:
        """Each stage's training loss, averaged down to a few points."""
        return {
            label: [
                round(part.mean(), 4) for part in np.array_split(losses, min(len(losses), _POINTS))
            ]
            for label, losses in self._losses.items()
        }

    def fit_budget(self, *, completed: bool) -> tuple[Verdict, AnyMeasure | None]:
        """Keep as many terms as fit. Returns their verdict, and the cost of the listed ones."""
        announce("Checking on held-out text", show=self._show)
        student, settings = self._student, self._judge.settings
        # What is measured is what will be saved, rounding included.
        student.weights.load_state_dict(expand(compress(self._weights())))
        verdict_of = cache(self._judge.verdict)
        most = student.kept
        count = largest_within(
            lambda count: verdict_of(count).excess(settings),
            self._listed,
            verdict_of(self._listed).excess(settings) if self._listed else -self._headroom,
            most,
            tries=3,
        )
        if completed:
            self._state_file.delete()
        if count == student.inherited or not (self._listed or verdict_of(count).held_out.term_uses):
            why = verdict_of(most).why_nothing_fits(most, settings)
            raise BudgetError(why if completed else _STOPPED_TOO_SOON)
        verdict = verdict_of(count)
        listed = verdict_of(self._listed).held_out if self._listed else None
        student.keep(count)
        return verdict, listed

    @property
    def _headroom(self) -> float:
        settings = self._judge.settings
        return min(settings.max_cost, settings.max_ordinary_cost)

    def _run(self, stage: Stage, position: _Position, interrupt: threading.Event) -> bool:
        saved_at = time.monotonic()
        with track(stage.label, stage.steps, show=self._show, done=position.step) as advance:
            while position.step < stage.steps:
                stage.loss = 0.0
                stage.step(position.step)
                position.step += 1
                advance(1)
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                news = self._distributed.gather((interrupt.is_set(), is_due, stage.loss))
                stops, dues, losses = zip(*news, strict=True)
                if 0 < (loss := fmean(losses)) < math.inf:
                    position.losses.setdefault(stage.label, []).append(loss)
                if any(stops) or any(dues) or position.step == stage.steps:
                    state = {"weights": self._weights(), "stage": stage.state_dict()}
                    self._state_file.save(state | {"position": asdict(position)})
                    saved_at = time.monotonic()
                if any(stops):
                    return False
        return True

    def _keep_best(self, position: _Position) -> None:
        try:
            measure = self._judge.quick()
            logger.info("After stage %d: %s", position.stage, measure)
            is_better = measure.cost <= position.best_cost or not measure.is_telling
        except ValueError:  # Figures that aren't finite.
            is_better = False
        if is_better:
            position.best_cost, position.best_weights = measure.cost, self._weights()
        else:
            self._student.weights.load_state_dict(position.best_weights)

    def _trim_early(self, position: _Position) -> None:
        """Drop terms that are far out of reach, so that the last stage trains what will be kept."""
        announce("Dropping the terms that cost most", show=self._show)
        verdict_of = cache(lambda count: self._judge.verdict(count, quick=True))
        settings = self._judge.settings

        def excess(count: int) -> float:
            held_out, ordinary = verdict_of(count).held_out, verdict_of(count).ordinary
            return max(
                held_out.cost
                - _READING_COST_WON_BACK * held_out.read_only_cost
                - settings.max_cost,
                ordinary.cost - settings.max_ordinary_cost if ordinary else -math.inf,
            )

        inherited = self._student.inherited
        fewest = max(self._listed, inherited + max((position.kept - inherited) // 8, 1))
        position.kept = largest_within(excess, fewest, -self._headroom, position.kept, tries=2)
        position.best_cost = verdict_of(position.kept).held_out.cost
        self._student.keep(position.kept)

    def _weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._student.weights.state_dict())
