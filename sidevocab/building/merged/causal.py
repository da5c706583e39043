"""The recipe for a causal model, and its stages that train the embeddings and the side head."""

import random
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sidevocab.building.drafter import train_drafter
from sidevocab.building.job import TrainedDrafter
from sidevocab.building.merged.budget import BudgetFit
from sidevocab.building.merged.causal_budget import fit_causal_budget
from sidevocab.building.merged.causal_data import CausalData, CausalStudent, MergedWindow
from sidevocab.building.merged.copying import Drill, Drills, PointerFit
from sidevocab.building.merged.stage import (
    BATCH_TOKENS,
    Recipe,
    Stage,
    distillation_loss,
    head_optimizer,
    input_optimizers,
)
from sidevocab.building.merged.student import SideHead, SideModel
from sidevocab.building.merged.text import TrainingText
from sidevocab.building.mining.selection import rank_terms, select_terms
from sidevocab.building.optimizers import linear_schedule
from sidevocab.building.transcripts import Transcript
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.terms import Term

_MINING_SLACK = 3.5  # In points. Mining only predicts the loss, and terms can't be added later.

_MAX_EPOCHS = 2
_DRILLS_PER_BATCH = 4
_TOKENS_PER_BATCH_SCALE = 300_000
_LATER_BATCH_SCALE = 2

_HEAD_BATCH = 1024
_HEAD_EPOCHS = 3
_MIN_HEAD_STEPS = 60
_ORDINARY_SHARE_OF_HEAD_BATCH = 0.3
_ORDINARY_WEIGHT_PER_TERM_SHARE = 12


class CausalRecipe(Recipe[CausalStudent]):
    """Mines by predicted loss. Trains the head, the embeddings, both, then the copy mechanism."""

    default_size = 5000  # As many as keep a pack under 4 MB, for a base of SmolLM2-135M's width.

    def __init__(self, text: TrainingText) -> None:
        self._text, self._config, self._data = text, text.job.config, CausalData(text)

    def mine(self, size: int) -> list[Term]:
        """Return more terms than are likely to fit, by their rise in loss for each token saved."""
        given, encoder = self._text.given, self._text.base_encoder
        cost_model = self._data.cost_model
        cost = 1.1 * self._config.max_cost + _MINING_SLACK
        selection = select_terms(cost_model, encoder, size, cost, self._config.max_ordinary_cost)
        mined = encoder.with_forms(selection.terms, given.taken)
        return rank_terms(given.fixed, mined, cost_model, selection.ordinary_weight)

    def plan(self, side: SideModel) -> tuple[CausalStudent, list[type[Stage]]]:
        data, config = self._data, self._config
        side.weights.set_head_units(data.sample_final)
        student = CausalStudent(
            side=side,
            held_out=data.held_out,
            count=len(side.terms),
            read_only=config.read_only,
            data=data,
        )
        rounds = (config.rounds or 1) if self._text.has_corpus else 1
        if student.trains_head:
            return student, [HeadFit, Distillation, *[JointTraining] * rounds, PointerFit]
        return student, [*[Distillation] * rounds, PointerFit]

    def fit_budget(self, student: CausalStudent) -> BudgetFit:
        return fit_causal_budget(student)

    def train_drafter(self, interrupt: threading.Event) -> TrainedDrafter | None:
        """Train on the states that the teacher has stored. Synthetic text would mislead it."""
        if not self._text.has_corpus:
            return None
        windows = self._data.train + self._data.ordinary
        texts = [Transcript(window.base_ids, window.final, 0) for window in windows]
        return train_drafter(self._text.job, texts, self._text.train, interrupt)


