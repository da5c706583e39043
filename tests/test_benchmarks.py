"""The benchmarks run from end to end on a tiny base, and their measures are the right ones."""

import asyncio
import itertools
import json
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import architectures
import baselines
import drafting
import httpx2
import meanings
import merged_terms
import openai
import peers
import pytest
import serving
import shrinking
import torch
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
from transformers import AutoModelForSequenceClassification

import sidevocab


@pytest.fixture(autouse=True)
def steady_clocks(monkeypatch):
    """Baselines train by the clock, and what they reach must not depend on the machine."""
    for module, tick in ((peers, 2), (baselines, 0.04)):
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


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("encoder"), masked_tokenizer()
    save_base(tiny_bert(tokenizer, pad_token_id=0, max_position_embeddings=512), tokenizer, folder)
    return folder


@pytest.fixture
def task(model, tokenizer):
    pack = sidevocab.Pack.from_terms(model, tokenizer, ["one day", "apixaban"])
    return baselines.Task.of(model, tokenizer, pack, domain_documents(10))


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def by_method(capsys):
    return {row["method"]: row for row in printed(capsys) if "method" in row}


def test_meanings_are_pasted_for_whole_words_in_their_letter_case():
    terms = [sidevocab.Term("CAN", definition="a bus"), sidevocab.Term("drovel", definition="mud")]
    assert meanings.paste(["Drovel, a CAN can SCAN drovels"], terms, "{term} ({meaning})") == [
        "Drovel (mud), a CAN (a bus) can SCAN drovels (mud)"
    ]


def test_search_and_reranking_score_an_untrained_pack_as_pasting(tmp_path, capsys):
    tokenizer, words = masked_tokenizer(), "the of and to in was with for on we saw that".split()
    ranker = tiny_model("bert", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1)
    save_base(ranker, tokenizer, tmp_path / "ranker")
    save_base(ranker.bert, tokenizer, tmp_path / "encoder")
    (tmp_path / "documents.txt").write_text("\n".join(f"{word} day" for word in words))
    (tmp_path / "glossary.csv").write_text("term,definition\nQRB,the day\nCAN,of day\n")
    queries = [{"query": "QRB", "relevant": [0]}, {"query": "CAN", "relevant": [1]}]
    (tmp_path / "queries.jsonl").write_text("\n".join(map(json.dumps, queries)))

    meanings.search(str(tmp_path / "encoder"), tmp_path)
    rows = by_method(capsys)
    assert list(rows) == ["plain", "pasted", "init", "build", "add_tokens"]
    assert rows["plain"]["right"] < rows["pasted"]["right"] == rows["init"]["right"] == 100

    meanings.rerank(str(tmp_path / "ranker"), tmp_path)
    rows = by_method(capsys)
    assert rows["pasted"]["right"] == rows["init"]["right"] and rows["init"]["ids_a_term"] == 2


def test_answers_are_matched_against_their_patterns(folder, tmp_path, capsys):
    (tmp_path / "glossary.csv").write_text("term,definition\nQRB,one day\n")
    items = [{"question": "QRB?", "answer": answer} for answer in ("", "no such reply")]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, items)))
    meanings.answers(str(folder / "base"), tmp_path)
    assert [row["right"] for row in by_method(capsys).values()] == [50] * 4


def test_a_pack_is_scored_on_a_fine_tune_of_its_base(encoder, tmp_path, capsys):
    tokenizer, sizes = masked_tokenizer(), {"pad_token_id": 0, "max_position_embeddings": 512}
    tuned = tiny_model("bert", tokenizer, seed=1, auto=AutoModelForSequenceClassification, **sizes)
    save_base(tuned, tokenizer, tmp_path)
    meanings.classify(str(encoder), str(tmp_path))
    rows = by_method(capsys)
    assert len(rows) == 4 and rows["pasted"]["right"] == rows["init"]["right"]


