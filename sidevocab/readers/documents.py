"""Reading the documents of a corpus from text, tables, JSON, folders and Python values."""

import io
import json
import logging
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

from sidevocab.errors import CorpusError
from sidevocab.files import STANDARD_INPUT, kind_of, not_text, open_text, user_path
from sidevocab.readers import tables
from sidevocab.readers.sources import Document, Origin, split_plain_text
from sidevocab.readers.tables import Column, DataFrame, Row, column_index, indices_named, listing

logger = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

Documents: TypeAlias = Iterable[str | Mapping[str, object]] | DataFrame | os.PathLike[str]
"""A corpus, in any of these shapes.

- Strings, one for each document, such as what `read_documents` returns.
- Records with a text column or a chat: mappings, one split of a dataset, or a data frame.
- An open text file, or the `pathlib.Path` of a file or folder. A bare `str` is refused.
"""

Cell = tuple[Hashable, object]
"""The name of a record's text column and its value. A bare string or chat has the name None."""

_RECORD_KINDS = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_PAGE_KINDS = (
    ".txt .text .md .markdown .mdx .qmd .rmd .rst .rest .adoc .asciidoc .org .tex .typ .textile "
    ".wiki .mediawiki .pod .rdoc .texi"
).split()
_NOT_TEXT = ".zip", ".tar", ".tgz", ".pdf", ".docx", ".xls", ".bz2", ".xz", ".zst", ".arrow"
_README_OR_LICENCE = re.compile(
    r"(?i)(readme|licen[cs]e|copying)\.\w+|(requirements|cmakelists)\.txt"
)

_TEXT_COLUMNS = "text", "content", "body", "document", "abstract", "sentence"
_CHAT_COLUMNS = "messages", "conversations", "conversation"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PROSE = re.compile(r".{30}|[.!?。]$")  # Tells a sentence from a column name.
_ADVICE = "Name the one with the text with --column (read_documents(..., column=...))."
_LINES_REMEMBERED = 1_000_000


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
    reader = _Reader(column, encoding)
    return _without_duplicates(chain.from_iterable(map(reader.read_files, groups)))


