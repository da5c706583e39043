"""Exports in engines that know nothing of sidevocab."""

import json
import shutil

import gguf
import llama_server
import onnx_runtime
import pytest
import torch
from models import (
    domain_documents,
    masked_tokenizer,
    qwen_tokenizer,
    save_base,
    tiny_model,
    tiny_tokenizer,
    with_bias,
)
from tokenizers.decoders import DecodeStream
from tokenizers.pre_tokenizers import Digits, Sequence
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import sidevocab
from sidevocab.errors import ExportError

TERMS = ["apixaban", "atrial fibrillation", "心肌梗死"]


CHAT = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def save_all(model, tokenizer, folder, lift, **options):
    pack = with_bias(sidevocab.Pack.from_terms(model, tokenizer, TERMS), lift)
    pack.save_pretrained(folder / "pack")
    save_base(model, tokenizer, folder / "base")
    sidevocab.export(model, tokenizer, pack, folder / "export", domain_documents(20), **options)
    (folder / "test.txt").write_text("\n".join(domain_documents(4, seed=1)), encoding="utf-8")


@pytest.fixture(
    scope="module",
    params=[("llama", {"rope_parameters": LLAMA_3}), ("qwen2", {}), ("qwen3", {"head_dim": 32})],
    ids=lambda case: case[0],
)
def causal(request, tmp_path_factory):
    (model_type, changes), folder = request.param, tmp_path_factory.mktemp("causal")
    tokenizer = qwen_tokenizer()
    if model_type == "llama":
        tokenizer = tiny_tokenizer("byte_level")
        steps = [Digits(individual_digits=True), tokenizer.backend_tokenizer.pre_tokenizer]
        tokenizer.backend_tokenizer.pre_tokenizer = Sequence(steps)
    tokenizer.chat_template = CHAT
    sizes = {"num_key_value_heads": 1, "max_position_embeddings": 2048, "initializer_range": 0.2}
    model = tiny_model(model_type, tokenizer, vocab_size=len(tokenizer) + 5, **sizes | changes)
    model.model.embed_tokens.weight.data[:, 0] += 20  # A direction to fold the bias into.
    model.lm_head.weight.data[:, 0] = 0
    # Random bytes would be no UTF-8, which llama.cpp refuses.
    is_text = [i > 2 and "\ufffd" not in tokenizer.decode([i]) for i in range(len(tokenizer) + 5)]
    model.lm_head.weight.data[~torch.tensor(is_text)] = -torch.eye(32)[0]
    save_all(model, tokenizer, folder, lift=13, gguf=True)
    return folder


def test_a_term_goes_into_gguf_as_its_plain_bytes(causal):
    fields = gguf.GGUFReader(causal / "export" / "model.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    assert {"Ġapixaban", "apixaban", "ĠatrialĠfibrillation"} <= set(tokens)
    assert fields["tokenizer.chat_template"].contents() == CHAT


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
def test_llama_cpp_writes_what_transformers_does(causal, capsys):
    llama_server.main(str(causal / "base"), str(causal / "export"), causal / "test.txt", 3, 12)
    base, export, both = map(json.loads, capsys.readouterr().out.splitlines())
    base, export = base["base"], export["export"]
    assert export["tokens_read"] < base["tokens_read"]
    assert min(base["as_in_transformers"], export["as_in_transformers"]) > 90
    assert export["decoded_alike"] == both["text_gives_base_ids"] == 3


@pytest.mark.parametrize(
    ("model_type", "family", "word"),
    [("gpt2", "byte_level", "architecture"), ("llama", "byte_fallback", "tokenizer")],
)
def test_gguf_is_refused_for_what_it_would_get_wrong(model_type, family, word, tmp_path):
    tokenizer = tiny_tokenizer(family)
    with pytest.raises(ExportError, match=word):
        save_all(tiny_model(model_type, tokenizer), tokenizer, tmp_path, 0, gguf=True)
    assert not (tmp_path / "export").exists()


def test_gguf_is_refused_for_a_classifier(tokenizer, tmp_path):
    model = tiny_model("llama", tokenizer, auto=AutoModelForSequenceClassification)
    with pytest.raises(ExportError, match="doesn't generate text"):
        save_all(model, tokenizer, tmp_path, 0, gguf=True)


@pytest.mark.parametrize("trust_remote_code", [None, True])
def test_an_export_streams_and_keeps_its_chat_template(causal, trust_remote_code):
    plain = AutoTokenizer.from_pretrained(causal / "export", trust_remote_code=trust_remote_code)
    pack = sidevocab.Pack.from_pretrained(causal / "pack")
    merging = pack.tokenizer(AutoTokenizer.from_pretrained(causal / "base"))
    chat = [{"role": "user", "content": "we saw apixaban, 心肌梗死 and atrial fibrillation"}]
    ids = plain.apply_chat_template(chat).input_ids
    assert ids == merging.apply_chat_template(chat).input_ids
    stream = DecodeStream(skip_special_tokens=False)
    pieces = [stream.step(plain.backend_tokenizer, token_id) or "" for token_id in ids]
    assert "".join(pieces) == merging.decode(ids) and " atrial fibrillation" in pieces


def test_onnx_runtime_guesses_what_the_wrapped_model_does(tmp_path, capsys):
    tokenizer = masked_tokenizer()
    sizes = {"pad_token_id": 0, "max_position_embeddings": 512}
    save_all(
        tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, **sizes), tokenizer, tmp_path, 20
    )
    paths = str(tmp_path / "pack"), tmp_path / "export", tmp_path / "test.txt"
    onnx_runtime.main(*paths, count=3, model=str(tmp_path / "base"))
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert figures["same_ids"] == 3 and figures["largest_logit_gap"] < 1e-4
    assert figures["same_guesses"] == figures["masks"] >= figures["terms_among_guesses"] > 0
