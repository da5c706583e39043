"""The last stage for a causal model: fitting the pointer to the finished rows and head."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sidevocab.building.causal.data import CausalData
from sidevocab.building.causal.predictor import StudentPredictor
from sidevocab.building.causal.student import CausalStudent
from sidevocab.building.data import training_tokens
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.stages import Stage, adamw, linear_schedule
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.evaluation.fidelity import POSITIONS_AT_ONCE
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import Candidates, Context

_REPEAT_SHARE = 0.06  # These two are shares of `BuildConfig.tokens`.
_RECORD_SHARE = 0.04
_REPEATED_TOKENS = 20, 100
_READ_ONLY_ODDS = 0.3
_WHOLE_PASSAGE_ODDS = 0.2
_SHORT_TOKENS = 200
_DRILL_WEIGHT = 0.25  # Real text repeats itself much less than drills do.
_SYNTHETIC_WEIGHT = 1.5

_BATCH = 512
_EPOCHS = 30
_STEPS = 40, 1000
_LEARNING_RATE = 1e-2


@dataclass(frozen=True, eq=False)
class _Sequence:
    """Ids to read, the positions among them to learn from, and how much each of those counts."""

    ids: list[int]
    targets: list[int]
    read_only: bool
    weight: float = 1.0


class PointerFit(Stage[CausalStudent, CausalData]):
    """Gathers candidates on text that no other stage has trained on, and then fits on those.

    The text is long passages, passages that are repeated, records to recall, and what the base
    wrote, on which the pointer learns to offer terms no more than the base does. A share of it is
    read as a read-only pack would read it.
    """

    label = "Teaching the model to copy terms"
    is_validated = False  # What it gains in copying and recall doesn't show in the cost.

    def __init__(
        self,
        student: CausalStudent,
        data: CausalData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        self._predictors = {
            read_only: student.predictor(config.micro_batch_tokens, read_only=read_only)
            for read_only in (False, True)
        }
        rng = random.Random(f"{config.seed} {distributed.rank} {self.label}")
        sequences = [sequence for sequence in self._sequences(rng) if sequence.targets]
        self._batches = list(
            batch_by_length(sequences, lambda item: len(item.ids), config.micro_batch_tokens)
        )
        self._gathering_steps = max(distributed.gather(len(self._batches)))
        self._row_count = sum(len(sequence.targets) for sequence in sequences)
        targets = sum(distributed.gather(self._row_count))
        fewest, most = _STEPS
        self.steps = self._gathering_steps + min(max(fewest, _EPOCHS * targets // _BATCH), most)
        self._stored: list[Tensor] = []
        self._filled = 0

        self._pointer = Pointer(*(nn.Parameter(m.clone()) for m in self.side.weights.pointer))
        if not self._pointer.hidden.any():
            draws = torch.randn(self._pointer.hidden.shape, generator=_seeded(config.seed))
            self._pointer.hidden.data.copy_(draws / draws.shape[1] ** 0.5)
        self.optimizers = [
            adamw({"params": list(self._pointer), "lr": _LEARNING_RATE, "weight_decay": 0.1})
        ]

    def step(self, index: int) -> None:
        if index >= self._gathering_steps:
            self._fit(index - self._gathering_steps)
        elif index < len(self._batches):
            self._gather(self._batches[index])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stored": self._stored, "filled": self._filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stored, self._filled = state["stored"], state["filled"]

    def _sequences(self, rng: random.Random) -> Iterator[_Sequence]:
        predictor, data = self._predictors[False], self.data
        tokens = training_tokens(self.config) / self.distributed.size

        def draw_read_only() -> bool:
            return self.config.read_only or rng.random() < _READ_ONLY_ODDS

        def continued(prompt: list[int], rest: list[int], read_only: bool) -> _Sequence:
            if read_only:
                rest = [piece for token_id in rest for piece in predictor.expand(token_id)]
            ids = (prompt + rest)[: predictor.max_tokens]
            return _Sequence(ids, list(range(len(prompt), len(ids))), read_only)

        passages = [predictor.encode(text) for text in data.reserved]
        for ids in passages:
            if not self.config.read_only:
                yield continued([], ids, False)
            is_whole = self.config.read_only and rng.random() < _WHOLE_PASSAGE_ODDS
            size = len(ids) if is_whole else _SHORT_TOKENS
            for part in (ids[start : start + size] for start in range(0, len(ids), size)):
                split = rng.randint(len(part) // 3, 2 * len(part) // 3)
                if draw_read_only():
                    yield continued(part[:split], part[split:], True)

        line_ends, left = predictor.encode("\n\n"), _REPEAT_SHARE * tokens
        sources = passages or [
            example.ids.tolist() for example in self.student.examples(data.train)
        ]
        while sources and left > 0:
            ids, length = rng.choice(sources), rng.randint(*_REPEATED_TOKENS)
            start = rng.randrange(max(1, len(ids) - length))
            quote = ids[start : start + length]
            repeat = quote[rng.randint(0, length // 3) :]
            sequence = continued(quote + line_ends, repeat, draw_read_only())
            yield replace(sequence, weight=_DRILL_WEIGHT)
            left -= 2 * len(quote)

        left = _RECORD_SHARE * tokens
        while left > 0:
            read_only = draw_read_only()
            ids, answers = self.student.drills.records(rng, spell_answers=read_only)
            targets = [answer for answer in answers if answer < predictor.max_tokens]
            yield _Sequence(ids[: predictor.max_tokens], targets, read_only, _DRILL_WEIGHT)
            left -= len(ids)

        for ids in map(predictor.encode, data.synthetic_reserved):
            split = len(ids) // 3  # After the base's prompt.
            # With no corpus, read-only use would otherwise be learned from drills alone.
            for read_only in sorted({self.config.read_only, self.config.read_only or not passages}):
                sequence = continued(ids[:split], ids[split:], read_only)
                yield replace(sequence, weight=_SYNTHETIC_WEIGHT)

    @torch.no_grad()
    def _gather(self, batch: list[_Sequence]) -> None:
        for index, ids, states in self._predictors[False].read([item.ids for item in batch]):
            predictor = self._predictors[batch[index].read_only]
            context = Context(predictor.table, ids[None])
            for positions in ids.new_tensor(batch[index].targets).split(POSITIONS_AT_ONCE):
                self._store(predictor, context, ids, states, positions, batch[index].weight)

    def _store(
        self,
        predictor: StudentPredictor,
        context: Context,
        ids: Tensor,
        states: Tensor,
        positions: Tensor,
        weight: float,
    ) -> None:
        log_probs = predictor.logits(states[positions]).log_softmax(1)
        found, targets = context.candidates(positions, log_probs), ids[positions + 1]
        columns = (
            *vars(replace(found, features=found.features.half())).values(),
            targets,
            log_probs.gather(1, targets[:, None])[:, 0],
            predictor.table.is_written(targets),
            log_probs.new_full((len(targets),), weight),
        )
        # One allocation, since small ones that outlive the logits fragment the heap by gigabytes.
        self._stored = self._stored or [
            column.new_zeros(self._row_count, *column.shape[1:], device="cpu") for column in columns
        ]
        for store, column in zip(self._stored, columns, strict=True):
            store[self._filled : self._filled + len(targets)] = column
        self._filled += len(targets)

    def _fit(self, index: int) -> None:
        if self._filled:
            rows = torch.randint(self._filled, (_BATCH,), generator=self._generator(index))
            *found, targets, log_probs, is_term, weights = (
                column[rows].to(self.side.frozen.device) for column in self._stored
            )
            self._backward(
                (
                    self._pointer.nll(Candidates(*found), targets, log_probs, is_term) * weights
                ).mean()
            )
        self._optimizer_step(linear_schedule(index, self.steps - self._gathering_steps))
        for saved, trained in zip(self.side.weights.pointer, self._pointer, strict=True):
            saved.copy_(trained.detach())


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
