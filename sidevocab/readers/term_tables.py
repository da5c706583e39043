"""Terms in tables, in plain lists, and in the vocabularies of WordPiece, SentencePiece and jieba.

A table needs a header, unless its first row is clearly an entry. An ambiguous layout is refused,
and the message names the option that resolves it.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import regex

from sidevocab.errors import TermError
from sidevocab.files import kind_of
from sidevocab.readers import tables
from sidevocab.readers.tables import (
    Column,
    Row,
    column_index,
    indices_named,
    listing,
    log_skipped,
    unescaped,
    unquoted,
)
from sidevocab.readers.term_fields import (
    PICK_COLUMN,
    Entry,
    abbreviates,
    decimal_marks,
    field_indices,
    field_named,
    numbers_in,
    parse_frequency,
    visible,
)
from sidevocab.terms import UNSPACED_LETTER

Lines = dict[int, str]
"""The lines that aren't blank, by their numbers."""

# Patterns for tables.
_LAYOUT = f"Start the table with a header such as 'term,definition', or {PICK_COLUMN}."
_TERM = re.compile(r"(?i)\s*(terms?|preferred term|术语|術語)\s*")  # Always a header.
_MINED_COLUMNS = "pieces", "tokens saved", "specificity"  # `Survey.save` writes these too.
# Tells a sentence from a column name, by an article, its punctuation or its length.
_PROSE = re.compile(r"(?i)^(an?|the|to) |[,;] |\w{4}\.$|[，。]|\S( \S+){4} |[\u4e00-\u9fff]{8}")
_CODE = re.compile(r"[A-Za-z]{0,8}[-:_ ]?\d[\d.-]*[A-Z]?|\W")  # Such as I48 or C-0042.
_TOTAL = re.compile(r"((Grand |GRAND )?(Total|TOTAL)|Grand total|Sum|SUM|[合总總][计計])[:：]?")
_FENCE = re.compile(r"(?m)^```\w*$")
_COMMENT = re.compile(r"# [^,;\t]*[,;\t]*$")
_LOCANTS = re.compile(r"((\d\d?|[NOS])'?,)+(\d\d?|[NOS])'?-[^\W\d]")  # As in 1,2-dichloroethane.

BULLET = r"[•◦▪▫‣●○■□◆➢➤\uf0b7\uf0a7]\s*"
"""A pattern for a bullet that is never a part of a term. The last two are Word's."""

# Patterns for lists.
_LEADING_BULLET = re.compile(f"^{BULLET}")
_MARKER = regex.compile(
    rf"{BULLET}|o\t|(?P<sign>[-*+–—·])\s+(\[[ xX]\]\s+)?|\d+\.(\s+|(?=\p{{L}}{{2}}))"
    r"|\(?(\d+|[a-z])\)\s+|(（?\d+|[一二三四五六七八九十]+)[、．）]\s*|[①-⑳]\s*"
)
_HEADING_OR_RULE = regex.compile(r"#+ .*|```\w*|([-=*_] ?){3,}|(Total|合计)[:：]\s*\d+")
# A bold term and its definition, a term in backticks, or a term and what follows a tab.
_ITEM = regex.compile(
    r"\*\*(?P<term>.+?)[:：]?\*\*[\s–—:：-]*(?P<definition>.*)|`(?P<term>[^`]+)`"
    r"|(?P<term>[^\t]*)\s*((?P<count>\d+)|(?P<definition>.*))"
)
# A definition, a row of terms, an outline, or the syntax of LaTeX or JSON.
_NOTATION = regex.compile(
    r'\S(: |：| ([-–—=→|]|=>|->) )\S|\w\w\|\w|[\w"][,;，；、]\d*$'
    r'|^(\d+(\.\d+)+|([a-z]|[ivx]{2,}|[IVX]{2,})\.|>) |^\\\w+.*\}\{|^[\[{]\s*["{]|^[][{}]$'
)
_ROW_OF_TERMS = regex.compile(r"(([,;] |[，；、]).+){2}")
_WORDPIECE_WORD = regex.compile(r"(?!##.|\[(PAD|UNK|CLS|SEP|MASK|unused\d+)\]$|</?[A-Za-z]+>$)")
# A token without "▁" continues a word, unless its script has no spaces.
_SENTENCEPIECE_WORD = regex.compile(rf"▁+[^▁]|{UNSPACED_LETTER}")
_JIEBA_LINE = regex.compile(
    r"(?P<term>.+?)(\s+(?P<count>\d+))?(\s+(?P<tag>eng|nrfg|nrt|n[grstzw]|a[dgn]|d[fg]|m[gq]"
    r"|r[grz]|tg|u[dgjlvz]|v[dginq]|zg|[a-vxyz]|userword))?"
)
_WHOLE_LINES = "To take each line whole, pass --terms-column 1 (column=1)."


