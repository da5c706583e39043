"""Terms as people bring them: files of several kinds, and Python values."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from tokenizers import AddedToken

from sidevocab.errors import TermError
from sidevocab.files import kind_of, open_text, user_path
from sidevocab.readers.corpus import DataFrame
from sidevocab.readers.spelling import visible
from sidevocab.readers.spreadsheets import TableError, column_index, same_name, unquoted
from sidevocab.readers.term_fields import SENSE_SEPARATOR, Column, Entry, by_field, term_of
from sidevocab.readers.term_lines import MARKER, line_entries
from sidevocab.readers.term_markdown import markdown_entries
from sidevocab.readers.term_records import entries_of, json_entries, json_lines_entries
from sidevocab.readers.term_tables import csv_entries, workbook_entries
from sidevocab.terms import MAX_SIMILAR, MAX_TERM_CHARACTERS, MAX_TERMS, Term, checked

MAX_FILE_CHARACTERS = 200_000_000
_MAX_LINES = 5 * MAX_TERMS  # Not every line is a term.

_MARKDOWN_TABLE = re.compile(r"(?m)^\|? *:?-+:? *\|[-|: ]*$")
_READERS: dict[str, Callable[[str, Path, Column], Iterable[Entry]]] = {
    ".txt": line_entries,
    ".dict": line_entries,
    ".vocab": line_entries,
    ".csv": csv_entries,
    ".tsv": csv_entries,
    ".md": markdown_entries,
    ".markdown": markdown_entries,
    ".json": json_entries,
    ".jsonl": json_lines_entries,
    ".ndjson": json_lines_entries,
}

Terms: TypeAlias = (
    Iterable[str | Term | AddedToken | Mapping[str, object] | Sequence[object]]
    | Mapping[str, object]
    | DataFrame
    | os.PathLike[str]
)
"""A list of terms, in any of these shapes.

- Strings, `Term`s, records such as `{"term": "AF", "definition": "..."}`, or pairs of a term and
  its definition, frequency, similar words or record.
