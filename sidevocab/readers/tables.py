"""The rows of CSV, TSV and Excel files: their delimiter, their header, and writing them safely."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable
from zipfile import BadZipFile

from sidevocab.errors import FileError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

logger = logging.getLogger(__name__)

HEADER_ROWS = 10
"""A header is looked for in this many rows, since there may be titles above it."""

_TITLE_ROWS = 3
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2000  # Enough of a file, and of a line, to see its layout.
_NAMES_SHOWN = 8

_IN_QUOTES = r'(?:[^"]++|"")*+'
_QUOTED = re.compile(f'"({_IN_QUOTES})"')
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Text that a spreadsheet would run as a formula, or turn into a number, a date or a boolean.
_NOT_SAFE = re.compile(
    r"'*(?:[=+\-@#＝＋－＠].*|[\d\s.,:/%$€£()+-]+(?:e[+-]?\d+)?|true|false"
    rf"|[\d\s/-]*{_MONTH}[\s/-]*\d+|\d+[\s/-]*(?:{_MONTH}|[ap]m))",
    re.IGNORECASE,
)

Column = str | int | None
"""The column that the user picked, if any: its name, or its number from 1."""


@runtime_checkable
class DataFrame(Protocol):
    """The part of `pandas.DataFrame` that sidevocab uses, so that pandas isn't a dependency."""

    @property
    def columns(self) -> Iterable[object]: ...

    @property
    def iloc(self) -> object: ...

    def to_dict(self, orient: Literal["records"], /) -> Sequence[Mapping[Any, object]]: ...


class Row(NamedTuple):
    """A row that isn't blank. One from a text file also has its `source` text and `delimiter`."""

    line: int
    cells: list[str]
    source: str = ""
    delimiter: str = ""

    def cell(self, index: int) -> str:
        """Return a cell, or an empty text if the row ends before it."""
        return self.cells[index] if index < len(self.cells) else ""


class NumberCell(str):
    """A workbook's cell that holds a number, so that a point in it is a decimal point."""


class TableError(Exception):
    """It is unclear where a cell ends. Callers add the path, and raise their own error class."""


def csv_rows(lines: Iterable[str], is_wanted: Callable[[str], bool], is_tsv: bool) -> Iterator[Row]:
    """Stream the rows of delimited text.

    Args:
        lines: The text.
        is_wanted: Whether a header's cell names the column to read, to detect the delimiter.
        is_tsv: Whether the file's name suggests tabs.

    Raises:
        TableError: If a quote is never closed, or is closed inside a cell.
    """
    lines = iter(lines)
    top = list(islice(lines, _SAMPLE_LINES))
    if top and (stated := re.fullmatch(r'"?sep=(.)"?\n', top[0])):  # As Excel writes it.
        return _split_rows(chain("\n", top[1:], lines), stated[1])
    sample = [line[:_SAMPLE_CHARACTERS] for line in top if line.strip()]
    return _split_rows(chain(top, lines), _delimiter(sample, is_wanted, is_tsv))


def _delimiter(lines: Sequence[str], is_wanted: Callable[[str], bool], is_tsv: bool) -> str:
    """Return the header's delimiter, or else the one that comes first in most lines.

    `csv.Sniffer` counts them all, and so is misled by the commas in prose.
    """
    if is_tsv and any("\t" in line for line in lines):
        return "\t"
    for line in lines[:HEADER_ROWS]:
        for mark in "\t;,|":
            if mark in line and any(is_wanted(unquoted(cell)) for cell in line.split(mark)):
                return mark
    found = (re.search("[\t;,]", _QUOTED.sub("", line)) for line in lines)
    firsts = Counter(match[0] for match in found if match)
    commonest = max("\t;,", key=firsts.__getitem__) if firsts else ","
    return "\t" if is_tsv and firsts[commonest] < len(lines) else commonest


