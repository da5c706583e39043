"""Markdown glossaries: tables, lists, bold terms, and headings that a paragraph follows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from sidevocab.errors import TermError
from sidevocab.readers.tables import Column, Row, column_index, log_skipped
from sidevocab.readers.term_fields import PICK_COLUMN, Entry, abbreviates
from sidevocab.readers.term_tables import BULLET, header_fields, names_terms, row_entries
from sidevocab.terms import MAX_TERMS

# HTML is off, since a tag such as <think> may be a term.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_LAYOUT = "Write each entry as '- **term**: definition', or use a table with a 'term' column."
_ITEM_OR_ROW = re.compile(r"(?m)^(?:[-*+] |\d+\. |\| ?\w)")
# Front matter, comments, anchors, and the links of a table of contents.
_HIDDEN = re.compile(
    r"(?sm)\A---\n\w+:.*?\n---\n|<!--.*?-->|<a (?:id|name)=[^>]*>(?:</a>)?|\{#[\w-]+\}"
    r"|^ *(?:[-*+]|\d+\.) \[[^]\n]*\]\(#[^)\n]*\) *$"
)
# These two match the output of `_text`, which has a null character at each end of bold text.
_BOLD_TERM = re.compile(
    r"\0([^\0]+?)(?:[:：]\0|\0\s*(?:$|[:：—]|[-–=]\s|(?=[(（]|is |means )))(.*)"
)
_BOLD_ITEM = re.compile(r"\0([^\0]+)\0 (.*)")
_SEPARATOR = re.compile(r":(?:\s+|$)|：|\s[-–=]\s|\s?—\s?")
# An item that is a sentence, with no term set off at its start.
_SENTENCE = re.compile(
    rf"(?!.*({_SEPARATOR.pattern}))((\S+ ){{2,}}([a-z]+|\S{{6,}})[.!?]$|(\S+ ){{12}}|.*。$)"
)
# Headings and bold labels that aren't terms.
_BOILERPLATE = re.compile(
    r"(?i)(table of )?contents|introduction|overview|about( this .*)?|references|see also|usage"
    r"|further reading|contributing|notes?|examples?|warning|tip|definition|synonyms|目录|参考资料"
)


@dataclass
class _Line:
    """A line of text, or the start of a table.

    Attributes:
        kind: A heading's tag, "table", "item" or "paragraph" for a first line, or else "rest".
        depth: How deeply it is nested in lists and block quotes.
        text: Its text without markup.
        term: The bold term at its start, if there is one.
        after: What follows the term, here and on the lines up to the number `last`.
    """

    number: int
    kind: str
    depth: int
    text: str
    term: str = ""
    after: str = ""
    last: int = 0


_END = _Line(0, "", 0, "")


def markdown_entries(text: str, path: Path, column: Column) -> list[Entry]:
    """Return the entries of a Markdown file. Raise `TermError` if its layout is unclear."""
    if len(_ITEM_OR_ROW.findall(text)) > 1.01 * MAX_TERMS:  # Parsing that many is slow.
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    text = re.sub(r"<br ?/?>|\xa0", " ", text)
    text = _HIDDEN.sub(lambda match: "\n" * match[0].count("\n"), text)
    lines, tables = _parsed(_PARSER.parse(re.sub(f"(?m)^{BULLET}", "- ", text)))
    rows: list[Entry] = []
    unread = 0
    for header, *body in tables:
        if column_index(column) is not None or any(names_terms(column, c) for c in header.cells):
            filled = [row for row in body if any(row.cells)]
            rows += row_entries(filled, header_fields(header.cells, path, column))
        else:
            log_skipped(path, "the table with the columns", header.cells)
            unread += len(body)
    found = [] if column else _term_lines(lines, len(rows))
    if not rows and len(found) <= unread:
        raise TermError(f"Its terms weren't found. {_LAYOUT} In another table, {PICK_COLUMN}.")
    read = {number for line in found for number in range(line.number, line.last + 1)}
    log_skipped(path, "the lines", [i.text for i in lines if i.text and i.number not in read])
    defined = [line for line in found if line.after or _SEPARATOR.search(line.text)]
    is_bare = 2 * len(defined) <= len(found)
    return rows + [entry for line in found for entry in _entries(line, is_bare)]


def _parsed(tokens: Sequence[Token]) -> tuple[list[_Line], list[list[Row]]]:
    """Return the lines outside code blocks, and the rows of each table."""
    lines: list[_Line] = []
    tables: list[list[Row]] = []
    for at, token in enumerate(tokens):
        number, opener = (token.map or [0])[0] + 1, tokens[at - 1]
        if token.type == "table_open":
            tables.append([])
            lines.append(_Line(number, "table", 0, ""))
        elif token.type == "tr_open":
            tables[-1].append(Row(number, []))
        elif token.type == "inline" and opener.tag in ("th", "td"):
            tables[-1][-1].cells.append(_text(token).replace("\0", ""))
        elif token.type == "inline":
            is_item = tokens[at - 2].type == "list_item_open"
            kind = opener.tag if opener.tag != "p" else "item" if is_item else "paragraph"
            for own, marked in enumerate(_text(token).split("\n"), number):
                line = _Line(own, kind, opener.level, marked.replace("\0", ""))
                if bold := _BOLD_TERM.match(marked) or (is_item and _BOLD_ITEM.match(marked)):
                    line.term, line.after = bold[1], bold[2].replace("\0", "")
                if line.text.startswith(": ") and lines:  # A definition list.
                    lines[-1].term, line.text = lines[-1].term or lines[-1].text, line.text[2:]
                lines.append(line)
                kind = "rest"
    return lines, tables


def _text(inline: Token) -> str:
    """Return text without markup, but with a null character at each end of bold text."""
    marks = {"strong_open": "\0", "strong_close": "\0", "softbreak": "\n", "hardbreak": "\n"}
    children = (child for child in inline.children or () if child.type != "image")
    text = "".join(marks.get(child.type, child.content) for child in children)
    return re.sub(r"^\[[ xX]\] ", "", text)


def _term_lines(lines: list[_Line], row_count: int) -> list[_Line]:
    """Return the lines of the page's main layout: headings, bold paragraphs or list items."""
    # A bold word that recurs inside paragraphs, as "Avoid:" may, is a label.
    inner = Counter(line.term for line in lines if line.kind == "rest")
    for line in lines:
        if line.kind != "item" and (inner[line.term] > 1 or _BOILERPLATE.fullmatch(line.term)):
            line.term = ""
    listed = _listed(lines)
    items = [line for line in listed if line.kind == "item"]
    paragraph_count = len(listed) - len(items)
    if paragraph_count < min(3, len(items) + row_count):
        listed, paragraph_count = items, 0  # They are remarks, such as "**Updated:** May".
    plain = [line for line in listed if not line.term]
    if plain and (paragraph_count or row_count):  # The plain items are prose, if they are few.
        listed = [line for line in listed if line.term]
        if len(plain) > len(listed) + row_count:
            raise TermError(f"The item on line {plain[0].number} may be a term or not. {_LAYOUT}")
    sections = list(_sections(lines))
    bare = [heading for heading, inside in sections if not inside]
    count = len(listed) + row_count
    # Headings are the terms if they outnumber the entries outside their sections.
    threshold = max(count - sum(inside for _, inside in sections), len(sections) / 2)
    if len(bare) > threshold and len({heading.kind for heading, _ in sections}) == 1:
        return [heading for heading, _ in sections]
    if len(bare) >= threshold and len(bare) > count / 4:
        raise TermError(f"The heading on line {bare[0].number} may be a term or not. {_LAYOUT}")
    return listed


