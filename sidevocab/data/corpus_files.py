"""Documents from files: plain text, records of several formats, folders and standard input."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from sidevocab.data.plain_text import documents_in, with_a_new_line
from sidevocab.data.records import TEXT_COLUMNS, TextColumn, is_message
from sidevocab.data.sources import Document, Origin
from sidevocab.data.spreadsheets import (
    HEADER_ROWS,
    QuoteError,
    Row,
    column_index,
    csv_rows,
    delimiter_of,
    filled,
    listing,
    same_name,
    sheet_rows,
)
from sidevocab.errors import CorpusError
from sidevocab.files import STANDARD_INPUT, kind_of, open_text, user_path

logger = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RECORD_KINDS = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_KINDS = ".txt", ".md", *_RECORD_KINDS
_NOT_TEXT = ".zip", ".tar", ".tgz", ".pdf", ".docx", ".xls", ".bz2", ".xz", ".zst", ".arrow"
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying)\.(md|txt)")


def read_documents(
    paths: Paths, *, column: str | int | None = None, encoding: str = "utf-8"
) -> Iterator[str]:
    """Stream documents from text, JSON Lines, JSON, CSV, Excel or Parquet files, or folders.

    The paths are checked at once, and read as the result is consumed. The column that is read and
    anything that is skipped are logged as warnings.

    Args:
        paths: One or several files or folders. Text formats may be gzipped. `-` is standard input.
        column: The column or key that holds the text of a record, or its number from 1 in a table
            without a header. By default it is "text", or the only column, or the only one of
            "content", "body", "document", "abstract", "sentence" and a chat's "messages".
        encoding: The encoding of the text files.

    Returns:
        An iterator over the documents, which can be consumed once. In plain text, a long line is
        a document, and short lines are gathered into one.

    Raises:
        CorpusError: If a path doesn't exist or holds no text. While reading, if a record is
            malformed, or the column is missing, empty or ambiguous.
        FileError: While reading, if a file can't be opened, or isn't in this encoding.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in listed for file in _files_at(user_path(path))]
    text_column = TextColumn(column)
    return with_a_new_line(
        document for file in files for document in _documents_of(file, text_column, encoding)
    )


def _files_at(path: Path) -> list[Path]:
    if path != STANDARD_INPUT and path.is_dir():
        return _files_in(path)
    if path != STANDARD_INPUT and not path.exists():
        raise CorpusError(f"{path} doesn't exist. Give a text file, or a folder of them.")
    if kind_of(path) in _NOT_TEXT:
        raise CorpusError(f"{path} isn't plain text. Unpack it, or save its text as .txt.")
    return [path]


def _files_in(top: Path) -> list[Path]:
    """Return the files of known kinds under a folder, through links too, and log the others."""
    files, skipped = [], []
    visited = {top.resolve(), *top.resolve().parents}  # A link to one of these leads in a circle.
    folders = [top]
    while folders:
        folder = folders.pop()
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise CorpusError(f"Can't list {folder}: {error.strerror}. Name the files.") from error
        for path in paths:
            if path.is_dir() and path.resolve() not in visited:
                visited.add(path.resolve())
                folders.append(path)
            elif path.is_file() and kind_of(path) in _KINDS:
                files.append(path)
            else:
                skipped.append(path.relative_to(top))
    if not files:
        raise CorpusError(f"{top} holds no {', '.join(_KINDS)} files. Name the files to read.")
    # As a source of its own, a README would have to hold every term that is mined.
    notices = [
        path for path in files if path.parent == top and _ABOUT_THE_DATA.fullmatch(path.name)
    ]
    if len(notices) < len(files):
        files = [path for path in files if path not in notices]
        skipped += [path.relative_to(top) for path in notices]
    if skipped:
        logger.warning("%s: skipped %s. To read a file, name it.", top, listing(skipped))
    return sorted(files)


