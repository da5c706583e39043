"""Making a `Term` from a record: the names of its fields, its numbers, and its spelling."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import regex
from tokenizers import AddedToken

from sidevocab.errors import TermError
from sidevocab.readers.tables import NumberCell, is_empty
from sidevocab.terms import MAX_TERM_CHARACTERS, Term

Entry = tuple[str, object]
"""What every parser gives: a location for errors, such as "Line 3", and input for `term_of`."""

SENSE_SEPARATOR = "; or "
PICK_COLUMN = "pick the terms with --terms-column (column=)"

_NAMES = {
    "text": "term|preferred term|术语|術語|word|text|phrase|token|name|abbreviation|acronym|keyword"
    "|headword|词语|词条|关键词",
    "definition": "definition|description|meaning|explanation|gloss|def|定义|定義|释义|解释|含义",
    "similar": "similar|similar words|synonym|related|related words|近义词|同义词",
    "full_form": "full form|fullform|long form|full name|expansion|expanded form|stands for|全称",
    "frequency": "frequency|freq|count|importance|weight|uses|频率|词频",
    "control": "control|control token|is control|special",
    "anywhere": "anywhere|match anywhere",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split("|")}
_FLAGS = {"control": "is a control token", "anywhere": "matches anywhere"}
_YES, _NO = {"true", "yes", "y", "1", "x", "✓"}, {"false", "no", "n", "0"}
_MISSING = "", "na", "n/a", "#n/a", "nan", "null", "-"
_WEIGHTED_WORD = re.compile(r"(.+)[:=]\s*(\d{0,20}[.,]?\d{1,20})")
_EXCEL_DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")
_LONGEST_NAME = 100

_ZERO_WIDTH_SPACED = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SHAPED_BY_JOINERS = r"[[\p{L}\p{M}]--[\p{Latin}\p{Greek}\p{Cyrillic}\p{Han}\u0300-\u036f]]"
_INVISIBLE = regex.compile(
    # These are a part of the spelling: in an emoji, in Persian or Hindi, and in Khmer or Thai.
    r"(?V1)(?P<kept>\u200d(?=\p{Extended_Pictographic})(?<=[\p{So}\p{Sk}\ufe0f].)"
    rf"|(?<={_SHAPED_BY_JOINERS})[\u200c\u200d]+(?=[\p{{L}}\p{{M}}])|(?<=\p{{ccc=Virama}})[\u200c\u200d]"
    rf"|(?<={_ZERO_WIDTH_SPACED})\u200b(?={_ZERO_WIDTH_SPACED}))"
    r"|[\u00ad\u034f\u200b-\u200d\u2060-\u2064\ufeff\p{Bidi_Control}]"
)


@lru_cache(1024)
def field_named(name: Hashable) -> str | None:
    """Return the field of `Term` that a column name stands for, if any."""
    return _FIELDS.get(_normalized(name))


@lru_cache(1024)
def field_indices(*names: Hashable) -> Mapping[str, int]:
    """Return the index in `names` of each field. "term" wins over "name", in either order."""
    places = {_normalized(name): at for at, name in reversed(list(enumerate(names)))}
    return {field: places[name] for name, field in reversed(_FIELDS.items()) if name in places}


def _normalized(name: Hashable) -> str:
    """Drop case, plural and remark, so that `Full_Forms (English)` gives `full form`."""
    words = re.sub(r"[\s\ufeff_-]+|\(.*\)", " ", str(name)[:_LONGEST_NAME]).strip().casefold()
    return words if words in _FIELDS else words.removesuffix("s")


def term_of(entry: object) -> Term:
    """Make a `Term` from a string, an `AddedToken`, a record, or a `(term, value)` pair."""
    if isinstance(entry, Term):
        return entry
    if isinstance(entry, str):
        return Term(entry)
    if isinstance(entry, AddedToken):
        return Term(
            entry.content,
            control=entry.special,
            anywhere=True,
            single_word=entry.single_word,
            lstrip=entry.lstrip,
            rstrip=entry.rstrip,
            normalized=entry.normalized,
        )
    if isinstance(entry, tuple | list) and len(entry) == 2:
        entry = {**_as_fields(entry[1]), "term": entry[0]}
    if not isinstance(entry, Mapping):
        raise TermError(
            f"A term must be a string, a record, a Term or an AddedToken, not {entry!r:.60}."
        )
    values = list(entry.values())
    fields = {
        field: _parsed(field, values[at])
        for field, at in field_indices(*entry).items()
        if not is_empty(values[at])
    }
    if "text" not in fields:
        raise TermError(f"There is no term in it. Fill in a field named 'term', or {PICK_COLUMN}.")
    if _EXCEL_DATE.fullmatch(str(fields["text"])):
        raise TermError("Excel made a date of the term. Format it as text.")
    return Term(**fields)


def _as_fields(known: object) -> Mapping[Any, object]:
    """Make a record of a term's value in a mapping: a definition, frequency or similar words."""
    if isinstance(known, Mapping) and any(map(field_named, known)):
        return known
    if isinstance(known, str):
        return {"definition": known}
    return {"similar" if isinstance(known, Iterable) else "frequency": known}


