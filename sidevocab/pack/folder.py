"""Writing a pack's folder whole or not at all, and never over anything else."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sidevocab.errors import PackError

MANIFEST, TERMS, WEIGHTS, CARD = "pack.json", "terms.jsonl", "weights.safetensors", "README.md"
FILES = (MANIFEST, TERMS, WEIGHTS, CARD)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Raise unless a pack can be saved as `folder`. Call it before long work, too."""
    nearest = next(path for path in folder.absolute().parents if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PackError(f"Can't write {folder}: {nearest} isn't a writable folder. Choose another.")
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise PackError(f"{folder} is a file. Choose a new folder for the pack.")
    if folder.resolve() == Path.cwd():
        raise PackError("A pack can't replace the working folder. Name a new folder inside it.")
    names = {entry.name for entry in folder.iterdir()}
    if names and not (names <= set(FILES) and {MANIFEST, TERMS} <= names):
        stranger = min(names - set(FILES) or names)
        raise PackError(
            f"{folder} holds something other than a pack ({stranger}), and is never replaced. "
            "Choose a new or empty folder."
        )
    if names and not overwrite:
        raise PackError(
            f"{folder} already holds a pack. Choose another folder, or replace it with "
            "--overwrite (overwrite=True)."
        )


def write_folder(folder: Path, files: Mapping[str, bytes], *, overwrite: bool) -> None:
    check_destination(folder, overwrite=overwrite)
    with replacing(folder) as staged:
        for name, content in files.items():
            with (staged / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block ends well."""
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            (staged := Path(scratch, "new")).mkdir()
            yield staged
            _move_into_place(staged, folder)
    except OSError as error:
        raise PackError(
            f"Can't write {folder}: {error.strerror or error}. It is as it was."
        ) from error


def _move_into_place(staged: Path, folder: Path) -> None:
    if not folder.exists():
        staged.rename(folder)
    elif not _exchange(staged, folder):
        old = folder.rename(staged.with_name("old"))
        try:
            staged.rename(folder)
        except BaseException:
            old.rename(folder)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0