def _split_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows that aren't blank, by the quoting rules of RFC 4180.

    `csv.reader` has a process-wide limit of 128 kB on a cell, and pyarrow's reader rejects short
    rows and misses stray quotes. A TSV may also use no quoting at all: from the first quote that
    breaks the rules, each of its lines is read as one row.
    """
    mark = re.escape(delimiter)
    # Its groups are a quoted cell, a plain cell, and the rest of a row from a malformed quote.
    cell = re.compile(rf'(?s) *+(?:(?:"({_IN_QUOTES})" *?|(?!")([^{mark}\n]*+))[{mark}\n]|(.+))')
    left_open = re.compile(f'"{_IN_QUOTES}')

    def split(text: str) -> list[tuple[str, str, str]]:
        return cell.findall(text if text.endswith("\n") else f"{text}\n")

    lines, number, width = iter(lines), 1, 0
    may_be_unquoted = delimiter == "\t"  # Until a cell has an escaped quote or a line break.
    for line in lines:
        taken, found = [line], split(line)
        while left_open.fullmatch(found[-1][2]) and (following := next(lines, "")):
            taken.append(following)
            found = split(f'"{following}')  # Only to see whether the row ends on this line.
        source = "".join(taken)
        found = split(source) if len(taken) > 1 else found
        cells = [quoted.replace('""', '"') or plain for quoted, plain, _ in found]
        if found[-1][2] or _pairs_dittos(cells, taken[-1], delimiter, width):
            break
        may_be_unquoted = may_be_unquoted and not any('""' in quoted for quoted, _, _ in found)
        if may_be_unquoted and _pairs_stray_quotes(cells, taken, width):
            break
        may_be_unquoted &= len(taken) == 1
        if filled(cells):
            yield Row(number, cells, source, delimiter)
            width = len(cells)
        number += len(taken)
    else:
        return
    if delimiter != "\t":
        raise TableError(f"Line {number} opens a quote that doesn't end its cell. Fix it.")
    for at, line in enumerate(chain(taken, lines), number):
        if line.strip():
            yield Row(at, [unquoted(cell) for cell in line.rstrip("\n").split("\t")], "", "\t")


def _pairs_dittos(cells: list[str], last_line: str, delimiter: str, width: int) -> bool:
    """Return whether ditto marks at the ends of two rows were read as the quotes of one cell."""
    is_bracketed = any(cell[:1] == "\n" and cell[-1] == delimiter for cell in cells)
    return is_bracketed and last_line.count(delimiter) < max(width, len(cells))


def _pairs_stray_quotes(cells: list[str], lines: list[str], width: int) -> bool:
    """Return whether a quoted cell of a TSV holds a tab, and its outer lines are whole rows."""
    return (
        "\t" in "".join(cells)
        and lines[0].count("\t") == lines[-1].count("\t")
        and width in (0, lines[0].count("\t") + 1)
        and not lines[-1][0].isspace()
    )


def unquoted(cell: str) -> str:
    """Return a cell without the quotes around it, if it is wholly quoted."""
    quoted = '"' in cell and _QUOTED.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def sheets_in(path: Path, is_wanted: Callable[[str], bool]) -> Iterator[list[Row]]:
    """Yield the rows of a workbook's only sheet, or of each that has the first wanted column.

    Raises:
        FileError: If openpyxl isn't installed, the file isn't a workbook, or the sheet is unclear.
    """
    try:
        import openpyxl
    except ImportError as error:
        raise FileError(
            f"Reading {path} needs openpyxl. Install sidevocab[excel], or save it as CSV UTF-8."
        ) from error
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            top_cells = {
                sheet: [cell for row in islice(_rows_of(sheet), HEADER_ROWS) for cell in row.cells]
                for sheet in workbook.worksheets
                if sheet.sheet_state == "visible"
            }
            sheets = [sheet for sheet, cells in top_cells.items() if cells]
            if name := next(filter(is_wanted, chain(*top_cells.values())), None):
                sheets = [sheet for sheet in sheets if indices_named(name, top_cells[sheet])]
            elif len(sheets) > 1:
                raise FileError(
                    f"{path}: Any of the sheets {listing([sheet.title for sheet in sheets])} could "
                    "be meant. Name its column with --terms-column or --column, or save it as CSV."
                )
            log_skipped(path, "the sheets", [one.title for one in workbook if one not in sheets])
            yield from (list(_rows_of(sheet)) for sheet in sheets)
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


def rows_under(header: list[str], rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows, skipping repeated headers. Under a one-column header, a line is one cell.

    Raises:
        TableError: If a row of a text file has more cells than the header.
    """
    for row in rows:
        if row.delimiter and filled(row.cells[len(header) :]):
            if len(header) > 1 or not row.source:
                raise TableError(
                    f"Line {row.line} has more cells than the header. "
                    f"Quote each {row.delimiter!r} in text."
                )
            yield Row(row.line, [row.source.strip()], "", row.delimiter)
        elif row.cells != header or filled(header) == 1:
            yield row


def is_empty(value: object) -> bool:
    """Return whether a record's value is empty, which a data frame marks with NaN."""
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def filled(cells: Iterable[str]) -> int:
    """Return how many of the cells aren't blank."""
    return sum(map(bool, map(str.strip, cells)))


def column_index(column: Column) -> int | None:
    """Return the index of a column that is given by its number from 1, or None for a name."""
    return int(column) - 1 if column is not None and str(column).isdecimal() else None


def indices_named(name: Column, names: Iterable[Hashable]) -> list[int]:
    """Return the indices of the `names` that equal `name` but for case and outer spaces."""
    wanted = str(name).strip().casefold()
    return [at for at, other in enumerate(names) if str(other).strip().casefold() == wanted]


def log_skipped(path: object, what: str, skipped: Sequence[object]) -> None:
    """Log a warning that names the parts of a file which aren't read, if there are any."""
    if skipped:
        logger.warning("%s: skipped %s %s.", path, what, listing(skipped))


def listing(names: Sequence[object]) -> str:
    """Return the first few names for a message, with terminal codes in them escaped."""
    shown = ", ".join(repr(str(name)[:60]) for name in names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else shown


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    """Return rows as CSV. Text that a spreadsheet would alter gets an apostrophe in front."""
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(map(_escaped, row) for row in rows)
    return "\ufeff" + out.getvalue()  # Without a BOM, Excel doesn't read it as UTF-8.


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_SAFE.fullmatch(cell) else cell


def unescaped(cell: str) -> str:
    """Return a cell stripped, and without any apostrophe that `as_csv` put in front."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _NOT_SAFE.fullmatch(cell[1:]) else cell
