"""Plain text as documents, each with the passage and the line that it came from."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from sidevocab.files import not_text
from sidevocab.readers.sources import BREAK_KINDS, Document, Origin

_LONG_LINE_BYTES = 200  # A line this long wasn't wrapped by an editor, so it stands alone.
_RUN_BYTES = 600  # Shorter lines are gathered up to about this size.
_CHUNK_CHARACTERS = 1_000_000
_LINES_REMEMBERED = 1_000_000

# What stands before a line, by rank.
_SAME_LINE, _NEW_LINE, _BLANK_LINE, _SUBSECTION, _SECTION = range(-1, BREAK_KINDS + 1)
_SECTION_LINE = re.compile(r"# .{1,80}|(?:[-=*_~] ?){3}.{0,120}|#{4,120}")  # A heading or a rule.
_SUBSECTION_LINE = re.compile(r"## .{1,80}")


def documents_in(
    stream: IO[str], path: tuple[str, ...] = (), encoding: str = "utf-8"
) -> Iterator[Document]:
    """Yield each long line as a document, and gather short lines and paragraphs into one.

    Args:
        stream: The text.
        path: The parts of its file's path, for the documents' origins.
        encoding: What to call its encoding if it can't be decoded.
    """
    passage, record = [0] * BREAK_KINDS, -1
    for index, (rank, text) in enumerate(_gathered(_lines_in(stream, encoding))):
        record += rank > _SAME_LINE
        if index and rank >= _BLANK_LINE:
            passage[-rank:] = [count + 1 for count in passage[-rank:]]
        yield Document.at(text, Origin(path, tuple(passage), record))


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


def _gathered(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join short lines. Both the lines and the results come with the rank of the break before."""
    run, size, first_rank = "", 0, _SECTION
    for rank, line in lines:
        length = len(line.encode())
        is_long = length >= _LONG_LINE_BYTES
        is_full = size >= (1 if rank >= _BLANK_LINE else 3) * _RUN_BYTES
        # The rest of a passage ends with it, so that it can count as a part of that passage.
        if run and (is_long or is_full or rank > first_rank):
            yield first_rank, run.strip()
            run, size = "", 0
        if is_long:
            yield rank, line
        elif run:
            run += ("\n\n" if rank >= _BLANK_LINE else "\n") + line
            size += length
        else:
            run, size, first_rank = line, length, rank
    if run:
        yield first_rank, run.strip()


def _lines_in(stream: IO[str], encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that aren't blank, each with the rank of the break before it."""
    rank = _SECTION
    try:
        for chunk in iter(partial(stream.readline, _CHUNK_CHARACTERS), ""):
            line = chunk.removeprefix("\ufeff").rstrip()
            if chunk.startswith("\f") or _SECTION_LINE.fullmatch(line):
                rank = _SECTION
            elif _SUBSECTION_LINE.fullmatch(line):
                rank = max(rank, _SUBSECTION)
            if line:
                yield rank, line
                rank = _NEW_LINE if chunk.endswith(("\n", "\r")) else _SAME_LINE
            elif rank < _SUBSECTION:  # Two blank lines rank above one.
                rank += 1
    except UnicodeError as error:
        raise not_text(getattr(stream, "name", "The corpus"), encoding) from error
