"""Tables of terms: which row is the header, and which column holds the terms."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sidevocab.data.spreadsheets import (
    HEADER_ROWS,
    Row,
    column_index,
    filled,
    listing,
    plain,
    same_name,
)
from sidevocab.data.term_fields import Entry, by_field, field_named, number
from sidevocab.data.term_markup import BULLET
from sidevocab.errors import TermError
from sidevocab.files import kind_of

logger = logging.getLogger(__name__)

PICK_COLUMN = (
    "Pick the column with the terms with --terms-column (column=): its name, or its number if "
    "there is no header."
)

_SURE_NAMES = "term", "terms", "preferred term", "术语", "術語"
_MINED_COLUMNS = "pieces", "tokens saved", "specificity"
_KEY_NAME = re.compile(r"(?i)(?:.*[ _])?(?:id|code)|no\.?|#|index|序号|编号")
_CODE = re.compile(r"[A-Za-z]{0,8}[-:_ ]?\d[\d.-]*[A-Z]?")
_USUAL_LABEL = re.compile(
    r"(?i)category|class|type|label|notes?|comments?|类别|分类|类型|备注|说明"
)
_TOTAL = re.compile(r"(?:(?:Grand )?[Tt]otal|(?:GRAND )?TOTAL|Sum|SUM|合计|总计|合計|總計)[:：]?")
_DITTO_MARKS = '"', "〃", "″"
_DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")


def table_entries(
    rows: Sequence[Row], path: Path, column: str | int | None, delimiter: str = ""
) -> Iterator[Entry]:
    """Yield a record for each row, and log which columns are read.

    Args:
        rows: The rows that aren't blank. There must be one.
        path: The file.
        column: The name or the number of the column with the terms, if the user gave one.
        delimiter: What parts the cells, in a text file.

    Raises:
        TermError: If the table could be read in several ways, or a row doesn't fit it.
    """
    at = _find_header(rows, column, is_table=kind_of(path) in (".csv", ".tsv", ".xlsx"))
    if at is None:
        fields = _fields_by_position(rows, path, column, delimiter)
    else:
        if at:
            titles = listing([row.cells[0] for row in rows[:at]])
            logger.warning("%s: skipped what stands above the header: %s.", path, titles)
        names, rows = rows[at].cells, rows[at + 1 :]
        fields = _fields_by_name(names, path, column)
        if len(names) == 1:
            rows = [Row(line, [delimiter.join(cells).rstrip(delimiter)]) for line, cells in rows]
        for row in rows if delimiter else ():
            if filled(row.cells[len(names) :]):
                advice = f"Quote any {delimiter!r} in a cell."
                raise TermError(f"Line {row.line} has more cells than the header. {advice}")
    if rows and _is_total(rows[-1]):
        logger.warning("%s: skipped the total on line %d.", path, rows[-1].line)
        rows = rows[:-1]
    return _records(rows, fields, delimiter)


def _find_header(rows: Sequence[Row], column: str | int | None, *, is_table: bool) -> int | None:
    """Return the index of the header among the first rows, or None if there is none.

    Args:
        rows: The rows that aren't blank.
        column: The name or the number of the column with the terms, if the user gave one.
        is_table: Whether the file's kind is a table. If not, a lone "Word" is a term.
    """
    top = rows[:HEADER_ROWS]
    index = column_index(column)
    if column is not None and index is None:
        for at, row in enumerate(top):
            if any(same_name(cell, column) for cell in row.cells):
                return at
        raise TermError(f"There is no column {column!r} in {listing(top[0].cells)}. {PICK_COLUMN}")
    wide = [at for at, row in enumerate(top) if filled(row.cells) > 1]
    for at in wide:
        if len(by_field(top[at].cells)) > 1:
            return at
    if index is not None:
        if wide and _is_sure_header(top[wide[0]], top[wide[0] + 1 :], index):
            return wide[0]
        return 0 if same_name(top[0].cell(index), "term") else None
    if wide and _is_header(top[wide[0]].cells):
        return wide[0]
    for at, row in enumerate(top[: 2 if is_table else 1]):
        name = "".join(row.cells).strip()
        # Below a title, "Word" is a header, and "word" is a term.
        is_name = is_table and field_named(name) == "text" and not (at and name.islower())
        if filled(row.cells) == 1 and (is_name or name.casefold() in ("term", "terms")):
            return None if at and name == "term" else at
    return None


def _is_sure_header(row: Row, below: Sequence[Row], picked: int) -> bool:
    """Return whether a row names a column of terms, or of ids beside the `picked` one."""
    names = {at: cell.strip().casefold() for at, cell in enumerate(row.cells)}
    return any(
        (name in _SURE_NAMES or (name == "id" and at != picked)) and not _recurs(row, below, at)
        for at, name in names.items()
    )


def _recurs(row: Row, below: Sequence[Row], column: int) -> bool:
    """Return whether a cell comes again in its column, as a value may and a header doesn't."""
    return any(other.cell(column) == row.cell(column) for other in below)


