"""Text as people have it, turned into distinct documents of a sensible size."""

import hashlib
import heapq
import io
import itertools
import math
import os
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import regex

from sidevocab.errors import CorpusError
from sidevocab.readers.corpus_files import read_documents
from sidevocab.readers.plain_text import documents_in, with_a_new_line
from sidevocab.readers.records import TextColumn
from sidevocab.readers.sources import (
    MANY_SOURCES,
    MIN_SOURCES,
    Document,
    Origin,
    chat_of,
    find_sources,
    origin_of,
)

MIN_DOCUMENTS = 20
MAX_SAMPLE_BYTES = 16_000_000
"""Of a larger corpus, a uniform sample of this size is kept, so that memory stays bounded."""

_DOCUMENT_BYTES = 4_000
_HELD_OUT_STRETCHES = 8
_SHINGLE_CHARACTERS = 50

_BREAKS = [regex.compile(rf"(?r){pattern}") for pattern in (r"\n", r"\s", r"\p{P}")]


@runtime_checkable
class DataFrame(Protocol):
    """The part of `pandas.DataFrame` that sidevocab uses, so that pandas isn't a dependency."""

    @property
    def columns(self) -> Iterable[object]: ...

    def fillna(self, value: str, /) -> "DataFrame": ...

    def to_dict(self, orient: Literal["records"], /) -> Sequence[Mapping[Any, object]]: ...


Documents: TypeAlias = Iterable[str | Mapping[str, object]] | DataFrame | os.PathLike[str]
"""A corpus, in any of these shapes.

- Strings, one for each document, such as what `read_documents` returns.
- Records with a text column or a chat: mappings, one split of a dataset, or a data frame.
- An open text file, or the `pathlib.Path` of a file or folder. A bare `str` is refused.
"""


