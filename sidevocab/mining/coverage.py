"""Which listed terms a corpus lacks, and which it holds where the tokenizer can't use them."""

from collections import Counter
from collections.abc import Sequence

from sidevocab.pack.account import Entry, Outcome
from sidevocab.terms import Term
from sidevocab.tokenization.speller import Speller
from sidevocab.tokenization.stream import Stream
from sidevocab.tokenization.trie import Trie, count_matches

_DOCUMENTS_AT_ONCE = 500


def with_corpus(
    account: Sequence[Entry], terms: Sequence[Term], documents: Sequence[str], speller: Speller
) -> tuple[Entry, ...]:
    """`account`, with what `documents` show of the `terms` that were added."""
    spelled = [(index, form) for index, term in enumerate(terms) for form in term.forms]
    written = [(index, tuple(speller.normalized(term.text))) for index, term in enumerate(terms)]
    in_tokens, in_text = Trie(spelled), Trie(written)
    usable, present = Counter[int](), Counter[int]()
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        part = documents[first : first + _DOCUMENTS_AT_ONCE]
        usable += count_matches(speller.spell(part, unknown_characters=True).stream, in_tokens)
        present += count_matches(Stream.of_characters(list(map(speller.normalized, part))), in_text)

    found = {}
    letters = (
        set().union(*map(speller.normalized, documents)) if any(t.is_letter for t in terms) else ()
    )
    for index, term in enumerate(terms):
        if term.is_letter and speller.normalized(term.text) in letters:
            continue
        if not (usable[index] or present[index]):
            found[term.text] = Entry(term.text, Outcome.NEVER_FOUND)
        elif usable[index] < present[index] / 2:
            detail = f"usable in {usable[index]:,} of {present[index]:,} places"
            found[term.text] = Entry(term.text, Outcome.BLOCKED, detail)
    return tuple(found.get(e.term, e) if e.outcome is Outcome.ADDED else e for e in account)