def _is_header(cells: Sequence[str]) -> bool:
    """Return whether a row names one known column, and holds neither a number nor a sentence."""
    is_named = by_field(list(cells)) or any(_KEY_NAME.fullmatch(cell.strip()) for cell in cells[:1])
    is_short = all(len(cell.split()) <= 3 and number(cell) is None for cell in cells)
    return bool(is_named) and (is_short or same_name(cells[0], "term"))


def _fields_by_name(names: list[str], path: Path, column: str | int | None) -> dict[str, int]:
    fields = by_field(names)
    if column is not None:
        index = column_index(column)
        if index is None:
            index = next(at for at, name in enumerate(names) if same_name(name, column))
        if not 0 <= index < len(names):
            raise TermError(f"There is no column {column} in {listing(names)}. {PICK_COLUMN}")
        fields = {field: at for field, at in fields.items() if at != index} | {"text": index}
    elif "text" not in fields or not _is_unrivalled(names, fields):
        raise TermError(f"Can't tell which of {listing(names)} holds the terms. {PICK_COLUMN}")
    if filled(names) > 1 or not same_name(names[fields["text"]], "term"):
        used = set(fields.values())
        unused = [name for at, name in enumerate(names) if at not in used and name.strip()]
        unused = [name for name in unused if name not in _MINED_COLUMNS]
        skipped = f" Skipped: {listing(unused)}." if unused else ""
        logger.warning(
            "%s: the terms are in the column %r.%s", path, names[fields["text"]], skipped
        )
    return fields


def _is_unrivalled(names: list[str], fields: dict[str, int]) -> bool:
    """Return whether the column that was found by its name is surely the one with the terms."""
    name = names[fields["text"]].strip()
    if name.casefold() in _SURE_NAMES:
        return True
    # "token, smallest unit" could as well be the first entry of a glossary.
    is_entry = len(fields) == 1 and name.islower() and any(" " in cell.strip() for cell in names)
    return not is_entry and sum(field_named(other) == "text" for other in names) == 1


def _fields_by_position(
    rows: Sequence[Row], path: Path, column: str | int | None, delimiter: str
) -> dict[str, int]:
    """The term comes first. Numbers after it are its frequency, and text is its definition."""
    columns = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell.strip()})
    index = column_index(column)
    if index is not None and index not in columns:
        raise TermError(f"There is no column {column} in {listing(rows[0].cells)}. {PICK_COLUMN}")
    fields = {"text": columns[0] if index is None else index}
    if index is None and len(columns) > 1:
        _check_no_header(rows, columns[:3])
        for at in columns[1:]:
            name = "frequency" if _holds_numbers(rows, at) else "definition"
            is_ragged = delimiter == "," and 2 * sum(at < len(row.cells) for row in rows) <= len(
                rows
            )
            if name in fields or is_ragged:
                row = next(row for row in rows if row.cell(at).strip())
                raise TermError(
                    f"Can't tell what {row.cell(at).strip()!r:.40} is, on line {row.line}. Give "
                    f"each term a line of its own, and quote any comma in it. {PICK_COLUMN}"
                )
            fields[name] = at
    if len(columns) > 1 or kind_of(path) in (".csv", ".tsv", ".xlsx"):
        logger.warning(
            "%s: read without a header. The terms are in column %d, from %s on.",
            path,
            fields["text"] + 1,
            listing([rows[0].cell(fields["text"])]),
        )
    return fields


