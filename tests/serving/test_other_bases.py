"""Encoders and encoder-decoders, through the app in this process."""

from functools import partial

import openai
import pytest
import torch
from fastapi.testclient import TestClient
from models import (
    JARGON,
    masked_tokenizer,
    save_base,
    tiny_bert,
    tiny_model,
    tiny_tokenizer,
    with_bias,
)
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from servers import client_of, served
from transformers import AutoModelForSeq2SeqLM

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.cli.serve import _load
from sidevocab.generation import batching
from sidevocab.generation.batching import ContinuousBatch
from sidevocab.lm_eval import answer_likelihood
from sidevocab.serving.app import create_app
from sidevocab.serving.rules import ServerConfig
from sidevocab.tokenization.decoding import TextPieces

TEXTS = [f"we saw {'apixaban and ' * (index % 5)}{index % 3 * 'the '}day" for index in range(40)]


@pytest.mark.parametrize("is_sentence_encoder", [True, False])
def test_embeddings_are_the_encoders_own(tmp_path, is_sentence_encoder):
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer)
    save_base(model, tokenizer, tmp_path / "base")
    encoder = SentenceTransformer(str(tmp_path / "base"), device="cpu")
    pack = Pack.from_terms(model, tokenizer, JARGON)
    base = torch.tensor(encoder.encode(TEXTS, normalize_embeddings=not is_sentence_encoder))
    with_pack = sidevocab.wrap(encoder, encoder.tokenizer)
    with_pack.load(pack)
    own = torch.tensor(encoder.encode(TEXTS, normalize_embeddings=not is_sentence_encoder))
    counts = sum(map(len, with_pack.tokenizer(TEXTS).input_ids))
    with_pack.unwrap()

    _, http = served(encoder if is_sentence_encoder else model, tokenizer, pack, tmp_path)
    with http:
        create = client_of(http).embeddings.create
        for name, expected, options in (
            ("base", base, {"encoding_format": "float"}),
            ("pack", own, {}),
        ):
            reply = create(model=name, input=TEXTS, **options)
            embeddings = torch.tensor([item.embedding for item in reply.data])
            torch.testing.assert_close(embeddings, expected)
        assert reply.usage.prompt_tokens == counts
        with pytest.raises(openai.BadRequestError, match="limit is 256"):
            create(model="pack", input="day " * 300)
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            create(model="pack", input=[[5, 6]])
        cut = create(model="pack", input=TEXTS[4], extra_body={"truncate_prompt_tokens": 6})
        assert cut.data == create(model="pack", input="we saw apixaban and").data
        with pytest.raises(openai.BadRequestError, match="embeddings"):
            client_of(http).completions.create(model="pack", prompt="a")


def test_a_server_that_truncates_embeds_the_start_of_a_long_text(tmp_path):
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer)
    pack = Pack.from_terms(model, tokenizer, JARGON)
    with served(model, tokenizer, pack, tmp_path, truncate=True)[1] as http:
        texts = ["apixaban " * 400, "apixaban " * 254, "day"]
        reply = client_of(http).embeddings.create(model="pack", input=texts)
    assert reply.data[0].embedding == pytest.approx(reply.data[1].embedding, abs=1e-6)
    assert reply.usage.prompt_tokens == 256 + 256 + 3


def test_an_encoder_decoder_completes(tmp_path, tokenizer):
    sizes = {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    model = tiny_model("t5", tokenizer, auto=AutoModelForSeq2SeqLM, **sizes)
    pack = with_bias(Pack.from_terms(model, tokenizer, JARGON))
    vocab, http = served(model, tokenizer, pack, tmp_path)
    with http:
        reply = client_of(http).completions.create(model="pack", prompt=TEXTS[1], temperature=0)
        with pytest.raises(openai.BadRequestError, match="echo"):
            client_of(http).completions.create(model="pack", prompt="a", echo=True, logprobs=0)
        with pytest.raises(openai.BadRequestError, match="chat template"):
            client_of(http).chat.completions.create(model="pack", messages=[{"role": "user"}])
    assert reply.choices[0].text == vocab.generate(TEXTS[1], *vocab.packs, max_new_tokens=16) != ""


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_prompt_that_ends_inside_a_term_is_healed(tmp_path, tokenizer, model_type, monkeypatch):
    model = tiny_model(model_type, tokenizer)
    pack = with_bias(Pack.from_terms(model, tokenizer, ["one day with the"]), 14)
    vocab, http = served(model, tokenizer, pack, tmp_path)
    prompt = "so it is that we saw one day"
    ids = tokenizer.encode(prompt)
    expected = vocab.generate(prompt, *vocab.packs, max_new_tokens=5)
    assert expected.startswith(" with the")
    with http:
        create = partial(client_of(http).completions.create, model="pack", temperature=0)
        for chunk in range(1, len(ids) + 1):
            monkeypatch.setattr(batching, "_CPU_PROMPT_TOKENS", chunk)
            reply = create(prompt=prompt, max_tokens=5)
            assert reply.choices[0].text == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 5)
        assert create(prompt=prompt, stop="the").choices[0].text == " with "
        assert not create(prompt=ids).choices[0].text.startswith(" with the")
        assert create(prompt=prompt, frequency_penalty=0.1).choices[0].text.startswith(" with the")

        (scored,) = create(prompt=prompt, max_tokens=5, logprobs=2, echo=True).choices
        assert scored.text == prompt + expected
        tokens, first = scored.logprobs.tokens, len(ids)
        assert "".join(tokens[: first + 1]) == prompt + " with the" and len(tokens) == first + 5
        assert scored.logprobs.text_offset[first] == len(prompt)
        likeliest = scored.logprobs.top_logprobs[first]
        assert max(likeliest, key=likeliest.get) == " with the"
    with vocab.using(*vocab.packs):
        whole = answer_likelihood(vocab, prompt, " with the", 64).log_prob
    assert scored.logprobs.token_logprobs[first] == pytest.approx(whole, abs=1e-4)


