"""How a build for a masked model begins, and the stages that follow."""

import random
from collections.abc import Sequence

from sidevocab.mining.text import WindowedText
from sidevocab.mining.units import most_used, unit_terms, unknown_terms
from sidevocab.progress import announce
from sidevocab.terms import Term
from sidevocab.training.brief import Brief
from sidevocab.training.course import (
    Course,
    choose_windows,
    enough,
    window_lengths,
    windows_holding,
)
from sidevocab.training.encoder.stages import Guessing, Reading
from sidevocab.training.encoder.student import (
    SPARE_POSITIONS,
    Lesson,
    MaskedStudent,
    UntaughtGuesser,
)
from sidevocab.training.stage import Stage

_WINDOW_TOKENS = 40  # Short, so that more of what is read lies near a term.
_HELD_OUT_WINDOW_TOKENS = 126
_HELD_OUT_SHARE = 0.3  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.2
_SAMPLE_WINDOWS = 100
_FEWEST_USES = 8
_TOKENS_SEARCHED_PER_TOKEN_READ = 3  # Windows are chosen for their terms.


def prepare(brief: Brief) -> tuple[MaskedStudent, Course[Lesson], Sequence[type[Stage]]]:
    announce("Choosing terms", show=brief.show)
    rng, distributed = random.Random(brief.settings.seed), brief.distributed
    text = brief.windowed(brief.corpus.train, _WINDOW_TOKENS, SPARE_POSITIONS)
    terms = brief.after_fixed(_mine(brief, text)[: brief.room] if brief.room else [])
    stream = text.with_unknown_characters(brief.base_encoder)
    holding = enough(windows_holding(terms[len(brief.old) :], stream), stream, brief.tokens)
    chosen = holding or choose_windows(stream, brief.tokens, rng)
    train = _lessons(text, chosen, is_written=not brief.given_corpus)
    written = []
    if for_rare_terms := brief.written_for_rare_terms(stream):
        extra = brief.windowed(for_rare_terms, _WINDOW_TOKENS, SPARE_POSITIONS)
        written = _lessons(extra, range(len(extra.windows)), is_written=True)

    def sample_of(documents: Sequence[str], share: float, *, is_ordinary: bool) -> list[Lesson]:
        text = brief.windowed(documents, _HELD_OUT_WINDOW_TOKENS, SPARE_POSITIONS)
        windows = sorted(choose_windows(text.stream, share * brief.tokens, rng))
        return _lessons(text, windows, is_ordinary=is_ordinary)

    held_out = sample_of(brief.corpus.held_out, _HELD_OUT_SHARE, is_ordinary=False)
    ordinary = (
        sample_of(brief.ordinary, _ORDINARY_SHARE, is_ordinary=True) if brief.ordinary else []
    )
    half = (len(ordinary) + 1) // 2
    course = Course(
        train=list(distributed.share(train)),
        held_out=list(distributed.share(held_out)),
        ordinary_train=list(distributed.share(ordinary[half:])),
        ordinary_held_out=list(distributed.share(ordinary[:half])),
        ordinary_text="given" if ordinary else None,
        written=list(distributed.share(written)),
    )
    start = brief, terms, stream, train[-_SAMPLE_WINDOWS:]
    if brief.given_corpus:
        return MaskedStudent(*start), course, (Reading, Guessing)
    return UntaughtGuesser(*start), course, (Reading,)


def _lessons(text: WindowedText, windows: Sequence[int], **flags: bool) -> list[Lesson]:
    lengths = window_lengths(text.stream).tolist()
    return [Lesson(text.windows[window], lengths[window], **flags) for window in windows]


def _mine(brief: Brief, text: WindowedText) -> list[Term]:
    """Unknown characters and words first, since any row tells more than the base's one for all."""
    searched = _TOKENS_SEARCHED_PER_TOKEN_READ * brief.tokens
    min_uses = _FEWEST_USES * max(1, text.stream.token_count / searched)
    units = brief.spell_mined(unit_terms(text, brief.base_encoder, min_uses))
    unknown = brief.spell_mined(unknown_terms(text, brief.base_encoder))
    return unknown + most_used(brief.fixed, units, text.stream, min_uses)
