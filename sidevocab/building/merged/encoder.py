"""The recipe for an encoder, and its stages that train the embeddings and any side head.

An encoder is a masked model, a sentence encoder or classifier, or half of an encoder-decoder.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.building.merged.budget import BudgetFit, Validation, fit_budget, lower_bias
from sidevocab.building.merged.encoder_data import (
    TOKENS_SEARCHED_PER_TOKEN_READ,
    DecodingStudent,
    EncoderData,
    EncoderStudent,
    MaskedStudent,
    ReadoutStudent,
    TextWindow,
    Use,
    base_places,
    masked_labels,
)
from sidevocab.building.merged.stage import (
    BATCH_TOKENS,
    Recipe,
    Stage,
    distillation_loss,
    head_optimizer,
    input_optimizers,
)
from sidevocab.building.merged.student import SideModel, Student
from sidevocab.building.merged.text import TextKind, TrainingText
from sidevocab.building.mining.candidates import unit_terms, unknown_terms
from sidevocab.building.mining.selection import most_used
from sidevocab.building.optimizers import linear_schedule
from sidevocab.building.teacher import out_of_domain_states
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.predictor import Example, MaskRates
from sidevocab.terms import Term

_FEWEST_USES = 8
_HEAD_SHARE_OF_RISE = 0.25  # Above this, the side logits count as the cause of a broken limit.

_USES_PER_STEP = 32
_OTHER_TOKENS = 7  # Of an example beyond its reach: the term's subwords, and special tokens.
_FREQUENCY_POWER = 0.25  # A rare term needs nearly as many examples as a frequent one.
_LOSS_DECAY = 0.7  # Of the moving average of each term's loss.

_MASK_RATES = MaskRates(term=0.7, neighbour=0.07, other=0.07)
_MAX_EPOCHS = 3
_MIN_STEPS = 60  # A tiny corpus gets more epochs, to reach this many steps.
_SHORT_WINDOW = 32  # Shorter ones count as this long, so that a batch doesn't hold too many.
_FEW_TERMS_SHARE = 0.5  # Of `BuildConfig.tokens`.

_HEAD_BATCH = 512
_OUT_OF_DOMAIN_INTERVAL = 10  # In steps.
_OUT_OF_DOMAIN_MARGIN = 4.0  # In nats. Real text lies further from the domain than those states.
_DRIFT_WEIGHT = 0.01  # Most terms are masked only a few times, which is easy to overfit.
_OVERCONFIDENCE = 0.4  # In nats. Without it, terms are predicted too often on unseen text.

_Chunks = list[tuple[Tensor, ...]]
"""Stored values at masks, on the CPU. Each tensor of a chunk is (masks, ...)."""


class EncoderRecipe(Recipe[EncoderStudent]):
    """Mines by frequency, then trains the input embeddings, and then any masked model's head."""

    default_size = 4000

    def __init__(self, text: TrainingText) -> None:
        self._text, self._view = text, text.job.frozen.view

    def mine(self, size: int) -> list[Term]:
        """Return unknown characters and words, which gain most, and then frequent terms."""
        train, encoder, given = self._text.train, self._text.base_encoder, self._text.given
        searched = TOKENS_SEARCHED_PER_TOKEN_READ * self._text.tokens
        min_uses = _FEWEST_USES * max(1, train.stream.token_count / searched)
        units = encoder.with_forms(unit_terms(train, encoder, min_uses), given.taken)
        # With no teacher for an unknown token, only the labels at masks can train its term.
        unknown = unknown_terms(train, encoder) if self._view.is_masked else []
        unknown = encoder.with_forms(unknown, given.taken)
        return (unknown + most_used(given.fixed, units, train.stream, min_uses))[:size]

    def plan(self, side: SideModel) -> tuple[EncoderStudent, list[type[Stage]]]:
        data, count = EncoderData(side), len(side.terms)
        if not self._view.is_masked:
            kind = DecodingStudent if self._view.is_seq2seq else ReadoutStudent
            return kind(side=side, held_out=data.held_out, count=count, data=data), [InputStage]
        side.weights.set_head_units(data.sample_final)
        student = MaskedStudent(side=side, held_out=data.held_out, count=count, data=data)
        student.tie_head()
        return student, [InputStage, HeadStage] if self._text.has_corpus else [InputStage]

    def fit_budget(self, student: EncoderStudent) -> BudgetFit:
        """If side logits take listed terms over the budget, lower the bias before dropping any."""
        listed = student.with_first(student.side.fixed_count)
        if self._view.is_masked and listed.new_indices:
            lower_bias(student, lambda: 1.0 if _head_breaks_budget(listed) else 0.0)
        return fit_budget(student)