@dataclass(frozen=True)
class Corpus:
    """A corpus that is split for training. Both parts keep the order in which documents came.

    Attributes:
        train: The documents to learn from.
        held_out: The documents to check on.
    """

    train: list[str]
    held_out: list[str]

    @classmethod
    def whole(cls, documents: Documents, seed: int = 0) -> "Corpus":
        """Drop repeats, and hold nothing out.

        Raises:
            CorpusError: If the documents can't be read, or too few of them are distinct.
        """
        sample = sample_documents(documents, seed)
        if len(sample) < MIN_SOURCES:
            raise CorpusError(
                f"The corpus has too few distinct documents ({len(sample)}) to learn from. "
                "A few hundred make a useful pack."
            )
        return cls(sample, [])

    @classmethod
    def split(cls, documents: Documents, seed: int = 0) -> "Corpus":
        """Drop repeats, then hold out a tenth, less any that mostly repeat the training text.

        Neighbours often share a source, such as the chapters of a book, and would flatter each
        other. So the tenth is taken in a few unbroken stretches.

        Raises:
            CorpusError: If the documents can't be read, or too few of them are distinct.
        """
        sample = sample_documents(documents, seed)
        if len(sample) < MIN_DOCUMENTS:
            raise CorpusError(
                f"The corpus has too few distinct documents ({len(sample)}) to hold any out for "
                f"checking. Give at least {MIN_DOCUMENTS}; a few hundred make a useful pack."
            )
        shift = random.Random(seed).randrange(len(sample))
        block_count = 10 * _HELD_OUT_STRETCHES
        # Every tenth block is held out. In a small corpus, each document is a block.
        blocks: Sequence[int] = range(len(sample))
        if len(sample) > block_count:
            blocks = [(index + shift) * block_count // len(sample) for index in blocks]
        is_held_out = [block % 10 == 0 for block in blocks]
        # Without one of very few sources, the rest could pass for a single book.
        sources = find_sources(sample)[0]
        trained = set(itertools.compress(sources.numbers, (not held for held in is_held_out)))
        if len(trained) < sources.needed:
            pairs = zip(is_held_out, sources.numbers, strict=True)
            is_held_out = [held and source in trained for held, source in pairs]
        train = list(itertools.compress(sample, (not held for held in is_held_out)))
        candidates = list(itertools.compress(sample, is_held_out))
        held_out = _unseen(candidates, train)
        if not held_out:
            raise CorpusError(
                "The documents repeat each other, so none can be held out for checking. "
                "Give more varied text."
            )
        return cls(train, held_out)


def sample_documents(documents: Documents, seed: int = 0) -> list[str]:
    """Return the distinct documents in order, with long ones cut up, to `MAX_SAMPLE_BYTES`.

    Raises:
        CorpusError: If the documents can't be read, or there are none.
    """
    # Keeping the largest hashes samples and finds repeats in one pass.
    kept: list[tuple[bytes, int, str]] = []  # A heap of (hash, position, document).
    seen: set[bytes] = set()
    size = 0
    floor = b""  # The largest hash that was dropped.
    positions = itertools.count()
    for number, text in enumerate(TextColumn().texts(_records(documents), "The corpus")):
        for document in _parts(text, origin_of(text, number)):
            key = hashlib.blake2b(f"{seed} {_squeeze(document)}".encode(), digest_size=12).digest()
            if key > floor and key not in seen:
                seen.add(key)
                heapq.heappush(kept, (key, next(positions), document))
                size += len(document.encode())
            while size > MAX_SAMPLE_BYTES:
                floor, _, dropped = heapq.heappop(kept)
                seen.remove(floor)
                size -= len(dropped.encode())
    if not kept:
        raise CorpusError("The corpus is empty. Give text from the domain that the pack is for.")
    return [document for _, _, document in sorted(kept, key=lambda entry: entry[1])]


def source_numbers(documents: Sequence[str]) -> list[int]:
    """Return a number for each document's file, or among few files its record, or else itself.

    These are the groups to resample for a standard error, which needs many. What may be mined is
    decided by the stricter `find_sources`.
    """
    records = [origin_of(document, index) for index, document in enumerate(documents)]
    files = [record[:1] for record in records]
    for sources in (files, records):
        numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
        if len(numbers) >= MANY_SOURCES:
            return [numbers[source] for source in sources]
    return list(range(len(documents)))


def cut(text: str, size: int) -> Iterator[str]:
    """Cut `text` into stripped parts of about `size` bytes at most, at the best breaks near by."""
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError as error:
        raise CorpusError(f"A document isn't valid Unicode near {text[error.start]!r}.") from error
    start = 0
    for parts_left in range(math.ceil(byte_count / size), 0, -1):
        end = start + (len(text) - start) // parts_left
        if parts_left > 1:
            end = _best_break(text, end - (end - start) // 8, end)
        part = text[start:end].strip()
        if part:
            yield part
        start = end


def _parts(text: str, origin: Origin) -> Iterator[Document]:
    """Cut a text into documents. Each part of a chat keeps only what is said in that part."""
    chat, end = chat_of(text), 0
    starts = [0, *itertools.accumulate(len(message["content"]) + 1 for message in chat)]
    for part in cut(text, _DOCUMENT_BYTES):
        start = text.index(part, end)
        end = start + len(part)
        held = slice(bisect_right(starts, start) - 1, bisect_left(starts, end))
        said = [
            {**message, "content": message["content"][max(0, start - at) : end - at]}
            for message, at in zip(chat[held], starts[held], strict=False)
        ]
        yield Document.at(part, origin, said)


def _best_break(text: str, earliest: int, latest: int) -> int:
    """Return the position after the last line end, or else space, or else punctuation mark."""
    for pattern in _BREAKS:
        match = pattern.search(text, earliest, latest)
        if match:
            return match.end()
    return latest


def _records(documents: Documents) -> Iterable[object]:
    if isinstance(documents, os.PathLike):
        return read_documents(documents)
    if isinstance(documents, io.TextIOBase):
        return with_a_new_line(documents_in(documents))  # type: ignore[arg-type]
    if isinstance(documents, DataFrame):
        return documents.fillna("").to_dict("records")
    if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
        raise CorpusError(
            "Pass documents as a list of strings, one split of a dataset, or a pathlib.Path, "
            f"not as a {type(documents).__name__}."
        )
    return documents


def _squeeze(text: str) -> str:
    return " ".join(text.casefold().split())


def _unseen(candidates: list[str], train: list[str]) -> list[str]:
    """Return the candidates of which less than half is also in `train`."""
    width, step = _SHINGLE_CHARACTERS, _SHINGLE_CHARACTERS // 5
    known = {
        hash(text[start : start + width])
        for text in map(_squeeze, train)
        for start in range(0, len(text) - width + 1, step)
    }

    def is_new(text: str) -> bool:
        # Of a passage that is also in the training text, one shingle in `step` is known.
        starts = range(len(text) - width + 1)
        repeated = {start // step for start in starts if hash(text[start : start + width]) in known}
        return 2 * step * len(repeated) <= len(starts)

    return [document for document in candidates if is_new(_squeeze(document))]
