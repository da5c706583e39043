"""Opening the files that users bring, and writing those that they ask for."""

import ctypes
import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sidevocab.errors import FileError, SideVocabError

STANDARD_INPUT = Path("-")

# Arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def kind_of(path: Path) -> str:
    """Return the suffix that tells a file's format: `.csv` for `Notes.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Open a file as text. It may be gzipped, or `-` for standard input.

    Raises:
        FileError: If it can't be opened, or can't be read or decoded during the block.
    """
    is_utf_8 = encoding.lower() in ("utf-8", "utf8")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "".encode(encoding)
    except LookupError as error:
        raise FileError(f"There is no encoding {encoding!r}. Check --encoding.") from error
    try:
        source = os.dup(sys.stdin.fileno()) if path == STANDARD_INPUT else path
        with opener(source, "rb") as data:
            if is_utf_8 and b"\0" in data.peek(1):  # UTF-16 of plain English is valid UTF-8.
                raise not_text(path, encoding)
            yield io.TextIOWrapper(data, "utf-8-sig" if is_utf_8 else encoding)
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"Can't read {path}: {cause}. Check the path and the file.") from error


def not_text(name: object, encoding: str) -> FileError:
    """Return the error to raise if the file `name` can't be decoded as `encoding`."""
    return FileError(
        f"{name} isn't {encoding.upper()} text. Save it as UTF-8, or name its encoding with "
        "--encoding (--terms-encoding for a list beside a corpus), such as utf-16 or cp1252."
    )


@dataclass(frozen=True)
class OutputKind:
    """A kind of file or folder that sidevocab writes, and what it may be written over.

    Args:
        name: What messages call it, such as "a pack".
        error: The class of the errors that concern it.
        suffixes: For a file, the suffixes that it may have. Any will do if this is empty.
        find_conflict: For a folder, a function that describes anything in an existing one that
            must not be lost, or returns None. A kind without this is a file.
        advice: What to do about such a conflict.
        replaces_folder: Whether the whole folder is replaced, or only some files in it.
    """

    name: str
    error: type[SideVocabError] = FileError
    suffixes: tuple[str, ...] = ()
    find_conflict: Callable[[Path], str | None] | None = None
    advice: str = "Choose a new or empty folder."
    replaces_folder: bool = True

    @property
    def is_folder(self) -> bool:
        return self.find_conflict is not None


ANY_FILE = OutputKind("a file")


def check_destination(path: Path, kind: OutputKind, *, overwrite: bool) -> None:
    """Raise `kind.error` unless a `kind` may be written at `path`. Call it before long work too."""
    problem = _find_problem(path, kind, overwrite)
    if problem:
        raise kind.error(problem)


@contextmanager
def replacing(path: Path, kind: OutputKind) -> Iterator[Path]:
    """Yield a place to write a file or a folder, which then takes the place of `path` at once.

    If the block fails, `path` stays as it was. For a folder, the place is an empty one.
    """
    path = path.resolve() if kind.is_folder else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
            staged = Path(scratch, "new")
            if kind.is_folder:
                staged.mkdir()
            yield staged
            _move_into_place(staged, path)
    except OSError as error:
        cause = error.strerror or error
        raise kind.error(f"Can't write {path}: {cause}. It is as it was.") from error


def write_file(path: Path, text: str, kind: OutputKind = ANY_FILE, *, overwrite: bool) -> None:
    """Write `text` as UTF-8, so that a failure leaves an earlier file whole."""
    check_destination(path, kind, overwrite=overwrite)
    with replacing(path, kind) as staged:
        _write_to_disk(staged, text.encode())


def write_folder(
    folder: Path, files: Mapping[str, bytes], kind: OutputKind, *, overwrite: bool
) -> None:
    """Write `files` as `folder`, so that a failure leaves an earlier folder whole."""
    check_destination(folder, kind, overwrite=overwrite)
    with replacing(folder, kind) as staged:
        for name, content in files.items():
            _write_to_disk(staged / name, content)


def _find_problem(path: Path, kind: OutputKind, overwrite: bool) -> str | None:
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        return (
            f"{kind.name.capitalize()} is written as {' or '.join(kind.suffixes)}, unlike {path}."
        )
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if kind.replaces_folder and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"Can't write {path}: {nearest} isn't a writable folder. Choose another."
    if not os.path.lexists(path):
        return None

    if kind.find_conflict is None:
        if path.is_dir():
            return f"{path} is a folder. Name a file."
    else:
        if not path.is_dir():
            return f"{path} is a file. Choose a new folder for {kind.name}."
        if kind.replaces_folder and path.resolve() == Path.cwd():
            name = kind.name.capitalize()
            return f"{name} can't replace the working folder. Name a new one in it."
        if not any(path.iterdir()):
            return None
        conflict = kind.find_conflict(path)
        if conflict:
            return f"{path} holds {conflict}, and is never written over. {kind.advice}"
    if overwrite:
        return None
    return f"{path} exists. Choose another place, or replace it with --overwrite (overwrite=True)."


def _write_to_disk(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _move_into_place(staged: Path, path: Path) -> None:
    if not (staged.is_dir() and path.exists()):
        staged.replace(path)
    elif not _exchange(staged, path):
        # A rename can't replace a folder that has files, so the old one is moved aside first.
        old = path.rename(staged.with_name("old"))
        try:
            staged.rename(path)
        except BaseException:
            old.rename(path)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False where the system can't."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
