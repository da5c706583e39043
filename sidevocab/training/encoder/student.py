"""The frozen masked model with side weights, reading masked windows in merged tokens."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.distributed import Distributed
from sidevocab.evaluation.scoring import percent
from sidevocab.layers.pieces import VIEWS
from sidevocab.pack.manifest import MaskedMeasure
from sidevocab.teacher.frozen import HiddenStates
from sidevocab.teacher.outputs import batch_by_length
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.training.encoder.data import (
    UNIFORM_RATES,
    MaskedExample,
    Masker,
    MaskRates,
    TextWindow,
)
from sidevocab.training.scores import WindowScore, sum_scores, summarize
from sidevocab.training.student import SideHead, SideModel, Student

_INPUT_ONLY_PROBABILITY = 0.01
_VALIDATION_RATES = MaskRates(term=0.15, neighbour=1, other=0)


@dataclass(frozen=True)
class _MaskedScore(WindowScore):
    """The losses are those on `masked_tokens`, which are base tokens on both sides."""

    masked_tokens: int
    masked_terms: int
    correct_terms: int
    base_unknowns: int
    pack_unknowns: int


@dataclass(frozen=True)
class StartingHead:
    """The side head before training, and with no bias.

    Attributes:
        weight: (forms, width), its rows.
        log_odds: By form: the log of its mean odds against all base tokens, at a typical mask.
    """

    weight: Tensor
    log_odds: NDArray[np.floating]


@torch.no_grad()
def initialize_head(side: SideModel, states: Tensor) -> StartingHead:
    """Start each head row as the mean of its pieces' rows, in units that suit `states` at masks."""
    weights = side.weights
    weights.set_head_units(states)
    if weights.outputs.mix.numel():
        weights.outputs.mix[VIEWS.index("mean")] = weights.embedding_spread * weights.hidden_spread
    weights.projected.fill_(1)
    head = side.head(starting_bias=torch.zeros_like(weights.bias))
    log_odds = side.logits(head, states) - side.frozen.head.log_normalizer(states)[:, None]
    return StartingHead(head.weight, (log_odds.logsumexp(0) - np.log(len(states))).cpu().numpy())


@dataclass(frozen=True, eq=False)
class MaskedStudent(Student[TextWindow]):
    """A student that fills masks. Its starting biases make up for the `starting_head`'s odds."""

    base_encoder: BaseEncoder
    starting_head: StartingHead

    @cached_property
    def masker(self) -> Masker:
        return Masker(self.side.frozen, self.base_encoder, self.terms)

    def states(self, batch: Sequence[MaskedExample]) -> HiddenStates:
        """Return the student's states at each token of `batch`."""
        windows = [example.ids for example in batch]
        return self.side.frozen.states(windows, self.side.input_rows(torch.cat(windows)))

    @torch.no_grad()
    def teacher_states(self, batch: Sequence[MaskedExample], *, final: bool = True) -> Tensor:
        """Return the base's final or middle states, pooled to line up with the student's."""
        windows = [example.base_ids for example in batch]
        states = self.side.frozen.states(windows, final=final).final.split(list(map(len, batch)))
        return torch.cat([example.pool(part) for example, part in zip(batch, states, strict=True)])

    @torch.no_grad()
    def measure(
        self, windows: Sequence[TextWindow], batch_tokens: int, distributed: Distributed
    ) -> MaskedMeasure:
        window_of = {self._validation_example(window): window for window in windows}
        head, score_of = self.head(), {}
        for batch in batch_by_length(list(window_of), len, batch_tokens):
            lengths = [len(example.ids) for example in batch]
            teacher_states = self.teacher_states(batch).split(lengths)
            own_states = self.states(batch).final.split(lengths)
            for example, *states in zip(batch, teacher_states, own_states, strict=True):
                score_of[example] = self._score(head, window_of[example], example, *states)

        scores = distributed.join([score_of[example] for example in window_of])
        total = sum_scores(scores)
        return MaskedMeasure(
            **summarize(scores).model_dump(),
            masked_tokens=total.masked_tokens,
            base_loss=round(total.base_nll / max(1, total.masked_tokens), 4),
            pack_loss=round(total.pack_nll / max(1, total.masked_tokens), 4),
            masked_terms=total.masked_terms,
            term_accuracy=percent(total.correct_terms, total.masked_terms),
            base_unknowns=total.base_unknowns,
            pack_unknowns=total.pack_unknowns,
        )

    def _validation_example(self, window: TextWindow) -> MaskedExample:
        # Ordinary text is masked all over: what counts there is how seldom a term intrudes.
        rates = UNIFORM_RATES if window.is_ordinary else _VALIDATION_RATES
        # The masks are the same each time, so that two states of a pack are compared fairly.
        generator = torch.Generator().manual_seed(zlib.crc32(window.text.encode()))
        return self.masker.mask(window, rates, generator)

    def _score(
        self,
        head: SideHead,
        window: TextWindow,
        example: MaskedExample,
        teacher_states: Tensor,
        own_states: Tensor,
    ) -> _MaskedScore:
        side, base_head, tokenizer = self.side, self.side.frozen.head, self.masker.tokenizer
        is_term = example.labels >= side.side_start
        at_tokens, at_terms = example.is_masked & ~is_term, example.is_masked & is_term

        hidden, labels = own_states[at_tokens], example.labels[at_tokens].to(own_states.device)
        log_normalizer = base_head.log_normalizer(hidden)
        base_nll = float(base_head.nll(teacher_states[at_tokens], labels).sum())
        read_only_nll = float(base_head.nll(hidden, labels, log_normalizer).sum())

        best_term = side.logits(head, own_states[at_terms]).max(-1)
        is_right = best_term.indices.cpu() + side.side_start == example.labels[at_terms]
        beats_base = best_term.values > base_head.logits(own_states[at_terms]).amax(-1)

        base_ids = tokenizer.base_tokenizer.encode(window.text, verbose=False)
        return _MaskedScore(
            bytes=len(window.text.encode()),
            base_tokens=window.base_tokens,
            pack_tokens=len(example.ids) - tokenizer.num_special_tokens_to_add(),
            term_uses=int(is_term.sum()),
            base_nll=base_nll,
            pack_nll=float(side.nll(head, hidden, log_normalizer, labels).sum()),
            read_only_excess=read_only_nll - base_nll,
            masked_tokens=len(labels),
            masked_terms=len(is_right),
            correct_terms=int((is_right & beats_base.cpu()).sum()),
            base_unknowns=base_ids.count(tokenizer.unk_token_id),
            pack_unknowns=example.labels.tolist().count(tokenizer.unk_token_id),
        )

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Make a form as likely at a typical mask as it is frequent in the text."""
        return np.log(uses / self.stream.token_count) - self.starting_head.log_odds[: len(uses)]


class InputOnlyMaskedStudent(MaskedStudent):
    """A masked student whose head isn't trained."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Share a small probability among the terms, by the frequencies that they were given."""
        terms = self.side.terms
        given = [term.frequency for term in terms if term.frequency]
        usual = float(np.median(given)) if given else 1.0
        shares = np.array([term.frequency or usual for term in terms for _ in term.forms])
        log_probabilities = np.log(_INPUT_ONLY_PROBABILITY * shares / shares.sum())
        return (log_probabilities - self.starting_head.log_odds)[: len(uses)]
