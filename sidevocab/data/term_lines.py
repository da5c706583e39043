"""Files with a term on each line: plain lists, and those of WordPiece, SentencePiece and jieba."""

import logging
from collections.abc import Iterable
from pathlib import Path

import regex

from sidevocab.data.spelling import UNSPACED_LETTER, visible
from sidevocab.data.spreadsheets import HEADER_ROWS, log_skipped, same_name, unquoted
from sidevocab.data.term_fields import Column, Entry, by_field
from sidevocab.data.term_items import MARKER, WHOLE_LINES, Lines, item_entries
from sidevocab.data.term_markdown import markdown_entries
from sidevocab.data.term_tables import csv_entries
from sidevocab.errors import TermError

logger = logging.getLogger(__name__)

_TABLE_RULE = regex.compile(r"(?m)^\|? *:?-+:? *\|[-|: ]*$")
_WORDPIECE_WORD = regex.compile(r"(?!##.|\[(PAD|UNK|CLS|SEP|MASK|unused\d+)\]$|</?[A-Za-z]+>$)")
# Without the mark, a piece is the rest of a word, unless its script has no spaces.
_SENTENCEPIECE_WORD = regex.compile(rf"▁+[^▁]|{UNSPACED_LETTER}")
_JIEBA_LINE = regex.compile(
    r"(?P<term>.+?)(?: (?P<count>\d+))?(?: (?P<tag>eng|nrfg|nrt|n[grstzw]|a[dgn]|d[fg]|m[gq]"
    r"|r[grz]|tg|u[dgjlvz]|v[dginq]|zg|[a-vxyz]|userword))?"
)


def line_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a text file. With `column=1`, each line is taken whole."""
    lines = _lines(text)
    if column is None and _TABLE_RULE.search(text):
        return markdown_entries(text, path, column)
    if column not in (None, 1, "1") or _is_table(lines, column):
        return csv_entries(text, path, column)
    if lines and any(same_name(unquoted(lines[0][1]), name) for name in ("term", "terms")):
        lines = lines[1:]
    if column is not None:
        return [(f"Line {at}", unquoted(line)) for at, line in lines]
    texts = {line for _, line in lines}
    has_pieces = "vocab" in path.name.lower() and any(regex.match(r"##\w", line) for line in texts)
    if has_pieces or {"[UNK]", "[PAD]"} <= texts:
        return _whole_words(lines, _WORDPIECE_WORD, path)
    if "\t" not in text and not any(map(MARKER.match, texts)) and _is_jieba(lines):
        logger.warning("%s: reading a jieba dictionary. %s", path, WHOLE_LINES)
        return jieba_entries(text, path, column)
    return item_entries(lines, path)


def jieba_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of lines with a word, then perhaps a frequency and a part of speech."""
    if column is not None or "\t" in text:
        return line_entries(text, path, column)
    parsed = ((at, _JIEBA_LINE.fullmatch(line)) for at, line in _lines(text))
    return [(f"Line {at}", match.groupdict()) for at, match in parsed if match]


def sentencepiece_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the whole words of a SentencePiece vocabulary."""
    pieces = [(at, line.split("\t")[0]) for at, line in _lines(text)]
    return _whole_words(pieces, _SENTENCEPIECE_WORD, path)


def _lines(text: str) -> Lines:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(at, line) for at, line in lines if visible(line[:100])]


def _is_table(lines: Lines, column: Column) -> bool:
    """Return whether lines that aren't a list's items have tabs, or are CSV with a header."""
    marked = sum(bool(MARKER.match(line)) for _, line in lines)
    if any("\t" in line for _, line in lines):
        return column is not None or 2 * marked <= len(lines)
    return any(
        len(by_field([*map(unquoted, line[:2000].split(mark))])) > 1
        and all(mark in below for _, below in lines[at : at + HEADER_ROWS])
        and (at == 0 or at + 1 < len(lines))
        for at, (_, line) in enumerate(lines[:HEADER_ROWS])
        for mark in ",;"
    )


def _whole_words(pieces: Lines, word: regex.Pattern[str], path: Path) -> list[Entry]:
    kept = {at: piece for at, piece in pieces if word.match(piece) and piece.isprintable()}
    skipped = [piece for at, piece in pieces if at not in kept]
    log_skipped(path, "special tokens and parts of words:", skipped)
    words = {piece.replace("▁", " ").strip(): at for at, piece in kept.items()}
    return [(f"Line {at}", text) for text, at in words.items()]


def _is_jieba(lines: Lines) -> bool:
    """Return whether a Chinese word has a tag, or half of the lines have a frequency."""
    parsed = (_JIEBA_LINE.fullmatch(line[:300]) for _, line in lines if " " in line)
    found = [m for m in parsed if m and m["term"] != m[0] and regex.search(r"\p{Han}$", m["term"])]
    # A number or one letter alone may be a part of a name, as in 波音 747 and 维生素 c.
    is_tagged = any(len(match["tag"] or "") > (not match["count"]) for match in found)
    if found and not is_tagged and 2 * len(found) < len(lines):
        raise TermError(
            f"{found[0][0]!r} could be one term, or a line of a jieba dictionary. For jieba, name "
            f"the file .dict. {WHOLE_LINES}"
        )
    return bool(found)
