"""The fields of a term, under the names and in the notations that people give them."""

import re
from collections.abc import Mapping
from typing import Any

from sidevocab.errors import TermError
from sidevocab.terms import Term

_NAMES = {
    "text": "term|terms|word|words|text|phrase|token|name|abbreviation|acronym|术语|術語|词语",
    "definition": "definition|description|meaning|gloss|def|定义|定義|释义",
    "similar": "similar|similar words|synonym|synonyms|related|related words|近义词|同义词",
    "full_form": "full form|fullform|long form|full name|expansion|stands for|全称",
    "frequency": "frequency|freq|count|importance|weight|uses|频率|词频",
    "control": "control|control token|is control|special",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split("|")}
_YES, _NO = {"true", "yes", "y", "1", "x", "✓"}, {"false", "no", "n", "0"}
_WEIGHTED_WORD = re.compile(r"(.+?)\s*[:=]\s*(\d*[.,]?\d+)")


def field_named(name: object) -> str | None:
    return _FIELDS.get(_plain(name))


def by_field(names: list[Any]) -> dict[str, int]:
    """Which of `names` holds each field. "term" outranks "name", wherever the two stand."""
    places = {_plain(name): at for at, name in reversed(list(enumerate(names)))}
    return {field: places[name] for name, field in reversed(_FIELDS.items()) if name in places}


def term_of(entry: Any) -> Term:
    """From a `Term`, a string, a record, or a pair of a term and what is known of it."""
    if isinstance(entry, Term):
        return entry
    if isinstance(entry, str):
        return Term(entry)
    if isinstance(entry, tuple | list) and len(entry) == 2:
        text, rest = entry
        field = (
            "definition"
            if isinstance(rest, str)
            else "similar"
            if isinstance(rest, list)
            else "frequency"
        )
        entry = {**(rest if isinstance(rest, Mapping) else {field: rest}), "term": text}
    if not isinstance(entry, Mapping):
        raise TermError(
            f"A term must be a string, a record or a sidevocab.Term, not {entry!r:.60}."
        )
    values = list(entry.values())
    fields = {field: values[at] for field, at in by_field(list(entry)).items()}
    # NaN, which is unequal to itself, is how a data frame leaves a cell empty.
    fields = {name: v for name, v in fields.items() if v is not None and v == v and v != ""}
    if "text" not in fields:
        raise TermError("There is no term in it. Fill in a field named 'term', or remove it.")
    if isinstance(fields.get("similar"), str):
        fields["similar"] = _similar(fields["similar"])
    if isinstance(fields.get("frequency"), str):
        fields["frequency"] = _required_number(fields["frequency"])
    fields["control"] = _flag(fields.get("control", False))
    return Term(**fields)


def number(cell: str) -> float | None:
    """With groups of three digits, or a decimal comma, as spreadsheets write them."""
    cell = cell.strip()
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell):
        cell = cell.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3}){2,}|[1-9]\d{0,2}([\s']\d{3})+", cell):
        cell = re.sub(r"\D", "", cell)
    is_number = re.fullmatch(r"\d*[.,]?\d+([eE][+-]?\d+)?", cell)
    return float(cell.replace(",", ".")) if is_number else None


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def _required_number(cell: str) -> float:
    if (value := number(cell)) is None:
        raise TermError(f"The frequency {cell!r:.40} isn't a number of 0 or more. Correct it.")
    return value


def _flag(value: object) -> bool:
    if (word := str(value).strip().casefold()) not in _YES | _NO:
        raise TermError(f"Whether a term is a control token is yes or no, not {value!r:.40}.")
    return word in _YES


def _similar(cell: str) -> list[tuple[str, float]]:
    """As in "arrhythmia:2 | flutter". A comma parts words only before a space."""
    words = filter(None, map(str.strip, re.split(r"[|;；、，]|,\s", cell)))
    matches = ((word, _WEIGHTED_WORD.fullmatch(word)) for word in words)
    return [(m[1], _required_number(m[2])) if m else (word, 1.0) for word, m in matches]