def text_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a `.txt` file, which tabs or a header make a table."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    has_tabs = any("\t" in line and (column or not _MARKER.match(line)) for line in lines)
    names = [unquoted(name) for name in re.split("[,;]", lines[0][:2000])]
    has_header = len(field_indices(*names)) > 1 or (names[1:] and indices_named("term", names[:1]))
    has_cells = has_header and re.search("[,;]", lines[:2][-1])
    if has_tabs or has_cells or (column is not None and column_index(column) != 0):
        return csv_entries(text, path, column)
    return line_entries(text, path, column)


def csv_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a CSV or TSV file."""
    lines = io.StringIO(_FENCE.sub("", text))
    rows = tables.csv_rows(lines, partial(names_terms, column), is_tsv=kind_of(path) != ".csv")
    return _table_entries(list(rows), path, column)


def workbook_entries(path: Path, column: Column) -> Iterator[Entry]:
    """Yield the entries of an Excel workbook."""
    for rows in tables.sheets_in(path, partial(names_terms, column)):
        yield from _table_entries(rows, path, column)


def _table_entries(rows: list[Row], path: Path, column: Column) -> Iterable[Entry]:
    """Read a table by its header, or else by the picked column, or else by its columns' order."""
    remarks = {row.line: row.cells[0] for row in rows if not column and _COMMENT.match(row.source)}
    if rows and _is_total(rows[-1].cells):
        remarks[rows[-1].line] = " ".join(rows[-1].cells)
    log_skipped(path, "the rows", [*remarks.values()])
    rows = [row for row in rows if row.line not in remarks and visible("".join(row.cells)[:200])]
    if not rows:
        return []
    if (at := _header_index(rows, column)) is not None:
        log_skipped(path, "the titles", [row.cells[0] for row in rows[:at]])
        body = list(tables.rows_under(rows[at].cells, rows[at + 1 :]))
        return row_entries(body, header_fields(rows[at].cells, path, column))
    used = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell.strip()})
    if column is not None:
        if (index := column_index(column)) is None or index not in used:
            raise TermError(f"There is no column {column!r} in {listing(rows[0].cells)}. {_LAYOUT}")
        return row_entries(rows, {"text": index})
    if len(used) > 1:
        return row_entries(rows, _positional_fields(rows, used))
    return _list_entries(_only_column(rows, used[0]), path)


def names_terms(column: Column, cell: str) -> bool:
    """Return whether a header's cell names the column with the terms."""
    if column is None:
        return field_named(cell) == "text"
    return column_index(column) is None and bool(indices_named(column, [cell]))


def header_fields(names: list[str], path: Path, column: Column) -> Mapping[str, int]:
    """Return the index of each field in a header, and log the columns that aren't read."""
    fields = field_indices(*names)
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


def row_entries(rows: Sequence[Row], fields: Mapping[str, int]) -> Iterator[Entry]:
    """Yield a record for each row, given the index of each field."""
    counts = [row.cell(fields["frequency"]) if "frequency" in fields else "" for row in rows]
    marks = decimal_marks([count for count in counts if count], rows[0].delimiter if rows else "")
    for row, count in zip(rows, counts, strict=True):
        cells = {name: unescaped(row.cell(at)) for name, at in fields.items()}
        text = cells.pop("text")
        text = _LEADING_BULLET.sub("", text) or text
        try:
            if fields["text"] == 0 and _LOCANTS.match(row.source) and "," not in text:
                raise TermError("Its first comma may be a part of the term. Quote the term.")
            if not {'"', "〃"}.isdisjoint(cells.values()):
                raise TermError("It has a ditto mark. Write the cell out.")
            frequency = parse_frequency(count, marks)
        except TermError as error:
            raise TermError(f"Line {row.line}: {error}") from error
        yield f"Line {row.line}", {**cells, "text": text, "frequency": frequency}


