"""Terms for a masked model: what the base can't spell, and runs that one mask could stand for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from sidevocab.mining.candidates import MIN_DOCUMENTS, find_candidates, is_readable
from sidevocab.mining.text import WindowedText
from sidevocab.mining.usage import Usage
from sidevocab.terms import MAX_TERM_CHARACTERS, Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.scripts import starts_word
from sidevocab.tokenization.stream import TokenStream

# Other punctuation parts two things that a labeller or a reader would keep apart.
_UNIT = regex.compile(r"[\p{L}\p{M}]+(?:[-'’ ][\p{L}\p{M}]+)*")
_FUNCTION_WORD_SHARE = 0.2  # Of the documents.
_ROUNDS = 4


def unknown_terms(text: WindowedText, base_encoder: BaseEncoder) -> list[Term]:
    """The characters and words that recur as the base's unknown token, most frequent first."""
    uses: Counter[str] = Counter()
    documents = defaultdict(set)
    for window, span in _unknown_spans(text, base_encoder):
        uses[span] += 1
        documents[span].add(text.sources[window])
    return [
        Term(span)
        for span, _ in uses.most_common()
        if len(documents[span]) >= MIN_DOCUMENTS
        and span.isprintable()
        and 0 < len(span) <= MAX_TERM_CHARACTERS
    ]


def unit_terms(text: WindowedText, base_encoder: BaseEncoder, min_uses: float) -> list[Term]:
    """Recurring words and phrases that neither start nor end with a word like "the"."""
    symbols, edges = text.stream.symbols, text.stream.edges
    is_glue = _function_words(text, base_encoder)
    excerpts = []
    for run in find_candidates(text, base_encoder):
        first, last = run.starts[0], run.starts[0] + run.length - 1
        is_loose = (is_glue[symbols[first]] and edges[first + 1]) or (
            is_glue[symbols[last]] and edges[last]
        )
        if len(run.starts) >= min_uses and not is_loose:
            excerpts.append(text.excerpt(first, run.length, base_encoder))
    return [Term(t) for t in dict.fromkeys(excerpts) if _UNIT.fullmatch(t) and is_readable(t)]


def most_used(
    listed: Sequence[Term], mined: Sequence[Term], stream: TokenStream, min_uses: float
) -> list[Term]:
    """Those of `mined` that keep `min_uses` once longer terms have taken theirs, by their uses."""
    remaining = list(mined)
    for round_number in range(1, _ROUNDS + 1):
        usage = Usage([*listed, *remaining], stream)
        uses = {term: sum(len(usage.starts[form]) for form in term.forms) for term in remaining}
        # The bar rises slowly, since each term that goes hands its uses to others.
        bar = min_uses * round_number / _ROUNDS
        remaining = sorted((t for t in remaining if uses[t] >= bar), key=lambda t: -uses[t])
    return remaining


def _unknown_spans(text: WindowedText, base_encoder: BaseEncoder) -> Iterator[tuple[int, str]]:
    if base_encoder.unknown_id is None:
        return
    window_of = text.by_token(np.arange(len(text.windows)))
    for window in np.unique(window_of[text.stream.symbols == base_encoder.unknown_id]).tolist():
        encoding = base_encoder.bare.encode(text.windows[window], add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id == base_encoder.unknown_id:
                span = text.windows[window][start:end].strip()
                # Unigram makes one token of a run of unknown characters. Each recurs far more.
                yield from ((window, part) for part in ([span] if starts_word(span) else span))


def _function_words(text: WindowedText, base_encoder: BaseEncoder) -> NDArray[np.bool_]:
    """By base id: whether it is in a script with spaces, and in many of the documents."""
    symbols, documents = text.stream.symbols, text.by_token(text.documents)
    stride = symbols.max() + 1
    pairs = np.unique((documents * stride + symbols)[symbols >= 0])
    is_common = np.bincount(pairs % stride) > _FUNCTION_WORD_SHARE * (documents[-1] + 1)
    for token_id in np.flatnonzero(is_common).tolist():
        is_common[token_id] = starts_word(base_encoder.bare.decode([token_id]).strip())
    return is_common
