import copy
import math

import datasets
import lm_eval.tasks
import pytest
import torch
from drafts import exact_pack, peaked_model
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from models import with_bias

import sidevocab
from sidevocab import Pack
from sidevocab.lm_eval import SideVocabLM

PAIRS = [("we saw atrial", " fibrillation"), ("we saw ", "the day"), ("", "one day")]


def ask(method, *arguments):
    return method([Instance(method.__name__, {}, args, 0) for args in arguments])


@pytest.fixture
def model(tokenizer):
    return peaked_model("llama", tokenizer)


def wrapped(model, tokenizer, **options):
    vocab = sidevocab.wrap(model, tokenizer)
    terms = ["atrial fibrillation", "atrial flutter"]
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, terms), 16), **options)
    return vocab


def test_an_exact_pack_scores_as_the_base_does_in_the_harness(model, tokenizer):
    theirs, vocab = (
        HFLM(copy.deepcopy(model), tokenizer=tokenizer, max_length=24),
        sidevocab.wrap(model, tokenizer),
    )
    vocab.load(exact_pack())
    ours = SideVocabLM(vocab, max_length=24)
    for name, arguments in {
        "loglikelihood": PAIRS,
        "loglikelihood_rolling": [("we saw that it is not " * 9,)],
    }.items():
        own, expected = (torch.tensor(ask(getattr(lm, name), *arguments)) for lm in (ours, theirs))
        torch.testing.assert_close(own, expected, atol=1e-3, rtol=1e-4)
    request = "we saw", {"until": ["a"], "max_gen_toks": 12}
    assert ask(ours.generate_until, request) == ask(theirs.generate_until, request)


@torch.no_grad()
def test_a_term_across_the_context_and_the_answer_is_weighed_against_its_rivals(model, tokenizer):
    vocab = wrapped(model, tokenizer)
    start = vocab.tokenizer.encode("we saw")
    terms = [vocab.tokenizer.encode(f" atrial {word}")[0] for word in ("fibrillation", "flutter")]
    odds = model(torch.tensor([start])).logits[0, -1, terms].softmax(0)
    pairs = [("we saw atrial", f" {word}") for word in ("fibrillation", "flutter")]
    scores = ask(SideVocabLM(vocab).loglikelihood, *pairs)
    assert [math.exp(score) for score, _ in scores] == pytest.approx(odds.tolist(), abs=1e-3)


def test_a_read_only_pack_is_scored_on_base_tokens(model, tokenizer):
    pair = "we saw", " atrial fibrillation"
    expected = ask(HFLM(copy.deepcopy(model), tokenizer=tokenizer).loglikelihood, pair)
    scores = ask(SideVocabLM(wrapped(model, tokenizer, read_only=True)).loglikelihood, pair)
    assert scores[0][0] == pytest.approx(expected[0][0], rel=1e-4)


def test_the_harness_runs_a_task(model, tokenizer):
    rows = {
        "text": ["we saw atrial"] * 2,
        "options": [["fibrillation", "day"]] * 2,
        "right": [0, 1],
    }
    task = {"task": "cloze", "output_type": "multiple_choice", "test_split": "test"}
    task |= {"doc_to_text": "text", "doc_to_choice": "options", "doc_to_target": "right"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_dict(rows)}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    lm = SideVocabLM(wrapped(model, tokenizer))
    results = lm_eval.simple_evaluate(lm, tasks=[task], task_manager=manager, bootstrap_iters=0)
    assert [sample["acc"] for sample in results["samples"]["cloze"]] == [1, 0]


def test_an_answer_that_joins_the_contexts_last_token_is_still_scored(model, tokenizer):
    ((log_prob, _),) = ask(SideVocabLM(wrapped(model, tokenizer)).loglikelihood, ("we saw th", "e"))
    assert log_prob < -1


@pytest.mark.parametrize(
    ("words", "max_length", "limit", "prompt_tokens", "new_tokens"),
    [
        (20, 32, 5000, 20, 12),
        (20, 32, 31, 20, 12),
        (40, 32, 5000, 28, 4),
        (40, 32, 8, 24, 8),
        (200, None, 5000, 200, 56),
    ],
)
def test_a_large_limit_on_new_tokens_leaves_the_prompt(
    model, tokenizer, words, max_length, limit, prompt_tokens, new_tokens
):
    model.generation_config.eos_token_id = None
    lm, lengths = SideVocabLM(sidevocab.wrap(model, tokenizer), max_length), []
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, rows: lengths.append(rows.shape[1])
    )
    ask(lm.generate_until, (" the" * words, {"until": [], "max_gen_toks": limit}))
    assert (lengths[0], len(lengths)) == (prompt_tokens, new_tokens)
