"""A corpus as windows of base tokens, and where it uses each term."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sidevocab.pack.account import AccountEntry, Outcome
from sidevocab.readers.corpus import cut
from sidevocab.readers.sources import Sources, find_sources, is_recurring
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import Trie, count_matches, merge
from sidevocab.tokenization.tokens import Ints, TokenStream

_TEXTS_AT_ONCE = 500
_FIRST_SIDE_ID = 2**30  # Above any base id.
_DOCUMENTS_SAMPLED = 50
_WINDOW_FILL = 0.85  # Windows are cut by bytes, and few should then turn out too long.


@dataclass(frozen=True)
class WindowedText:
    """A corpus as windows of text, and as one stream of their base tokens.

    Attributes:
        windows: The text of each window.
        documents: (windows,) the index of the document that each comes from.
        divisions: The sources of those documents, which a mined term must recur across.
        stream: The base tokens, with one text for each window.
    """

    windows: list[str]
    documents: Ints
    divisions: list[Sources]
    stream: TokenStream

    @classmethod
    def of(
        cls, documents: Sequence[str], base_encoder: BaseEncoder, max_tokens: int
    ) -> "WindowedText":
        """Cut every document into windows of at most `max_tokens`. None of its text is lost."""
        texts = list(filter(None, documents))
        sample = texts[:: 1 + len(texts) // _DOCUMENTS_SAMPLED]
        sample_tokens = sum(base_encoder.token_counts(sample))
        bytes_per_token = len("".join(sample).encode()) / max(1, sample_tokens)
        window_bytes = int(_WINDOW_FILL * max_tokens * bytes_per_token)
        parts = [
            (index, part)
            for index, document in enumerate(documents)
            for part in cut(document, window_bytes)
        ]
        fitted = list(_fit(parts, base_encoder, max_tokens))
        indices, windows = [index for index, _ in fitted], [window for _, window in fitted]
        stream = _tokenized(windows, base_encoder, unknown_characters=False)
        return cls(windows, np.array(indices), find_sources(documents), stream)

    def with_unknown_characters(self, base_encoder: BaseEncoder) -> TokenStream:
        """Return the stream with unknown tokens split up, so that terms can be found in them."""
        return _tokenized(self.windows, base_encoder, unknown_characters=True)

    def span(self, window: int) -> slice:
        """Return where a window's tokens are in the stream, without its `END`."""
        start, next_start = self.stream.text_starts[window : window + 2].tolist()
        return slice(start, next_start - 1)

    @cached_property
    def document_at(self) -> Ints:
        """(symbols,) the index of the document at each position in the stream."""
        return np.repeat(self.documents, np.diff(self.stream.text_starts))

    def token_counts(self) -> Ints:
        """Return how often each base id occurs, or 0 if too few sources hold it.

        The source that uses an id most isn't counted, so that what one repeats doesn't show.
        """
        is_token = self.stream.symbols >= 0
        ids, documents = self.stream.symbols[is_token], self.document_at[is_token]
        size, sources = ids.max() + 1, np.array(self.divisions[0].numbers)[documents]
        pairs, uses = np.unique(sources * size + ids, return_counts=True)
        most = np.zeros(size, dtype=np.int64)
        np.maximum.at(most, pairs % size, uses)
        counts = np.bincount(ids) - most
        counts[ids[~is_recurring(ids, documents, self.divisions)]] = 0
        return counts


def _batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield a few texts at a time, since the tokenizer's output takes much memory."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield texts[start : start + _TEXTS_AT_ONCE]


def _tokenized(texts: Sequence[str], encoder: BaseEncoder, unknown_characters: bool) -> TokenStream:
    spelled = (
        encoder.spell(batch, unknown_characters=unknown_characters) for batch in _batches(texts)
    )
    return TokenStream.concatenate([batch.stream for batch in spelled])