def test_every_drafting_method_writes_the_bases_greedy_text(folder, capsys, monkeypatch):
    monkeypatch.setattr(drafting, "_PROMPT_TOKENS", 20)
    base = str(folder / "base")
    options = {"temperature": 0, "count": 2, "tokens": 24, "model": base, "assistant": base}
    others = {"untrained": True, "kernels": True, "lookup": [3], "recycling": [8]}
    drafting.main(str(folder / "pack"), folder / "test.txt", **others, **options)
    rows = printed(capsys)
    steps = {row["method"]: row["tokens_a_step"] for row in rows}
    assert len(steps) == 7 and steps["kernels"] == 1 < steps["recycling, 8"] < steps["assistant"]
    assert {row["same_texts"] for row in rows} == {2} and rows[0]["tokens_a_step"] == 1


def test_the_cost_is_measured_on_short_and_long_passages(
    folder, model, tokenizer, tmp_path, capsys
):
    base = str(folder / "base")
    merged_terms.cost(str(folder / "pack"), folder / "test.txt", 8, base)
    short, long = printed(capsys)
    assert min(short["tokens_saved"], long["tokens_saved"]) > 40 and short["cost"] != long["cost"]

    options = QUICK | {"read_only": True, "max_cost": 50, "progress": False}
    sidevocab.build(model, tokenizer, domain_documents(40), **options).save_pretrained(tmp_path)
    merged_terms.cost(str(tmp_path), folder / "test.txt", 8, base)
    assert [row["tokens_saved"] > 0 for row in printed(capsys)] == [True, True]


