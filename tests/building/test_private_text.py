"""What too few sources hold can't be read from a pack, or from a build's other files."""

import os
import random
import signal
import stat
from pathlib import Path

import pytest
import torch
from models import COMMON, QUICK, domain_documents, masked_tokenizer, sentences, tiny_bert

import sidevocab
from sidevocab.building.merged.causal import HeadFit
from sidevocab.building.merged.student import Student
from sidevocab.building.mining.text import WindowedText
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.sources import recurring
from sidevocab.tokenization.base_encoder import BaseEncoder

SECRET = " QXZ#"


def write_notes(folder, count, secret):
    """Write `count` files of several documents. Each document of the second has the secret."""
    folder.mkdir()
    for number in range(count):
        lines = (line * 2 + secret * (number == 1) for line in domain_documents(8, number))
        (folder / f"{number}.txt").write_text("\n".join(lines), encoding="utf-8")
    return folder


def never_write(model, ids):
    """The base's own replies count too, and a random base may write any token."""
    ids = torch.tensor(ids)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, ids, -1e4))


@pytest.mark.parametrize(
    ("files", "options"),
    [(2, {"tokens": 1000}), (6, {"tokens": 1000}), (6, QUICK | {"size": 3, "max_cost": 50})],
)
def test_the_drafter_has_no_token_of_one_source(model, tokenizer, tmp_path, files, options):
    notes = write_notes(tmp_path / "notes", files, SECRET)
    never_write(model, tokenizer.encode(SECRET.strip()))
    pack = sidevocab.build(model, tokenizer, notes, progress=False, **options)
    tokens = set(pack.drafter.stored["tokens"].tolist())
    assert tokens.isdisjoint(tokenizer.encode(SECRET.strip()))
    assert tokens.issuperset(tokenizer.encode(" we saw apixaban"))


def test_a_drafter_can_do_without_any_token_of_the_corpus(model, tokenizer):
    never_write(model, tokenizer.encode("QXZ"))
    pack = sidevocab.build(model, tokenizer, [letter * 90 for letter in "QXZ"], progress=False)
    assert not set(pack.drafter.stored["tokens"].tolist()) & set(tokenizer.encode("QXZ"))


@pytest.mark.parametrize("seed", range(8))
def test_tokens_are_held_to_the_rule_for_mined_terms(tokenizer, tmp_path, seed):
    rng = random.Random(seed)
    for number in range(rng.randint(3, 12)):
        path = tmp_path / str(number % (seed % 4 + 1)) / f"{number}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(sentences(rng.sample(COMMON, 6), 5, number)))
    text = WindowedText.of(sample_documents(tmp_path), BaseEncoder(tokenizer), 32)
    places = [
        (document, token_id)
        for document, window in zip(text.documents, text.windows, strict=True)
        for token_id in tokenizer.encode(window)
    ]
    assert set(text.token_counts().nonzero()[0]) == recurring(places, text.divisions)


def test_what_one_source_repeats_does_not_raise_a_count(tokenizer):
    def count(repeats):
        documents = ["a Q" + " Q" * repeats, "of Q", "to Q Q"]
        text = WindowedText.of(documents, BaseEncoder(tokenizer), 64)
        return text.token_counts()[tokenizer.convert_tokens_to_ids("Q")]

    assert count(2) == count(20) == 3


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_a_listed_term_of_one_source_is_not_counted(model, tokenizer, tmp_path, kind, monkeypatch):
    if kind == "masked":
        tokenizer = masked_tokenizer()
        model = tiny_bert(tokenizer, pad_token_id=0)
    biases, to_part = [], Student.to_part

    def note_biases(student, *args, **options):
        biases.extend(student.initial_bias.split([len(term.forms) for term in student.terms]))
        return to_part(student, *args, **options)

    monkeypatch.setattr(Student, "to_part", note_biases)
    notes = write_notes(tmp_path / "notes", 6, " zolpidem")
    options = QUICK | {"size": None, "tokens": 1000, "keep_terms": True, "progress": False}
    terms = ["apixaban", "zolpidem", "zolpidex"]
    shared, private, absent = sidevocab.build(model, tokenizer, notes, terms=terms, **options).terms
    assert shared.uses and (private.uses, private.tokens_saved) == (absent.uses, 0) == (0, 0)
    assert torch.equal(biases[1], biases[2])


@pytest.fixture
def lax_umask():
    earlier = os.umask(0)
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_files_with_text_or_states_are_private(model, tokenizer, tmp_path, monkeypatch, lax_umask):
    modes_before_writing, save = set(), torch.save

    def note_mode(state, path):
        modes_before_writing.add(mode(path))
        save(state, path)

    monkeypatch.setattr(torch, "save", note_mode)
    monkeypatch.setattr(HeadFit, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    documents, options = domain_documents(40), QUICK | {"max_cost": 1e3, "fidelity": False}
    pack = sidevocab.build(model, tokenizer, documents, state_file=tmp_path / "state", **options)
    sidevocab.mine(tokenizer, documents).save(tmp_path / "terms.csv")
    sidevocab.Report(title="", pack_digest=pack.digest, checks=[]).save(tmp_path / "report.json")
    assert modes_before_writing == {0o600}
    assert [mode(path) for path in tmp_path.iterdir()] == [0o600] * 3
