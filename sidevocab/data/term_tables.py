"""Lines and tables of terms, as Excel and Notepad save them."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from sidevocab.data.spreadsheets import DELIMITERS, cells_of, filled, plain
from sidevocab.data.term_fields import by_field, field_named, number
from sidevocab.errors import TermError
from sidevocab.terms import MAX_TERMS

logger = logging.getLogger(__name__)

_HEADER_ROWS = 6
_ROWS_SAMPLED = 200
_MINED_COLUMNS = "pieces", "tokens saved", "specificity"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# As in 1,2-dichloroethane and N,N-dimethylformamide.
_LOCANTS = re.compile(r"(?:(?:[^,]*\d|[NOS])'?,)+(?:\d+|[NOS])'?-[^\W\d][^,]*")


class Row(NamedTuple):
    line: int
    cells: list[str]


def records_in(
    text: str, kind: str, column: str | int | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and record. `kind` is the file's suffix."""
    delimiters: Sequence[str] = DELIMITERS
    if stated := re.match(r'"?sep=(.)"?(?=\n)', text):
        delimiters, text, kind = [stated[1]], text[stated.end() :], ".csv"
    lines = list(islice(filter(str.strip, io.StringIO(text)), _ROWS_SAMPLED))
    if column is not None:
        delimiter = _likeliest(lines, delimiters)
        rows, names = _rows(text, delimiter), cells_of(lines[0], delimiter)
        if str(column).isdecimal():
            return _records(rows, {"text": int(column) - 1}, delimiter)
        if column not in names:
            raise TermError(f"There is no column {column!r} among {names}. Check --terms-column.")
        return _records(rows[1:], by_field(names) | {"text": names.index(str(column))}, delimiter)
    for delimiter in delimiters:
        sample = [cells for line in lines if filled(cells := cells_of(line, delimiter))]
        is_table = kind == ".csv" or delimiter == "\t"
        if (at := _header_among(sample[:_HEADER_ROWS], is_table)) is not None:
            return _under_header(_rows(text, delimiter), at, delimiter)

    delimiter = _likeliest(lines, delimiters) if kind == ".csv" else "\t"
    rows = _rows(text, delimiter) if kind == ".csv" or "\t" in text else _lines(text)
    for at, row in enumerate(rows[: 1 if kind not in (".csv", ".tsv") else 2]):
        name = "".join(row.cells).strip().casefold()
        if name in ("term", "terms") or (kind in (".csv", ".tsv") and _is_column_name(row, at)):
            return _under_header(rows, at, delimiter)
    return _without_header(rows, delimiter)


def _is_column_name(row: Row, at: int) -> bool:
    """Below a title, "Word" is a header, and "word" is more likely a term."""
    name = "".join(row.cells).strip()
    return field_named(name) == "text" and (at == 0 or not name.islower())


def _header_among(sample: list[list[str]], is_table: bool) -> int | None:
    """Find a row that names two fields, or a first wide row that names one and is short."""
    wide = [at for at, cells in enumerate(sample) if filled(cells) > 1]
    for at in wide:
        fields = by_field(sample[at])
        is_short = all(len(cell.split()) <= 3 and number(cell) is None for cell in sample[at])
        if len(fields) > 1 or (fields and is_short and is_table and at == wide[0]):
            return at
    return None


def _likeliest(lines: list[str], delimiters: Sequence[str]) -> str:
    """Return the delimiter that comes first in most lines. Definitions are full of the others."""
    bare = (_LOCANTS.sub("", _QUOTED.sub("", line), count=1) for line in lines)
    firsts = Counter(next((c for c in line if c in delimiters), "") for line in bare)
    return max(reversed(delimiters), key=firsts.__getitem__)


def _rows(text: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[Row]:
    tidy = io.StringIO(re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE))
    reader = csv.reader(
        tidy, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    )
    rows, line = [], 1
    try:
        for cells in reader:
            rows += [Row(line, cells)] if filled(cells) else []
            line = reader.line_num + 1
            if len(rows) > MAX_TERMS + _HEADER_ROWS:
                break
    except csv.Error as error:
        if delimiter == "\t" and quoting != csv.QUOTE_NONE:  # Many such files never quote a cell.
            return _rows(text, delimiter, csv.QUOTE_NONE)
        raise TermError(f"Line {line} opens a quote that doesn't end its cell. Mend it.") from error
    return rows


