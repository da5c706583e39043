"""The lines of a plain list, which may have bullets or numbers."""

import re
from collections.abc import Sequence
from pathlib import Path

from sidevocab.data.spreadsheets import log_skipped, unquoted
from sidevocab.data.term_fields import Entry
from sidevocab.errors import TermError

Lines = Sequence[tuple[int, str]]
"""Lines that aren't blank, each after its number."""

BULLET = re.compile(r"^[•◦▪▫‣●○■□◆➢➤\uf0b7\uf0a7]\s*(?=\S)")
"""A bullet that is never a part of a term. The last two are Word's."""

MARKER = re.compile(
    rf"{BULLET.pattern}|o\t|(?P<sign>[-*+–—·])\s+(\[[ xX]\]\s+)?(?=\S)"
    r"|(?P<number>(\d{1,6}\.){1,4}\s+|\d{1,6}\.(?=[^\W\d]{2})|\(?(\d{1,6}|[a-z])\)\s+"
    r"|(（?\d{1,6}|[一二三四五六七八九十]{1,3})[、．）]\s*|[①-⑳]\s*)(?=\S)"
)
_NO_TERM = re.compile(r"#{1,6} .*|```\w*|([-=*_] ?){3,}|(Total|TOTAL|合计|总计)[:：]\s*\d+")
_BOLD_OR_CODE = re.compile(r"\*\*([^*]+?)[:：]?\*\*\s*[-–—:：]?\s*(.*)|`([^`]+)`")
# What follows a term, or stands around it, in another notation.
_NOTATION = re.compile(
    r"\S(: |：| ([-–—=→|]|=>|->) )\S|\w\w\|\w|\w[,;，；、]$|^\\\w+.*\{.+\}\{"
    r"|^(\d+(\.\d+)+|([a-z]|[ivx]{2,5}|[IVX]{2,5})[.)]|>) "
)
_OTHER_START = re.compile(r'(?i)[\[{]\s*(["{]|$)|"?terms?"?[,;]')
_TERMS_IN_A_ROW = re.compile(r"([^,;，；、]+([,;] |[，；、])){2}")
WHOLE_LINES = "To take each line whole, pass --terms-column 1 (column=1)."


def item_entries(lines: Lines, path: Path) -> list[Entry]:
    """Return an entry for each line, or for each item if the lines are a bulleted or numbered list.

    Raises:
        TermError: If only some lines have a marker, or if most seem to hold more than a term.
    """
    lines = [(at, line.strip()) for at, line in lines]
    body = {at: line for at, line in lines if not _NO_TERM.fullmatch(line)}
    markers = {at: match for at, line in body.items() if (match := MARKER.match(line))}
    # A heading or a remark stands apart from the item above it.
    is_loose = any(at not in markers and at - 1 in markers for at in body)
    signs = {match["sign"] for match in markers.values()} - {None}
    if 2 * len(markers) > len(body) and not is_loose and not {"+", "-"} <= signs:
        body = {at: body[at][match.end() :] for at, match in markers.items()}
    elif signs & {"-", "+", "–"} or 2 * len(markers) > len(body) > 2:
        at = next((at for at in markers if markers[at]["sign"]), min(markers))
        raise TermError(
            f"Line {at} could start with a list's marker, or with a part of the term: "
            f"{body[at]!r:.60}. Give every line the same marker, or none. {WHOLE_LINES}"
        )
    log_skipped(path, "the lines", [line for at, line in lines if at not in body])

    items = {at: _fields(BULLET.sub("", line).removeprefix("* ")) for at, line in body.items()}
    texts = [(at, item["term"][:300]) for at, item in items.items()]
    unclear = [(at, text) for at, text in texts if _NOTATION.search(text)]
    if len(unclear) <= max(1, len(texts) / 2):
        unclear = [
            (at, text)
            for at, text in texts[:1]
            if _OTHER_START.match(text) or (len(texts) == 1 and _TERMS_IN_A_ROW.match(text))
        ]
    if unclear:
        raise TermError(
            f"Line {unclear[0][0]} seems to hold more than a term: {unclear[0][1]!r:.60}. Write "
            "one term a line, with a tab before any definition, or give the file its format's "
            f"suffix, such as .csv. {WHOLE_LINES}"
        )
    return [(f"Line {at}", item) for at, item in items.items()]


def _fields(item: str) -> dict[str, str]:
    if marked := _BOLD_OR_CODE.fullmatch(item):
        return {"term": marked[1] or marked[3], "definition": marked[2]}
    term, _, rest = item.partition("\t")
    return {"term": unquoted(term), "frequency" if rest.strip().isdecimal() else "definition": rest}
