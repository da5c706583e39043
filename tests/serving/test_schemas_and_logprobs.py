"""What needs the logits of each step, with each kind of pack and in each way of running."""

import json
from itertools import accumulate

import openai
import pytest
import torch
from drafts import always_drafting, built_pack, exact_pack, peaked_model
from models import JARGON, domain_documents, masked_tokenizer, tiny_tokenizer, with_bias
from servers import client_of, served
from transformers import GenerationConfig

from sidevocab import Pack, Term
from sidevocab.generation import batching
from sidevocab.generation.healing import step_log_probs

# It ends inside no term, so the reply is that of `model.generate`.
TEXT = "we saw apixaban and 心肌梗死, " + domain_documents(1, seed=3)[0][:120] + "gren;"
PROPERTIES = {
    "term": {"enum": JARGON},
    "note": {"type": "string", "maxLength": 40},
    "dose": {"type": "integer", "minimum": 1, "maximum": 9},
}
SCHEMA = {"properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"type": "object"}}}


@pytest.fixture(params=["meanings", "pointer", "drafter", "listed", "one at a time"])
def kind(request):
    return request.param


@pytest.fixture
def serving(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_CPU_PROMPT_TOKENS", 16)
    monkeypatch.setattr(batching, "_SCORED_TOKENS", 16)
    tokenizer = tiny_tokenizer("byte_fallback" if kind == "listed" else "byte_level")
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = peaked_model("bloom" if kind == "one at a time" else "llama", tokenizer)
    if kind == "meanings":
        terms = [Term(text, definition="the day that we saw it") for text in JARGON]
        pack = Pack.from_glossary(model, tokenizer, terms)
    elif kind in ("pointer", "drafter"):
        pack = with_bias(built_pack(), 4) if kind == "pointer" else exact_pack()
    else:
        pack = with_bias(Pack.from_terms(model, tokenizer, JARGON), 14)
    vocab, http = served(model, tokenizer, pack, tmp_path)
    with http, always_drafting():
        yield vocab, client_of(http)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_reply_follows_its_schema(serving, kind, temperature):
    options = {"n": 4, "seed": 0, "temperature": temperature, "logprobs": True}
    reply = serving[1].chat.completions.create(
        model="pack",
        messages=[{"role": "user", "content": TEXT}],
        response_format=FORMAT,
        **options,
    )
    for choice in reply.choices:
        answer = json.loads(choice.message.content)
        assert list(answer) == list(PROPERTIES) and choice.finish_reason == "stop"
        assert answer["term"] in JARGON and len(answer["note"]) <= 40 and 1 <= answer["dose"] <= 9
        spelled = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
        assert spelled.decode() == choice.message.content
    tokens = {token.token.strip() for choice in reply.choices for token in choice.logprobs.content}
    assert (kind, temperature) != ("listed", 1) or tokens & set(JARGON)


def test_logprobs_are_the_models_own_for_the_prompt_and_the_reply(serving, kind):
    vocab, client = serving
    options = {"model": "pack", "prompt": TEXT, "echo": True, "logprobs": 2, "temperature": 0}
    (choice,) = client.completions.create(max_tokens=8, **options).choices
    with vocab.using(*vocab.packs):
        prompt = torch.tensor([vocab.tokenizer.encode(TEXT)])
        ids = vocab.model.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=8)[0].tolist()
        steps = step_log_probs(vocab.registry, ids, 1, GenerationConfig())
    places = [at for at in range(1, len(ids)) if vocab.expand([ids[at]])]
    assert (len(places) < len(ids) - 1) == (kind == "meanings")
    first, *given = choice.logprobs.token_logprobs
    assert first is None
    assert given == pytest.approx([float(steps[at - 1, ids[at]]) for at in places], abs=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx([float(steps[at - 1].max()) for at in places], abs=1e-3)
    plain = client.completions.create(model="pack", prompt=TEXT, temperature=0, max_tokens=8)
    assert choice.text == TEXT + plain.choices[0].text

    chunks = [c.choices[0] for c in client.completions.create(max_tokens=8, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == choice.logprobs.tokens
    alone = client.completions.create(max_tokens=0, **options)
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (TEXT, 0)
    assert alone.choices[0].logprobs.tokens == choice.logprobs.tokens[:-8]


@pytest.mark.parametrize("kind", ["drafter"])
def test_logprobs_come_before_biases_and_the_temperature(serving, tokenizer):
    options = {"model": "base", "prompt": "we saw the day", "logprobs": 3, "max_tokens": 1}
    plain = serving[1].completions.create(echo=True, temperature=0, **options).choices[0].logprobs
    assert plain.text_offset == [0, *accumulate(map(len, plain.tokens[:-1]))]
    bias = {str(tokenizer.convert_tokens_to_ids("x")): 100}
    forced = serving[1].completions.create(logit_bias=bias, temperature=2, **options)
    logprobs = forced.choices[0].logprobs
    assert logprobs.tokens == ["x"] and logprobs.token_logprobs[0] < -1
    assert logprobs.top_logprobs[0].pop("x") == logprobs.token_logprobs[0]
    assert logprobs.top_logprobs[0] == pytest.approx(plain.top_logprobs[-1], abs=1e-4)


def test_a_schema_is_refused_if_the_tokenizer_has_no_bytes(tmp_path):
    tokenizer = masked_tokenizer()
    tokenizer.eos_token = "[SEP]"
    model = peaked_model("llama", tokenizer)
    with served(model, tokenizer, Pack.from_terms(model, tokenizer, JARGON), tmp_path)[1] as http:
        body = {"model": "pack", "prompt": "a", "response_format": FORMAT}
        assert "can't read this base's tokenizer" in http.post("/v1/completions", json=body).text


def test_a_read_only_pack_follows_a_schema_but_scores_no_prompt(tmp_path, tokenizer):
    model, options = peaked_model("llama", tokenizer), {"model": "pack", "prompt": TEXT}
    _, http = served(model, tokenizer, built_pack(), tmp_path, load_options={"read_only": True})
    with http:
        create = client_of(http).completions.create
        reply = create(max_tokens=180, seed=0, extra_body={"response_format": FORMAT}, **options)
        assert json.loads(reply.choices[0].text)["term"] in JARGON
        with pytest.raises(openai.BadRequestError, match="read-only"):
            create(echo=True, logprobs=0, **options)
