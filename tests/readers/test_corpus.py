import csv
import gzip
import io
import json
import subprocess
import sys
import textwrap

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import domain_documents

from sidevocab import SideVocabError, read_documents
from sidevocab.errors import CorpusError
from sidevocab.readers import corpus
from sidevocab.readers.corpus import Corpus, cut, sample_documents

DOCUMENTS = [document * 2 for document in domain_documents(200)]


def read(tmp_path, content, name="corpus.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sample_documents(read_documents([tmp_path / name]))


@pytest.mark.parametrize(
    ("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\n", " \n\n"), ("", "\r")]
)
def test_a_line_is_a_document_however_the_file_was_saved(tmp_path, start, line_end):
    assert read(tmp_path, start + line_end.join(DOCUMENTS)) == DOCUMENTS


@pytest.mark.parametrize(
    "text",
    [" ".join(DOCUMENTS), "\n\n".join(map(textwrap.fill, DOCUMENTS))],
    ids=["line", "wrapped"],
)
def test_one_huge_line_and_wrapped_prose_become_documents_and_lose_nothing(tmp_path, text):
    documents = read(tmp_path, text)
    assert len(documents) >= 20 and max(len(document.encode()) for document in documents) < 5000
    assert " ".join(documents).split() == text.split()


def test_an_open_file_is_read_as_the_command_reads_it(tmp_path):
    expected = read(tmp_path, "\ufeff" + "\n\n".join(map(textwrap.fill, DOCUMENTS)))
    with (tmp_path / "corpus.txt").open(encoding="utf-8") as file:
        assert sample_documents(file) == expected


def test_short_lines_that_repeat_count_once(tmp_path):
    lines = [document[:80].strip() for document in DOCUMENTS]
    kept = "\n".join(read(tmp_path, "\n".join(lines * 3))).splitlines()
    assert kept[: len(lines)] == lines and len(kept) < 1.15 * len(lines)


@given(st.text("ab 。心\n", max_size=300), st.integers(4, 80))
def test_cutting_loses_only_white_space(text, size):
    assert "".join("".join(cut(text, size)).split()) == "".join(text.split())


def test_repeats_and_near_repeats_are_never_held_out():
    copies = [document.upper() for document in DOCUMENTS]
    quoting = [f"As was said: {document}" for document in DOCUMENTS[:100]]
    split = Corpus.split(DOCUMENTS + copies + quoting)
    assert split.held_out and set(split.held_out) <= set(DOCUMENTS[100:]) - set(split.train)
    assert not set(split.train) & set(copies)


def test_the_seed_decides_what_is_held_out():
    assert Corpus.split(DOCUMENTS, 1) == Corpus.split(DOCUMENTS, 1) != Corpus.split(DOCUMENTS, 2)
    assert len(Corpus.split(DOCUMENTS).held_out) == pytest.approx(20, abs=4)
    assert all(Corpus.split(DOCUMENTS[:count]).held_out for count in range(20, 100, 7))


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_SAMPLE_BYTES", 20_000)
    sample = sample_documents(DOCUMENTS * 2)
    positions = [DOCUMENTS.index(document) for document in sample]
    assert 19_000 < len("".join(sample).encode()) <= 20_000
    assert positions == sorted(set(positions)) and positions[0] < 30 and positions[-1] > 170


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n\n", "corpus.txt", "empty"),
        ("Sjögren".encode("latin-1"), "corpus.txt", "UTF-8"),
        ("apixaban".encode("utf-16-le"), "corpus.txt", "UTF-8"),
        ("PK", "corpus.ZIP", "plain text"),
        ('{"text": "a"}\n{"text": ', "corpus.jsonl", "Line 2 isn't JSON"),
        ("id,text\n1,one, two\n", "corpus.csv", "Line 2 has more cells"),
        (gzip.compress(b"apixaban " * 50, mtime=0)[:-9], "corpus.txt.gz", "Can't read"),
        ("id,note,format\n1,a note,text\n2,more,scan\n", "corpus.csv", "no column 'text'"),
        ("PAR1", "corpus.parquet", "Parquet"),
    ],
)
def test_unreadable_files_are_explained(tmp_path, content, name, message):
    with pytest.raises(SideVocabError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (DOCUMENTS[:5] * 9, r"too few .*\(5\)"),
        ("text", "list"),
        ([None], "string"),
        (["\ud800"], "Unicode"),
    ],
)
def test_unusable_documents_are_explained(documents, message):
    with pytest.raises(CorpusError, match=message):
        Corpus.split(documents)


RECORDS = [{"id": number, "Text": text} for number, text in enumerate(DOCUMENTS)]


def as_csv(delimiter=",", records=RECORDS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([records[0], *map(dict.values, records)])
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", "\n\n".join(map(json.dumps, [*RECORDS, {"Text": None}]))),
        ("a.jsonl", "\n".join(map(json.dumps, DOCUMENTS))),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.csv", as_csv()),
        ("a.csv", "\ufeffAbstracts, all of them;\r\n;\r\n" + as_csv(";") + ";\r\n"),
        ("a.tsv", as_csv("\t")),
        ("a.csv.gz", gzip.compress(as_csv().encode(), mtime=0)),
        ("a.txt.gz", gzip.compress("\n".join(DOCUMENTS).encode(), mtime=0)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_format_gives_the_same_documents(tmp_path, name, content):
    assert read(tmp_path, content, name) == DOCUMENTS


def test_parquet_datasets_frames_and_folders_give_them_too(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.select(range(100)).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.txt").write_text("\n".join(DOCUMENTS[100:]), encoding="utf-8")
    (tmp_path / ".hidden.txt").write_text("Not a part of it.")
    for source in (tmp_path, dataset, dataset.to_pandas(), iter(DOCUMENTS)):
        assert sample_documents(source) == DOCUMENTS
    assert list(read_documents(tmp_path / "a.parquet", column=2)) == DOCUMENTS[:100]
    with pytest.raises(CorpusError, match="one split"):
        sample_documents(datasets.DatasetDict(train=dataset))


def test_the_column_and_the_encoding_can_be_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(as_csv(records=[{"a": "x", "Note": d} for d in DOCUMENTS]), encoding="utf-16")
    with pytest.raises(SideVocabError, match="--encoding"):
        list(read_documents(path))
    with pytest.raises(CorpusError, match=r"'a', 'Note'.*--column"):
        list(read_documents(path, encoding="utf-16"))
    assert list(read_documents(path, column="note", encoding="utf-16")) == DOCUMENTS


def test_a_dash_is_standard_input(tmp_path, monkeypatch):
    (tmp_path / "piped").write_text("\n".join(DOCUMENTS), encoding="utf-8")
    with (tmp_path / "piped").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert list(read_documents("-")) == DOCUMENTS


def test_long_cells_are_read_while_other_code_keeps_its_csv_limit(tmp_path):
    limit = csv.field_size_limit()
    texts = [piece * (limit + 1) for piece in ("a", 'b, "c"\n', "d")]
    path = tmp_path / "a.csv"
    path.write_text(as_csv(records=[{"id": 1, "text": text} for text in texts]))

    documents = read_documents(path)
    assert next(documents) == texts[0]
    with pytest.raises(csv.Error, match="field limit"):  # While ours is suspended.
        next(csv.reader(texts))
    assert next(documents) == texts[1]
    del documents
    assert csv.field_size_limit() == limit


def test_importing_leaves_the_csv_limit_alone():
    show = "print(csv.field_size_limit())"
    code = f"import csv; {show}; import sidevocab.readers.documents; {show}"
    before, after = subprocess.check_output([sys.executable, "-c", code]).split()
    assert before == after
