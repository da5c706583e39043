"""Terms as Python values, and as JSON, which holds the same."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sidevocab.errors import TermError
from sidevocab.readers.added_tokens import added_tokens_in
from sidevocab.readers.corpus import DataFrame
from sidevocab.readers.spreadsheets import listing, log_skipped, same_name
from sidevocab.readers.term_fields import PICK_COLUMN, SENSE_SEPARATOR, Column, Entry, field_named

_LIST_KEYS = "terms", "glossary", "keywords", "words", "phrases", "tokens", "vocabulary", "vocab"
_LAYOUT = f'Write a list such as [{{"term": "AF", "definition": "..."}}], or {PICK_COLUMN}.'


def entries_of(terms: Any) -> Iterator[Entry]:
    """Return the entries of a list, a mapping or a data frame."""
    if isinstance(terms, DataFrame):  # Iterating over it would give its column names.
        terms = terms.to_dict("records")
    if isinstance(terms, Mapping):
        terms = _held_in(terms) or terms
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise TermError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    listed = terms.items() if isinstance(terms, Mapping) else terms
    return ((f"Term {number}", entry) for number, entry in enumerate(listed, 1))


def json_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON file. `column` is the key of the list, or of a record's term."""
    value = _parsed(text, 1)
    if isinstance(value, dict) and isinstance(value.get(column), list | dict):
        value, column = value[column], None
    elif isinstance(value, dict) and not _held_in(value):
        lists = [key for key in value if isinstance(value[key], list)]
        if "added_tokens" in path.name.lower() and {*map(type, value.values())} == {int}:
            value = sorted(value, key=value.__getitem__)  # The numbers are ids, not frequencies.
        elif len(lists) == len(value) == 1:
            value = value[lists[0]]
        elif lists or (value and all(map(str.isdecimal, value))) or {*"Ġ▁"} & {*"".join(value)}:
            raise TermError(f"The keys {listing([*value])} could be terms or not. {_LAYOUT}")
    return _with_picked_key(entries_of(value), path, column)


def json_lines_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON Lines file."""
    lines = ((at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip())
    return _with_picked_key(((f"Line {at}", _parsed(line, at)) for at, line in lines), path, column)


def _held_in(mapping: Mapping[Any, Any]) -> Any:
    """Return a mapping's added tokens, rows or list of terms, or None if its keys are the terms."""
    if tokens := added_tokens_in(mapping):
        return tokens
    fields = [*map(field_named, mapping)]
    names_fields = all(fields) and fields.count("text") == 1
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    if len(lengths) == 1 and None not in lengths and (names_fields or "term" in mapping):
        rows = zip(*mapping.values(), strict=True)
        return [row[0] if len(row) == 1 else dict(zip(mapping, row, strict=True)) for row in rows]
    if names_fields and fields[1:] and isinstance(mapping.get("term"), str):
        return [mapping]
    lists = [key for key, value in mapping.items() if isinstance(value, list)]
    keys = [key for key in lists if any(isinstance(one, Mapping) for one in mapping[key])]
    if not keys and len(lists) < 2:
        keys = [key for key in lists or mapping if _names_a_list(key, mapping[key])]
    if keys[1:]:
        raise TermError(f"Any of {listing(keys)} could hold the terms. {_LAYOUT}")
    return mapping[keys[0]] if keys else None


def _names_a_list(key: object, value: object) -> bool:
    """Return whether a key is such as "terms", and its value is not one term's record."""
    is_map = isinstance(value, Mapping) and {*map(field_named, value)} & {None, "text"}
    return str(key).casefold() in _LIST_KEYS and bool(is_map or isinstance(value, list))


def _with_picked_key(entries: Iterable[Entry], path: Path, column: Column) -> Iterator[Entry]:
    """Put each record's `column` under "term", and log the keys that aren't read."""
    unused: dict[str, None] = {}
    for place, entry in entries:
        if column is not None:
            record = entry if isinstance(entry, dict) else {}
            if not (picked := [record.pop(key) for key in [*record] if same_name(key, column)]):
                raise TermError(f"{place}: There is no key {column!r} in it. {_LAYOUT}")
            entry = {key: record[key] for key in record if field_named(key) != "text"}
            entry["term"] = picked[0]
        if isinstance(entry, dict):
            unused |= dict.fromkeys(key for key in entry if not field_named(key))
        yield place, entry
    log_skipped(path, "the keys", list(unused))


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_loss)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too large")
        raise TermError(f"Line {line} isn't JSON ({cause}).") from error


def _without_loss(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Join the definitions of a key that comes twice, of which `json` would keep the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            if field_named(key) or not (isinstance(value, str) and isinstance(found[key], str)):
                raise TermError(f"The key {key!r:.40} comes twice in one object. Remove one.")
            found[key] += SENSE_SEPARATOR + value
    return found
