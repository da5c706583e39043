"""The two stages of training for a masked model."""

import random
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.teacher.out_of_domain import out_of_domain_states
from sidevocab.teacher.outputs import batch_by_length
from sidevocab.terms import has_unknown
from sidevocab.training.encoder.data import (
    MaskedData,
    MaskedExample,
    MaskRates,
    TextWindow,
    masked_labels,
    near,
)
from sidevocab.training.encoder.student import MaskedStudent
from sidevocab.training.stages import (
    BATCH_TOKENS,
    Stage,
    distillation_loss,
    head_optimizer,
    input_optimizers,
    linear_schedule,
)

_MAX_EPOCHS = 3
_MIN_STEPS = 60  # A corpus of a few sentences is gone through more often, for this many.
_SHORT_WINDOW = 32  # Shorter ones count as this long, so that a batch doesn't hold too many.

_DISTILLATION_REACH = 3

_HEAD_BATCH = 512
_OUT_OF_DOMAIN_INTERVAL = 10  # In steps.
_OUT_OF_DOMAIN_MARGIN = 4.0  # In nats. Real text lies further from the domain than those states.
_DRIFT_WEIGHT = 0.003  # Most terms are masked only a few times, which a free row learns by heart.

_Chunks = list[tuple[Tensor, ...]]
"""Stored values at masks, on the CPU. Each tensor of a chunk has a row for each of its masks."""


