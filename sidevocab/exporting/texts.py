"""The text on which an export is fitted and compared."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from sidevocab.data.corpus import cut, sample_documents
from sidevocab.distributed import Distributed
from sidevocab.host.view import SAMPLE_TEXT, ModelView
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.teacher.synthetic import TEXT_TOKENS, write_for, write_ordinary
from sidevocab.terms import Term
from sidevocab.tokenization.scripts import starts_unspaced

_PASSAGES = 500
_PASSAGE_BYTES = 1000
_WRITTEN_TOKENS_PER_DIMENSION = 3
_FEWEST_TEXTS = 32
_SETTINGS = " {} ", " {} ", " {}, ", " {}. ", " ({}) ", "\n{} "
_UNSPACED_SETTINGS = "{}", "{}，", "的{}。"


def passages(documents: Iterable[Any]) -> list[str]:
    parts = [part for each in sample_documents(documents) for part in cut(each, _PASSAGE_BYTES)]
    return random.Random(0).sample(parts, min(_PASSAGES, len(parts)))


def made_up(terms: Sequence[Term]) -> list[str]:
    """The terms in prose: at the start, between spaces, beside punctuation, and unspaced."""
    rng, words = random.Random(0), SAMPLE_TEXT.split()

    def phrase() -> str:
        term, start = rng.choice(terms).text, rng.randrange(len(words))
        settings = _UNSPACED_SETTINGS if starts_unspaced(term) else _SETTINGS
        is_word = term[0].isalnum() and term[-1].isalnum()
        setting = rng.choice(settings) if is_word else _SETTINGS[0]
        return setting.format(term) + " ".join(words[start : start + rng.randint(1, 6)])

    return ["".join(phrase() for _ in range(12)).strip() for _ in range(_PASSAGES)]


def kinds_of_text(
    view: ModelView, terms: Sequence[Term], given: list[str] | None, *, show: bool
) -> list[list[str]]:
    """The domain's text, and where a bias has to be fitted, all else that the model will meet.

    Made-up text would flatter such a fit, so the base writes what wasn't given.
    """
    if not view.is_causal or view.head_bias is not None:
        return [[*(given or ()), *made_up(terms)]]
    frozen = FrozenModel(view, view.model.dtype)
    tokens = _WRITTEN_TOKENS_PER_DIMENSION * view.head_width
    domain = list(given or ())
    if len(domain) < _FEWEST_TEXTS:
        domain += write_for(terms, frozen, tokens, 0, Distributed(), show=show)
    count = max(_FEWEST_TEXTS, tokens // TEXT_TOKENS)
    ordinary = write_ordinary(frozen, domain, count, show=show)
    if view.tokenizer.chat_template is None:
        return [domain, ordinary]
    chats = [
        [{"role": "user", "content": asked[:100]}, {"role": "assistant", "content": answer}]
        for asked, answer in zip(domain, ordinary[::-1], strict=False)
    ]
    return [domain, ordinary, view.tokenizer.apply_chat_template(chats, tokenize=False)]
