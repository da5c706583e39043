"""Text as people have it, turned into distinct documents of a sensible size."""

import hashlib
import heapq
import io
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import regex

from sidevocab.errors import CorpusError

MIN_DOCUMENTS = 20
MAX_SAMPLE_BYTES = 16_000_000
"""Of a larger corpus, a uniform sample of this size is kept, so that memory stays bounded."""

_DOCUMENT_BYTES = 4_000
_RECORD_BYTES = 200  # A line this long wasn't wrapped by an editor, so it stands alone.
_RUN_BYTES = 600  # Shorter lines are gathered up to about this size.
_LINES_REMEMBERED = 1_000_000
_HELD_OUT_STRETCHES = 8
_SHINGLE_CHARACTERS = 50

_BREAKS = [regex.compile(rf"(?r){pattern}") for pattern in (r"\n", r"\s", r"\p{P}")]
_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz", ".zip", ".pdf", ".docx")


@dataclass(frozen=True)
class Corpus:
    """Documents to learn from, and others to check on, both in the order in which they came."""

    train: list[str]
    held_out: list[str]

    @classmethod
    def split(cls, documents: Iterable[str], seed: int = 0) -> "Corpus":
        """Drop repeats, then hold out a tenth, less any that mostly repeat the training text.

        Neighbours often share a source, such as the chapters of a book, and would flatter each
        other. So the tenth is taken in a few unbroken stretches.
        """
        sample = sample_documents(documents, seed)
        if len(sample) < MIN_DOCUMENTS:
            raise CorpusError(
                f"The corpus has too few distinct documents ({len(sample)}) to hold any out for "
                f"checking. Give at least {MIN_DOCUMENTS}; a few hundred make a useful pack."
            )
        shift = random.Random(seed).randrange(len(sample))
        train: list[str] = []
        candidates: list[str] = []
        for index, document in enumerate(sample):
            tenth = (index + shift) * 10 * _HELD_OUT_STRETCHES // len(sample)
            is_held_out = (tenth if len(sample) > 10 * _HELD_OUT_STRETCHES else index) % 10 == 0
            (candidates if is_held_out else train).append(document)
        if not (held_out := _unseen(candidates, train)):
            raise CorpusError(
                "The documents repeat each other, so none can be held out for checking. "
                "Give more varied text."
            )
        return cls(train, held_out)


def read_documents(paths: Sequence[Path]) -> Iterator[str]:
    """Stream documents from UTF-8 text files, and from the `.txt` and `.md` files in folders.

    The paths are checked at once, and read as the result is consumed.
    """
    files = [file for path in paths for file in _files_at(path)]
    return _with_a_new_line(
        document for file in files for document in _documents_in(_lines_of(file))
    )


def sample_documents(documents: Iterable[str], seed: int = 0) -> list[str]:
    """The distinct documents, with long ones cut up, to at most `MAX_SAMPLE_BYTES`."""
    if isinstance(documents, str) or not isinstance(documents, Iterable):
        raise CorpusError("Pass documents as a list of strings, not as one string or a path.")
    if isinstance(documents, io.TextIOBase):
        documents = _with_a_new_line(_documents_in(_lines_in(documents)))
    # Keeping the largest hashes samples and finds repeats in one pass.
    kept: list[tuple[bytes, int, str]] = []
    seen: set[bytes] = set()
    size, floor, positions = 0, b"", itertools.count()
    for record in documents:
        if not isinstance(record, str):
            raise CorpusError(f"Each document must be a string, not {record!r:.60}.")
        for document in cut(record, _DOCUMENT_BYTES):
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


def cut(text: str, size: int) -> Iterator[str]:
    """Cut `text` into stripped parts of about `size` bytes at most, at the best breaks near by."""
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError as error:
        raise CorpusError(f"A document isn't valid Unicode near {text[error.start]!r}.") from error
    parts = -(-byte_count // size)
    start = 0
    for remaining in range(parts, 0, -1):
        end = start + (len(text) - start) // remaining
        if remaining > 1:
            breaks = (pattern.search(text, end - (end - start) // 8, end) for pattern in _BREAKS)
            end = next((found.end() for found in breaks if found), end)
        if part := text[start:end].strip():
            yield part
        start = end


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in (".txt", ".md"))
        if not files:
            raise CorpusError(f"{path} holds no .txt or .md files. Name the text files to read.")
        return files
    if not path.exists():
        raise CorpusError(f"{path} doesn't exist. Give a text file, or a folder of them.")
    if path.suffix.lower() in _STRUCTURED:
        raise CorpusError(f"{path} isn't plain text. Save its text as .txt, one document a line.")
    return [path]


def _documents_in(lines: Iterable[str]) -> Iterator[str]:
    """A long line is a document. Short lines and paragraphs are gathered into one."""
    run: list[str] = []
    size = 0
    for line in lines:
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


def _with_a_new_line(documents: Iterable[str]) -> Iterator[str]:
    """Drop repeats line by line: short lines that come again may be gathered differently."""
    recent: set[int] = set()
    for document in documents:
        lines = {hash(line) for line in document.splitlines()}
        if not lines <= recent:
            yield document
        if len(recent) > _LINES_REMEMBERED:
            recent.clear()
        recent |= lines


def _lines_of(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8") as stream:
            yield from _lines_in(stream)
    except OSError as error:
        raise CorpusError(f"Can't read {file}: {error.strerror}.") from error


def _lines_in(stream: io.TextIOBase) -> Iterator[str]:
    name = getattr(stream, "name", "The corpus")
    try:
        for line in iter(partial(stream.readline, 1_000_000), ""):
            if "\0" in line:
                raise CorpusError(
                    f"{name} holds a NUL character, as UTF-16 and binary files do. "
                    "Save it as UTF-8 text without any."
                )
            yield line.removeprefix("\ufeff").rstrip()
    except UnicodeError as error:
        raise CorpusError(f"{name} isn't UTF-8 text. Save it as UTF-8.") from error


def _squeeze(text: str) -> str:
    return " ".join(text.casefold().split())


def _unseen(candidates: list[str], train: list[str]) -> list[str]:
    """The candidates of which less than half is also in `train`."""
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
