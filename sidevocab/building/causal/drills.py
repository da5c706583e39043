"""Made-up sequences that only copying can predict. They use no language's words as a frame."""

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokens import Ints

_PAIRS = 16
_RECORDS = 5
_CUES_TRIED = 4000
_OTHER_FORM_WEIGHT = 0.15
_SEPARATORS = ":", " =", " -", ",", " ->"


class Drill(NamedTuple):
    """Some ids, and the positions of those that repeat an earlier term."""

    ids: list[int]
    answers: list[int]


class Drills:
    """Draws drills in which terms follow random words, and later come again.

    Args:
        terms: The terms in use, whose forms have consecutive ids.
        uses: (forms,) How often the training text uses each form. Frequent ones are drawn more.
        base_encoder: The base tokenizer.
        side_start: The id of the first form.
        first_term: The terms before this one are never drawn.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        uses: Ints,
        base_encoder: BaseEncoder,
        side_start: int,
        first_term: int = 0,
    ) -> None:
        self._forms = [form for term in terms for form in term.forms]
        self._side_start = side_start
        # A term's first form is the one that follows a space, as it does in most prompts.
        floor = [_OTHER_FORM_WEIGHT if i else 1 for term in terms for i in range(len(term.forms))]
        weights = np.array(floor) + np.sqrt(uses) / (2 * np.sqrt(uses).mean() or 1)
        weights[: sum(len(term.forms) for term in terms[:first_term])] = 0
        self._cumulative_weights = list(accumulate(weights.tolist()))
        self._cues = _word_ids(base_encoder)
        encode = base_encoder.bare.encode
        self._line_end = encode("\n", add_special_tokens=False).ids[-1:]
        self._separators = [encode(text, add_special_tokens=False).ids for text in _SEPARATORS]

    def pairs(self, rng: random.Random) -> Drill:
        """Return pairs of a cue and a term, and then the same pairs in another order.

        Four tokens make a question, so this is the quickest way to teach a row to be copied.
        """
        pairs = list(zip(rng.choices(self._cues, k=_PAIRS), self._terms(_PAIRS, rng), strict=True))
        ids = [token_id for pair in pairs + rng.sample(pairs, _PAIRS) for token_id in pair]
        return Drill(ids, list(range(2 * _PAIRS + 1, len(ids), 2)))

    def records(self, rng: random.Random, *, spell_answers: bool) -> Drill:
        """Return records that each name a term after one cue, and then after another.

        With `spell_answers`, the second mention is in base tokens, as a read-only pack writes it.
        """
        first_cue, second_cue = (
            [rng.choice(self._cues), *rng.choice(self._separators)] for _ in range(2)
        )
        ids: list[int] = []
        answers: list[int] = []
        for index, token_id in enumerate([rng.choice(self._cues), *self._terms(_RECORDS, rng)]):
            ids += [*first_cue, token_id, *self._line_end, *second_cue]
            answer = [token_id]
            if spell_answers and index:
                answer = list(map(int, self._forms[token_id - self._side_start]))
            if index:  # The first record only shows the pattern.
                answers += range(len(ids), len(ids) + len(answer))
            ids += answer + self._line_end
        return Drill(ids, answers)

    def _terms(self, count: int, rng: random.Random) -> list[int]:
        forms = rng.choices(range(len(self._forms)), cum_weights=self._cumulative_weights, k=count)
        return [self._side_start + form for form in forms]


def _word_ids(base_encoder: BaseEncoder) -> list[int]:
    """Return some base ids that are whole words after a space, or else any plain ones."""
    size = base_encoder.bare.get_vocab_size(with_added_tokens=False)
    ids = [i for i in range(0, size, 1 + size // _CUES_TRIED) if i not in base_encoder.special_ids]
    texts = base_encoder.bare.decode_batch([[token_id] for token_id in ids])
    words = [
        token_id
        for token_id, text in zip(ids, texts, strict=True)
        if text.strip().isalpha() and base_encoder.known_ids(text.strip()) == [token_id]
    ]
    return words if len(words) >= _PAIRS else ids
