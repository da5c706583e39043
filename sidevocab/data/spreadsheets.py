"""Writing tables that are safe to open in a spreadsheet, and reading their cells back."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

DELIMITERS = "\t", ";", ","

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_SAFE = re.compile(
    r"'*(?:[=+\-@#＝＋－＠].*|[\d\s.,:/%$€£()+-]+(?:e[+-]?\d+)?|true|false"
    rf"|[\d\s/-]*{_MONTH}[\s/-]*\d+|\d+[\s/-]*(?:{_MONTH}|[ap]m))",
    re.IGNORECASE,
)


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    """Text that a spreadsheet would alter gets an apostrophe, which `plain` takes off."""
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(
        [f"'{c}" if isinstance(c, str) and _NOT_SAFE.fullmatch(c) else c for c in row]
        for row in rows
    )
    return "\ufeff" + out.getvalue()  # Without the mark, Excel doesn't read it as UTF-8.


def plain(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _NOT_SAFE.fullmatch(cell[1:]) else cell


def filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def cells_of(line: str, delimiter: str) -> list[str]:
    """For a look at a file's first lines, before its layout is known."""
    return next(csv.reader([line[:2000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
