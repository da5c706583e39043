"""Everything that a build learns from and is judged on, read once by the teacher."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from sidevocab.corpus import Corpus
from sidevocab.mining.prices import Prices
from sidevocab.mining.ranking import Usage
from sidevocab.mining.text import WindowedText
from sidevocab.pack.manifest import Settings
from sidevocab.progress import track
from sidevocab.terms import Term
from sidevocab.tokenization.speller import Speller
from sidevocab.training import teacher
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.ordinary import TEXT_TOKENS, plain_openings, write_on
from sidevocab.training.teacher import Lesson
from sidevocab.training.team import Team

_WINDOW_TOKENS = 256
_HELD_OUT_WINDOW_TOKENS = 512  # Longer, so that a loss of reach over long passages shows.
_HELD_OUT_SHARE = 0.22  # These two are shares of `Settings.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.17
_MIN_ORDINARY_TEXTS = 12


@dataclass(frozen=True)
class Course:
    """The lessons are this process's share. The rest is the same on every process."""

    train: list[Lesson]
    held_out: list[Lesson]
    ordinary_train: list[Lesson]
    ordinary_held_out: list[Lesson]
    ordinary_is_written: bool
    prices: Prices
    sample_states: Tensor
    """Some of the teacher's final hidden states, to set the side head's units by."""
    middle_spread: Tensor
    """How much each direction of the teacher's middle states varies, at unit length."""


def prepare_course(
    frozen: FrozenModel,
    speller: Speller,
    corpus: Corpus,
    ordinary_documents: Sequence[str] | None,
    listed: Sequence[Term],
    settings: Settings,
    team: Team,
    *,
    show: bool,
) -> Course:
    assert settings.tokens is not None
    rng = random.Random(settings.seed)

    def windowed(documents: Sequence[str], max_tokens: int) -> WindowedText:
        return WindowedText.of(
            documents, speller, min(max_tokens, frozen.host.context_length or 512)
        )

    train = windowed(corpus.train, _WINDOW_TOKENS)
    held_out = windowed(corpus.held_out, _HELD_OUT_WINDOW_TOKENS)
    ordinary_tokens = max(_ORDINARY_SHARE * settings.tokens, _MIN_ORDINARY_TEXTS * TEXT_TOKENS)
    is_written = ordinary_documents is None
    if ordinary_documents is None:
        openings = team.share(plain_openings(frozen, train, int(ordinary_tokens / TEXT_TOKENS)))
        with track("Writing ordinary text", len(openings), show=show) as advance:
            written = write_on(frozen, list(openings), settings.seed + team.rank, advance)
        ordinary_documents = team.join(written)
    ordinary = windowed(ordinary_documents, _WINDOW_TOKENS)

    ordinary_windows = sorted(_enough(ordinary, _shuffled(ordinary, rng), ordinary_tokens))
    third = max(1, len(ordinary_windows) // 3)
    held_out_tokens = _HELD_OUT_SHARE * settings.tokens
    parts = [
        (train, _enough(train, _favouring(listed, train, _shuffled(train, rng)), settings.tokens)),
        (held_out, sorted(_enough(held_out, _shuffled(held_out, rng), held_out_tokens))),
        (ordinary, ordinary_windows[third:]),
        (ordinary, ordinary_windows[:third]),
    ]
    shares = [(text, team.share(windows)) for text, windows in parts]
    total = sum(int(_lengths(text)[list(windows)].sum()) for text, windows in shares)
    with track("Reading with the base model", total, show=show) as advance:
        lessons, held_out_lessons, ordinary_lessons, ordinary_held_out = (
            teacher.read(frozen, text, windows, settings.micro_batch_tokens, advance)
            for text, windows in shares
        )
    prices = teacher.measure_prices(frozen, train, lessons, ordinary_lessons, team)
    sample = [(each.middle[1::4].clone(), each.final[1::4].clone()) for each in lessons[:100]]
    middle, final = map(torch.cat, zip(*team.join(sample), strict=True))
    spread = unit_length(middle).std(0).to(frozen.device) + 1e-6
    return Course(
        lessons,
        held_out_lessons,
        ordinary_lessons,
        ordinary_held_out,
        is_written,
        prices,
        final,
        spread,
    )


def unit_length(states: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(states.float(), states.shape[-1:])


def _lengths(text: WindowedText) -> np.ndarray:
    return np.diff(text.stream.text_starts) - 1


def _shuffled(text: WindowedText, rng: random.Random) -> list[int]:
    return rng.sample(range(len(text.windows)), len(text.windows))


def _enough(text: WindowedText, windows: list[int], tokens: float) -> list[int]:
    """The first of `windows`, up to the one that reaches `tokens`."""
    return windows[: int(_lengths(text)[windows].cumsum().searchsorted(tokens)) + 1]


def _favouring(terms: Sequence[Term], text: WindowedText, windows: list[int]) -> list[int]:
    """Make every second window one that holds a listed term, taking the terms in turn."""
    if not terms:
        return windows
    window_of = text.by_token(np.arange(len(text.windows)))
    holders = [window_of[starts].tolist() for starts in Usage(terms, text.stream).starts.values()]
    favoured = dict.fromkeys(_in_turns(list(filter(None, holders))))
    return list(dict.fromkeys(_in_turns([list(favoured), windows])))


def _in_turns(queues: list[list[int]]) -> list[int]:
    return [item for item in chain.from_iterable(zip_longest(*queues)) if item is not None]