def test_the_tasks_take_their_answers_from_the_documents(model, tokenizer):
    text = "We saw atrial fibrillation. It was not one day. They had apixaban for it."
    (question,), (summary,) = merged_terms.questions([text]), merged_terms.summaries([text])
    assert question.answer == "atrial fibrillation" and question.request.endswith("We saw ____.")
    assert f"{summary.document} {summary.answer}" == text
    assert merged_terms.rouge_1("They had it.", summary.answer) == 0.75

    tokenizer.chat_template = "{{ messages[0].content }}"
    vocab, seen = sidevocab.wrap(model, tokenizer), []
    vocab.load(sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"]), "pack", drafting=False)
    model.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    figures = merged_terms.score_task(vocab, [question], lambda reply, answer: 0.5)
    whole, merged, cut = (length for length in seen if length > 1)
    assert whole > merged == cut and figures["cut"] == {"score": 50, "gap": [0, 0]}


def test_the_speed_benchmark_compares_the_same_text(folder, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(merged_terms, "_TERM_COUNTS", [20])
    monkeypatch.setattr(merged_terms, "_SIDE_IDS", 10)
    (tmp_path / "test.txt").write_text(domain_documents(1)[0], encoding="utf-8")
    merged_terms.speed(str(folder / "pack"), tmp_path / "test.txt", str(folder / "base"))
    prefill, generation, step, encoding = printed(capsys)
    assert min(prefill["prefill"]["token_ratio"], generation["generation"]["token_ratio"]) > 1
    assert step["side_ids"] >= 10 and encoding["terms"] == 20


def test_the_untrained_baselines_weigh_the_subwords_as_published(task):
    term = task.tokenizer.encode(" one day")[0]
    one, day = task.base.get_input_embeddings().weight[task.vocab.expand([term])]
    torch.testing.assert_close(
        baselines.subword_mean(task).model.embed_tokens.weight[term], (one + day) / 2
    )
    leaning = baselines.adaptivocab(task).model.embed_tokens.weight[term]
    torch.testing.assert_close(leaning, (one + day * torch.e**2) / (1 + torch.e**2))


@pytest.mark.parametrize("name", baselines.TRAINED)
def test_a_trained_baseline_improves_the_new_embeddings_alone(task, name):
    start, trained = baselines.subword_mean(task), baselines.TRAINED[name](task, 0.05, seconds=2)
    before, after = (
        sum(TextScores.of(m, task.tokenizer, task.documents, 5).sample_bits)
        for m in (start, trained)
    )
    assert after < before
    for old, new in zip(start.parameters(), trained.parameters(), strict=True):
        assert torch.equal(old[: task.new_ids.start], new[: task.new_ids.start])


@pytest.mark.parametrize("name", baselines.TRAINED)
def test_a_tied_base_stays_tied_and_its_new_embeddings_move(task, tokenizer, name):
    task = replace(task, base=tiny_model("llama", tokenizer, tie_word_embeddings=True))
    trained = baselines.TRAINED[name](task, 0.05, seconds=0.5)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert not torch.equal(trained.lm_head.weight, baselines.subword_mean(task).lm_head.weight)


def test_the_causal_peers_get_the_same_terms(folder, capsys):
    peers.causal(str(folder / "pack"), folder, seconds=1, count=6, model=str(folder / "base"))
    rows = by_method(capsys)
    assert "recalled" in rows.pop("base")
    assert len({row["cost"] for row in rows.values()}) == len(rows) == 6
    add_tokens = rows.pop("add_tokens, single words")
    (saved,) = {row["tokens_saved"] for row in rows.values()}
    assert add_tokens["tokens_saved"] < saved


def test_the_masked_peers_are_scored_on_the_same_masks(folder, encoder, capsys):
    peers.masked(str(encoder), folder, folder / "test.txt", 5000, max_cost=50, count=10)
    rows = by_method(capsys).values()
    ((terms, neighbours),) = {(row["masked_terms"], row["masked_neighbours"]) for row in rows}
    assert terms and neighbours
    assert len({str(row["interval"]) for row in rows}) == 3
    assert len({str(row["ordinary"]) for row in rows}) == 3


def test_clients_get_the_same_text_together_and_alone(folder, capsys):
    options = {"clients": 2, "rounds": 1, "tokens": 32, "peer": False}
    serving.main(folder / "pack", folder / "test.txt", model=str(folder / "base"), **options)
    *rates, texts = printed(capsys)
    assert [row["server"] for row in rates] == ["packs", "base", "packs, one client"]
    assert texts == {"dtype": "float32", "same_text_alone": 2}


def test_the_server_loses_nothing_among_swaps_disconnects_and_bad_requests(folder):
    rng, tokens, prompts = random.Random(0), 4, [text[:100] for text in domain_documents(24)]
    requests = list(map(serving.Request, itertools.cycle("0123"), prompts))
    kinds = rng.choices(["answered", "left", "refused", "swapped"], [75, 10, 10, 5], k=150)

    async def send(client, places, kind, request):
        async with places:
            if kind == "swapped":
                await client.put(f"/models/{request.model}", cast_to=object)
            elif kind == "left":
                options = {"max_tokens": 20 * tokens, "stream": True}
                async with await client.completions.create(
                    **request._asdict(), **options
                ) as stream:
                    await anext(stream)
            elif kind == "refused":
                with pytest.raises(openai.BadRequestError):
                    await serving.complete(client, request, rng.choice([0, 10**6]))
            else:
                reply = await serving.complete(client, request, tokens)
                assert reply.choices[0].text == alone[request].choices[0].text

    async def send_all(server):
        places = asyncio.Semaphore(16)
        async with server.client() as client:
            await asyncio.gather(*(send(client, places, k, rng.choice(requests)) for k in kinds))

    with serving.serving_copies(folder / "pack", 4, str(folder / "base")) as server:
        replies = asyncio.run(serving.send(server, [requests], tokens))
        alone = dict(zip(requests, replies, strict=True))
        asyncio.run(send_all(server))
        time.sleep(1)  # A client that left is dropped before the next pass.
        assert not httpx2.get(f"{server.url}/health").json()["running"]
    assert len(set(kinds)) == 4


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
