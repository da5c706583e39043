"""The recipe: three kinds of training step, each a small class with the same shape."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidevocab.layers.weights import SideWeights
from sidevocab.pack.manifest import Settings
from sidevocab.training.course import Course, unit_length
from sidevocab.training.student import Exercise, SideHead, Student
from sidevocab.training.teacher import batches
from sidevocab.training.team import Team

_BATCH_TOKENS = 512
_MAX_EPOCHS = 2
_WARM_UP_STEPS = 8

_HEAD_BATCH = 1024
_HEAD_EPOCHS = 3
_MIN_HEAD_STEPS = 60
_ORDINARY_SHARE_OF_HEAD_BATCH = 0.3
_ORDINARY_WEIGHT_PER_TERM_SHARE = 12


class Stage:
    """Some steps of one objective. A step depends only on its number and on `state_dict`."""

    label: str
    steps: int

    def __init__(self, student: Student, course: Course, settings: Settings, team: Team) -> None:
        self.student, self.course, self.settings, self.team = student, course, settings, team
        self.optimizers: list[torch.optim.Optimizer] = []

    def step(self, index: int) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _update(self, optimizers: Sequence[torch.optim.Optimizer], pace: float) -> None:
        """Step along the gradients of all processes, at `pace` times each group's top rate."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        self.team.average_gradients(parameters)
        for group in groups:
            group["lr"] = group.setdefault("top_lr", group["lr"]) * pace
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            for optimizer in optimizers:
                optimizer.step()
        self.student.weights.zero_grad()

    def _pace(self, index: int) -> float:
        return min((index + 1) / _WARM_UP_STEPS, 1 - index / self.steps)


class HeadFit(Stage):
    """The side head alone, on the teacher's stored hidden states: no pass through the model."""

    label = "Fitting the side head"

    def __init__(self, student: Student, course: Course, settings: Settings, team: Team) -> None:
        super().__init__(student, course, settings, team)
        self.optimizers = [_head_optimizer(student.weights)]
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
        everywhere = torch.cat([student.used_forms.cpu(), *team.gather(seen)]).unique()
        self._forms = everywhere.to(student.frozen.device)
        self._views = student.pieces.views(self._forms).to(student.frozen.dtype)
        student.weights.projected[self._forms] = 1
        steps = _HEAD_EPOCHS * sum(team.gather(len(self._ids))) // (_HEAD_BATCH * team.size)
        self.steps = max(_MIN_HEAD_STEPS, steps)

    def step(self, index: int) -> None:
        self.fit(index, self._pace(index))

    def fit(self, index: int, pace: float) -> None:
        seed = hash((self.settings.seed, self.team.rank, index)) % 2**32
        generator = torch.Generator().manual_seed(seed)
        ordinary = int(_HEAD_BATCH * _ORDINARY_SHARE_OF_HEAD_BATCH) if self.ordinary else 0
        rows = torch.randint(self._domain_rows, (_HEAD_BATCH,), generator=generator)
        if ordinary:
            rows[:ordinary].random_(self._domain_rows, len(self._ids), generator=generator)
        device = self.student.frozen.device
        batch = (each[rows].to(device) for each in (self._hidden, self._normalizer, self._ids))
        losses = self.student.losses(self.head(), *batch)
        total = self._ordinary_weight * losses[:ordinary].sum() + losses[ordinary:].sum()
        (total / _HEAD_BATCH).backward()
        self._update(self.optimizers, pace)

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


class Distillation(Stage):
    """Input rows alone: half-way up, the model should be where the spelled-out text takes it."""

    label = "Teaching the model to read terms"
    _share_of_tokens = 0.9
    _rate = 1.0

    def __init__(self, student: Student, course: Course, settings: Settings, team: Team) -> None:
        super().__init__(student, course, settings, team)
        self.optimizers = _input_optimizers(student.weights, self._rate)
        self._batches = self._plan(list(filter(student.reads_a_term, self._exercises())))
        self.steps = max(team.gather(len(self._batches)))

    def step(self, index: int) -> None:
        batch = self._batches[index] if index < len(self._batches) else []
        for part in batches(batch, len, self.settings.micro_batch_tokens):
            (self._loss(part) / _BATCH_TOKENS).backward()
        self._update(self.optimizers, self._pace(index))

    def _exercises(self) -> list[Exercise]:
        lessons = self.course.train + self.course.ordinary_train
        return [self.student.exercise(lesson) for lesson in lessons]

    def _plan(self, exercises: list[Exercise]) -> list[list[Exercise]]:
        assert self.settings.tokens is not None
        rng = random.Random(f"{self.settings.seed} {self.label}")
        tokens = self._share_of_tokens * self.settings.tokens / self.team.size
        plan = []
        for _ in range(_MAX_EPOCHS):
            epoch = list(batches(rng.sample(exercises, len(exercises)), len, _BATCH_TOKENS))
            for batch in rng.sample(epoch, len(epoch)):
                if tokens > 0:
                    plan.append(batch)
                    tokens -= sum(map(len, batch))
        return plan

    def _loss(self, batch: list[Exercise]) -> Tensor:
        middle, _ = self.student.states(batch, final=False)
        return self._distance(batch, middle)

    def _distance(self, batch: list[Exercise], middle: Tensor) -> Tensor:
        taught = torch.cat([each.lesson.middle[each.starts] for each in batch]).to(middle.device)
        gap = unit_length(middle) - unit_length(taught)
        return (gap / self.course.middle_spread).square().mean(-1).sum()


class JointTraining(Distillation):
    """Both sides on the next-token loss, with distillation to keep the reading faithful."""

    label = "Training both sides together"
    _share_of_tokens = 0.45
    _rate = 0.3
    _distillation_weight = 0.5
    _head_pace = 0.3

    def __init__(self, student: Student, course: Course, settings: Settings, team: Team) -> None:
        self._head_fit = HeadFit(student, course, settings, team)
        super().__init__(student, course, settings, team)

    def step(self, index: int) -> None:
        super().step(index)
        self._head_fit.fit(self._head_fit.steps + index, self._head_pace * self._pace(index))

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


def _adam(*groups: dict[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0)


def _input_optimizers(weights: SideWeights, rate: float) -> list[torch.optim.Optimizer]:
    network = weights.inputs
    matrices = [network.adapter_in.weight, network.adapter_out.weight]
    others = [network.adapter_in.bias, network.adapter_out.bias, network.table_out.weight]
    return [
        # With only a few hundred steps, Muon takes the adapter much further than Adam does.
        torch.optim.Muon(
            matrices, lr=5e-3 * rate, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
        _adam(
            {"params": [network.table], "lr": 4e-2 * rate},
            {"params": [network.mix], "lr": 1e-2 * rate},
            {"params": others, "lr": 2e-3 * rate},
        ),
    ]


def _head_optimizer(weights: SideWeights) -> torch.optim.Optimizer:
    network = weights.outputs
    shared = [*network.adapter_in.parameters(), *network.adapter_out.parameters()]
    return _adam(
        {"params": [network.table], "lr": 8e-3, "weight_decay": 2.0},
        {"params": [network.mix], "lr": 1e-2},
        {"params": [*shared, network.table_out.weight], "lr": 1e-3},
        {"params": [weights.bias], "lr": 2e-2},
    )
