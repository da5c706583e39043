"""Where a text uses each term, and what each one saves there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sidevocab.pack.account import AccountEntry, Outcome
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Ints, TokenStream
from sidevocab.tokenization.trie import Trie, count_matches, merge


def with_usage(terms: Sequence[Term], stream: TokenStream) -> list[Term]:
    """Fill in each term's uses, and the tokens that would come back if it alone were removed."""
    usage = Usage(terms, stream)
    return [
        replace(
            term,
            uses=sum(len(starts) for _, starts, _ in usage.of(term)),
            tokens_saved=sum(
                len(starts) * (len(rest) - 1)
                for form, starts, rest in usage.of(term)
                if not has_unknown(form)  # A whole unknown word may have been one token.
            ),
        )
        for term in terms
    ]


class Usage:
    """Where the tokenizer really uses each form of `terms` in `stream`."""

    def __init__(self, terms: Sequence[Term], stream: TokenStream) -> None:
        self._edges = stream.edges
        forms = [form for term in terms for form in term.forms]
        first_id = 2**30  # Above any base id.
        merged = merge(stream.symbols, stream.edges, [Trie.of(terms, first_id)])
        is_term = merged.ids >= first_id
        numbers, starts = merged.ids[is_term] - first_id, merged.starts[is_term]
        ends = np.bincount(numbers, minlength=len(forms)).cumsum()
        groups = np.split(starts[np.argsort(numbers, kind="stable")], ends)
        self.starts: dict[Form, Ints] = dict(reversed(list(zip(forms, groups, strict=False))))

    def of(self, term: Term) -> Iterator[tuple[Form, Ints, list[Form]]]:
        """Each form in use: where, and the tokens that would spell it without this term."""
        for form in term.forms:
            if len(starts := self.starts[form]):
                yield form, starts, self._fallback(form, int(starts[0]))

    def _fallback(self, form: Form, position: int) -> list[Form]:
        edges = self._edges[position : position + len(form) + 1].tolist()
        parts, start = [], 0
        while start < len(form):
            ends = range(len(form) - (start == 0), start + 1, -1) if edges[start] else ()
            matches = (end for end in ends if edges[end] and form[start:end] in self.starts)
            end = next(matches, start + 1)
            parts.append(form[start:end])
            start = end
        return parts


_DOCUMENTS_AT_ONCE = 500


def with_corpus(
    account: Sequence[AccountEntry],
    terms: Sequence[Term],
    documents: Sequence[str],
    base_encoder: BaseEncoder,
) -> tuple[AccountEntry, ...]:
    """`account`, with what `documents` show of the `terms` that were added."""
    spelled = [(index, form) for index, term in enumerate(terms) for form in term.forms]
    written = [
        (index, tuple(base_encoder.normalized(term.text))) for index, term in enumerate(terms)
    ]
    in_tokens, in_text = Trie(spelled), Trie(written)
    usable, present = Counter[int](), Counter[int]()
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        part = documents[first : first + _DOCUMENTS_AT_ONCE]
        usable += count_matches(base_encoder.spell(part, unknown_characters=True).stream, in_tokens)
        present += count_matches(
            TokenStream.of_characters(list(map(base_encoder.normalized, part))), in_text
        )

    found = {}
    letters = (
        set().union(*map(base_encoder.normalized, documents))
        if any(t.is_letter for t in terms)
        else ()
    )
    for index, term in enumerate(terms):
        if term.is_letter and base_encoder.normalized(term.text) in letters:
            continue
        if not (usable[index] or present[index]):
            found[term.text] = AccountEntry(term.text, Outcome.NEVER_FOUND)
        elif usable[index] < present[index] / 2:
            detail = f"usable in {usable[index]:,} of {present[index]:,} places"
            found[term.text] = AccountEntry(term.text, Outcome.BLOCKED, detail)
    return tuple(found.get(e.term, e) if e.outcome is Outcome.ADDED else e for e in account)