class InputStage(Stage[EncoderStudent]):
    """Trains the input embeddings, until hidden states and output match those of the subwords.

    Each example is a few tokens around one use of a term. A term gets fewer once its loss is low.
    """

    label = "Teaching the model to read terms"
    saved = ("recent_loss",)

    def prepare(self) -> int:
        self.optimizers = input_optimizers(self.side.weights)
        self._batches = self._schedule()
        self._recent_loss: dict[int, float] = {}
        return len(self._batches)

    def step(self, index: int) -> None:
        student, recent, uses = self.student, self._recent_loss, {}
        rng = random.Random(self._generator(index).initial_seed())
        for use in self._batches[index]:
            if rng.random() * student.converged_loss < recent.get(use.term, math.inf):
                uses[student.training_example(use, rng)] = use
        for examples in batch_by_length(list(uses), len, self.config.micro_batch_tokens):
            batch = {example: uses[example] for example in examples}
            output_losses, state_loss = self._compute_losses(batch)
            self._backward((output_losses.sum() + state_loss) / len(self._batches[index]))
            for use, loss in zip(batch.values(), output_losses.tolist(), strict=True):
                if loss:  # Or else it had no mask.
                    earlier = recent.get(use.term, max(loss, student.converged_loss))
                    recent[use.term] = loss + _LOSS_DECAY * (earlier - loss)
        self._optimizer_step(linear_schedule(index, self.steps))
        if index == self.steps - 1:
            student.tie_head()

    def _schedule(self) -> list[list[Use]]:
        """Return the uses of each step. A few terms with full embeddings are in every step."""
        rng, uses = random.Random(self.config.seed), self._uses_by_term()
        turns = {term: cycle(rng.sample(own, len(own))) for term, own in uses.items()}
        is_compact, size = self.side.weights.inputs.is_compact, _USES_PER_STEP
        if is_compact:
            term_count = len(self.student.new_indices)
            size = term_count * math.ceil(_USES_PER_STEP / 2 / term_count)
        step_tokens = self.distributed.size * size * (2 * self.student.reach + _OTHER_TOKENS)
        steps = math.ceil(self.side.text.tokens / step_tokens)
        terms, weights = list(uses), [len(own) ** _FREQUENCY_POWER for own in uses.values()]

        def terms_of_a_step() -> Sequence[int]:
            if is_compact or not terms:
                return terms * (size // len(self.student.new_indices))
            return rng.choices(terms, weights, k=size)

        return [[next(turns[term]) for term in terms_of_a_step()] for _ in range(steps)]

    def _uses_by_term(self) -> dict[int, list[Use]]:
        owners, start = self.side.subwords.terms.tolist(), self.side.side_start
        uses = defaultdict(list)
        for window in self.student.data.train + self.student.data.synthetic:
            ids = self.student.encoder.encode_to_fit(window.text)
            for at, token_id in enumerate(ids):
                term = owners[token_id - start] if token_id >= start else -1
                if term >= self.side.inherited_count:
                    uses[term].append(Use(term, ids, at, window.is_synthetic))
        return uses

    def _compute_losses(self, batch: dict[Example, Use]) -> tuple[Tensor, Tensor]:
        """Return each example's loss on its output, and the loss on the states of them all."""
        side, student = self.side, self.student
        with torch.no_grad():
            teacher = side.frozen.states([example.base_ids for example in batch])
        own = side.states([example.ids for example in batch])
        # A term's own states have no target. Only its effect on the other tokens is distilled.
        is_distilled = torch.cat([(e.ids < side.side_start) & (not e.has_unknown) for e in batch])
        target = teacher.middle[base_places(list(batch))[is_distilled]]
        state_loss = distillation_loss(own.middle[is_distilled], target, student.data.middle_std)
        output_losses = student.output_loss(batch, teacher.final, own.final)
        return output_losses, student.state_weight * state_loss


class HeadStage(Stage[MaskedStudent]):
    """Stores states at masks, in the domain and far from it, and then trains the head on those."""

    label = "Teaching the model to guess terms"
    is_validated = False  # The loss is on base tokens, so it favours a head that predicts no term.
    saved = "in_domain", "out_of_domain", "tied_weight"

    def prepare(self) -> int:
        share = _FEW_TERMS_SHARE if self.side.weights.outputs.is_compact else 1
        self._batches = self._draw_batches(self._epochs, lambda window: window.base_tokens, share)
        self.optimizers = [head_optimizer(self.side.weights)]
        self._in_domain: _Chunks = []  # Hidden states, log-normalizers and labels.
        self._out_of_domain: _Chunks = []  # The same without labels.
        self._tied_weight = self.student.head().weight.detach()
        self._storing_steps = len(self._batches)
        return self._storing_steps + max(_MIN_STEPS, self._storing_steps)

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
        self._optimizer_step(linear_schedule(index, self.steps - self._storing_steps))

    def _epochs(self, rng: random.Random) -> list[list[list[TextWindow]]]:
        def length(window: TextWindow) -> int:
            return max(window.base_tokens, _SHORT_WINDOW)

        epoch = list(batch_by_length(self.student.data.train, length, BATCH_TOKENS))
        return [epoch] * max(_MAX_EPOCHS, _MIN_STEPS // max(1, len(epoch)))

    @torch.no_grad()
    def _store_states(self, index: int) -> None:
        frozen, encoder, generator = self.side.frozen, self.student.encoder, self._generator(index)
        encoded = [encoder.encode_to_fit(window.text) for window in self._batches[index]]
        examples = [encoder.example(ids, _MASK_RATES, generator) for ids in encoded]
        for batch in batch_by_length(examples, len, self.config.micro_batch_tokens):
            is_masked, labels = masked_labels(batch)
            if is_masked.any():
                hidden = self.side.states([example.ids for example in batch]).final[is_masked]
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
        drift = (head.weight - self._tied_weight.to(head.weight)) * side.weights.hidden_spread
        return (
            side.nll(adjusted, *in_domain).mean()
            + functional.softplus(out_of_domain_log_odds + _OUT_OF_DOMAIN_MARGIN).mean()
            + _DRIFT_WEIGHT * drift.square().sum(-1).mean()
        )

    def _sample(self, chunks: _Chunks, count: int, generator: torch.Generator) -> list[Tensor]:
        (columns,) = chunks
        chosen = torch.randint(len(columns[0]), (count,), generator=generator)
        return [column[chosen].to(self.side.frozen.device) for column in columns]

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


def _as_one_chunk(chunks: _Chunks) -> _Chunks:
    return [tuple(map(torch.cat, zip(*chunks, strict=True)))] if chunks else []


def _head_breaks_budget(student: Student) -> bool:
    """Return whether a loss is over its limit, with much of the rise from side logits."""
    result = Validation(student)
    kinds: list[TextKind] = ["held-out", "ordinary"]
    return any(
        measure.cost - measure.read_only_cost > _HEAD_SHARE_OF_RISE * abs(measure.cost)
        for kind in kinds
        if (measure := result.figures(kind)) and result.excess(kind) > 0
    )
