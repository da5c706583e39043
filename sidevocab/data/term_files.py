"""The entries of a term file that isn't JSON, by the rules of its kind."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from sidevocab.data.spelling import visible
from sidevocab.data.spreadsheets import (
    HEADER_ROWS,
    QuoteError,
    Row,
    csv_rows,
    delimiter_of,
    same_name,
    sheet_rows,
    unquoted,
)
from sidevocab.data.term_fields import Entry, by_field
from sidevocab.data.term_markup import markdown_table, without_markup
from sidevocab.data.term_tables import table_entries
from sidevocab.data.vocabularies import vocabulary_entries
from sidevocab.errors import TermError
from sidevocab.files import kind_of
from sidevocab.terms import MAX_TERMS

_MAX_LINES = 5 * MAX_TERMS  # Not every line is a term.
_LINES_SAMPLED = 200
# As in 1,2-dichloroethane and N,N-dimethylformamide, which a CSV that was typed leaves unquoted.
_LOCANTS = re.compile(r"^(?:(?:\d{1,2}|[NOS])'?,){1,12}(?:\d{1,2}|[NOS])'?-[^\W\d][^,\n]*", re.M)
_CODE_FENCE = re.compile(r"\A```\w*$|^```(?=\s*\Z)", re.M)
_LEFTOVER_MARK = re.compile(
    r"^(?:\d+(?:\.\d+)+|(?:[a-z]|[ivx]{2,5}|[IVX]{2,5})[.)]|>) |\w[,;，；、]$"
)
_JSON_START = re.compile(r'[\[{]\s*(?:["{]|$)')
_ONE_LINE_LIST = re.compile(_JSON_START.pattern + r"|(?:[^,;，；、]+(?:[,;] |[，；、])){2}")
_DEFINITION_MARK = re.compile(r"\S(?:: | [-–—=] |：)\S")

Line = TypeVar("Line")


def sheet_entries(path: Path, column: str | int | None) -> Iterable[Entry]:
    """Return the entries of an Excel workbook. Raise `TermError` if it is ambiguous."""

    def is_header(cells: list[str]) -> bool:
        if column is None:
            return "text" in by_field(cells)
        return any(same_name(cell, column) for cell in cells)

    return _table(_unmarked(_limited(sheet_rows(path, is_header)), path, column), path, column)


def text_entries(text: str, path: Path, column: str | int | None) -> Iterable[Entry]:
    """Return the entries of a list, a table or another tool's vocabulary.

    Args:
        text: The file's text.
        path: The file, whose name tells its kind.
        column: The name or the number of the column with the terms, if the user gave one. With
            it, lines are taken as they are.

    Raises:
        TermError: If the text could be read in several ways, or is malformed.
    """
    text = _CODE_FENCE.sub("", text)
    stripped = ((at, line.strip()) for at, line in enumerate(io.StringIO(text), 1))
    lines = _limited((at, line) for at, line in stripped if visible(line[:100]))
    if column is None and (entries := vocabulary_entries(lines, path)) is not None:
        return entries
    if kind_of(path) not in (".csv", ".tsv") and (rows := markdown_table(lines, path)):
        return table_entries(rows, path, column, "|")

    if stated := re.match(r'"?sep=(.)"?(?=\n)', text):
        return _delimited(text[stated.end() :], stated[1], path, column)
    sample = [line for _, line in lines[:_LINES_SAMPLED]]
    delimiter = _header_delimiter(sample[:HEADER_ROWS], column)
    usual = delimiter_of(sample)
    is_table = (
        kind_of(path) == ".tsv" and "\t" not in text and all(usual in line for line in sample)
    )
    if delimiter is None and (kind_of(path) == ".csv" or is_table):
        delimiter = usual
    if delimiter is not None:
        return _delimited(text, delimiter, path, column)

    items = lines if column is not None else without_markup(lines, path)
    if items == lines and "\t" in text:
        return _delimited(text, "\t", path, column)
    if column is None:
        _check_no_definitions(items)
        _check_no_notation(items)
    rows = [Row(at, [unquoted(cell) for cell in line.split("\t")]) for at, line in items]
    return _table(rows, path, column, "\t")


def _header_delimiter(lines: Sequence[str], column: str | int | None) -> str | None:
    """Return the delimiter of a line that names two known columns, or the one that was picked."""
    for line in lines:
        for delimiter in "\t;,":
            names = [unquoted(cell).strip() for cell in line[:2000].split(delimiter)]
            is_picked = len(names) > 1 and not str(column).isdecimal() and column in names
            if is_picked or len(by_field(names)) > 1:
                return delimiter
    return None


def _delimited(text: str, delimiter: str, path: Path, column: str | int | None) -> Iterable[Entry]:
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    if delimiter == "," and 2 * len(re.findall(r"(?m)^\d+,", text)) < text.count("\n"):
        text = _LOCANTS.sub(r'"\g<0>"', text)  # Unless the rows are numbered.
    try:
        rows = _limited(csv_rows(io.StringIO(text), delimiter))
    except QuoteError as error:
        raise TermError(f"{error} Mend it.") from error
    return _table(_unmarked(rows, path, column), path, column, delimiter)


def _unmarked(rows: list[Row], path: Path, column: str | int | None) -> list[Row]:
    """A table of one column may be a list that was pasted in, with its markers."""
    if column is not None or any(len(row.cells) > 1 for row in rows):
        return rows
    items = without_markup([(row.line, row.cells[0].strip()) for row in rows], path)
    return [Row(at, item.split("\t")) for at, item in items]


def _table(
    rows: list[Row], path: Path, column: str | int | None, delimiter: str = ""
) -> Iterable[Entry]:
    return table_entries(rows, path, column, delimiter) if rows else []


def _check_no_definitions(items: Sequence[tuple[int, str]]) -> None:
    defined = [(at, line) for at, line in items if _DEFINITION_MARK.search(line.split("\t")[0])]
    if len(defined) > max(1, len(items) / 2):
        raise TermError(
            f"Line {defined[0][0]} could be one term, or a term and its definition. Put a tab "
            "between those, or pass --terms-column 1 (column=1) for whole lines."
        )


def _check_no_notation(items: Sequence[tuple[int, str]]) -> None:
    """Refuse JSON, terms in a row, and lines that mostly start or end with a list's marks."""
    cells = [(at, line.split("\t")[0]) for at, line in items]
    marked = [(at, cell) for at, cell in cells if _LEFTOVER_MARK.search(cell)]
    if len(marked) <= max(1, len(cells) / 2):
        pattern = _ONE_LINE_LIST if len(cells) == 1 else _JSON_START
        marked = [(at, cell) for at, cell in cells[:1] if pattern.match(cell)]
    if marked:
        at, cell = marked[0]
        raise TermError(
            f"Line {at} seems to hold more than a term: {cell!r:.60}. Give each term a line of its "
            "own, name a JSON file .json, or pass --terms-column 1 (column=1) for whole lines."
        )


def _limited(lines: Iterable[Line]) -> list[Line]:
    kept = list(islice(lines, _MAX_LINES + 1))
    if len(kept) > _MAX_LINES:
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    return kept
