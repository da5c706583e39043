"""Terms, and the runs of base tokens that spell them."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sidevocab.errors import SideVocabError

MAX_TERMS = 200_000
MAX_TERM_CHARACTERS = 200

Piece = int | str
"""A base token id, or one character that the base turns into its unknown token."""

Form = tuple[Piece, ...]
"""One way in which the base spells a term, such as with or without a leading space."""


@dataclass(frozen=True)
class Term:
    """A word or phrase that becomes one token.

    A `control` term, such as `[TRADE]`, matches wherever its text occurs and is dropped by
    `skip_special_tokens`. The pack fills in the rest: the `forms`, each of which gets one side id,
    and the term's `uses` and `tokens_saved` in the training text.
    """

    text: str
    control: bool = False
    forms: tuple[Form, ...] = ()
    uses: int = 0
    tokens_saved: int = 0


def clean_terms(terms: Iterable[str | Term]) -> list[Term]:
    """Strip and check the terms that a user listed."""
    if isinstance(terms, str) or not isinstance(terms, Iterable):
        raise SideVocabError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    cleaned: list[Term] = []
    for entry in terms:
        term = Term(entry) if isinstance(entry, str) else entry
        if not isinstance(term, Term):
            raise SideVocabError(f"A term must be a string or a sidevocab.Term, not {entry!r}.")
        text = term.text.strip()
        if not 0 < len(text) <= MAX_TERM_CHARACTERS:
            raise SideVocabError(
                f"A term must have 1 to {MAX_TERM_CHARACTERS} characters, but {text[:40]!r} "
                f"has {len(text)}. Change or remove it."
            )
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
            raise SideVocabError(
                f"The term {text!r} holds a tab, line break or other unprintable character. "
                "List each term alone, as plain text."
            )
        cleaned.append(Term(text, term.control))
        if len(cleaned) > MAX_TERMS:
            raise SideVocabError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    return cleaned


def read_terms(path: Path) -> list[Term]:
    """Read a UTF-8 file with one term on each line."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
        raise SideVocabError(f"{path} isn't plain text. Save it as .txt, with one term a line.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise SideVocabError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise SideVocabError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from error
    if terms := clean_terms(line for line in lines if line.strip()):
        return terms
    raise SideVocabError(f"{path} is empty. List one term on each line.")
