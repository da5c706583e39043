"""The stage that teaches an encoder to read terms."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidevocab.building.data import training_tokens
from sidevocab.building.encoder.data import EncoderData, Example, base_places
from sidevocab.building.encoder.student import EncoderStudent
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.stages import Stage, distillation_loss, input_optimizers, linear_schedule
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed

_USES_PER_STEP = 32
_OTHER_TOKENS = 7  # Of an example beyond its reach: the term's pieces, and special tokens.
_FREQUENCY_POWER = 0.25  # A rare term needs nearly as many examples as a frequent one.
_LOSS_MEMORY = 0.7


class _Use(NamedTuple):
    """A term's index among the terms, and its place among the ids of a window."""

    term: int
    ids: list[int]
    at: int
    is_synthetic: bool


class InputStage(Stage[EncoderStudent, EncoderData]):
    """Trains the input rows, until the model's states and output are those of the spelled text.

    Each example is a few tokens around one use of a term. A term gets fewer once it has settled.
    """

    label = "Teaching the model to read terms"

    def __init__(
        self,
        student: EncoderStudent,
        data: EncoderData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        self.optimizers = input_optimizers(self.side.weights)
        self._batches = self._schedule()
        self.steps = len(self._batches)
        self._recent_loss: dict[int, float] = {}

    def step(self, index: int) -> None:
        student, term_of = self.student, {}
        rng = random.Random(self._generator(index).initial_seed())
        for term, ids, at, is_synthetic in self._batches[index]:
            if rng.random() * student.settled_loss < self._recent_loss.get(term, math.inf):
                term_of[student.training_example(ids, at, is_synthetic, rng)] = term
        for batch in batch_by_length(list(term_of), len, self.config.micro_batch_tokens):
            output_losses, state_loss = self._compute_losses(batch)
            self._backward((output_losses.sum() + state_loss) / len(self._batches[index]))
            for example, loss in zip(batch, output_losses.tolist(), strict=True):
                if not loss:  # It had no mask.
                    continue
                earlier = self._recent_loss.get(term_of[example], max(loss, student.settled_loss))
                self._recent_loss[term_of[example]] = loss + _LOSS_MEMORY * (earlier - loss)
        self._optimizer_step(linear_schedule(index, self.steps))
        if index == self.steps - 1:
            student.tie_head()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"recent_loss": self._recent_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._recent_loss = state["recent_loss"]

    def _schedule(self) -> list[list[_Use]]:
        """Return the uses of each step. Terms with rows of their own are all in every step."""
        rng, uses = random.Random(self.config.seed), self._uses_by_term()
        turns = {term: cycle(rng.sample(own, len(own))) for term, own in uses.items()}
        is_compact, size = self.side.weights.inputs.is_compact, _USES_PER_STEP
        if is_compact:
            term_count = len(self.student.new_indices)
            size = term_count * math.ceil(_USES_PER_STEP / 2 / term_count)
        step_tokens = self.distributed.size * size * (2 * self.student.reach + _OTHER_TOKENS)
        steps = math.ceil(training_tokens(self.config) / step_tokens)
        terms, weights = list(uses), [len(own) ** _FREQUENCY_POWER for own in uses.values()]

        def terms_of_a_step() -> Sequence[int]:
            if is_compact or not terms:
                return terms * (size // len(self.student.new_indices))
            return rng.choices(terms, weights, k=size)

        return [[next(turns[term]) for term in terms_of_a_step()] for _ in range(steps)]

    def _uses_by_term(self) -> dict[int, list[_Use]]:
        owners, start, data = self.side.pieces.terms.tolist(), self.side.side_start, self.data
        uses = defaultdict(list)
        for window in data.train + data.ordinary_train + data.synthetic:
            ids = self.student.maker.encode(window)
            for at, token_id in enumerate(ids):
                if (
                    token_id >= start
                    and (term := owners[token_id - start]) >= self.side.inherited_count
                ):
                    uses[term].append(_Use(term, ids, at, window.is_synthetic))
        return uses

    def _compute_losses(self, batch: list[Example]) -> tuple[Tensor, Tensor]:
        """Return each example's loss on its output, and the loss on the states of them all."""
        teacher, own = self.student.teacher_states(batch), self.student.states(batch)
        # A term's own states are free: they only have to give the other tokens theirs.
        is_distilled = torch.cat(
            [(e.ids < self.side.side_start) & (not e.has_unknown) for e in batch]
        )
        target = teacher.middle[base_places(batch)[is_distilled]]
        state_loss = distillation_loss(own.middle[is_distilled], target, self.data.middle_std)
        output_losses = self.student.output_loss(batch, teacher.final, own.final)
        return output_losses, self.student.state_weight * state_loss
