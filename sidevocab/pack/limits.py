"""The limits that make an untrusted pack safe to open.

Each check raises `ValueError` with a clause, which `io.from_folder` puts into its message.
"""

import io
from collections.abc import Sequence
from itertools import accumulate, islice
from pathlib import Path

from sidevocab.errors import TermError
from sidevocab.pack.manifest import CARD, MANIFEST, TERMS, WEIGHTS, Manifest
from sidevocab.pack.part import Part
from sidevocab.terms import (
    INNER,
    MAX_MEANING_TOKENS,
    MAX_TERM_CHARACTERS,
    MAX_TERMS,
    Form,
    Term,
    check_text,
)

MAX_BYTES = {MANIFEST: 4_000_000, TERMS: 64_000_000, WEIGHTS: 500_000_000, CARD: 4_000_000}
MAX_VALUES = 500_000_000
MAX_PARTS = 64

_MAX_LINE_BYTES = 64_000
_MAX_FORMS = 4
_MAX_SPELLINGS = 8  # Of a term with a meaning: either number, initial and form of accents.
_MAX_PIECES = 4 * MAX_TERM_CHARACTERS + 1  # A token for each byte, and a space.


def read(folder: Path, name: str) -> bytes:
    """Read one of a pack's files, unless it is too large or links to a file elsewhere."""
    path, folder = (folder / name).resolve(), folder.resolve()
    if path.parent != folder and not _in_same_hub_cache(path, folder):
        raise ValueError("it is a link to a file outside the pack")
    if path.stat().st_size > MAX_BYTES[name] or not path.is_file():
        raise ValueError(f"it must be a file of at most {MAX_BYTES[name]:,} bytes")
    return path.read_bytes()


def term_lines(data: bytes) -> list[bytes]:
    """Split terms.jsonl into its lines that aren't blank, and check their number and length."""
    not_blank = (line for line in io.BytesIO(data) if line.strip())
    lines = list(islice(not_blank, MAX_TERMS + 1))
    if len(lines) > MAX_TERMS or max(map(len, lines), default=0) > _MAX_LINE_BYTES:
        raise ValueError(
            f"it must have at most {MAX_TERMS:,} lines, of {_MAX_LINE_BYTES:,} bytes each"
        )
    return lines


def check_terms(terms: Sequence[Term], manifest: Manifest) -> None:
    """Check each term's text and forms, and that the versions account for all of the terms."""
    for term in terms:
        most = _MAX_FORMS * _MAX_SPELLINGS + len(term.meaning) if term.meaning else _MAX_FORMS
        if not max(1, len(term.meaning)) <= len(term.forms) <= most:
            raise ValueError(f"a term must have 1 to {most} forms, and one for each embedding")
        is_erased = not term.text and term == term.erased()
        if not is_erased:
            _check_text(term.text, bool(term.anywhere))
            if term.base_id is not None and not (term.is_added_token and len(term.forms) == 1):
                raise ValueError(f"{term.text!r} has a base id, but is no added token")
            spellings = tuple(filter(None, term.forms)) if term.meaning else term.forms
            if term.meaning and not _has_whole_meaning(term, spellings):
                raise ValueError(f"the meaning of {term.text!r} doesn't fit its ids")
            size = manifest.base.vocabulary_size
            if not all(_is_valid(form, size) for form in spellings + term.meaning):
                raise ValueError(f"the base can't spell {term.text!r} as it is listed")
    if not _matches_versions(terms, manifest):
        raise ValueError("its terms aren't those that the pack's versions record")


def check_indices(part: Part) -> None:
    """Check what sets the sizes of a part's tensors: its kind of terms, and two of the tensors."""
    if any(bool(term.meaning) != part.teaches for term in part.terms):
        raise ValueError("only some terms of a part have a meaning")
    for name, highest in (("seed_shares", 1), ("clusters", len(part.terms))):
        tensor = part.stored.get(name)
        if tensor is not None and not ((tensor >= 0) & (tensor <= highest)).all():
            raise ValueError(f"the tensor {name!r} is out of range")


def _in_same_hub_cache(path: Path, folder: Path) -> bool:
    """The Hub's cache is the one place where a pack's files are links."""
    for parent in folder.parents:
        if parent.name.startswith("models--"):
            return path.is_relative_to(parent.parent)
    return False


def _check_text(text: str, anywhere: bool) -> None:
    """Apply the rule for listed terms, without its advice, which is for the author of a list."""
    if not 0 < len(text) <= MAX_TERM_CHARACTERS:
        raise ValueError(
            f"A term must have 1 to {MAX_TERM_CHARACTERS} characters, but {text[:40]!r} "
            f"has {len(text)}"
        )
    try:
        check_text(text, anywhere=anywhere)
    except TermError as error:
        raise ValueError(
            f"The term {text!r} holds a tab, line break or other unprintable character"
        ) from error


def _has_whole_meaning(term: Term, spellings: tuple[Form, ...]) -> bool:
    followers = ((),) * (len(term.meaning) - bool(spellings))
    is_short = sum(map(len, term.meaning)) <= MAX_MEANING_TOKENS
    is_word = bool(term.gloss) and not term.is_added_token
    return is_word and is_short and term.forms == spellings + followers


def _is_valid(form: Form, vocabulary_size: int) -> bool:
    if not 0 < len(form) <= _MAX_PIECES:
        return False
    return all(
        len(piece.removeprefix(INNER)) == 1
        if isinstance(piece, str)
        else 0 <= piece < vocabulary_size
        for piece in form
    )


def _matches_versions(terms: Sequence[Term], manifest: Manifest) -> bool:
    """Replay the versions, and return whether they give exactly these terms, ids and removals."""
    first_ids = list(accumulate((len(term.forms) for term in terms), initial=0))
    term_count = 0
    removed: set[int] = set()
    for version in manifest.versions:
        start, stop = version.terms
        if version.change == "added":
            if start != term_count or not start < stop <= len(terms):
                return False
            term_count = stop
        elif (
            version.table
            or version.training
            or version.meanings
            or not 0 <= start <= stop <= term_count
        ):
            return False
        if version.ids != (first_ids[start], first_ids[stop]):
            return False
        removed.update(version.removed)
    part_count = sum(version.table is not None for version in manifest.versions)
    return (
        term_count == len(terms)
        and next((v.table for v in manifest.versions if v.change == "added"), manifest.drafting)
        is not None
        and sum(version.drafting is not None for version in manifest.versions) <= 1
        and part_count <= MAX_PARTS
        and removed == {index for index, term in enumerate(terms) if term.removed}
    )
