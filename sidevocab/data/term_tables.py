"""Tables of terms: which row is the header, and which column holds the terms."""

import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sidevocab.data.spelling import visible
from sidevocab.data.spreadsheets import (
    HEADER_ROWS,
    IsWanted,
    Row,
    column_index,
    csv_table,
    filled,
    find_header,
    fitted,
    listing,
    log_skipped,
    plain,
    same_name,
    sheet_tables,
)
from sidevocab.data.term_fields import (
    PICK_COLUMN,
    Column,
    Entry,
    by_field,
    decimal_marks,
    field_named,
    frequency,
    readings,
)
from sidevocab.data.term_items import BULLET, item_entries
from sidevocab.errors import TermError
from sidevocab.files import kind_of

logger = logging.getLogger(__name__)

_LAYOUT = f"Start the table with a header such as 'term,definition', or {PICK_COLUMN}."
_SURE_NAMES = "term", "terms", "preferred term", "术语", "術語"
_MINED_COLUMNS = "pieces", "tokens saved", "specificity"
# Up to three words without an article, or up to four Han characters.
_LABEL = re.compile(
    r"(?i)(?!(an?|the|to) )([^\W\u4e00-\u9fff]+\b[ ./-]*){1,3}|[\u4e00-\u9fff]{1,4}|#"
)
_USUAL_NAME = re.compile(r"(?i)(id|code|use|class|type|category|note|comment|label|effect)s?")
_CODE = re.compile(r"[A-Za-z]{0,8}[-:_ ]?\d[\d.-]*[A-Z]?")
_TOTAL = re.compile(r"((Grand |GRAND )?(Total|TOTAL)|Grand total|Sum|SUM|[合总總][计計])[:：]?")
# As in 1,2-dichloroethane and N,N-dimethylformamide, which a CSV that was typed leaves unquoted.
_LOCANTS = re.compile(r"(?m)^(?:(?:\d\d?|[NOS])'?,){1,12}(?:\d\d?|[NOS])'?-[^\W\d][^,;|\t\n]*")
_DITTO_MARKS = '"', "〃", "″"
_DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")


def csv_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a CSV or TSV file."""
    text = re.sub(r'(?m)^```\w*$|(?<=[^"]") +(?=[,;\t]|$)', "", text)
    if 2 * len(re.findall(r"(?m)^\d+,", text)) < text.count("\n"):  # Unless the rows are numbered.
        text = _LOCANTS.sub(r'"\g<0>"', text)
    rows, delimiter = csv_table(io.StringIO(text), _wanted(column), kind_of(path) != ".csv")
    return table_entries(rows, path, column, delimiter)


def workbook_entries(path: Path, column: Column) -> Iterator[Entry]:
    """Yield the entries of an Excel workbook."""
    for rows in sheet_tables(path, _wanted(column)):
        yield from table_entries(rows, path, column)


def table_entries(
    table: Iterable[Row], path: Path, column: Column, delimiter: str = ""
) -> Iterable[Entry]:
    """Return a record for each row. Raise `TermError` if the table has several readings."""
    rows = [row for row in table if visible("".join(row.cells)[:200]).strip()]
    comments = {
        row.line: row.cells[0]
        for row in rows
        if column is None and row.cells[0].startswith("# ") and filled(row.cells) == 1
    }
    log_skipped(path, "the comments", [*comments.values()])
    if not (rows := [row for row in rows if row.line not in comments]):
        return []
    at = _header_index(rows, column)
    if at is not None:
        log_skipped(path, "the titles", [row.cells[0] for row in rows[:at]])
        fields = fields_by_name(rows[at].cells, path, column)
        rows = list(fitted(rows[at + 1 :], rows[at].cells, delimiter))
    else:
        fields = _fields_by_position(rows, column)
        if column is None and len(fields) == 1:  # It may be a list that was pasted in.
            return item_entries([(row.line, row.cell(fields["text"])) for row in rows], path)
        logger.warning("%s: no header. The terms are in column %d.", path, fields["text"] + 1)
    return records(rows, fields, path, delimiter)


def fields_by_name(names: list[str], path: Path, column: Column) -> dict[str, int]:
    """Return the index of each field in a header, and log the columns that aren't read."""
    fields = by_field(names)
    if column is not None:
        index = column_index(column)
        index = next((at for at, name in enumerate(names) if same_name(name, column)), index)
        if index is None or not 0 <= index < len(names):
            raise TermError(f"There is no column {column!r} in {listing(names)}. {_LAYOUT}")
        fields = {field: at for field, at in fields.items() if at != index} | {"text": index}
    elif not any(map(_is_sure, names)) and [*map(field_named, names)].count("text") != 1:
        raise TermError(f"Can't tell which of {listing(names)} holds the terms. {_LAYOUT}")
    unused = [name for at, name in enumerate(names) if at not in fields.values() and name.strip()]
    unused = [name for name in unused if name not in _MINED_COLUMNS]
    if unused or not _is_sure(names[fields["text"]]):
        skipped = f" Skipped: {listing(unused)}." if unused else ""
        logger.warning(
            "%s: the terms are in the column %r.%s", path, names[fields["text"]], skipped
        )
    return fields


