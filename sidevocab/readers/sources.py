"""Where each document came from, and the privacy rule: a mined string needs several sources.

A string that recurs only within one folder, file, passage or record may be private to it.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

MIN_SOURCES = 3
"""A string must occur in this many. A rarer one won't recur in new text, and may be private."""

_MANY_SOURCES = 10  # With fewer, the rule excludes many terms, and a standard error means little.
_MAX_MEMBERS = 100  # A folder or passage with more files or records is a collection of sources.
_LONG_LINE_BYTES = 200  # A line this long wasn't wrapped by an editor, and is no title.
_RUN_BYTES = 600  # Shorter lines are joined up to about this size.
_CHUNK_CHARACTERS = 1_000_000

# The breaks before a line of plain text, from the lowest rank up. The last three start a passage.
_SAME_LINE, _NEW_LINE, _BLANK_LINE, _SUBSECTION, _SECTION = range(-1, 4)
_SECTION_LINE = re.compile(r"# .{1,80}|(?:[-=*_~] ?){3}.{0,120}|#{4,120}")  # A heading or a rule.
_SUBSECTION_LINE = re.compile(r"## .{1,80}")

Chat = Sequence[Mapping[str, str]]
"""Messages, each with a `role` and its `content`."""

Units = Sequence[Hashable]
"""For each document, a key that it shares with the others of its folder, file or the like."""


class Origin(NamedTuple):
    """The place of a document in the input.

    Attributes:
        path: The parts of its file's path, if it has one.
        passage: In plain text, how many breaks of each rank precede it, the highest rank first.
        record: The number of its record, row or line.
    """

    path: tuple[str, ...] = ()
    passage: tuple[int, ...] = ()
    record: int = 0


class Document(str):
    """A string with its `origin`, and with the messages of the `chat` that it was made from."""

    origin: Origin | None
    chat: Chat

    def __new__(cls, text: str, origin: Origin | None = None, chat: Chat = ()) -> Self:
        document = super().__new__(cls, text)
        document.origin, document.chat = origin, chat or chat_of(text)
        return document


def chat_of(document: str) -> Chat:
    """Return the messages that a document was made from. Plain text has none."""
    return document.chat if isinstance(document, Document) else ()


def origin_of(document: str, index: int) -> Origin:
    """Return a document's origin. One that wasn't read from a file is the record `index`."""
    return (document.origin if isinstance(document, Document) else None) or Origin(record=index)


def split_plain_text(
    readline: Callable[[int], str], path: tuple[str, ...] = ()
) -> Iterator[Document]:
    """Yield each long line of a file as a document, and gather short lines and paragraphs."""
    passage, record = [0] * _SECTION, -1
    for index, (rank, text) in enumerate(_group_short_lines(_lines_with_breaks(readline))):
        record += rank > _SAME_LINE
        if index and rank >= _BLANK_LINE:
            passage[-rank:] = [count + 1 for count in passage[-rank:]]
        yield Document(text, Origin(path, tuple(passage), record))


def _lines_with_breaks(readline: Callable[[int], str]) -> Iterator[tuple[int, str]]:
    """Yield the lines that aren't blank, each with the rank of the break before it."""
    rank = _SECTION
    for chunk in iter(partial(readline, _CHUNK_CHARACTERS), ""):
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


