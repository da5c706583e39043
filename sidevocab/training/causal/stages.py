"""The three kinds of training step for a causal model."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.training.causal.course import CausalCourse
from sidevocab.training.causal.student import CausalStudent, Exercise
from sidevocab.training.course import batches
from sidevocab.training.stage import (
    BATCH_TOKENS,
    Stage,
    distance,
    head_optimizer,
    input_optimizers,
)
from sidevocab.training.student import SideHead

_MAX_EPOCHS = 2

_HEAD_BATCH = 1024
_HEAD_EPOCHS = 3
_MIN_HEAD_STEPS = 60
_ORDINARY_SHARE_OF_HEAD_BATCH = 0.3
_ORDINARY_WEIGHT_PER_TERM_SHARE = 12


class HeadFit(Stage[CausalStudent, CausalCourse]):
    """The side head alone, on the teacher's stored hidden states: no pass through the model."""

    label = "Fitting the side head"
    is_judged = False  # A good head can look bad until the model has learned to read the terms.

    def __init__(
        self,
        student: CausalStudent,
        course: CausalCourse,
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, course, settings, distributed)
        self.optimizers = [head_optimizer(student.weights)]
        self.domain = [student.exercise(lesson) for lesson in course.train]
        self.ordinary = [student.exercise(lesson) for lesson in course.ordinary_train]
        exercises = self.domain + self.ordinary
        ends = torch.tensor([len(each) for each in exercises]).cumsum(0).tolist()
        self._rows = {
            each: slice(end - len(each), end) for each, end in zip(exercises, ends, strict=True)
        }
        self._domain_rows = sum(map(len, self.domain))
        self._ids = torch.cat([each.ids for each in exercises])
        self._hidden = torch.cat([each.lesson.final[each.starts] for each in exercises])
        self._normalizer = torch.cat(
            [each.lesson.log_normalizer[each.starts] for each in exercises]
        )

        # The more of the domain is terms, the more a head offers them where they don't belong.
        term_share = float((self._ids[: self._domain_rows] >= student.side_start).float().mean())
        self._ordinary_weight = 1 + _ORDINARY_WEIGHT_PER_TERM_SHARE * term_share

        # Forms that never occur are left out of the sums. Their bias keeps them out of the way.
        seen = (self._ids[self._ids >= student.side_start] - student.side_start).unique()
        everywhere = torch.cat([student.used_forms.cpu(), *distributed.gather(seen)]).unique()
        self._forms = everywhere.to(student.frozen.device)
        self._views = student.pieces.views(self._forms).to(student.frozen.dtype)
        student.weights.projected[self._forms] = 1
        steps = (
            _HEAD_EPOCHS
            * sum(distributed.gather(len(self._ids)))
            // (_HEAD_BATCH * distributed.size)
        )
        self.steps = max(_MIN_HEAD_STEPS, steps)

    def step(self, index: int) -> None:
        self.fit(index, self._lr_scale(index))

    def fit(self, index: int, lr_scale: float) -> None:
        generator = self._generator(index)
        ordinary = int(_HEAD_BATCH * _ORDINARY_SHARE_OF_HEAD_BATCH) if self.ordinary else 0
        rows = torch.randint(self._domain_rows, (_HEAD_BATCH,), generator=generator)
        if ordinary:
            rows[:ordinary].random_(self._domain_rows, len(self._ids), generator=generator)
        device = self.student.frozen.device
        batch = (each[rows].to(device) for each in (self._hidden, self._normalizer, self._ids))
        losses = self.student.losses(self.head(), *batch)
        total = self._ordinary_weight * losses[:ordinary].sum() + losses[ordinary:].sum()
        self._learn(total / _HEAD_BATCH)
        self._update(self.optimizers, lr_scale)

    def head(self) -> SideHead:
        return self.student.side_head(self._forms, self._views)

    def remember(self, batch: Sequence[Exercise], hidden: Tensor, normalizer: Tensor) -> None:
        """Put the student's own states in the place of the teacher's."""
        rows = torch.cat([torch.arange(self._rows[e].start, self._rows[e].stop) for e in batch])
        self._hidden[rows], self._normalizer[rows] = (
            hidden.detach().cpu(),
            normalizer.detach().cpu(),
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"hidden": self._hidden, "normalizer": self._normalizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._hidden, self._normalizer = state["hidden"], state["normalizer"]


class Distillation(Stage[CausalStudent, CausalCourse]):
    """Input rows alone: half-way up, the model should be where the spelled-out text takes it."""

    label = "Teaching the model to read terms"
    _share_of_tokens = 0.9
    _rate = 1.0

    def __init__(
        self,
        student: CausalStudent,
        course: CausalCourse,
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, course, settings, distributed)
        self.optimizers = input_optimizers(student.weights, self._rate)
        self._batches = self._plan(self._epochs, len, self._share_of_tokens)

    def step(self, index: int) -> None:
        for part in batches(self._batches[index], len, self.settings.micro_batch_tokens):
            self._learn(self._loss(part) / BATCH_TOKENS)
        self._update(self.optimizers, self._lr_scale(index))

    def _exercises(self) -> list[Exercise]:
        lessons = self.course.train + self.course.ordinary_train + self.course.written
        return [self.student.exercise(lesson) for lesson in lessons]

    def _epochs(self, rng: random.Random) -> Iterator[list[list[Exercise]]]:
        exercises = list(filter(self.student.reads_a_term, self._exercises()))
        for _ in range(_MAX_EPOCHS):
            yield list(batches(rng.sample(exercises, len(exercises)), len, BATCH_TOKENS))

    def _loss(self, batch: list[Exercise]) -> Tensor:
        middle, _ = self.student.states(batch, final=False)
        return self._distance(batch, middle)

    def _distance(self, batch: list[Exercise], middle: Tensor) -> Tensor:
        taught = torch.cat([each.lesson.middle[each.starts] for each in batch]).to(middle.device)
        return distance(middle, taught, self.course.middle_spread)


class JointTraining(Distillation):
    """Both sides on the next-token loss, with distillation to keep the reading faithful."""

    label = "Training both sides together"
    trims_first = True
    _share_of_tokens = 0.45
    _rate = 0.3
    _distillation_weight = 0.5
    _head_lr_scale = 0.3

    def __init__(
        self,
        student: CausalStudent,
        course: CausalCourse,
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        self._head_fit = HeadFit(student, course, settings, distributed)
        super().__init__(student, course, settings, distributed)

    def step(self, index: int) -> None:
        super().step(index)
        self._head_fit.fit(
            self._head_fit.steps + index, self._head_lr_scale * self._lr_scale(index)
        )

    def _exercises(self) -> list[Exercise]:
        return self._head_fit.domain + self._head_fit.ordinary

    def _loss(self, batch: list[Exercise]) -> Tensor:
        with torch.no_grad():
            head = self._head_fit.head()
        middle, final = self.student.states(batch)
        normalizer = self.student.frozen.head.log_normalizer(final)
        self._head_fit.remember(batch, final, normalizer)
        ids = torch.cat([each.ids for each in batch]).to(final.device)
        prediction = self.student.losses(head, final, normalizer, ids).sum()
        return prediction + self._distillation_weight * self._distance(batch, middle)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"head_fit": self._head_fit.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._head_fit.load_state_dict(state["head_fit"])
