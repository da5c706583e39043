"""A row of a continuous batch gets what it gets alone."""

import copy
import random

import pytest
import torch
from drafted_architectures import check_batching
from drafts import always_drafting, built_pack, exact_pack, pass_widths, peaked_model
from models import JARGON, domain_documents, with_bias
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.errors import UnknownIdError
from sidevocab.generation import batching
from sidevocab.generation.batching import ContinuousBatch, GenerationJob, OneAtATime, worker_for

TEXTS = [text[: 15 + 30 * index] for index, text in enumerate(domain_documents(8, seed=3))]
STACKS = [(), ("built",), ("exact",), ("listed",), ("listed", "built")]


@pytest.fixture
def vocab(tokenizer):
    model = peaked_model("llama", tokenizer)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, JARGON), 14), "listed")
    vocab.load(exact_pack(), "exact")
    vocab.load(with_bias(built_pack(), 4), "built")
    return vocab


def job_for(vocab, text, stack, processors=None, seed=None, **options):
    config, _ = vocab.model._prepare_generation_config(None, **options)
    prompt = vocab.tokenizer_for(*stack).encode(text)
    return GenerationJob(prompt, vocab.registry.select(stack), config, processors, seed)


def alone(vocab, prompt, stack, **options):
    with vocab.using(*stack):
        ids = torch.tensor([prompt])
        output = vocab.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


def run(worker, *jobs):
    for job in jobs:
        worker.add(job)
    while len(worker):
        worker.step()


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_come_and_go_get_their_own_greedy_text(vocab, seed, monkeypatch):
    monkeypatch.setattr(batching, "_CPU_PROMPT_TOKENS", 40)
    rng, batch, jobs = random.Random(seed), ContinuousBatch(vocab.registry), []
    with always_drafting(width=[1, 4][seed % 2]):
        for text in rng.sample(TEXTS, len(TEXTS)):
            stack = STACKS[len(jobs) % len(STACKS)]
            jobs.append(job_for(vocab, text, stack, max_new_tokens=rng.randint(1, 40)))
            batch.add(jobs[-1])
            for _ in range(rng.randrange(6)):
                batch.step()
        run(batch)
    for job in jobs:
        options = {"max_new_tokens": job.config.max_new_tokens}
        assert job.error is None
        assert job.tokens == alone(vocab, job.prompt, job.selection.packs, **options)
    assert any(token >= vocab.router.side_start for job in jobs for token in job.tokens)


def test_a_seed_gives_one_text_in_any_company(vocab):
    def sample(seed):
        return job_for(vocab, TEXTS[1], ["built"], seed=seed, do_sample=True, max_new_tokens=20)

    lone, accompanied, other = sample(1), sample(1), sample(2)
    run(ContinuousBatch(vocab.registry), lone)
    with always_drafting():
        run(ContinuousBatch(vocab.registry), other, accompanied)
    assert lone.tokens == accompanied.tokens != other.tokens


def test_a_seed_gives_one_text_wherever_the_packs_ids_lie(vocab):
    def sample():
        job = job_for(vocab, TEXTS[1], ["built"], seed=1, do_sample=True, max_new_tokens=30)
        run(ContinuousBatch(vocab.registry), job)
        assert max(job.tokens) >= vocab.router.side_start
        return vocab.tokenizer.decode(job.tokens)

    first = sample()
    vocab.unload("listed")
    vocab.unload("built")
    vocab.load(with_bias(built_pack(), 4), "built")
    assert sample() == first


def test_a_lone_jobs_passes_do_not_depend_on_earlier_jobs(vocab):
    batch, seen = ContinuousBatch(vocab.registry), []
    with pass_widths(vocab.model) as widths:
        for _ in range(3):  # In the first, one plain step tries the hooks that count the passes.
            widths.clear()
            run(batch, job_for(vocab, TEXTS[1], ["exact"], max_new_tokens=30))
            seen.append(widths[1:])
    assert seen[1] == seen[2] and max(seen[1]) > 1


def test_the_cache_follows_the_tokens_that_are_held(tokenizer):
    model = peaked_model("llama", tokenizer, max_position_embeddings=4096)
    vocab = sidevocab.wrap(model, tokenizer)
    options = {"max_new_tokens": 20, "min_new_tokens": 20}
    long, *short = (job_for(vocab, text, [], **options) for text in ["x" * 2000, *TEXTS[:2] * 7])
    batch = ContinuousBatch(vocab.registry)

    def slots_after(steps):
        for _ in range(steps):
            batch.step()
        return len(batch._verifier._layers[0].keys)

    for job in long, *short:
        batch.add(job)
    assert slots_after(7) < 1.5 * sum(len(job.prompt) + 20 for job in [long, *short])
    assert all(job.tokens for job in short)
    long.is_stopped = True
    assert slots_after(1) < 1000
    run(batch)
    for job in short[:2]:
        assert job.tokens == alone(vocab, job.prompt, [], **options)


