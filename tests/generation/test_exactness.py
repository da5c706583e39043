"""Drafting changes nothing but the time."""

import copy
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from drafted_architectures import drafts_of
from drafts import always_drafting, built_pack, exact_pack, pass_widths, peaked_model
from models import JARGON, QUICK, domain_documents, with_bias
from transformers import DynamicCache, TextIteratorStreamer, pipeline

import sidevocab
from sidevocab import Pack
from sidevocab.generation import runner, speculative
from sidevocab.generation.drafts import Successors, TreeBuilder
from sidevocab.generation.prompts import Continuation

PROMPTS = [text[: 40 + 25 * index] for index, text in enumerate(domain_documents(4, seed=3))]
LONG = {"max_new_tokens": 40, "min_new_tokens": 40}


@pytest.fixture
def model(tokenizer):
    return peaked_model("llama", tokenizer)


@pytest.fixture
def plain(model):
    return copy.deepcopy(model)


@pytest.fixture
def vocab(model, plain, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(exact_pack())
    with always_drafting():
        yield vocab


@pytest.fixture
def inputs(tokenizer):
    return tokenizer(PROMPTS[0], return_tensors="pt")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 12}),
        ("gemma2", {"sliding_window": 12}),
        ("bloom", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 8}),
        ("mixtral", {"num_local_experts": 2}),
    ],
)
def test_a_checked_draft_gives_the_logits_of_plain_steps(model_type, changes, tokenizer, inputs):
    model = peaked_model(model_type, tokenizer, **changes)
    options = LONG | {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    pack = Pack.from_terms(model, tokenizer, JARGON)
    sidevocab.wrap(model, tokenizer).load(pack, exact=True)
    with drafts_of(expected.sequences[0].tolist()), pass_widths(model) as widths:
        output = model.generate(**inputs, **options)
    assert len(widths) < 20
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=2e-4, rtol=0)
    assert output.cache.get_seq_length() == expected.cache.get_seq_length()


@pytest.mark.parametrize("kernel", [runner._transposed, runner._onednn])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[i] for i in range(3, 200, 3)]},
        {"guidance_scale": 1.5},
    ],
)
def test_greedy_text_is_the_bases(vocab, plain, inputs, options, kernel, monkeypatch):
    monkeypatch.setattr(runner, "best_kernel", lambda layers: kernel)
    with pass_widths(vocab.model) as widths:
        output = vocab.model.generate(**inputs, **LONG, **options)
    assert max(widths[1:]) > 1
    assert torch.equal(output, plain.generate(**inputs, **LONG, **options))
    assert not any("forward" in vars(module) for module in vocab.model.modules())


def test_a_trained_drafter_saves_more_passes_than_copying_does(model, tokenizer, monkeypatch):
    monkeypatch.setattr(TreeBuilder, "observe", lambda *_: None)
    untrained = Pack.from_terms(model, tokenizer, JARGON)
    vocab, passes = sidevocab.wrap(model, tokenizer), []
    for name, pack in {"copying": untrained, "trained": exact_pack()}.items():
        vocab.load(pack, name, exact=True)
        torch.manual_seed(0)
        with always_drafting(16), pass_widths(model) as widths:
            texts = [vocab.generate(prompt, do_sample=True, **LONG) for prompt in PROMPTS]
        passes.append((len(widths), texts))
    (copying, first_texts), (trained, second_texts) = passes
    assert trained < 0.95 * copying
    assert first_texts == second_texts  # A seed fixes the text, whatever is drafted.


def test_earlier_passes_of_a_call_save_later_ones_but_none_of_the_next_call(
    model, tokenizer, monkeypatch
):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, JARGON), exact=True)

    def passes():
        torch.manual_seed(0)
        with always_drafting(16), pass_widths(model) as widths:
            for prompt in PROMPTS:
                vocab.generate(prompt, do_sample=True, **LONG)
        return len(widths)

    first, second = passes(), passes()
    monkeypatch.setattr(TreeBuilder, "observe", lambda *_: None)
    assert first == second < 0.97 * passes()


