"""What became of each term that a user listed. None vanishes without a word."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

from sidevocab.data.term_lists import clean_terms
from sidevocab.errors import TermError
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

logger = logging.getLogger(__name__)

_EXAMPLES = 5


class Outcome(StrEnum):
    ADDED = "added"
    NEVER_FOUND = "added, but never found in the corpus"
    NO_TEXT = "added, but --tokens left no room for text of its own"
    BLOCKED = "added, but usually blocked by a base token"
    ONE_TOKEN = "left out: already one token"
    DUPLICATE = "left out: a duplicate after normalising"
    IN_THE_PACK = "left out: already in the pack"
    UNSPELLABLE = "left out: the base can't spell it"


class AccountEntry(NamedTuple):
    term: str
    outcome: Outcome
    detail: str = ""


def spell_listed(
    terms: Any, base_encoder: BaseEncoder, present: Sequence[Term] = ()
) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    """The listed terms that need side ids beside those `present`, and an entry for every one."""
    owners = {
        (term.control, form): AccountEntry(term.text, Outcome.IN_THE_PACK)
        for term in present
        for form in term.forms
    }
    spelled, account = [], []
    for term in map(base_encoder.spelled, clean_terms(terms)):
        keys = [(term.control, form) for form in term.forms]
        if new := [key for key in keys if key not in owners]:
            owners |= dict.fromkeys(new, AccountEntry(term.text, Outcome.DUPLICATE))
            spelled.append(replace(term, forms=tuple(form for _, form in new)))
            account.append(AccountEntry(term.text, Outcome.ADDED))
        elif keys:
            account.append(
                AccountEntry(term.text, owners[keys[0]].outcome, f"as {owners[keys[0]].term}")
            )
        elif len(base_encoder.known_ids(term.text)) == 1 or term.text in base_encoder.added_tokens:
            account.append(AccountEntry(term.text, Outcome.ONE_TOKEN))
        else:
            why = "it holds a special token, or only characters that the base drops"
            account.append(AccountEntry(term.text, Outcome.UNSPELLABLE, why))
    if not spelled:
        raise TermError(
            f"None of the terms needs a new token ({'; '.join(tally(account))}). List others."
            if account
            else "The list of terms is empty. Give at least one."
        )
    return spelled, tuple(account)


def with_outcome(
    account: Iterable[AccountEntry], texts: Container[str], outcome: Outcome
) -> tuple[AccountEntry, ...]:
    """For those of `texts` that were added. Any earlier remark becomes the detail."""
    return tuple(
        AccountEntry(entry.term, outcome, entry.outcome.partition(", but ")[2])
        if entry.term in texts and entry.outcome.startswith(Outcome.ADDED)
        else entry
        for entry in account
    )


def tally(account: Iterable[AccountEntry]) -> list[str]:
    """A line for each outcome, with examples of all but the plain one."""
    terms = defaultdict(list)
    for entry in account:
        terms[entry.outcome].append(entry.term)
    lines = []
    for outcome in filter(terms.__contains__, Outcome):
        shown = list(map(repr, terms[outcome][:_EXAMPLES]))
        shown += ["..."] if len(terms[outcome]) > _EXAMPLES else []
        examples = "" if outcome is Outcome.ADDED else f" ({', '.join(shown)})"
        lines.append(f"{len(terms[outcome]):,} {outcome}{examples}")
    return lines


def warn_of_surprises(account: Iterable[AccountEntry]) -> None:
    if lines := tally(entry for entry in account if entry.outcome is not Outcome.ADDED):
        logger.warning(
            "Of the listed terms: %s. --account FILE (pack.account) lists them.", "; ".join(lines)
        )
