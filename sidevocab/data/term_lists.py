"""Terms as people bring them: files of several kinds, and Python values."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from tokenizers import AddedToken

from sidevocab.data.added_tokens import added_tokens_in
from sidevocab.data.corpus import DataFrame
from sidevocab.data.spelling import visible
from sidevocab.data.spreadsheets import listing, same_name
from sidevocab.data.term_fields import Entry, by_field, field_named, term_of
from sidevocab.data.term_files import sheet_entries, text_entries
from sidevocab.errors import TermError
from sidevocab.files import kind_of, open_text, user_path
from sidevocab.terms import MAX_TERMS, Term, checked

logger = logging.getLogger(__name__)

MAX_FILE_CHARACTERS = 200_000_000

_OTHER_FORMATS = ".xls .ods .numbers .doc .docx .rtf .html .pdf .parquet .obo .xml .model".split()
_LIST_KEYS = "terms", "glossary", "keywords", "words", "phrases", "tokens", "vocabulary", "vocab"
_PICK_KEY = "Pick the key with the terms with --terms-column (column=)."

Terms: TypeAlias = (
    Iterable[str | Term | AddedToken | Mapping[str, object] | Sequence[object]]
    | Mapping[str, object]
    | DataFrame
    | os.PathLike[str]
)
"""A list of terms, in any of these shapes.

- Strings, `Term`s, records such as `{"term": "AF", "definition": "..."}`, or pairs of a term and
  its definition, frequency, similar words or record.
- A mapping from each term to the second half of such a pair.
- transformers' `AddedToken`s, or the mapping that `add_special_tokens` takes.
- A table, as a data frame or as a mapping from column names to lists.
- The `pathlib.Path` of a file that `read_terms` reads. A bare `str` is refused.
"""


def read_terms(
    path: str | os.PathLike[str],
    *,
    column: str | int | None = None,
    encoding: str = "utf-8",
    anywhere: bool = False,
) -> list[Term]:
    """Read a list, a CSV, TSV or Excel table, JSON, JSON Lines, or another tool's vocabulary.

    The column that is read and anything that is skipped are logged as warnings.

    >>> read_terms("glossary.csv")[0]
    Term(text='AF', full_form='atrial fibrillation', ...)

    Args:
        path: The file. A table's header can name the columns "term", "definition", "similar",
            "full form", "frequency", "control" and "anywhere".
        column: The column with the terms: its name, or its number from 1 if there is no header.
            In JSON, the key of each record's term, or of the list.
        encoding: The file's encoding.
        anywhere: Whether terms match inside words too, unless the file says otherwise for one.

    Returns:
        The terms in the order of the file, with tidy white space, composed accents and no stray
        invisible characters. Duplicates are kept.

    Raises:
        TermError: If the file is empty, ambiguous, too large or of another format, or a term can't
            be used. The message names the line where it can.
        FileError: If the file can't be opened, or isn't in this encoding.
    """
    path = user_path(path)
    if kind_of(path) in _OTHER_FORMATS:
        raise TermError(f"Can't read terms from a {kind_of(path)} file. Save {path} as CSV UTF-8.")
    try:
        terms = _numbered(_entries_in(path, column, encoding))
    except TermError as error:
        raise TermError(f"{path}: {error}") from error
    if not terms:
        raise TermError(f"{path} is empty. List one term on each line.")
    terms = [
        term if term.is_added_token else replace(term, text=visible(term.text) or term.text)
        for term in terms
    ]
    if anywhere:
        return [replace(term, anywhere=term.anywhere is not False) for term in terms]
    return terms


def clean_terms(terms: Terms) -> list[Term]:
    """Return any shape of `Terms` as checked `Term`s, or raise a `TermError` that says where."""
    if isinstance(terms, os.PathLike):
        return read_terms(terms)
    return _numbered(_entries_of(terms))


def _numbered(entries: Iterable[Entry]) -> list[Term]:
    terms = []
    for place, entry in islice(entries, MAX_TERMS + 1):
        try:
            terms.append(checked(term_of(entry)))
        except TermError as error:
            raise TermError(f"{place}: {error}") from error
    if len(terms) > MAX_TERMS:
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    return terms


def _entries_of(terms: Any) -> Iterator[Entry]:
    if isinstance(terms, DataFrame):  # Iterating over it would give its column names.
        terms = terms.to_dict("records")
    if isinstance(terms, Mapping):
        terms = added_tokens_in(terms) or _listed_in(terms)
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise TermError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    return ((f"Term {number}", entry) for number, entry in enumerate(terms, 1))


def _listed_in(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    """Return the entries of a table by columns, one record, a list under a key, or a glossary."""
    lists = {key: value for key, value in mapping.items() if isinstance(value, list)}
    names_fields = all(map(field_named, mapping)) and "text" in by_field(list(mapping))
    is_table = len(lists) == len(mapping) and len(set(map(len, lists.values()))) == 1
    if is_table and (names_fields or "term" in lists):
        rows = zip(*lists.values(), strict=True)
        return (row[0] if len(row) == 1 else dict(zip(lists, row, strict=True)) for row in rows)
    if names_fields and isinstance(mapping.get("term"), str) and len(mapping) > 1:
        return [mapping]
    key = _list_key(mapping)
    return mapping.items() if key is None else lists[key]


def _list_key(mapping: Mapping[Any, Any]) -> Any:
    """Return the key of a mapping's one list of records or of terms, or None if it has none."""
    lists = {key: value for key, value in mapping.items() if isinstance(value, list)}
    keys = [key for key in lists if any(isinstance(entry, Mapping) for entry in lists[key])]
    if len(keys) > 1:
        raise TermError(f"Any of {listing(keys)} could hold the terms. {_PICK_KEY}")
    if not keys and len(lists) == 1:
        keys = [key for key in lists if str(key).casefold() in _LIST_KEYS]
    return keys[0] if keys else None


