"""Tables of terms. A header names the fields, or else the first row must plainly be an entry."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from sidevocab.errors import TermError
from sidevocab.files import kind_of
from sidevocab.readers import spreadsheets
from sidevocab.readers.spelling import visible
from sidevocab.readers.spreadsheets import Row, column_index, listing, log_skipped, same_name
from sidevocab.readers.term_fields import (
    PICK_COLUMN,
    Column,
    Entry,
    abbreviates,
    by_field,
    decimal_marks,
    field_named,
    frequency,
    readings,
)
from sidevocab.readers.term_lines import BULLET, list_entries

_LAYOUT = f"Start the table with a header such as 'term,definition', or {PICK_COLUMN}."
_TERM = re.compile(r"(?i)\s*(terms?|preferred term|术语|術語)\s*")
_MINED_COLUMNS = "pieces", "tokens saved", "specificity"
# Unlike a column's name, it has an article, a sentence's punctuation or a sentence's length.
_PROSE = re.compile(r"(?i)^(an?|the|to) |[,;] |\w{4}\.$|[，。]|(\S+ ){5}|[\u4e00-\u9fff]{8}")
_CODE = re.compile(r"[A-Za-z]{0,8}[-:_ ]?\d[\d.-]*[A-Z]?|\W")
_TOTAL = re.compile(r"((Grand |GRAND )?(Total|TOTAL)|Grand total|Sum|SUM|[合总總][计計])[:：]?")
_PADDING = re.compile(r'(?m)^```\w*$|(?<=[^"]") +(?=[,;\t]|$)')  # Fences, and spaces after quotes.
_LOCANTS = re.compile(r"((\d\d?|[NOS])'?,)+(\d\d?|[NOS])'?-[^\W\d]")  # As in 1,2-dichloroethane.


def csv_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a CSV or TSV file."""
    lines = io.StringIO(_PADDING.sub("", text))
    is_tsv = kind_of(path) != ".csv"
    rows, delimiter = spreadsheets.csv_table(lines, partial(names_terms, column), is_tsv)
    return _table_entries(list(rows), path, column, delimiter)


def workbook_entries(path: Path, column: Column) -> Iterator[Entry]:
    """Yield the entries of an Excel workbook."""
    for rows in spreadsheets.sheet_tables(path, partial(names_terms, column)):
        yield from _table_entries(list(rows), path, column, "")


def names_terms(column: Column, cell: str) -> bool:
    """Return whether a header's cell names the column with the terms."""
    if column is None:
        return field_named(cell) == "text"
    return column_index(column) is None and same_name(cell, column)


def fields_by_name(names: list[str], path: Path, column: Column) -> dict[str, int]:
    """Return the index of each field in a header, and log the columns that aren't read."""
    fields = by_field(names)
    found = [at for at, name in enumerate(names) if names_terms(column, name)]
    if column is not None:
        index = found[0] if found else column_index(column)
        if index is None or not 0 <= index < len(names):
            raise TermError(f"There is no column {column!r} in {listing(names)}. {_LAYOUT}")
        fields = {field: at for field, at in fields.items() if at != index} | {"text": index}
    elif found[1:] and sum(bool(_TERM.fullmatch(name)) for name in names) != 1:
        raise TermError(f"Can't tell which of {listing(names)} holds the terms. {_LAYOUT}")
    unused = [name for at, name in enumerate(names) if at not in fields.values() and name.strip()]
    log_skipped(path, "the columns", [name for name in unused if name not in _MINED_COLUMNS])
    return fields


def records(rows: Sequence[Row], fields: dict[str, int], delimiter: str = "") -> Iterator[Entry]:
    """Yield a record for each row, given the index of each field."""
    counts = [row.cell(fields["frequency"]) if "frequency" in fields else "" for row in rows]
    marks = decimal_marks(counts, delimiter)
    for row, count in zip(rows, counts, strict=True):
        cells = {name: spreadsheets.plain(row.cell(at)) for name, at in fields.items()}
        cells["text"] = re.sub(f"^{BULLET}(?=.)", "", cells["text"])
        try:
            if fields["text"] == 0 and _LOCANTS.match(row.source) and "," not in cells["text"]:
                raise TermError("Its first comma may be a part of the term. Quote the term.")
            if any(cells[name] in ('"', "〃") for name in cells.keys() - {"text"}):
                raise TermError("It has a ditto mark. Write the cell out.")
            yield f"Line {row.line}", cells | {"frequency": frequency(count, marks)}
        except TermError as error:
            raise TermError(f"Line {row.line}: {error}") from error


