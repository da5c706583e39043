"""Where a text uses each term, and what each one saves there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sidevocab.building.mining.text import WindowedText
from sidevocab.pack.account import AccountEntry, Outcome
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Ints, TokenStream
from sidevocab.tokenization.trie import Trie, count_matches, merge

_FIRST_SIDE_ID = 2**30  # Above any base id.
_DOCUMENTS_AT_ONCE = 500


class Usage:
    """Finds where the tokenizer would really use each form, once longer matches have won.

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

        def end_of_token(start: int) -> int:
            if is_edge[start]:
                furthest = len(form) - 1 if start == 0 else len(form)  # Not the form itself.
                for end in range(furthest, start + 1, -1):
                    if is_edge[end] and form[start:end] in self.starts:
                        return end
            return start + 1

        tokens = []
        start = 0
        while start < len(form):
            end = end_of_token(start)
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
    starts = Usage(terms, stream).starts
    by_term = [np.concatenate([starts[form] for form in term.forms]) for term in terms]
    windows = stream.text_starts.searchsorted(np.concatenate(by_term), side="right") - 1
    indices = np.arange(len(terms)).repeat(list(map(len, by_term)))
    return set(terms) - {terms[index] for index in text.recurring(windows, indices)}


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
    for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        batch = documents[start : start + _DOCUMENTS_AT_ONCE]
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
