"""The steps of a build for a causal model."""

import random
from collections.abc import Sequence
from dataclasses import replace

from sidevocab.data.corpus import Corpus
from sidevocab.mining.selection import rank_terms, select_terms
from sidevocab.mining.text import WindowedText
from sidevocab.teacher.synthetic import TEXT_TOKENS, write_ordinary
from sidevocab.terms import Term
from sidevocab.tokenization.stream import TokenStream
from sidevocab.training.causal.data import CausalData, fit_cost_model, read_splits, sample_states
from sidevocab.training.causal.stages import Distillation, HeadFit, JointTraining
from sidevocab.training.causal.student import CausalStudent, InputOnlyStudent
from sidevocab.training.data import GivenTerms, TrainingText, choose_windows, training_tokens
from sidevocab.training.recipe import Recipe
from sidevocab.training.stages import normalized_std
from sidevocab.training.student import SideModel
from sidevocab.training.trainer import TrainingPlan

_WINDOW_TOKENS = 256
_HELD_OUT_WINDOW_TOKENS = 512  # Longer, so that a loss of reach over long passages shows.
_HELD_OUT_SHARE = 0.22  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.17
_MIN_ORDINARY_TEXTS = 12
_MINING_SLACK = 1.8  # In points. Mining only predicts costs, and terms can't be added later.


class CausalRecipe(Recipe[CausalData]):
    """Mines by predicted cost, then trains the head, the input rows, and both together."""

    def prepare_text(
        self, corpus: Corpus | None, ordinary: Sequence[str] | None, listed: Sequence[Term]
    ) -> TrainingText:
        """Prepare the text, and have the base write ordinary text if none is given."""
        text = super().prepare_text(corpus, ordinary, listed)
        if ordinary is not None:
            return text
        count, seed = int(self._ordinary_tokens / TEXT_TOKENS), self.config.seed
        ordinary = write_ordinary(
            self.frozen, text.train.windows, count, seed, self.distributed, show=self.show
        )
        return replace(text, ordinary=ordinary, ordinary_source="written by the base")

    def run_teacher(self, text: TrainingText, listed: Sequence[Term]) -> CausalData:
        """Choose the windows, store the base's states and losses on them, and fit a cost model."""
        frozen, distributed = self.frozen, self.distributed
        splits, batch_tokens = self._choose_splits(text, listed), self.config.micro_batch_tokens
        train, held_out, ordinary_train, ordinary_held_out, synthetic = read_splits(
            frozen, splits, batch_tokens, distributed, show=self.show
        )
        sample_middle, sample_final = sample_states(train, distributed)
        return CausalData(
            train=train,
            held_out=held_out,
            ordinary_train=ordinary_train,
            ordinary_held_out=ordinary_held_out,
            ordinary_source=text.ordinary_source,
            synthetic=synthetic,
            cost_model=fit_cost_model(frozen, text.train, train, ordinary_train, distributed),
            sample_final=sample_final,
            middle_std=normalized_std(sample_middle).to(frozen.device),
        )

    def mine(
        self, text: TrainingText, teacher_pass: CausalData, given: GivenTerms, size: int
    ) -> list[Term]:
        """Return more terms than are likely to fit, in order of cost for each token saved."""
        cost_model, cost = teacher_pass.cost_model, 1.1 * self.config.max_cost + _MINING_SLACK
        selection = select_terms(
            cost_model, self.base_encoder, size, cost, self.config.max_ordinary_cost
        )
        mined = self.base_encoder.with_forms(selection.terms, given.taken)
        return rank_terms(given.fixed, mined, cost_model, selection.ordinary_weight)

    def plan_training(
        self, text: TrainingText, teacher_pass: CausalData, side: SideModel
    ) -> TrainingPlan:
        side.weights.set_head_units(teacher_pass.sample_final)
        arguments = side, text.stream, len(side.terms), teacher_pass.cost_model
        if text.has_corpus:
            stages = HeadFit, Distillation, JointTraining
            return TrainingPlan(CausalStudent(*arguments), teacher_pass, stages)
        # Synthetic text is thick with terms. A head fitted to it would offer them everywhere.
        return TrainingPlan(InputOnlyStudent(*arguments), teacher_pass, [Distillation])

    @property
    def _ordinary_tokens(self) -> float:
        tokens = _ORDINARY_SHARE * training_tokens(self.config)
        return max(tokens, _MIN_ORDINARY_TEXTS * TEXT_TOKENS)

    def _training_windows(self, documents: Sequence[str]) -> tuple[WindowedText, TokenStream]:
        text = self._cut(documents, _WINDOW_TOKENS)
        return text, text.stream

    def _choose_splits(
        self, text: TrainingText, listed: Sequence[Term]
    ) -> list[tuple[WindowedText, Sequence[int]]]:
        """Return the text and the windows of each split, in the order of `TrainingData`."""
        rng, tokens = random.Random(self.config.seed), training_tokens(self.config)
        held_out = self._cut(text.held_out, _HELD_OUT_WINDOW_TOKENS)
        ordinary = self._cut(text.ordinary, _WINDOW_TOKENS)
        synthetic = self._cut(text.synthetic, _WINDOW_TOKENS) if text.synthetic else None
        ordinary_windows = sorted(choose_windows(ordinary.stream, self._ordinary_tokens, rng))
        third = max(1, len(ordinary_windows) // 3)
        return [
            (text.train, choose_windows(text.stream, tokens, rng, favoured=listed)),
            (held_out, sorted(choose_windows(held_out.stream, _HELD_OUT_SHARE * tokens, rng))),
            (ordinary, ordinary_windows[third:]),
            (ordinary, ordinary_windows[:third]),
            (synthetic, range(len(synthetic.windows))) if synthetic else (text.train, []),
        ]