@pytest.mark.parametrize("size", [5, 100, 128, 1024, 5000])
def test_successors_are_the_likeliest_tokens(size):
    logits, successors = torch.randn(2, size, generator=torch.manual_seed(size)), Successors()
    successors.add([7, 9], logits)
    ids, probabilities = successors.after([9, 3])
    count = min(8, size)
    assert ids[:count] == logits[1].topk(count).indices.tolist() and max(ids) < size
    assert sum(probabilities[:count]) == pytest.approx(1) and not any(probabilities[count:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_edited_between_calls_is_used(vocab, inputs, dtype):
    model, options = vocab.model.to(dtype), {"output_logits": True, "return_dict_in_generate": True}
    model.generate(**inputs, **LONG)
    model.model.layers[0].mlp.down_proj.weight.data[3, 5] = 500
    model.generate(**inputs, **LONG)
    model.model.layers[0].mlp.down_proj.weight.data.copy_(
        model.model.layers[0].mlp.down_proj.weight.roll(4, 1)
    )
    output = model.generate(**inputs, **LONG, **options)
    expected = model(output.sequences[:, :-1]).logits[0, -len(output.logits) :].float()
    assert (torch.cat(output.logits) - expected).norm() < 0.05 * expected.norm()
    vocab.unwrap()
    assert not set(model.modules()) & set(runner._prepacked)


@pytest.mark.skipif(not runner.has_avx512(), reason="Weights are prepacked only with AVX-512.")
def test_prepacked_weights_go_with_the_last_pack_and_a_short_command_makes_none(vocab, inputs):
    def is_prepacked():
        return vocab.model.lm_head in runner._prepacked

    Continuation(vocab, PROMPTS[0], max_new_tokens=8).stream(list)
    assert not is_prepacked()
    vocab.model.generate(**inputs, **LONG)
    vocab.load(exact_pack(), "other")
    vocab.unload("default")
    assert is_prepacked()
    vocab.unload("other")
    assert not is_prepacked()


@pytest.mark.skipif(not runner.has_avx512(), reason="Weights are prepacked only with AVX-512.")
def test_prepacked_weights_go_with_a_pack_that_has_run_in_every_way(model, tokenizer, inputs):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(built_pack(), merge_terms=True)
    gc.disable()  # Gigabytes must not wait for the collector.
    try:
        vocab.generate(PROMPTS, **LONG)
        model.generate_batch(inputs.input_ids.tolist(), max_new_tokens=8)
        assert model.lm_head in runner._prepacked
        vocab.unload("default")
        assert model.lm_head not in runner._prepacked
    finally:
        gc.enable()


def test_generation_stops_inside_a_draft_as_it_would_without(vocab, plain, tokenizer, inputs):
    start = inputs.input_ids.shape[1]
    whole = plain.generate(**inputs, **LONG)[0].tolist()
    endings = [{"eos_token_id": token} for token in whole[start + 1 : start + 9]]
    texts = filter(str.isascii, map(tokenizer.decode, whole[start + 1 :]))
    endings += [{"stop_strings": text, "tokenizer": tokenizer} for text in list(texts)[:3]]
    for options in endings:
        with drafts_of(whole):
            output = vocab.model.generate(**inputs, max_new_tokens=40, **options)
        assert torch.equal(output, plain.generate(**inputs, max_new_tokens=40, **options))


def test_no_draft_runs_past_the_last_position(tokenizer, inputs):
    length = inputs.input_ids.shape[1] + 30
    model = peaked_model("gpt2", tokenizer, max_position_embeddings=length)
    options = {
        "max_new_tokens": 60,
        "stopping_criteria": [lambda ids, _: ids.new_tensor([ids.shape[1] > length]).bool()],
    }
    expected = model.generate(**inputs, **options)
    pack = Pack.from_terms(model, tokenizer, JARGON)
    sidevocab.wrap(model, tokenizer).load(pack, exact=True)
    with always_drafting(16):
        assert torch.equal(model.generate(**inputs, **options), expected)


def test_a_streamer_and_a_pipeline_get_the_bases_text(vocab, plain, tokenizer, inputs):
    streamer = TextIteratorStreamer(tokenizer)
    with pass_widths(vocab.model) as widths:
        vocab.model.generate(**inputs, **LONG, streamer=streamer)
    assert max(widths[1:]) > 1
    assert "".join(streamer) == tokenizer.decode(plain.generate(**inputs, **LONG)[0])

    def piped(model):
        return pipeline("text-generation", model, tokenizer=tokenizer)(
            PROMPTS[1], do_sample=False, **LONG
        )

    with pass_widths(vocab.model) as widths:
        assert piped(vocab.model) == piped(plain)
    assert max(widths[1:]) > 1


def test_a_conversation_goes_on_from_the_users_cache(vocab, plain, inputs):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        first = model.generate(**inputs, **LONG, cache=cache)
        ids = torch.cat([first, inputs.input_ids[:, :5]], dim=1)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **LONG, cache=cache)

    assert torch.equal(two_turns(vocab.model), two_turns(plain))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
        {"output_hidden_states": True, "return_dict_in_generate": True},
    ],
)
def test_it_steps_aside_where_it_cant_help(vocab, plain, inputs, options, monkeypatch, caplog):
    monkeypatch.delattr(TreeBuilder, "build")
    vocab.model.generate(**inputs, **LONG, **options)
    output, expected = (m.generate(**inputs, **LONG, **options) for m in (vocab.model, plain))
    assert torch.equal(
        getattr(output, "sequences", output), getattr(expected, "sequences", expected)
    )
    assert caplog.text.count("Generating without drafts") == 1


