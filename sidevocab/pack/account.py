"""Tokenizing the terms that a user listed, with an account of which were added and why not."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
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


class Outcome(StrEnum):
    """What happened to a listed term. Each value is the phrase that is shown to the user.

    Attributes:
        ADDED: It got side ids.
        NEVER_FOUND: It got side ids, but doesn't occur in the corpus.
        NO_TEXT: It got side ids, but `tokens` was too low to train it on synthetic text of its own.
        BLOCKED: It got side ids, but seldom matches in the corpus, where a base token usually
            spans its start or its end.
        MOSTLY_ONE_TOKEN: It got a side id for a rarer spelling, such as without a space before it.
            In most places in the corpus, it is one base token.
        CUT: It got side ids for the first 124 tokens of its meaning, which is longer.
        OLD_ID: It is a token of the base. It keeps its id, and got trainable embeddings.
        ONE_TOKEN: It was left out, because the base already has one token for it.
        NO_MEANING: It was left out, because it has no definition or full form, and wasn't merged.
        HARMFUL: It was left out, because as one token it would raise the loss over the limit.
        DUPLICATE: It was left out, because it has the same subwords as an earlier listed term.
        IN_THE_PACK: It was left out, because the pack that is being extended has it.
        UNSPELLABLE: It was left out, because it contains a special token, or only characters that
            the base tokenizer drops.
    """

    ADDED = "added"
    NEVER_FOUND = "added, but never found in the corpus"
    NO_TEXT = "added, but --tokens was too low to train it on synthetic text"
    BLOCKED = "added, but a base token usually spans its start or end"
    MOSTLY_ONE_TOKEN = "added, but usually one token already"
    CUT = "added, but its meaning was truncated"
    OLD_ID = "added under its existing token id"
    ONE_TOKEN = "left out: already one token"
    NO_MEANING = "left out: no definition or full form, and not merged (see --merge-terms)"
    HARMFUL = "left out: as one token it raises the loss too much"
    DUPLICATE = "left out: a duplicate after normalising"
    IN_THE_PACK = "left out: already in the pack"
    UNSPELLABLE = "left out: the base tokenizer can't encode it"


# The outcomes of a new token, which a later step of a build may still change.
_PROVISIONAL = (
    Outcome.ADDED,
    Outcome.NEVER_FOUND,
    Outcome.NO_TEXT,
    Outcome.BLOCKED,
    Outcome.MOSTLY_ONE_TOKEN,
)


class AccountEntry(NamedTuple):
    """One line of `Pack.account`.

    Attributes:
        term: The text of the listed term.
        outcome: What happened to it.
        detail: Any further explanation, such as the term that it duplicates.
    """

    term: str
    outcome: Outcome
    detail: str = ""


def spell_listed(
    terms: Terms,
    base_encoder: BaseEncoder,
    present: Sequence[Term] = (),
    documents: Sequence[str] = (),
    token_count: int | None = None,
    *,
    may_add_none: bool = False,
) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    """Tokenize listed terms, and leave out those that need no new side id.

    Args:
        terms: The list, as the user gave it.
        base_encoder: Splits a term into subwords.
        present: The terms that the pack has already.
        documents: The corpus, if there is one. The terms take its Unicode form of accents.
        token_count: How many ids the model embeds. With it, an added token that the base has
            gets side embeddings under its existing id, and without it is left out.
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
        term = base_encoder.spelled(listed, token_count)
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
            detail = "it holds a special token, or only characters that the tokenizer drops"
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
        AccountEntry(entry.term, outcome, entry.outcome.partition(", but ")[2])
        if entry.term in texts and entry.outcome in _PROVISIONAL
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
            examples = "" if outcome is Outcome.ADDED else f" ({listing(texts)})"
            lines.append(f"{len(texts):,} {outcome}{examples}")
    return lines


def warn_of_surprises(account: Iterable[AccountEntry]) -> None:
    """Log one warning about the terms that were left out, or added with a caveat."""
    lines = tally(entry for entry in account if entry.outcome is not Outcome.ADDED)
    if lines:
        logger.warning(
            "Of the listed terms: %s. --account FILE (pack.account) lists them.", "; ".join(lines)
        )


def listing(
    texts: Sequence[str], count: int = _EXAMPLES_SHOWN, quote: Callable[[str], str] = repr
) -> str:
    """Return the first `count` texts for a message, as in "'a', 'b' and 3 more"."""
    shown = ", ".join(map(quote, texts[:count]))
    return f"{shown} and {len(texts) - count:,} more" if len(texts) > count else shown
