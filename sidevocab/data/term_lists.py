"""Terms as people bring them: files of several kinds, and Python values."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from sidevocab.data.corpus import DataFrame
from sidevocab.data.term_fields import by_field, field_named, term_of
from sidevocab.data.term_tables import records_in
from sidevocab.errors import TermError
from sidevocab.files import kind_of, open_text
from sidevocab.terms import MAX_TERMS, Term, checked

MAX_FILE_CHARACTERS = 200_000_000

_OTHER_FORMATS = ".xlsx", ".xls", ".ods", ".numbers", ".docx", ".pdf", ".parquet", ".obo", ".xml"

Terms: TypeAlias = (
    Iterable[str | Term | Mapping[str, object] | Sequence[object]]
    | Mapping[str, object]
    | DataFrame
    | os.PathLike[str]
)
"""A list of terms, in any of these shapes.

- Strings, `Term`s, records such as `{"term": "AF", "definition": "..."}`, or pairs of a term and
  its definition, frequency, similar words or record.
- A mapping from each term to the second half of such a pair.
- A table, as a data frame or as a mapping from column names to lists.
- The `pathlib.Path` of a file that `read_terms` reads. A bare `str` is refused.
"""


def read_terms(
    path: str | os.PathLike[str], *, column: str | int | None = None, encoding: str = "utf-8"
) -> list[Term]:
    """Read one term a line, CSV or TSV with or without a header, JSON, or JSON Lines.

    >>> read_terms("glossary.csv")[0]
    Term(text='AF', full_form='atrial fibrillation', ...)

    Args:
        path: The file. A table's header can name the columns "term", "definition", "similar",
            "full form", "frequency" and "control".
        column: The column with the terms: its name, or its number from 1 if there is no header.
        encoding: The file's encoding.

    Returns:
        The terms in the order of the file, with tidy white space. Duplicates are kept.

    Raises:
        TermError: If the file is empty, ambiguous, too large or of another format, or a term can't
            be used. The message names the line where it can.
        FileError: If the file can't be opened, or isn't in this encoding.
    """
    path = Path(path).expanduser()
    if kind_of(path) in _OTHER_FORMATS:
        raise TermError(f"Can't read terms from a {kind_of(path)} file. Save {path} as CSV UTF-8.")
    with open_text(path, encoding) as stream:
        text = stream.read(MAX_FILE_CHARACTERS + 1)
    try:
        if len(text) > MAX_FILE_CHARACTERS:
            raise TermError(f"It has over {MAX_FILE_CHARACTERS:,} characters. Split the list.")
        terms = _numbered(_entries_in(text, kind_of(path), column)) if text.strip() else []
    except TermError as error:
        raise TermError(f"{path}: {error}") from error
    if not terms:
        raise TermError(f"{path} is empty. List one term on each line.")
    return terms


def clean_terms(terms: Terms) -> list[Term]:
    """Return any shape of `Terms` as checked `Term`s, or raise a `TermError` that says where."""
    if isinstance(terms, os.PathLike):
        return read_terms(terms)
    return _numbered(_entries_of(terms))


def _numbered(entries: Iterable[tuple[str, Any]]) -> list[Term]:
    terms = []
    for place, entry in islice(entries, MAX_TERMS + 1):
        try:
            terms.append(checked(term_of(entry)))
        except TermError as error:
            raise TermError(f"{place}: {error}") from error
    if len(terms) > MAX_TERMS:
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    return terms


def _entries_of(terms: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(terms, DataFrame):  # Iterating over it would give its column names.
        terms = terms.to_dict("records")
    if isinstance(terms, Mapping):
        terms = _listed_in(terms)
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise TermError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    return ((f"Term {number}", entry) for number, entry in enumerate(terms, 1))


def _listed_in(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    """Return the entries of a table by columns, one record, a list under a key, or a glossary."""
    lists = {key: value for key, value in mapping.items() if isinstance(value, list)}
    names_fields = all(map(field_named, mapping)) and "text" in by_field(list(mapping))
    if names_fields and len(lists) == len(mapping) and len(set(map(len, lists.values()))) == 1:
        rows = zip(*lists.values(), strict=True)
        return (row[0] if len(row) == 1 else dict(zip(lists, row, strict=True)) for row in rows)
    if names_fields and isinstance(mapping.get("term"), str) and len(mapping) > 1:
        return [mapping]
    for key, entries in lists.items():
        is_records = any(isinstance(entry, Mapping) for entry in entries)
        if is_records or (len(lists) == 1 and str(key).casefold() in ("terms", "glossary")):
            return entries
    return mapping.items()


def _entries_in(text: str, kind: str, column: str | int | None) -> Iterable[tuple[str, Any]]:
    if kind == ".json" or (kind == ".jsonl" and re.match(r"\s*\[\s*(\{|$)", text)):
        return _entries_of(_parsed(text, 1))
    if kind in (".jsonl", ".ndjson"):
        lines = (entry for entry in enumerate(text.split("\n"), 1) if entry[1].strip())
        return ((f"Line {number}", _parsed(line, number)) for number, line in lines)
    return ((f"Line {number}", record) for number, record in records_in(text, kind, column))


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise TermError(f"Line {line} isn't JSON ({getattr(error, 'msg', 'too deep')}).") from error