- A mapping from each term to the second half of such a pair.
- transformers' `AddedToken`s, or the mapping that `add_special_tokens` takes.
- A table, as a data frame or as a mapping from column names to lists.
- The `pathlib.Path` of a file that `read_terms` reads. A bare `str` is refused.
"""


def read_terms(
    path: str | os.PathLike[str],
    *,
    column: str | int | None = None,
    encoding: str = "utf-8",
    anywhere: bool = False,
) -> list[Term]:
    """Read a list, a CSV, TSV or Excel table, Markdown, JSON, or another tool's vocabulary.

    The column that is read and anything that is skipped are logged as warnings.

    >>> read_terms("glossary.csv")[0]
    Term(text='AF', full_form='atrial fibrillation', ...)

    Args:
        path: The file, whose suffix tells its format. A table's header can name the columns
            "term", "definition", "similar", "full form", "frequency", "control" and "anywhere".
        column: The column with the terms: its name, or its number from 1 if there is no header.
            In JSON, the key of each record's term, or of the list.
        encoding: The file's encoding.
        anywhere: Whether terms match inside words too, unless the file says otherwise for one.

    Returns:
        The terms in the order of the file, with tidy white space, composed accents and no stray
        invisible characters. A term that is listed with several meanings comes once, with them
        joined by "; or ". Other duplicates are kept.

    Raises:
        TermError: If the file is empty, ambiguous, too large or of another format, or a term can't
            be used. The message names the line where it can.
        FileError: If the file can't be opened, or isn't in this encoding.
    """
    path = user_path(path)
    try:
        terms = _checked_terms(_entries_in(path, column, encoding))
    except (TermError, TableError) as error:
        raise TermError(f"{path}: {error}") from error
    if not terms:
        raise TermError(f"{path} is empty. List one term on each line.")
    terms = [
        term if term.is_added_token else replace(term, text=visible(term.text) or term.text)
        for term in terms
    ]
    if anywhere:
        return [replace(term, anywhere=term.anywhere is not False) for term in terms]
    return terms


def clean_terms(terms: Terms) -> list[Term]:
    """Return any shape of `Terms` as checked `Term`s, or raise a `TermError` that says where."""
    if isinstance(terms, os.PathLike):
        return read_terms(terms)
    return _checked_terms(entries_of(terms))


def _checked_terms(entries: Iterable[Entry]) -> list[Term]:
    terms = []
    for place, entry in islice(entries, MAX_TERMS + 1):
        try:
            terms.append(checked(term_of(entry)))
        except TermError as error:
            raise TermError(f"{place}: {error}") from error
    if len(terms) > MAX_TERMS:
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    keys = [
        (term.text if term.is_added_token else visible(term.text), term.control, term.anywhere)
        for term in terms
    ]
    # Each term with a meaning takes in its repeats. The others are left for the account to name.
    defined = {
        key for key, term in zip(keys, terms, strict=True) if term.definition or term.full_form
    }
    groups: dict[object, list[Term]] = {}
    for at, (key, term) in enumerate(zip(keys, terms, strict=True)):
        groups.setdefault(key if key in defined else at, []).append(term)
    return [with_all_senses(group) for group in groups.values()]


def with_all_senses(terms: Sequence[Term]) -> Term:
    """Return the first of several listings of one term, with the meanings of them all."""
    if len(terms) == 1:
        return terms[0]
    definition = _senses(term.definition for term in terms)
    full_form = _senses(term.full_form for term in terms)
    if len(full_form) > MAX_TERM_CHARACTERS:  # A definition has no limit.
        pairs = (filter(None, (term.full_form, term.definition)) for term in terms)
        definition, full_form = _senses(map(": ".join, pairs)), ""
    similar = dict(pair for term in terms for pair in term.similar)
    return replace(
        terms[0],
        definition=definition,
        full_form=full_form,
        similar=tuple(similar.items())[:MAX_SIMILAR],
        frequency=max((term.frequency for term in terms), key=lambda value: value or 0),
    )


def _senses(texts: Iterable[str]) -> str:
    senses = (sense for text in texts if text for sense in text.split(SENSE_SEPARATOR))
    return SENSE_SEPARATOR.join(dict.fromkeys(senses))


def _entries_in(path: Path, column: Column, encoding: str) -> Iterable[Entry]:
    kind = kind_of(path) or ".txt"  # A pipe has no suffix.
    if kind == ".xlsx":
        return workbook_entries(path, column)
    if kind not in _READERS:
        raise TermError(
            f"Can't read terms from a {kind} file. Save them as .txt with one term a line, or as "
            "CSV UTF-8 with the header 'term,definition'. Markdown, JSON and .xlsx are read too."
        )
    with open_text(path, encoding) as stream:
        text = stream.read(MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS or (kind != ".json" and text.count("\n") > _MAX_LINES):
        raise TermError(f"It is too large: a pack holds at most {MAX_TERMS:,} terms. Split it.")
    if kind == ".txt":
        kind = _kind_of_text(text, column)
    return _READERS[kind](text, path, column) if text.strip() else []


def _kind_of_text(text: str, column: Column) -> str:
    """Return the suffix of a `.txt` file's layout: tabs or a header make it a table."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if _MARKDOWN_TABLE.search(text):
        return ".md"
    if column is not None and column_index(column) != 0:
        return ".tsv"
    if any("\t" in line and (column or not MARKER.match(line)) for line in lines):
        return ".tsv"
    names = [*map(unquoted, re.split("[,;]", lines[0][:2000]))] if lines else []
    is_header = len(by_field(names)) > 1 or (names[1:] and same_name(names[0], "term"))
    return ".csv" if is_header and re.search("[,;]", lines[:2][-1]) else ".txt"
