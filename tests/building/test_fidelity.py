import math
from dataclasses import replace

import pytest
import torch
from models import QUICK, domain_documents, masked_tokenizer, tiny_bert, tiny_model, tiny_tokenizer
from scoring import bits

import sidevocab
from sidevocab import Fidelity, Pack, Rate, SideVocabError
from sidevocab.building.merged import causal_budget as budget
from sidevocab.errors import BudgetError, ConfigError
from sidevocab.evaluation import fidelity
from sidevocab.readers.corpus import Corpus

DOCUMENTS = domain_documents(40)
UNSEEN = [document[:100].strip() for document in domain_documents(8, seed=5)]
FINE = Rate(base=80, pack=80, trials=100)


def build(model, tokenizer, **changes):
    return sidevocab.build(model, tokenizer, DOCUMENTS, progress=False, **QUICK | changes)


@pytest.fixture(scope="module")
def reader():
    tokenizer = tiny_tokenizer("byte_level")
    return build(tiny_model("llama", tokenizer), tokenizer, read_only=True)


def with_training(pack, **changes):
    (version,) = pack.versions
    version = version.model_copy(update={"training": version.training.model_copy(update=changes)})
    return replace(pack, manifest=pack.manifest.model_copy(update={"versions": (version,)}))


def measuring(monkeypatch, rates_of):
    """Give the budget the rates that `rates_of` makes of a student. Return the students."""
    students = []

    def measure(student):
        students.append(student)
        return Fidelity(**dict.fromkeys(Fidelity.model_fields, FINE) | rates_of(student))

    monkeypatch.setattr(budget, "_measure", measure)
    return students


@pytest.mark.parametrize(
    ("name", "base", "pack", "trials", "verdict"),
    [
        ("copied", 93, 88, 100, True),
        ("copied", 93, 87, 100, False),
        ("copied", 93, 0, 10, None),
        ("recalled", 80, 60, 100, True),
        ("recalled", 80, 59, 100, False),
        ("recalled", 5, 0, 100, None),
        ("written", 2, 3, 1000, True),
        ("written", 0, 3, 1000, False),
        ("written", 0, 1, 1000, None),
        ("written", 0, 0.05, 1000, True),
        ("written", 0, 0.05, 100, None),
    ],
)
def test_the_limits(name, base, pack, trials, verdict):
    rates = dict.fromkeys(Fidelity.model_fields, FINE)
    rates[name] = Rate(base=base, pack=pack, trials=trials)
    assert Fidelity(**rates).verdicts == dict.fromkeys(rates, True) | {name: verdict}


def test_a_pack_copies_what_its_random_base_cannot(model, tokenizer):
    pack = build(model, tokenizer)
    copied = pack.manifest.training.fidelity.copied
    assert copied.base < 5 and copied.pack > 80
    assert f"Terms copied:** {copied}" in pack.files()["README.md"].decode()

    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    quote = "we saw that apixaban was not for the renal artery stenosis"
    written = vocab.generate(f"{quote} and\n\n{quote[:36]}", max_new_tokens=2)
    assert written.startswith(quote[36:])


def test_terms_are_left_out_until_the_rest_are_copied(model, tokenizer, monkeypatch):
    poor = {"copied": Rate(base=90, pack=50, trials=100)}
    measuring(monkeypatch, lambda student: poor if student.count > 12 else {})
    assert 0 < len(build(model, tokenizer, max_cost=50).terms) <= 12
    traded = build(model, tokenizer, fidelity=False)
    assert len(traded.terms) > 12 and b"OUTSIDE the budget" in traded.files()["README.md"]

    measuring(monkeypatch, lambda student: poor)
    with pytest.raises(BudgetError, match="--no-fidelity"):
        build(model, tokenizer, max_cost=50)


def test_the_terms_that_are_not_recalled_go_first(model, tokenizer, monkeypatch):
    lost, poor = "renal artery stenosis", {"recalled": Rate(base=90, pack=50, trials=100)}
    students = measuring(monkeypatch, lambda student: {} if student.dropped else poor)
    monkeypatch.setattr(
        fidelity, "recall_trials", lambda _, terms, *__: [(True, t.text != lost) for t in terms]
    )
    kept = [term.text for term in build(model, tokenizer).terms]
    assert kept == [term.text for term in students[0].terms if term.text != lost]
    assert len(kept) == students[0].count - 1


