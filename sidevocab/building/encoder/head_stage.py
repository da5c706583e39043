"""The stage that teaches a masked model to guess terms."""

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.building.encoder.data import EncoderData, TextWindow, masked_labels
from sidevocab.building.encoder.masked import MaskedStudent
from sidevocab.building.out_of_domain import out_of_domain_states
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.stages import BATCH_TOKENS, Stage, head_optimizer, linear_schedule
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.evaluation.masking import MaskRates

_MASK_RATES = MaskRates(term=0.7, neighbour=0.07, other=0.07)
_MAX_EPOCHS = 3
_MIN_STEPS = 60  # A corpus of a few sentences is gone through more often, for this many.
_SHORT_WINDOW = 32  # Shorter ones count as this long, so that a batch doesn't hold too many.
_FEW_TERMS_SHARE = 0.5  # Of `BuildConfig.tokens`.

_HEAD_BATCH = 512
_OUT_OF_DOMAIN_INTERVAL = 10  # In steps.
_OUT_OF_DOMAIN_MARGIN = 4.0  # In nats. Real text lies further from the domain than those states.
_DRIFT_WEIGHT = 0.01  # Most terms are masked only a few times, which a free row learns by heart.
_OVERCONFIDENCE = 0.4  # In nats. Without it, terms take more than their share of unseen text.

_Chunks = list[tuple[Tensor, ...]]
"""Stored values at masks, on the CPU. Each tensor of a chunk has a row for each of its masks."""


class HeadStage(Stage[MaskedStudent, EncoderData]):
    """Stores states at masks, in the domain and far from it, and then trains the head on those."""

    label = "Teaching the model to guess terms"
    is_validated = False  # The cost is on base tokens, so it favours a head that offers no term.

    def __init__(
        self,
        student: MaskedStudent,
        data: EncoderData,
        config: BuildConfig,
        distributed: Distributed,
    ) -> None:
        super().__init__(student, data, config, distributed)
        share = _FEW_TERMS_SHARE if self.side.weights.outputs.is_compact else 1
        self._batches = self._draw_batches(self._epochs, lambda window: window.base_tokens, share)
        self.optimizers = [head_optimizer(self.side.weights)]
        self._in_domain: _Chunks = []  # Hidden states, log-normalizers and labels.
        self._out_of_domain: _Chunks = []  # The same without labels.
        self._tied_rows = student.head().weight.detach()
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
        return super().state_dict() | stored | {"tied_rows": self._tied_rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._in_domain, self._out_of_domain = state["in_domain"], state["out_of_domain"]
        self._tied_rows = state["tied_rows"].to(self._tied_rows)

    def _epochs(self, rng: random.Random) -> list[list[list[TextWindow]]]:
        windows = self.data.train + self.data.ordinary_train
        epoch = list(batch_by_length(windows, _padded_length, BATCH_TOKENS))
        return [epoch] * max(_MAX_EPOCHS, _MIN_STEPS // max(1, len(epoch)))

    @torch.no_grad()
    def _store_states(self, index: int) -> None:
        frozen, maker, generator = self.side.frozen, self.student.maker, self._generator(index)
        encoded = map(maker.encode, self._batches[index])
        examples = [maker.example(ids, _MASK_RATES, generator) for ids in encoded]
        for batch in batch_by_length(examples, len, self.config.micro_batch_tokens):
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
        drift = (head.weight - self._tied_rows) * side.weights.hidden_spread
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
        return torch.where(masked * uses > 0, masked / expected, 1).log() + _OVERCONFIDENCE


def _padded_length(window: TextWindow) -> int:
    return max(window.base_tokens, _SHORT_WINDOW)


def _as_one_chunk(chunks: _Chunks) -> _Chunks:
    return [tuple(map(torch.cat, zip(*chunks, strict=True)))] if chunks else []
