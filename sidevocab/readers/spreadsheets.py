"""Reading the rows of CSV, TSV and Excel files, and writing tables that are safe to open."""

import csv
import io
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zipfile import BadZipFile

from sidevocab.errors import FileError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

logger = logging.getLogger(__name__)

HEADER_ROWS = 10
"""How far down a header is looked for, below titles."""

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_LINE_START = 2000  # Characters that suffice to see a line's layout.
_TITLE_ROWS = 3
_NAMES_SHOWN = 8
_CELL_LIMIT_LOCK = threading.Lock()

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_SAFE = re.compile(
    r"'*(?:[=+\-@#＝＋－＠].*|[\d\s.,:/%$€£()+-]+(?:e[+-]?\d+)?|true|false"
    rf"|[\d\s/-]*{_MONTH}[\s/-]*\d+|\d+[\s/-]*(?:{_MONTH}|[ap]m))",
    re.IGNORECASE,
)


IsWanted = Callable[[str], bool]
"""Whether a header's cell names the column that is to be read."""


class NumberCell(str):
    """A workbook's cell that holds a number, so that a point in it is a decimal point."""


class Row(NamedTuple):
    """A row that isn't blank, the number of its first line, and its text in a CSV file."""

    line: int
    cells: list[str]
    source: str = ""

    def cell(self, index: int) -> str:
        """Return a cell, or an empty text if the row ends before it."""
        return self.cells[index] if index < len(self.cells) else ""


class TableError(Exception):
    """It is unclear where a cell of a text file ends."""


def csv_table(lines: Iterable[str], is_wanted: IsWanted, is_tsv: bool) -> tuple[Iterator[Row], str]:
    """Return the rows of delimited text, and the delimiter.

    That is the one which Excel's `sep=` line or the header shows, or else the one that comes first
    in most lines, since text is full of the others. In a TSV, it is a tab if there is any.
    """
    lines = iter(lines)
    top = list(islice(lines, 20 * HEADER_ROWS))
    if top and (stated := re.fullmatch(r'"?sep=(.)"?\n', top[0])):
        return _csv_rows(chain("\n", top[1:], lines), stated[1]), stated[1]
    starts = [line[:_LINE_START] for line in top if line.strip()]
    shown = [
        mark
        for line in starts[:HEADER_ROWS]
        for mark in "\t;,|"
        if mark in line and any(is_wanted(unquoted(cell)) for cell in line.split(mark))
    ]
    found = (re.search("[\t;,]", _QUOTED.sub("", line)) for line in starts)
    firsts = Counter(match[0] for match in found if match)
    delimiter = shown[0] if shown else max("\t;,", key=firsts.__getitem__) if firsts else ","
    is_elsewhere = shown or firsts[delimiter] == len(starts)
    if is_tsv and (not is_elsewhere or any("\t" in line for line in starts)):
        delimiter = "\t"
    return _csv_rows(chain(top, lines), delimiter), delimiter


def _csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows that aren't blank.

    With tabs, a file either quotes cells as CSV does, or has a row on each line and quotes as mere
    text. The first quote that doesn't fit the former shows that it is the latter.

    Raises:
        TableError: If a quote doesn't fit, and the delimiter is no tab.
    """
    lines = iter(lines)
    taken: list[str] = []  # The lines of the row that is being read.

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=True, strict=True)
    number, width = 1, 0
    try:
        while (cells := _next_cells(reader)) is not None:
            if _swallows_rows(cells, taken, delimiter, width or taken[0].count(delimiter) + 1):
                raise csv.Error
            if filled(cells):
                yield Row(number, cells, "".join(taken))
                width = len(cells)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        if delimiter != "\t":
            problem = f"Line {number} opens a quote that doesn't end its cell. Mend it."
            raise TableError(problem) from error
        for at, line in enumerate(chain(taken, lines), number):
            if line.strip():
                yield Row(at, [unquoted(cell) for cell in line.rstrip("\n").split("\t")])


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """Read a row with cells of any length. The limit is the whole process's, so it is put back."""
    with _CELL_LIMIT_LOCK:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(limit)