def test_a_pack_that_samples_terms_too_often_gets_a_lower_bias(model, tokenizer, monkeypatch):
    biases = []

    def term_rate(student):
        biases.append(student.side.weights.bias.detach().clone())
        return FINE if biases[1:] else Rate(base=2, pack=6, trials=1000)

    monkeypatch.setattr(budget, "_term_rate", term_rate)
    students = measuring(monkeypatch, lambda student: {})
    assert len(build(model, tokenizer).terms) == students[0].count
    torch.testing.assert_close(biases[1], biases[0] - math.log(3))


def test_a_read_only_pack_is_costed_on_what_follows_the_prompt(model, tokenizer, reader):
    vocab, held_out = sidevocab.wrap(model, tokenizer), Corpus.split(DOCUMENTS).held_out
    vocab.load(reader)
    base = pack = 0
    for text in held_out:
        ids = vocab.tokenizer.encode(text, add_special_tokens=False)
        prompt, rest = [tokenizer.bos_token_id, *ids[: len(ids) // 2]], ids[len(ids) // 2 :]
        pack += bits(model, prompt, vocab.expand(rest))
        with vocab.using():
            base += bits(model, vocab.expand(prompt), vocab.expand(rest))
    assert reader.manifest.training.held_out.cost == pytest.approx(
        100 * (pack / base - 1), abs=0.05
    )


def test_a_read_only_pack_loads_that_way(model, tokenizer, reader, tmp_path):
    reader.save_pretrained(tmp_path / "pack")
    vocab = sidevocab.from_pretrained(tmp_path / "pack", model, tokenizer)
    inputs = vocab.tokenizer(UNSEEN[0], return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=40, do_sample=True)[0]
    prompt, rest = written.tensor_split([inputs.input_ids.shape[1]])
    assert prompt.max() >= len(tokenizer) > rest.max()
    with pytest.raises(SideVocabError, match="built read-only"):
        vocab.load(reader, "writer", read_only=False)
    assert list(vocab.packs) == ["pack"]
    with pytest.raises(SideVocabError, match="without --read-only"):
        sidevocab.export(model, tokenizer, reader, tmp_path / "export")


def test_a_pack_is_read_only_as_a_whole(model, tokenizer, reader):
    with pytest.raises(SideVocabError, match="Stack them"):
        Pack.merge([Pack.from_terms(model, tokenizer, ["apixaban"]), reader])
    longer = build(model, tokenizer, extend=reader, terms=["zolpidem tartrate"], keep_terms=True)
    training = longer.manifest.training
    assert training.settings.read_only
    assert training.listed_terms is None  # That figure would count the earlier terms too.


def test_read_only_use_merges_only_the_terms_that_fit_it(model, tokenizer, reader):
    vocab, text = sidevocab.wrap(model, tokenizer), " ".join(DOCUMENTS)
    vocab.load(with_training(reader, read_only_terms=2))
    merged = {vocab.tokenizer.decode([i]).strip() for i in vocab.tokenizer.encode(text)}
    assert [term.text in merged for term in reader.terms[:4]] == [True, True, False, False]


def test_a_masked_model_has_no_read_only_build():
    tokenizer = masked_tokenizer()
    with pytest.raises(ConfigError, match="causal"):
        sidevocab.build(tiny_bert(tokenizer), tokenizer, DOCUMENTS, read_only=True)


def test_eval_fails_a_pack_that_breaks_its_budget(model, tokenizer, reader):
    def verdicts(pack):
        report = sidevocab.evaluate(model, tokenizer, pack, UNSEEN, passages=16, progress=False)
        return [check.passed for check in report.checks[3:-3]]

    assert verdicts(reader)[:3] == [True] * 3
    (part,) = reader.parts
    noise = torch.randn(part.stored["pointer_output"].shape, generator=torch.manual_seed(0))
    ruined = Pack(
        reader.manifest, (replace(part, stored={**part.stored, "pointer_output": noise}),)
    )
    assert verdicts(ruined)[:2] == [False, False]
    settings = reader.manifest.training.settings.replace(fidelity=False)
    assert verdicts(with_training(ruined, settings=settings)) == [False]
