"""Files with a term on each line: plain lists, and those of WordPiece, SentencePiece and jieba."""

from pathlib import Path

import regex

from sidevocab.errors import TermError
from sidevocab.files import kind_of
from sidevocab.readers.spelling import UNSPACED_LETTER, visible
from sidevocab.readers.spreadsheets import log_skipped, unquoted
from sidevocab.readers.term_fields import Column, Entry

Lines = dict[int, str]
"""The lines that aren't blank, by their numbers."""

BULLET = r"[•◦▪▫‣●○■□◆➢➤\uf0b7\uf0a7]\s*"
"""A pattern for a bullet that is never a part of a term. The last two are Word's."""

MARKER = regex.compile(
    rf"{BULLET}|o\t|(?P<sign>[-*+–—·])\s+(\[[ xX]\]\s+)?|\d+\.(\s+|(?=\p{{L}}{{2}}))"
    r"|\(?(\d+|[a-z])\)\s+|(（?\d+|[一二三四五六七八九十]+)[、．）]\s*|[①-⑳]\s*"
)
_HEADING_OR_RULE = regex.compile(r"#+ .*|```\w*|([-=*_] ?){3,}|(Total|合计)[:：]\s*\d+")
_ITEM = regex.compile(
    r"\*\*(?P<term>.+?)[:：]?\*\*[\s–—:：-]*(?P<definition>.*)|`(?P<term>[^`]+)`"
    r"|(?P<term>[^\t]*)\s*((?P<count>\d+)|(?P<definition>.*))"
)
# A definition, a row of terms, an outline, or the syntax of LaTeX or JSON.
_NOTATION = regex.compile(
    r'\S(: |：| ([-–—=→|]|=>|->) )\S|\w\w\|\w|[\w"][,;，；、]\d*$'
    r'|^(\d+(\.\d+)+|([a-z]|[ivx]{2,}|[IVX]{2,})\.|>) |^\\\w+.*\}\{|^[\[{]\s*["{]|^[][{}]$'
)
_WORDPIECE_WORD = regex.compile(r"(?!##.|\[(PAD|UNK|CLS|SEP|MASK|unused\d+)\]$|</?[A-Za-z]+>$)")
# Without the mark, a piece is the rest of a word, unless its script has no spaces.
_SENTENCEPIECE_WORD = regex.compile(rf"▁+[^▁]|{UNSPACED_LETTER}")
_JIEBA_LINE = regex.compile(
    r"(?P<term>.+?)(\s+(?P<count>\d+))?(\s+(?P<tag>eng|nrfg|nrt|n[grstzw]|a[dgn]|d[fg]|m[gq]"
    r"|r[grz]|tg|u[dgjlvz]|v[dginq]|zg|[a-vxyz]|userword))?"
)
_WHOLE_LINES = "To take each line whole, pass --terms-column 1 (column=1)."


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
    has_pieces = "vocab" in path.name.lower() and regex.search(r"(?m)^##\w", text)
    if has_pieces or {"[UNK]", "[PAD]"} <= {*lines.values()}:
        return _whole_words(lines, _WORDPIECE_WORD, path)
    if kind_of(path) == ".dict" or _is_jieba(lines):
        return _matched(lines, _JIEBA_LINE)
    return list_entries(lines, path)


def list_entries(lines: Lines, path: Path) -> list[Entry]:
    """Return an entry for each line, or for each item if most lines have a bullet or a number.

    Raises:
        TermError: If a marker could be a part of a term, or most lines hold more than a term.
    """
    body = {at: line for at, line in lines.items() if not _HEADING_OR_RULE.fullmatch(line)}
    markers = {at: match for at, line in body.items() if (match := MARKER.match(line))}
    signs = {match["sign"] for match in markers.values()} - {None}
    is_list = 2 * len(markers) > len(body)
    # A heading or a remark stands apart from the item above it.
    is_broken = any(at not in markers and at - 1 in markers for at in body)
    if (is_broken or {"+", "-"} <= signs) if is_list else signs:
        raise TermError(
            f"Line {min(markers)} could start with a list's marker, or with a part of the term. "
            f"Give every line the same marker, or none. {_WHOLE_LINES}"
        )
    if is_list:
        body = {at: body[at][match.end() :] for at, match in markers.items()}
    log_skipped(path, "the lines", [line for at, line in lines.items() if at not in body])
    body = {at: unquoted(regex.sub(f"^{BULLET}", "", line)) for at, line in body.items()}
    bare = {at: line[:300].split("\t")[0] for at, line in body.items() if line[:2] != "**"}
    unclear = [at for at, line in bare.items() if _NOTATION.search(line)]
    if len(body) == 1:
        unclear += [
            at for at, line in bare.items() if regex.search(r"(([,;] |[，；、]).+){2}", line)
        ]
    if 2 * len(unclear) > len(body):
        raise TermError(
            f"Line {unclear[0]} seems to hold more than a term: {body[unclear[0]]!r:.60}. Write "
            "one term a line, or give the file its format's suffix, such as .csv for a table with "
            f"the header 'term,definition'. {_WHOLE_LINES}"
        )
    return _matched(body, _ITEM)


def _matched(lines: Lines, fields: regex.Pattern[str]) -> list[Entry]:
    """Return a record for each line, from the named groups of a pattern that fits any line."""
    matches = ((at, fields.fullmatch(line)) for at, line in lines.items())
    return [(f"Line {at}", match.groupdict()) for at, match in matches if match]


def _whole_words(lines: Lines, word: regex.Pattern[str], path: Path) -> list[Entry]:
    pieces = {line.split("\t")[0]: at for at, line in lines.items()}
    kept = {piece: at for piece, at in pieces.items() if word.match(piece) and piece.isprintable()}
    log_skipped(path, "special tokens and parts of words:", [p for p in pieces if p not in kept])
    words = {piece.replace("▁", " ").strip(): at for piece, at in kept.items()}
    return [(f"Line {at}", text) for text, at in words.items()]


def _is_jieba(lines: Lines) -> bool:
    """Return whether a Chinese word has a tag, or half of the lines have a frequency."""
    parsed = (
        _JIEBA_LINE.fullmatch(line[:300]) for line in lines.values() if not MARKER.match(line)
    )
    found = [m for m in parsed if m and m["term"] != m[0] and regex.search(r"\p{Han}$", m["term"])]
    # A number or one letter alone may be a part of a name, as in 波音 747 and 维生素 c.
    is_tagged = any(len(match["tag"] or "") > (not match["count"]) for match in found)
    if found and not is_tagged and 2 * len(found) < len(lines):
        raise TermError(
            f"{found[0][0]!r} could be one term, or a line of a jieba dictionary. For jieba, name "
            f"the file .dict. {_WHOLE_LINES}"
        )
    return bool(found)