def _listed(lines: Sequence[_Line]) -> list[_Line]:
    """Return the list items and the lines that start with a bold term, with their definitions."""
    found: list[_Line] = []
    last, is_boilerplate = None, False
    for line, below in pairwise([*lines, _END]):
        if line.kind.startswith("h"):
            last = None
            is_boilerplate = bool(_BOILERPLATE.fullmatch(line.text)) and line.kind != "h1"
            continue
        is_inside = last is not None and (line.kind == "rest" or line.depth > last.depth)
        is_item = line.kind == "item" and not (is_boilerplate or _SENTENCE.match(line.text))
        is_remark = is_inside and (_BOILERPLATE.fullmatch(line.term) or not line.term)
        is_caption = below.kind == "item" and below.depth > line.depth and not line.after
        if is_caption and (line.kind == "paragraph" or line.text.endswith(":")):
            last = None
        elif (line.term or is_item) and not (is_remark and last and (last.after or line.term)):
            found.append(last := replace(line, last=line.number))
        elif last and (is_inside or not (last.after or last.depth or line.depth)):
            last.after, last.last = f"{last.after} {line.text}", line.number
        else:
            last = None
    return found


def _sections(lines: Sequence[_Line]) -> Iterator[tuple[_Line, int]]:
    """Yield each heading that could be a term, and the number of list items below it.

    It is followed by a paragraph, isn't the title, and has no subsection, table or bold term.
    """
    starts = [at for at, line in enumerate(lines) if line.kind.startswith("h")]
    has_title = starts and all(lines[starts[0]].kind < lines[at].kind for at in starts[1:])
    for start, end in [*pairwise([*starts, len(lines)])][bool(has_title) :]:
        heading, *body = lines[start:end]
        following = lines[end] if end < len(lines) else _END
        is_parent = following.kind > heading.kind and not _BOILERPLATE.fullmatch(following.text)
        is_plain = not any(line.term or line.kind == "table" for line in body)
        is_defined = body and body[0].kind == "paragraph" and is_plain
        if is_defined and not (is_parent or _BOILERPLATE.fullmatch(heading.text)):
            after = " ".join(line.text for line in body)
            entry = replace(heading, term=heading.text, after=after, last=body[-1].number)
            yield entry, len(_listed(body))


def _entries(line: _Line, is_bare: bool) -> Iterator[Entry]:
    """Yield a line's entry. `AF (atrial fibrillation)`, either way round, gives a full form."""
    place, term, after = f"Line {line.number}", line.term, line.after
    if not term:
        term, *definition = _SEPARATOR.split(line.text, maxsplit=1)
        if after and not definition:
            raise TermError(f"Can't tell where the term on line {line.number} ends. {_LAYOUT}")
        if is_bare and definition and definition[0].istitle():
            term, definition = line.text, []  # Among bare terms, "Star Trek: Voyager" is one.
        after = "".join([*definition, after])
    after = after.strip().removeprefix("Definition: ")
    pair = re.match(r"(([^()]+?) ?\(([^()]+)\))[\s:–—-]*(.*)", f"{term} {after}")
    both, first, second, rest = pair.groups() if pair else ("",) * 4
    if term in (both, first) and abbreviates(second, first):
        yield place, {"term": first, "definition": rest}
        yield place, {"term": second, "full form": first, "definition": rest}
    elif term in (both, first) and abbreviates(first, second):
        yield place, {"term": first, "full form": second, "definition": rest}
    else:
        yield place, {"term": term, "definition": after}