def _check_no_header(rows: Sequence[Row], columns: Sequence[int]) -> None:
    """Raise `TermError` if the first row or column seems to be of another sort than the rest."""
    first, body = rows[0], rows[1:]
    if _holds_numbers(rows, columns[0]) or not any(
        re.search(r"[^\s.•*–-]", row.cell(columns[0])) for row in body or rows
    ):
        raise TermError(f"The first column could be terms or row numbers. {PICK_COLUMN}")
    has_codes = len(body) > 1 and all(_CODE.fullmatch(row.cell(columns[0]).strip()) for row in body)
    if has_codes and not _holds_numbers(rows, columns[1]):
        raise TermError(f"The first column could be terms or codes. {PICK_COLUMN}")
    if filled(first.cells) == 1:
        if len(body) > 2 and sum(filled(row.cells) > 1 for row in body) > 0.9 * len(body):
            raise TermError(f"Line {first.line} could be a title or a term. {PICK_COLUMN}")
        return
    styles = {_style(first.cell(at)) for at in columns}
    is_label = len(styles) == 1 and all(len(cell.split()) <= 3 for cell in first.cells)
    for at in columns:
        below = {_style(row.cell(at)) for row in body if row.cell(at).strip()}
        stands_out = is_label and styles <= {"upper", "capitalised"} and not below & styles
        heads_numbers = below == {"number"} and _style(first.cell(at)) == "other"
        is_usual = at != columns[0] and _USUAL_LABEL.fullmatch(first.cell(at).strip())
        if below and (stands_out or heads_numbers or (is_usual and not _recurs(first, body, at))):
            raise TermError(f"Line {first.line} could be a header or a term. {PICK_COLUMN}")


def _style(cell: str) -> str:
    cell = cell.strip()
    if not cell or number(cell) is not None:
        return "number"
    return "upper" if cell.isupper() else "capitalised" if cell[0].isupper() else "other"


def _holds_numbers(rows: Sequence[Row], column: int) -> bool:
    cells = [cell for row in rows if (cell := row.cell(column).strip())]
    return sum(number(cell.rstrip(".)")) is not None for cell in cells) > len(cells) / 2


def _is_total(row: Row) -> bool:
    """Return whether a row holds "Total" and numbers, as a spreadsheet's last row often does."""
    label, *rest = filter(None, map(str.strip, row.cells))
    if not rest:
        label, *rest = re.split(r"(?<=[:：])\s*(?=\d)", label, maxsplit=1)
    is_sum = all(number(cell.rstrip("%")) is not None for cell in rest)
    has_room = bool(rest) or len(row.cells) > 1
    return label != "total" and bool(_TOTAL.fullmatch(label)) and is_sum and has_room


def _records(rows: Sequence[Row], fields: dict[str, int], delimiter: str) -> Iterator[Entry]:
    above: dict[str, str] = {}
    for row in rows:
        record = {name: plain(row.cell(at)) for name, at in fields.items()}
        for name, cell in above.items():
            if name != "text" and record[name] in _DITTO_MARKS:
                record[name] = cell
        if bullet := BULLET.match(record["text"]):
            record["text"] = record["text"][bullet.end() :]
        if _DATE.fullmatch(record["text"]):
            raise TermError(f"Line {row.line}: Excel made a date of the term. Format it as text.")
        # Semicolons suggest a decimal comma, but don't prove one.
        if delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", record.get("frequency", "")):
            raise TermError(
                f"Line {row.line}: is {record['frequency']} over 1000? Drop the separator, or a "
                "digit."
            )
        yield f"Line {row.line}", record
        above = record