def _swallows_rows(cells: list[str], lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether two stray quotes, such as ditto marks, have paired up across cells."""
    if len(lines) > 1 and any(cell[:1] == "\n" and cell[-1] == delimiter for cell in cells):
        return True
    return (
        delimiter == "\t"
        and any("\t" in cell for cell in cells)
        and all(line.count("\t") + 1 == width for line in (lines[0], lines[-1]))
        and not lines[-1][0].isspace()
    )


def unquoted(cell: str) -> str:
    """Return a cell without the quotes around it, if it is wholly quoted."""
    quoted = _QUOTED.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def sheet_tables(path: Path, is_wanted: IsWanted) -> Iterator[Iterator[Row]]:
    """Yield the rows of a workbook's only sheet, or of each that has the first wanted column.

    Raises:
        FileError: If openpyxl isn't installed, the file isn't a workbook, or no sheet stands out.
    """
    try:
        import openpyxl
    except ImportError as error:
        raise FileError(
            f"Reading {path} needs openpyxl. Install sidevocab[excel], or save it as CSV UTF-8."
        ) from error
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            tops = {sheet: list(islice(_rows_of(sheet), HEADER_ROWS)) for sheet in sheets}
            cells = {sheet: [cell for row in tops[sheet] for cell in row.cells] for sheet in sheets}
            sheets = [sheet for sheet in sheets if cells[sheet]]
            if name := next(filter(is_wanted, chain(*cells.values())), None):
                sheets = [
                    one for one in sheets if any(same_name(name, cell) for cell in cells[one])
                ]
            elif len(sheets) > 1:
                raise FileError(
                    f"{path}: Any of the sheets {listing([sheet.title for sheet in sheets])} could "
                    "be meant. Name its column with --terms-column or --column, or save it as CSV."
                )
            log_skipped(path, "the sheets", [one.title for one in workbook if one not in sheets])
            for sheet in sheets:
                yield iter(list(_rows_of(sheet)))
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it isn't an Excel workbook"
        raise FileError(
            f"Can't read {path}: {cause}. Check it, or save it as CSV UTF-8."
        ) from error


def _rows_of(sheet: "ReadOnlyWorksheet") -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [
            NumberCell(value) if isinstance(value, float) else "" if value is None else str(value)
            for value in values
        ]
        if filled(cells):
            yield Row(number, cells)


def find_header(rows: Sequence[Row], is_header: Callable[[list[str]], bool]) -> int | None:
    """Return the index of the first header that has only titles above it, if there is one.

    Titles fill fewer cells than the header, or they are a few lines that a blank one sets apart.
    """
    for at, row in enumerate(rows[:HEADER_ROWS]):
        is_widest = all(filled(above.cells) < filled(row.cells) for above in rows[:at])
        gap = row.line - rows[at - 1].line - rows[at - 1].source.rstrip().count("\n")
        is_apart = at <= _TITLE_ROWS and gap > 1
        is_joined = all(below.line == row.line + 1 for below in rows[at + 1 : at + 2])
        if is_header(row.cells) and (is_widest or (is_apart and is_joined)):
            return at
    return None


def fitted(rows: Iterable[Row], names: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows below the header `names`, less repeats of it. One column is whole lines.

    Raises:
        TableError: If a row of a text file has more cells than the header.
    """
    for row in rows:
        if len(names) == 1 and row.source and filled(row.cells[1:]):
            yield Row(row.line, [row.source.strip()])
        elif delimiter and filled(row.cells[len(names) :]):
            raise TableError(
                f"Line {row.line} has more cells than the header. Quote each {delimiter!r} in text."
            )
        elif row.cells != names or filled(names) == 1:
            yield row


def log_skipped(path: object, what: str, skipped: Sequence[object]) -> None:
    """Log a warning that names the parts of a file which aren't read, if there are any."""
    if skipped:
        logger.warning("%s: skipped %s %s.", path, what, listing(skipped))


def column_index(column: str | int | None) -> int | None:
    """Return the index of a column that is given by its number from 1, or None for a name."""
    return int(column) - 1 if column is not None and str(column).isdecimal() else None


def same_name(first: object, second: object) -> bool:
    """Return whether two names of a column differ only in case and outer spaces."""
    return str(first).strip().casefold() == str(second).strip().casefold()


def listing(names: Sequence[object]) -> str:
    """Return the first few names for a message, quoted so that they stay text in a terminal."""
    shown = ", ".join(repr(str(name)[:60]) for name in names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else shown


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    """Return rows as CSV. Text that a spreadsheet would alter gets an apostrophe in front."""
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(map(_escaped, row) for row in rows)
    return "\ufeff" + out.getvalue()  # Without the mark, Excel doesn't read it as UTF-8.


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_SAFE.fullmatch(cell) else cell


def plain(cell: str) -> str:
    """Return a cell stripped, and without any apostrophe that `as_csv` put in front."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _NOT_SAFE.fullmatch(cell[1:]) else cell


def filled(cells: Iterable[str]) -> int:
    """Return how many of the cells aren't blank."""
    return sum(bool(cell.strip()) for cell in cells)
