import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import domain_documents

from sidevocab import SideVocabError, corpus
from sidevocab.corpus import Corpus, cut, read_documents, sample_documents
from sidevocab.errors import CorpusError
from sidevocab.terms import read_terms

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
    assert len(documents) >= 20 and max(len(each.encode()) for each in documents) < 5000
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
        ('{"text": "apixaban"}', "corpus.JSONL", "plain text"),
    ],
)
def test_unreadable_files_are_explained(tmp_path, content, name, message):
    with pytest.raises(CorpusError, match=message):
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


def test_term_files_are_read_as_saved(tmp_path):
    path = tmp_path / "terms.txt"
    path.write_bytes("\ufeffNA\r\n\r\n 007 \r\n1,2-dichloroethane\r\n".encode())
    assert [term.text for term in read_terms(path)] == ["NA", "007", "1,2-dichloroethane"]
    path.write_text("apixaban\t120\n")
    with pytest.raises(SideVocabError, match="tab"):
        read_terms(path)