def _documents_of(file: Path, text_column: TextColumn, encoding: str) -> Iterator[Document]:
    path = Path(os.path.normpath(file.absolute())).parts
    is_piped_json = file == STANDARD_INPUT and text_column.column is not None
    if not (is_piped_json or kind_of(file) in (*_RECORD_KINDS, ".xlsx")):
        with open_text(file, encoding) as stream:
            yield from documents_in(stream, path, encoding)
        return
    try:
        texts = text_column.texts(_records_in(file, text_column, encoding), file)
        for number, text in enumerate(texts):
            yield Document.at(text, Origin(path, record=number))
    except QuoteError as error:
        raise CorpusError(f"{file}: {error} Mend it.") from error
    except CorpusError as error:
        raise CorpusError(f"{file}: {error}") from error


def _records_in(file: Path, text_column: TextColumn, encoding: str) -> Iterator[object]:
    kind = kind_of(file)
    if kind == ".parquet":
        yield from _parquet_records(file, text_column)
    elif kind == ".xlsx":
        rows = sheet_rows(file, lambda cells: _names_text(cells, text_column))
        yield from _table_records(rows, file, text_column)
    else:
        with open_text(file, encoding) as stream:
            if kind in (".csv", ".tsv"):
                yield from _csv_records(stream, file, text_column)
            else:
                yield from _json_records(stream)


def _json_records(stream: IO[str]) -> Iterator[object]:
    """Yield the value on each line, or the items of an array, or the file's one object."""
    is_first = True
    for number, line in enumerate(stream, 1):
        if not line.strip():
            continue
        try:
            try:
                value = json.loads(line)
            except json.JSONDecodeError:
                if not is_first:
                    raise
                value = json.loads(line + stream.read())
        except (ValueError, RecursionError) as error:
            at = number + (getattr(error, "lineno", 1) - 1) * is_first
            raise CorpusError(
                f"Line {at} isn't JSON. Give one record a line, or an array."
            ) from error
        is_array = isinstance(value, list) and not all(map(is_message, value))
        yield from value if is_array else [value]
        is_first = False


def _csv_records(stream: IO[str], file: Path, text_column: TextColumn) -> Iterator[object]:
    first = list(islice(stream, HEADER_ROWS))
    # A line that names the column shows the delimiter best.
    headers = [line for line in first if _names_text(line.split(delimiter_of([line])), text_column)]
    is_tsv = kind_of(file) == ".tsv" and not headers
    delimiter = "\t" if is_tsv else delimiter_of(headers[:1] or first)
    return _table_records(csv_rows(chain(first, stream), delimiter), file, text_column, delimiter)


def _names_text(cells: list[str], text_column: TextColumn) -> bool:
    wanted = TEXT_COLUMNS if text_column.column is None else [text_column.column]
    return any(same_name(cell.strip().strip('"'), name) for cell in cells for name in wanted)


def _table_records(
    rows: Iterator[Row], file: Path, text_column: TextColumn, delimiter: str = ""
) -> Iterator[object]:
    """Yield for each row a record of its text column alone."""
    first = list(islice(rows, HEADER_ROWS))
    if not first:
        return
    if column_index(text_column.column) is not None:
        start, width = 0, max(len(row.cells) for row in first)
        names = [str(number) for number in range(1, width + 1)]
    else:
        at = _header_among(first, text_column)
        if at:
            titles = listing([row.cells[0] for row in first[:at]])
            logger.warning("%s: skipped what stands above the header: %s.", file, titles)
        start, names = at + 1, first[at].cells
    name = text_column.among(names, file)
    index = names.index(name)
    for row in chain(first[start:], rows):
        if delimiter and len(names) > 1 and filled(row.cells[len(names) :]):
            raise CorpusError(f"Line {row.line} doesn't fit the header. Check its quotes.")
        yield {
            name: delimiter.join(row.cells) if delimiter and len(names) == 1 else row.cell(index)
        }


def _header_among(rows: list[Row], text_column: TextColumn) -> int:
    """Return the index of the row that names the column, if those above it are narrower, or 0."""
    for at, row in enumerate(rows):
        is_widest = all(filled(above.cells) < max(2, filled(row.cells)) for above in rows[:at])
        if is_widest and _names_text(row.cells, text_column):
            return at
    return 0


def _parquet_records(file: Path, text_column: TextColumn) -> Iterator[object]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        name = text_column.among(table.schema_arrow.names, file)
        for batch in table.iter_batches(1000, columns=[name]):
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise CorpusError("It isn't a whole Parquet file. Get a fresh copy.") from error
