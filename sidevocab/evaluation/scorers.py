"""Scoring a passage twice: in base tokens with the pack inactive, and in merged tokens."""

import random
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.evaluation.attribution import (
    CAUSAL_OFFSETS,
    MASKED_OFFSETS,
    NO_TERM,
    owners_of,
    uses_alike,
    uses_by_owner,
)
from sidevocab.evaluation.fidelity import TokenScores, compare
from sidevocab.evaluation.masking import MEASURING_RATES, draw_masks, generator_for, near
from sidevocab.evaluation.passages import ModelScore, Passage, PassageScore
from sidevocab.evaluation.predictor import WrappedPredictor, check_finite
from sidevocab.evaluation.readouts import readout_of
from sidevocab.model.view import ModelView, evaluating
from sidevocab.wrapper import SideVocab

_TERM_MASK_RATE = 0.3


class Scorer(ABC):
    """Scores passages on one kind of model.

    Args:
        vocab: A wrapped model with one pack, which is active.
    """

    def __init__(self, vocab: SideVocab) -> None:
        self._vocab = vocab
        self._view = ModelView(vocab.encoder or vocab.model, vocab.tokenizer)
        self._backend = vocab.tokenizer.backend_tokenizer

    @abstractmethod
    def score(self, passage: Passage) -> PassageScore:
        """Score one passage with the base and with the pack."""


class CausalScorer(Scorer):
    """Scores all of a passage, or for a read-only pack its second half."""

    def __init__(self, vocab: SideVocab) -> None:
        super().__init__(vocab)
        self._predictor = WrappedPredictor(vocab)
        (pack,) = vocab.packs.values()
        in_use = self._backend.active[0].in_use
        untrained = [i for i, (term, _) in in_use.items() if term not in pack.trained_terms]
        self._untrained_ids = torch.tensor(untrained, dtype=torch.long)

    def score(self, passage: Passage) -> PassageScore:
        predictor = self._predictor
        ((lengths, base, pack, all_lengths),) = compare(predictor, [passage.text])
        ids = torch.tensor(predictor.encode(passage.text))[-len(lengths) :]
        is_term, extra_nll = ids >= self._view.side_start, pack.nll - base.nll

        # A read-only pack's terms lie in the prompt, so no loss falls near them.
        owners = owners_of(is_term & (not predictor.read_only), CAUSAL_OFFSETS)
        # An untrained term is quiet by design, which is no fault of its own or of the one before.
        is_untrained = torch.isin(ids, self._untrained_ids)
        owners[is_untrained] = NO_TERM

        def total(scores: TokenScores, *, with_pack: bool) -> ModelScore:
            guessed = int(scores.is_correct[is_term].sum())
            return ModelScore(float(scores.nll.sum()), predictor.seconds[with_pack], guessed)

        return PassageScore(
            passage,
            base=total(base, with_pack=False),
            pack=total(pack, with_pack=True),
            size=round(len(passage.text.encode()) * int(lengths.sum()) / int(all_lengths.sum())),
            terms_asked=int(is_term.sum()),
            uses=uses_by_owner(ids, extra_nll, owners),
            quiet_cost=float(extra_nll[is_untrained].sum()),
        )


class _MaskScores(NamedTuple):
    """The result of one forward pass, with a value for each merged token: (length,)."""

    nll: Tensor
    is_correct: Tensor
    seconds: float


