"""Multimodal, shared-KV and hybrid models build, draft and serve."""

import pytest
import torch
from drafted_architectures import AS_PUBLISHED, check_batching, check_drafting, drafts_of, model_of
from drafts import always_drafting, pass_widths
from fastapi.testclient import TestClient
from models import domain_documents, save_base
from shrinking import character_tokenizer
from transformers import DynamicCache

import sidevocab
from sidevocab import Pack
from sidevocab.model.view import ModelView
from sidevocab.serving.app import create_app
from sidevocab.serving.rules import ServerConfig

PROMPT = "a stent, a stent, a stent or"
HYBRIDS = "granitemoehybrid", "nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_next"


@pytest.fixture
def tokenizer():
    return character_tokenizer()


def load_copying_pack(model, tokenizer):
    sidevocab.wrap(model, tokenizer).load(Pack.from_terms(model, tokenizer, ["stent"]), exact=True)


@pytest.mark.parametrize("model_type", AS_PUBLISHED)
def test_drafts_and_batches_give_the_logits_of_plain_steps(model_type):
    assert check_drafting(model_type) in ("trees", "chains")
    assert check_batching(model_type) == ("one at a time" if model_type in HYBRIDS else "batches")


@pytest.mark.parametrize("model_type", AS_PUBLISHED)
def test_a_built_pack_is_served_with_the_bases_text(model_type, tokenizer, tmp_path):
    model, inputs = model_of(model_type), tokenizer(PROMPT, return_tensors="pt")
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    expected = model.generate(**inputs, max_new_tokens=12)[0]
    save_base(model, tokenizer, tmp_path / "base")
    options = {"exact": True, "tokens": 1000, "precision": "float32", "progress": False}
    pack = sidevocab.build(model, tokenizer, domain_documents(), **options)
    pack.save_pretrained(tmp_path / "pack")

    vocab = sidevocab.from_pretrained(tmp_path / "pack", tmp_path / "base", tokenizer)
    vocab.unload(*vocab.active)
    app = create_app(vocab, [str(tmp_path / "pack")], ServerConfig())
    body = {"model": "pack", "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    with (
        TestClient(app, "http://localhost") as http,
        always_drafting(),
        pass_widths(vocab.model) as widths,
    ):
        text = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    prompt, whole = tokenizer.batch_decode([inputs.input_ids[0], expected], True)
    assert prompt + text == whole
    assert max(widths[1:]) > 1


@pytest.mark.parametrize("model_type", ["gemma4", "nemotron_h", "qwen3_5", "qwen3_vl"])
def test_a_padded_conversation_goes_on_from_the_users_cache(model_type, tokenizer):
    model, ids = model_of(model_type), torch.tensor([[0, 0, *tokenizer.encode(PROMPT)]])

    def two_turns():
        cache, turn, logits = DynamicCache(config=model.config), ids, []
        for _ in range(2):
            mask = (torch.arange(turn.shape[1]) > 1).long()[None]
            options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
            output = model.generate(turn, attention_mask=mask, cache=cache, **options)
            turn, logits = torch.cat([output.sequences, ids[:, 2:7]], 1), [*logits, *output.logits]
        return turn[0].tolist(), logits

    text, expected = two_turns()
    load_copying_pack(model, tokenizer)
    with drafts_of(text) as shapes:
        torch.testing.assert_close(two_turns()[1], expected, atol=1e-4, rtol=1e-4)
    assert shapes


@pytest.mark.parametrize(
    ("model_type", "marks"), [("gemma3", "token_type_ids"), ("qwen3_vl", "mm_token_type_ids")]
)
def test_plain_text_from_a_processor_is_drafted(model_type, marks, tokenizer):
    model, inputs = model_of(model_type), tokenizer(PROMPT, return_tensors="pt")
    inputs[marks] = torch.zeros_like(inputs.input_ids)
    expected = model.generate(**inputs, max_new_tokens=12)
    load_copying_pack(model, tokenizer)
    with drafts_of(expected[0].tolist()) as shapes:
        assert torch.equal(model.generate(**inputs, max_new_tokens=12), expected)
    assert shapes


def test_a_model_that_reads_its_prompt_both_ways_is_not_causal(tokenizer):
    assert not ModelView(model_of("paligemma"), tokenizer).is_causal
