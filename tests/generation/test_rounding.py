"""A drafted call is repeatable in every dtype, and differs from the base's only by rounding."""

import copy
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from drafts import always_drafting, exact_pack, pass_widths, peaked_model
from models import JARGON, domain_documents

import sidevocab
from sidevocab import Pack
from sidevocab.generation import verifier
from sidevocab.generation.planner import multiplies_row_by_row

PROMPTS = [text[:60] for text in domain_documents(6, seed=5)]
DTYPES = torch.float32, torch.bfloat16, torch.float16
OPTIONS = {"max_new_tokens": 40, "min_new_tokens": 40}
OPTIONS |= {"return_dict_in_generate": True, "output_logits": True}


def drafting_copy(model, tokenizer, dtype):
    twin = copy.deepcopy(model)
    sidevocab.wrap(twin, tokenizer).load(exact_pack())
    return twin.to(dtype)


def logits_of(model, tokenizer, prompt, **options):
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), **OPTIONS, **options)
    return torch.cat(output.logits)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_call_depends_on_no_clock_and_no_earlier_call(tokenizer, dtype, do_sample, monkeypatch):
    base = peaked_model("llama", tokenizer)
    first, second = (drafting_copy(base, tokenizer, dtype) for _ in range(2))

    def run(model):
        torch.manual_seed(0)
        with pass_widths(model) as widths:
            return widths, logits_of(model, tokenizer, PROMPTS[0], do_sample=do_sample).tolist()

    widths, logits = run(first)
    assert max(widths[1:]) > 1
    ticks = itertools.accumulate(iter(lambda: random.expovariate(1) ** 4, None))
    for clock in "perf_counter", "monotonic", "process_time":
        monkeypatch.setattr(time, clock, ticks.__next__)
    logits_of(second, tokenizer, PROMPTS[1])
    assert run(second) == run(first) == (widths, logits)


def test_a_call_rounds_alike_beside_other_threads(tokenizer):
    model = drafting_copy(peaked_model("llama", tokenizer), tokenizer, torch.float32)

    def run(prompt):
        return logits_of(model, tokenizer, prompt).tolist()

    with always_drafting(), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, PROMPTS)) == list(map(run, PROMPTS))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dtype", DTYPES)
def test_greedy_text_leaves_the_bases_only_at_a_tie(tokenizer, dtype, monkeypatch):
    monkeypatch.setattr(verifier, "multiplies_row_by_row", lambda model: False)
    base = peaked_model("llama", tokenizer)
    model, base = drafting_copy(base, tokenizer, dtype), base.to(dtype)
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        with always_drafting():
            ours = model.generate(**inputs, **OPTIONS).sequences[0]
        # The base reads our text a token at a time, so that every choice is judged.
        start = inputs.input_ids.shape[1]
        forced = {"prefix_allowed_tokens_fn": lambda _, ids, ours=ours: [int(ours[len(ids)])]}
        logits = logits_of(base, tokenizer, prompt, **forced)
        logits[:, tokenizer.eos_token_id] = logits.min()
        gaps = logits.amax(1) - logits.gather(1, ours[start:, None])[:, 0]
        assert (gaps <= 4 * torch.finfo(dtype).eps * logits.abs().amax(1)).all()


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_logits_are_the_bases_where_each_row_is_multiplied_alone(tokenizer, dtype, model_type):
    model = peaked_model(model_type, tokenizer, num_key_value_heads=1).to(dtype)
    if not multiplies_row_by_row(model):
        pytest.skip("This processor has a matrix kernel for the dtype.")
    expected = [logits_of(model, tokenizer, prompt) for prompt in PROMPTS[:3]]
    sidevocab.wrap(model, tokenizer).load(Pack.from_terms(model, tokenizer, JARGON), exact=True)
    with always_drafting(), pass_widths(model) as widths:
        for prompt, logits in zip(PROMPTS, expected, strict=False):
            assert torch.equal(logits_of(model, tokenizer, prompt), logits)
    assert {2, 3} & set(widths)
