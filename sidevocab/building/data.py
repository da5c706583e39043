"""What a build learns from: its given terms, its text, and the choice of windows from that text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from sidevocab.building.mining.text import Usage, WindowedText
from sidevocab.config import BuildConfig
from sidevocab.pack import Pack
from sidevocab.pack.manifest import OrdinaryText
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.tokens import Ints, TokenStream

WindowT = TypeVar("WindowT")
PassageT = TypeVar("PassageT")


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
        """The terms that come first, and are never dropped."""
        return [*self.inherited, *self.listed]

    @property
    def taken(self) -> list[Term]:
        """The terms that mining must not offer again, including those removed from the pack."""
        return [*(self.extended.all_terms if self.extended else ()), *self.listed]


@dataclass(frozen=True, kw_only=True)
class TrainingText:
    """All the text of a build, given or synthetic. It is the same on every process.

    Attributes:
        train: The domain's training text, cut into windows.
        stream: The tokens of `train`, in the form in which terms are matched.
        held_out: Documents from the domain to validate on.
        ordinary: Documents from outside the domain. There may be none.
        ordinary_source: Where those came from.
        synthetic: Documents written for the listed terms that `train` hardly holds.
        synthetic_held_out: More of those, on which an encoder's reading of them is checked.
        continuations: What a causal base wrote after openings from the domain, with the openings.
        has_corpus: False if `train` and `held_out` were written for the listed terms too.
        terms_without_text: The listed terms that needed synthetic text, and got none.
    """

    train: WindowedText
    stream: TokenStream
    held_out: Sequence[str]
    ordinary: Sequence[str]
    ordinary_source: OrdinaryText
    synthetic: Sequence[str]
    synthetic_held_out: Sequence[str] = ()
    continuations: Sequence[str] = ()
    has_corpus: bool
    terms_without_text: Sequence[Term]


@dataclass(frozen=True, kw_only=True)
class TrainingData(Generic[WindowT, PassageT]):
    """This process's share of the windows to train on and the passages to validate on.

    The `synthetic` ones teach the model to read rare terms, but not when to write them.
    """

    train: list[WindowT]
    held_out: list[PassageT]
    long_held_out: list[PassageT] = field(default_factory=list)
    ordinary_train: list[WindowT]
    ordinary_held_out: list[PassageT]
    ordinary_source: OrdinaryText
    synthetic: list[WindowT]
    synthetic_held_out: list[PassageT] = field(default_factory=list)
    has_corpus: bool


def training_tokens(config: BuildConfig) -> int:
    """Return `config.tokens`, which `resolve_config` has filled in."""
    assert config.tokens is not None
    return config.tokens


def choose_windows(
    stream: TokenStream, tokens: float, rng: random.Random, favoured: Sequence[Term] = ()
) -> list[int]:
    """Return the indices of random windows that make up `tokens`.

    Every second one holds one of the `favoured` terms, while there are such windows.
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