def _fit(
    parts: list[tuple[int, str]], base_encoder: BaseEncoder, max_tokens: int
) -> Iterator[tuple[int, str]]:
    """Halve each `(document index, text)` until it fits, and drop those that have no tokens."""
    batches = _batches([text for _, text in parts])
    counts = [count for batch in batches for count in base_encoder.token_counts(batch)]
    for (index, text), count in zip(parts, counts, strict=True):
        if count > max_tokens and len(text) > 1:
            halves = cut(text, (len(text.encode()) + 1) // 2)
            yield from _fit([(index, half) for half in halves], base_encoder, max_tokens)
        elif count:
            yield index, text


class Usage:
    """Where the tokenizer would use each form of some terms, once longer matches have won.

    Args:
        terms: The terms, with their forms.
        stream: The corpus.

    Attributes:
        starts: The positions in the stream of each form's uses, in order. It may have none.
    """

    def __init__(self, terms: Sequence[Term], stream: TokenStream) -> None:
        self._edges = stream.edges
        forms = [form for term in terms for form in term.forms]
        merged = merge(stream.symbols, stream.edges, [Trie.of(terms, _FIRST_SIDE_ID)])
        is_term = merged.ids >= _FIRST_SIDE_ID
        form_indices = merged.ids[is_term] - _FIRST_SIDE_ID
        grouped_starts = merged.starts[is_term][np.argsort(form_indices, kind="stable")]
        group_ends = np.bincount(form_indices, minlength=len(forms)).cumsum()

        self.starts: dict[Form, Ints] = {}
        for form, starts in zip(forms, np.split(grouped_starts, group_ends)[:-1], strict=True):
            self.starts.setdefault(form, starts)  # Of two equal forms, the first has the uses.

    def starts_of(self, term: Term) -> Ints:
        """Return the positions of the uses of all of a term's forms."""
        return np.concatenate([self.starts[form] for form in term.forms])

    def of(self, term: Term) -> Iterator[tuple[Form, Ints, list[Form]]]:
        """Yield each of a term's forms that is used, with its starts and its fallback.

        The fallback is the tokens, base or side, that would spell the form without this term.
        """
        for form in term.forms:
            starts = self.starts[form]
            if len(starts):
                yield form, starts, self._fallback(form, int(starts[0]))

    def _fallback(self, form: Form, position: int) -> list[Form]:
        """Split the form at `position` by leftmost-longest matching of all the other forms."""
        is_edge = self._edges[position : position + len(form) + 1].tolist()

        tokens, start = [], 0
        while start < len(form):
            furthest = len(form) - 1 if start == 0 else len(form)  # Not the form itself.
            ends = range(furthest, start + 1, -1) if is_edge[start] else ()
            matches = (end for end in ends if is_edge[end] and form[start:end] in self.starts)
            end = next(matches, start + 1)
            tokens.append(form[start:end])
            start = end
        return tokens


def with_usage(terms: Sequence[Term], stream: TokenStream) -> list[Term]:
    """Return `terms` with their `uses` and `tokens_saved` in `stream` filled in.

    A term saves the tokens that would come back if it alone were removed.
    """
    usage = Usage(terms, stream)
    counted = []
    for term in terms:
        uses = tokens_saved = 0
        for form, starts, fallback in usage.of(term):
            uses += len(starts)
            if not has_unknown(form):  # A whole unknown word may have been one token.
                tokens_saved += len(starts) * (len(fallback) - 1)
        counted.append(replace(term, uses=uses, tokens_saved=tokens_saved))
    return counted


def in_few_sources(terms: Sequence[Term], text: WindowedText, stream: TokenStream) -> set[Term]:
    """Return the terms that fewer sources hold than a mined term needs. `stream` spells `text`."""
    if not terms:
        return set()
    starts = list(map(Usage(terms, stream).starts_of, terms))
    windows = stream.text_starts.searchsorted(np.concatenate(starts), side="right") - 1
    indices = np.arange(len(terms)).repeat(list(map(len, starts)))
    shared = indices[is_recurring(indices, text.documents[windows], text.divisions)]
    return set(terms) - {terms[index] for index in np.unique(shared)}


def with_corpus(
    account: Sequence[AccountEntry],
    terms: Sequence[Term],
    documents: Sequence[str],
    base_encoder: BaseEncoder,
) -> tuple[AccountEntry, ...]:
    """Return `account`, noting the added terms that the corpus seldom or never uses.

    Args:
        account: What became of each term that the user listed.
        terms: The terms that were added, with their forms.
        documents: The corpus.
        base_encoder: The base tokenizer.
    """
    usable, whole, present = _count_places(terms, documents, base_encoder)
    letters: set[str] = set()
    if any(term.is_letter for term in terms):
        letters.update(*map(base_encoder.normalized, documents))

    found = {}
    for index, term in enumerate(terms):
        if term.is_letter and base_encoder.normalized(term.text) in letters:
            continue
        if not (usable[index] or whole[index] or present[index]):
            found[term.text] = AccountEntry(term.text, Outcome.NEVER_FOUND)
        elif usable[index] + whole[index] < present[index] / 2:
            detail = f"usable in {usable[index]:,} of {present[index]:,} places"
            found[term.text] = AccountEntry(term.text, Outcome.BLOCKED, detail)
        elif usable[index] < whole[index]:
            detail = f"needed in {usable[index]:,} of {usable[index] + whole[index]:,} places"
            found[term.text] = AccountEntry(term.text, Outcome.MOSTLY_ONE_TOKEN, detail)
    return tuple(
        found.get(entry.term, entry) if entry.outcome is Outcome.ADDED else entry
        for entry in account
    )


def _count_places(
    terms: Sequence[Term], documents: Sequence[str], base_encoder: BaseEncoder
) -> tuple[Counter[int], Counter[int], Counter[int]]:
    """Count by term index where its forms occur, where it is one base token, and where its text is.

    The first two fall short of the last where a base token spans the term's start or end.
    """
    token_trie = Trie((index, form) for index, term in enumerate(terms) for form in term.forms)
    whole_trie = Trie(
        (index, (token_id,))
        for index, term in enumerate(terms)
        for token_id in _single_tokens(term.text, base_encoder)
    )
    text_trie = Trie(enumerate(tuple(base_encoder.normalized(term.text)) for term in terms))
    usable: Counter[int] = Counter()
    whole: Counter[int] = Counter()
    present: Counter[int] = Counter()
    for batch in _batches(documents):
        tokens = base_encoder.spell(batch, unknown_characters=True).stream
        characters = TokenStream.of_characters([base_encoder.normalized(text) for text in batch])
        usable += count_matches(tokens, token_trie)
        whole += count_matches(tokens, whole_trie)
        present += count_matches(characters, text_trie)
    return usable, whole, present


def _single_tokens(text: str, base_encoder: BaseEncoder) -> Iterator[int]:
    """Yield the base ids that spell all of `text`, with or without a space before it."""
    for spaced in (True, False):
        ids = base_encoder.known_ids(text, spaced=spaced)
        spelled = base_encoder.bare.decode(ids) if len(ids) == 1 else ""
        if spelled and base_encoder.normalized(spelled) == base_encoder.normalized(text):
            yield ids[0]
