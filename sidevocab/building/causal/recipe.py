"""The steps of a build for a causal model."""

import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sidevocab.building.budget import BudgetFit, Validator
from sidevocab.building.causal.budget import fit_causal_budget
from sidevocab.building.causal.data import (
    CausalData,
    fit_cost_model,
    read_splits,
    sample_states,
)
from sidevocab.building.causal.pointer_stage import PointerFit
from sidevocab.building.causal.stages import Distillation, HeadFit, JointTraining
from sidevocab.building.causal.student import CausalStudent, InputOnlyStudent
from sidevocab.building.data import (
    GivenTerms,
    TrainingText,
    choose_windows,
    take_tokens,
    training_tokens,
    windows_holding,
)
from sidevocab.building.drafter import TrainedDrafter, train_drafter
from sidevocab.building.mining.selection import rank_terms, select_terms
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.recipe import Recipe
from sidevocab.building.stages import normalized_std
from sidevocab.building.student import SideModel, Student
from sidevocab.building.trainer import Round, TrainingPlan
from sidevocab.building.transcripts import Transcript
from sidevocab.evaluation.fidelity import LONG_PASSAGE_BYTES, SHORT_PASSAGE_BYTES
from sidevocab.evaluation.synthetic import TEXT_TOKENS, write_continuations, write_ordinary
from sidevocab.readers.corpus import Corpus
from sidevocab.terms import Term
from sidevocab.tokenization.tokens import TokenStream

_WINDOW_TOKENS = 256
_MINING_SLACK = 3.5  # In points. Mining only predicts costs, and terms can't be added later.

# Shares of `BuildConfig.tokens`, which come on top of it.
_HELD_OUT_SHARE = 0.15
_LONG_HELD_OUT_SHARE = 0.27
_ORDINARY_SHARE = 0.12  # And as much again for the base's continuations.
_READ_ONLY_ORDINARY_SHARE = 0.2  # Only the half of a passage after the prompt is scored.
_RESERVED_SHARE = 0.3

_MIN_HELD_OUT_TOKENS = 1500
_LONG_PASSAGES = 7
_MIN_ORDINARY_TEXTS = 12
_FIRST_WINDOWS = 8  # For each listed term.
_WINDOW_FILL = 0.85  # Cutting leaves a window about this full.
_MOST_RESERVED = 0.2  # Of the corpus.


