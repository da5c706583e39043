"""Opening the files that users bring, and writing those that they ask for."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sidevocab.errors import FileError

STANDARD_INPUT = Path("-")


def kind_of(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `Notes.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """A file, gzipped or not, or standard input for `-`. Errors name the file and the fix."""
    is_utf_8 = encoding.lower() in ("utf-8", "utf8")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "".encode(encoding)
    except LookupError as error:
        raise FileError(f"There is no encoding {encoding!r}. Check --encoding.") from error
    try:
        with opener(os.dup(sys.stdin.fileno()) if path == STANDARD_INPUT else path, "rb") as data:
            if is_utf_8 and b"\0" in data.peek(1):  # UTF-16 of plain English is valid UTF-8.
                raise not_text(path, encoding)
            yield io.TextIOWrapper(data, "utf-8-sig" if is_utf_8 else encoding)
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"Can't read {path}: {cause}. Check the path and the file.") from error


def not_text(name: object, encoding: str) -> FileError:
    return FileError(
        f"{name} isn't {encoding.upper()} text. Save it as UTF-8, or name its encoding with "
        "--encoding (--terms-encoding for a list beside a corpus), such as utf-16 or cp1252."
    )


def check_new_file(path: Path, *, overwrite: bool) -> None:
    """Raise unless `write_file` may write there. Call it before long work, too."""
    if path.is_dir():
        raise FileError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise FileError(f"{path} exists. Choose another file, or replace it with --overwrite.")


def write_file(path: Path, text: str, *, overwrite: bool) -> None:
    """All at once, so that a failure leaves an earlier file whole."""
    check_new_file(path, overwrite=overwrite)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(text.encode())
        unfinished.replace(path)
    except OSError as error:
        raise FileError(f"Can't write {path}: {error.strerror}. Choose another place.") from error