def test_each_row_of_a_batch_drafts_with_its_own_pack(vocab, plain, tokenizer):
    merged = sidevocab.build(
        plain,
        tokenizer,
        domain_documents(),
        progress=False,
        **QUICK | {"max_cost": 1e3, "fidelity": False},
    )
    assert merged.drafter
    for name, options in {"merged": {}, "reader": {"read_only": True}}.items():
        vocab.load(with_bias(merged, 3), name, **options)
        vocab.load(with_bias(merged, 3), f"slow {name}", drafting=False, **options)
    packs = ["default", "merged", "reader", None]
    alone = [
        vocab.generate(prompt, pack, max_new_tokens=40)
        for prompt, pack in zip(PROMPTS, [None, "slow merged", "slow reader", None], strict=True)
    ]
    with pass_widths(vocab.model) as widths:
        assert vocab.generate(PROMPTS, packs, max_new_tokens=40) == alone
    assert max(widths[1:]) > 1


def test_rows_that_end_early_are_padded(vocab, plain, tokenizer):
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    ends = plain.generate(**batch, **LONG)[:, -30].tolist()[:2]
    options = {"max_new_tokens": 40, "eos_token_id": ends}
    assert torch.equal(vocab.model.generate(**batch, **options), plain.generate(**batch, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 1.5, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"encoder_repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 1},
        {"min_length": 90, "begin_suppress_tokens": list(range(3, 200))},
        {"sequence_bias": [[[i], -2.0] for i in range(3, 200)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: range(10 + 50 * row, 60 + 50 * row)},
        {"forced_eos_token_id": 5, "exponential_decay_length_penalty": (5, 1.2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_padded_batch_gets_each_rows_own_processors(vocab, plain, tokenizer, options):
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    # Padding that the model likes to write shows whether it is penalised.
    favourite = plain.generate(**batch, **LONG)[0, -40]
    batch.input_ids[batch.attention_mask == 0] = favourite
    output, expected = (
        m.generate(**batch, max_new_tokens=20, **options) for m in (vocab.model, plain)
    )
    assert torch.equal(output, expected)


def test_threads_draft_side_by_side(vocab, plain, tokenizer):
    expected = sidevocab.wrap(plain, tokenizer).generate(PROMPTS, **LONG)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: vocab.generate(text, **LONG), PROMPTS)) == expected


def test_a_sliding_window_holds_with_a_cache_that_does_not_show_it(tokenizer, inputs):
    model = peaked_model("mistral", tokenizer, sliding_window=8)
    options = LONG | {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    sidevocab.wrap(model, tokenizer).load(Pack.from_terms(model, tokenizer, JARGON), exact=True)
    with drafts_of(expected.sequences[0].tolist()):
        output = model.generate(**inputs, **options, cache=DynamicCache())
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stop", range(10, 16))
def test_a_streamer_that_cancels_leaves_no_draft_in_the_cache(vocab, inputs, stop):
    class Cancelling(list):  # It is falsy until the first token, too.
        def put(self, ids):
            self.extend(ids.tolist() if ids.ndim == 1 else ())
            if len(self) == stop:
                raise InterruptedError

    cache = DynamicCache()
    with pytest.raises(InterruptedError):
        vocab.model.generate(**inputs, **LONG, cache=cache, streamer=Cancelling())
    assert cache.get_seq_length() == inputs.input_ids.shape[1] + stop - 1


SAMPLING = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4, "temperature": 1.3}
SAMPLING |= {"top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1, "suppress_tokens": [20, 21]}


def distance_from_the_base(vocab, plain, inputs):
    """Return a two-sample chi-squared over whole texts, in deviations from its expected value."""
    torch.manual_seed(0)

    def texts(model, rows, calls):
        batches = (
            model.generate(**inputs, **SAMPLING, num_return_sequences=rows) for _ in range(calls)
        )
        return Counter(tuple(row) for batch in batches for row in batch[:, -4:].tolist())

    ours, theirs = texts(vocab.model, 8, 50), texts(plain, 400, 1)
    cells = ours + theirs
    statistic = sum((ours[text] - theirs[text]) ** 2 / count for text, count in cells.items())
    return (statistic - len(cells)) / (2 * len(cells)) ** 0.5


def test_sampled_text_has_the_bases_distribution(vocab, plain, inputs):
    with pass_widths(vocab.model) as widths:
        assert distance_from_the_base(vocab, plain, inputs) < 3
    assert 8 in widths


def test_that_check_fails_a_drafter_that_has_a_say(vocab, plain, inputs, monkeypatch):
    follow = speculative.Row.follow

    def favouring_drafts(row, tree, logits, hidden):
        logits = logits.clone()
        for node in tree[1:3]:
            logits[node.parent, node.token] += 3
        return follow(row, tree, logits, hidden)

    monkeypatch.setattr(speculative.Row, "follow", favouring_drafts)
    assert distance_from_the_base(vocab, plain, inputs) > 3
