"""Switching, stacking, and packs for one request."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import FORMAT_1, masked_tokenizer, tiny_model, with_bias
from transformers import AutoModelForMaskedLM, pipeline

import sidevocab
from sidevocab import Pack, SideVocabError, Term

TERMS = {
    "drugs": ["apixaban", "one day", "warfarin"],
    "hearts": ["atrial fibrillation", "apixaban", "one day with"],
    "legal": ["estoppel", "habeas corpus"],
}
PROMPTS = ["we saw apixaban", "one day with atrial fibrillation for the", "estoppel", "they had"]
STACKS = ["drugs", ("hearts", "drugs"), "legal", None]
GREEDY = {"max_new_tokens": 5, "do_sample": False}
TRAINING = Pack.from_pretrained(FORMAT_1 / "smollm_pack").manifest.training


def steered(pack):
    """As if it were built, and with terms that the model writes about as often as not."""
    training = TRAINING.model_copy(update={"settings": sidevocab.BuildConfig(merge_terms=True)})
    version = pack.versions[0].model_copy(update={"training": training})
    manifest = pack.manifest.model_copy(update={"versions": (version,)})
    return with_bias(Pack(manifest, pack.parts), 14.5)


@pytest.fixture(params=[None])
def vocab(request, model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer, capacity=request.param)
    for name, terms in TERMS.items():
        vocab.load(steered(Pack.from_terms(model, tokenizer, terms)), name)
    return vocab


def alone(vocab, prompt, stack, **options):
    with vocab.using(*([stack] if isinstance(stack, str) else stack or ())):
        ids = vocab.model.generate(**vocab.tokenizer(prompt, return_tensors="pt"), **options)
        return vocab.tokenizer.decode(ids[0], skip_special_tokens=True).removeprefix(prompt)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"bad_words_ids": [[67]]}])
def test_each_row_gives_what_it_gives_alone(vocab, options):
    options = GREEDY | options
    expected = [alone(vocab, *row, **options) for row in zip(PROMPTS, STACKS, strict=True)]
    assert vocab.generate(PROMPTS, packs=STACKS, **options) == expected
    assert vocab.generate(PROMPTS[1], packs=STACKS[1], **options) == expected[1]
    assert vocab.generate(PROMPTS, **options) == vocab.generate(PROMPTS, "legal", **options)
    assert vocab.active == ("legal",)
    assert len({alone(vocab, PROMPTS[3], stack, **options) for stack in STACKS}) > 2


def test_a_request_masks_each_row_of_a_plain_pass(vocab):
    with vocab.request(PROMPTS, packs=STACKS) as inputs:
        odds = vocab.model(**inputs).logits[:, -1].softmax(-1)
    written = [[name for name in TERMS if row[vocab.ids(name)].any()] for row in odds]
    assert written == [["drugs"], ["drugs", "hearts"], ["legal"], []]


def test_a_shared_term_belongs_to_the_first_pack_and_the_longest_match_wins(vocab):
    for first, second in [("drugs", "hearts"), ("hearts", "drugs")]:
        vocab.use(first, second)
        shared, longest = ids = vocab.tokenizer.encode("apixaban one day with")
        assert shared in vocab.ids(first) and longest in vocab.ids("hearts")
        (twin,) = vocab.tokenizer_for(second).encode("apixaban")
        odds = vocab.model(torch.tensor([ids])).logits[0, -1].softmax(-1)
        assert odds[shared] > 0 and odds[twin] == 0


def test_a_block_restores_the_packs_after_an_error_and_a_pipeline_follows(vocab):
    generator = pipeline("text-generation", model=vocab.model, tokenizer=vocab.tokenizer)
    expected = alone(vocab, "they had", "drugs", **GREEDY)
    with pytest.raises(KeyError), vocab.using("drugs"):
        assert generator("they had", **GREEDY)[0]["generated_text"] == f"they had{expected}"
        raise KeyError
    assert vocab.active == ("legal",)


def test_expanded_ids_are_the_base_tokenizers(vocab, tokenizer):
    ids = vocab.tokenizer_for(*TERMS)(PROMPTS, padding=True, return_tensors="pt").input_ids
    assert vocab.expand(ids[1]) == vocab.expand(ids)[1]
    assert [[i for i in row if i != 2] for row in vocab.expand(ids)] == tokenizer(PROMPTS).input_ids

    tokenizer = masked_tokenizer()
    other = sidevocab.wrap(tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM), tokenizer)
    other.load(Pack.from_terms(other.model, tokenizer, ["心肌", Term("xq", control=True)]))
    assert other.expand(other.tokenizer.encode("心肌 xq")) == tokenizer.encode("心肌 xq")


@pytest.mark.parametrize("vocab", [40], indirect=True)
def test_eight_threads_keep_their_packs_while_another_loads_and_unloads(vocab, tokenizer):
    passing = with_bias(Pack.from_terms(vocab.model, tokenizer, ["we saw", "they had"]))
    calls = [(prompt, stack) for prompt in PROMPTS for stack in STACKS]
    done, cycles = threading.Event(), []

    def call(number):
        return vocab.generate(*calls[number % len(calls)], max_new_tokens=2, do_sample=False)

    def churn():
        while not done.is_set():
            vocab.unload(vocab.load(passing, "passing"))
            cycles.append(None)

    expected = list(map(call, range(len(calls))))
    with ThreadPoolExecutor(9) as pool:
        churning = pool.submit(churn)
        try:
            assert list(pool.map(call, range(1008))) == expected * 63
        finally:
            done.set()
        churning.result()
    assert len(cycles) > 3


def test_tasks_that_take_turns_keep_their_own_packs(vocab):
    def written():
        odds = vocab.model(torch.tensor([[5]])).logits[0, -1].softmax(-1)
        return [name for name in TERMS if odds[vocab.ids(name)].any()]

    async def answer(name):
        with vocab.request("we", name):
            await asyncio.sleep(0)
            return written()

    async def both():
        return await asyncio.gather(answer("drugs"), answer("hearts"))

    assert asyncio.run(both()) == [["drugs"], ["hearts"]] and written() == ["legal"]


def test_a_pack_that_goes_during_a_call_fails_that_call(vocab):
    with pytest.raises(SideVocabError, match="unloaded during"), vocab.request("we", "drugs"):
        vocab.unload("drugs")


def test_cycles_leave_the_width_and_the_tables_where_they_were(vocab, tokenizer):
    def sizes():
        width = vocab.model(torch.tensor([[5]])).logits.shape[-1]
        return width, len(vocab.tokenizer), sum(table.numel() for table in vocab.buffers())

    before, pack = sizes(), vocab.packs["drugs"]
    for _ in range(1000):
        vocab.unload(vocab.load(pack, "passing"))
    assert sizes() == before


def test_a_compiled_model_follows_switches_and_requests_without_recompiling(vocab):
    graphs, ids = [], torch.tensor([[5, 6, 7]])
    torch.compiler.reset()
    compiled = torch.compile(
        vocab.model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for names in (["drugs"], ["legal", "hearts"], []):
        vocab.use(*names)
        torch.testing.assert_close(
            compiled(ids, use_cache=False), vocab.model(ids, use_cache=False)
        )
    assert len(graphs) == 1
    with vocab.request("we", "legal"):
        assert compiled(ids, use_cache=False).logits[0, -1, vocab.ids("legal")].min() > -100


@pytest.mark.parametrize(
    ("prompts", "packs", "message"),
    [
        (PROMPTS, ["drugs"], "each of the 4"),
        ("we", "tax", "No pack named"),
        ([7], None, "A prompt"),
    ],
)
def test_a_bad_request_is_explained(vocab, prompts, packs, message):
    with pytest.raises(SideVocabError, match=message):
        vocab.generate(prompts, packs)


def written_by(vocab, model):
    odds = model(torch.tensor([[5]]), use_cache=False).logits[0, -1].softmax(-1)
    return [name for name in TERMS if odds[vocab.ids(name)].any()]


def seen_by_caller(vocab):
    ids = vocab.tokenizer.encode("apixaban estoppel")
    encoded = [name for name in TERMS if set(ids) & set(vocab.ids(name))]
    assert encoded == written_by(vocab, vocab.model) == list(vocab.active)
    return encoded


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_blocks_in_two_threads_keep_their_own_packs(vocab, first_to_end):
    names = ["drugs", "hearts"]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads, blocks = [first, second], [vocab.using(name) for name in names]
        for thread, block in zip(threads, blocks, strict=True):
            thread.submit(block.__enter__).result()
        vocab.use("legal")
        assert seen_by_caller(vocab) == ["legal"]
        for index in (first_to_end, 1 - first_to_end):
            assert threads[index].submit(seen_by_caller, vocab).result() == [names[index]]
            threads[index].submit(blocks[index].__exit__, None, None, None).result()
        for thread in threads:
            assert thread.submit(seen_by_caller, vocab).result() == ["legal"]


def test_overlapping_blocks_in_two_tasks_keep_their_own_packs(vocab):
    async def answer(name):
        with vocab.using(name):
            await asyncio.sleep(0)
            return seen_by_caller(vocab)

    async def both():
        return await asyncio.gather(answer("drugs"), answer("hearts"))

    assert asyncio.run(both()) == [["drugs"], ["hearts"]] and seen_by_caller(vocab) == ["legal"]


def test_a_block_covers_a_thread_that_it_starts_and_switches_made_inside_it(vocab):
    with vocab.using("drugs"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen_by_caller, vocab).result() == ["drugs"]
        vocab.use("hearts")
        with vocab.using():
            assert seen_by_caller(vocab) == []
        assert seen_by_caller(vocab) == ["hearts"]
    assert seen_by_caller(vocab) == ["legal"]


def test_a_compiled_model_follows_each_task_across_an_await(vocab):
    torch.compiler.reset()
    compiled = torch.compile(vocab.model, fullgraph=True, backend="aot_eager")

    async def answer(name):
        with vocab.request("we", name):
            await asyncio.sleep(0)
            in_loop = written_by(vocab, compiled)
            return in_loop, await asyncio.to_thread(written_by, vocab, compiled)

    async def without_a_request():
        return written_by(vocab, compiled)

    async def together():
        return await asyncio.gather(answer("drugs"), answer("hearts"), without_a_request())

    assert asyncio.run(together()) == [(["drugs"],) * 2, (["hearts"],) * 2, ["legal"]]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"bad_words_ids": [[67]]}])
def test_a_call_keeps_its_width_while_packs_come_and_go_without_a_capacity(vocab, options):
    pack = vocab.packs["legal"]
    changes = [
        lambda: vocab.load(pack, "more"),
        lambda: vocab.unload("more"),
        lambda: vocab.unload("legal"),
    ]

    def change_packs(input_ids, scores):
        if changes:
            changes.pop(0)()
        return scores

    call = PROMPTS[:2], ["drugs", "hearts"]
    expected = vocab.generate(*call, **GREEDY, **options)
    assert vocab.generate(*call, **GREEDY, **options, logits_processor=[change_packs]) == expected
    assert not changes


def test_a_loss_after_a_change_of_width_is_explained(vocab):
    with pytest.raises(SideVocabError, match="capacity=N"), vocab.request("we saw") as inputs:
        vocab.load(vocab.packs["legal"], "more")
        vocab.model(**inputs, labels=inputs.input_ids)
