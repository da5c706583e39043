"""Lists that were written for people to read: bullets, numbering, headings and Markdown."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from sidevocab.data.spreadsheets import Row, listing
from sidevocab.files import kind_of

logger = logging.getLogger(__name__)

BULLET = re.compile(r"[•◦▪▫‣●○■□◆➢➤\uf0b7\uf0a7]\s*(?=\S)")
"""A bullet that is never a part of a term. The last two are Word's."""

_ITEM = re.compile(rf"{BULLET.pattern}|[-*+–—·]\s+(?:\[[ xX]\]\s+)?(?=\S)|o\t")
_NUMBER = re.compile(
    r"(?:(?:\d{1,6}\.){1,4}\s+|\d{1,6}\.(?=[^\W\d]{2})|[(（]?(?:\d{1,6}|[a-z])[)）]\s+"
    r"|\d{1,6}[、．]\s*|（\d{1,6}）\s*|[一二三四五六七八九十]{1,3}、\s*|[①-⑳]\s*)(?=\S)"
)
_HEADING = re.compile(r"#{1,6} .*|```\w*|<!--.*-->")
_RULE = re.compile(r"(?:[-=*_] ?){3,}")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: ]+")
_EMPHASIS = re.compile(r"\*\*([^*]+)\*\*|`([^`]+)`|\[([^][]+)\]\([^()]+\)")
_LIGHT_EMPHASIS = re.compile(r"\*([^*]+)\*|__([^_]+)__|_([^_]+)_")
_DEFINED = re.compile(r"\*\*([^*]+?)[:：]?\*\*\s*[-–—:：]?\s*(.+)")


def markdown_table(lines: Sequence[tuple[int, str]], path: Path) -> list[Row] | None:
    """Return the rows of the lines' Markdown tables under one header, or None if there is none."""
    rules = {at for at, (_, line) in enumerate(lines) if _TABLE_RULE.fullmatch(line[:2000])}
    if not rules or min(rules) == 0:
        return None
    header = lines[min(rules) - 1]
    rows, skipped = [header], []
    for at, (number, line) in enumerate(lines):
        if at in rules or (at + 1 in rules and line == header[1]):
            continue
        if "|" in line and at > min(rules) and at + 1 not in rules:
            rows.append((number, line))
        else:
            skipped.append(line)
    _tell(skipped, path)
    return [Row(number, _table_cells(line, path)) for number, line in rows]


def without_markup(lines: Sequence[tuple[int, str]], path: Path) -> list[tuple[int, str]]:
    """Return a list's items without their markers, and log the headings and prose around them.

    Numbering counts only if most lines are items, since a term may start like "1. FC Köln".
    """
    is_markdown = kind_of(path) == ".md"
    underlined = {number - 1 for number, line in lines if is_markdown and _RULE.fullmatch(line)}
    body = [
        (number, line)
        for number, line in lines
        if not (_HEADING.fullmatch(line) or _RULE.fullmatch(line))
        and (number not in underlined or _ITEM.match(line))
    ]
    marked = sum(bool(_ITEM.match(line) or _NUMBER.match(line)) for _, line in body)
    is_list = 2 * marked > len(body)
    items = []
    for number, line in body:
        marker = _ITEM.match(line) or (_NUMBER.match(line) if is_list or is_markdown else None)
        if marker or not (is_list or (is_markdown and marked)):
            item = line[marker.end() :] if marker else line
            if defined := _DEFINED.fullmatch(item):
                item = f"{defined[1]}\t{defined[2]}"
            items.append((number, _without_emphasis(item, path)))
    kept = dict(items)
    _tell([line for number, line in lines if number not in kept], path)
    if changed := [line for number, line in lines if kept.get(number, line) != line]:
        logger.warning("%s: took the markup off lines such as %s.", path, listing(changed[:1]))
    return items


def _table_cells(line: str, path: Path) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|"))
    return [_without_emphasis(cell.strip().replace("\\|", "|"), path) for cell in cells]


def _without_emphasis(text: str, path: Path) -> str:
    """Outside Markdown, `__init__` is a term."""
    if kind_of(path) == ".md" and (light := _LIGHT_EMPHASIS.fullmatch(text)):
        return "".join(light.groups(""))
    if kind_of(path) == ".md" or _EMPHASIS.fullmatch(text):
        return _EMPHASIS.sub(r"\1\2\3", text)
    return text


def _tell(skipped: Sequence[str], path: Path) -> None:
    if skipped:
        logger.warning("%s: skipped lines that aren't in the list: %s.", path, listing(skipped))
