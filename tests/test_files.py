import gzip
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sidevocab import Report, files
from sidevocab.errors import FileError, PackError
from sidevocab.files import (
    FileStamp,
    OutputKind,
    check_destination,
    kind_of,
    open_text,
    replacing,
    updating,
    write_file,
    write_folder,
)


def find_notes(folder):
    return "your notes" if (folder / "notes").exists() else None


FOLDER = OutputKind("a bundle", PackError, find_conflict=find_notes)


def read(path, encoding="utf-8"):
    with open_text(path, encoding) as stream:
        return stream.read()


def tree(folder):
    paths = folder.rglob("*")
    return {
        path.relative_to(folder).as_posix(): path.is_dir() or path.read_bytes() for path in paths
    }


@pytest.fixture
def bundle(tmp_path):
    write_folder(tmp_path / "bundle", {"old": b"1"}, FOLDER, overwrite=False)
    return tmp_path / "bundle"


def test_the_kind_of_a_file_ignores_case_and_gzip():
    names = ["Notes.CSV.gz", "a.b.jsonl", "plain.gz", "plain"]
    assert [kind_of(Path(name)) for name in names] == [".csv", ".jsonl", "", ""]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "Sjögren\r\n".encode("utf-8-sig"), "utf-8"),
        ("a.txt.GZ", gzip.compress("Sjögren\n".encode(), mtime=0), "UTF8"),
        ("a.txt", "Sjögren\n".encode("utf-16"), "utf-16"),
    ],
    ids=["bom", "gzip", "utf-16"],
)
def test_text_is_decoded(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name, encoding) == "Sjögren\n"


def test_standard_input_is_read_and_left_open(tmp_path, monkeypatch):
    (tmp_path / "piped").write_text("one day")
    with (tmp_path / "piped").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert read(files.STANDARD_INPUT) == "one day"
        assert os.fstat(piped.fileno()).st_size == 7


@pytest.mark.parametrize(
    ("name", "content", "encoding", "message"),
    [
        ("a.txt", None, "utf-8", "Can't read .*a.txt"),
        ("a.gz", b"not gzip", "utf-8", "Can't read .*a.gz"),
        ("a.txt", "Sjögren".encode("cp1252"), "utf-8", "isn't UTF-8 text"),
        ("a.txt", "plain".encode("utf-16-le"), "utf-8", "isn't UTF-8 text"),
        ("a.txt", b"plain", "utf-9", "no encoding 'utf-9'"),
    ],
)
def test_a_file_that_cant_be_read_says_why(tmp_path, name, content, encoding, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message):
        read(tmp_path / name, encoding)


def test_a_file_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "new" / "a.txt"
    write_file(path, "心", overwrite=False)
    with pytest.raises(FileError, match="--overwrite"):
        write_file(path, "other", overwrite=False)
    assert path.read_bytes() == "心".encode()
    write_file(path, "other", overwrite=True)
    assert tree(tmp_path) == {"new": True, "new/a.txt": b"other"}


def test_some_destinations_are_refused_even_with_overwrite(bundle, tmp_path, monkeypatch):
    (bundle / "notes").write_text("mine")
    monkeypatch.chdir(tmp_path)
    for path, kind, message in [
        (tmp_path / "a.txt", OutputKind("a table", suffixes=(".csv", ".tsv")), r"\.csv or \.tsv"),
        (bundle, files.PRIVATE_FILE, "is a folder"),
        (bundle / "old" / "a.txt", files.PRIVATE_FILE, "isn't a writable folder"),
        (bundle / "old", FOLDER, "is a file"),
        (bundle, FOLDER, "holds your notes"),
        (Path(), FOLDER, "working folder"),
    ]:
        with pytest.raises(kind.error, match=message):
            check_destination(path, kind, overwrite=True)


def test_a_kind_that_only_adds_files_may_go_in_the_working_folder(bundle, monkeypatch):
    monkeypatch.chdir(bundle)
    with pytest.raises(PackError, match="--overwrite"):
        check_destination(Path(), replace(FOLDER, replaces_folder=False), overwrite=False)


def test_an_empty_folder_needs_no_overwrite(tmp_path):
    write_folder(tmp_path, {"new": b"2"}, FOLDER, overwrite=False)
    assert tree(tmp_path) == {"new": b"2"}


