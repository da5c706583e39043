"""`read_terms`: each format gives entries, from which one function makes `Term`s.

Python values and JSON are read here, and the other formats in `term_tables` and `term_markdown`.
"""

import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from tokenizers import AddedToken

from sidevocab.errors import TermError
from sidevocab.files import kind_of, open_text, user_path
from sidevocab.readers.tables import (
    Column,
    DataFrame,
    TableError,
    indices_named,
    listing,
    log_skipped,
)
from sidevocab.readers.term_fields import (
    PICK_COLUMN,
    SENSE_SEPARATOR,
    Entry,
    as_in_running_text,
    field_named,
    term_of,
    visible,
)
from sidevocab.readers.term_markdown import markdown_entries
from sidevocab.readers.term_tables import csv_entries, line_entries, text_entries, workbook_entries
from sidevocab.terms import (
    MAX_SIMILAR,
    MAX_TERM_CHARACTERS,
    MAX_TERMS,
    TERMINAL_CODE,
    Term,
    checked,
)

MAX_FILE_CHARACTERS = 200_000_000
_MAX_LINES = 5 * MAX_TERMS  # Not every line is a term.

_MARKDOWN_TABLE = re.compile(r"(?m)^\|? *:?-+:? *\|[-|: ]*$")
_LIST_KEYS = "terms", "glossary", "keywords", "words", "phrases", "tokens", "vocabulary", "vocab"
_LAYOUT = f'Write a list such as [{{"term": "AF", "definition": "..."}}], or {PICK_COLUMN}.'

_TOKEN_ID = re.compile(r"\s*\d+(\.0*)?\s*")
_TOKEN_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_TOKEN_ROLES |= {"additional_special_tokens", "extra_special_tokens"}
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"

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
    """Read a list, a CSV, TSV or Excel table, Markdown, JSON, or another tool's vocabulary.

    The column that is read and anything that is skipped are logged as warnings.

    >>> read_terms("glossary.csv")[0]
    Term(text='AF', full_form='atrial fibrillation', ...)

    Args:
        path: The file, whose suffix sets its format. A table's header can name the columns
            "term", "definition", "similar", "full form", "frequency", "control" and "anywhere".
        column: The column with the terms: its name, or its number from 1 if there is no header.
            In JSON, the key of each record's term, or of the list.
        encoding: The file's encoding.
        anywhere: Whether terms match inside words too, unless the file says otherwise for one.

    Returns:
        The terms in the order of the file, with single spaces, composed accents and no stray
        invisible characters. A term that is listed with several meanings comes once, with them
        joined by "; or ". Other duplicates are kept.

    Raises:
        TermError: If the file is empty, ambiguous, too large or of another format, or a term can't
            be used. The message names the line where it can.
        FileError: If the file can't be opened, or isn't in this encoding.
    """
    path = user_path(path)
    try:
        terms = _checked_terms(_file_entries(path, column, encoding))
    except (TermError, TableError) as error:
        raise TermError(f"{path}: {error}") from error
    if not terms:
        raise TermError(f"{path} is empty. List one term on each line.")
    terms = as_in_running_text(terms)
    if anywhere:
        return [replace(term, anywhere=term.anywhere is not False) for term in terms]
    return terms


def clean_terms(terms: Terms) -> list[Term]:
    """Return any shape of `Terms` as checked `Term`s, or raise a `TermError` that says where."""
    if isinstance(terms, os.PathLike):
        return read_terms(terms)
    return _checked_terms(_value_entries(terms))


def _checked_terms(entries: Iterable[Entry]) -> list[Term]:
    """Make a term of each entry, and join the listings of a term that has several meanings."""
    listed = list(islice(entries, MAX_TERMS + 1))
    if len(listed) > MAX_TERMS:
        raise TermError(f"A pack holds at most {MAX_TERMS:,} terms. Split the list.")
    terms = []
    for place, entry in listed:
        try:
            terms.append(checked(term_of(entry)))
        except TermError as error:
            raise TermError(f"{place}: {error}") from error
    keys = [(_visible_text(term), term.control, term.anywhere) for term in terms]
    # Duplicates with no meaning are kept, so that the pack can report them as duplicates.
    defined = {keys[at] for at, term in enumerate(terms) if term.definition or term.full_form}
    groups: dict[Hashable, list[Term]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key if key in defined else at, []).append(terms[at])
    return [_with_all_senses(group) for group in groups.values()]


