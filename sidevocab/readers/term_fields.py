"""The fields of a term, under the names and in the notations that people give them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken

from sidevocab.errors import TermError
from sidevocab.readers.spreadsheets import NumberCell
from sidevocab.terms import Term

Entry = tuple[str, object]
"""What a message calls a place in a list, and what `term_of` makes a term of."""

Column = str | int | None
"""The name of the column with the terms, or its number from 1, if the user gave one."""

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


def field_named(name: object) -> str | None:
    """Return the field of `Term` that a column name stands for, if any."""
    return _FIELDS.get(_plain(name))


def by_field(names: list[Any]) -> dict[str, int]:
    """Return the index in `names` of each field. "term" outranks "name", wherever they stand."""
    places = {_plain(name): at for at, name in reversed(list(enumerate(names)))}
    return {field: places[name] for name, field in reversed(_FIELDS.items()) if name in places}


def term_of(entry: Any) -> Term:
    """Make a `Term` from a string, an `AddedToken`, a record, or a term and what is known of it."""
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
    fields = {field: values[at] for field, at in by_field(list(entry)).items()}
    fields = {name: _built_in(value) for name, value in fields.items() if not _is_empty(value)}
    if "text" not in fields:
        raise TermError(f"There is no term in it. Fill in a field named 'term', or {PICK_COLUMN}.")
    if _EXCEL_DATE.fullmatch(str(fields["text"])):
        raise TermError("Excel made a date of the term. Format it as text.")
    if isinstance(fields.get("similar"), str):
        fields["similar"] = _similar(fields["similar"])
    if isinstance(fields.get("frequency"), str):
        fields["frequency"] = frequency(fields["frequency"])
    for name in fields.keys() & {"definition", "full_form"}:
        if isinstance(fields[name], list) and all(isinstance(one, str) for one in fields[name]):
            fields[name] = SENSE_SEPARATOR.join(fields[name])
    for name in fields.keys() & _FLAGS:
        fields[name] = _flag(fields[name], _FLAGS[name])
    return Term(**fields)


def abbreviates(short: str, long: str) -> bool:
    """Return whether `short` has capitals, and its letters come in `long` in the same order."""
    letters = iter(long.casefold())
    is_spelled = all(letter in letters for letter in short.casefold() if letter.isalpha())
    return is_spelled and sum(map(str.isupper, short)) > 1 and len(short) < len(long)


def readings(cell: str) -> dict[str, float]:
    """Return the number in a cell under each decimal mark, "." or ",", that can be meant."""
    if cell.isdecimal() or (isinstance(cell, NumberCell) and cell[0].isdecimal()):
        return dict.fromkeys(".,", float(cell))
    found = {}
    for mark, group in (".,", ",."):
        digits = rf"\d*|[1-9]\d{{0,2}}(?:[{group}\s'’]\d{{2,3}})*[{group}\s'’]\d{{3}}"
        if re.fullmatch(rf"(?=[{mark}]?\d)({digits})([{mark}]\d+)?([eE][+-]?\d+)?", cell.strip()):
            found[mark] = float(re.sub(rf"[{group}\s'’]", "", cell).replace(",", "."))
    return found


def decimal_marks(cells: Sequence[str], delimiter: str) -> str:
    """Return the decimal marks that a column of numbers leaves possible."""
    shown = {"".join(found) for found in map(readings, cells) if len(found) == 1}
    if len(shown) == 1:
        return shown.pop()
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return "." if not shown and delimiter != ";" and any("," in cell for cell in cells) else ".,"


def frequency(cell: str, marks: str = "") -> float | None:
    """Parse a frequency with one of these decimal marks. Raise `TermError` if it is unclear."""
    if cell.strip().casefold() in _MISSING:
        return None
    marks = marks or decimal_marks([cell], "")
    values = sorted({value for mark, value in readings(cell).items() if mark in marks})
    if not values:
        raise TermError(f"The frequency {cell!r:.40} isn't a number of 0 or more. Correct it.")
    if values[1:]:
        raise TermError(
            f"The frequency {cell.strip()} could be {values[0]:g} or {values[1]:g}. Drop the "
            "separator, or add a fourth decimal."
        )
    return values[0]


def _plain(name: object) -> str:
    """Drop case, plural and remark, so that `Full_Forms (English)` gives `full form`."""
    words = re.sub(r"[\s\ufeff_-]+|\(.*\)", " ", str(name)[:_LONGEST_NAME]).strip().casefold()
    return words if words in _FIELDS else words.removesuffix("s")


def _as_fields(known: Any) -> Mapping[Any, Any]:
    """Make a record of a term's value in a mapping: a definition, frequency or similar words."""
    if isinstance(known, Mapping) and any(map(field_named, known)):
        return known
    if isinstance(known, str):
        return {"definition": known}
    return {"similar" if isinstance(known, Iterable) else "frequency": known}


def _is_empty(value: object) -> bool:
    """Return whether a cell is empty, which a data frame marks with NaN."""
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def _built_in(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _flag(value: object, meaning: str) -> bool:
    if (word := str(value).strip().casefold()) not in _YES | _NO:
        raise TermError(f"Whether a term {meaning} is yes or no, not {value!r:.40}.")
    return word in _YES


def _similar(cell: str) -> list[tuple[str, float]]:
    """Parse a cell like "arrhythmia:2 | flutter". A comma between digits is no separator."""
    words = filter(None, map(str.strip, re.split(r"[|;；、，]|(?<!\d),|,(?!\d)", cell)))
    matches = ((word, _WEIGHTED_WORD.fullmatch(word)) for word in words)
    return [(m[1], float(m[2].replace(",", "."))) if m else (word, 1.0) for word, m in matches]
