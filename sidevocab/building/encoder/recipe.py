"""The steps of a build for an encoder."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sidevocab.building.budget import BudgetFit, Limit, ValidationResult, Validator
from sidevocab.building.data import (
    GivenTerms,
    TrainingText,
    choose_windows,
    take_tokens,
    training_tokens,
    window_lengths,
    windows_holding,
)
from sidevocab.building.encoder.data import NO_MASKS, EncoderData, ExampleMaker, TextWindow
from sidevocab.building.encoder.head_stage import HeadStage
from sidevocab.building.encoder.input_stage import InputStage
from sidevocab.building.encoder.masked import InputOnlyMaskedStudent, MaskedStudent
from sidevocab.building.encoder.readout import DecodingStudent, ReadoutStudent
from sidevocab.building.mining.candidates import unit_terms, unknown_terms
from sidevocab.building.mining.selection import most_used
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.recipe import Recipe
from sidevocab.building.stages import normalized_std
from sidevocab.building.student import SideModel, Student
from sidevocab.building.trainer import TrainingPlan
from sidevocab.evaluation.masking import MEASURING_RATES
from sidevocab.evaluation.readouts import readout_of
from sidevocab.evaluation.synthetic import write_ordinary
from sidevocab.pack.manifest import AnyMeasure
from sidevocab.readers.corpus import Corpus
from sidevocab.terms import Term
from sidevocab.tokenization.tokens import TokenStream

_WINDOW_TOKENS = 40  # Short, so that more of what is read lies near a term.
_HELD_OUT_WINDOW_TOKENS = 64
_HELD_OUT_SHARE = 0.3  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.2
_HELD_OUT_TOKENS = 4000, 40_000
_TERM_FREE_SHARE = 0.2  # Of the held-out sample, at most. Such windows say little about a pack.
_WRITTEN_ORDINARY_TEXTS = 32
_WRITTEN_FOR_ONE_CHECKED = 5
_MAX_QUIETINGS = 4  # Of one nat each.
_LOUD_HEAD_SHARE = 0.25
_SAMPLE_WINDOWS = 50
_FEWEST_SAMPLE_MASKS = 16
_FEWEST_USES = 8
_TOKENS_SEARCHED_PER_TOKEN_READ = 3  # Windows are chosen for their terms.


class EncoderRecipe(Recipe[None]):
    """Mines by frequency, then trains the input rows, and then any masked model's head."""

    def prepare_text(
        self, corpus: Corpus | None, ordinary: Sequence[str] | None, listed: Sequence[Term]
    ) -> TrainingText:
        """Prepare the text. A masked base writes any missing ordinary text."""
        text = super().prepare_text(corpus, ordinary, listed)
        written = text.synthetic
        checked = min(len(written) // _WRITTEN_FOR_ONE_CHECKED, max(0, len(written) - len(listed)))
        text = replace(text, synthetic=written[checked:], synthetic_held_out=written[:checked])
        if ordinary is not None or not self.frozen.view.is_masked:
            return text
        writing = text.train.windows, _WRITTEN_ORDINARY_TEXTS, self.config.seed, self.distributed
        ordinary = write_ordinary(self.frozen, *writing, show=self.show)
        return replace(text, ordinary=ordinary, ordinary_source="written by the base")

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
        # Only masks can teach what the base doesn't read.
        unknown = unknown_terms(train, encoder) if self.frozen.view.is_masked else []
        unknown = encoder.with_forms(unknown, given.taken)
        return (unknown + most_used(given.fixed, units, train.stream, min_uses))[:size]

    def plan_training(
        self, text: TrainingText, teacher_pass: None, side: SideModel
    ) -> TrainingPlan:
        rng, share = random.Random(self.config.seed), self.distributed.share
        train = self._windows_with(side.terms[side.inherited_count :], text, rng)
        ordinary = self._ordinary_windows(text.ordinary, rng)
        checked = (len(ordinary) + 1) // 2 if text.ordinary_source == "given" else len(ordinary)
        sample_middle, sample_final = self._sample_states(train[-_SAMPLE_WINDOWS:])
        data = EncoderData(
            train=share(train),
            held_out=share(self._held_out_windows(text.held_out, side.terms, rng)),
            ordinary_train=share(ordinary[checked:]),
            ordinary_held_out=share(ordinary[:checked]),
            ordinary_source=text.ordinary_source if ordinary else None,
            synthetic=share(self._synthetic_windows(text.synthetic)),
            synthetic_held_out=share(self._synthetic_windows(text.synthetic_held_out)),
            has_corpus=text.has_corpus,
            middle_std=normalized_std(sample_middle),
        )
        common = side, text.stream, len(side.terms), self.base_encoder
        if not self.frozen.view.is_masked:
            reader = DecodingStudent if self.frozen.view.is_seq2seq else ReadoutStudent
            student = reader(*common, readout_of(self.frozen.view))
            return TrainingPlan(student, data, [InputStage])
        side.weights.set_head_units(sample_final)
        kind = MaskedStudent if text.has_corpus else InputOnlyMaskedStudent
        masked = kind(*common, sample_final)
        masked.tie_head()
        if text.has_corpus:
            return TrainingPlan(masked, data, [InputStage, HeadStage])
        return TrainingPlan(masked, data, [InputStage])

    def fit_budget(self, student: Student, validator: Validator, teacher_pass: None) -> BudgetFit:
        """Lower a head that takes listed terms over the budget, before any term is left out."""
        listed = student.with_first(student.side.fixed_count)
        if isinstance(student, MaskedStudent) and listed.new_indices:
            for _ in range(_MAX_QUIETINGS):
                if not _head_breaks_budget(validator.validate(listed)):
                    break
                student.side.weights.bias.data -= 1
        return super().fit_budget(student, validator, teacher_pass)

    def _training_windows(self, documents: Sequence[str]) -> tuple[WindowedText, TokenStream]:
        text = self._cut(documents, _WINDOW_TOKENS)
        return text, text.with_unknown_characters(self.base_encoder)

    def _windows_with(
        self, terms: Sequence[Term], text: TrainingText, rng: random.Random
    ) -> list[TextWindow]:
        """Choose training windows that hold `terms`, or any if none does."""
        stream, tokens = text.stream, _TOKENS_SEARCHED_PER_TOKEN_READ * training_tokens(self.config)
        holding = take_tokens(windows_holding(terms, stream), stream, tokens)
        chosen = holding or choose_windows(stream, tokens, rng)
        return _text_windows(text.train, chosen, is_synthetic=not text.has_corpus)

    def _held_out_windows(
        self, documents: Sequence[str], terms: Sequence[Term], rng: random.Random
    ) -> list[TextWindow]:
        """Sample the windows with terms and those without apart, each with its weight."""
        text = self._cut(documents, _HELD_OUT_WINDOW_TOKENS)
        stream, (fewest, most) = text.with_unknown_characters(self.base_encoder), _HELD_OUT_TOKENS
        tokens = min(most, max(fewest, _HELD_OUT_SHARE * training_tokens(self.config)))
        holding = sorted(windows_holding(terms, stream))
        free = sorted(set(range(len(text.windows))) - set(holding))
        if holding and not self.frozen.view.head:
            free = []  # They have the base's own embeddings, and would only thin the figure.
        weights: dict[int, float] = {}
        for stratum, share in (holding, 1 - _TERM_FREE_SHARE), (free, _TERM_FREE_SHARE):
            chosen = take_tokens(rng.sample(stratum, len(stratum)), text.stream, share * tokens)
            weights |= {index: len(stratum) / len(chosen) for index in chosen}
        windows = zip(sorted(weights), _text_windows(text, sorted(weights)), strict=True)
        return [window._replace(weight=weights[index]) for index, window in windows]

    def _ordinary_windows(self, documents: Sequence[str], rng: random.Random) -> list[TextWindow]:
        if not documents:
            return []
        text = self._cut(documents, _HELD_OUT_WINDOW_TOKENS)
        chosen = choose_windows(text.stream, _ORDINARY_SHARE * training_tokens(self.config), rng)
        return [window._replace(is_ordinary=True) for window in _text_windows(text, sorted(chosen))]

    def _synthetic_windows(self, documents: Sequence[str]) -> list[TextWindow]:
        if not documents:
            return []
        text = self._cut(documents, _WINDOW_TOKENS)
        return _text_windows(text, range(len(text.windows)), is_synthetic=True)

    @torch.no_grad()
    def _sample_states(self, windows: Sequence[TextWindow]) -> tuple[Tensor, Tensor]:
        """Return the base's middle states at all tokens, and its final states at masks."""
        maker = ExampleMaker(self.frozen, self.base_encoder)
        rates = MEASURING_RATES if self.frozen.view.is_masked else NO_MASKS
        generator = torch.Generator().manual_seed(self.config.seed)
        examples = [maker.example(maker.encode(window), rates, generator) for window in windows]
        batches = list(batch_by_length(examples, len, self.config.micro_batch_tokens))
        states = [self.frozen.states([example.ids for example in batch]) for batch in batches]
        middle, final = map(torch.cat, zip(*states, strict=True))
        at_masks = final[torch.cat([example.is_masked for batch in batches for example in batch])]
        return middle, at_masks if len(at_masks) >= _FEWEST_SAMPLE_MASKS else final


def _head_breaks_budget(result: ValidationResult) -> bool:
    """Return whether a cost is over its limit, with a fair share of it from the side logits."""
    measures: dict[Limit, AnyMeasure | None] = {
        "held-out": result.held_out,
        "ordinary": result.ordinary,
    }
    return any(
        measure.cost - measure.read_only_cost > _LOUD_HEAD_SHARE * abs(measure.cost)
        for limit, measure in measures.items()
        if measure and result.excess(limit) > 0
    )


def _text_windows(
    text: WindowedText, indices: Sequence[int], *, is_synthetic: bool = False
) -> list[TextWindow]:
    lengths = window_lengths(text.stream).tolist()
    return [TextWindow(text.windows[i], lengths[i], is_synthetic=is_synthetic) for i in indices]