def texts_in(documents: Documents) -> Iterator[str]:
    """Yield the text of each document, from any shape of `Documents`."""
    if isinstance(documents, DataFrame):
        documents = documents.to_dict("records")
    if isinstance(documents, os.PathLike):
        yield from read_documents(documents)
    elif isinstance(documents, io.TextIOBase):
        try:
            yield from _without_duplicates(split_plain_text(documents.readline))
        except UnicodeError as error:
            raise not_text(getattr(documents, "name", "The corpus"), "utf-8") from error
    elif isinstance(documents, Iterable) and not isinstance(documents, str | bytes | Mapping):
        yield from _texts(_Reader().record_cells(documents, "The corpus"), "The corpus")
    else:
        raise CorpusError(
            "Pass documents as a list of strings, one split of a dataset, or a pathlib.Path, "
            f"not as a {type(documents).__name__}."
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
    """Return the files of known kinds under a folder, following links, and log the others."""
    files, skipped = [], []
    visited = {top.resolve(), *top.resolve().parents}  # A link to one of these would loop.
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
            elif path.is_file() and kind_of(path) in (*_PAGE_KINDS, *_RECORD_KINDS):
                files.append(path)
            else:
                skipped.append(path)
    if not files:
        raise CorpusError(f"{top} holds no files of text, such as .txt or .jsonl. Name the files.")
    # A README would count as a source, and every mined term might then have to occur in it.
    notices = [one for one in files if one.parent == top and _README_OR_LICENCE.fullmatch(one.name)]
    if len(notices) < len(files):
        files = [path for path in files if path not in notices]
        skipped += notices
    if names := [path.relative_to(top) for path in skipped]:
        logger.warning("%s: skipped %s. To read a file, name it.", top, listing(names))
    return sorted(files)


class _NoTextColumn(CorpusError):
    """A table or a record has no column of text."""


class _Reader:
    """Reads files with the user's options, and logs each choice of column only once."""

    def __init__(self, column: Column = None, encoding: str = "utf-8") -> None:
        self.column, self.encoding = column, encoding
        self._logged: set[Hashable] = set()

    def read_files(self, files: list[Path]) -> Iterator[str]:
        """Yield the files' documents. Among text files, a small table without text is skipped."""
        page_bytes = sum(file.stat().st_size for file in files if kind_of(file) in _PAGE_KINDS)
        for file in files:
            may_skip = self.column is None and page_bytes and file.stat().st_size < page_bytes
            try:
                for document in self._read(file):
                    may_skip = False
                    yield document
            except (tables.TableError, CorpusError) as error:
                if not (may_skip and isinstance(error, _NoTextColumn)):
                    raise CorpusError(f"{file}: {error}") from error
                logger.warning("%s: skipped. %s", file, error)

    def _read(self, file: Path) -> Iterator[Document]:
        path = Path(os.path.normpath(file.absolute())).parts
        is_piped_json = file == STANDARD_INPUT and self.column is not None
        if is_piped_json or kind_of(file) in (*_RECORD_KINDS, ".xlsx"):
            for number, text in enumerate(_texts(self._cells(file), file)):
                yield Document(text, Origin(path, record=number))
        else:
            with open_text(file, self.encoding) as stream:
                yield from split_plain_text(stream.readline, path)

    def _cells(self, file: Path) -> Iterator[Cell]:
        kind = kind_of(file)
        if kind == ".parquet":
            yield from self._parquet_cells(file)
        elif kind == ".xlsx":
            for sheet in tables.sheets_in(file, self._is_wanted):
                yield from self._table_cells(iter(sheet), file)
        else:
            with open_text(file, self.encoding) as stream:
                if kind in (".csv", ".tsv"):
                    rows = tables.csv_rows(stream, self._is_wanted, is_tsv=kind == ".tsv")
                    yield from self._table_cells(rows, file)
                else:
                    yield from self.record_cells(_json_records(stream), file)

    def record_cells(self, records: Iterable[object], place: object) -> Iterator[Cell]:
        """Yield the text cell of each record. `place` names their source in the log."""
        names, name = None, None
        for record in records:
            if not isinstance(record, Mapping):
                yield None, record
                continue
            if list(record) != names:
                names = list(record)
                name = names[self._text_column(names, place)]
            yield name, record[name]

    def _table_cells(self, rows: Iterator[Row], file: Path) -> Iterator[Cell]:
        top = list(islice(rows, tables.HEADER_ROWS))
        if not top:
            return
        at = tables.find_header(top, lambda cells: any(map(self._is_wanted, cells)))
        is_prose = len(top[0].cells) == 1 and _PROSE.search(top[0].cells[0])
        if column_index(self.column) is not None:
            header = [str(number + 1) for number in range(max(len(row.cells) for row in top))]
        elif at is None and is_prose and self.column is None:
            header = ["text"]
        else:
            at = at or 0
            tables.log_skipped(file, "the titles", [row.cells[0] for row in top[:at]])
            header, top = top[at].cells, top[at + 1 :]
        index = self._text_column(header, file)
        for row in tables.rows_under(header, chain(top, rows)):
            yield header[index], row.cell(index)

    def _parquet_cells(self, file: Path) -> Iterator[Cell]:
        from pyarrow import ArrowException, parquet

        try:
            table = parquet.ParquetFile(file)
            name = table.schema_arrow.names[self._text_column(table.schema_arrow.names, file)]
            for batch in table.iter_batches(1000, columns=[name]):
                yield from ((name, value) for value in batch[name].to_pylist())
        except (ArrowException, OSError, UnicodeError) as error:
            raise CorpusError("It isn't a valid Parquet file. Get a fresh copy.") from error

    def _is_wanted(self, cell: str) -> bool:
        """Return whether a header's cell names a column that could hold the text."""
        wanted = _TEXT_COLUMNS if self.column is None else [self.column]
        return column_index(self.column) is None and bool(indices_named(cell, wanted))

    def _text_column(self, names: Sequence[Hashable], place: object) -> int:
        """Return the index of the text column. Raise `CorpusError` unless there is exactly one."""
        wanted = "text" if self.column is None else self.column
        found, index = indices_named(wanted, names), column_index(self.column)
        known = [at for at, name in enumerate(names) if indices_named(str(name), _TEXT_COLUMNS)]
        if not found and index is not None and index in range(len(names)):
            found = [index]
        elif not found and self.column is None:
            chats = [at for chat in _CHAT_COLUMNS for at in indices_named(chat, names)]
            found = [0] if len(names) == 1 and not indices_named("id", names) else known + chats
        if not found:
            raise _NoTextColumn(f"There is no column {wanted!r} among {listing(names)}. {_ADVICE}")
        picked = [names[at] for at in found]
        if len(picked) > 1:
            raise CorpusError(f"Any of the columns {listing(picked)} could be meant. {_ADVICE}")

        others = [name for name in names if name not in picked]
        if (others or not known) and picked[0] not in self._logged:
            self._logged.update(picked)
            skipped = f" Skipped: {listing(others)}." if others else ""
            logger.warning("%s: reading the column %s.%s", place, listing(picked), skipped)
        return found[0]


def _json_records(lines: Iterator[str]) -> Iterator[object]:
    """Yield the value on each line, or the items of an array, or the file's one object."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            try:
                value = json.loads(line)
            except json.JSONDecodeError:
                if not is_first:
                    raise
                value = json.loads("".join([line, *lines]))
        except (ValueError, RecursionError) as error:
            at = number + getattr(error, "lineno", 1) - 1 if is_first else number
            message = f"Line {at} isn't JSON. Give one record a line, or an array."
            raise CorpusError(message) from error
        is_array = isinstance(value, list) and not all(map(_is_message, value))
        yield from value if is_array else [value]
        is_first = False


def _texts(cells: Iterable[Cell], place: object) -> Iterator[str]:
    """Yield the text of each cell, and log how many are empty. Raise `CorpusError` if all are."""
    name, record_count, empty_count = None, 0, 0
    for column, value in cells:
        if column is None:
            yield _text_of(value)
            continue
        name, text = column, "" if tables.is_empty(value) else _text_of(value)
        record_count += 1
        empty_count += not text.strip()
        yield text
    if empty_count and empty_count == record_count:
        raise CorpusError(f"The column {listing([name])} is empty. {_ADVICE}")
    if empty_count:
        message = "%s: skipped %d of %d records, in which %s is empty."
        logger.warning(message, place, empty_count, record_count, listing([name]))


def _text_of(value: object) -> str:
    """Return a string itself, or a chat as a line for each message."""
    if isinstance(value, str):
        return value
    if isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        messages = list(value)
        if all(map(_is_message, messages)):
            chat = [message for message in map(_as_text, messages) if message["content"]]
            return Document("\n".join(message["content"] for message in chat), chat=chat)
    raise CorpusError(f"Each document must be a string or a list of messages, not {value!r:.60}.")


def _is_message(value: object) -> bool:
    """Return whether a value is one turn of a chat, in OpenAI's or ShareGPT's format."""
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def _as_text(message: Mapping[str, object]) -> dict[str, str]:
    """Return a message's `role` and `content`, without its images and tool calls."""
    role = str(message.get("role", message.get("from"))).casefold()
    content = message.get("content", message.get("value"))
    if isinstance(content, str | Mapping) or not isinstance(content, Iterable):
        content = [content]
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    text = "\n".join(text for text in texts if isinstance(text, str) and text)
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": text}


def _without_duplicates(documents: Iterable[str]) -> Iterator[str]:
    """Drop documents whose lines were all seen before, even if they were grouped differently."""
    recent: set[int] = set()
    for document in documents:
        lines = set(map(hash, document.splitlines()))
        if not lines <= recent:
            yield document
        if len(recent) > _LINES_REMEMBERED:
            recent.clear()
        recent |= lines