class _MaskedStage(Stage[MaskedStudent, MaskedData]):
    """A stage that goes through `BuildConfig.tokens` of the text, with new masks each epoch."""

    _mask_rates: ClassVar[MaskRates]

    def __init__(
        self,
        student: MaskedStudent,
        data: MaskedData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        self._batches = self._draw_batches(self._epochs, lambda window: window.base_tokens)
        self.steps = len(self._batches)

    def _windows(self) -> list[TextWindow]:
        return self.data.train + self.data.ordinary_train

    def _epochs(self, rng: random.Random) -> list[list[list[TextWindow]]]:
        epoch = list(batch_by_length(self._windows(), _padded_length, BATCH_TOKENS))
        return [epoch] * max(_MAX_EPOCHS, _MIN_STEPS // max(1, len(epoch)))

    def _micro_batches(self, index: int) -> list[list[MaskedExample]]:
        mask, generator = self.student.masker.mask, self._generator(index)
        examples = [mask(window, self._mask_rates, generator) for window in self._batches[index]]
        return list(batch_by_length(examples, len, self.config.micro_batch_tokens))


class InputStage(_MaskedStage):
    """Trains the input rows: to predict a term's masked neighbours, and to match the teacher."""

    label = "Teaching the model to read terms"
    _mask_rates = MaskRates(term=0, neighbour=0.45, other=0.05)

    def __init__(
        self,
        student: MaskedStudent,
        data: MaskedData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        self.optimizers = input_optimizers(self.side.weights)
        forms = (form for term in student.terms for form in term.forms)
        self._has_unknown = torch.tensor([has_unknown(form) for form in forms])

    def step(self, index: int) -> None:
        for examples in self._micro_batches(index):
            batch = [example for example in examples if example.ids.max() >= self.side.side_start]
            if batch:
                self._backward(self._compute_loss(batch) / BATCH_TOKENS)
        self._optimizer_step(linear_schedule(index, self.steps))

    def _windows(self) -> list[TextWindow]:
        return super()._windows() + self.data.synthetic

    def _compute_loss(self, batch: list[MaskedExample]) -> Tensor:
        middle, final = self.student.states(batch)
        is_masked, labels = masked_labels(batch)
        loss = self.side.frozen.head.nll(final[is_masked], labels).sum()
        is_distilled = torch.cat([self._is_distilled(example.ids) for example in batch])
        if is_distilled.any():
            target = self.student.teacher_states(batch, final=False)[is_distilled]
            loss += distillation_loss(middle[is_distilled], target, self.data.middle_std)
        return loss

    def _is_distilled(self, ids: Tensor) -> Tensor:
        """Flag the tokens near a term, unless the teacher reads an unknown token there."""
        is_term = ids >= self.side.side_start
        is_unknown = is_term & self._has_unknown[(ids - self.side.side_start).clamp(min=0)]
        return near(is_term, _DISTILLATION_REACH) & ~near(is_unknown, _DISTILLATION_REACH)


class HeadStage(_MaskedStage):
    """Stores states at masks, in the domain and far from it, and then trains the head on those."""

    label = "Teaching the model to guess terms"
    is_validated = False  # The cost is on base tokens, so it favours a head that offers no term.
    _mask_rates = MaskRates(term=0.7, neighbour=0.07, other=0.07)

    def __init__(
        self,
        student: MaskedStudent,
        data: MaskedData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        self.optimizers = [head_optimizer(self.side.weights)]
        self._in_domain: _Chunks = []  # Hidden states, log-normalizers and labels.
        self._out_of_domain: _Chunks = []  # The same without labels.
        self._storing_steps = len(self._batches)
        self._fitting_steps = max(_MIN_STEPS, self._storing_steps)
        self.steps = self._storing_steps + self._fitting_steps

    def step(self, index: int) -> None:
        if index < self._storing_steps:
            self._store_states(index)
            return
        index -= self._storing_steps
        if index == 0:
            self._in_domain = _as_one_chunk(self._in_domain)
            self._out_of_domain = _as_one_chunk(self._out_of_domain)
        if self._in_domain:
            self._backward(self._compute_loss(self._generator(index)))
        self._optimizer_step(linear_schedule(index, self._fitting_steps))

    def state_dict(self) -> dict[str, Any]:
        stored = {"in_domain": self._in_domain, "out_of_domain": self._out_of_domain}
        return super().state_dict() | stored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._in_domain, self._out_of_domain = state["in_domain"], state["out_of_domain"]

    @torch.no_grad()
    def _store_states(self, index: int) -> None:
        frozen = self.side.frozen
        for batch in self._micro_batches(index):
            is_masked, labels = masked_labels(batch)
            if is_masked.any():
                hidden = self.student.states(batch).final[is_masked]
                log_normalizer = frozen.head.log_normalizer(hidden)
                self._in_domain.append((hidden.cpu(), log_normalizer.cpu(), labels))
        if index % _OUT_OF_DOMAIN_INTERVAL == 0:
            hidden = out_of_domain_states(frozen, self._generator(index))
            self._out_of_domain.append((hidden.cpu(), frozen.head.log_normalizer(hidden).cpu()))

    def _compute_loss(self, generator: torch.Generator) -> Tensor:
        side, head = self.side, self.student.head()
        in_domain = self._sample(self._in_domain, _HEAD_BATCH, generator)
        adjusted = replace(head, bias=head.bias + self._logit_adjustment().to(head.bias))
        hidden, log_normalizer = self._sample(self._out_of_domain, _HEAD_BATCH // 2, generator)
        out_of_domain_log_odds = side.logits(head, hidden).logsumexp(-1) - log_normalizer
        drift = (head.weight - self.student.starting_head.weight) * side.weights.hidden_spread
        return (
            side.nll(adjusted, *in_domain).mean()
            + functional.softplus(out_of_domain_log_odds + _OUT_OF_DOMAIN_MARGIN).mean()
            + _DRIFT_WEIGHT * drift.square().sum(-1).mean()
        )

    def _sample(self, chunks: _Chunks, count: int, generator: torch.Generator) -> list[Tensor]:
        (columns,) = chunks
        rows = torch.randint(len(columns[0]), (count,), generator=generator)
        return [column[rows].to(self.side.frozen.device) for column in columns]

    def _logit_adjustment(self) -> Tensor:
        """Return the log of how much more often each form was masked than it occurs.

        Added to the logits during training, it keeps the head from learning that excess.
        """
        ((_, _, labels),) = self._in_domain
        forms, counts = labels - self.side.side_start, self.student.counts
        uses = torch.from_numpy(counts.by_form)
        masked = torch.bincount(forms[forms >= 0], minlength=len(uses))
        expected = uses * (forms < 0).sum().clamp(min=1) / max(1, counts.unmerged)
        # Most forms are expected far less than once, so adding to both counts would inflate them.
        return torch.where(masked * uses > 0, masked / expected, 1).log()


def _padded_length(window: TextWindow) -> int:
    return max(window.base_tokens, _SHORT_WINDOW)


def _as_one_chunk(chunks: _Chunks) -> _Chunks:
    return [tuple(map(torch.cat, zip(*chunks, strict=True)))] if chunks else []
