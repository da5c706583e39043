"""The stages that train the input rows and the side head of a causal model."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sidevocab.building.causal.data import CausalData, Example
from sidevocab.building.causal.drills import Drill
from sidevocab.building.causal.student import CausalStudent
from sidevocab.building.data import training_tokens
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.stages import (
    BATCH_TOKENS,
    Stage,
    distillation_loss,
    head_optimizer,
    input_optimizers,
    linear_schedule,
)
from sidevocab.building.student import SideHead
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed

_MAX_EPOCHS = 2
_DRILLS_PER_BATCH = 4
_TOKENS_PER_BATCH_SCALE = 300_000
_LATER_BATCH_SCALE = 2

_HEAD_BATCH = 1024
_HEAD_EPOCHS = 3
_MIN_HEAD_STEPS = 60
_ORDINARY_SHARE_OF_HEAD_BATCH = 0.3
_ORDINARY_WEIGHT_PER_TERM_SHARE = 12


class HeadFit(Stage[CausalStudent, CausalData]):
    """Trains the side head alone on stored hidden states, with no pass through the model."""

    label = "Fitting the side head"
    is_validated = False  # A good head can look bad until the model has learned to read the terms.

    def __init__(
        self,
        student: CausalStudent,
        data: CausalData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        side, start = self.side, self.side.side_start
        self.optimizers = [head_optimizer(side.weights)]

        # The store has a row for each token: first the domain's, then the ordinary text's.
        domain = student.examples(data.train)
        self.examples = domain + student.examples(data.ordinary_train)
        offsets = accumulate(map(len, self.examples), initial=0)
        self._first_row = dict(zip(self.examples, offsets, strict=False))
        self._domain_rows = sum(map(len, domain))
        self._has_ordinary = bool(data.ordinary_train)
        self._ids = torch.cat([example.ids for example in self.examples])
        self._hidden = torch.cat([example.teacher_final for example in self.examples])
        self._log_normalizer = torch.cat(
            [example.teacher_log_normalizer for example in self.examples]
        )

        # The more of the domain is terms, the more a head offers them where they don't belong.
        term_share = float((self._ids[: self._domain_rows] >= start).float().mean())
        self._ordinary_weight = 1 + _ORDINARY_WEIGHT_PER_TERM_SHARE * term_share

        # Forms that never occur are left out of the sums. Their bias keeps them out of the way.
        in_corpus = torch.from_numpy(student.counts.by_form.nonzero()[0])
        in_store = distributed.gather((self._ids[self._ids >= start] - start).unique())
        self._forms = torch.cat([in_corpus, *in_store]).unique().to(side.frozen.device)
        self._views = side.pieces.views(self._forms).to(side.frozen.dtype)
        side.weights.projected[self._forms] = 1

        rows = _HEAD_EPOCHS * sum(distributed.gather(len(self._ids)))
        self.steps = max(_MIN_HEAD_STEPS, rows // (_HEAD_BATCH * distributed.size))

    def step(self, index: int) -> None:
        self.fit_batch(index, linear_schedule(index, self.steps))

    def fit_batch(self, index: int, lr_scale: float) -> None:
        """Take one optimizer step on the random rows that `index` seeds."""
        generator = self._generator(index)
        ordinary = int(_HEAD_BATCH * _ORDINARY_SHARE_OF_HEAD_BATCH) if self._has_ordinary else 0
        rows = torch.randint(self._domain_rows, (_HEAD_BATCH,), generator=generator)
        if ordinary:
            rows[:ordinary].random_(self._domain_rows, len(self._ids), generator=generator)
        columns = self._hidden, self._log_normalizer, self._ids
        batch = (column[rows].to(self.side.frozen.device) for column in columns)
        nll = self.side.nll(self.head(), *batch)
        total = self._ordinary_weight * nll[:ordinary].sum() + nll[ordinary:].sum()
        self._backward(total / _HEAD_BATCH)
        self._optimizer_step(lr_scale)

    def head(self) -> SideHead:
        """Return the side head for the forms that occur in the text."""
        return self.side.head(self.student.starting_bias, self._forms, self._views)

    def store(self, batch: Sequence[Example], hidden: Tensor, log_normalizer: Tensor) -> None:
        """Replace the stored states of `batch`, at first the teacher's, with the student's own."""
        rows = torch.cat(
            [self._first_row[example] + torch.arange(len(example)) for example in batch]
        )
        self._hidden[rows] = hidden.detach().cpu()
        self._log_normalizer[rows] = log_normalizer.detach().cpu()

    def state_dict(self) -> dict[str, Any]:
        stored = {"hidden": self._hidden, "log_normalizer": self._log_normalizer}
        return super().state_dict() | stored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._hidden, self._log_normalizer = state["hidden"], state["log_normalizer"]


class Distillation(Stage[CausalStudent, CausalData]):
    """Trains the input rows alone, so that the middle states match the teacher's.

    That alone makes a row read like its term's last piece, which is then what the model copies. So
    each step also drills the rows until the model copies the first piece.
    """

    label = "Teaching the model to read terms"
    _share_of_tokens = 0.9
    _input_lr_scale = 1.0
    _drill_weight = 0.02

    def __init__(
        self,
        student: CausalStudent,
        data: CausalData,
        config: BuildConfig,
        distributed: Distributed,
        round_number: int = 1,
    ) -> None:
        super().__init__(student, data, config, distributed, round_number)
        self.optimizers = input_optimizers(self.side.weights, self._input_lr_scale)
        # Later rounds refine rows that are good already, so they take fewer and steadier steps.
        is_first = round_number == 1
        self._batch_scale = 1 if is_first else _LATER_BATCH_SCALE
        self._batch_scale *= min(1 + training_tokens(config) // _TOKENS_PER_BATCH_SCALE, 4)
        self._batch_tokens = self._batch_scale * BATCH_TOKENS
        share = self._share_of_tokens if is_first else Distillation._share_of_tokens
        self._batches = self._draw_batches(self._epochs, len, share)
        self.steps = len(self._batches)

    def step(self, index: int) -> None:
        for batch in batch_by_length(self._batches[index], len, self.config.micro_batch_tokens):
            self._backward(self._compute_loss(batch) / self._batch_tokens)
        if self.config.fidelity:
            rng = random.Random(f"{self.config.seed} {self.distributed.rank} {self.name} {index}")
            count = self._batch_scale * _DRILLS_PER_BATCH
            self._drill([self.student.drills.pairs(rng) for _ in range(count)])
        self._optimizer_step(linear_schedule(index, self.steps))

    def _drill(self, drills: Sequence[Drill]) -> None:
        """Add the gradient of the mean loss on the first piece of each answer."""
        side, length = self.side, self.side.frozen.max_window_tokens
        answers = [answer for answer in drills[0].answers if answer < length]
        all_ids = torch.tensor([drill.ids[:length] for drill in drills])
        for ids in all_ids.split(max(1, self.config.micro_batch_tokens // all_ids.shape[1])):
            rows = side.input_rows(ids[:, :-1].flatten())
            states = side.frozen.states_before(list(ids), rows).final.unflatten(0, ids.shape)
            first_pieces = side.pieces.anchors[ids[:, answers].flatten() - side.side_start]
            nll = side.frozen.head.nll(states[:, answers].flatten(0, 1), first_pieces)
            self._backward(self._drill_weight * nll.sum() / max(1, len(answers) * len(drills)))

    def _examples(self) -> list[Example]:
        data = self.data
        return self.student.examples(data.train + data.ordinary_train + data.synthetic)

    def _epochs(self, rng: random.Random) -> Iterator[list[list[Example]]]:
        examples = list(filter(self.student.reads_a_term, self._examples()))
        for _ in range(_MAX_EPOCHS if self.round_number == 1 else 1):
            shuffled = rng.sample(examples, len(examples))
            yield list(batch_by_length(shuffled, len, self._batch_tokens))

    def _compute_loss(self, batch: list[Example]) -> Tensor:
        return self._distillation_loss(batch, self.student.states(batch, final=False).middle)

    def _distillation_loss(self, batch: list[Example], middle: Tensor) -> Tensor:
        target = torch.cat([example.teacher_middle for example in batch]).to(middle.device)
        return distillation_loss(middle, target, self.data.middle_std)


class JointTraining(Distillation):
    """Trains both sides on the next-token loss, with distillation to keep the inputs faithful.

    Each step updates the input rows through the model, and then the head on the stored states.
    """

    label = "Training both sides together"
    trims_first = True
    _share_of_tokens = 0.45
    _input_lr_scale = _head_lr_scale = 0.3
    _drill_weight = 0.1
    _distillation_weight = 0.5

    def __init__(
        self,
        student: CausalStudent,
        data: CausalData,
        config: BuildConfig,
        distributed: Distributed,
        round_number: int = 1,
    ) -> None:
        self._head_fit = HeadFit(student, data, config, distributed)
        super().__init__(student, data, config, distributed, round_number)

    def step(self, index: int) -> None:
        super().step(index)
        lr_scale = self._head_lr_scale * linear_schedule(index, self.steps)
        for turn in range(index * self._batch_scale, (index + 1) * self._batch_scale):
            self._head_fit.fit_batch(self._head_fit.steps + turn, lr_scale)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"head_fit": self._head_fit.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._head_fit.load_state_dict(state["head_fit"])

    def _examples(self) -> list[Example]:
        return self._head_fit.examples

    def _compute_loss(self, batch: list[Example]) -> Tensor:
        middle, final = self.student.states(batch)
        distillation = self._distillation_weight * self._distillation_loss(batch, middle)
        return self._next_token_loss(batch, final) + distillation

    def _next_token_loss(self, batch: list[Example], final: Tensor) -> Tensor:
        with torch.no_grad():
            head = self._head_fit.head()
        log_normalizer = self.side.frozen.head.log_normalizer(final)
        self._head_fit.store(batch, final, log_normalizer)
        ids = torch.cat([example.ids for example in batch]).to(final.device)
        return self.side.nll(head, final, log_normalizer, ids).sum()
