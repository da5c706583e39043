"""Reading the rows of CSV, TSV and Excel files, and writing tables that are safe to open."""

import csv
import importlib.util
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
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
_NAMES_SHOWN = 8

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_SAFE = re.compile(
    r"'*(?:[=+\-@#＝＋－＠].*|[\d\s.,:/%$€£()+-]+(?:e[+-]?\d+)?|true|false"
    rf"|[\d\s/-]*{_MONTH}[\s/-]*\d+|\d+[\s/-]*(?:{_MONTH}|[ap]m))",
    re.IGNORECASE,
)


def _load_csv_parser() -> ModuleType:
    """Load a private instance of the parser behind `csv`, and lift its limit on a cell's length.

    The limit belongs to the instance. Setting it on the shared one, however briefly, would change
    how other code and other threads read CSV.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)
    return parser


_long_cell_csv = _load_csv_parser()


class Row(NamedTuple):
    """A row that isn't blank, and the number of the line on which it starts."""

    line: int
    cells: list[str]

    def cell(self, index: int) -> str:
        """Return a cell, or an empty text if the row ends before it."""
        return self.cells[index] if index < len(self.cells) else ""


class QuoteError(Exception):
    """A quote in a CSV file leaves it unclear where a cell ends."""


def delimiter_of(lines: Iterable[str]) -> str:
    """Return the delimiter that comes first in most lines. Text is full of the others."""
    found = (re.search("[\t;,]", _QUOTED.sub("", line[:_LINE_START])) for line in lines)
    firsts = Counter(match[0] for match in found if match)
    return max("\t;,", key=firsts.__getitem__) if firsts else ","


def csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows of delimited text.

    With tabs, a file either quotes cells as CSV does, or has a row on each line and quotes as mere
    text. The first quote that doesn't fit the former shows that it is the latter.

    Raises:
        QuoteError: If a quote doesn't fit, and the delimiter is no tab.
    """
    lines = iter(lines)
    taken: list[str] = []  # The lines of the row that is being read.

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = _long_cell_csv.reader(
        recorded(), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number, width = 1, 0
    try:
        for cells in reader:
            if _swallows_rows(cells, taken, delimiter, width or taken[0].count(delimiter) + 1):
                raise _long_cell_csv.Error
            if filled(cells):
                yield Row(number, cells)
                width = len(cells)
            number += len(taken)
            taken.clear()
    except _long_cell_csv.Error as error:
        if delimiter != "\t":
            raise QuoteError(f"Line {number} opens a quote that doesn't end its cell.") from error
        for at, line in enumerate(chain(taken, lines), number):
            if line.strip():
                yield Row(at, [unquoted(cell) for cell in line.rstrip("\n").split("\t")])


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


def sheet_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """Yield the rows of a workbook's only sheet, or of the first with a row that `is_header`.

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
            sheets = [sheet for sheet in sheets if tops[sheet]]
            headed = [sheet for sheet in sheets if any(is_header(row.cells) for row in tops[sheet])]
            if len(sheets) > 1 and not headed:
                raise FileError(
                    f"{path}: Any of the sheets {listing([sheet.title for sheet in sheets])} could "
                    "be meant. Name its column with --terms-column or --column, or save it as CSV."
                )
            for sheet in (headed or sheets)[:1]:
                if others := [name for name in workbook.sheetnames if name != sheet.title]:
                    message = "%s: reading the sheet %r. Skipped: %s."
                    logger.warning(message, path, sheet.title, listing(others))
                yield from _rows_of(sheet)
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it isn't an Excel workbook"
        raise FileError(
            f"Can't read {path}: {cause}. Check it, or save it as CSV UTF-8."
        ) from error


def _rows_of(sheet: "ReadOnlyWorksheet") -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        if filled(cells):
            yield Row(number, cells)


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
