"""Text for terms that have none: written by a causal base, or set in frames for a masked one."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

from sidevocab.progress import track
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.scripts import starts_unspaced
from sidevocab.training.causal.ordinary import write_on
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.team import Team

_TEXT_TOKENS = 32
_MOST_TEXTS_FOR_A_TERM = 12
_FEWEST_TEXTS = 40
_LONGEST_DEFINITION = 400

# Other terms set the topic and the language, so that these need no words of their own.
_OPENINGS = "{other}, {term}", "{other}; {third}, {term}", "{term}", "{other}: {term}"
_UNSPACED_OPENINGS = "{other}、{term}", "{other}，{third}、{term}", "{term}", "{other}：{term}"
_FRAMES = (
    "{other}, {term} and {third} were compared in this report.",
    "There was no sign of {term}, although {other} had been noted before.",
    "{term} is often associated with {other}.",
    "We describe a case of {term} in which {third} played a part.",
    "What is known about the {term} ({other})?",
    "The role of {other} in {term} remains unclear.",
    "Those with {term} differed from those with {third}.",
    "{other}; {term}; {third}",
)
_UNSPACED_FRAMES = (
    "{other}、{term}和{third}都属于这一类。",
    "关于{term}的问题，与{other}有关。",
    "{term}是常见的，而{third}不是。",
    "这里没有{term}，只有{other}。",
    "{other}，{term}，{third}。",
)


def text_count(terms: Sequence[Term], tokens: float) -> int:
    return max(_FEWEST_TEXTS, min(int(tokens / _TEXT_TOKENS), _MOST_TEXTS_FOR_A_TERM * len(terms)))


def write_for(
    terms: Sequence[Term], frozen: FrozenModel, tokens: float, seed: int, team: Team, *, show: bool
) -> list[str]:
    """About `tokens` of text in which the terms take turns, and their definitions."""
    rng, is_causal = random.Random(seed), frozen.host.is_causal
    ordered, texts = by_importance(terms), []
    for index, term in enumerate(islice(cycle(ordered), text_count(terms, tokens))):
        spaced, unspaced = (
            (_OPENINGS, _UNSPACED_OPENINGS) if is_causal else (_FRAMES, _UNSPACED_FRAMES)
        )
        frames = unspaced if starts_unspaced(term.text) else spaced
        other, third = (rng.choice([*dict(term.related), rng.choice(terms).text]) for _ in range(2))
        frame = frames[(index // len(terms) + index % len(terms)) % len(frames)]
        texts.append(frame.format(term=term.text, other=other, third=third))
    if is_causal:
        own = list(team.share(texts))
        with track("Writing text for the terms", len(own), show=show) as advance:
            texts = team.join(write_on(frozen, own, seed + team.rank, advance, _TEXT_TOKENS))
    explained = ((term.text, term.definition or term.full_form) for term in ordered[: len(texts)])
    texts += [f"{text}: {meaning[:_LONGEST_DEFINITION]}" for text, meaning in explained if meaning]
    return rng.sample(texts, len(texts))
