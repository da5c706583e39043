"""Terms as Python values, and as JSON, which holds the same."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sidevocab.data.added_tokens import added_tokens_in
from sidevocab.data.corpus import DataFrame
from sidevocab.data.spreadsheets import listing, log_skipped, same_name
from sidevocab.data.term_fields import (
    PICK_COLUMN,
    SENSE_SEPARATOR,
    Column,
    Entry,
    by_field,
    field_named,
)
from sidevocab.errors import TermError

_LIST_KEYS = "terms", "glossary", "keywords", "words", "phrases", "tokens", "vocabulary", "vocab"
_LAYOUT = 'Write a list such as [{"term": "AF", "definition": "..."}]'


def entries_of(terms: Any) -> Iterator[Entry]:
    """Return the entries of a list, a mapping or a data frame."""
    if isinstance(terms, DataFrame):  # Iterating over it would give its column names.
        terms = terms.to_dict("records")
    if isinstance(terms, Mapping):
        terms = added_tokens_in(terms) or _listed_in(terms)
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise TermError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    return ((f"Term {number}", entry) for number, entry in enumerate(terms, 1))


def json_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON file. `column` is the key of the list, or of a record's term."""
    value = _parsed(text, 1)
    if isinstance(value, dict) and not added_tokens_in(value):
        lists = [key for key in value if isinstance(value[key], list)]
        is_picked = isinstance(value.get(column), list | dict)
        key = column if is_picked else None if _records_in(value) else _list_key(value)
        if set(map(type, value.values())) == {int} and "added_tokens" in path.name.lower():
            value = sorted(value, key=value.__getitem__)  # The numbers are ids, not frequencies.
        elif key is not None or len(lists) == len(value) == 1:
            key = lists[0] if key is None else key
            log_skipped(path, "the keys", [other for other in value if other != key])
            value, column = value[key], None if is_picked else column
        elif lists and not _records_in(value):
            raise TermError(
                f"{listing(lists)} could be terms, or names of lists. {_LAYOUT}, or {PICK_COLUMN}."
            )
        elif any(key[:1] in ("Ġ", "▁") for key in value):
            raise TermError("It holds a tokenizer's pieces, not terms. List their decoded text.")
        elif value and all(map(str.isdecimal, _numbered_part(value))):
            raise TermError(f"Its keys could be terms or row numbers. {_LAYOUT}.")
    return _with_picked_key(entries_of(value), path, column)


def json_lines_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON Lines file."""
    if re.match(r"\s*\[\s*\{", text):  # One array, under the wrong suffix.
        return json_entries(text, path, column)
    lines = ((at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip())
    return _with_picked_key(((f"Line {at}", _parsed(line, at)) for at, line in lines), path, column)


def _numbered_part(value: dict[str, Any]) -> Iterable[str]:
    """Return the keys that would be row numbers if pandas had saved the object."""
    return value["term"] if isinstance(value.get("term"), dict) else value


def _listed_in(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    if records := _records_in(mapping):
        return records
    key = _list_key(mapping)
    inner = mapping if key is None else mapping[key]
    return inner.items() if isinstance(inner, Mapping) else inner


def _records_in(mapping: Mapping[Any, Any]) -> list[Any]:
    """Return the rows of a table by columns, or a mapping that is one record, or else nothing."""
    names_fields = all(map(field_named, mapping)) and "text" in by_field(list(mapping))
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    if len(lengths) == 1 and None not in lengths and (names_fields or "term" in mapping):
        rows = zip(*mapping.values(), strict=True)
        return [row[0] if len(row) == 1 else dict(zip(mapping, row, strict=True)) for row in rows]
    is_record = names_fields and isinstance(mapping.get("term"), str) and len(mapping) > 1
    return [mapping] if is_record else []


def _list_key(mapping: Mapping[Any, Any]) -> Any:
    """Return the key under which a mapping holds its terms, or None if its keys are the terms."""
    inner = [key for key, value in mapping.items() if isinstance(value, list | Mapping)]
    lists = [key for key in inner if isinstance(mapping[key], list)]
    keys = [key for key in lists if any(isinstance(entry, Mapping) for entry in mapping[key])]
    if len(keys) > 1:
        raise TermError(
            f"Any of {listing(keys)} could hold the terms. {_LAYOUT}, or {PICK_COLUMN}."
        )
    if not keys and len(only := lists or inner) == 1 and str(only[0]).casefold() in _LIST_KEYS:
        is_record = not lists and set(map(field_named, mapping[only[0]])).isdisjoint({None, "text"})
        return None if is_record else only[0]
    return keys[0] if keys else None


def _with_picked_key(entries: Iterable[Entry], path: Path, column: Column) -> Iterator[Entry]:
    """Put each record's `column` under "term", and log the keys that aren't read."""
    unused: dict[str, None] = {}
    for place, entry in entries:
        if isinstance(entry, Mapping) or column is not None:
            record = dict(entry) if isinstance(entry, Mapping) else {}
            keys = list(record)
            picked = (at for at, key in enumerate(keys) if same_name(key, column))
            at = by_field(keys).get("text") if column is None else next(picked, None)
            if at is None:
                raise TermError(f"{place}: No term in {entry!r:.60}. {_LAYOUT}, or {PICK_COLUMN}.")
            entry = {"term": record.pop(keys[at])}
            entry |= {key: record[key] for key in record if field_named(key) not in (None, "text")}
            unused |= dict.fromkeys(key for key in record if key not in entry)
        yield place, entry
    log_skipped(path, "the keys", list(unused))


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_loss)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise TermError(
            f"Line {line} isn't JSON ({getattr(error, 'msg', 'too large')})."
        ) from error


def _without_loss(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Join the definitions of a key that comes twice, of which `json` would keep the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            if field_named(key) or not (isinstance(value, str) and isinstance(found[key], str)):
                raise TermError(f"The key {key!r:.40} comes twice in one object. {_LAYOUT}.")
            found[key] += SENSE_SEPARATOR + value
    return found
