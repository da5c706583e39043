"""A pack's account: what became of each term that a user listed, so that none is lost silently."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from sidevocab.errors import TermError
from sidevocab.readers.term_fields import as_in_running_text
from sidevocab.readers.term_lists import Terms, clean_terms
from sidevocab.terms import Term, key_of, keys_of
from sidevocab.tokenization.base_encoder import BaseEncoder

logger = logging.getLogger(__name__)

_EXAMPLES_SHOWN = 5

_NEVER_FOUND = "never found in the corpus"
_NO_TEXT = "--tokens left no room for text of its own"
_BLOCKED = "usually blocked by a base token"
_MOSTLY_ONE_TOKEN = "usually one token already"


class Outcome(StrEnum):
    """What became of a listed term. Each value is the phrase that is shown to the user.

    Attributes:
        ADDED: It got side ids.
        NEVER_FOUND: It got side ids, but doesn't occur in the corpus.
        NO_TEXT: It got side ids, but the training budget left no room for text written for it.
        BLOCKED: It got side ids, but in the corpus a base token usually spans one of its edges,
            so it seldom matches.
        MOSTLY_ONE_TOKEN: It got a side id for a rarer spelling, such as without a space before it.
            In most places in the corpus, it is one base token.
        CUT: It got side ids for the first 124 tokens of its meaning, which is longer.
        OLD_ID: It is a token of the base. It keeps its id, and got side rows that can be trained.
        ONE_TOKEN: It was left out, because the base already has one token for it.
        NO_MEANING: It was left out, because it has no definition or full form, and wasn't merged.
        HARMFUL: It was left out, because as one token it would take the pack over its budget.
        DUPLICATE: It was left out, because the base spells it just like an earlier listed term.
        IN_THE_PACK: It was left out, because the pack that is being extended has it.
        UNSPELLABLE: It was left out, because it holds a special token, or only characters that
            the base drops.
    """

    ADDED = "added"
    NEVER_FOUND = f"added, but {_NEVER_FOUND}"
    NO_TEXT = f"added, but {_NO_TEXT}"
    BLOCKED = f"added, but {_BLOCKED}"
    MOSTLY_ONE_TOKEN = f"added, but {_MOSTLY_ONE_TOKEN}"
    CUT = "added, but with only the start of its meaning"
    OLD_ID = "added under the base's own id"
    ONE_TOKEN = "left out: already one token"
    NO_MEANING = "left out: no meaning to teach, and not merged (see --merge-terms)"
    HARMFUL = "left out: as one token it costs too much"
    DUPLICATE = "left out: a duplicate after normalising"
    IN_THE_PACK = "left out: already in the pack"
    UNSPELLABLE = "left out: the base can't spell it"


# The outcomes in which a term is added, and the caveat of each.
_CAVEATS = {
    Outcome.ADDED: "",
    Outcome.NEVER_FOUND: _NEVER_FOUND,
    Outcome.NO_TEXT: _NO_TEXT,
    Outcome.BLOCKED: _BLOCKED,
    Outcome.MOSTLY_ONE_TOKEN: _MOSTLY_ONE_TOKEN,
}


class AccountEntry(NamedTuple):
    """One line of `Pack.account`.

    Attributes:
        term: The text of the listed term.
        outcome: What became of it.
        detail: More on that for people to read, such as the term that it duplicates. It is often
            empty.
    """

    term: str
    outcome: Outcome
    detail: str = ""


def spell_listed(
    terms: Terms,
    base_encoder: BaseEncoder,
    present: Sequence[Term] = (),
    documents: Sequence[str] = (),
    rows: int | None = None,
    *,
    may_add_none: bool = False,
) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    """Find the forms of listed terms, and leave out those that need no new side id.

    Args:
        terms: The list, as the user gave it.
        base_encoder: Spells a term in base tokens.
        present: The terms that the pack has already.
        documents: The corpus, if there is one. The terms follow its way of writing accents.
        rows: How many ids have rows in the model. With it, an added token that the base has gets
            side rows under its old id, and without it is left out.
        may_add_none: Whether to accept a list that leaves nothing to add.

    Returns:
        The terms to add, each with its new forms alone, and an entry for every listed term.

    Raises:
        TermError: If the list is malformed, or leaves nothing to add.
    """
    # For each form that is taken: whose it is, and the outcome for a term that repeats it.
    taken = {key: (term.text, Outcome.IN_THE_PACK) for term in present for key in keys_of(term)}
    spelled, account = [], []
    for listed in as_in_running_text(clean_terms(terms), documents):
        term = base_encoder.spelled(listed, rows)
        new_forms = tuple(form for form in term.forms if key_of(term, form) not in taken)
        if new_forms:
            for form in new_forms:
                taken[key_of(term, form)] = term.text, Outcome.DUPLICATE
            spelled.append(replace(term, forms=new_forms))
            outcome = Outcome.ADDED if term.base_id is None else Outcome.OLD_ID
            account.append(AccountEntry(term.text, outcome))
        elif term.forms:
            owner, outcome = taken[keys_of(term)[0]]
            account.append(AccountEntry(term.text, outcome, f"as {owner}"))
        elif term.base_id is not None or len(base_encoder.known_ids(term.text)) == 1:
            account.append(AccountEntry(term.text, Outcome.ONE_TOKEN))
        else:
            detail = "it holds a special token, or only characters that the base drops"
            account.append(AccountEntry(term.text, Outcome.UNSPELLABLE, detail))
    if not may_add_none:
        check_any_added(spelled, account)
    # New tokens come first, so that they get the ids that `add_tokens` would give them.
    return sorted(spelled, key=lambda term: term.base_id is not None), tuple(account)


def check_any_added(added: Sequence[Term], account: Sequence[AccountEntry]) -> None:
    """Raise `TermError`, with the reasons in `account`, if no term is to be added."""
    if not account:
        raise TermError("The list of terms is empty. Give at least one.")
    if not added:
        reasons = "; ".join(tally(account))
        raise TermError(f"None of the terms needs a new token ({reasons}). List others.")


def with_outcome(
    account: Iterable[AccountEntry], texts: Container[str], outcome: Outcome
) -> tuple[AccountEntry, ...]:
    """Give `outcome` to the added terms among `texts`. Any earlier caveat becomes the detail."""
    return tuple(
        AccountEntry(entry.term, outcome, _CAVEATS[entry.outcome])
        if entry.term in texts and entry.outcome in _CAVEATS
        else entry
        for entry in account
    )


def tally(account: Iterable[AccountEntry]) -> list[str]:
    """Return a line that counts each outcome, with examples for all but the plain `ADDED`."""
    texts_by_outcome = defaultdict(list)
    for entry in account:
        texts_by_outcome[entry.outcome].append(entry.term)
    lines = []
    for outcome in Outcome:
        texts = texts_by_outcome[outcome]
        if texts:
            examples = "" if outcome is Outcome.ADDED else f" ({_examples(texts)})"
            lines.append(f"{len(texts):,} {outcome}{examples}")
    return lines


def warn_of_surprises(account: Iterable[AccountEntry]) -> None:
    """Log one warning about the terms that were left out, or added with a caveat."""
    lines = tally(entry for entry in account if entry.outcome is not Outcome.ADDED)
    if lines:
        logger.warning(
            "Of the listed terms: %s. --account FILE (pack.account) lists them.", "; ".join(lines)
        )


def _examples(texts: Sequence[str]) -> str:
    shown = ", ".join(map(repr, texts[:_EXAMPLES_SHOWN]))
    return f"{shown}, ..." if len(texts) > _EXAMPLES_SHOWN else shown
