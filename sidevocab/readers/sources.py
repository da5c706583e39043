"""Where each document came from, and the rule that a mined string recurs across sources.

A string that recurs only within one folder, file, note or record may be private to it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

logger = logging.getLogger(__name__)

MIN_SOURCES = 3
"""Rarer strings don't recur in new text, and may be private."""

MANY_SOURCES = 10
"""With fewer, recurring in three of them is a demand that the user should hear of."""

BREAK_KINDS = 3
"""How many ranks of break divide plain text, from a blank line up to a rule."""

_MAX_MEMBERS = 100  # A folder or passage with more files or records is a collection of sources.
_TITLE_BYTES = 200

Chat = Sequence[Mapping[str, str]]
"""Messages, each with a `role` and its `content`."""

Units = Sequence[Hashable]
"""For each document, a key that it shares with the others of its folder, file or the like."""


class Origin(NamedTuple):
    """The place of a document in the input. Origins sort so that each unit stays together.

    Attributes:
        path: The parts of its file's path, if it has one.
        passage: In plain text, how many breaks of each rank precede it, the highest rank first.
        record: The number of its record, row or line.
    """

    path: tuple[str, ...] = ()
    passage: tuple[int, ...] = ()
    record: int = 0


class Document(str):
    """A text that remembers its origin, however it is cut, and any chat that it was said in."""

    origin: Origin | None = None
    chat: Chat = ()

    @classmethod
    def at(cls, text: str, origin: Origin, chat: Chat = ()) -> "Document":
        """Return `text` as a document from `origin`, with `chat` or else its own messages."""
        document = cls(text)
        document.origin, document.chat = origin, chat or chat_of(text)
        return document

    @classmethod
    def of_chat(cls, chat: Chat) -> "Document":
        """Return what is said in a chat, a line for each message."""
        document = cls("\n".join(message["content"] for message in chat))
        document.chat = chat
        return document


def chat_of(document: str) -> Chat:
    """Return the messages that a document was made of. Plain text has none."""
    return document.chat if isinstance(document, Document) else ()


def origin_of(document: object, index: int) -> Origin:
    """Return a document's origin. One that wasn't read from a file is the record `index`."""
    return (document.origin if isinstance(document, Document) else None) or Origin(record=index)


@dataclass(frozen=True)
class Sources:
    """One way to divide a corpus, and how many of the parts must hold a string.

    Attributes:
        name: What the parts are called, such as "files".
        numbers: The number of each document's part.
        needed: How many different parts must hold a string.
    """

    name: str
    numbers: list[int]
    needed: int


def find_sources(documents: Sequence[str]) -> list[Sources]:
    """Return the divisions that a mined string must recur across, the coarsest first.

    The last is the largest unit of which there are three. A larger one of which there are two
    comes before it, and both must then hold the string. Numbers rise together in all of them.
    """
    origins = [origin_of(document, index) for index, document in enumerate(documents)]
    order = sorted(range(len(origins)), key=origins.__getitem__)
    sizes = [len(document.encode()) for document in documents]

    def numbered(units: Units) -> list[int]:
        distinct = dict.fromkeys(units[index] for index in order)
        numbers = {unit: number for number, unit in enumerate(distinct)}
        return [numbers[unit] for unit in units]

    found: list[Sources] = []
    for name, units in _divisions(origins):
        unit_sizes: Counter[Hashable] = Counter()
        for unit, size in zip(units, sizes, strict=True):
            unit_sizes[unit] += size
        least = _TITLE_BYTES if name == "passages" else 0
        count = sum(size >= least for size in unit_sizes.values())
        if count >= MIN_SOURCES:
            return [*found, Sources(name, numbered(units), MIN_SOURCES)]
        if count > 1 and not found:
            found.append(Sources(name, numbered(units), count))
    return [*found, Sources("documents", numbered(range(len(documents))), MIN_SOURCES)]


def recurring(places: Iterable[tuple[int, str]], divisions: Sequence[Sources]) -> set[str]:
    """Return the strings that enough sources hold, given `(document index, string)` pairs."""
    holders = defaultdict(set)
    for index, text in places:
        holders[text].add(index)
    return {
        text
        for text, indices in holders.items()
        if all(
            len({sources.numbers[index] for index in indices}) >= sources.needed
            for sources in divisions
        )
    }


def warn_of_few_sources(divisions: Sequence[Sources]) -> None:
    """Log a warning if so few sources limit what can be mined."""
    sources = divisions[0]
    count = len(set(sources.numbers))
    if count < MANY_SOURCES and sources.name != "documents":
        logger.warning(
            "The corpus has only %d %s, and a mined term must occur in %d of them, since it could "
            "be private otherwise. If nothing in it is, give it as one file without blank lines.",
            count,
            sources.name,
            sources.needed,
        )


def _divisions(origins: Sequence[Origin]) -> list[tuple[str, Units]]:
    """Return the name and the units of each way to divide the documents, the coarsest first."""
    divisions: list[tuple[str, Units]] = [("records", origins)]
    if any(any(origin.passage) for origin in origins):
        for ranks in range(BREAK_KINDS, 0, -1):
            passages = [(origin.path, origin.passage[:ranks]) for origin in origins]
            divisions.append(("passages", _unless_large(passages, origins, divisions[-1][1])))
    paths = [origin.path for origin in origins]
    divisions.append(("files", paths))
    if len({path[:-1] for path in paths}) > 1:
        for depth in range(max(map(len, paths)) - 1, 0, -1):
            folders = [path[:depth] for path in paths]
            divisions.append(("folders", _unless_large(folders, paths, divisions[-1][1])))
    return divisions[::-1]


def _unless_large(units: Units, members: Units, smaller: Units) -> Units:
    """Return `units`, with the `smaller` ones in the place of any that has very many members."""
    counts = Counter(unit for unit, _ in set(zip(units, members, strict=True)))
    return [
        part if counts[unit] > _MAX_MEMBERS else unit
        for unit, part in zip(units, smaller, strict=True)
    ]
