"""Documents from files: plain text, records of several formats, folders and standard input."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from sidevocab.data.spreadsheets import DELIMITERS, cells_of, filled, long_cell_csv
from sidevocab.errors import CorpusError
from sidevocab.files import STANDARD_INPUT, kind_of, not_text, open_text

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RECORD_BYTES = 200  # A line this long wasn't wrapped by an editor, so it stands alone.
_RUN_BYTES = 600  # Shorter lines are gathered up to about this size.
_LINES_REMEMBERED = 1_000_000
_FIRST_LINES = 10

_TEXT_COLUMNS = "text", "content", "body", "document", "abstract", "sentence"
_KINDS = ".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_NOT_TEXT = ".zip", ".tar", ".tgz", ".pdf", ".docx", ".xlsx", ".bz2", ".xz", ".zst", ".arrow"


class Document(str):
    """A text that remembers its file and its record there, however it is cut."""

    origin: tuple[int, int]

    @classmethod
    def at(cls, text: str, origin: tuple[int, int]) -> "Document":
        document = cls(text)
        document.origin = origin
        return document


def read_documents(
    paths: Paths, *, column: str | None = None, encoding: str = "utf-8"
) -> Iterator[str]:
    """Stream documents from text, JSON Lines, JSON, CSV or Parquet files, or folders of them.

    The paths are checked at once, and read as the result is consumed.

    Args:
        paths: One or several files or folders. Text formats may be gzipped. `-` is standard input.
        column: The column or key that holds the text of a record. By default it is the only one,
            or the first of "text", "content", "body", "document", "abstract" and "sentence".
        encoding: The encoding of the text files.

    Returns:
        An iterator over the documents, which can be consumed once. In plain text, a long line is
        a document, and short lines are gathered into one.

    Raises:
        CorpusError: If a path doesn't exist or holds no text. While reading, if a record is
            malformed or has no such column.
        FileError: While reading, if a file can't be opened, or isn't in this encoding.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in listed for file in _files_at(Path(path).expanduser())]
    return with_a_new_line(
        Document.at(text, (file_number, number))
        for file_number, file in enumerate(files)
        for number, text in enumerate(_texts_in(file, column, encoding))
    )


def documents_in(stream: IO[str], encoding: str = "utf-8") -> Iterator[str]:
    """Yield each long line as a document, and gather short lines and paragraphs into one."""
    run: list[str] = []
    size = 0
    for line in _lines_in(stream, encoding):
        length = len(line.encode())
        if run and (length >= _RECORD_BYTES or size >= (3 if line else 1) * _RUN_BYTES):
            yield "\n".join(run).strip()
            run, size = [], 0
        if length >= _RECORD_BYTES:
            yield line
        elif line or (run and run[-1]):
            run.append(line)
            size += length
    if run:
        yield "\n".join(run).strip()


def with_a_new_line(documents: Iterable[str]) -> Iterator[str]:
    """Drop repeats line by line: short lines that come again may be gathered differently."""
    recent: set[int] = set()
    for document in documents:
        lines = {hash(line) for line in document.splitlines()}
        if not lines <= recent:
            yield document
        if len(recent) > _LINES_REMEMBERED:
            recent.clear()
        recent |= lines


def text_of(record: Any, column: str | None = None) -> str:
    """Return a string itself, or a record's text column. An empty cell gives an empty text."""
    if isinstance(record, Mapping):
        record = record[_column_among(list(record), column)]
        record = "" if record is None else record
    if not isinstance(record, str):
        raise CorpusError(f"Each document must be a string, not {record!r:.60}.")
    return record


def _column_among(names: list[Any], column: str | None) -> Any:
    plain = {str(name).strip().casefold(): name for name in names}
    wanted = [column.strip().casefold()] if column else _TEXT_COLUMNS
    for name in wanted:
        if name in plain:
            return plain[name]
    if len(names) == 1 and not column and str(names[0]).strip().casefold() != "id":
        return names[0]
    raise CorpusError(
        f"There is no column {column or 'text'!r} among {', '.join(map(repr, names)):.200}. "
        "Name the one with the text with --column."
    )


