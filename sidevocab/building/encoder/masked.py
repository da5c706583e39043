"""The student of a masked model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.building.encoder.data import Example, TextWindow, base_places, masked_labels
from sidevocab.building.encoder.student import EncoderStudent
from sidevocab.building.scores import Measurement, WindowScore, sum_scores, summarize
from sidevocab.building.student import SideHead
from sidevocab.distributed import Distributed
from sidevocab.evaluation.attribution import (
    MASKED_OFFSETS,
    TermUse,
    owners_of,
    uses_by_owner,
)
from sidevocab.evaluation.masking import MEASURING_RATES, MaskRates, generator_for, near
from sidevocab.evaluation.scoring import percent
from sidevocab.pack.manifest import MaskedMeasure, Neighbours

_INPUT_ONLY_PROBABILITY = 0.01
_TRAINING_RATES = MaskRates(term=0, neighbour=0.5, other=0.12)
_VALIDATION_RATES = MEASURING_RATES._replace(term=0.15)
_LABEL_SHARE = 0.2  # Of the target at a mask in real text. The rest is the teacher's guess.


@dataclass(frozen=True)
class _MaskedScore(WindowScore):
    """The losses are estimates for all the base tokens of a window, from those that were masked."""

    masked_tokens: int
    estimated_tokens: float
    neighbours: int
    base_neighbour_nll: float
    pack_neighbour_nll: float
    masked_terms: int
    correct_terms: int
    base_unknowns: int
    pack_unknowns: int


@dataclass(frozen=True, eq=False)
class MaskedStudent(EncoderStudent):
    """A student that fills masks.

    Args:
        mask_states: (masks, width), a sample of the base's final states at masks.
    """

    reach = 6
    settled_loss = 0.05

    mask_states: Tensor

    @property
    def max_harm(self) -> float:
        return 2.0

    @torch.no_grad()
    def tie_head(self) -> None:
        """Make each head row its input row, with mean odds of 1 against the base's tokens."""
        side, states = self.side, self.mask_states
        side.weights.tie_head(side.pieces)
        head = side.head(starting_bias=torch.zeros_like(side.weights.bias))
        log_odds = side.logits(head, states) - side.frozen.head.log_normalizer(states)[:, None]
        side.weights.bias.copy_(np.log(len(states)) - log_odds.logsumexp(0))

    def training_example(
        self, ids: list[int], at: int, is_synthetic: bool, rng: random.Random
    ) -> Example:
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        cropped = self._crop(ids, at, rng)
        return self.maker.example(cropped, _TRAINING_RATES, generator, is_synthetic=is_synthetic)

    def output_loss(self, batch: Sequence[Example], teacher: Tensor, own: Tensor) -> Tensor:
        """Return the divergence from the teacher's guesses, mixed with the loss on the text's."""
        is_masked, labels = masked_labels(batch)
        expected, actual = map(
            self._log_probs, (teacher[base_places(batch)[is_masked]], own[is_masked])
        )
        rows = torch.repeat_interleave(torch.stack([e.is_masked.sum() for e in batch]))
        shares = actual.new_tensor(list(map(_target_shares, batch)))[rows]
        nll = functional.nll_loss(actual, labels.to(actual.device), reduction="none")
        losses = (shares * torch.stack([_divergence(expected, actual), nll], dim=1)).sum(1)
        return losses.new_zeros(len(batch)).index_add(0, rows.to(losses.device), losses)

    @torch.no_grad()
    def measure(
        self, windows: Sequence[TextWindow], batch_tokens: int, distributed: Distributed
    ) -> Measurement:
        window_of = {
            self.maker.example(self.maker.encode(w), _VALIDATION_RATES, generator_for(w.text)): w
            for w in windows
        }
        head, score_of, uses = self.head(), {}, []
        for batch, *states in self._final_states(list(window_of), batch_tokens):
            for example, base, own in zip(batch, *states, strict=True):
                base = base[example.base_places]
                score_of[example], own_uses = self._score(
                    head, window_of[example], example, base, own
                )
                uses += own_uses

        scores = distributed.join([score_of[example] for example in window_of])
        total = sum_scores(scores)
        measure = MaskedMeasure(
            **summarize(scores).model_dump(),
            masked_tokens=total.masked_tokens,
            base_loss=round(total.base_nll / max(1, total.estimated_tokens), 4),
            pack_loss=round(total.pack_nll / max(1, total.estimated_tokens), 4),
            neighbours=Neighbours(
                masked_tokens=total.neighbours,
                base_loss=round(total.base_neighbour_nll / max(1, total.neighbours), 4),
                pack_loss=round(total.pack_neighbour_nll / max(1, total.neighbours), 4),
            ),
            masked_terms=total.masked_terms,
            term_accuracy=percent(total.correct_terms, total.masked_terms),
            base_unknowns=total.base_unknowns,
            pack_unknowns=total.pack_unknowns,
        )
        return Measurement(measure, distributed.join(uses))

    def _log_probs(self, hidden: Tensor) -> Tensor:
        return self.side.frozen.head.logits(hidden).log_softmax(-1)

    def _score(
        self, head: SideHead, window: TextWindow, example: Example, base: Tensor, own: Tensor
    ) -> tuple[_MaskedScore, list[TermUse]]:
        side, tokenizer = self.side, self.maker.tokenizer
        is_term, is_read = example.labels >= side.side_start, example.ids >= side.side_start
        at_tokens, at_terms = example.is_masked & ~is_term, example.is_masked & is_term

        labels = example.labels[at_tokens, None].to(own.device)
        expected, logits = self._log_probs(base[at_tokens]), side.frozen.head.logits(own[at_tokens])
        actual = logits.log_softmax(-1)
        base_nll, own_nll = (-values.gather(1, labels)[:, 0].cpu() for values in (expected, actual))
        side_log_odds = side.logits(head, own[at_tokens]).logsumexp(-1) - logits.logsumexp(-1)
        intrusion = functional.softplus(side_log_odds).cpu()
        weights = window.weight * example.mask_weights[at_tokens]
        is_neighbour = near(is_read, 1)[at_tokens]

        best_term = side.logits(head, own[at_terms]).max(-1)
        is_right = best_term.indices.cpu() + side.side_start == example.labels[at_terms]
        beats_base = best_term.values > side.frozen.head.logits(own[at_terms]).amax(-1)

        base_ids = tokenizer.base_tokenizer.encode(window.text, verbose=False)
        pack_tokens = len(example.ids) - tokenizer.num_special_tokens_to_add()
        score = _MaskedScore(
            bytes=len(window.text.encode()),
            base_tokens=window.weight * window.base_tokens,
            pack_tokens=window.weight * pack_tokens,
            term_uses=int(is_term.sum()),
            base_nll=float(weights @ base_nll),
            pack_nll=float(weights @ (own_nll + intrusion)),
            read_only_excess=float(weights @ (own_nll - base_nll)),
            masked_tokens=len(labels),
            estimated_tokens=float(weights.sum()),
            neighbours=int(is_neighbour.sum()),
            base_neighbour_nll=float(base_nll[is_neighbour].sum()),
            pack_neighbour_nll=float(own_nll[is_neighbour].sum()),
            masked_terms=len(is_right),
            correct_terms=int((is_right & beats_base.cpu()).sum()),
            base_unknowns=base_ids.count(tokenizer.unk_token_id),
            pack_unknowns=example.labels.tolist().count(tokenizer.unk_token_id),
        )
        # The divergence says far more about one term than the luck of a few labels does.
        harms = example.mask_weights * at_tokens
        harms[at_tokens] *= _divergence(expected, actual).cpu()
        return score, uses_by_owner(example.ids, harms, owners_of(is_read, MASKED_OFFSETS))

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Make a form as likely at a typical mask as it is frequent in the text."""
        return np.log(uses / self.stream.token_count)


class InputOnlyMaskedStudent(MaskedStudent):
    """A masked student whose head isn't trained."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Share a small probability among the terms, by the frequencies that they were given."""
        terms = self.side.terms
        given = [term.frequency for term in terms if term.frequency]
        usual = float(np.median(given)) if given else 1.0
        shares = np.array([term.frequency or usual for term in terms for _ in term.forms])
        return np.log(_INPUT_ONLY_PROBABILITY * shares / shares.sum())[: len(uses)]


def _target_shares(example: Example) -> tuple[float, float]:
    """Return the weights of the teacher's guess and of the text's own token."""
    if example.has_unknown:
        return 0, 1
    return (1, 0) if example.is_synthetic else (1 - _LABEL_SHARE, _LABEL_SHARE)


def _divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """Return the KL divergence of two sets of log-probabilities: (n, ids) -> (n,)."""
    return functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)
