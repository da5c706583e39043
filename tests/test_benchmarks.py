"""The benchmarks run from end to end on a tiny base, and their measures are the right ones."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import baselines
import compare
import health
import pytest
import quality
import torch
from models import QUICK, domain_documents, tiny_model, tiny_tokenizer
from scoring import Reading

import sidevocab


@pytest.fixture(autouse=True)
def steady_clocks(monkeypatch):
    """Baselines train by the clock, and what they reach must not depend on the machine."""
    for module, tick in ((compare, 2), (baselines, 0.04)):
        clock = SimpleNamespace(monotonic=itertools.count(step=tick).__next__)
        monkeypatch.setattr(module, "time", clock)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jargon")
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer, max_position_embeddings=2048)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    for seed, name in enumerate(["train.txt", "test.txt"]):
        lines = [f"{text} {text} {text}" for text in domain_documents(30, seed)]
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
    pack = sidevocab.build(model, tokenizer, domain_documents(40), progress=False, **QUICK)
    pack.save_pretrained(folder / "pack")
    return folder


@pytest.fixture
def task(model, tokenizer):
    pack = sidevocab.Pack.from_terms(model, tokenizer, ["one day", "apixaban"])
    return baselines.Task(model, pack.tokenizer(tokenizer), domain_documents(10), torch.float32)


def test_the_starts_weigh_the_pieces_as_published(task):
    term = task.tokenizer.encode(" one day")[0]
    one, day = task.base.get_input_embeddings().weight[task.pieces([term])]
    torch.testing.assert_close(
        baselines.piece_mean(task).model.embed_tokens.weight[term], (one + day) / 2
    )
    leaning = baselines.adaptivocab_start(task).model.embed_tokens.weight[term]
    torch.testing.assert_close(leaning, (one + day * torch.e**2) / (1 + torch.e**2))


@pytest.mark.parametrize("name", baselines.TRAINED)
def test_a_trained_baseline_improves_the_new_rows_alone(task, name):
    start, trained = baselines.piece_mean(task), baselines.TRAINED[name](task, 0.05, seconds=2)
    before, after = (
        sum(Reading.of(m, task.tokenizer, task.documents, 5).sample_bits) for m in (start, trained)
    )
    assert after < before
    for old, new in zip(start.parameters(), trained.parameters(), strict=True):
        assert torch.equal(old[: task.new_ids.start], new[: task.new_ids.start])


@pytest.mark.parametrize("name", baselines.TRAINED)
def test_a_tied_base_stays_tied_and_its_new_rows_move(task, tokenizer, name):
    task = replace(task, base=tiny_model("llama", tokenizer, tie_word_embeddings=True))
    trained = baselines.TRAINED[name](task, 0.05, seconds=0.5)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert not torch.equal(trained.lm_head.weight, baselines.piece_mean(task).lm_head.weight)


def test_the_comparison_writes_every_method_and_a_chart(folder, tmp_path):
    compare.main(folder, tmp_path, str(folder / "base"), folder / "pack", tokens=2000, count=6)
    rows = json.loads((tmp_path / f"{folder.name}.json").read_text())["rows"]
    *same_terms, add_tokens = rows
    assert len({row["cost"] for row in rows}) == len(rows) == 9
    assert len({row["tokens_saved"] for row in same_terms}) == 1
    assert add_tokens["tokens_saved"] < same_terms[0]["tokens_saved"]
    assert (tmp_path / f"{folder.name}.png").read_bytes().startswith(b"\x89PNG")


def test_every_quality_check_reports(folder, capsys):
    test = folder / "test.txt"
    quality.main(str(folder / "pack"), test, ordinary=test, count=8, model=str(folder / "base"))
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    figures = {name: value for line in lines for name, value in line.items()}
    assert list(figures) == list(quality.Check)
    assert figures["domain"] == figures["ordinary"] and figures["domain"]["tokens_saved"] > 40


def test_writing_is_judged_on_its_text_not_its_tokens(task):
    text = " one day" * 8
    merged, spelled = (
        health.describe_writing([each.encode(text)], task.tokenizer, 16)
        for each in (task.tokenizer, task.tokenizer.base_tokenizer)
    )
    assert merged == spelled | {"steps_saved": 50}
    assert merged["terms_per_kilobyte"] == 125 and merged["repeated_runs"] == 77.78
