"""Writing tables that are safe to open in a spreadsheet, and reading their cells back."""

import csv
import importlib.util
import io
import re
from collections.abc import Iterable, Sequence
from types import ModuleType

DELIMITERS = "\t", ";", ","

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


long_cell_csv = _load_csv_parser()
"""Has a `reader` and an `Error` like those of `csv`, for cells that hold whole documents."""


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


def cells_of(line: str, delimiter: str) -> list[str]:
    """Split the start of one line into cells, to look at a file before its layout is known."""
    return next(csv.reader([line[:2000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
