"""Which column of a corpus is read, and what is said of anything that is skipped."""

import csv
import json

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidevocab import read_documents
from sidevocab.errors import CorpusError
from sidevocab.readers.corpus import sample_documents

NOTES = [f"Note number {number}." for number in range(5)]
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Is it AF?"}, {"type": "image"}]},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "assistant", "content": "It is."},
]
SHARE_GPT = [{"from": "human", "value": "Is it AF?"}, {"from": "gpt", "value": "It is."}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode())
        return list(read_documents(tmp_path / name, **options))

    return read


@pytest.mark.parametrize(
    "titles",
    [{2: '"Title'}, {1: '"Title', 3: 'A 5"'}, {1: '"', 2: '"'}, {0: '"A" title', 4: '"'}],
)
def test_stray_quotes_in_a_tsv_lose_no_row(read, titles):
    rows = [f"{at}\t{titles.get(at, 'Title')}\t{note}\n" for at, note in enumerate(NOTES)]
    assert read("a.tsv", "id\ttitle\ttext\n" + "".join(rows)) == NOTES


@given(st.lists(st.text('ab", \n', min_size=1), min_size=1), st.sampled_from(["\t", ","]))
def test_quoted_cells_come_back_whole(tmp_path_factory, cells, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    texts = [f"{number}{cell}{number}" for number, cell in enumerate(cells)]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert list(read_documents(path)) == texts


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "sentence,document\nA note.,a.pdf\n", "sentence"),
        ("a.csv", "text,note\n,A note.\n", "note"),
        ("a.csv", "7,A note.\n", 2),
        ("a.tsv", "2\tA note.\n", "2"),
        ("a.jsonl", '{"content": "", "body": "A note."}', "body"),
        ("a.jsonl", '{"text": null, "note": "A note."}', 2),
    ],
)
def test_an_unclear_or_empty_column_is_refused_until_one_is_picked(read, name, content, column):
    with pytest.raises(CorpusError, match="--column"):
        read(name, content)
    assert read(name, content, column=column) == ["A note."]


def test_the_column_and_empty_records_are_logged(read, caplog):
    assert read("a.csv", "text,body\nA note.,x\n,y\n") == ["A note."]
    assert "column 'text'. Skipped: 'body'" in caplog.text and "1 of 2 records" in caplog.text


@pytest.mark.parametrize(
    "record", [{"id": 1, "messages": CHAT}, {"conversations": SHARE_GPT}, CHAT]
)
def test_a_chat_is_one_document(read, record):
    expected = ["Is it AF?\nIt is."]
    assert read("a.jsonl", f"{json.dumps(record)}\n" * 2) == expected
    assert read("a.json", json.dumps(record, indent=1)) == expected
    assert sample_documents([record]) == expected


def test_each_part_of_a_long_chat_keeps_only_its_own_messages():
    roles = ["user", "assistant"]
    chat = [{"role": roles[i % 2], "content": f"Turn {i}. " * (1 + 7 * i)} for i in range(90)]
    parts = sample_documents([chat])
    assert len(parts) > 10
    for part in [*parts, *sample_documents(parts)]:
        assert "\n".join(message["content"] for message in part.chat) == part
    assert parts[0].chat[:2] == chat[:2] and parts[-1].chat[-1]["role"] == "assistant"


def test_a_workbook_is_a_table(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("id", "Text"), *enumerate(NOTES)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert list(read_documents(tmp_path / "a.xlsx")) == NOTES


def test_a_folder_follows_links_and_names_what_it_skips(tmp_path, caplog):
    for name, text in {"top/a.txt": "A", "top/scan.pdf": "x", "linked/b.txt": "B"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "top/more").symlink_to(tmp_path / "linked")
    (tmp_path / "top/up").symlink_to(tmp_path)
    assert list(read_documents(tmp_path / "top")) == ["A", "B"]
    assert "skipped 'scan.pdf', 'up'" in caplog.text


@pytest.mark.parametrize("suffix", [".rst", ".RST", ".adoc", ".mdx", ".markdown", ".org", ".tex"])
def test_a_docs_folder_gives_its_pages_alone(tmp_path, caplog, suffix):
    for at, note in enumerate(NOTES):
        (tmp_path / f"page{at}{suffix}").write_text(note)
    others = {
        "conf.py": "project = 'x'",
        f"README{suffix}": "How to build.",
        "requirements.txt": "sphinx",
        "_category_.json": '{"label": "Pumps", "position": 2}',
        "sizes.csv": "part,mm\nring,3\n",
    }
    for name, content in others.items():
        (tmp_path / name).write_text(content)
    assert list(read_documents(tmp_path)) == NOTES
    assert all(name in caplog.text for name in others)


def test_a_large_table_beside_a_page_is_not_passed_over(tmp_path):
    (tmp_path / "about.md").write_text("Notes.")
    (tmp_path / "notes.csv").write_text("id,note\n1,A note.\n")
    with pytest.raises(CorpusError, match="--column"):
        list(read_documents(tmp_path))


@pytest.mark.parametrize("header", ["", "text\n", "note\n"])
def test_one_column_loses_no_row_and_no_space(read, header):
    notes = [*NOTES, "One, two and three."]
    assert read("a.csv", header + "\n".join(notes)) == notes


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('id,text\r\n1,"a\r\nb\rc"\r\n', "a\nb\nc"),
        ('id,text\n1,"\nOne, two,"\n', "\nOne, two,"),
        ('text,id\n"\nDear all,",1\n', "\nDear all,"),
        ('sep= \ntext id\n"a b" 1\n', "a b"),
    ],
)
def test_a_quoted_cell_is_read_as_csv_reads_it(read, content, text):
    assert read("a.csv", content) == [text]


@pytest.mark.parametrize("rows", ['1,"\n2,"\n', '1,"\n2,a\n3,"\n', '1,"a\n2,b\n'])
def test_ditto_marks_or_an_open_quote_are_refused(read, rows):
    with pytest.raises(CorpusError, match="Line 2 opens a quote"):
        read("a.csv", f"id,text\n{rows}")


@pytest.mark.parametrize("dtype", ["category", "Int64", "boolean", "float64"])
def test_a_data_frame_may_have_gaps_in_columns_of_any_type(dtype):
    other = pandas.Series([1, None, 0], dtype=dtype)
    frame = pandas.DataFrame({"text": ["One.", float("nan"), "Two."], "other": other})
    assert sample_documents(frame) == ["One.", "Two."]


@pytest.mark.parametrize("texts", [['A "b"\nc\td'], ['"A" b', "c\nd\te"], ["a\nb", "c\nd\te"]])
def test_a_tsv_that_has_shown_its_quoting_may_hold_tabs_in_a_cell(tmp_path, texts):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(texts)])
    assert list(read_documents(tmp_path / "a.tsv")) == texts
