"""Every run of whole words that recurs across documents."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import regex
from numpy.typing import NDArray

from sidevocab.mining.text import WindowedText
from sidevocab.terms import MAX_TERM_CHARACTERS
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Ints

MIN_DOCUMENTS = 3
"""Rarer strings don't recur in new text, and may be private to one document."""

_MIN_USES = 4
_TOKENS_PER_USE = 100_000  # In a large corpus, a run must also occur once in this many tokens.
_MAX_PIECES = 32

# Merging digits hurts arithmetic, and a line's layout is no part of a phrase.
_NOT_IN_A_TERM = regex.compile(r"\d|\p{Cc}|[^\S ]|  ")


@dataclass(frozen=True, slots=True)
class Candidate:
    length: int
    starts: Ints
    """Where it occurs in the stream, in order."""


def find_candidates(text: WindowedText, base_encoder: BaseEncoder) -> Iterator[Candidate]:
    """Grow runs a token at a time, and follow only those that are still frequent."""
    symbols, edges = text.stream.symbols, text.stream.edges
    documents = text.by_token(text.sources)
    usable, blank = _classify(symbols, base_encoder)
    min_uses = max(_MIN_USES, len(symbols) // _TOKENS_PER_USE)
    stride = symbols.max() + 1

    starts = np.flatnonzero(edges & usable)
    runs = symbols[starts]
    for length in range(2, _MAX_PIECES + 1):
        grows = usable[starts + length - 1]
        starts = starts[grows]
        keys = runs[grows] * stride + symbols[starts + length - 1]
        order = np.argsort(keys, kind="stable")
        starts, runs = starts[order], _changes(keys[order]).cumsum() - 1

        frequent = _is_frequent(runs, documents[starts], min_uses)
        starts, runs = starts[frequent], runs[frequent]

        whole = np.flatnonzero(edges[starts + length] & ~blank[starts + length - 1])
        whole = whole[_is_frequent(runs[whole], documents[starts[whole]], min_uses)]
        for occurrences in np.split(starts[whole], np.flatnonzero(_changes(runs[whole])))[1:]:
            yield Candidate(length, occurrences)


def is_readable(text: str) -> bool:
    has_letter = regex.search(r"\p{L}", text) is not None
    return has_letter and len(text) <= MAX_TERM_CHARACTERS and not _NOT_IN_A_TERM.search(text)


def _classify(
    symbols: Ints, base_encoder: BaseEncoder
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """By token: whether a term may hold it, and whether it is only a space."""
    # The extra last entry answers for `END`.
    usable, blank = np.zeros((2, symbols.max() + 2), dtype=np.bool_)
    for token_id in np.unique(symbols[symbols >= 0]).tolist():
        token = base_encoder.bare.decode([token_id], skip_special_tokens=False)
        usable[token_id] = token_id not in base_encoder.special_ids and not _NOT_IN_A_TERM.search(
            token
        )
        blank[token_id] = not token.strip()
    return usable[symbols], blank[symbols]


def _changes(values: Ints) -> NDArray[np.bool_]:
    return np.diff(values, prepend=-1) != 0


def _is_frequent(runs: Ints, documents: Ints, min_uses: int) -> NDArray[np.bool_]:
    """For occurrences sorted by run and then by position: whether each one's run recurs enough."""
    document_counts = np.bincount(runs, weights=_changes(runs) | _changes(documents))
    return ((np.bincount(runs) >= min_uses) & (document_counts >= MIN_DOCUMENTS))[runs]
