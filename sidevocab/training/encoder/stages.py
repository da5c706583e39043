"""The two kinds of training step for a masked model."""

import random
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.training.course import Course, batches
from sidevocab.training.encoder.cloze import Cloze, near
from sidevocab.training.encoder.strays import stray_states
from sidevocab.training.encoder.student import Lesson, MaskedStudent, Odds
from sidevocab.training.stage import (
    BATCH_TOKENS,
    Stage,
    distance,
    head_optimizer,
    input_optimizers,
    spread_of,
)

_MAX_EPOCHS = 3
_MIN_STEPS = 60  # A corpus of a few sentences is gone through more often, for this many.
_SHORT_WINDOW = 32  # Shorter ones count as this long, so that a batch doesn't hold too many.

_REACH = 3

_HEAD_BATCH = 512
_STEPS_BETWEEN_STRAYS = 10
_STRAY_MARGIN = 4.0  # In nats. Real text lies further from the domain than stray states do.
_DRIFT_WEIGHT = 0.003  # Most terms are masked only a few times, which a free row learns by heart.


def _room_for(lesson: Lesson) -> int:
    return max(lesson.base_tokens, _SHORT_WINDOW)


class _OnWindows(Stage[MaskedStudent, Course[Lesson]]):
    """A stage that goes through `BuildConfig.tokens` of the text, with new masks each epoch."""

    def __init__(
        self,
        student: MaskedStudent,
        course: Course[Lesson],
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, course, settings, distributed)
        self._batches = self._plan(self._epochs, lambda lesson: lesson.base_tokens)

    def _lessons(self) -> list[Lesson]:
        return self.course.train + self.course.ordinary_train

    def _epochs(self, rng: random.Random) -> list[list[list[Lesson]]]:
        epoch = list(batches(self._lessons(), _room_for, BATCH_TOKENS))
        return [epoch] * max(_MAX_EPOCHS, _MIN_STEPS // max(1, len(epoch)))

    def _parts(self, index: int, odds: Odds) -> list[list[Cloze]]:
        clozes = self.student.clozes(self._batches[index], odds, self._generator(index))
        return list(batches(clozes, len, self.settings.micro_batch_tokens))


class Reading(_OnWindows):
    """Input rows: a term should tell its masked neighbours what its pieces did, and more."""

    label = "Teaching the model to read terms"
    _odds = Odds(term=0, neighbour=0.45, other=0.05)

    def __init__(
        self,
        student: MaskedStudent,
        course: Course[Lesson],
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, course, settings, distributed)
        self.optimizers = input_optimizers(student.weights, 1.0)
        self._spread = spread_of(student.sample_middle)

    def _lessons(self) -> list[Lesson]:
        return super()._lessons() + self.course.written

    def step(self, index: int) -> None:
        for part in self._parts(index, self._odds):
            if part := [each for each in part if each.ids.max() >= self.student.side_start]:
                self._learn(self._loss(part) / BATCH_TOKENS)
        self._update(self.optimizers, self._lr_scale(index))

    def _loss(self, batch: list[Cloze]) -> Tensor:
        middle, final = self.student.states(batch)
        is_masked = torch.cat([each.is_masked for each in batch])
        answers = torch.cat([each.answers for each in batch])[is_masked]
        loss = self.student.frozen.head.nll(final[is_masked], answers).sum()
        if (is_taught := torch.cat(list(map(self._where_taught, batch)))).any():
            taught = self.student.teacher_states(batch, final=False)
            loss += distance(middle[is_taught], taught[is_taught], self._spread)
        return loss

    def _where_taught(self, cloze: Cloze) -> Tensor:
        """Around terms, except those for which the base itself reads only its unknown token."""
        is_unknown = self.student.is_unknown_term(cloze.ids)
        return near(cloze.ids >= self.student.side_start, _REACH) & ~near(is_unknown, _REACH)


class Guessing(_OnWindows):
    """The head: first gather states at masks, in the domain and far from it. Then fit on those."""

    label = "Teaching the model to guess terms"
    is_judged = False  # The cost is on base tokens, so it would favour a head that never guesses.
    _odds = Odds(term=0.7, neighbour=0.07, other=0.07)

    def __init__(
        self,
        student: MaskedStudent,
        course: Course[Lesson],
        settings: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, course, settings, distributed)
        self.optimizers = [head_optimizer(student.weights)]
        self._gathered: list[tuple[Tensor, ...]] = []
        self._strays: list[tuple[Tensor, ...]] = []
        self._gathering_steps = self.steps
        self.steps += max(_MIN_STEPS, self.steps)

    def step(self, index: int) -> None:
        if index < self._gathering_steps:
            self._gather(index)
        else:
            self._fit(index - self._gathering_steps, self.steps - self._gathering_steps)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"gathered": self._gathered, "strays": self._strays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._gathered, self._strays = state["gathered"], state["strays"]

    @torch.no_grad()
    def _gather(self, index: int) -> None:
        frozen = self.student.frozen
        for batch in self._parts(index, self._odds):
            if (is_masked := torch.cat([each.is_masked for each in batch])).any():
                hidden = self.student.states(batch)[1][is_masked]
                answers = torch.cat([each.answers for each in batch])[is_masked]
                normalizer = frozen.head.log_normalizer(hidden)
                self._gathered.append((hidden.cpu(), normalizer.cpu(), answers))
        if index % _STEPS_BETWEEN_STRAYS == 0:
            hidden = stray_states(frozen, self._generator(index))
            self._strays.append((hidden.cpu(), frozen.head.log_normalizer(hidden).cpu()))

    def _fit(self, index: int, steps: int) -> None:
        student, generator = self.student, self._generator(index)
        if self._gathered:
            head = student.side_head()
            in_domain = self._draw(self._gathered, _HEAD_BATCH, generator)
            skewed = replace(head, bias=head.bias + self._skew.to(head.bias))
            hidden, normalizer = self._draw(self._strays, _HEAD_BATCH // 2, generator)
            loudness = student.side_logits(head, hidden).logsumexp(-1) - normalizer
            drift = (head.rows - student.starting_rows) * student.weights.hidden_spread
            self._learn(
                student.losses(skewed, *in_domain).mean()
                + functional.softplus(loudness + _STRAY_MARGIN).mean()
                + _DRIFT_WEIGHT * drift.square().sum(-1).mean()
            )
        self._update(self.optimizers, self._lr_scale(index, steps))

    def _draw(
        self, stored: list[tuple[Tensor, ...]], count: int, generator: torch.Generator
    ) -> list[Tensor]:
        if len(stored) > 1:
            stored[:] = [tuple(map(torch.cat, zip(*stored, strict=True)))]
        rows = torch.randint(len(stored[0][0]), (count,), generator=generator)
        return [column[rows].to(self.student.frozen.device) for column in stored[0]]

    @cached_property
    def _skew(self) -> Tensor:
        """By form: how much more often it was masked than it occurs. That mustn't be learned."""
        forms = torch.cat([answers for *_, answers in self._gathered]) - self.student.side_start
        uses = torch.from_numpy(self.student.uses)
        masked = torch.bincount(forms[forms >= 0], minlength=len(uses))
        expected = uses * (forms < 0).sum().clamp(min=1) / max(1, self.student.base_tokens_left)
        # Most forms are expected far less than once, so adding to both counts would inflate them.
        return torch.where(masked * uses > 0, masked / expected, 1).log()
