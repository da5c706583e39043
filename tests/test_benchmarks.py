"""The benchmarks run from end to end on a tiny base, and their measures are the right ones."""

import itertools
import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import architectures
import baselines
import compare
import dictionaries
import drafting
import fine_tuning
import health
import initializers
import masked
import meanings
import no_corpus
import pytest
import quality
import server
import serving
import shrinking
import tasks
import torch
import typer
from models import (
    QUICK,
    domain_documents,
    masked_tokenizer,
    save_base,
    tiny_bert,
    tiny_model,
    tiny_tokenizer,
)
from scoring import TextScores

import sidevocab
from sidevocab.cli.options import load_base


@pytest.fixture(autouse=True)
def steady_clocks(monkeypatch):
    """Baselines train by the clock, and what they reach must not depend on the machine."""
    for module, tick in ((masked, 2), (baselines, 0.04)):
        clock = SimpleNamespace(monotonic=itertools.count(step=tick).__next__)
        monkeypatch.setattr(module, "time", clock)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jargon")
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer, max_position_embeddings=2048)
    save_base(model, tokenizer, folder / "base")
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


def test_the_list_of_models_gives_plain_reasons(monkeypatch):
    results = {("masked", "ibert"): architectures.check_architecture("masked", "ibert")}
    results["causal", "gpt2"] = architectures.check_architecture("causal", "gpt2", n_head=5)
    monkeypatch.setattr(shrinking, "_MAX_PARAMETERS", 10)
    results["causal", "llama"] = architectures.check_architecture("causal", "llama")
    page = architectures.render_page(results)
    assert "| ibert (masked) | its token embedding is a QuantEmbedding |" in page
    assert "| gpt2 (causal) | the shrunk base doesn't run, even without a pack |" in page
    assert "| llama (causal) | it is still too large when shrunk |" in page
    assert results["causal", "gpt2"].error.startswith("ValueError")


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
        sum(TextScores.of(m, task.tokenizer, task.documents, 5).sample_bits)
        for m in (start, trained)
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


def test_the_comparison_gives_every_method_the_same_terms(folder, capsys):
    model = str(folder / "base")
    compare.main(str(folder / "pack"), folder, seconds=1, ablations=True, count=6, model=model)
    base, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    by_method = {row["method"]: row for row in rows}
    assert len({row["cost"] for row in rows}) == len(rows) == 8 and "recalled" in base
    add_tokens = by_method.pop("add_tokens, single words")
    (saved,) = {row["tokens_saved"] for row in by_method.values()}
    assert add_tokens["tokens_saved"] < saved


def test_every_quality_check_reports(folder, capsys):
    test = folder / "test.txt"
    quality.main(str(folder / "pack"), test, ordinary=test, count=8, model=str(folder / "base"))
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    figures = {name: value for line in lines for name, value in line.items()}
    assert list(figures) == list(quality.Check)
    assert figures["domain"] == figures["ordinary"] and figures["domain"]["tokens_saved"] > 40