class CausalRecipe(Recipe[CausalData]):
    """Mines by predicted cost, then trains the head, the input rows, both, and the pointer."""

    default_size = 5000  # As many as keep a pack under 4 MB, for a base of SmolLM2-135M's width.

    def prepare_text(
        self, corpus: Corpus | None, ordinary: Sequence[str] | None, listed: Sequence[Term]
    ) -> TrainingText:
        """Prepare the text. The base writes some in the domain, and any missing ordinary text."""
        text = super().prepare_text(corpus, ordinary, listed)
        count, seed = int(self._ordinary_tokens / TEXT_TOKENS), self.config.seed
        writing = self.frozen, text.train.windows, count, seed, self.distributed
        if ordinary is None:
            ordinary = write_ordinary(*writing, show=self.show)
            text = replace(text, ordinary=ordinary, ordinary_source="written by the base")
        if not self.config.read_only:
            text = replace(text, continuations=write_continuations(*writing, show=self.show))
        return text

    def run_teacher(self, text: TrainingText, listed: Sequence[Term]) -> CausalData:
        """Choose the text, store the base's states on what is trained on, and fit a cost model."""
        frozen, distributed, share = self.frozen, self.distributed, self.distributed.share
        rng = random.Random(self.config.seed)
        reserved = self._reserve(text, rng)
        ordinary = self._sample(text.ordinary, _WINDOW_TOKENS, self._ordinary_tokens, rng)
        held_out_ordinary, ordinary = _first_third(ordinary)
        held_out_continuations, continuations = _first_third(text.continuations)
        pointer_ordinary, ordinary = ordinary[: len(ordinary) // 4], ordinary[len(ordinary) // 4 :]
        order = self._window_order(text, listed, reserved, rng)
        first_round = take_tokens(order, text.stream, training_tokens(self.config))
        splits = [
            (text.train, first_round),
            *(self._all_windows(text, part) for part in (ordinary, text.synthetic)),
        ]
        train, ordinary_train, synthetic = read_splits(
            frozen, splits, self.config.micro_batch_tokens, distributed, show=self.show
        )
        cost_model = fit_cost_model(frozen, text.train, train, ordinary, distributed)
        sample_middle, sample_final = sample_states(train, distributed)
        short, long = self._held_out_passages(text, random.Random(self.config.seed))
        passages = [" ".join(text.train.windows[index] for index in run) for run in reserved]
        return CausalData(
            train=train,
            held_out=list(share(short)),
            long_held_out=list(share(long)),
            ordinary_train=ordinary_train,
            ordinary_held_out=list(share(held_out_ordinary)),
            ordinary_source=text.ordinary_source,
            synthetic=synthetic,
            has_corpus=text.has_corpus,
            window_order=order,
            windows_per_round=len(first_round),
            reserved=list(share(passages)),
            synthetic_reserved=list(share(pointer_ordinary + continuations)),
            continuations=list(share(held_out_continuations)),
            cost_model=replace(cost_model, read_only=self.config.read_only),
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
        read_only, cost_model = self.config.read_only, teacher_pass.cost_model
        arguments = side, text.stream, len(side.terms), cost_model, self.base_encoder, read_only
        # Synthetic text is thick with terms. A head fitted to it would offer them everywhere.
        writes = text.has_corpus and not read_only
        stages = (HeadFit, Distillation, JointTraining) if writes else (Distillation,)
        read = partial(self._read_round, text, teacher_pass)
        numbers = range(2, (self.config.rounds or 1) + 1) if text.has_corpus else ()
        rounds = [Round(stages[-1], number, read) for number in numbers]
        student = (CausalStudent if writes else InputOnlyStudent)(*arguments)
        return TrainingPlan(student, teacher_pass, [*stages, *rounds, PointerFit])

    def fit_budget(
        self, student: Student, validator: Validator, teacher_pass: CausalData
    ) -> BudgetFit:
        assert isinstance(student, CausalStudent)
        return fit_causal_budget(student, validator, teacher_pass)

    def train_drafter(
        self, text: TrainingText, teacher_pass: CausalData, interrupt: threading.Event
    ) -> TrainedDrafter | None:
        """Train on the states that the teacher has stored. Synthetic text would mislead it."""
        if not text.has_corpus:
            return None
        windows = teacher_pass.train + teacher_pass.ordinary_train
        texts = [Transcript(window.base_ids, window.teacher.final, 0) for window in windows]
        seed, distributed = self.config.seed, self.distributed
        return train_drafter(
            self.frozen, texts, text.train, seed, distributed, interrupt, show=self.show
        )

    @property
    def _ordinary_tokens(self) -> float:
        share = _READ_ONLY_ORDINARY_SHARE if self.config.read_only else _ORDINARY_SHARE
        return max(share * training_tokens(self.config), _MIN_ORDINARY_TEXTS * TEXT_TOKENS)

    def _read_round(self, text: TrainingText, first: CausalData, number: int) -> CausalData:
        """Have the teacher read the windows that follow the last round's, around the corpus."""
        count = first.windows_per_round
        start = (number - 1) * count % len(first.window_order)
        indices = (first.window_order[start:] + first.window_order[:start])[:count]
        batch_tokens, splits = self.config.micro_batch_tokens, [(text.train, indices)]
        (train,) = read_splits(self.frozen, splits, batch_tokens, self.distributed, show=self.show)
        return replace(first, train=train)

    def _training_windows(self, documents: Sequence[str]) -> tuple[WindowedText, TokenStream]:
        text = self._cut(documents, _WINDOW_TOKENS)
        return text, text.stream

    def _reserve(self, text: TrainingText, rng: random.Random) -> list[range]:
        """Set aside runs of neighbouring windows, as long passages for the pointer."""
        if not text.has_corpus:
            return []
        count = len(text.train.windows)
        window_tokens = text.stream.token_count / count
        longest = max(1, int(self._passage_tokens(text, LONG_PASSAGE_BYTES) / window_tokens))
        left = min(
            _RESERVED_SHARE * training_tokens(self.config) / window_tokens, _MOST_RESERVED * count
        )
        runs = []
        for start in rng.sample(range(0, count, longest), len(range(0, count, longest))):
            run = range(start, min(start + rng.randint(1 + longest // 3, longest), count))
            left -= len(run)
            if left < 0:
                break
            runs.append(run)
        return runs

    def _window_order(
        self, text: TrainingText, listed: Sequence[Term], reserved: list[range], rng: random.Random
    ) -> list[int]:
        """Return the windows to train on, in turn. A reserved one is only for a listed term."""
        taken = {index for run in reserved for index in run}
        taken -= set(windows_holding(listed, text.stream)[: _FIRST_WINDOWS * len(listed)])
        order = choose_windows(text.stream, text.stream.token_count, rng, favoured=listed)
        return [index for index in order if index not in taken]

    def _held_out_passages(
        self, text: TrainingText, rng: random.Random
    ) -> tuple[list[str], list[str]]:
        """Return short passages, and long ones unless the model's context has no room for them."""
        tokens = max(_HELD_OUT_SHARE * training_tokens(self.config), _MIN_HELD_OUT_TOKENS)
        short_tokens = self._passage_tokens(text, SHORT_PASSAGE_BYTES)
        long_tokens = self._passage_tokens(text, LONG_PASSAGE_BYTES)
        short = self._sample(text.held_out, short_tokens, tokens, rng)
        if long_tokens <= short_tokens or not text.has_corpus:
            return short, []
        tokens = min(
            _LONG_HELD_OUT_SHARE * training_tokens(self.config), _LONG_PASSAGES * long_tokens
        )
        return short, self._sample([" ".join(text.held_out)], long_tokens, tokens, rng)

    def _passage_tokens(self, text: TrainingText, size: int) -> int:
        """Return a limit in tokens at which passages come to about `size` bytes, if they fit."""
        byte_count = sum(len(window.encode()) for window in text.train.windows)
        tokens = size * text.stream.token_count / byte_count / _WINDOW_FILL
        return min(int(tokens), self.frozen.max_window_tokens)

    def _sample(
        self, documents: Sequence[str], max_tokens: int, tokens: float, rng: random.Random
    ) -> list[str]:
        """Return random passages of `documents` that make up `tokens`, in their order."""
        text = self._cut(documents, max_tokens)
        return [text.windows[index] for index in sorted(choose_windows(text.stream, tokens, rng))]

    def _all_windows(
        self, text: TrainingText, documents: Sequence[str]
    ) -> tuple[WindowedText, Sequence[int]]:
        if not documents:
            return text.train, []
        windowed = self._cut(documents, _WINDOW_TOKENS)
        return windowed, range(len(windowed.windows))


def _first_third(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `texts` into a third to validate on, and the rest."""
    third = max(1, len(texts) // 3)
    return list(texts[:third]), list(texts[third:])
