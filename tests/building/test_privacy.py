"""Text that recurs within one source alone is never mined, however the corpus arrives."""

import random
import textwrap

import pytest
from models import COMMON, JARGON, masked_tokenizer, sentences

import sidevocab
from sidevocab import read_documents
from sidevocab.building.mining.candidates import unknown_terms
from sidevocab.building.mining.text import WindowedText
from sidevocab.readers.corpus import Corpus, sample_documents
from sidevocab.readers.sources import find_sources
from sidevocab.tokenization.base_encoder import BaseEncoder

SECRET = "Jane Quill Xu (JQX) has ሰ"
SHARED = "We saw ላ and a body mass index (BMI) in apixaban"


def notes(count):
    """Return notes as lists of long lines. Every line of the second one holds the secret."""
    return [
        [
            f"{SHARED} {line} {SECRET if number == 1 else ''} {line}"
            for line in sentences(COMMON + JARGON, 24, seed=number)
        ]
        for number in range(count)
    ]


def write(folder, texts, name="{}.txt"):
    for number, text in enumerate(texts):
        path = folder / name.format(number)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return folder


def wrapped(lines):
    return textwrap.fill(" ".join(lines))


def files(folder, notes):
    return write(folder, map("\n".join, notes))


def folders(folder, notes):
    for number, note in enumerate(notes):
        write(folder, note, f"{number}/{{}}.txt")
    return folder


def shuffled(folder, notes):
    paths = sorted(files(folder, notes).iterdir())
    documents = [document for path in paths for document in read_documents(path)]
    return random.Random(0).sample(documents, len(documents))


def wrapped_notes(folder, notes):
    return write(folder, ["\n\n".join(map(wrapped, notes))])


def open_file(folder, notes):
    return (wrapped_notes(folder, notes) / "0.txt").open(encoding="utf-8")


def unwrapped_notes(folder, notes):
    return write(folder, ["\n\n".join(map("\n".join, notes))])


def ruled_notes(folder, notes):
    return write(folder, ["\n-----\n".join("\n\n".join(map(textwrap.fill, n)) for n in notes)])


def headed_notes(folder, notes):
    return write(folder, ["# All\n\n" + "\n\n".join("## Note\n\n" + "\n\n".join(n) for n in notes)])


def strings(folder, notes):
    return [" ".join(note * 2) for note in notes]


def chats(folder, notes):
    return [{"messages": [{"role": "user", "content": line} for line in note]} for note in notes]


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize(
    "arrange",
    [
        *(files, folders, shuffled, wrapped_notes, open_file, unwrapped_notes),
        *(ruled_notes, headed_notes, strings, chats),
    ],
)
def test_what_one_source_repeats_is_never_mined(tokenizer, tmp_path, arrange, count):
    found = str(sidevocab.mine(tokenizer, arrange(tmp_path, notes(count))).terms)
    assert "apixaban" in found and "Quill" not in found and "JQX" not in found


@pytest.mark.parametrize(
    ("kind", "shared"), [("words", "apixaban"), ("characters", "ላ"), ("abbreviations", "BMI")]
)
def test_every_kind_keeps_the_rule(tokenizer, tmp_path, kind, shared):
    terms = sidevocab.mine(tokenizer, files(tmp_path, notes(4)), kind=kind).terms
    texts = {term.text for term in terms}
    assert shared in texts and not texts & set(SECRET.replace("(JQX)", "JQX").split())


def test_unknown_tokens_keep_the_rule(tmp_path):
    base_encoder = BaseEncoder(masked_tokenizer())
    text = WindowedText.of(sample_documents(files(tmp_path, notes(4))), base_encoder, 64)
    texts = {term.text for term in unknown_terms(text, base_encoder)}
    assert "ላ" in texts and "ሰ" not in texts


def test_a_full_form_must_recur_as_a_term_does(tokenizer):
    documents = [f"JQX BMI {' '.join(note)}" for note in notes(4)]
    terms = sidevocab.mine(tokenizer, documents, kind="abbreviations").terms
    assert {term.text: term.full_form for term in terms} == {"JQX": "", "BMI": "body mass index"}


def test_a_huge_line_is_one_source(tmp_path):
    lines = ["x" * 2_500_000, "y" * 300, "z" * 300]
    documents = list(read_documents(write(tmp_path, ["\n".join(lines)])))
    assert find_sources(documents)[0].numbers[-2:] == [1, 2]


@pytest.mark.parametrize(
    "layout",
    [
        " ".join,
        "\n".join,
        wrapped,
        lambda lines: "A title\n\n" + "\n".join(lines) + "\n\nThe end",
        lambda lines: "\n".join([lines[0], "", *lines[1:]]),
        lambda lines: "".join(
            ("\n\n\nChapter\n\n" if at % 30 == 0 else "\n\n") + textwrap.fill(line)
            for at, line in enumerate(lines)
        ),
    ],
    ids=["one line", "lines", "wrapped", "titled", "stray blank line", "chapters"],
)
def test_one_book_is_usable(tokenizer, tmp_path, layout):
    lines = [line * 2 for line in sentences(COMMON, 120)]
    for at in range(10, 120, 10):
        lines[at] += " and apixaban"
    terms = sidevocab.mine(tokenizer, write(tmp_path, [layout(lines)]), kind="words").terms
    assert "apixaban" in [term.text for term in terms]


def test_holding_out_never_leaves_one_source_to_pass_for_a_book(tmp_path):
    other, private = notes(2)
    train = Corpus.split(write(tmp_path, [other[0], "\n".join(private)])).train
    assert (find_sources(train)[0].name, find_sources(train)[0].needed) == ("files", 2)


def test_few_sources_are_logged(tokenizer, tmp_path, caplog):
    sidevocab.mine(tokenizer, files(tmp_path, notes(2)))
    assert "only 2 files" in caplog.text


def test_a_folders_readme_and_licence_are_no_sources(tokenizer, tmp_path, caplog):
    write(tmp_path, ["What this data set holds."], "README.md")
    assert list(read_documents(tmp_path)) == ["What this data set holds."]
    write(tmp_path, ["Use it freely."], "License.txt")
    write(tmp_path, ["\n".join(notes(1)[0])])
    assert "apixaban" in str(sidevocab.mine(tokenizer, tmp_path).terms)
    assert "'License.txt', 'README.md'" in caplog.text
    write(tmp_path, ["A page of the corpus."], "part/README.md")
    assert "A page of the corpus." in read_documents(tmp_path)
