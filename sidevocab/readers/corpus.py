"""Sampling a corpus into distinct documents of a bounded size, and holding some out."""

import hashlib
import heapq
import itertools
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from sidevocab.errors import CorpusError
from sidevocab.readers.documents import Documents, texts_in
from sidevocab.readers.sources import (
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
_HELD_OUT_BLOCKS = 8
_SHINGLE_CHARACTERS = 50

_BREAKS = [regex.compile(rf"(?r){pattern}") for pattern in (r"\n", r"\s", r"\p{P}")]


@dataclass(frozen=True)
class Corpus:
    """A corpus that is split for training. Both parts keep the documents' order.

    Attributes:
        train: The documents to train on.
        held_out: The documents to evaluate on.
    """

    train: list[str]
    held_out: list[str]

    @classmethod
    def whole(cls, documents: Documents, seed: int = 0) -> "Corpus":
        """Drop duplicates, and hold nothing out.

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
        """Drop duplicates, then hold out a tenth, except any that mostly repeat the training text.

        Neighbours often share a source, such as a book's chapter, which would leak into the
        held-out text. So the tenth is taken in a few contiguous blocks.

        Raises:
            CorpusError: If the documents can't be read, or too few of them are distinct.
        """
        sample = sample_documents(documents, seed)
        if len(sample) < MIN_DOCUMENTS:
            raise CorpusError(
                f"The corpus has too few distinct documents ({len(sample)}) to hold any out for "
                f"evaluation. Give at least {MIN_DOCUMENTS}; a few hundred make a useful pack."
            )
        shift = random.Random(seed).randrange(len(sample))
        block_count = 10 * _HELD_OUT_BLOCKS
        # Every tenth block is held out. In a small corpus, each document is a block.
        blocks: Sequence[int] = range(len(sample))
        if len(sample) > block_count:
            blocks = [(index + shift) * block_count // len(sample) for index in blocks]
        is_held_out = [block % 10 == 0 for block in blocks]
        # Keep enough sources in training, or mining would treat parts of one source as several.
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
                "The documents repeat each other, so none can be held out for evaluation. "
                "Give more varied text."
            )
        return cls(train, held_out)


def sample_documents(documents: Documents, seed: int = 0) -> list[str]:
    """Return the distinct documents in order, long ones split, up to `MAX_SAMPLE_BYTES`.

    Raises:
        CorpusError: If the documents can't be read, or there are none.
    """
    # Keeping the documents with the largest hashes samples and deduplicates in one pass.
    kept: list[tuple[bytes, int, str]] = []  # A heap of (hash, position, document).
    seen: set[bytes] = set()
    size = 0
    floor = b""  # The largest hash that was dropped.
    positions = itertools.count()
    for number, text in enumerate(texts_in(documents)):
        for document in _parts(text, origin_of(text, number)):
            key = hashlib.blake2b(f"{seed} {_folded(document)}".encode(), digest_size=12).digest()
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


def cut(text: str, size: int) -> Iterator[str]:
    """Split `text` into stripped parts of about `size` bytes at most, at natural breaks."""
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
    """Split a text into documents. Each part of a chat keeps only the messages that it covers."""
    chat, end = chat_of(text), 0
    starts = [0, *itertools.accumulate(len(message["content"]) + 1 for message in chat)]
    for part in cut(text, _DOCUMENT_BYTES):
        start = text.index(part, end)
        end = start + len(part)
        covered = slice(bisect_right(starts, start) - 1, bisect_left(starts, end))
        messages = [
            {**message, "content": message["content"][max(0, start - at) : end - at]}
            for message, at in zip(chat[covered], starts[covered], strict=False)
        ]
        yield Document(part, origin, messages)


def _best_break(text: str, earliest: int, latest: int) -> int:
    """Return the position after the last line end, or else space, or else punctuation mark."""
    for pattern in _BREAKS:
        match = pattern.search(text, earliest, latest)
        if match:
            return match.end()
    return latest


def _folded(text: str) -> str:
    """Normalise case and white space, for comparing texts."""
    return " ".join(text.casefold().split())


def _unseen(candidates: list[str], train: list[str]) -> list[str]:
    """Return the candidates of which less than half is also in `train`."""
    width, step = _SHINGLE_CHARACTERS, _SHINGLE_CHARACTERS // 5
    known = {
        hash(text[start : start + width])
        for text in map(_folded, train)
        for start in range(0, len(text) - width + 1, step)
    }

    def is_new(text: str) -> bool:
        # In a passage that is also in the training text, one shingle in every `step` is `known`.
        starts = range(len(text) - width + 1)
        repeated = {start // step for start in starts if hash(text[start : start + width]) in known}
        return 2 * step * len(repeated) <= len(starts)

    return [document for document in candidates if is_new(_folded(document))]
