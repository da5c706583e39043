"""Erasing removed terms from a pack, with what other terms hold of them."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from sidevocab.pack import card_edits
from sidevocab.pack.history import Contents
from sidevocab.pack.part import Part
from sidevocab.terms import Term

logger = logging.getLogger(__name__)

_SHORT_WORD = re.compile("[a-z0-9]{1,3}")
_TERMS_SHOWN = 5


class _Texts:
    """Finds any of some texts inside another, whatever the case and the form of its accents."""

    def __init__(self, texts: Iterable[str]) -> None:
        folded = set(map(_fold, texts)) - {""}
        # "AF" is no part of "caffeine", so short ones must be whole words.
        self._words = set(filter(_SHORT_WORD.fullmatch, folded))
        self._substrings = folded - self._words
        self._lengths = set(map(len, self._substrings))

    def occur_in(self, text: str) -> bool:
        text = _fold(text)
        return not self._words.isdisjoint(re.findall("[a-z0-9]+", text)) or any(
            text[start : start + length] in self._substrings
            for length in self._lengths
            for start in range(len(text) - length + 1)
        )


def erased(old: Contents) -> Contents:
    """Erase each removed term, and every related word that holds its text."""
    in_use = [term for term in old.terms if not term.removed]
    gone = {term.text for term in old.terms if term.removed} - {term.text for term in in_use}
    texts = _Texts(gone)
    parts = tuple(_without_mentions(part.with_removed_erased(), texts) for part in old.parts)
    new = old._replace(parts=parts)

    changed = [
        after.text
        for before, after in zip(old.terms, new.terms, strict=True)
        if after.text and after != before
    ]
    if changed:
        logger.warning(
            "Terms that named an erased one lost those related words, and any seed row: %s. "
            "Evaluate the pack again.",
            _listing(changed),
        )
    holders = [term.text for term in in_use if texts.occur_in(f"{term.text}\n{term.gloss}")]
    if holders:
        logger.warning("Terms in use still hold an erased one's text: %s.", _listing(holders))
    if old.card and any(map(texts.occur_in, card_edits.own_lines(old.card.text))):
        logger.warning("What was written by hand in README.md still holds an erased term's text.")
    return new


def erased_state(part: Part, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the unrounded state dict of a part, less the rows that `erased` took from `part`."""
    on_cpu = {name: tensor.cpu() for name, tensor in state.items()}
    kept = dict(replace(part, stored=on_cpu).with_removed_erased().stored)
    kept["seeds"] = kept["seeds"].where(part.stored["seeds"].any(1, keepdim=True), 0)
    kept["seed_shares"] = part.stored["seed_shares"].clone()
    return kept


def _without_mentions(part: Part, texts: _Texts) -> Part:
    terms = tuple(_without_related(term, texts) for term in part.terms)
    changed = [index for index, term in enumerate(terms) if term != part.terms[index]]
    # A seed is a mean of the related words' embeddings, from which their tokens can be read.
    return replace(part, terms=terms).without_seeds(changed) if changed else part


def _without_related(term: Term, texts: _Texts) -> Term:
    if term.meaning or not term.related:  # Its meaning is what the term is there for.
        return term
    return replace(
        term,
        similar=tuple(pair for pair in term.similar if not texts.occur_in(pair[0])),
        full_form="" if texts.occur_in(term.full_form) else term.full_form,
    )


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _listing(texts: list[str]) -> str:
    rest = len(texts) - _TERMS_SHOWN
    return ", ".join(map(repr, texts[:_TERMS_SHOWN])) + (f" and {rest:,} more" if rest > 0 else "")