def _lines(text: str) -> list[Row]:
    lines = ((at, line.strip()) for at, line in enumerate(io.StringIO(text), 1) if line.strip())
    return [
        Row(at, [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(line)) else line])
        for at, line in islice(lines, MAX_TERMS + _HEADER_ROWS)
    ]


def _under_header(rows: list[Row], at: int, delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in rows[:at]:
        logger.warning("Line %d is above the header, so it is taken as a title: %r", line, cells[0])
    names, body = rows[at].cells, rows[at + 1 :]
    if len(names) == 1:
        body = [Row(line, [delimiter.join(cells).rstrip(delimiter)]) for line, cells in body]
    body = _with_whole_locants(body, len(names), delimiter)
    if long := next((row for row in body if filled(row.cells[len(names) :])), None):
        raise TermError(
            f"Line {long.line} has more cells than the header. Quote any {delimiter!r} in a cell."
        )

    fields = by_field(names)
    others = [i for i, name in enumerate(names) if name.strip() and i not in fields.values()]
    if "text" not in fields:
        candidates = [column for column in others if not _holds_numbers(body, column)]
        if len(candidates) != 1:
            raise TermError(
                f"Can't tell which of {names} holds the terms. Name that column 'term'."
            )
        fields["text"] = candidates[0]
    if unused := [
        names[i] for i in others if i != fields["text"] and names[i] not in _MINED_COLUMNS
    ]:
        logger.warning("The terms are in the column %r. Unused: %r", names[fields["text"]], unused)
    return _records(body, fields, delimiter)


def _without_header(rows: list[Row], delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The term comes first. Numbers after it are its frequency, and text is its definition."""
    rows = _with_whole_locants(rows, _usual_width(rows), delimiter)
    advice = f"Put a header such as term{delimiter}definition above the terms."
    is_wide = [filled(row.cells) > 1 for row in rows]
    if any(is_wide[1:_HEADER_ROWS]) and not is_wide[0]:
        rest = is_wide[is_wide.index(True) :]
        if len(rest) > 2 and sum(rest) > 0.9 * len(rest):
            raise TermError(f"Line {rows[0].line} could be a title or a term. {advice}")
    if any(is_wide) and _holds_numbers(rows, 0) and not _holds_numbers(rows, 1):
        raise TermError(f"The first column could be terms or row numbers. {advice}")

    fields = {"text": 0}
    for column in range(1, max((len(row.cells) for row in rows), default=0)):
        name = "frequency" if _holds_numbers(rows, column) else "definition"
        if first := next((row for row in rows if filled(row.cells[column : column + 1])), None):
            if name in fields or (delimiter == "," and _usual_width(rows) <= column):
                cell = first.cells[column].strip()
                raise TermError(
                    f"Can't tell what {cell!r:.40} is, on line {first.line}. {advice} "
                    "Quote any comma in a cell."
                )
            fields[name] = column
    return _records(rows, fields, delimiter)


def _records(
    rows: list[Row], fields: dict[str, int], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in rows:
        record = {name: plain(cells[at]) for name, at in fields.items() if at < len(cells)}
        # Semicolons suggest a decimal comma, but don't prove one.
        if delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", record.get("frequency", "")):
            raise TermError(
                f"Line {line}: is {record['frequency']} over 1000? Drop the separator, or a digit."
            )
        yield line, record


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def _holds_numbers(rows: list[Row], column: int) -> bool:
    cells = [cell for row in rows for cell in row.cells[column : column + 1] if cell.strip()]
    return sum(number(cell) is not None for cell in cells) > len(cells) / 2


def _with_whole_locants(rows: list[Row], width: int, delimiter: str) -> list[Row]:
    """Mend chemical names that an unquoted comma has cut."""
    is_numbered = _holds_numbers(rows, 0)

    def mended(cells: list[str]) -> list[str]:
        is_cut = len(cells) > width or (not is_numbered and re.fullmatch(r"\d+|[NOS]", cells[0]))
        if is_cut and "," not in cells[0] and (found := _LOCANTS.match(",".join(cells))):
            return [found[0], *cells[found[0].count(",") + 1 :]]
        return cells

    return [Row(line, mended(cells)) for line, cells in rows] if delimiter == "," else rows