def _files_at(path: Path) -> list[Path]:
    if path != STANDARD_INPUT and path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"))
            if kind_of(file) in _KINDS
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and file.is_file()
        ]
        if files:
            return files
        raise CorpusError(f"{path} holds no {', '.join(_KINDS)} files. Name the files to read.")
    if path != STANDARD_INPUT and not path.exists():
        raise CorpusError(f"{path} doesn't exist. Give a text file, or a folder of them.")
    if kind_of(path) in _NOT_TEXT:
        raise CorpusError(f"{path} isn't plain text. Unpack it, or save its text as .txt.")
    return [path]


def _texts_in(file: Path, column: str | None, encoding: str) -> Iterator[str]:
    kind = kind_of(file)
    try:
        if kind == ".parquet":
            yield from _parquet_texts(file, column)
            return
        with open_text(file, encoding) as stream:
            if kind in (".csv", ".tsv"):
                yield from _csv_texts(stream, column)
            elif kind in (".json", ".jsonl", ".ndjson") or (file == STANDARD_INPUT and column):
                yield from (text_of(record, column) for record in _json_records(stream))
            else:
                yield from documents_in(stream, encoding)
    except CorpusError as error:
        raise CorpusError(f"{file}: {error}") from error


def _json_records(stream: IO[str]) -> Iterator[Any]:
    """Yield the value on each line, or the items of one array."""
    for number, line in enumerate(stream, 1):
        is_array = line.lstrip().startswith("[")
        try:
            if line.strip():
                yield from json.loads(line + stream.read()) if is_array else [json.loads(line)]
        except (json.JSONDecodeError, RecursionError) as error:
            at = number + (getattr(error, "lineno", 1) - 1) * is_array
            raise CorpusError(
                f"Line {at} isn't JSON. Give one record a line, or an array."
            ) from error


def _csv_texts(stream: IO[str], column: str | None) -> Iterator[str]:
    first = list(islice(stream, _FIRST_LINES))
    if not filled(first):
        return
    at, delimiter, names = _csv_header(first, column)
    index, lines = names.index(_column_among(names, column)), chain(first[at + 1 :], stream)
    # Text in a file with tabs often has quotes of its own, and seldom needs any around it.
    reader = long_cell_csv.reader(
        lines, delimiter=delimiter, skipinitialspace=len(names) > 1, strict=delimiter != "\t"
    )
    try:
        for cells in reader:
            if len(names) > 1 and filled(cells[len(names) :]):
                raise long_cell_csv.Error
            yield delimiter.join(cells) if len(names) == 1 else "".join(cells[index : index + 1])
    except long_cell_csv.Error as error:
        line = at + 1 + reader.line_num
        raise CorpusError(f"Line {line} doesn't fit the header. Check its quotes.") from error


def _csv_header(lines: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """Return the header's line index, delimiter and names.

    It is the line that names the column, if those above it are narrower, or else the first line.
    """
    wanted = {column.strip().casefold()} if column else set(_TEXT_COLUMNS)
    for delimiter in reversed(DELIMITERS):
        rows = [cells_of(line, delimiter) for line in lines]
        for at, names in enumerate(rows):
            is_named = wanted & {name.strip().casefold() for name in names}
            if is_named and all(filled(row) < max(2, filled(names)) for row in rows[:at]):
                return at, delimiter, names
    at = next(at for at, line in enumerate(lines) if line.strip())
    delimiter = max(reversed(DELIMITERS), key=lines[at].count)
    return at, delimiter, cells_of(lines[at], delimiter)


def _parquet_texts(file: Path, column: str | None) -> Iterator[str]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        name = _column_among(table.schema_arrow.names, column)
        for batch in table.iter_batches(1000, columns=[name]):
            yield from map(text_of, batch.to_pylist())
    except (ArrowException, OSError) as error:
        raise CorpusError("It isn't a whole Parquet file. Get a fresh copy.") from error


def _lines_in(stream: IO[str], encoding: str) -> Iterator[str]:
    try:
        for line in iter(partial(stream.readline, 1_000_000), ""):
            yield line.removeprefix("\ufeff").rstrip()
    except UnicodeError as error:
        raise not_text(getattr(stream, "name", "The corpus"), encoding) from error
