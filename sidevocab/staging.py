"""Putting finished files in the place of earlier ones, either all of them or none."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from sidevocab.errors import FileError, first_line

# Arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def move_into_place(staged: Path, path: Path) -> None:
    """Replace the whole file or folder at `path` with `staged`, which takes its permissions."""
    _copy_permissions(path, staged)
    if not (staged.is_dir() and path.exists()):
        staged.replace(path)
    elif not _exchange(staged, path):
        # A rename can't replace a folder that has files, so the old one is moved aside first.
        # It waits outside the scratch folder, which is deleted however the work ends.
        old = path.with_name(f"{staged.parent.name}.old")
        try:
            path.rename(old)
            staged.rename(path)
        finally:
            if path.exists():
                shutil.rmtree(old, ignore_errors=True)
            else:
                old.rename(path)


@contextmanager
def updating(
    folder: Path, *, whole_folders: Collection[str] = (), index: str | None = None
) -> Iterator[Path]:
    """Yield an empty place to write in, and then move what it holds into `folder`.

    Other files in `folder` stay. If writing or moving fails, so do the earlier versions.

    Args:
        folder: The folder to update, which needn't exist.
        whole_folders: The subfolders that replace earlier ones. Others are merged with them.
        index: The file without which the rest isn't loaded. It is taken out first and put in last,
            so that a process that is killed never leaves a mix of two versions that loads.

    Raises:
        FileError: The files can't be written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".sidevocab-", dir=folder) as scratch:
            staged = Path(scratch, "new")
            staged.mkdir()
            yield staged
            files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
            for file in files:
                _finish(staged / file, folder / file)
            names = {
                Path(file.parts[0]) if file.parts[0] in whole_folders else file for file in files
            } | {Path(name) for name in whole_folders}
            _swap(sorted(names, key=lambda name: str(name) == index), staged, folder)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise FileError(f"Can't write {folder}: {cause}. Its files are as they were.") from error


def _finish(file: Path, earlier: Path) -> None:
    with file.open("r+b") as written:
        os.fsync(written.fileno())
    if earlier.is_file():
        _copy_permissions(earlier, file)


def _swap(names: list[Path], staged: Path, folder: Path) -> None:
    """Move the earlier versions aside, last name first, and then the new ones in."""
    aside = staged.with_name("old")
    moves = [(folder / name, aside / name) for name in reversed(names)]
    moves += [(staged / name, folder / name) for name in names]
    with ExitStack() as undo_on_error:
        for source, target in moves:
            if os.path.lexists(source):
                target.parent.mkdir(parents=True, exist_ok=True)
                undo_on_error.callback(_move_back, target, source)  # First, in case of Ctrl-C.
                source.rename(target)
        undo_on_error.pop_all()


def _move_back(target: Path, source: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new`, and what is in it, the owner, mode and access list of what it replaces."""
    if not old.exists():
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


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False where the system can't."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