class HeadFit(Stage[CausalStudent]):
    """Trains the side head alone on stored hidden states, with no pass through the model."""

    label = "Fitting the side head"
    is_validated = False  # A good head can look bad until the model has learned to read the terms.
    saved = "hidden", "log_normalizer"

    def prepare(self) -> int:
        student, side, start = self.student, self.side, self.side.side_start
        self.optimizers = [head_optimizer(side.weights)]

        # The store has an entry for each token: first the domain's, then the out-of-domain text's.
        domain = student.merged(student.data.windows_of_round(self.round_number))
        self.windows = domain + student.merged(student.data.ordinary)
        offsets = accumulate(map(len, self.windows), initial=0)
        self._offset_of = dict(zip(self.windows, offsets, strict=False))
        self._domain_size = sum(map(len, domain))
        self._ids = torch.cat([window.ids for window in self.windows])
        self._hidden = torch.cat([w.teacher.final[w.starts] for w in self.windows])
        self._log_normalizer = torch.cat([w.teacher.log_normalizer[w.starts] for w in self.windows])

        # The more of the domain is terms, the more a head predicts them where they don't belong.
        term_share = float((self._ids[: self._domain_size] >= start).float().mean())
        self._ordinary_weight = 1 + _ORDINARY_WEIGHT_PER_TERM_SHARE * term_share

        # Forms that never occur are left out of the softmax. Their bias keeps their logits low.
        in_corpus = torch.from_numpy(student.counts.by_form.nonzero()[0])
        in_store = self.distributed.gather((self._ids[self._ids >= start] - start).unique())
        self._forms = torch.cat([in_corpus, *in_store]).unique().to(side.frozen.device)
        self._views = side.subwords.at(self._forms).to(side.frozen.dtype)
        side.weights.projected[self._forms] = 1

        tokens = _HEAD_EPOCHS * sum(self.distributed.gather(len(self._ids)))
        return max(_MIN_HEAD_STEPS, tokens // (_HEAD_BATCH * self.distributed.size))

    def step(self, index: int) -> None:
        self.fit_batch(index, linear_schedule(index, self.steps))

    def fit_batch(self, index: int, lr_scale: float) -> None:
        """Take one optimizer step on the random tokens that `index` seeds."""
        generator, has_ordinary = self._generator(index), len(self._ids) > self._domain_size
        ordinary = int(_HEAD_BATCH * _ORDINARY_SHARE_OF_HEAD_BATCH) if has_ordinary else 0
        chosen = torch.randint(self._domain_size, (_HEAD_BATCH,), generator=generator)
        if ordinary:
            chosen[:ordinary].random_(self._domain_size, len(self._ids), generator=generator)
        columns = self._hidden, self._log_normalizer, self._ids
        batch = (column[chosen].to(self.side.frozen.device) for column in columns)
        nll = self.side.nll(self.head(), *batch)
        total = self._ordinary_weight * nll[:ordinary].sum() + nll[ordinary:].sum()
        self._backward(total / _HEAD_BATCH)
        self._optimizer_step(lr_scale)

    def head(self) -> SideHead:
        """Return the side head for the forms that occur in the text."""
        return self.side.head(self.student.initial_bias, self._forms, self._views)

    def store(self, batch: Sequence[MergedWindow], hidden: Tensor, log_normalizer: Tensor) -> None:
        """Replace the stored states of `batch`, at first the teacher's, with the student's own."""
        places = torch.cat(
            [self._offset_of[window] + torch.arange(len(window)) for window in batch]
        )
        self._hidden[places] = hidden.detach().cpu()
        self._log_normalizer[places] = log_normalizer.detach().cpu()


class Distillation(Stage[CausalStudent]):
    """Trains the input embeddings alone, so that the middle hidden states match the teacher's.

    That alone makes an embedding act like its term's last subword, which is then what the model
    copies. So each step also trains on copying tasks, whose answer is the first subword.
    """

    label = "Teaching the model to read terms"
    _share_of_tokens = 0.9
    _input_lr_scale = 1.0
    _drill_weight = 0.02

    def prepare(self) -> int:
        self.optimizers = input_optimizers(self.side.weights, self._input_lr_scale)
        self._drills = Drills(self.student)
        # Later rounds refine embeddings that are good already, in fewer and steadier steps.
        is_first = self.round_number == 1
        self._batch_scale = 1 if is_first else _LATER_BATCH_SCALE
        self._batch_scale *= min(1 + self.side.text.tokens // _TOKENS_PER_BATCH_SCALE, 4)
        self._batch_tokens = self._batch_scale * BATCH_TOKENS
        share = self._share_of_tokens if is_first else Distillation._share_of_tokens
        self._batches = self._draw_batches(self._epochs, len, share)
        return len(self._batches)

    def step(self, index: int) -> None:
        for batch in batch_by_length(self._batches[index], len, self.config.micro_batch_tokens):
            self._backward(self._compute_loss(batch) / self._batch_tokens)
        if self.config.fidelity:
            rng = random.Random(f"{self.config.seed} {self.distributed.rank} {self.name} {index}")
            count = self._batch_scale * _DRILLS_PER_BATCH
            self._drill([self._drills.pairs(rng) for _ in range(count)])
        self._optimizer_step(linear_schedule(index, self.steps))

    def _drill(self, drills: Sequence[Drill]) -> None:
        """Add the gradient of the mean loss on the first subword of each answer."""
        side, length = self.side, self.side.frozen.max_window_tokens
        answers = [answer for answer in drills[0].answers if answer < length]
        all_ids = torch.tensor([drill.ids[:length] for drill in drills])
        for ids in all_ids.split(max(1, self.config.micro_batch_tokens // all_ids.shape[1])):
            states = side.states_before(list(ids)).final.unflatten(0, ids.shape)
            first_subwords = side.subwords.anchors[ids[:, answers].flatten() - side.side_start]
            nll = side.frozen.head.nll(states[:, answers].flatten(0, 1), first_subwords)
            self._backward(self._drill_weight * nll.sum() / max(1, len(answers) * len(drills)))

    def _windows(self) -> list[MergedWindow]:
        data = self.student.data
        domain = data.windows_of_round(self.round_number)
        return self.student.merged(domain + data.ordinary + data.synthetic)

    def _epochs(self, rng: random.Random) -> Iterator[list[list[MergedWindow]]]:
        # With no side id among its inputs, a window has the teacher's states already.
        windows = [w for w in self._windows() if (w.ids[:-1] >= self.side.side_start).any()]
        for _ in range(_MAX_EPOCHS if self.round_number == 1 else 1):
            yield list(batch_by_length(rng.sample(windows, len(windows)), len, self._batch_tokens))

    def _compute_loss(self, batch: list[MergedWindow]) -> Tensor:
        states = self.side.states_before([window.ids for window in batch], final=False)
        return self._distillation_loss(batch, states.middle)

    def _distillation_loss(self, batch: list[MergedWindow], middle: Tensor) -> Tensor:
        target = torch.cat([w.teacher.middle[w.starts] for w in batch]).to(middle.device)
        return distillation_loss(middle, target, self.student.data.middle_std)


class JointTraining(Distillation):
    """Trains the embeddings and the head on the next-token loss, with distillation beside it.

    Each step updates the embeddings through the model, and then the head on the stored states.
    """

    label = "Training both sides together"
    trims_first = True
    _share_of_tokens = 0.45
    _input_lr_scale = _head_lr_scale = 0.3
    _drill_weight = 0.1
    _distillation_weight = 0.5

    def prepare(self) -> int:
        self._head_fit = HeadFit(self.student, self.round_number)
        return super().prepare()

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

    def _windows(self) -> list[MergedWindow]:
        return self._head_fit.windows

    def _compute_loss(self, batch: list[MergedWindow]) -> Tensor:
        windows = [window.ids for window in batch]
        middle, final = self.side.states_before(windows)
        distillation = self._distillation_weight * self._distillation_loss(batch, middle)
        with torch.no_grad():
            head = self._head_fit.head()
        log_normalizer = self.side.frozen.head.log_normalizer(final)
        self._head_fit.store(batch, final, log_normalizer)
        ids = torch.cat(windows).to(final.device)
        return self.side.nll(head, final, log_normalizer, ids).sum() + distillation