def _header_index(rows: Sequence[Row], column: Column) -> int | None:
    """Return the index of the header, or None. Raise `TermError` if the titles may be terms."""
    at = tables.find_header(rows, partial(_is_header, column))
    if at is None and rows[1:] and any(map(_TERM.fullmatch, cells := rows[1].cells)):
        is_header = len(field_indices(*cells)) > 1 or (cells[0].istitle() and not _is_entry(cells))
        return 1 if is_header else None  # A title may be as wide as the header.
    is_in_list = at and not any(row.cells[1:] for row in rows[at + 1 :])
    if at and is_in_list and column is None and not any(map(_TERM.fullmatch, rows[at].cells)):
        raise TermError(f"Line {rows[at].line} could be a header or a term. {_LAYOUT}")
    return at


def _is_header(column: Column, cells: list[str]) -> bool:
    """Return whether a row names the column with the terms."""
    if column is not None and column_index(column) is None:
        return bool(indices_named(column, cells))
    fields = field_indices(*cells)
    if any(map(_TERM.fullmatch, cells)) or ("text" in fields and len(fields) > 1):
        return True
    if column is not None:
        starts_with_id = bool(indices_named("id", cells[:1]))
        return len(fields) > 1 or (starts_with_id and column_index(column) != 0)
    # "token, smallest unit" could as well be the first entry of a glossary.
    has_phrase = any(cell.islower() and " " in cell.strip() for cell in cells)
    return "text" in fields and not (has_phrase or _is_entry(cells))


def _is_entry(cells: list[str]) -> bool:
    """Return whether a row gives a number, a sentence or a full form, so isn't a header."""
    term, *others = filter(None, map(str.strip, cells))
    return any(
        numbers_in(cell) or _PROSE.search(cell) or abbreviates(term, cell) for cell in others
    )


def _positional_fields(rows: Sequence[Row], used: Sequence[int]) -> dict[str, int]:
    """Return the fields of a table with no header: the term, then a frequency or a definition."""
    first = rows[0]
    if not _is_entry(first.cells) or any(len(field_indices(*row.cells)) > 1 for row in rows[:10]):
        raise TermError(
            f"Line {first.line} could be a header or a term. Give each term a line of its own, and "
            f"quote any comma in it. {_LAYOUT}"
        )
    fields = {"text": used[0]}
    for at in used[1:]:
        name = "frequency" if numbers_in(first.cell(at)) else "definition"
        if name in fields or not first.cell(at).strip():
            raise TermError(f"Can't tell what column {at + 1} holds. {_LAYOUT}")
        fields[name] = at
    terms = [row.cell(used[0]).strip() for row in rows]
    are_codes = "definition" in fields and terms[2:] and all(map(_CODE.fullmatch, terms[1:]))
    if are_codes or all(map(numbers_in, terms)):
        raise TermError(f"The first column could be terms, codes or row numbers. {_LAYOUT}")
    return fields


def _only_column(rows: Sequence[Row], index: int) -> Lines:
    """Return the cells of the one filled column of a table with no header, if they are terms."""
    first, *others = cells = [unescaped(row.cell(index)) for row in rows]
    field = field_named(first)
    are_values = all(numbers_in(cell) or _PROSE.search(cell) for cell in cells[bool(field) :])
    if field in ("definition", "full_form") or (are_values and (field or index)):
        raise TermError(f"Column {index + 1} seems to describe terms that are missing. {_LAYOUT}")
    if first.istitle() and others[1:] and "".join(others).islower():
        raise TermError(f"Line {rows[0].line} could be a header or a term. {_LAYOUT}")
    return {row.line: cell for row, cell in zip(rows, cells, strict=True)}


def _is_total(cells: list[str]) -> bool:
    """Return whether a row is a spreadsheet's total."""
    label, *sums = filter(None, map(str.strip, cells))
    are_sums = all(numbers_in(cell.rstrip("%")) for cell in sums)
    return len(cells) > 1 and are_sums and bool(_TOTAL.fullmatch(label))


