"""Opening users' files, checking where output may go, and saving it atomically."""

import ctypes
import gzip
import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from safetensors import SafetensorError

from sidevocab.errors import FileError, SideVocabError, first_line

STANDARD_INPUT = Path("-")

# What file managers leave in any folder that they show. macOS also adds "._NAME" for each file.
_CLUTTER = frozenset(
    {".ds_store", ".localized", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", ".directory"}
)

# The folders that users share whole, and the files that identify each.
_SHIPPED = {"a pack": ("pack.json", "terms.jsonl"), "an export": ("sidevocab_export.json",)}


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that a user gave, with a leading `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a name like "~a.csv")


def names_in(folder: Path) -> set[str]:
    """Return the names in a folder, less those that a file manager put there."""
    return {
        entry.name
        for entry in folder.iterdir()
        if entry.is_dir() or not (entry.name.lower() in _CLUTTER or entry.name.startswith("._"))
    }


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
    opener: Callable = gzip.open if path.suffix.lower() == ".gz" else open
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
        raise FileError(
            f"Can't read {path}: {_cause(error)}. Check the path and the file."
        ) from error


def not_text(name: object, encoding: str) -> FileError:
    """Return the error to raise if the file `name` can't be decoded as `encoding`."""
    return FileError(
        f"{name} isn't {encoding.upper()} text. Save it as UTF-8, or name its encoding with "
        "--encoding (--terms-encoding for a list beside a corpus), such as utf-16 or cp1252."
    )


@dataclass(frozen=True)
class OutputKind:
    """A kind of file or folder that sidevocab writes, and what it may be written over.

    Attributes:
        name: What messages call it, such as "a pack".
        error: The class of the errors that concern it.
        suffixes: For a file, the suffixes that it may have. Any will do if this is empty.
        find_conflict: For a folder, a function that describes anything in an existing one that
            must not be lost, or returns None. A kind without this is a file.
        advice: What to do about such a conflict.
        replaces_folder: Whether the whole folder is replaced, or only some files in it.
        disposable: The names of files that may be lost when the folder is replaced.
        is_private: Whether it may quote the user's text, and so is refused in a pack or an export.
            A new file of this kind is readable by its owner alone.
    """

    name: str
    error: type[SideVocabError] = FileError
    suffixes: tuple[str, ...] = ()
    find_conflict: Callable[[Path], str | None] | None = None
    advice: str = "Choose a new or empty folder."
    replaces_folder: bool = True
    disposable: frozenset[str] = frozenset()
    is_private: bool = False


PRIVATE_FILE = OutputKind("a file", is_private=True)


class FileStamp(NamedTuple):
    """A file's path and modification time, so that a newer file of that name isn't deleted."""

    path: Path
    written_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        """Stamp a file that exists."""
        return cls(path.parent.resolve() / path.name, path.stat().st_mtime_ns)

    def delete(self) -> None:
        """Delete the file, unless it is gone or has been written since."""
        with suppress(OSError):
            if FileStamp.of(self.path) == self:
                self.path.unlink()


def check_destination(path: Path, kind: OutputKind, *, overwrite: bool) -> None:
    """Raise `kind.error` unless a `kind` may be written at `path`. Call it before long work too."""
    if problem := _find_problem(path, kind, overwrite):
        raise kind.error(problem)


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    """Raise `FileError` if writing `path` would replace one of `inputs`, by whatever name.

    Args:
        path: A file or a folder that is to be replaced.
        inputs: The files and folders that are read, or `-` for standard input.
    """
    replaced = _file_identities(path)
    for source in inputs if replaced else ():
        if not replaced.isdisjoint(_file_identities(source)):
            name = "standard input" if source == STANDARD_INPUT else source
            raise FileError(
                f"Writing {path} would replace what is read from {name}. Choose another place."
            )


def write_file(path: Path, text: str, kind: OutputKind = PRIVATE_FILE, *, overwrite: bool) -> None:
    """Write `text` as UTF-8, so that a failure leaves an earlier file whole."""
    check_destination(path, kind, overwrite=overwrite)
    with replacing(path, kind) as staged:
        staged.write_bytes(text.encode())
        _fsync(staged)


def write_folder(
    folder: Path, files: Mapping[str, bytes], kind: OutputKind, *, overwrite: bool
) -> None:
    """Write `files` as `folder`, so that a failure leaves an earlier folder whole."""
    check_destination(folder, kind, overwrite=overwrite)
    with replacing(folder, kind) as staged:
        for name, content in files.items():
            (staged / name).write_bytes(content)
            _fsync(staged / name)


@contextmanager
def replacing(path: Path, kind: OutputKind) -> Iterator[Path]:
    """Yield a temporary file or empty folder, which replaces `path` if the block succeeds.

    Raises:
        SideVocabError: Of the class `kind.error`, if it can't be written.
    """
    is_folder = kind.find_conflict is not None
    path = path.resolve() if is_folder else path
    try:
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=nearest) as scratch:
            staged = Path(scratch, "new")
            if is_folder:
                staged.mkdir()
            elif kind.is_private:
                staged.touch(mode=0o600)
            yield staged
            path.parent.mkdir(parents=True, exist_ok=True)
            _copy_permissions(path, staged)
            if not is_folder:
                staged.replace(path)
            elif not _exchange(staged, path):
                _swap(staged, path, [Path()])
    except OSError as error:
        raise kind.error(f"Can't write {path}: {_cause(error)}. It is as it was.") from error


@contextmanager
def updating(
    folder: Path, *, whole_folders: Collection[str] = (), index: str | None = None
) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` if the block succeeds. Others stay.

    Args:
        folder: The folder to update, which needn't exist.
        whole_folders: The subfolders that replace earlier ones. Others are merged with them.
        index: The file without which the rest isn't loaded. It is taken out first and put in last,
            so that a process that is killed never leaves a mix of two versions that loads.

    Raises:
        FileError: If the files can't be written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".sidevocab-", dir=folder) as scratch:
            staged = Path(scratch, "new")
            staged.mkdir()
            yield staged
            files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
            for file in files:
                _fsync(staged / file)
                _copy_permissions(folder / file, staged / file)
            names = [Path(name) for name in whole_folders]
            names += [file for file in files if file.parts[0] not in whole_folders]
            _swap(staged, folder, sorted(names, key=lambda name: str(name) == index))
    except (OSError, SafetensorError) as error:
        cause = _cause(error)
        raise FileError(f"Can't write {folder}: {cause}. Its files are as they were.") from error


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, which only Linux can. Return whether that was done."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    arguments = at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange
    return rename is not None and rename(*arguments) == 0


def _swap(staged: Path, folder: Path, names: Sequence[Path]) -> None:
    """Move `folder`'s `names` aside, the last first, and `staged`'s in. Undo it all on an error.

    The earlier files are kept outside the scratch folder, so a kill or a second Ctrl-C loses none.
    """
    aside = Path(f"{staged.parent}.old")
    moves = [(folder / name, aside / name) for name in reversed(names)]
    moves += [(staged / name, folder / name) for name in names]
    begun = []
    try:
        for source, target in moves:
            if os.path.lexists(source):
                target.parent.mkdir(parents=True, exist_ok=True)
                begun.append((source, target))
                source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(aside, ignore_errors=True)
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new`, and what is in it, the owner, mode and access list of what it replaces."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    for entry in new.iterdir() if new.is_dir() else ():
        _copy_permissions(old / entry.name, entry)
    status = old.stat()
    for owner in (-1, status.st_uid) if sys.platform != "win32" else ():
        with suppress(OSError):  # Most users may set the group at most.
            shutil.chown(new, owner, status.st_gid)
    with suppress(PermissionError):  # Some file systems have no permissions.
        shutil.copystat(old, new)
        os.utime(new)


def _fsync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)


def _find_problem(path: Path, kind: OutputKind, overwrite: bool) -> str | None:
    """Return the message that says why a `kind` can't be written at `path`, or None."""
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        return (
            f"{kind.name.capitalize()} is written as {' or '.join(kind.suffixes)}, unlike {path}."
        )
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if kind.replaces_folder and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"Can't write {path}: {nearest} isn't a writable folder. Choose another."
    for parent in (path.parent.resolve() / path.name).parents if kind.is_private else ():
        for shipped, names in _SHIPPED.items():
            if all(os.path.lexists(parent / name) for name in names):
                return f"{path} would be shipped with {shipped}. Put it outside {parent}."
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
        if kind.replaces_folder and os.path.ismount(path.resolve()):  # It can't be renamed.
            return f"{path} is a mount point, which can't be replaced. Name a new folder in it."
        if names_in(path) <= kind.disposable:
            return None
        if conflict := kind.find_conflict(path):
            return f"{path} holds {conflict}, and is never written over. {kind.advice}"
    if overwrite:
        return None
    return f"{path} exists. Choose another place, or replace it with --overwrite (overwrite=True)."


def _file_identities(top: Path) -> set[tuple[int, int]]:
    """Return the device and inode of the file `top`, or of each file under it, through links."""
    files, folders, pending = set(), set(), [top]
    while pending:
        path = pending.pop()
        with suppress(OSError, ValueError):  # What can't be reached isn't read either.
            is_piped = path == STANDARD_INPUT
            status = os.fstat(sys.stdin.fileno()) if is_piped else path.stat()
            identity = status.st_dev, status.st_ino
            if is_piped or not path.is_dir():
                files.add(identity)
            elif identity not in folders:
                folders.add(identity)
                pending += path.iterdir()
    return files
