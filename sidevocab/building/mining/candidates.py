"""Every run of whole words that recurs across sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from sidevocab.building.mining.text import WindowedText
from sidevocab.readers.sources import warn_of_few_sources
from sidevocab.terms import MAX_TERM_CHARACTERS
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Bools, Ints

_MIN_USES = 4
_TOKENS_PER_USE = 100_000  # In a large corpus, a run must also occur once in this many tokens.
_MAX_PIECES = 32

# Merging digits hurts arithmetic, and a line's layout is no part of a phrase.
_NOT_IN_A_TERM = regex.compile(r"\d|\p{Cc}|[^\S ]|  ")


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A run of base tokens that could become a term.

    Attributes:
        length: Its number of tokens.
        starts: (uses,) where it occurs in the stream, in order.
    """

    length: int
    starts: Ints


def find_candidates(text: WindowedText, base_encoder: BaseEncoder) -> Iterator[Candidate]:
    """Yield every frequent run of two or more tokens that starts and ends at an edge.

    Runs grow a token at a time, and only those that are still frequent are followed. The shortest
    candidates come first.
    """
    symbols, edges = text.stream.symbols, text.stream.edges
    warn_of_few_sources(text.divisions)
    demands = [
        (text.by_token(np.array(sources.numbers)[text.documents]), sources.needed)
        for sources in text.divisions
    ]
    is_usable, is_blank = _classify_tokens(symbols, base_encoder)
    min_uses = max(_MIN_USES, len(symbols) // _TOKENS_PER_USE)
    symbol_count = symbols.max() + 1

    # One entry for each occurrence. Occurrences of the same tokens have the same run id.
    starts = np.flatnonzero(edges & is_usable)
    smallest_sources, _ = demands[-1]
    starts = starts[np.argsort(smallest_sources[starts], kind="stable")]  # They may be shuffled.
    run_ids = symbols[starts]
    for length in range(2, _MAX_PIECES + 1):
        can_grow = is_usable[starts + length - 1]
        starts = starts[can_grow]
        # Number each distinct pair of a run and its next token, and group the occurrences by it.
        pairs = run_ids[can_grow] * symbol_count + symbols[starts + length - 1]
        order = np.argsort(pairs, kind="stable")
        starts = starts[order]
        run_ids = _starts_group(pairs[order]).cumsum() - 1

        is_frequent = _is_frequent(run_ids, starts, demands, min_uses)
        starts, run_ids = starts[is_frequent], run_ids[is_frequent]

        # A run that ends inside a word or on a space may grow on, but is no candidate itself.
        whole = np.flatnonzero(edges[starts + length] & ~is_blank[starts + length - 1])
        whole = whole[_is_frequent(run_ids[whole], starts[whole], demands, min_uses)]
        group_starts = np.flatnonzero(_starts_group(run_ids[whole]))
        for occurrences in np.split(starts[whole], group_starts)[1:]:
            yield Candidate(length, np.sort(occurrences))


def is_readable(text: str) -> bool:
    """Return whether a mined text may be a term: it has a letter, and no digits or layout."""
    has_letter = regex.search(r"\p{L}", text) is not None
    return has_letter and len(text) <= MAX_TERM_CHARACTERS and not _NOT_IN_A_TERM.search(text)


def _classify_tokens(symbols: Ints, base_encoder: BaseEncoder) -> tuple[Bools, Bools]:
    """Return for each symbol whether a term may hold it, and whether it is only white space."""
    # By token id. The extra last entry answers for `END`.
    is_usable, is_blank = np.zeros((2, symbols.max() + 2), dtype=np.bool_)
    for token_id in np.unique(symbols[symbols >= 0]).tolist():
        token = base_encoder.bare.decode([token_id], skip_special_tokens=False)
        is_special = token_id in base_encoder.special_ids
        is_usable[token_id] = not is_special and not _NOT_IN_A_TERM.search(token)
        is_blank[token_id] = not token.strip()
    return is_usable[symbols], is_blank[symbols]


def _starts_group(values: Ints) -> Bools:
    """Return whether each value is the first, or differs from the one before it."""
    return np.diff(values, prepend=-1) != 0


def _is_frequent(
    run_ids: Ints, starts: Ints, demands: Sequence[tuple[Ints, int]], min_uses: int
) -> Bools:
    """Return for each occurrence whether its run has enough uses, in enough sources.

    Args:
        run_ids: (occurrences,) the run of each. They must be sorted by run, and then by source.
        starts: (occurrences,) where each is in the stream.
        demands: Pairs of each symbol's source, and the number of sources that a run needs.
        min_uses: The fewest occurrences that a run needs.
    """
    is_frequent = np.bincount(run_ids) >= min_uses
    for sources, needed in demands:
        is_new_source = _starts_group(run_ids) | _starts_group(sources[starts])
        is_frequent &= np.bincount(run_ids, weights=is_new_source) >= needed
    return is_frequent[run_ids]
