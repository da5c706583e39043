"""What merged terms are trained on: the given terms, the text, and windows of that text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sidevocab.building.job import Job
from sidevocab.building.mining.text import Usage, WindowedText, with_usage
from sidevocab.evaluation.losses import Passage
from sidevocab.evaluation.synthetic import (
    TEXT_TOKENS,
    sample_for_terms,
    sample_out_of_domain,
    terms_without_text,
)
from sidevocab.pack import Pack
from sidevocab.pack.manifest import OrdinaryText
from sidevocab.readers.corpus import Corpus
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokens import Ints, TokenStream

_CAUSAL_WINDOW_TOKENS = 256
_ENCODER_WINDOW_TOKENS = 40  # Short, so that more of what is read lies near a term.
_FEWEST_USES = 2  # A listed term with fewer gets synthetic text.
_MIN_ORDINARY_TEXTS = 12
_MASKED_ORDINARY_TEXTS = 32

# Shares of `BuildConfig.tokens`.
_SYNTHETIC_CORPUS_SHARE = 0.5
_RARE_TERMS_SHARE = 0.15
_ORDINARY_SHARE = 0.12
_READ_ONLY_ORDINARY_SHARE = 0.2  # Only the half of a passage after the prompt is scored.

TextKind = Literal["ordinary", "long", "held-out", "synthetic"]
"""Out-of-domain text; long or short passages from the domain; or synthetic text for rare terms."""

HeldOut = dict[TextKind, list[Passage]]
"""The passages that the budget is measured on. They are the same on every process."""


@dataclass(frozen=True)
class GivenTerms:
    """The terms that a build starts with, before any is mined.

    Attributes:
        listed: The new terms that the user listed.
        extended: The pack that the build adds to.
    """

    listed: Sequence[Term]
    extended: Pack | None

    @property
    def inherited(self) -> list[Term]:
        """The terms of the extended pack. The build reads them, and trains none."""
        terms = self.extended.terms if self.extended else ()
        return [t for t in terms if not (t.control or t.meaning) and t.base_id is None]

    @property
    def fixed(self) -> list[Term]:
        """The terms that come first, ahead of any mined ones."""
        return [*self.inherited, *self.listed]

    @property
    def taken(self) -> list[Term]:
        """The terms that must not be mined again, including those removed from the pack."""
        return [*(self.extended.all_terms if self.extended else ()), *self.listed]


class TrainingText:
    """All the text of a build, given or synthetic. It is the same on every process.

    Args:
        job: The build, with its options resolved.
        base_encoder: The base tokenizer.
        given: The terms that aren't mined. Listed ones that lack text get synthetic text.
        corpus: The domain's text. Without it, all the text is synthetic.
        ordinary: Out-of-domain text. Without it, a causal or masked base generates some.

    Attributes:
        tokens: How many tokens a round trains on.
        train: The domain's training text, cut into windows.
        stream: The tokens of `train`, in the form in which terms are matched.
        held_out: Documents from the domain to validate on.
        ordinary: Documents from outside the domain. There may be none.
        ordinary_source: Where those came from.
        synthetic: Documents for the listed terms that are rare in the corpus. They teach the
            model to read those terms, but not when to predict them.
        terms_without_text: The listed terms that needed synthetic text, and got none.
    """

    def __init__(
        self,
        job: Job,
        base_encoder: BaseEncoder,
        given: GivenTerms,
        corpus: Corpus | None,
        ordinary: Sequence[str] | None,
    ) -> None:
        assert job.config.tokens
        self.job, self.base_encoder, self.given = job, base_encoder, given
        self.tokens, self.has_corpus = job.config.tokens, corpus is not None
        self.terms_without_text: Sequence[Term] = ()
        if corpus is None:
            texts = self._write_for(given.listed, _SYNTHETIC_CORPUS_SHARE)
            # The terms take turns, so each is checked if there is enough text.
            checked = max(len(texts) // 10, min(_FEWEST_USES * len(given.listed), len(texts) // 5))
            corpus = Corpus(train=texts[checked:], held_out=texts[:checked])
        self.train, self.held_out = self.cut(corpus.train), corpus.held_out
        self.stream = self.train.stream
        if not job.view.is_causal:
            self.stream = self.train.with_unknown_characters(base_encoder)

        self.synthetic: Sequence[str] = ()
        counted = with_usage(given.listed, self.stream) if given.listed and self.has_corpus else ()
        if rare := [term for term in counted if term.uses < _FEWEST_USES]:
            self.synthetic = self._write_for(rare, _RARE_TERMS_SHARE)

        self.ordinary = ordinary or ()
        self.ordinary_source: OrdinaryText = "given" if ordinary else None
        if ordinary is None and (job.view.is_causal or job.view.is_masked):
            count = self.causal_text_count if job.view.is_causal else _MASKED_ORDINARY_TEXTS
            arguments = self.train.windows, count, job.config.seed, job.distributed
            self.ordinary = sample_out_of_domain(job.frozen.view, *arguments, show=job.show)
            self.ordinary_source = "written by the base"

    @property
    def causal_ordinary_tokens(self) -> float:
        """How much out-of-domain text a causal build uses."""
        share = _READ_ONLY_ORDINARY_SHARE if self.job.config.read_only else _ORDINARY_SHARE
        return max(share * self.tokens, _MIN_ORDINARY_TEXTS * TEXT_TOKENS)

    @property
    def causal_text_count(self) -> int:
        """How many generated texts make up `causal_ordinary_tokens`."""
        return int(self.causal_ordinary_tokens / TEXT_TOKENS)

    def cut(self, documents: Sequence[str], max_tokens: int | None = None) -> WindowedText:
        """Cut `documents` into windows that fit the model, by default of the size for training."""
        usual = _CAUSAL_WINDOW_TOKENS if self.job.view.is_causal else _ENCODER_WINDOW_TOKENS
        most = min(max_tokens or usual, self.job.frozen.max_window_tokens)
        return WindowedText.of(documents, self.base_encoder, most)

    def sample(
        self,
        documents: Sequence[str],
        tokens: float,
        rng: random.Random,
        max_tokens: int | None = None,
    ) -> list[str]:
        """Return random windows of `documents` that make up `tokens`, in their order."""
        if not documents:
            return []
        text = self.cut(documents, max_tokens)
        return [text.windows[index] for index in sorted(choose_windows(text.stream, tokens, rng))]

    def _write_for(self, terms: Sequence[Term], share: float) -> list[str]:
        job, tokens = self.job, share * self.tokens
        self.terms_without_text = terms_without_text(terms, tokens)
        arguments = tokens, job.config.seed, job.distributed
        return sample_for_terms(terms, job.frozen.view, *arguments, show=job.show)


def choose_windows(
    stream: TokenStream, tokens: float, rng: random.Random, favoured: Sequence[Term] = ()
) -> list[int]:
    """Return the indices of random windows that make up `tokens`.

    Every second one contains one of the `favoured` terms, while there are such windows.
    """
    count = len(window_lengths(stream))
    queues = [windows_holding(favoured, stream), rng.sample(range(count), count)]
    return take_tokens(_interleave(queues), stream, tokens)


def windows_holding(terms: Sequence[Term], stream: TokenStream) -> list[int]:
    """Return the indices of the windows in which any of `terms` is used.

    The terms take turns, so that any leading part has examples of the rare ones too.
    """
    if not terms:
        return []
    lengths = window_lengths(stream)
    window_of = np.repeat(np.arange(len(lengths)), lengths + 1)
    starts = Usage(terms, stream).starts
    forms = (form for term in by_importance(terms) for form in term.forms)
    return _interleave([window_of[starts[form]].tolist() for form in forms])


def take_tokens(windows: list[int], stream: TokenStream, tokens: float) -> list[int]:
    """Return the first of `windows`, up to and including the one that reaches `tokens`."""
    return windows[: int(window_lengths(stream)[windows].cumsum().searchsorted(tokens)) + 1]


def window_lengths(stream: TokenStream) -> Ints:
    """Return the number of tokens in each window."""
    return np.diff(stream.text_starts) - 1


def _interleave(queues: list[list[int]]) -> list[int]:
    """Take one from each queue in turn, and drop repeats."""
    turns = sorted((turn, at) for at, queue in enumerate(queues) for turn in range(len(queue)))
    return list(dict.fromkeys(queues[at][turn] for turn, at in turns))