def _parsed(field: str, value: Any) -> Any:
    """Return a field's value as `Term` takes it, if it is in one of the notations that we read."""
    value = value.tolist() if hasattr(value, "tolist") else value  # From numpy.
    if field in _FLAGS:
        if (word := str(value).strip().casefold()) not in _YES | _NO:
            raise TermError(f"Whether a term {_FLAGS[field]} is yes or no, not {value!r:.40}.")
        return word in _YES
    match field, value:
        case "similar", str():
            return _similar(value)
        case "frequency", str():
            return parse_frequency(value, decimal_marks([value]))
        case "definition" | "full_form", list() if all(isinstance(one, str) for one in value):
            return SENSE_SEPARATOR.join(value)
    return value


def _similar(cell: str) -> list[tuple[str, float]]:
    """Parse a cell like "arrhythmia:2 | flutter". A comma between digits doesn't separate."""
    words = filter(None, map(str.strip, re.split(r"[|;；、，]|(?<!\d),|,(?!\d)", cell)))
    matches = ((word, _WEIGHTED_WORD.fullmatch(word)) for word in words)
    return [(m[1], float(m[2].replace(",", "."))) if m else (word, 1.0) for word, m in matches]


def numbers_in(cell: str) -> dict[str, float]:
    """Return the number in a cell for each decimal mark, "." or ",", that fits it."""
    if cell.isdecimal() or (isinstance(cell, NumberCell) and cell[0].isdecimal()):
        return dict.fromkeys(".,", float(cell))
    found = {}
    for mark, group in (".,", ",."):
        digits = rf"\d*|[1-9]\d{{0,2}}(?:[{group}\s'’]\d{{2,3}})*[{group}\s'’]\d{{3}}"
        if re.fullmatch(rf"(?=[{mark}]?\d)({digits})([{mark}]\d+)?([eE][+-]?\d+)?", cell.strip()):
            found[mark] = float(re.sub(rf"[{group}\s'’]", "", cell).replace(",", "."))
    return found


def decimal_marks(cells: Sequence[str], delimiter: str = "") -> str:
    """Return the decimal marks that are consistent with a column of numbers."""
    shown = {"".join(found) for found in map(numbers_in, cells) if len(found) == 1}
    if len(shown) == 1:
        return shown.pop()
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return "." if not shown and delimiter != ";" and any("," in cell for cell in cells) else ".,"


def parse_frequency(cell: str, marks: str) -> float | None:
    """Parse a frequency with one of these decimal marks. Raise `TermError` if it is unclear."""
    if cell.strip().casefold() in _MISSING:
        return None
    values = sorted({value for mark, value in numbers_in(cell).items() if mark in marks})
    if not values:
        raise TermError(f"The frequency {cell!r:.40} isn't a number of 0 or more. Correct it.")
    if values[1:]:
        raise TermError(
            f"The frequency {cell.strip()} could be {values[0]:g} or {values[1]:g}. Drop the "
            "separator, or add a fourth decimal."
        )
    return values[0]


def abbreviates(short: str, long: str) -> bool:
    """Return whether `short` has capitals, and its letters come in `long` in the same order."""
    letters = iter(long.casefold())
    is_spelled = all(letter in letters for letter in short.casefold() if letter.isalpha())
    return is_spelled and sum(map(str.isupper, short)) > 1 and len(short) < len(long)


def visible(text: str) -> str:
    """Return `text` without stray invisible characters, with plain spaces and composed accents."""
    if text.isascii():
        return text
    text = " ".join(_INVISIBLE.sub(lambda match: match["kept"] or "", text).split())
    # Full NFC would also replace rare Han characters, and split letters of Indic scripts.
    return "".join(
        min(letter, unicodedata.normalize("NFC", letter), key=len)
        for letter in regex.findall(r"\X", text)
    )


def as_in_running_text(terms: Iterable[Term], documents: Sequence[str] = ()) -> list[Term]:
    """Return the terms made `visible`, with their accents decomposed if the documents' mostly are.

    An added token stays as it is, and so does an invisible character that is a term by itself.
    """
    composed = sum(unicodedata.is_normalized("NFC", document) for document in documents)
    decomposed = sum(unicodedata.is_normalized("NFD", document) for document in documents)
    respelled = []
    for term in terms:
        text = visible(term.text)
        if decomposed > composed:
            text = unicodedata.normalize("NFD", text)
        is_usable = not term.is_added_token and 0 < len(text) <= MAX_TERM_CHARACTERS
        respelled.append(replace(term, text=text) if is_usable and text != term.text else term)
    return respelled
