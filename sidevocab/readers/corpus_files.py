"""Documents from files: plain text, records of several formats, folders and standard input."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from sidevocab.errors import CorpusError
from sidevocab.files import STANDARD_INPUT, kind_of, open_text, user_path
from sidevocab.readers.plain_text import documents_in, with_a_new_line
from sidevocab.readers.records import NoTextColumn, TextColumn, is_message
from sidevocab.readers.sources import Document, Origin
from sidevocab.readers.spreadsheets import (
    HEADER_ROWS,
    Row,
    TableError,
    column_index,
    csv_table,
    find_header,
    fitted,
    listing,
    log_skipped,
    sheet_tables,
)

logger = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RECORD_KINDS = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_PAGE_KINDS = (
    ".txt .text .md .markdown .mdx .qmd .rmd .rst .rest .adoc .asciidoc .org .tex .typ .textile "
    ".wiki .mediawiki .pod .rdoc .texi"
).split()
_KINDS = *_PAGE_KINDS, *_RECORD_KINDS
_NOT_TEXT = ".zip", ".tar", ".tgz", ".pdf", ".docx", ".xls", ".bz2", ".xz", ".zst", ".arrow"
_PROSE = re.compile(r".{30}|[.!?。]$")  # Unlike the name of a column.
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying)\.\w+|(requirements|cmakelists)\.txt")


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
    groups = [_files_at(user_path(path)) for path in listed]
    text_column = TextColumn(column)
    return with_a_new_line(
        document for files in groups for document in _documents_of_all(files, text_column, encoding)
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
        raise CorpusError(f"{top} holds no files of text, such as .txt or .jsonl. Name the files.")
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


def _documents_of_all(files: list[Path], text_column: TextColumn, encoding: str) -> Iterator[str]:
    """Yield the files' documents. Beside pages, a small table or settings file may have no text."""
    page_bytes = sum(file.stat().st_size for file in files if kind_of(file) in _PAGE_KINDS)
    for file in files:
        is_aside = text_column.column is None and page_bytes and file.stat().st_size < page_bytes
        try:
            for document in _documents_of(file, text_column, encoding):
                is_aside = False
                yield document
        except (TableError, CorpusError) as error:
            if not (is_aside and isinstance(error, NoTextColumn)):
                raise CorpusError(f"{file}: {error}") from error
            logger.warning("%s: skipped. %s", file, error)


def _documents_of(file: Path, text_column: TextColumn, encoding: str) -> Iterator[Document]:
    path = Path(os.path.normpath(file.absolute())).parts
    is_piped_json = file == STANDARD_INPUT and text_column.column is not None
    if not (is_piped_json or kind_of(file) in (*_RECORD_KINDS, ".xlsx")):
        with open_text(file, encoding) as stream:
            yield from documents_in(stream, path, encoding)
        return
    texts = text_column.texts(_records_in(file, text_column, encoding), file)
    for number, text in enumerate(texts):
        yield Document.at(text, Origin(path, record=number))


def _records_in(file: Path, text_column: TextColumn, encoding: str) -> Iterator[object]:
    kind = kind_of(file)
    if kind == ".parquet":
        yield from _parquet_records(file, text_column)
    elif kind == ".xlsx":
        for rows in sheet_tables(file, text_column.is_named):
            yield from _table_records(rows, "", file, text_column)
    else:
        with open_text(file, encoding) as stream:
            if kind in (".csv", ".tsv"):
                table = csv_table(stream, text_column.is_named, kind == ".tsv")
                yield from _table_records(*table, file, text_column)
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


def _table_records(
    rows: Iterator[Row], delimiter: str, file: Path, text_column: TextColumn
) -> Iterator[object]:
    """Yield for each row a record of its text column alone."""
    top = list(islice(rows, HEADER_ROWS))
    if not top:
        return
    at = find_header(top, lambda cells: any(map(text_column.is_named, cells)))
    is_prose = len(top[0].cells) == 1 and _PROSE.search(top[0].cells[0])
    if column_index(text_column.column) is not None:
        names = [str(number + 1) for number in range(max(len(row.cells) for row in top))]
    elif at is None and is_prose and text_column.column is None:
        names = ["text"]
    else:
        at = at or 0
        log_skipped(file, "the titles", [row.cells[0] for row in top[:at]])
        names, top = top[at].cells, top[at + 1 :]
    name = text_column.among(names, file)
    for row in fitted(chain(top, rows), names, delimiter):
        yield {name: row.cell(names.index(name))}


def _parquet_records(file: Path, text_column: TextColumn) -> Iterator[object]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        name = text_column.among(table.schema_arrow.names, file)
        for batch in table.iter_batches(1000, columns=[name]):
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise CorpusError("It isn't a whole Parquet file. Get a fresh copy.") from error