def test_a_folder_is_replaced_whole(bundle, tmp_path):
    write_folder(bundle, {"new": b"2"}, FOLDER, overwrite=True)
    assert tree(tmp_path) == {"bundle": True, "bundle/new": b"2"}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux swaps folders atomically.")
def test_a_folder_is_never_moved_away_from_its_path(bundle, tmp_path, monkeypatch):
    monkeypatch.delattr(Path, "rename")
    write_folder(bundle, {"new": b"2"}, FOLDER, overwrite=True)
    assert tree(tmp_path) == {"bundle": True, "bundle/new": b"2"}


def test_a_link_to_a_folder_stays_a_link(bundle, tmp_path):
    (tmp_path / "link").symlink_to(bundle)
    write_folder(tmp_path / "link", {"new": b"2"}, FOLDER, overwrite=True)
    assert (tmp_path / "link").is_symlink() and tree(bundle) == {"new": b"2"}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), PackError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_while_writing_changes_nothing(bundle, tmp_path, failure, raised):
    before = tree(tmp_path)
    with pytest.raises(raised), replacing(bundle, FOLDER) as staged:
        (staged / "new").write_bytes(b"2")
        raise failure
    assert tree(tmp_path) == before


def test_a_failure_between_two_renames_puts_the_old_folder_back(bundle, tmp_path, monkeypatch):
    rename, before = Path.rename, tree(tmp_path)

    def rename_all_but_the_new_folder(path, target):
        if (path / "new").exists():
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(files, "_exchange", lambda first, second: False)
    monkeypatch.setattr(Path, "rename", rename_all_but_the_new_folder)
    with pytest.raises(PackError, match="It is as it was"):
        write_folder(bundle, {"new": b"2"}, FOLDER, overwrite=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("presses", [{1}, {2}, {1, 2}])
def test_ctrl_c_around_either_rename_loses_no_folder(bundle, tmp_path, monkeypatch, presses):
    rename, calls = Path.rename, iter(range(1, 9))

    def rename_with_ctrl_c(path, target):
        call = next(calls)
        if call == 1 or call not in presses:  # The first press lands just after its rename.
            rename(path, target)
        if call in presses:
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "_exchange", lambda first, second: False)
    monkeypatch.setattr(Path, "rename", rename_with_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        write_folder(bundle, {"new": b"2"}, FOLDER, overwrite=True)
    (kept,) = tmp_path.iterdir()
    assert tree(kept) == {"old": b"1"} and (kept == bundle or len(presses) == 2)


def test_a_second_ctrl_c_during_an_update_loses_no_file(bundle, monkeypatch):
    rename = Path.rename

    def only_move_aside(path, target):
        if target.parent == bundle:
            raise KeyboardInterrupt
        rename(path, target)

    monkeypatch.setattr(Path, "rename", only_move_aside)
    with pytest.raises(KeyboardInterrupt), updating(bundle) as staged:
        (staged / "old").write_bytes(b"2")
    assert [path.read_bytes() for path in bundle.glob(".sidevocab-*.old/old")] == [b"1"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes.")
def test_what_is_replaced_keeps_its_permissions(bundle, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "report").touch()
    modes = {
        bundle: 0o700,
        bundle / "old": 0o640,
        tmp_path / "empty": 0o750,
        tmp_path / "report": 0o600,
    }
    for path, mode in modes.items():
        path.chmod(mode)
    for folder in (bundle, tmp_path / "empty"):
        write_folder(folder, {"old": b"2"}, FOLDER, overwrite=True)
    write_file(tmp_path / "report", "new", overwrite=True)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_a_stamp_deletes_only_the_file_that_it_was_taken_of(bundle):
    stamp = FileStamp.of(bundle / "old")
    os.utime(bundle / "old", (1, 1))
    stamp.delete()
    assert tree(bundle)
    FileStamp.of(bundle / "old").delete()
    assert not tree(bundle)


def test_a_report_goes_to_the_home_folder_and_never_into_a_pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    report = Report(title="", pack_digest="", checks=[])
    report.save("~/r.json")
    assert tree(tmp_path).keys() == {"home", "home/r.json"} and Report.load("~/r.json") == report

    write_folder(Path("pack"), {"pack.json": b"", "terms.jsonl": b""}, FOLDER, overwrite=False)
    Path("link").symlink_to("pack")
    for path in ("pack/r.json", "link/reports/r.html", "home/../pack/pack.json"):
        with pytest.raises(FileError, match="shipped with a pack"):
            report.save(path, overwrite=True)
