"""Terms for a masked model: what the base can't spell, and runs that one mask could stand for."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from sidevocab.building.mining.candidates import find_candidates, is_readable
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.mining.usage import Usage
from sidevocab.readers.sources import recurring
from sidevocab.terms import MAX_TERM_CHARACTERS, Term, starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Bools, TokenStream

# Other punctuation parts two things that a labeller or a reader would keep apart.
_UNIT = regex.compile(r"[\p{L}\p{M}]+(?:[-'’ ][\p{L}\p{M}]+)*")
_FUNCTION_WORD_SHARE = 0.2  # Of the documents.
_ROUNDS = 4


def unknown_terms(text: WindowedText, base_encoder: BaseEncoder) -> list[Term]:
    """Return the recurring characters and words that are unknown to the base, commonest first."""
    spans = _unknown_spans(text, base_encoder)
    places = [(int(text.documents[window]), span) for window, span in spans]
    uses = Counter(span for _, span in places)
    widespread = recurring(places, text.divisions)
    return [
        Term(span)
        for span, _ in uses.most_common()
        if span in widespread and span.isprintable() and 0 < len(span) <= MAX_TERM_CHARACTERS
    ]


def unit_terms(text: WindowedText, base_encoder: BaseEncoder, min_uses: float) -> list[Term]:
    """Return the words and phrases with `min_uses` that have no word like "the" at either end."""
    symbols, edges = text.stream.symbols, text.stream.edges
    is_function_word = _function_words(text, base_encoder)
    excerpts = []
    for candidate in find_candidates(text, base_encoder):
        first = candidate.starts[0]
        last = first + candidate.length - 1
        # Without an edge beside it, the token is only a part of a longer word.
        starts_loosely = is_function_word[symbols[first]] and edges[first + 1]
        ends_loosely = is_function_word[symbols[last]] and edges[last]
        if len(candidate.starts) >= min_uses and not (starts_loosely or ends_loosely):
            excerpts.append(text.excerpt(first, candidate.length, base_encoder))
    return [
        Term(excerpt)
        for excerpt in dict.fromkeys(excerpts)
        if _UNIT.fullmatch(excerpt) and is_readable(excerpt)
    ]


def most_used(
    listed: Sequence[Term], mined: Sequence[Term], stream: TokenStream, min_uses: float
) -> list[Term]:
    """Return the mined terms that are still used enough beside longer ones, the most used first.

    Args:
        listed: The terms that stay in any case, with their forms. They aren't returned.
        mined: The terms to choose from, with their forms.
        stream: The corpus.
        min_uses: The fewest uses that a term must keep.
    """
    remaining = list(mined)
    for round_number in range(1, _ROUNDS + 1):
        usage = Usage([*listed, *remaining], stream)
        uses = {term: sum(len(usage.starts[form]) for form in term.forms) for term in remaining}
        # The threshold rises slowly, since each term that goes hands its uses to others.
        threshold = min_uses * round_number / _ROUNDS
        remaining = [term for term in remaining if uses[term] >= threshold]
        remaining.sort(key=uses.__getitem__, reverse=True)
    return remaining


def _unknown_spans(text: WindowedText, base_encoder: BaseEncoder) -> Iterator[tuple[int, str]]:
    """Yield the window and the source text of each unknown word or character."""
    unknown_id = base_encoder.unknown_id
    if unknown_id is None:
        return
    window_of_token = text.by_token(np.arange(len(text.windows)))
    for window in np.unique(window_of_token[text.stream.symbols == unknown_id]).tolist():
        encoding = base_encoder.bare.encode(text.windows[window], add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id != unknown_id:
                continue
            span = text.windows[window][start:end].strip()
            if starts_word(span):
                yield window, span
            else:  # Unigram makes one token of a run of unknown characters. Each recurs far more.
                for character in span:
                    yield window, character


def _function_words(text: WindowedText, base_encoder: BaseEncoder) -> Bools:
    """Return for each base id whether it is in many documents, and in a script with spaces."""
    symbols, documents = text.stream.symbols, text.by_token(text.documents)
    symbol_count, document_count = symbols.max() + 1, documents[-1] + 1
    # Each distinct pair of a document and a token, as one number.
    pairs = np.unique((documents * symbol_count + symbols)[symbols >= 0])
    document_frequency = np.bincount(pairs % symbol_count)
    is_function_word = document_frequency > _FUNCTION_WORD_SHARE * document_count
    for token_id in np.flatnonzero(is_function_word).tolist():
        is_function_word[token_id] = starts_word(base_encoder.bare.decode([token_id]).strip())
    return is_function_word