def _entries_in(path: Path, column: str | int | None, encoding: str) -> Iterable[Entry]:
    kind = kind_of(path)
    if kind == ".xlsx":
        return sheet_entries(path, column)
    with open_text(path, encoding) as stream:
        text = stream.read(MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS:
        raise TermError(f"It has over {MAX_FILE_CHARACTERS:,} characters. Split the list.")
    if not text.strip():
        return []
    if kind == ".json" or (kind == ".jsonl" and re.match(r"\s*\[\s*(\{|$)", text)):
        value = _parsed(text, 1)
        if isinstance(value, dict):
            value, column = _inside(value, path, column)
        return _with_picked_key(_entries_of(value), path, column)
    if kind in (".jsonl", ".ndjson"):
        lines = (entry for entry in enumerate(text.split("\n"), 1) if entry[1].strip())
        entries = ((f"Line {number}", _parsed(line, number)) for number, line in lines)
        return _with_picked_key(entries, path, column)
    return text_entries(text, path, column)


def _inside(
    value: dict[str, Any], path: Path, column: str | int | None
) -> tuple[object, str | int | None]:
    """Return what holds the terms in a JSON object, and `column` unless that picked it."""
    if column is None and (tokens := added_tokens_in(value)):
        return tokens, None
    if path.name.lower().endswith("added_tokens.json") and set(map(type, value.values())) == {int}:
        return sorted(value, key=value.__getitem__), column  # The numbers are ids, not frequencies.
    if set(map(type, value.values())) == {int} and any(key[:1] in ("Ġ", "▁") for key in value):
        raise TermError("It holds a tokenizer's pieces, not terms. List their decoded text.")
    if isinstance(value.get("term"), dict) and all(map(str.isdecimal, value["term"])):
        raise TermError("It is a data frame by columns. Save it with orient='records'.")
    if value and all(map(str.isdecimal, value)):
        raise TermError("Its keys could be terms or row numbers. Give a list of terms or records.")
    containers = [key for key, inner in value.items() if isinstance(inner, list | dict)]
    lists = [key for key in containers if isinstance(value[key], list)]
    if column in containers:
        key, column = str(column), None
    elif lists and ("term" in value or all(map(field_named, value))):
        return value, column  # A table by columns, or one record.
    elif len(containers) == 1 and containers[0].casefold() in _LIST_KEYS:
        key = containers[0]
    else:
        key = lists[0] if len(lists) == len(value) == 1 else _list_key(value)
    if key is not None:
        others = [other for other in value if other != key]
        skipped = f" Skipped: {listing(others)}." if others else ""
        logger.warning("%s: the terms are under %s.%s", path, listing([key]), skipped)
        return value[key], column
    if lists:
        raise TermError(
            f"{listing(lists)} could be terms, or names of lists of terms. {_PICK_KEY} "
            'Similar words are written {"AF": {"similar": ["flutter"]}}.'
        )
    return value, column


def _with_picked_key(
    entries: Iterable[Entry], path: Path, column: str | int | None
) -> Iterator[Entry]:
    """Put each record's `column` under "term", and log the first record's choice."""
    is_told = False
    for place, entry in entries:
        if isinstance(entry, Mapping):
            keys = list(entry)
            picked = [at for at, key in enumerate(keys) if column and same_name(key, column)]
            at = by_field(keys).get("text") if column is None else next(iter(picked), None)
            if at is None:
                raise TermError(f"{place}: There is no term in {listing(keys)}. {_PICK_KEY}")
            rest = {key: entry[key] for key in keys if field_named(key) != "text"}
            rest.pop(keys[at], None)
            unused = [key for key in keys if key != keys[at] and field_named(key) in (None, "text")]
            if unused and not is_told:
                message = "%s: the terms are under %r. Skipped: %s."
                logger.warning(message, path, keys[at], listing(unused))
                is_told = True
            entry = {**rest, "term": entry[keys[at]]}
        elif column is not None:
            raise TermError(f"{place} has no key {column!r}. {_PICK_KEY}")
        yield place, entry


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise TermError(f"Line {line} isn't JSON ({getattr(error, 'msg', 'too deep')}).") from error
