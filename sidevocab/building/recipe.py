"""The steps of a build that differ by the kind of model, and the options chosen for the user."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch

from sidevocab.building.budget import BudgetFit, Validator, fit_budget
from sidevocab.building.data import GivenTerms, TrainingText, training_tokens
from sidevocab.building.drafter import TrainedDrafter
from sidevocab.building.mining.text import WindowedText, with_usage
from sidevocab.building.student import SideModel, Student
from sidevocab.building.trainer import TrainingPlan
from sidevocab.config import BuildConfig, Precision
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel, training_device
from sidevocab.evaluation.synthetic import terms_without_text, write_for
from sidevocab.model.view import ModelView, has_fast_bfloat16
from sidevocab.readers.corpus import Corpus
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokens import TokenStream

# Tokens times parameters: under a quarter of an hour on two cores. A clock would spoil the seed.
_CPU_WORK = {"bfloat16": 1.35e13, "float32": 0.55e13}
_READ_ONLY_WORK = 1.5  # With no head to train, there is time for more text.
_CPU_TOKENS = 20_000, 250_000
_MOST_COPIED_PARAMETERS = 5e8
_ACCELERATOR_ROUNDS = 12
_STORED_STATE_BYTES = 4e9
_ENCODER_WORK_PER_TERM = 6e10
_ENCODER_TOKENS_PER_TERM = 900, 2500
_FEWEST_TERMS = 16

_FEWEST_USES = 2
_SYNTHETIC_CORPUS_SHARE = 0.5  # These two are shares of `BuildConfig.tokens`.
_RARE_TERMS_SHARE = 0.15

TeacherPassT = TypeVar("TeacherPassT")


def precision_of(config: BuildConfig, view: ModelView) -> Precision:
    """Return what the frozen base is to compute in."""
    device, model = training_device(view), view.model
    # In another dtype the teacher is a second copy, which a large model has no room for.
    is_copied = device.type == "cpu" and model.dtype != torch.bfloat16
    fits = not is_copied or model.num_parameters() <= _MOST_COPIED_PARAMETERS
    return config.precision or ("bfloat16" if has_fast_bfloat16(device) and fits else "float32")


def affordable_tokens(config: BuildConfig, view: ModelView) -> float:
    """Return on how many tokens a CPU trains in under a quarter of an hour."""
    parameters = view.model.num_parameters(exclude_embeddings=not view.is_causal)
    return float(_CPU_WORK[precision_of(config, view)] / parameters)


def resolve_config(config: BuildConfig, view: ModelView, listed_count: int = 0) -> BuildConfig:
    """Return `config` with a `precision`, `tokens` and `rounds` that suit the job and device."""
    device = training_device(view)
    precision = precision_of(config, view)
    # Each token has three hidden states in memory: two of the teacher's, and one for the head.
    value_bytes = 2 if precision == "bfloat16" else 4
    storable = _STORED_STATE_BYTES / (3 * value_bytes * view.embedding.embedding_dim)
    tokens, rounds = storable, 1 if config.tokens else _ACCELERATOR_ROUNDS
    parameters = view.model.num_parameters(exclude_embeddings=not view.is_causal)
    if device.type == "cpu":
        fewest, most = _CPU_TOKENS
        share = _READ_ONLY_WORK if config.read_only else 1
        affordable = share * affordable_tokens(config, view)
        tokens, rounds = min(storable, most, max(fewest, affordable)), 1
    if listed_count and not (view.is_causal or config.size):
        fewest, most = _ENCODER_TOKENS_PER_TERM
        per_term = min(most, max(fewest, _ENCODER_WORK_PER_TERM / parameters))
        tokens = min(tokens, per_term * max(listed_count, _FEWEST_TERMS))
    tokens, rounds = config.tokens or int(round(tokens, -3)), config.rounds or rounds
    if not view.is_causal:
        return config.replace(precision=precision, tokens=tokens, rounds=1)
    parts = math.ceil(config.tokens / storable) if config.tokens else 1
    return config.replace(precision=precision, tokens=tokens // parts, rounds=rounds * parts)


@dataclass(frozen=True)
class Recipe(ABC, Generic[TeacherPassT]):
    """How to build a pack for one kind of model. `build` calls the public methods in order.

    A recipe keeps nothing between the steps. `TeacherPassT` is whatever its teacher step hands on.

    Args:
        frozen: The base, which is the teacher.
        base_encoder: Spells text in its tokens.
        config: The options, from `resolve_config`.
        distributed: The processes that share the build.
        show: Whether to show progress.
    """

    default_size: ClassVar[int] = 4000

    frozen: FrozenModel
    base_encoder: BaseEncoder
    config: BuildConfig
    distributed: Distributed
    show: bool

    def prepare_text(
        self, corpus: Corpus | None, ordinary: Sequence[str] | None, listed: Sequence[Term]
    ) -> TrainingText:
        """Cut the corpus into windows, and write text for the `listed` terms that lack it."""
        has_corpus = corpus is not None
        left_out: Sequence[Term] = ()
        if corpus is None:
            texts, left_out = self._write_for(listed, _SYNTHETIC_CORPUS_SHARE)
            # The terms take turns, so each is checked if there is text enough.
            checked = max(len(texts) // 10, min(_FEWEST_USES * len(listed), len(texts) // 5))
            corpus = Corpus(train=texts[checked:], held_out=texts[:checked])
        train, stream = self._training_windows(corpus.train)
        synthetic: Sequence[str] = ()
        if has_corpus and (rare := _rare_terms(listed, stream)):
            synthetic, left_out = self._write_for(rare, _RARE_TERMS_SHARE)
        return TrainingText(
            train=train,
            stream=stream,
            held_out=corpus.held_out,
            ordinary=ordinary or (),
            ordinary_source="given" if ordinary else None,
            synthetic=synthetic,
            has_corpus=has_corpus,
            terms_without_text=left_out,
        )

    @abstractmethod
    def run_teacher(self, text: TrainingText, listed: Sequence[Term]) -> TeacherPassT:
        """Run the base over the text, as far as that can be done before mining."""

    @abstractmethod
    def mine(
        self, text: TrainingText, teacher_pass: TeacherPassT, given: GivenTerms, size: int
    ) -> list[Term]:
        """Return at most `size` new terms with their forms, the best first."""

    @abstractmethod
    def plan_training(
        self, text: TrainingText, teacher_pass: TeacherPassT, side: SideModel
    ) -> TrainingPlan:
        """Fit the units of the side head to the base's states, and return how to train `side`."""

    def fit_budget(
        self, student: Student, validator: Validator, teacher_pass: TeacherPassT
    ) -> BudgetFit:
        """Find the terms of the trained `student` that fit the budget."""
        return fit_budget(student, validator)

    def train_drafter(
        self, text: TrainingText, teacher_pass: TeacherPassT, interrupt: threading.Event
    ) -> TrainedDrafter | None:
        """Return a drafter, if this kind of model has a use for one."""
        return None

    @abstractmethod
    def _training_windows(self, documents: Sequence[str]) -> tuple[WindowedText, TokenStream]:
        """Return the `train` and `stream` of a `TrainingText`."""

    def _cut(self, documents: Sequence[str], max_tokens: int) -> WindowedText:
        max_tokens = min(max_tokens, self.frozen.max_window_tokens)
        return WindowedText.of(documents, self.base_encoder, max_tokens)

    def _write_for(self, terms: Sequence[Term], share: float) -> tuple[list[str], list[Term]]:
        """Return synthetic texts for `terms`, and the terms that there was no room for."""
        tokens, seed = share * training_tokens(self.config), self.config.seed
        texts = write_for(terms, self.frozen, tokens, seed, self.distributed, show=self.show)
        return texts, terms_without_text(terms, tokens)


def _rare_terms(terms: Sequence[Term], stream: TokenStream) -> list[Term]:
    return [term for term in with_usage(terms, stream) if term.uses < _FEWEST_USES] if terms else []
