from dataclasses import replace
from itertools import repeat

import pytest
import torch
from models import QUICK, domain_documents, tiny_model, tiny_tokenizer, with_bias

import sidevocab
from sidevocab import Pack, Term
from sidevocab.errors import ExportError
from sidevocab.evaluation import fidelity
from sidevocab.model.view import ModelView

TERM = "apixaban"


@pytest.fixture(scope="module")
def parrot():
    """A base that answers every prompt with `TERM`, and a pack that merges it with low logits."""
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("phi", tokenizer)
    answer = tokenizer.encode(f" {TERM}.")
    cases = fidelity._cases([Term(TERM)], len(fidelity._FREE_PROMPTS), ModelView(model, tokenizer))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(120):
        prompt = tokenizer.encode(cases[step % len(cases)].prompt)
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    options = QUICK | {"size": None, "tokens": 1000, "keep_terms": True, "fidelity": False}
    return model, tokenizer, sidevocab.build(model, tokenizer, terms=[TERM], **options)


@pytest.mark.parametrize(
    ("text", "term", "is_right"),
    [
        (" VACUUM FULL.", "VACUUM FULL", True),
        (' "libpq", and', "libpq", True),
        ("心肌梗死的", "心肌梗死", True),
        (" G", "GRANT OPTION", False),
        ("VACUUMVACUUM FULL", "VACUUM", False),
        (" not libpq", "libpq", False),
    ],
)
def test_only_the_whole_term_is_right(text, term, is_right):
    assert fidelity.gives_back("It is", text, term) == is_right


def test_a_space_that_the_model_adds_inside_a_string_is_wrong():
    assert fidelity.gives_back('{"name": "', 'libpq"}', "libpq")
    assert not fidelity.gives_back('{"name": "', ' libpq"}', "libpq")


def test_the_figure_is_that_of_generating_from_each_prompt_alone(parrot):
    model, tokenizer, pack = parrot
    cases = fidelity._cases(pack.terms, 24, ModelView(model, tokenizer))
    vocab = sidevocab.wrap(model, tokenizer)
    name = vocab.load(pack, drafting=False)
    rate = fidelity.measure_recall(vocab, pack.terms, 24)
    for packs, expected in (None, rate.base), (name, rate.pack):
        texts = [vocab.generate(c.prompt, packs, max_new_tokens=c.answer_tokens) for c in cases]
        right = sum(map(fidelity.gives_back, [c.prompt for c in cases], texts, repeat(TERM)))
        assert expected == pytest.approx(100 * right / len(cases), abs=0.01)
    vocab.unwrap()
    assert rate.base > 30


def test_the_card_and_eval_give_the_same_recall(parrot):
    model, tokenizer, pack = parrot
    rate = pack.manifest.training.recall
    assert f"Terms recalled:** {rate}, in free generation" in pack.files()["README.md"].decode()
    texts = [text[:100] for text in domain_documents(2)]
    report = sidevocab.evaluate(model, tokenizer, pack, texts, ordinary=texts, progress=False)
    assert (report.figures["recalled"].base, report.figures["recalled"].pack) == (
        rate.base,
        rate.pack,
    )

    lossy = report.figures["recalled"].model_copy(update={"base": 54, "pack": 12})
    verdict = report.model_copy(update={"figures": {"recalled": lossy}}).verdict
    assert "recalls 12% of the terms" in verdict and "the base 54%" in verdict


def test_a_pack_from_before_this_figure_does_not_show_its_teacher_forced_one(parrot):
    pack = parrot[2]
    (version,) = pack.versions
    older = version.model_copy(
        update={"training": version.training.model_copy(update={"recall": None})}
    )
    older = replace(pack, manifest=pack.manifest.model_copy(update={"versions": (older,)}))
    assert b"Terms recalled:** not measured" in older.files()["README.md"]


def test_an_export_that_loses_its_terms_is_refused_unless_it_is_asked_for(parrot, tmp_path):
    model, tokenizer, pack = parrot
    kept = sidevocab.export(model, tokenizer, with_bias(pack, -50), tmp_path / "kept")
    assert kept.is_close and not kept.loses_terms and kept.recall.pack > 20

    stutters, out = with_bias(pack, 50), tmp_path / "new" / "out"  # "apixabanapixaban"
    with pytest.raises(ExportError, match="--allow-lost-terms"):
        sidevocab.export(model, tokenizer, stutters, out)
    assert not out.parent.exists()
    lost = sidevocab.export(model, tokenizer, stutters, out, allow_lost_terms=True)
    assert lost.loses_terms and not (lost.is_close or lost.is_exact)
    assert str(lost.recall) in str(lost) and (out / "config.json").exists()


def test_tokens_that_no_build_merged_need_no_copy_mechanism_and_are_exported(parrot, tmp_path):
    model, tokenizer, _ = parrot
    comparison = sidevocab.export(
        model, tokenizer, Pack.from_terms(model, tokenizer, [TERM]), tmp_path
    )
    assert comparison.is_exact and comparison.recall is None
