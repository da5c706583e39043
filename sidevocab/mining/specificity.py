"""How much more a domain uses a term's words than other text does."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.scripts import starts_unspaced, words_in

_ZIPF_SHARE = 0.1  # Of a language's running words, the nth commonest makes up about this over n.
_PRIOR_WORDS = 20_000


class Specificity:
    """A tokenizer's ids follow its own corpus's frequencies, so they stand in for other text."""

    def __init__(
        self, documents: Iterable[str], ordinary: Sequence[str], base_encoder: BaseEncoder
    ) -> None:
        self._domain, self._ordinary = _counts(documents), _counts(ordinary)
        self._totals = self._domain.total(), self._ordinary.total()
        self._base_encoder, self._by_word = base_encoder, dict[str, float]()
        # Single characters are numbered by code point, or split into bytes.
        unspaced = sum(count for word, count in self._domain.items() if starts_unspaced(word))
        self.is_known = bool(ordinary) or unspaced < self._totals[0] / 2

    def of(self, text: str) -> float:
        """In nats, for the least specific end of a phrase and its most specific word together."""
        scores = [self._of_word(word) for word in words_in(text)] or [0.0]
        return (min(scores[0], scores[-1]) + max(scores)) / 2

    def _of_word(self, word: str) -> float:
        key = word.casefold()
        if key not in self._by_word:
            size = self._base_encoder.bare.get_vocab_size()
            spellings = (self._base_encoder.known_ids(each) for each in (key, word))
            rank = min(ids[0] + 1 if len(ids) == 1 else 2 * size for ids in spellings)
            prior = _PRIOR_WORDS * _ZIPF_SHARE / rank
            elsewhere = (self._ordinary[key] + prior) / (self._totals[1] + _PRIOR_WORDS)
            self._by_word[key] = math.log((self._domain[key] or 1) / self._totals[0] / elsewhere)
        return self._by_word[key]


def _counts(documents: Iterable[str]) -> Counter[str]:
    return Counter(word for document in documents for word in words_in(document.casefold()))