def records(
    rows: Sequence[Row], fields: dict[str, int], path: Path, delimiter: str = ""
) -> Iterator[Entry]:
    """Yield a record for each row but a last one of totals, given the index of each field."""
    if rows and _is_total(rows[-1].cells):
        logger.warning("%s: skipped the total on line %d.", path, rows[-1].line)
        rows = rows[:-1]
    counts = [row.cell(fields["frequency"]) for row in rows] if "frequency" in fields else []
    marks = decimal_marks(counts, delimiter)
    above: dict[str, str] = {}
    for at, row in enumerate(rows):
        cells = {name: plain(row.cell(index)) for name, index in fields.items()}
        cells |= {name: above[name] for name in above if cells[name] in _DITTO_MARKS}
        above = {name: cell for name, cell in cells.items() if name != "text"}
        try:
            if _DATE.fullmatch(cells["text"]):
                raise TermError("Excel made a date of the term. Format it as text.")
            count = frequency(counts[at], marks) if counts else None
        except TermError as error:
            raise TermError(f"Line {row.line}: {error}") from error
        text = BULLET.sub("", cells["text"])
        yield f"Line {row.line}", cells | {"text": text, "frequency": count}


def _is_total(cells: list[str]) -> bool:
    label, *sums = filter(None, map(str.strip, cells))
    are_sums = all(readings(cell.rstrip("%")) for cell in sums)
    return len(cells) > 1 and are_sums and bool(_TOTAL.fullmatch(label))


def _wanted(column: Column) -> IsWanted:
    if column is None:
        return lambda cell: field_named(cell) == "text"
    return lambda cell: column_index(column) is None and same_name(cell, column)


def _is_sure(name: str) -> bool:
    return name.strip().casefold() in _SURE_NAMES


def _header_index(rows: Sequence[Row], column: Column) -> int | None:
    """Return the index of the header, or None if there is none."""
    top, sample = rows[:HEADER_ROWS], rows[:100]
    if column is not None and column_index(column) is None:
        return next((at for at, row in enumerate(top) if any(map(_wanted(column), row.cells))), 0)
    is_list = 2 * sum(filled(row.cells) > 1 for row in sample) <= len(sample)

    def is_header(cells: list[str]) -> bool:
        is_sure, fields = any(map(_is_sure, cells)), by_field(cells)
        if column is not None:
            is_sure |= same_name(cells[0], "id") and column_index(column) != 0
            return (is_sure or len(fields) > 1) and not _recurs(cells, top)
        is_first = cells is top[0].cells
        if filled(cells) == 1:
            return is_list and "text" in fields and (is_sure or is_first or cells[-1].istitle())
        is_ragged = 2 * sum(len(row.cells) > 1 for row in sample) <= len(sample) > 2
        if not is_first and (is_ragged if is_sure else is_list):
            return False  # One line of a list holds a comma.
        # "token, smallest unit" could as well be the first entry of a glossary.
        is_entry = any(cell.islower() and " " in cell.strip() for cell in cells)
        return (
            is_sure or len(fields) > 1 or ("text" in fields and _is_labels(cells) and not is_entry)
        )

    at = find_header(top, is_header)
    if at is not None or column is not None:
        return at
    # What stands above a later header is as wide as that, and so may be terms.
    for at, (line, cells, _) in enumerate(top[:3]):
        is_sure = any(map(_is_sure, cells))
        if is_header(cells) and (is_sure or not is_list):
            if is_sure and (len(by_field(cells)) > 1 or (at == 1 and not cells[0].islower())):
                return at
            raise TermError(f"Line {line} could be a header or a term. {_LAYOUT}")
    return None


