"""Lines and tables of terms, as Excel and Notepad save them, and as they are safe to open there."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from sidevocab.errors import TermError
from sidevocab.inputs.term_fields import by_field, number
from sidevocab.terms import MAX_TERMS

logger = logging.getLogger(__name__)

DELIMITERS = "\t", ";", ","

_ROWS_BEFORE_A_HEADER = 5
_ROWS_SAMPLED = 200
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LOCANTS = re.compile(r"(?:[^,]*\d'?,)+\d+'?-[^\W\d][^,]*")  # As in 1,2-dichloroethane.
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_SAFE = re.compile(
    r"'*(?:[=+\-@#＝＋－＠].*|[\d\s.,:/%$€£()+-]+(?:e[+-]?\d+)?|true|false"
    r"|[\d\s/-]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s/-]*\d+"
    r"|\d+[\s/-]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]m)[a-z]*)",
    re.IGNORECASE,
)

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    """Text that a spreadsheet would alter gets an apostrophe, which `records_in` takes off."""
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(
        [f"'{c}" if isinstance(c, str) and _NOT_SAFE.fullmatch(c) else c for c in row]
        for row in rows
    )
    return "\ufeff" + out.getvalue()  # Without the mark, Excel doesn't read it as UTF-8.


def records_in(text: str, kind: str) -> Iterator[tuple[int, dict[str, str]]]:
    """A record for each row. `kind` is the file's suffix."""
    text = re.sub(r'\A"?sep=.?"?(?=\n)', "", text)
    is_table = kind in (".csv", ".tsv")
    for delimiter in DELIMITERS:
        if header := _header(_sample(text, delimiter), is_table):
            return _under_header(header, _rows(text, delimiter), delimiter)
    counts = {each: sum(len(cells) > 1 for _, cells in _sample(text, each)) for each in DELIMITERS}
    if kind != ".csv" and "\t" not in text:
        delimiter, rows = "\t", _lines(text)
    else:
        delimiter = max(counts, key=counts.__getitem__) if kind == ".csv" else "\t"
        rows = _rows(text, delimiter)
    if is_table and (header := _lone_header(rows)):
        return _under_header(header, rows, delimiter)
    return _without_header(rows, delimiter)


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            line = reader.line_num + 1
            if len(rows) > MAX_TERMS + _ROWS_BEFORE_A_HEADER + 1:
                break
    except csv.Error as error:
        raise TermError(
            f"Line {line} has a cell that is too long, or an unclosed quote."
        ) from error
    if rows and text.count('"') % 2 and "\n" in rows[-1][1][-1]:
        raise TermError(f"Line {rows[-1][0]} opens a quote that is never closed. Close it.")
    return rows


def _sample(text: str, delimiter: str) -> list[Row]:
    lines = islice(filter(str.strip, io.StringIO(text)), _ROWS_SAMPLED)
    reader = csv.reader((line[:1000] for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(enumerate(cells for cells in reader if any(map(str.strip, cells))))
    except csv.Error:
        return []


def _lines(text: str) -> list[Row]:
    lines = ((at, line.strip()) for at, line in enumerate(io.StringIO(text), 1) if line.strip())
    return [
        (at, [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(line)) else line])
        for at, line in islice(lines, MAX_TERMS + 3)
    ]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(sample: list[Row], is_table: bool) -> Row | None:
    """The first row of several cells, if it names fields, with its place among the rows."""
    for at, cells in sample[: _ROWS_BEFORE_A_HEADER + 1]:
        if _filled(cells) > 1:
            fields = by_field(cells)
            says_term = any(cell.strip().casefold() in ("term", "terms") for cell in cells)
            is_short = all(len(cell.split()) <= 3 and number(cell) is None for cell in cells)
            names_others = len(fields.keys() - {"text"}) > 0
            if is_short and (
                len(fields) > 1 or ((names_others or says_term) and (is_table or not at))
            ):
                return at, cells
            if at > 0 or _filled(cells) > 2:  # The first may be a title with a comma in it.
                return None
    return None


def _lone_header(rows: list[Row]) -> Row | None:
    """Over a single column, perhaps below a title, which could as well be a term."""
    for at, (_, cells) in enumerate(rows[:2]):
        name = "".join(cells).strip().casefold()
        if name in ("term", "terms") or (at == 0 and "text" in by_field([name])):
            return at, cells
    return None


def _under_header(
    header: Row, rows: list[Row], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    at, names = header
    for line, cells in rows[:at]:
        logger.warning("Line %d is above the header, so it is taken as a title: %r", line, cells[0])
    fields = by_field(names)
    unnamed = (at for at, name in enumerate(names) if name.strip() and at not in fields.values())
    fields.setdefault("text", next(unnamed, 0))
    for line, cells in rows[at + 1 :]:
        if _filled(cells[len(names) :]):
            cells = [delimiter.join(cells)] if len(names) == 1 else _with_whole_locants(cells)
        if _filled(cells[len(names) :]):
            raise TermError(
                f"Line {line} has more cells than the header. Quote any {delimiter!r} in a cell."
            )
        yield line, {name: _plain(cells[at]) for name, at in fields.items() if at < len(cells)}


def _without_header(rows: list[Row], delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The term comes first. Numbers after it are its frequency, and text is its definition."""
    if delimiter == ",":
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0
        rows = [
            (
                line,
                _with_whole_locants(cells) if len(cells) > width or cells[0].isdigit() else cells,
            )
            for line, cells in rows
        ]
    widths = Counter(len(cells) for _, cells in rows)
    is_full = [_filled(cells) > 1 for _, cells in rows]
    if len(rows) > 3 and not is_full[0] and sum(is_full) > 0.9 * (len(rows) - 1):
        raise TermError(
            f"Line {rows[0][0]} could be a title or a term. Put a header such as "
            f"term{delimiter}definition above the terms."
        )
    fields = {"text": 0}
    for column in range(1, max(widths, default=0)):
        filled = [(line, cells[column]) for line, cells in rows if _filled(cells[column:][:1])]
        numbers = sum(number(cell) is not None for _, cell in filled)
        name = "frequency" if numbers > len(filled) / 2 else "definition"
        is_stray = delimiter == "," and widths.most_common(1)[0][0] <= column
        if filled and (name in fields or is_stray):
            raise TermError(
                f"Can't tell what {filled[0][1].strip()!r:.40} is, on line {filled[0][0]}. Put a "
                "header above the terms, such as term,definition, and quote any comma in a cell."
            )
        fields |= {name: column} if filled else {}
    for line, cells in rows:
        yield line, {name: _plain(cells[at]) for name, at in fields.items() if at < len(cells)}


def _with_whole_locants(cells: list[str]) -> list[str]:
    found = _LOCANTS.match(",".join(cells))
    if not found or "," in cells[0]:
        return cells
    return [found[0], *cells[found[0].count(",") + 1 :]]


def _plain(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _NOT_SAFE.fullmatch(cell[1:]) else cell