def test_without_a_key_only_loopback_is_answered_and_packs_are_fixed(tmp_path, model, tokenizer):
    _, http = served(model, tokenizer, Pack.from_terms(model, tokenizer, JARGON), tmp_path)
    with http:
        assert http.get("/v1/models").status_code == 200
        assert http.get("/v1/models", headers={"Host": "example.invalid"}).status_code == 403
        assert http.put("/v1/models/pack").status_code == 403
        assert http.delete("/v1/models/pack").status_code == 403


def test_only_an_allowed_origin_is_answered_and_its_preflight_needs_no_key(
    tmp_path, model, tokenizer
):
    pack, page = Pack.from_terms(model, tokenizer, JARGON), "http://localhost:3000"
    with served(model, tokenizer, pack, tmp_path, api_key="key", origins=(page,))[1] as http:
        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        replies = [
            http.options("/v1/completions", headers=asking | {"Origin": page}),
            http.get("/v1/models", headers={"Origin": page}),
            http.options("/v1/completions", headers=asking | {"Origin": "http://localhost:1"}),
        ]
    seen = [(each.status_code, each.headers.get("access-control-allow-origin")) for each in replies]
    assert seen == [(200, page), (401, page), (400, None)]


@pytest.mark.parametrize("exact", [False, True])
def test_untrained_terms_get_a_warning_if_they_are_used(tmp_path, model, tokenizer, caplog, exact):
    pack = Pack.from_terms(model, tokenizer, JARGON)
    served(model, tokenizer, pack, tmp_path, load_options={"exact": exact})
    assert ("pack has untrained terms" in caplog.text) != exact


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["lora", "prompt"],
)
def test_a_checkpoint_is_served_alone_as_it_was_saved(tmp_path, model, tokenizer, adapter):
    save_base(model, tokenizer, tmp_path / "base")
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, JARGON))
    before = vocab.generate(TEXTS[1], max_new_tokens=16)
    get_peft_model(model, adapter).eval().save_pretrained(tmp_path / "tuned")
    arguments = [str(tmp_path / "tuned")], str(tmp_path / "base")
    with TestClient(_load(*arguments, ServerConfig(api_key="none")), "http://localhost") as http:
        client = client_of(http)
        assert [model.id for model in client.models.list()] == ["tuned"]
        reply = client.completions.create(model="tuned", prompt=TEXTS[1], temperature=0)
        with pytest.raises(openai.BadRequestError, match="checkpoint"):
            client.models.delete("tuned")
    assert reply.choices[0].text == vocab.generate(TEXTS[1], max_new_tokens=16) != before
    with pytest.raises(SideVocabError, match="alone"):
        _load(*arguments, ServerConfig(pack_dir=tmp_path))


def test_a_replaced_pack_is_unloaded_once_nothing_uses_it(tmp_path, model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, JARGON)
    vocab, http = served(model, tokenizer, pack, tmp_path, api_key="none")
    with http:
        client = client_of(http)
        for _ in range(5):
            client.completions.create(model="pack", prompt="a", max_tokens=2)
            client.put("/models/pack", cast_to=object)
        client.models.delete("pack")
        client.completions.create(model="base", prompt="a", max_tokens=2)
        assert not vocab.packs


def test_a_pack_that_does_not_load_is_named(model, tokenizer, tmp_path):
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    with pytest.raises(SideVocabError, match=r"^pack: "):
        served(model, tokenizer, pack, tmp_path, load_options={"exact": True, "read_only": True})


def test_two_packs_of_one_name_are_refused(model, tokenizer):
    with pytest.raises(SideVocabError, match="taken"):
        create_app(sidevocab.wrap(model, tokenizer), ["one/pack", "two/pack"], ServerConfig())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_no_client_waits_for_a_thread_that_has_died(tmp_path, model, tokenizer, monkeypatch):
    _, http = served(model, tokenizer, Pack.from_terms(model, tokenizer, JARGON), tmp_path)
    monkeypatch.setattr(ContinuousBatch, "step", lambda self: 1 / 0)
    with http:
        body = {"model": "pack", "prompt": "a"}
        assert [http.post("/v1/completions", json=body).status_code for _ in range(2)] == [503] * 2
        assert http.get("/health").status_code == 503


@pytest.mark.parametrize("offset", range(3))
def test_a_long_run_of_byte_tokens_streams_whole(offset):
    tokenizer = tiny_tokenizer("byte_fallback")
    merging = sidevocab.wrap(tiny_model("llama", tokenizer), tokenizer).tokenizer
    ids = merging.encode("é" * offset + "熟地" * 40 + "a")
    pieces = TextPieces(merging, ids[:-91])
    assert (
        "".join(piece.text for piece in map(pieces.append, ids[-91:]) if piece) == "熟地" * 15 + "a"
    )
