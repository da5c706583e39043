"""Markdown glossaries: tables, lists, bold terms, and headings that a paragraph follows."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from sidevocab.data.spreadsheets import Row, log_skipped, same_name
from sidevocab.data.term_fields import PICK_COLUMN, Column, Entry, by_field, field_named
from sidevocab.data.term_items import BULLET
from sidevocab.data.term_tables import fields_by_name, records
from sidevocab.errors import TermError

# HTML is off, since a tag such as <think> may be a term.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_LAYOUT = "Write each entry as '- **term**: definition', or use a table with a 'term' column."
# Front matter, comments, anchors, and the links of a table of contents.
_HIDDEN = re.compile(
    r"(?sm)\A---\n\w+:.*?\n---\n|<!--.*?-->|<a (?:id|name)=[^>]*>(?:</a>)?|\{#[\w-]+\}"
    r"|^ *(?:[-*+]|\d+\.) \[[^]\n]*\]\(#[^)\n]*\) *$"
)
_SEPARATOR = re.compile(r":(?:\s+|$)|：|\s[-–=]\s|\s?—\s?")
_AFTER_TERM = re.compile(r"\s*(?:$|[:：—]|[-–=]\s|(?=[(（]|(?:is|are|means|refers|stands)\b))\s*")
_SENTENCE = re.compile(r"\S \S+ [a-z]+[.!?]$|(?:\S+ ){12}|。$")
_LABELS = "definition", "full_form", "similar"
_ASIDE = re.compile(
    r"(?i)(table of )?contents|introduction|overview|about( this .*)?|references|see also|usage"
    r"|further reading|contributing|notes?|examples?|warning|tip|目录|参考资料"
)


@dataclass
class _Line:
    """A line of a heading or a paragraph.

    Attributes:
        kind: A heading's tag, "item" or "paragraph" for the first line of those, or else "rest".
        depth: How many lists and quotes hold it.
        text: Its text without markup.
        term: The term at its start, if markup shows where that ends.
        said: What follows the term, here and on the lines up to the number `last`.
    """

    number: int
    last: int
    kind: str
    depth: int
    text: str
    term: str = ""
    said: str = ""


def markdown_entries(text: str, path: Path, column: Column) -> list[Entry]:
    """Return the entries of a Markdown file. Raise `TermError` if its layout is unclear."""
    text = _HIDDEN.sub(lambda match: "\n" * match[0].count("\n"), re.sub(r"<br ?/?>", " ", text))
    text = "\n".join(BULLET.sub("- ", line) for line in text.split("\n"))
    lines, tables = _parsed(_PARSER.parse(text))
    rows: list[Entry] = []
    unread = 0
    for header, *body in tables:
        is_picked = str(column).isdecimal() or any(same_name(name, column) for name in header.cells)
        if is_picked if column else "text" in by_field(header.cells):
            rows += records(body, fields_by_name(header.cells, path, column), path)
        else:
            log_skipped(path, "the table with the columns", header.cells)
            unread += len(body)
    listed = [] if column else _term_lines(lines, tables, len(rows))
    if not rows and len(listed) <= unread:
        raise TermError(f"Its terms weren't found. {_LAYOUT} In another table, {PICK_COLUMN}.")
    read = {number for line in listed for number in range(line.number, line.last + 1)}
    log_skipped(path, "the lines", [line.text for line in lines if line.number not in read])
    return rows + [entry for line in _split(listed) for entry in _entries(line)]


def _term_lines(lines: list[_Line], tables: list[list[Row]], row_count: int) -> list[_Line]:
    """Return the headings, if they outnumber other entries, or else the items and bold terms."""
    listed = [line for line in _listed(lines) if line.term or not row_count]
    count = len(listed) + row_count
    sections = _defined_sections(lines, tables)
    # The items below a heading's paragraph are terms only if the headings aren't.
    others = count - sum(len(items) for _, items in sections)
    bare = [heading for heading, items in sections if not items]
    if len(bare) > max(others, len(sections) / 2) and len({h.kind for h, _ in sections}) == 1:
        return [heading for heading, _ in sections]
    if len(bare) >= max(others, len(sections) / 2) and len(bare) > count / 4:
        raise TermError(f"The heading on line {bare[0].number} may be a term or not. {_LAYOUT}")
    # Above a longer list or table, a line such as "**Updated:** May" isn't one of its entries.
    end = tables[0][0].line if row_count else sys.maxsize
    above = len([*takewhile(lambda line: not line.depth and line.number < end, listed)])
    return listed[above:] if 2 * above < count else listed


def _parsed(tokens: Sequence[Token]) -> tuple[list[_Line], list[list[Row]]]:
    """Return the lines outside tables and code blocks, and the rows of each table."""
    lines: list[_Line] = []
    tables: list[list[Row]] = []
    for at, token in enumerate(tokens):
        number, opener = (token.map or [0])[0] + 1, tokens[at - 1]
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append(Row(number, []))
        elif token.type == "inline" and opener.tag in ("th", "td"):
            tables[-1][-1].cells.append(_text(token).replace("\0", ""))
        elif token.type == "inline":
            is_item = tokens[at - 2].type == "list_item_open"
            kind = opener.tag if opener.tag != "p" else "item" if is_item else "paragraph"
            for own, marked in enumerate(_text(token).split("\n"), number):
                marked = re.sub(r"^\[[ xX]\] ", "", marked)
                line = _Line(own, own, kind, opener.level, marked.replace("\0", ""))
                if bold := re.match(r"\0(.+?)([:：]?)\0", marked):
                    rest = marked[bold.end() :].replace("\0", "")
                    gap = _AFTER_TERM.match(rest)
                    if gap or bold[2] or (kind == "item" and rest[0] == " "):
                        line.term, line.said = bold[1], rest[gap.end() if gap else 0 :]
                if line.text.startswith(": ") and lines:  # A definition list.
                    lines[-1].term, line.text = lines[-1].term or lines[-1].text, line.text[2:]
                lines.append(line)
                kind = "rest"
    return lines, [[row for row in rows if any(row.cells) or row is rows[0]] for rows in tables]


def _text(inline: Token) -> str:
    """Return text without markup, but with a null character at each end of what is bold."""
    marks = {"strong_open": "\0", "strong_close": "\0", "softbreak": "\n", "hardbreak": "\n"}
    children = (child for child in inline.children or () if child.type != "image")
    return "".join(marks.get(child.type, child.content) for child in children)


def _listed(lines: Sequence[_Line]) -> list[_Line]:
    """Return the list items and the lines that start with a bold term, with their definitions."""
    found: list[_Line] = []
    last, is_aside = None, False
    paragraphs = defaultdict(set)  # Bold words that recur inside entries are labels, not terms.
    starts = accumulate(line.kind != "rest" for line in lines)
    for line, start in zip(lines, starts, strict=True):
        if line.term and line.kind == "rest":
            paragraphs[line.term].add(start)
    for line, below in zip(lines, [*lines[1:], None], strict=False):
        if line.kind.startswith("h"):
            last, is_aside = None, bool(_ASIDE.fullmatch(line.text)) and line.kind != "h1"
            continue
        is_inside = last is not None and (line.kind == "rest" or line.depth > last.depth)
        is_label = _ASIDE.fullmatch(line.term) or field_named(line.term) in _LABELS
        is_label = is_label or (line.kind == "rest" and len(paragraphs[line.term]) > 1)
        is_label = is_label and (is_inside or line.kind != "item")
        is_sentence = not line.term and _SENTENCE.search(_SEPARATOR.split(line.text)[0])
        is_caption = not line.said and line.kind == "paragraph" and below and below.kind == "item"
        is_group = (
            line.text.endswith(":") and below and below.kind == "item" and below.depth > line.depth
        )
        is_item = line.kind == "item" and not (is_aside or is_sentence or is_group)
        is_remark = last and is_inside and (last.said or is_label)
        if (line.term and not (is_label or is_caption)) or (is_item and not is_remark):
            found.append(last := replace(line))
        elif last and (is_inside or not (last.said or last.depth or line.depth)):
            last.said, last.last = f"{last.said} {line.text}", line.number
        else:
            last = None
    return found


def _defined_sections(
    lines: Sequence[_Line], tables: Sequence[list[Row]]
) -> list[tuple[_Line, list[_Line]]]:
    """Return each heading that could be a term, with the list items below it.

    It is followed by a paragraph, is no title, and has no subsection, table or bold term.
    """
    starts = [at for at, line in enumerate(lines) if line.kind.startswith("h")]
    has_title = starts and all(lines[starts[0]].kind < lines[at].kind for at in starts[1:])
    found = []
    for start, end in [*pairwise([*starts, len(lines)])][bool(has_title) :]:
        heading, *body = lines[start:end]
        after = lines[end] if end < len(lines) else _Line(sys.maxsize, 0, "", 0, "")
        is_parent = after.kind > heading.kind and not _ASIDE.fullmatch(after.text)
        has_table = any(heading.number < rows[0].line < after.number for rows in tables)
        items = _listed(body)
        if is_parent or has_table or _ASIDE.fullmatch(heading.text) or any(i.term for i in items):
            continue
        if body and body[0].kind == "paragraph":
            said = " ".join(line.text for line in body)
            found.append(
                (replace(heading, term=heading.text, said=said, last=body[-1].number), items)
            )
    return found


def _split(lines: Sequence[_Line]) -> Iterator[_Line]:
    """Yield the lines with their terms, so that an item such as `AF: a fast beat` is split."""
    defined = sum(bool(line.said or _SEPARATOR.search(line.text)) for line in lines)
    for line in lines:
        if not line.term:
            line.term, *said = _SEPARATOR.split(line.text, maxsplit=1)
            if not said and line.said:
                raise TermError(f"Can't tell where the term on line {line.number} ends. {_LAYOUT}")
            if said and 2 * defined <= len(lines) and said[0].istitle():
                line.term, said = line.text, []  # Among bare terms, "Star Trek: Voyager" is one.
            line.said = "".join([*said, line.said])
        yield line


def _entries(line: _Line) -> Iterator[Entry]:
    """Yield a line's entry. `AF (atrial fibrillation)`, either way round, gives a full form."""
    place, said = f"Line {line.number}", re.sub(r"^\s*(?:Definition|Meaning): ", "", line.said)
    whole = f"{line.term} {said.strip()}"
    pair = re.match(r"([^()]+?) ?\(([^()]+)\)[\s:–—-]*", whole)
    if pair and line.term in (pair[1], whole[: pair.end(2) + 1]):
        short, long = sorted(pair.groups(), key=len)
        letters = iter(long.casefold())
        is_spelled = all(letter in letters for letter in short.casefold() if letter.isalpha())
        if is_spelled and sum(map(str.isupper, short)) > 1:
            if long == pair[1]:
                yield place, {"term": long, "definition": whole[pair.end() :]}
            yield place, {"term": short, "full form": long, "definition": whole[pair.end() :]}
            return
    yield place, {"term": line.term, "definition": said}