class MaskedScorer(Scorer):
    """Masks base tokens all over a passage, and in a pass of their own, terms."""

    def score(self, passage: Passage) -> PassageScore:
        ids = torch.tensor(self._vocab.tokenizer.encode(passage.text))
        is_term = ids >= self._view.side_start
        is_special = torch.isin(ids, torch.tensor(self._view.tokenizer.all_special_ids))
        generator = generator_for(passage.text)
        weights = draw_masks(is_term, is_special, MEASURING_RATES, generator)
        is_masked = weights > 0
        is_asked = is_term & (torch.rand(len(ids), generator=generator) < _TERM_MASK_RATE)
        is_neighbour = is_masked & near(is_term, 1)

        base, pack = self._run_both(ids, is_masked)
        clozes = self._run_both(ids, is_asked) if is_asked.any() else (base, pack)

        def total(scores: _MaskScores, cloze: _MaskScores) -> ModelScore:
            check_finite(scores.nll)
            return ModelScore(
                nll=float(weights @ scores.nll),
                seconds=scores.seconds,
                terms_guessed=int(cloze.is_correct[is_asked].sum()),
                neighbour_nll=float(scores.nll[is_neighbour].sum()),
            )

        owners = owners_of(is_term, MASKED_OFFSETS).where(is_masked, NO_TERM)
        return PassageScore(
            passage,
            base=total(base, clozes[0]),
            pack=total(pack, clozes[1]),
            size=float(weights.sum()),
            terms_asked=int(is_asked.sum()),
            uses=uses_by_owner(ids, pack.nll - base.nll, owners),
            neighbours=int(is_neighbour.sum()),
        )

    def _run_both(self, ids: Tensor, is_masked: Tensor) -> tuple[_MaskScores, _MaskScores]:
        return (
            self._run(ids, is_masked, with_pack=False),
            self._run(ids, is_masked, with_pack=True),
        )

    def _run(self, ids: Tensor, is_masked: Tensor, *, with_pack: bool) -> _MaskScores:
        """Score merged tokens. The base's loss on a term is the sum of those on its pieces.

        Args:
            ids: The merged ids: (length,).
            is_masked: Which of them to mask and predict: (length,).
            with_pack: Whether the pack reads `ids`, or the base reads their pieces.
        """
        tokens, merged_index = (ids, torch.arange(len(ids))) if with_pack else self._expand(ids)
        scored = is_masked[merged_index].nonzero().flatten()
        inputs = tokens.index_fill(0, scored, self._view.tokenizer.mask_token_id)

        packs = self._vocab.active if with_pack else ()
        with self._vocab.using(*packs):
            started = time.perf_counter()
            logits = self._view.run(inputs[None]).logits[0, scored].cpu()
            seconds = time.perf_counter() - started

        targets = tokens[scored]
        nll = functional.cross_entropy(logits.float(), targets, reduction="none")
        is_wrong = logits.argmax(-1) != targets
        if self._view.tokenizer.unk_token_id is not None:
            is_wrong |= targets == self._view.tokenizer.unk_token_id  # That spells no term.

        def sum_by_merged_token(values: Tensor) -> Tensor:
            return torch.zeros(len(ids)).index_add_(0, merged_index[scored], values.float())

        return _MaskScores(sum_by_merged_token(nll), sum_by_merged_token(is_wrong) == 0, seconds)

    def _expand(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the base ids for `ids`, and for each the index of the id that it came from."""
        pieces = [self._backend.base_ids([token_id]) for token_id in ids.tolist()]
        base_ids = torch.tensor([base_id for run in pieces for base_id in run])
        return base_ids, torch.repeat_interleave(torch.tensor([len(run) for run in pieces]))


class ReadoutScorer(Scorer):
    """Compares the embedding of a passage, or what a decoder writes from it, with the base's."""

    def __init__(self, vocab: SideVocab) -> None:
        super().__init__(vocab)
        self.readout = readout_of(self._view)

    def score(self, passage: Passage) -> PassageScore:
        text = random.Random(passage.text).choice(self.readout.prompts) + passage.text
        started = time.perf_counter()
        base = self.states(text, with_pack=False)
        between = time.perf_counter()
        own = self.states(text, with_pack=True)
        seconds = between - started, time.perf_counter() - between
        with self._vocab.using():
            base_loss, pack_loss = self.readout.losses([base], [own])
        check_finite(pack_loss)
        side_ids = [i for i in self._vocab.tokenizer.encode(text) if i >= self._view.side_start]
        return PassageScore(
            passage,
            base=ModelScore(float(base_loss), seconds[0]),
            pack=ModelScore(float(pack_loss), seconds[1]),
            size=1,
            terms_asked=0,
            uses=uses_alike(side_ids, float(pack_loss - base_loss)),
        )

    def states(self, text: str, *, with_pack: bool) -> Tensor:
        """Return the encoder's output for a text: (tokens, width)."""
        packs = self._vocab.active if with_pack else ()
        with self._vocab.using(*packs), evaluating(self._view.model):
            ids = torch.tensor([self._vocab.tokenizer.encode(text)], device=self._view.device)
            output = self._view.encoder(input_ids=ids, attention_mask=torch.ones_like(ids))
        states: Tensor = output[0][0]
        return states


def scorer_for(vocab: SideVocab) -> Scorer:
    """Return the scorer that suits the wrapped model."""
    view = ModelView(vocab.model, vocab.tokenizer)
    if view.is_causal:
        return CausalScorer(vocab)
    return MaskedScorer(vocab) if view.is_masked else ReadoutScorer(vocab)