def _visible_text(term: Term) -> str:
    return term.text if term.is_added_token else visible(term.text)


def _with_all_senses(terms: Sequence[Term]) -> Term:
    """Return the first of several listings of one term, with the meanings of them all."""
    if len(terms) == 1:
        return terms[0]
    definition = _senses(term.definition for term in terms)
    full_form = _senses(term.full_form for term in terms)
    if len(full_form) > MAX_TERM_CHARACTERS:  # A definition has no limit.
        pairs = (filter(None, (term.full_form, term.definition)) for term in terms)
        definition, full_form = _senses(map(": ".join, pairs)), ""
    similar = dict(pair for term in terms for pair in term.similar)
    return replace(
        terms[0],
        definition=definition,
        full_form=full_form,
        similar=tuple(similar.items())[:MAX_SIMILAR],
        frequency=max((term.frequency for term in terms), key=lambda value: value or 0),
    )


def _senses(texts: Iterable[str]) -> str:
    senses = (sense for text in texts if text for sense in text.split(SENSE_SEPARATOR))
    return SENSE_SEPARATOR.join(dict.fromkeys(senses))


def _file_entries(path: Path, column: Column, encoding: str) -> Iterable[Entry]:
    """Return the entries of a file, from the parser that its suffix chooses."""
    kind = kind_of(path) or ".txt"  # A pipe has no suffix.
    if kind == ".xlsx":
        return workbook_entries(path, column)
    if kind not in _PARSERS:
        raise TermError(
            f"Can't read terms from a {kind} file. Save them as .txt with one term a line, or as "
            "CSV UTF-8 with the header 'term,definition'. Markdown, JSON and .xlsx are read too."
        )
    with open_text(path, encoding) as stream:
        text = stream.read(MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS or (kind != ".json" and text.count("\n") > _MAX_LINES):
        raise TermError(f"It is too large: a pack holds at most {MAX_TERMS:,} terms. Split it.")
    text = TERMINAL_CODE.sub("", text)
    if kind == ".txt" and _MARKDOWN_TABLE.search(text):
        kind = ".md"
    return _PARSERS[kind](text, path, column) if text.strip() else []


def _value_entries(terms: object) -> Iterator[Entry]:
    """Return the entries of a list, a mapping or a data frame."""
    if isinstance(terms, DataFrame):  # Iterating over it would give its column names.
        terms = terms.to_dict("records")
    if isinstance(terms, Mapping):
        terms = _nested_terms(terms) or terms
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise TermError(f"Pass terms as a list of strings, not as {terms!r:.60}.")
    listed = terms.items() if isinstance(terms, Mapping) else terms
    return ((f"Term {number}", entry) for number, entry in enumerate(listed, 1))


def _nested_terms(mapping: Mapping[Any, Any]) -> Any:
    """Return a mapping's added tokens, rows or list of terms, or None if its keys are the terms."""
    if tokens := _added_tokens_in(mapping):
        return tokens
    fields = [*map(field_named, mapping)]
    names_fields = all(fields) and fields.count("text") == 1
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    if len(lengths) == 1 and None not in lengths and (names_fields or "term" in mapping):
        # A table, as a list for each column.
        rows = zip(*mapping.values(), strict=True)
        return [row[0] if len(row) == 1 else dict(zip(mapping, row, strict=True)) for row in rows]
    if names_fields and fields[1:] and isinstance(mapping.get("term"), str):
        return [mapping]  # One record.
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


def _added_tokens_in(mapping: Mapping[Any, object]) -> list[AddedToken | Term]:
    """Return the tokens of one of transformers' two mappings, or none if it is another mapping.

    They are special tokens by role, as `add_special_tokens` takes them and special_tokens_map.json
    has them, and added tokens by id, as in `added_tokens_decoder`.
    """
    if mapping.keys() <= _TOKEN_ROLES:
        lists = (one if isinstance(one, list | tuple) else [one] for one in mapping.values())
        return [_token(value, special=True) for values in lists for value in values]
    if all(str(key).isdecimal() and _is_token(value) for key, value in mapping.items()):
        return [_token(mapping[key], special=False) for key in sorted(mapping, key=int)]
    return []


def _is_token(value: object) -> bool:
    if isinstance(value, Mapping):
        return "lstrip" in value and isinstance(value.get("content"), str)
    return isinstance(value, AddedToken)


def _token(value: Any, *, special: bool) -> AddedToken | Term:
    """Return a copy of a token or of its record, which is a control token if `special`."""
    if isinstance(value, str):
        return Term(value, control=special, anywhere=True)
    if not _is_token(value):
        raise TermError(f"A special token is a string or an AddedToken, not {value!r:.60}.")
    record = value.__getstate__() if isinstance(value, AddedToken) else value
    options = {name: bool(record.get(name)) for name in _TOKEN_OPTIONS}
    return AddedToken(record["content"], **options | {"special": special or options["special"]})


def _json_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON file. `column` is the key of the list, or of a record's term."""
    value = _load_json(text, 1)
    if isinstance(value, dict) and isinstance(value.get(column), list | dict):
        value, column = value[column], None
    elif isinstance(value, dict) and not _nested_terms(value):
        lists = [key for key in value if isinstance(value[key], list)]
        if "added_tokens" in path.name.lower() and any(map(_is_id, value.values())):
            value = _in_order_of_ids(value)
        elif len(lists) == len(value) == 1:
            value = value[lists[0]]
        elif lists or (value and all(map(str.isdecimal, value))) or _has_subwords(value):
            raise TermError(f"The keys {listing([*value])} could be terms or not. {_LAYOUT}")
    return _with_picked_key(_value_entries(value), path, column)


def _has_subwords(keys: Iterable[str]) -> bool:
    """Return whether the keys are a tokenizer's vocabulary, by its mark for a leading space."""
    return any("Ġ" in key or "▁" in key for key in keys)


def _is_id(value: object) -> bool:
    return _TOKEN_ID.fullmatch(str(value)) is not None


def _in_order_of_ids(ids: Mapping[str, object]) -> list[str]:
    """Return the tokens of an added_tokens.json, whose numbers are ids and not frequencies."""
    for token, token_id in ids.items():
        if not _is_id(token_id):
            raise TermError(f"The id of {token!r:.40} is {token_id!r:.40}. Give a whole number.")
    return sorted(ids, key=lambda token: float(str(ids[token])))


def _json_lines_entries(text: str, path: Path, column: Column) -> Iterable[Entry]:
    """Return the entries of a JSON Lines file."""
    lines = ((at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip())
    entries = ((f"Line {at}", _load_json(line, at)) for at, line in lines)
    return _with_picked_key(entries, path, column)


def _with_picked_key(entries: Iterable[Entry], path: Path, column: Column) -> Iterator[Entry]:
    """Put each record's `column` under "term", and log the keys that aren't read."""
    unused: dict[str, None] = {}
    for place, entry in entries:
        if column is not None:
            record = entry if isinstance(entry, dict) else {}
            if not (found := indices_named(column, record)):
                raise TermError(f"{place}: There is no key {column!r} in it. {_LAYOUT}")
            term = record.pop([*record][found[0]])
            entry = {key: record[key] for key in record if field_named(key) != "text"}
            entry["term"] = term
        if isinstance(entry, dict):
            unused |= dict.fromkeys(key for key in entry if not field_named(key))
        yield place, entry
    log_skipped(path, "the keys", list(unused))


def _load_json(text: str, first_line: int) -> object:
    try:
        return json.loads(text, object_pairs_hook=_join_repeated_keys)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too large")
        raise TermError(f"Line {line} isn't JSON ({cause}).") from error


def _join_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    """Join the definitions of a key that comes twice, of which `json` would keep the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            if field_named(key) or not (isinstance(value, str) and isinstance(found[key], str)):
                raise TermError(f"The key {key!r:.40} comes twice in one object. Remove one.")
            found[key] += SENSE_SEPARATOR + value
    return found


_PARSERS = {
    ".txt": text_entries,
    ".dict": line_entries,
    ".vocab": line_entries,
    ".csv": csv_entries,
    ".tsv": csv_entries,
    ".md": markdown_entries,
    ".markdown": markdown_entries,
    ".json": _json_entries,
    ".jsonl": _json_lines_entries,
    ".ndjson": _json_lines_entries,
}