def _table_entries(rows: list[Row], path: Path, column: Column, delimiter: str) -> Iterable[Entry]:
    comments = (row for row in rows if re.match(r"# [^,;\t]*[,;\t]*$", row.source))
    remarks = {row.line: row.cells[0] for row in comments if column is None}
    if rows and _is_total(rows[-1].cells):
        remarks[rows[-1].line] = " ".join(rows[-1].cells)
    log_skipped(path, "the rows", [*remarks.values()])
    rows = [row for row in rows if row.line not in remarks and visible("".join(row.cells)[:200])]
    if not rows:
        return []
    if (at := _header_index(rows, column)) is not None:
        log_skipped(path, "the titles", [row.cells[0] for row in rows[:at]])
        body = list(spreadsheets.fitted(rows[at + 1 :], rows[at].cells, delimiter))
        return records(body, fields_by_name(rows[at].cells, path, column), delimiter)
    used = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell.strip()})
    if column is not None:
        if (index := column_index(column)) is None or index not in used:
            raise TermError(f"There is no column {column!r} in {listing(rows[0].cells)}. {_LAYOUT}")
        return records(rows, {"text": index})
    if used[1:]:
        return records(rows, _fields_by_position(rows, used), delimiter)
    first, *others = terms = [spreadsheets.plain(row.cell(used[0])) for row in rows]
    if first.istitle() and others[1:] and "".join(others).islower():
        raise TermError(f"Line {rows[0].line} could be a header or a term. {_LAYOUT}")
    return list_entries({row.line: term for row, term in zip(rows, terms, strict=True)}, path)


def _header_index(rows: Sequence[Row], column: Column) -> int | None:
    """Return the index of the header, or None. Raise `TermError` if the titles may be terms."""
    at = spreadsheets.find_header(rows, partial(_is_header, column))
    if at is None and rows[1:] and any(map(_TERM.fullmatch, cells := rows[1].cells)):
        is_header = len(by_field(cells)) > 1 or (cells[0].istitle() and not _is_entry(cells))
        return 1 if is_header else None  # A title may be as wide as the header.
    is_in_list = at and not any(row.cells[1:] for row in rows[at + 1 :])
    if at and is_in_list and column is None and not any(map(_TERM.fullmatch, rows[at].cells)):
        raise TermError(f"Line {rows[at].line} could be a header or a term. {_LAYOUT}")
    return at


def _is_header(column: Column, cells: list[str]) -> bool:
    """Return whether a row names the column with the terms."""
    if column is not None and column_index(column) is None:
        return any(same_name(cell, column) for cell in cells)
    fields = by_field(cells)
    if any(map(_TERM.fullmatch, cells)) or ("text" in fields and len(fields) > 1):
        return True
    if column is not None:
        return len(fields) > 1 or (same_name(cells[0], "id") and column_index(column) != 0)
    # "token, smallest unit" could as well be the first entry of a glossary.
    has_phrase = any(cell.islower() and " " in cell.strip() for cell in cells)
    return "text" in fields and not (has_phrase or _is_entry(cells))


def _is_entry(cells: list[str]) -> bool:
    """Return whether a row gives a number, a sentence or a full form, as no header does."""
    term, *others = filter(None, map(str.strip, cells))
    return any(readings(cell) or _PROSE.search(cell) or abbreviates(term, cell) for cell in others)


def _fields_by_position(rows: Sequence[Row], used: Sequence[int]) -> dict[str, int]:
    """The term comes first. Numbers after it are its frequency, and text is its definition."""
    first = rows[0]
    if not _is_entry(first.cells) or any(len(by_field(row.cells)) > 1 for row in rows[:10]):
        raise TermError(
            f"Line {first.line} could be a header or a term. Give each term a line of its own, and "
            f"quote any comma in it. {_LAYOUT}"
        )
    fields = {"text": used[0]}
    for at in used[1:]:
        name = "frequency" if readings(first.cell(at)) else "definition"
        if name in fields or not first.cell(at).strip():
            raise TermError(f"Can't tell what column {at + 1} holds. {_LAYOUT}")
        fields[name] = at
    terms = [row.cell(used[0]).strip() for row in rows]
    are_codes = "definition" in fields and terms[2:] and all(map(_CODE.fullmatch, terms[1:]))
    if are_codes or all(map(readings, terms)):
        raise TermError(f"The first column could be terms, codes or row numbers. {_LAYOUT}")
    return fields


def _is_total(cells: list[str]) -> bool:
    label, *sums = filter(None, map(str.strip, cells))
    are_sums = all(readings(cell.rstrip("%")) for cell in sums)
    return len(cells) > 1 and are_sums and bool(_TOTAL.fullmatch(label))
