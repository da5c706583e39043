"""How much more a domain uses a term's words than other text does."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from sidevocab.terms import starts_unspaced, words_in
from sidevocab.tokenization.base_encoder import BaseEncoder

_ZIPF_SHARE = 0.1  # Of a language's running words, the nth commonest makes up about this over n.
_PRIOR_WORDS = 20_000


class Specificity:
    """Scores a term by the log ratio of its words' frequencies in the domain and elsewhere.

    A tokenizer's ids follow the frequencies in its own corpus, so they give a prior for other text.

    Args:
        documents: The domain's text.
        ordinary: Text from outside the domain. It may be empty.
        base_encoder: The base tokenizer.

    Attributes:
        is_known: Whether the scores mean anything. A script without spaces needs ordinary text,
            since its characters are numbered by code point, or split into bytes.
    """

    def __init__(
        self, documents: Iterable[str], ordinary: Sequence[str], base_encoder: BaseEncoder
    ) -> None:
        self._domain = _count_words(documents)
        self._domain_total = self._domain.total()
        self._ordinary = _count_words(ordinary)
        self._ordinary_total = self._ordinary.total()
        self._base_encoder = base_encoder
        self._scores: dict[str, float] = {}
        unspaced = sum(count for word, count in self._domain.items() if starts_unspaced(word))
        self.is_known = bool(ordinary) or unspaced < self._domain_total / 2

    def of(self, text: str) -> float:
        """Return the mean score, in nats, of a phrase's less specific end and its best word."""
        scores = [self._of_word(word) for word in words_in(text)] or [0.0]
        return (min(scores[0], scores[-1]) + max(scores)) / 2

    def _of_word(self, word: str) -> float:
        folded = word.casefold()
        if folded not in self._scores:
            prior = _PRIOR_WORDS * _ZIPF_SHARE / min(self._rank(folded), self._rank(word))
            elsewhere = (self._ordinary[folded] + prior) / (self._ordinary_total + _PRIOR_WORDS)
            in_domain = (self._domain[folded] or 1) / self._domain_total
            self._scores[folded] = math.log(in_domain / elsewhere)
        return self._scores[folded]

    def _rank(self, word: str) -> int:
        """Estimate a word's rank by frequency from its id. One with no id of its own is rare."""
        ids = self._base_encoder.known_ids(word)
        return ids[0] + 1 if len(ids) == 1 else 2 * self._base_encoder.bare.get_vocab_size()


def _count_words(documents: Iterable[str]) -> Counter[str]:
    return Counter(word for document in documents for word in words_in(document.casefold()))