def test_a_first_job_is_read_before_the_later_ones_of_another_request(vocab, monkeypatch):
    monkeypatch.setattr(batching, "_CPU_PROMPT_TOKENS", 40)
    batch = ContinuousBatch(vocab.registry)
    later, first = (job_for(vocab, text, [], max_new_tokens=5) for text in (TEXTS[7], TEXTS[0]))
    later.rank = 1
    batch.add(later)
    batch.step()
    batch.add(first)
    batch.step()
    assert first.tokens and not later.tokens
    run(batch)
    assert later.tokens == alone(vocab, later.prompt, [], max_new_tokens=5)


def test_a_job_that_fails_or_is_stopped_leaves_the_rest_alone(vocab):
    def fail_later(ids, scores):
        if len(failing.tokens) == 3:
            raise ValueError("no")
        return scores

    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    failing = job_for(vocab, TEXTS[0], [], LogitsProcessorList([fail_later]), **options)
    stopped, unknown, good = (job_for(vocab, text, ["built"], **options) for text in TEXTS[:3])
    unknown.prompt = [10**6]
    batch = ContinuousBatch(vocab.registry)
    for job in failing, stopped, unknown, good:
        batch.add(job)
    batch.step()
    stopped.is_stopped = True
    run(batch)
    assert isinstance(failing.error, ValueError)
    assert isinstance(unknown.error, UnknownIdError)
    assert (len(stopped.tokens), stopped.error) == (2, None)
    assert good.tokens == alone(vocab, good.prompt, ["built"], **options)


@pytest.mark.parametrize(
    "model_type", ["gpt2", "qwen3", "mistral", "gemma2", "gemma3_text", "roberta"]
)
def test_architectures_give_their_plain_logits(model_type):
    assert check_batching(model_type) == "batches"


def test_other_architectures_run_one_at_a_time(tokenizer):
    model = peaked_model("bloom", tokenizer)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, JARGON), 14), "listed", activate=False)
    worker = worker_for(vocab.registry, 100)
    jobs = [job_for(vocab, TEXTS[0], stack, max_new_tokens=8) for stack in ([], ["listed"])]
    run(worker, *jobs)
    assert isinstance(worker, OneAtATime)
    for job in jobs:
        assert job.tokens == alone(vocab, job.prompt, job.selection.packs, max_new_tokens=8)


def test_generate_batch_gives_what_generate_does(vocab):
    prompts = vocab.tokenizer(TEXTS).input_ids
    few_rows = ContinuousBatchingConfig(max_requests_per_batch=3)
    outputs = vocab.model.generate_batch(prompts, GenerationConfig(max_new_tokens=15), few_rows)
    assert list(outputs) == [f"req_{index}" for index in range(len(TEXTS))]
    for prompt, output in zip(prompts, outputs.values(), strict=True):
        assert output.is_finished() and output.error is None
        assert output.generated_tokens == alone(vocab, prompt, ["built"], max_new_tokens=15)


def test_generate_batch_gives_what_the_bases_does(tokenizer):
    base = peaked_model("llama", tokenizer)
    prompts = tokenizer(TEXTS[:1]).input_ids
    whole = base.generate(torch.tensor(prompts), max_new_tokens=60)[0, len(prompts[0]) :].tolist()
    end = max(whole, key=whole.index)
    base.generation_config.update(eos_token_id=end, max_length=25, repetition_penalty=1.5)
    model = copy.deepcopy(base)
    sidevocab.wrap(model, tokenizer).load(exact_pack())
    small = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    for config in None, GenerationConfig(max_new_tokens=70):
        ours, theirs = (m.generate_batch(prompts, config, small)["req_0"] for m in (model, base))
        assert ours.generated_tokens == theirs.generated_tokens
        assert len(ours.generated_tokens) > 25


def test_generate_batch_follows_a_request_and_makes_copies(vocab):
    stacks = [("listed",), ()]
    prompts = [vocab.tokenizer_for(*stack).encode(TEXTS[2]) for stack in stacks]
    with vocab.request([TEXTS[2]] * 2, stacks):
        outputs = vocab.model.generate_batch(prompts, max_new_tokens=9)
    expected = [alone(vocab, *row, max_new_tokens=9) for row in zip(prompts, stacks, strict=True)]
    assert [output.generated_tokens for output in outputs.values()] == expected

    config = GenerationConfig(do_sample=True, num_return_sequences=3, max_new_tokens=9)
    copies = vocab.model.generate_batch(prompts[1:], config)
    assert len({tuple(output.generated_tokens) for output in copies.values()}) == 3


def test_a_manager_that_would_withhold_the_history_is_refused(vocab):
    with pytest.raises(SideVocabError, match="generate_batch"):
        vocab.logits_processors(GenerationConfig())(torch.tensor([5]), torch.zeros(1, 2000))


def test_generate_batch_runs_a_pack_that_is_being_trained(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, JARGON), is_trainable=True)
    prompt = vocab.tokenizer.encode(TEXTS[3])
    (output,) = model.generate_batch([prompt], max_new_tokens=6).values()
    assert output.generated_tokens == alone(vocab, prompt, ["default"], max_new_tokens=6)