def _group_short_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join short lines. Both the lines and the results come with the rank of the break before."""
    run, size, first_rank = "", 0, _SECTION
    for rank, line in lines:
        length = len(line.encode())
        is_long = length >= _LONG_LINE_BYTES
        is_full = size >= (1 if rank >= _BLANK_LINE else 3) * _RUN_BYTES
        # A run ends at a higher break than it started after, so it never straddles two passages.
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


class Sources(NamedTuple):
    """One way to divide a corpus into sources.

    Attributes:
        name: What the sources are called, such as "files".
        numbers: The number of each document's source.
        needed: How many different sources a mined string must occur in.
    """

    name: str
    numbers: list[int]
    needed: int


def find_sources(documents: Sequence[str]) -> list[Sources]:
    """Return the divisions that a mined string must recur across, the coarsest first.

    The last is the largest unit (folder, file, passage, record) of which there are at least three.
    If there are just two of a larger unit, that comes first, and the string must occur in both.
    """
    origins = [origin_of(document, index) for index, document in enumerate(documents)]
    sizes = [len(document.encode()) for document in documents]
    found: list[Sources] = []
    for name, units in _divisions(origins):
        numbers = _numbered(units)
        least = _LONG_LINE_BYTES if name == "passages" else 0
        count = int((np.bincount(numbers, weights=sizes) >= least).sum()) if sizes else 0
        if count >= MIN_SOURCES:
            return [*found, Sources(name, numbers, MIN_SOURCES)]
        if count > 1 and not found:
            found.append(Sources(name, numbers, count))
    return [*found, Sources("documents", list(range(len(documents))), MIN_SOURCES)]


def is_recurring(
    labels: NDArray[np.int64], documents: NDArray[np.int64], divisions: Sequence[Sources]
) -> NDArray[np.bool_]:
    """Apply the privacy rule: for each occurrence, whether its label is in enough sources.

    Args:
        labels: (occurrences,) the string that occurs, as a number from 0.
        documents: (occurrences,) the index of the document that it occurs in.
        divisions: What `find_sources` returned.
    """
    passes = np.ones(len(labels), dtype=np.bool_)
    for _, numbers, needed in divisions:
        pairs = np.sort(labels * len(numbers) + np.array(numbers)[documents], kind="stable")
        distinct = pairs[np.diff(pairs, prepend=-1) != 0]
        passes &= (np.bincount(distinct // len(numbers)) >= needed)[labels]
    return passes


def recurring(places: Iterable[tuple[int, str]], divisions: Sequence[Sources]) -> set[str]:
    """Return the strings that are in enough sources, given `(document index, string)` pairs."""
    pairs = list(set(places))
    if not pairs:
        return set()
    documents, texts = zip(*pairs, strict=True)
    passes = is_recurring(np.array(_numbered(texts)), np.array(documents), divisions)
    return {texts[index] for index in np.flatnonzero(passes)}


def warn_of_few_sources(divisions: Sequence[Sources]) -> None:
    """Log a warning if there are so few sources that they limit what can be mined."""
    name, numbers, needed = divisions[0]
    if (count := len(set(numbers))) < _MANY_SOURCES and name != "documents":
        logger.warning(
            f"The corpus has only {count} {name}, and a mined term must occur in {needed} of them, "
            "since it could be private otherwise. If nothing in it is, give it as one file without "
            "blank lines."
        )


def source_numbers(documents: Sequence[str]) -> list[int]:
    """Return each document's cluster for a standard error: its file, its record, or itself.

    The coarsest of those that gives enough clusters is used. The privacy rule uses the stricter
    `find_sources`.
    """
    records = [origin_of(document, index) for index, document in enumerate(documents)]
    for numbers in _numbered([record.path for record in records]), _numbered(records):
        if len(set(numbers)) >= _MANY_SOURCES:
            return numbers
    return list(range(len(documents)))


def _numbered(units: Units) -> list[int]:
    """Number equal values alike, from 0 in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(unit, len(numbers)) for unit in units]


def _divisions(origins: Sequence[Origin]) -> list[tuple[str, Units]]:
    """Return the name and the units of each way to divide the documents, the coarsest first."""
    divisions: list[tuple[str, Units]] = [("records", origins)]
    if any(any(origin.passage) for origin in origins):
        for ranks in range(_SECTION, 0, -1):
            passages = [(origin.path, origin.passage[:ranks]) for origin in origins]
            divisions.append(("passages", _split_large(passages, origins, divisions[-1][1])))
    paths = [origin.path for origin in origins]
    divisions.append(("files", paths))
    if len({path[:-1] for path in paths}) > 1:
        for depth in range(max(map(len, paths)) - 1, 0, -1):
            folders = [path[:depth] for path in paths]
            divisions.append(("folders", _split_large(folders, paths, divisions[-1][1])))
    return divisions[::-1]


def _split_large(units: Units, members: Units, smaller: Units) -> Units:
    """Return `units`, with any that has over `_MAX_MEMBERS` members split into `smaller` ones."""
    counts = Counter(unit for unit, _ in set(zip(units, members, strict=True)))
    return [
        part if counts[unit] > _MAX_MEMBERS else unit
        for unit, part in zip(units, smaller, strict=True)
    ]
