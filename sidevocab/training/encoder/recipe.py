"""The steps of a build for a masked model."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from sidevocab.mining.text import WindowedText
from sidevocab.mining.units import most_used, unit_terms, unknown_terms
from sidevocab.teacher.outputs import batch_by_length
from sidevocab.terms import Term
from sidevocab.tokenization.stream import TokenStream
from sidevocab.training.data import (
    GivenTerms,
    TrainingText,
    choose_windows,
    take_tokens,
    training_tokens,
    window_lengths,
    windows_holding,
)
from sidevocab.training.encoder.data import UNIFORM_RATES, MaskedData, Masker, TextWindow
from sidevocab.training.encoder.stages import HeadStage, InputStage
from sidevocab.training.encoder.student import (
    InputOnlyMaskedStudent,
    MaskedStudent,
    initialize_head,
)
from sidevocab.training.recipe import Recipe
from sidevocab.training.stages import normalized_std
from sidevocab.training.student import SideModel
from sidevocab.training.trainer import TrainingPlan

_WINDOW_TOKENS = 40  # Short, so that more of what is read lies near a term.
_HELD_OUT_WINDOW_TOKENS = 126
_HELD_OUT_SHARE = 0.3  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.2
_SAMPLE_WINDOWS = 100
_FEWEST_SAMPLE_MASKS = 16
_FEWEST_USES = 8
_TOKENS_SEARCHED_PER_TOKEN_READ = 3  # Windows are chosen for their terms.


class MaskedRecipe(Recipe[None]):
    """Mines by frequency, then trains the input rows, and then the head."""

    def run_teacher(self, text: TrainingText, listed: Sequence[Term]) -> None:
        """Do nothing yet. The masks depend on the terms, so the teacher runs within each step."""

    def mine(
        self, text: TrainingText, teacher_pass: None, given: GivenTerms, size: int
    ) -> list[Term]:
        """Return unknown characters and words, which gain most from a row, then frequent terms."""
        train, encoder = text.train, self.base_encoder
        searched = _TOKENS_SEARCHED_PER_TOKEN_READ * training_tokens(self.config)
        min_uses = _FEWEST_USES * max(1, train.stream.token_count / searched)
        units = encoder.with_forms(unit_terms(train, encoder, min_uses), given.taken)
        unknown = encoder.with_forms(unknown_terms(train, encoder), given.taken)
        return (unknown + most_used(given.fixed, units, train.stream, min_uses))[:size]

    def plan_training(
        self, text: TrainingText, teacher_pass: None, side: SideModel
    ) -> TrainingPlan:
        rng, share = random.Random(self.config.seed), self.distributed.share
        train = self._windows_with(side.terms[side.inherited_count :], text, rng)
        held_out = self._sample_windows(text.held_out, _HELD_OUT_SHARE, rng, is_ordinary=False)
        ordinary = self._sample_windows(text.ordinary, _ORDINARY_SHARE, rng, is_ordinary=True)
        half = (len(ordinary) + 1) // 2
        sample_middle, sample_final = self._sample_states(train[-_SAMPLE_WINDOWS:])
        data = MaskedData(
            train=share(train),
            held_out=share(held_out),
            ordinary_train=share(ordinary[half:]),
            ordinary_held_out=share(ordinary[:half]),
            ordinary_source=text.ordinary_source if ordinary else None,
            synthetic=share(self._synthetic_windows(text.synthetic)),
            middle_std=normalized_std(sample_middle),
        )
        starting_head = initialize_head(side, sample_final)
        arguments = side, text.stream, len(side.terms), self.base_encoder, starting_head
        if text.has_corpus:
            return TrainingPlan(MaskedStudent(*arguments), data, [InputStage, HeadStage])
        return TrainingPlan(InputOnlyMaskedStudent(*arguments), data, [InputStage])

    def _training_windows(self, documents: Sequence[str]) -> tuple[WindowedText, TokenStream]:
        text = self._cut(documents, _WINDOW_TOKENS)
        return text, text.with_unknown_characters(self.base_encoder)

    def _windows_with(
        self, terms: Sequence[Term], text: TrainingText, rng: random.Random
    ) -> list[TextWindow]:
        """Choose training windows that hold `terms`, or any if none does."""
        stream, tokens = text.stream, training_tokens(self.config)
        holding = take_tokens(windows_holding(terms, stream), stream, tokens)
        chosen = holding or choose_windows(stream, tokens, rng)
        return _text_windows(text.train, chosen, is_synthetic=not text.has_corpus)

    def _sample_windows(
        self, documents: Sequence[str], share: float, rng: random.Random, *, is_ordinary: bool
    ) -> list[TextWindow]:
        if not documents:
            return []
        text = self._cut(documents, _HELD_OUT_WINDOW_TOKENS)
        chosen = sorted(choose_windows(text.stream, share * training_tokens(self.config), rng))
        return _text_windows(text, chosen, is_ordinary=is_ordinary)

    def _synthetic_windows(self, documents: Sequence[str]) -> list[TextWindow]:
        if not documents:
            return []
        text = self._cut(documents, _WINDOW_TOKENS)
        return _text_windows(text, range(len(text.windows)), is_synthetic=True)

    @torch.no_grad()
    def _sample_states(self, windows: Sequence[TextWindow]) -> tuple[Tensor, Tensor]:
        """Return the base's middle states at all tokens, and its final states at masks."""
        masker = Masker(self.frozen, self.base_encoder)
        generator = torch.Generator().manual_seed(self.config.seed)
        examples = [masker.mask(window, UNIFORM_RATES, generator) for window in windows]
        batches = list(batch_by_length(examples, len, self.config.micro_batch_tokens))
        states = [self.frozen.states([example.ids for example in batch]) for batch in batches]
        middle, final = map(torch.cat, zip(*states, strict=True))
        at_masks = final[torch.cat([example.is_masked for batch in batches for example in batch])]
        return middle, at_masks if len(at_masks) >= _FEWEST_SAMPLE_MASKS else final


def _text_windows(
    text: WindowedText,
    indices: Sequence[int],
    *,
    is_ordinary: bool = False,
    is_synthetic: bool = False,
) -> list[TextWindow]:
    lengths = window_lengths(text.stream).tolist()
    return [TextWindow(text.windows[i], lengths[i], is_ordinary, is_synthetic) for i in indices]