def line_entries(text: str, path: Path, column: Column) -> list[Entry]:
    """Return the entries of a list or a vocabulary. With a `column`, each line is taken whole."""
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = {at: line for at, line in numbered if visible(line[:100])}
    if lines and unquoted(lines[min(lines)]).casefold() in ("term", "terms"):
        del lines[min(lines)]
    if kind_of(path) == ".vocab":
        return _whole_words(lines, _SENTENCEPIECE_WORD, path)
    if column is not None:
        return [(f"Line {at}", unquoted(line)) for at, line in lines.items()]
    has_subwords = "vocab" in path.name.lower() and regex.search(r"(?m)^##\w", text)
    if has_subwords or {"[UNK]", "[PAD]"} <= {*lines.values()}:
        return _whole_words(lines, _WORDPIECE_WORD, path)
    if kind_of(path) == ".dict" or _is_jieba(lines):
        return _matched(lines, _JIEBA_LINE)
    return _list_entries(lines, path)


def _list_entries(lines: Lines, path: Path) -> list[Entry]:
    """Return an entry for each line, or for each item if most lines have a bullet or a number.

    Raises:
        TermError: If a marker could be a part of a term, or most lines hold more than a term.
    """
    body = {at: line for at, line in lines.items() if not _HEADING_OR_RULE.fullmatch(line)}
    markers = {at: match for at, line in body.items() if (match := _MARKER.match(line))}
    signs = {match["sign"] for match in markers.values()} - {None}
    is_list = 2 * len(markers) > len(body)
    # A line without a marker directly below an item is unlikely to be a heading or a remark.
    is_broken = any(at not in markers and at - 1 in markers for at in body)
    if (is_list and (is_broken or {"+", "-"} <= signs)) or (signs and not is_list):
        raise TermError(
            f"Line {min(markers)} could start with a list's marker, or with a part of the term. "
            f"Give every line the same marker, or none. {_WHOLE_LINES}"
        )
    if is_list:
        body = {at: body[at][match.end() :] for at, match in markers.items()}
    log_skipped(path, "the lines", [line for at, line in lines.items() if at not in body])
    body = {at: unquoted(_LEADING_BULLET.sub("", line)) for at, line in body.items()}
    _refuse_notation(body)
    return _matched(body, _ITEM)


def _refuse_notation(body: Lines) -> None:
    """Raise `TermError` if most lines hold more than a term, as "AF: a fast beat" does."""
    bare = {at: line[:300].split("\t")[0] for at, line in body.items() if line[:2] != "**"}
    unclear = [at for at, line in bare.items() if _NOTATION.search(line)]
    if len(body) == 1:
        unclear += [at for at, line in bare.items() if _ROW_OF_TERMS.search(line)]
    if 2 * len(unclear) > len(body):
        raise TermError(
            f"Line {unclear[0]} seems to hold more than a term: {body[unclear[0]]!r:.60}. Write "
            "one term a line, or give the file its format's suffix, such as .csv for a table with "
            f"the header 'term,definition'. {_WHOLE_LINES}"
        )


def _matched(lines: Lines, fields: regex.Pattern[str]) -> list[Entry]:
    """Return a record for each line, from the named groups of a pattern that fits any line."""
    matches = ((at, fields.fullmatch(line)) for at, line in lines.items())
    return [(f"Line {at}", match.groupdict()) for at, match in matches if match]


def _whole_words(lines: Lines, word: regex.Pattern[str], path: Path) -> list[Entry]:
    """Return the tokens of a vocabulary that are whole words."""
    tokens = {line.split("\t")[0]: at for at, line in lines.items()}
    kept = {token: at for token, at in tokens.items() if word.match(token) and token.isprintable()}
    log_skipped(path, "special tokens and subwords:", [one for one in tokens if one not in kept])
    words = {token.replace("▁", " ").strip(): at for token, at in kept.items()}
    return [(f"Line {at}", text) for text, at in words.items()]


def _is_jieba(lines: Lines) -> bool:
    """Return whether a Chinese word has a tag, or half of the lines have a frequency."""
    parsed = (
        _JIEBA_LINE.fullmatch(line[:300]) for line in lines.values() if not _MARKER.match(line)
    )
    found = [m for m in parsed if m and m["term"] != m[0] and regex.search(r"\p{Han}$", m["term"])]
    # A number or one letter alone may be a part of a name, as in 波音 747 and 维生素 c.
    is_tagged = any(m["tag"] and (m["count"] or len(m["tag"]) > 1) for m in found)
    if found and not is_tagged and 2 * len(found) < len(lines):
        raise TermError(
            f"{found[0][0]!r} could be one term, or a line of a jieba dictionary. For jieba, name "
            f"the file .dict. {_WHOLE_LINES}"
        )
    return bool(found)