def _fields_by_position(rows: Sequence[Row], column: Column) -> dict[str, int]:
    """The term comes first. Numbers after it are its frequency, and text is its definition."""
    columns = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell.strip()})
    cells = {at: [cell for row in rows if (cell := row.cell(at).strip())] for at in columns[:4]}
    if (index := column_index(column)) is not None:
        if index not in columns:
            raise TermError(f"There is no column {column} in {listing(rows[0].cells)}. {_LAYOUT}")
        return {"text": index}
    first, *others = cells
    fields = {"text": first}
    for at in others:
        name = "frequency" if _are_numbers(cells[at]) else "definition"
        if name in fields or 2 * sum(at < len(row.cells) for row in rows) <= len(rows):
            line = next(row.line for row in rows if row.cell(at).strip())
            raise TermError(
                f"Can't tell what {cells[at][0]!r:.40} is, on line {line}. Give each term a line "
                f"of its own, and quote any comma in it. {_LAYOUT}"
            )
        fields[name] = at
    top, terms = rows[0].cells, cells[first]
    are_codes = "definition" in fields and terms[2:] and all(map(_CODE.fullmatch, terms[1:]))
    if others and (are_codes or _are_numbers(terms) or not re.search(r"[^•*–-]", "".join(terms))):
        raise TermError(f"The first column could be terms, codes or row numbers. {_LAYOUT}")
    if others and filled(top) == 1 and rows[2:] and all(filled(row.cells) > 1 for row in rows[1:]):
        raise TermError(f"Line {rows[0].line} could be a title or a term. {_LAYOUT}")
    if _could_be_header(rows):
        raise TermError(f"Line {rows[0].line} could be a header or a term. {_LAYOUT}")
    return fields


def _could_be_header(rows: Sequence[Row]) -> bool:
    """Return whether the first row stands out by its capitals, or reads as the names of columns."""
    names = {at: cell.strip() for at, cell in enumerate(rows[0].cells) if cell.strip()}
    below = "".join(row.cell(at) for row in rows[1:] for at in names)
    is_capitalised = all(name[0].isupper() and not name.isupper() for name in names.values())
    if is_capitalised and below.islower() and (len(names) > 1 or rows[2:]):
        return True
    words = [re.split("[ _]", name) for name in names.values()]
    is_named = any(field_named(last) or _USUAL_NAME.fullmatch(last) for *_, last in words)
    styles = {(name.isupper(), name[0].isupper()) for name in names.values()}
    is_terse = len(styles) == 1 and (is_capitalised or all(len(parts) == 1 for parts in words))
    is_like_names = len(names) > 1 and (is_named or is_terse) and _is_labels(rows[0].cells)
    return is_like_names and not _recurs(rows[0].cells, rows)


def _is_labels(cells: Sequence[str]) -> bool:
    """Return whether each cell is blank or could name a column, unlike a number or a sentence."""
    names = (re.sub(r"\(.*\)", "", cell[:100]).strip() for cell in cells)
    return all(not name or (_LABEL.fullmatch(name) and not readings(name)) for name in names)


def _recurs(cells: list[str], rows: Sequence[Row]) -> bool:
    """Return whether a cell comes again in its column, as a value may and a header doesn't."""
    others = [row for row in rows if row.cells != cells]
    return any(cell and cell == row.cell(at) for at, cell in enumerate(cells) for row in others)


def _are_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(readings(cell.rstrip(".)"))) for cell in cells[:200]) >= len(cells[:200])