def test_the_tasks_take_their_answers_from_the_documents(model, tokenizer):
    text = "We saw atrial fibrillation. It was not one day. They had apixaban for it."
    (question,), (summary,) = tasks.questions([text]), tasks.summaries([text])
    assert question.answer == "atrial fibrillation" and question.request.endswith("We saw ____.")
    assert f"{summary.document} {summary.answer}" == text
    assert tasks.rouge_1("They had it.", summary.answer) == 0.75

    tokenizer.chat_template = "{{ messages[0].content }}"
    vocab, seen = sidevocab.wrap(model, tokenizer), []
    vocab.load(sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"]), "pack", drafting=False)
    model.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    figures = tasks.run(vocab, [question], lambda reply, answer: 0.5)
    whole, merged, cut = (length for length in seen if length > 1)
    assert whole > merged == cut and figures["cut"] == {"score": 50, "gap": [0, 0]}


def test_writing_is_measured_on_its_text_not_its_tokens(task):
    text = " one day" * 8
    merged, spelled = (
        health.describe_writing([encoder.encode(text)], task.tokenizer, 16)
        for encoder in (task.tokenizer, task.tokenizer.base_tokenizer)
    )
    assert merged == spelled | {"steps_saved": 50}
    assert merged["terms_per_kilobyte"] == 125 and merged["repeated_runs"] == 77.78


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("encoder"), masked_tokenizer()
    save_base(tiny_bert(tokenizer, pad_token_id=0, max_position_embeddings=512), tokenizer, folder)
    return folder


def test_the_masked_comparison_scores_every_method_on_the_same_masks(folder, encoder, tmp_path):
    masked.main(str(encoder), folder, tmp_path, 5000, folder / "test.txt", max_cost=50, count=10)
    result = json.loads((tmp_path / f"{folder.name}.json").read_text())
    rows = [result[name] for name in ("sidevocab", "Resize, piece mean", "peft trainable tokens")]
    assert result["unknown_tokens"][0] > result["unknown_tokens"][1] == 0
    assert len({(row["masked_terms"], row["neighbours"]["nats"][0]) for row in rows}) == 1
    assert len({str(row["neighbours"]) for row in rows}) == 3
    assert len({str(row["ordinary"]) for row in rows}) == 3
    assert 0 < rows[0]["neighbours_of_unknown"]["masked"] <= rows[0]["neighbours"]["masked"]


def test_entities_survive_tagging_unless_a_token_crosses_their_edge():
    offsets = [(0, 0), (0, 2), (3, 8), (9, 12), (13, 20), (0, 0)]
    for entities, found in [({(3, 12), (13, 20)},) * 2, ({(3, 10)}, {(3, 12)}), (set(), set())]:
        assert fine_tuning.entities_of(offsets, fine_tuning.tag(offsets, entities)) == found


def test_ner_is_learned_with_and_without_a_pack(encoder, tmp_path, capsys):
    rng = random.Random(0)
    for name in ["train.jsonl", "test.jsonl"]:
        texts = [" ".join(rng.choices(["we", "saw", "the", "apixaban"], k=4)) for _ in range(64)]
        records = [
            {"text": text, "entities": [{"start": m.start(), "end": m.end()} for m in drugs]}
            for text in texts
            for drugs in [re.finditer("apixaban", text)]
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    pack = sidevocab.Pack.from_terms(*load_base(str(encoder)), ["apixaban"])
    pack.save_pretrained(tmp_path / "pack")
    fine_tuning.main(
        str(tmp_path / "pack"), tmp_path, seeds=1, epochs=15, rate=5e-3, model=str(encoder)
    )
    base, packed, added, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert added["tokens"] == packed["tokens"]
    assert packed["tokens"] < base["tokens"] and packed["score"] > 90 and base["score"] > 0


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_glossary_benchmarks_run(folder, encoder, tmp_path, capsys):
    (terms := tmp_path / "terms.obo").write_text(
        '[Term]\nname: apixaban\ndef: "One day." [url]\nsynonym: "saw" EXACT []\n\n'
        '[Term]\nname: atrial fibrillation\ndef: "Not a day." []\n\n[Term]\nname: undefined\n'
    )
    (text := [tmp_path / "text.txt"])[0].write_text("\n".join(domain_documents()), "utf-8")
    initializers.main(str(encoder), terms, text, ["zeros", "similar"], ["zeros"], tokens=1000)
    sizes, zeros, similar = printed(capsys)
    assert sizes["terms"] == 2 and similar["used"] == "similar (1), weighted_pieces (1)"
    assert zeros["zeros"].keys() == {"untrained", "trained"}
    assert zeros["zeros"]["untrained"] != similar["similar"]["untrained"]

    no_corpus.main(str(folder / "base"), terms, text, tokens=1000, count=5)
    _, mean, built = printed(capsys)
    assert mean["piece mean"]["tokens_saved"] == built["no corpus"]["tokens_saved"] > 10

    dictionaries.size(str(encoder), terms, most=8)
    compact, *others = printed(capsys)
    assert compact["trained_mb"] < min(row["trained_mb"] for row in others)
    assert all(row["trained_mb"] > row["untrained_mb"] for row in others)


def test_the_serving_benchmarks_run(folder, tmp_path, capsys):
    base, test = str(folder / "base"), folder / "test.txt"
    packs = {str(tmp_path / "a"): ["apixaban"], str(tmp_path / "b"): ["atrial fibrillation"]}
    for name, terms in packs.items():
        sidevocab.Pack.from_terms(*load_base(base), terms).save_pretrained(name)
    serving.stack(list(packs), [test, test], count=4, model=base)
    alone, stacked, *_ = printed(capsys)
    assert 0 < alone["alone"]["tokens_saved"] < stacked["stacked"]["tokens_saved"]


def test_every_drafting_method_writes_the_bases_greedy_text(folder, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(drafting, "_PROMPT_TOKENS", 20)
    base = str(folder / "base")
    options = {"temperature": 0, "count": 2, "tokens": 24, "model": base, "assistant": base}
    peers = {"untrained": True, "kernels": True, "lookup": [3], "recycling": [8]}
    drafting.main(str(folder / "pack"), folder / "test.txt", **peers, **options)
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    steps = {row["method"]: row["tokens_a_step"] for row in rows}
    assert len(steps) == 7 and steps["kernels"] == 1 < steps["recycling, 8"] < steps["assistant"]
    assert {row["same_texts"] for row in rows} == {2} and rows[0]["tokens_a_step"] == 1


def test_a_snippet_is_labelled_by_its_section_and_holds_no_heading(tmp_path):
    (tmp_path / "train.txt").write_text(
        f"草釋名短集解{'甲' * 30}氣味{'乙' * 30}附方{'丙' * 24}", "utf-8"
    )
    assert list(fine_tuning.read_snippets(tmp_path / "train.txt")) == [
        ("甲" * 24, 1),
        ("丙" * 24, 4),
    ]


def test_a_short_soak_of_the_server_loses_nothing(folder, capsys):
    with pytest.raises(typer.Exit) as end:
        server.soak([folder / "pack"], [folder / "test.txt"], 150, 4, str(folder / "base"))
    (result,) = printed(capsys)
    assert not end.value.exit_code
    assert result["outcomes"].keys() == {"answered", "left", "refused", "swapped"}


def test_the_meanings_benchmark_pastes_and_fills_masks(tmp_path, capsys):
    tokenizer = masked_tokenizer()
    save_base(tiny_bert(tokenizer), tokenizer, tmp_path / "base")
    (tmp_path / "glossary.csv").write_text("term,definition\nCAN,one day\nQRB,we saw it\n")
    (tmp_path / "text.txt").write_text("we saw that it was not one day\n")
    terms = sidevocab.read_terms(tmp_path / "glossary.csv")
    assert meanings.paste(["a CAN can QRB"], terms, "{} ({})") == [
        "a CAN (one day) can QRB (we saw it)"
    ]
    meanings.main(["fill", f"{tmp_path}/base", str(tmp_path), "--ordinary", f"{tmp_path}/text.txt"])
    assert len(re.findall(r"\d%", capsys.readouterr().out)) == 5
