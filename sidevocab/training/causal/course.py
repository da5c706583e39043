"""Everything that a build learns from and is judged on, read once by the teacher."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from sidevocab.mining.cost_model import CostModel
from sidevocab.mining.text import WindowedText
from sidevocab.progress import track
from sidevocab.teacher.synthetic import TEXT_TOKENS, plain_openings, write_on
from sidevocab.training.brief import Brief
from sidevocab.training.causal import teacher
from sidevocab.training.causal.teacher import Lesson
from sidevocab.training.course import Course, choose_windows, window_lengths
from sidevocab.training.stage import spread_of

_WINDOW_TOKENS = 256
_HELD_OUT_WINDOW_TOKENS = 512  # Longer, so that a loss of reach over long passages shows.
_HELD_OUT_SHARE = 0.22  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.17
_MIN_ORDINARY_TEXTS = 12


@dataclass(frozen=True)
class CausalCourse(Course[Lesson]):
    """With what the teacher found, which is the same on every process."""

    cost_model: CostModel
    sample_states: Tensor
    """Some of the teacher's final hidden states, to set the side head's units by."""
    middle_spread: Tensor
    """How much each direction of the teacher's middle states varies, at unit length."""


def prepare_course(brief: Brief) -> CausalCourse:
    frozen, settings, distributed, show = (
        brief.frozen,
        brief.settings,
        brief.distributed,
        brief.show,
    )
    corpus, ordinary_documents, listed = brief.corpus, brief.ordinary, brief.listed
    rng = random.Random(settings.seed)
    train = brief.windowed(corpus.train, _WINDOW_TOKENS)
    held_out = brief.windowed(corpus.held_out, _HELD_OUT_WINDOW_TOKENS)
    ordinary_tokens = max(_ORDINARY_SHARE * brief.tokens, _MIN_ORDINARY_TEXTS * TEXT_TOKENS)
    is_written = ordinary_documents is None
    if ordinary_documents is None:
        count = int(ordinary_tokens / TEXT_TOKENS)
        openings = distributed.share(plain_openings(frozen, train.windows, count))
        with track("Writing ordinary text", len(openings), show=show) as advance:
            written = write_on(frozen, list(openings), settings.seed + distributed.rank, advance)
        ordinary_documents = distributed.join(written)
    ordinary = brief.windowed(ordinary_documents, _WINDOW_TOKENS)

    ordinary_windows = sorted(choose_windows(ordinary.stream, ordinary_tokens, rng))
    third = max(1, len(ordinary_windows) // 3)
    held_out_tokens = _HELD_OUT_SHARE * brief.tokens
    parts = [
        (train, choose_windows(train.stream, brief.tokens, rng, favoured=listed)),
        (held_out, sorted(choose_windows(held_out.stream, held_out_tokens, rng))),
        (ordinary, ordinary_windows[third:]),
        (ordinary, ordinary_windows[:third]),
    ]
    parts.append(_all_windows(brief, brief.written_for_rare_terms(train.stream)) or (train, []))
    shares = [(text, distributed.share(windows)) for text, windows in parts]
    total = sum(int(window_lengths(text.stream)[list(part)].sum()) for text, part in shares)
    with track("Reading with the base model", total, show=show) as advance:
        lessons, held_out_lessons, ordinary_lessons, ordinary_held_out, written_lessons = (
            teacher.read(frozen, text, windows, settings.micro_batch_tokens, advance)
            for text, windows in shares
        )
    cost_model = teacher.measure_prices(frozen, train, lessons, ordinary_lessons, distributed)
    sample = [(each.middle[1::4].clone(), each.final[1::4].clone()) for each in lessons[:100]]
    middle, final = map(torch.cat, zip(*distributed.join(sample), strict=True))
    spread = spread_of(middle).to(frozen.device)
    return CausalCourse(
        lessons,
        held_out_lessons,
        ordinary_lessons,
        ordinary_held_out,
        "written by the base" if is_written else "given",
        written_lessons,
        cost_model,
        final,
        spread,
    )


def _all_windows(brief: Brief, documents: list[str]) -> tuple[WindowedText, list[int]] | None:
    if not documents:
        return None
    text = brief.windowed(documents, _WINDOW_TOKENS)
    return text, list(range(len(text.windows)))
