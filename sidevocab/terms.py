"""Terms, and the runs of base tokens that spell them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from sidevocab.errors import TermError

MAX_TERMS = 200_000
MAX_TERM_CHARACTERS = 200
MAX_SIMILAR = 32

Piece = int | str
"""A base token id, or one character that the base turns into its unknown token.

After `INNER`, the character is one in the middle of a word, which WordPiece writes differently.
"""

INNER = "##"

Form = tuple[Piece, ...]
"""One way in which the base spells a term, such as with or without a leading space."""


@dataclass(frozen=True)
class Term:
    """A word or phrase that becomes one token.

    >>> Term("AF", full_form="atrial fibrillation", similar={"arrhythmia": 2, "flutter": 1})

    A `control` term, such as `[TRADE]`, matches wherever its text occurs and is dropped by
    `skip_special_tokens`. A `definition`, `similar` words and a `full_form` give a term's row its
    start, and a higher `frequency` puts it first in training.

    The pack fills in the rest: the `forms`, each of which gets one side id, and the term's `uses`
    and `tokens_saved` in the training text. A letter that the base lacks `is_letter`, and matches
    inside words too. A `removed` term holds its ids, but is never used.
    """

    text: str
    control: bool = False
    definition: str = ""
    similar: tuple[tuple[str, float], ...] = ()
    full_form: str = ""
    frequency: float | None = None
    forms: tuple[Form, ...] = ()
    uses: int = 0
    tokens_saved: int = 0
    is_letter: bool = False
    removed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.similar, tuple) or self.similar:
            object.__setattr__(
                self, "similar", _weighted(() if self.similar is None else self.similar)
            )

    @property
    def related(self) -> tuple[tuple[str, float], ...]:
        """The words that the term should be near, with their weights."""
        return (*self.similar, *([(self.full_form, 1.0)] if self.full_form else []))

    def erased(self) -> "Term":
        """Nothing of the term but its count of ids."""
        return Term("", forms=((),) * len(self.forms), removed=True)


def has_unknown(form: Form) -> bool:
    return any(isinstance(piece, str) for piece in form)


def by_importance(terms: Iterable[Term]) -> list[Term]:
    return sorted(terms, key=lambda term: -(term.frequency or 0))


def count_forms(terms: Iterable[Term]) -> int:
    return sum(len(term.forms) for term in terms)


def checked(term: Term) -> Term:
    """A term as a user gave it, stripped, and without what a pack fills in."""
    texts = [term.text, term.definition, term.full_form]
    if not all(isinstance(text, str) for text in texts):
        raise TermError(f"A term, its definition and its full form are text, unlike {texts}.")
    text = re.sub("[ \u00a0\u202f\u3000]+", " ", term.text.replace("\ufeff", "").strip())
    term = replace(term, definition=_tidy(term.definition), full_form=_tidy(term.full_form))
    for each in (text, *(word for word, _ in term.related)):
        check_text(each)
    if term.frequency is not None and not _is_amount(term.frequency):
        raise TermError(f"The frequency of {text!r} must be a number, and not negative.")
    if len(term.similar) > MAX_SIMILAR:
        raise TermError(f"{text!r} has over {MAX_SIMILAR} similar words. Keep the best.")
    frequency = None if term.frequency is None else float(term.frequency)
    return Term(text, bool(term.control), term.definition, term.similar, term.full_form, frequency)


def check_text(text: str) -> None:
    if not 0 < len(text) <= MAX_TERM_CHARACTERS:
        raise TermError(
            f"A term must have 1 to {MAX_TERM_CHARACTERS} characters, but {text[:40]!r} "
            f"has {len(text)}. Change or remove it."
        )
    if not text.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs") for c in text):
        raise TermError(
            f"The term {text!r} holds a tab, line break or other unprintable character. "
            "List each term alone, as plain text."
        )


def _weighted(words: Any) -> tuple[tuple[str, float], ...]:
    """From a word, a list of words or of pairs, or a mapping from words to weights."""
    entries = words.items() if isinstance(words, Mapping) else words
    try:
        listed = [entries] if isinstance(entries, str) else entries
        pairs = [(each, 1.0) if isinstance(each, str) else tuple(each) for each in listed]
        if all(isinstance(word, str) and _is_amount(weight) for word, weight in pairs):
            return tuple((_tidy(word), float(weight)) for word, weight in pairs if weight)
    except (TypeError, ValueError):
        pass
    raise TermError(
        f"Give similar words as a list, or as a mapping to positive weights, not as {words!r:.60}."
    )


def _tidy(text: str) -> str:
    return " ".join(text.split())


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf
