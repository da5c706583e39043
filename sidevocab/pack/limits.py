"""What a stranger's pack must keep to. Each check raises ValueError or TermError."""

import io
from collections.abc import Sequence
from itertools import accumulate, islice
from pathlib import Path

from sidevocab.pack.manifest import MANIFEST, TERMS, WEIGHTS, Manifest
from sidevocab.pack.part import Part
from sidevocab.terms import INNER, MAX_TERM_CHARACTERS, MAX_TERMS, Form, Term, check_text

MAX_BYTES = {MANIFEST: 4_000_000, TERMS: 64_000_000, WEIGHTS: 500_000_000}
MAX_VALUES = 500_000_000
MAX_PARTS = 64

_MAX_LINE_BYTES = 64_000
_MAX_FORMS = 4
_MAX_PIECES = 4 * MAX_TERM_CHARACTERS + 1  # A token for each byte, and a space.


def read(folder: Path, name: str) -> bytes:
    path, folder = (folder / name).resolve(), folder.resolve()
    # The Hub's cache is the one place where a pack's files are links.
    repositories = [each for each in folder.parents if each.name.startswith("models--")]
    is_cached = any(path.is_relative_to(each.parent) for each in repositories[:1])
    if path.parent != folder and not is_cached:
        raise ValueError("it is a link to a file outside the pack")
    if path.stat().st_size > MAX_BYTES[name] or not path.is_file():
        raise ValueError(f"it must be a file of at most {MAX_BYTES[name]:,} bytes")
    return path.read_bytes()


def term_lines(data: bytes) -> list[bytes]:
    lines = list(islice(filter(bytes.strip, io.BytesIO(data)), MAX_TERMS + 1))
    if not 0 < len(lines) <= MAX_TERMS or max(map(len, lines)) > _MAX_LINE_BYTES:
        raise ValueError(
            f"it must have 1 to {MAX_TERMS:,} lines, of {_MAX_LINE_BYTES:,} bytes each"
        )
    return lines


def check_terms(terms: Sequence[Term], manifest: Manifest) -> None:
    for term in terms:
        if not 0 < len(term.forms) <= _MAX_FORMS:
            raise ValueError(f"a term must have 1 to {_MAX_FORMS} forms")
        if term.text or term != term.erased():
            check_text(term.text)
            if not all(_fits(form, manifest.base.vocabulary_size) for form in term.forms):
                raise ValueError(f"the base can't spell {term.text!r} as it is listed")
    if not _has_history(terms, manifest):
        raise ValueError("its terms aren't those that the pack's versions record")


def check_indices(part: Part) -> None:
    """These two tensors set the sizes of others."""
    for name, most in (("seed_shares", 1), ("clusters", len(part.terms))):
        tensor = part.stored.get(name)
        if tensor is not None and not ((tensor >= 0) & (tensor <= most)).all():
            raise ValueError(f"the tensor {name!r} is out of range")


def _fits(form: Form, vocabulary_size: int) -> bool:
    return 0 < len(form) <= _MAX_PIECES and all(
        len(piece.removeprefix(INNER)) == 1
        if isinstance(piece, str)
        else 0 <= piece < vocabulary_size
        for piece in form
    )


def _has_history(terms: Sequence[Term], manifest: Manifest) -> bool:
    first_ids = list(accumulate((len(term.forms) for term in terms), initial=0))
    count, removed = 0, set[int]()
    for version in manifest.versions:
        start, stop = version.terms
        if version.change == "added":
            if not count == start < stop <= len(terms):
                return False
            count = stop
        elif version.table or version.training or not 0 <= start <= stop <= count:
            return False
        if version.ids != (first_ids[start], first_ids[stop]):
            return False
        removed.update(version.removed)
    return (
        count == len(terms)
        and manifest.versions[0].table is not None
        and sum(each.table is not None for each in manifest.versions) <= MAX_PARTS
        and removed == {index for index, term in enumerate(terms) if term.removed}
    )
