"""Replacing some of the files in a folder, either all of them or none."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from sidevocab.errors import FileError, first_line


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
        shutil.copymode(earlier, file)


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
