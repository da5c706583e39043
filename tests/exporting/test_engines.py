"""Exports in engines that know nothing of sidevocab."""

import json
import shutil

import gguf
import llama_cpp
import onnx_runtime
import pytest
from models import SMOL, domain_documents, masked_tokenizer, real_tokenizer, tiny_model, with_bias
from to_gguf import write_gguf
from transformers import AutoModelForMaskedLM

import sidevocab

TERMS = ["apixaban", "atrial fibrillation", "心肌梗死"]


def save_all(model, tokenizer, folder, lift):
    pack = with_bias(sidevocab.Pack.from_terms(model, tokenizer, TERMS), lift)
    pack.save_pretrained(folder / "pack")
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    sidevocab.export(model, tokenizer, pack, folder / "export", domain_documents(20))
    (folder / "test.txt").write_text("\n".join(domain_documents(4, seed=1)), encoding="utf-8")


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("causal"), real_tokenizer(SMOL)
    model = tiny_model("llama", tokenizer, num_key_value_heads=1, max_position_embeddings=2048)
    model.model.embed_tokens.weight.data[:, 0] += 2  # A direction to fold the bias into.
    model.lm_head.weight.data[:, 0] = 0
    save_all(model, tokenizer, folder, lift=14.5)
    for name in ("base", "export"):
        write_gguf(str(folder / name), folder / f"{name}.gguf", "F32")
    return folder


@pytest.mark.downloads
def test_a_term_goes_into_gguf_as_its_plain_bytes(causal):
    tokens = gguf.GGUFReader(causal / "export.gguf").fields["tokenizer.ggml.tokens"].contents()
    assert tokens[len(real_tokenizer(SMOL)) :][:3] == [
        "Ġapixaban",
        "apixaban",
        "ĠatrialĠfibrillation",
    ]
    with pytest.raises(SystemExit, match="exists"):
        write_gguf(str(causal / "base"), causal / "export.gguf")


@pytest.mark.downloads
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
def test_llama_cpp_writes_what_transformers_does(causal, capsys):
    sides = [(str(causal / name), causal / f"{name}.gguf") for name in ("base", "export")]
    llama_cpp.main(*sides[0], *sides[1], causal / "test.txt", count=3, tokens=12)
    base, export, _ = map(json.loads, capsys.readouterr().out.splitlines())
    base, export = base["base"], export["export"]
    assert export["tokens_read"] < base["tokens_read"]
    assert export["terms_written"] > base["terms_written"] == 0
    assert min(base["as_in_transformers"], export["as_in_transformers"]) > 90
    assert export["decoded_alike"] == 3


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
