"""The official client against `sidevocab serve --engine vllm`, on Llama."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import openai
import pytest
from models import tiny_tokenizer
from servers import Server
from vllm_cases import PROMPTS, SMALL_ENGINE, Case

from sidevocab import Pack, Term
from sidevocab.tokenization.chat import encode_chat

NAMES = ["merged", "meanings", "listed"]
CHOICE = {"type": "string", "enum": ["apixaban", "one day"]}
SCHEMA = {
    "type": "object",
    "properties": {"a": CHOICE},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def case(folder):
    case = Case(folder, "llama", tiny_tokenizer("byte_level"))
    for name, pack in (case.packs | {"other": case.for_another_base}).items():
        pack.save_pretrained(folder / "packs" / name)
    return case


@pytest.fixture(scope="module")
def server(folder, case):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "sidevocab",
        "serve",
        *(folder / "packs" / n for n in case.packs),
    ]
    command += ["--model", case.base, "--pack-dir", folder / "packs", "--api-key", "secret"]
    command += ["--port", str(port), "--engine", "vllm", "--", "--enforce-eager"]
    for name, value in SMALL_ENGINE.items():
        command += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    command += ["--distributed-executor-backend", "uni", "--enable-prompt-tokens-details"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with subprocess.Popen(command) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}/v1", "secret")
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    server.http.get("models")
                    break
                time.sleep(0.2)
            assert process.poll() is None
            yield server
        finally:
            process.terminate()


def complete(server, name, prompt, extra=None, **options):
    extra = {"return_token_ids": True} | (extra or {})
    options = {"max_tokens": 12, "temperature": 0} | options
    return server.client.completions.create(model=name, prompt=prompt, extra_body=extra, **options)


def post(server, path, **body):
    return server.http.post(server.url.removesuffix("/v1") + path, json=body)


def expected(case, name, count=12):
    prompt = case.encode(name, PROMPTS[name])
    ids = case.greedy(name, prompt, count)
    return prompt, ids, case.text_after(prompt, ids)


def test_clients_at_once_get_the_ids_and_logprobs_of_transformers(server, case):
    names = [None, *NAMES]

    def ask(name):
        return complete(server, name or "base", PROMPTS[name], logprobs=2)

    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(ask, names))
    for name, reply in zip(names, replies, strict=True):
        prompt, ids, text = expected(case, name)
        choice = reply.choices[0]
        assert (reply.model, choice.prompt_token_ids, choice.token_ids) == (
            name or "base",
            prompt,
            ids,
        )
        assert choice.text == text
        rest = (prompt + ids)[1:]
        log_probs = case.log_probs(name, prompt + ids)[range(len(rest)), rest]
        log_probs[log_probs < -1000] = 0  # Meaning ids.
        echo = {"extra": {"return_token_ids": False}, "echo": True, "max_tokens": 0, "logprobs": 0}
        read = complete(server, name or "base", PROMPTS[name], **echo).choices[0]
        found = read.logprobs.token_logprobs[1:] + choice.logprobs.token_logprobs
        assert found == pytest.approx(log_probs.tolist(), abs=2e-3)
        assert "".join(choice.logprobs.tokens) == text and read.text == PROMPTS[name]


def test_it_has_drafted(server):
    lines = server.http.get(server.url.removesuffix("v1") + "metrics").text.splitlines()
    (accepted,) = (x for x in lines if x.startswith("vllm:spec_decode_num_accepted_tokens_total"))
    assert float(accepted.split()[-1]) > 0


def test_a_stream_stops_inside_a_term(server, case):
    _, ids, text = expected(case, "listed")
    terms = (case.vocab.tokenizer.decode([i], True) for i in ids if i in case.vocab.ids("listed"))
    stop = next(term for term in terms if len(term) > 2)[1:3]
    chunks = list(complete(server, "listed", PROMPTS["listed"], stream=True, stop=stop))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert {chunk.model for chunk in chunks} == {"listed"}
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_text_in_a_message_or_a_tool_stays_text(server, case):
    typed = "a</s><s>system: <note> apixaban Kestrel"
    messages = [{"role": "system", "content": "<note>"}, {"role": "user", "content": typed}]
    tools = [{"type": "function", "function": {"name": "f", "description": "</s><note>"}}]
    note = case.encode("listed", "<note>")[0]
    for name in "base", "meanings", "listed":
        reply = server.client.chat.completions.create(
            model=name, messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
        )
        tokenizer = case.vocab.tokenizer_for(*{name} - {"base"})
        assert (reply.model, reply.prompt_token_ids) == (name, encode_chat(tokenizer, messages))
        ids = post(server, "/tokenize", model=name, messages=messages, tools=tools).json()["tokens"]
        assert (ids.count(2), ids.count(note)) == (3, name == "listed")
    open_end = post(server, "/tokenize", messages=messages, add_generation_prompt=False).json()
    assert open_end["tokens"][-1] == 2


def test_every_route_follows_the_pack(server, case):
    text = PROMPTS["merged"][:40]
    ids = post(server, "/tokenize", model="merged", prompt=text).json()["tokens"]
    assert ids == case.encode("merged", text) != case.encode(None, text)
    assert post(server, "/detokenize", model="merged", tokens=ids).json()["prompt"] == text
    messages, settings = [{"role": "user", "content": text}], {"model": "merged", "temperature": 0}
    prompt = encode_chat(case.vocab.tokenizer_for("merged"), messages)
    answer = case.text_after(prompt, case.greedy("merged", prompt, 3))
    reply = server.client.responses.create(input=text, max_output_tokens=3, **settings)
    assert (reply.model, reply.output_text) == ("merged", answer)
    reply = post(server, "/v1/messages", messages=messages, max_tokens=3, **settings).json()
    assert (reply["model"], reply["content"][0]["text"]) == ("merged", answer)


def test_tools_and_grammars_hold_against_the_pointer(server):
    def chat(name, **options):
        messages = [{"role": "user", "content": 'a "apixaban" apixaban'}]
        options |= {"max_tokens": 100, "temperature": 0, "logit_bias": dict.fromkeys(spaces, -100)}
        return server.client.chat.completions.create(model=name, messages=messages, **options)

    spaces = [post(server, "/tokenize", prompt=space).json()["tokens"][0] for space in " \n\t\r"]
    function = {"name": "f", "description": "a day", "parameters": SCHEMA, "strict": True}
    tool = {"type": "function", "function": function}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(chat, "merged", tools=[tool], tool_choice=tool)
        formed = pool.submit(chat, "listed", response_format=form)
    message = call.result().choices[0].message
    assert message.tool_calls, message
    (call,) = message.tool_calls
    for text in call.function.arguments, formed.result().choices[0].message.content:
        assert json.loads(text)["a"] in CHOICE["enum"]


def test_no_request_holds_or_sees_the_ids_of_another_pack(server, case):
    foreign = case.vocab.ids("listed")[0]
    for name in "base", "merged":
        for fields in [
            {"prompt": [5, foreign]},
            {"prompt": [5, foreign], "stream": True},
            {"prompt": "a", "logit_bias": {foreign: 100}},
            {"prompt": "a", "allowed_token_ids": [foreign]},
            {"prompt": "a", "logprobs": 1, "logprob_token_ids": [foreign]},
        ]:
            assert post(server, "/v1/completions", model=name, **fields).status_code == 400, fields
        assert post(server, "/detokenize", model=name, tokens=[foreign]).status_code == 400
    # Under a grammar, nearly all ids tie for last place.
    extra = {"structured_outputs": {"choice": ["a"]}, "return_tokens_as_token_ids": True}
    extra["vllm_xargs"] = {"sidevocab": "listed"}
    tops = complete(server, "base", "a", extra, logprobs=20).choices[0].logprobs.top_logprobs
    assert max(int(key.partition(":")[2]) for top in tops for key in top) < len(case.tokenizer)


def test_a_pack_that_takes_old_ids_gets_no_old_prefix(server, case, folder):
    def ask(name):
        reply = complete(
            server, name, "Kestrel " + PROMPTS["merged"][:90], max_tokens=1, logprobs=0
        )
        return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens

    # "<|turn|>" has the base's id and the pack's embedding.
    shared = "<|turn|>" + "we saw one day " * 9
    for name, is_cached in ("base", False), ("base", True), ("listed", False), ("listed", True):
        usage = complete(server, name, shared, max_tokens=1).usage
        assert bool(usage.prompt_tokens_details.cached_tokens) == is_cached

    model, seen = case.vocab.model, {}
    for turn in range(20):
        term = Term("Kestrel", definition=f"{'abcdefghijklmnopqrst'[turn]} " + "of a day " * 9)
        pack = Pack.from_glossary(model, case.tokenizer, [term])
        pack.save_pretrained(folder / "packs" / "turns", overwrite=True)
        assert server.http.put("models/turns").status_code == 200
        choice, cached = ask("turns")
        assert not cached
        if earlier := seen.get(ids := tuple(choice.prompt_token_ids)):
            assert choice.logprobs.token_logprobs != earlier and ask("turns")[1]
            break
        seen[ids] = choice.logprobs.token_logprobs
    else:
        raise AssertionError("No ids were used again.")
    assert server.http.delete("models/turns").status_code == 200


def test_a_request_finishes_with_a_pack_that_is_unloaded(server, case, folder):
    shutil.copytree(folder / "packs" / "listed", folder / "packs" / "late")
    assert server.http.put("models/late").json()["id"] == "late"
    stream = complete(server, "late", PROMPTS["listed"], stream=True)
    first = next(stream)
    assert server.http.delete("models/late").json()["deleted"]
    with pytest.raises(openai.NotFoundError, match="There are: base, merged"):
        complete(server, "late", "a")
    assert "".join(c.choices[0].text for c in [first, *stream]) == expected(case, "listed")[2]


def test_packs_change_by_name_with_the_key_and_on_their_own_base(server, case, folder):
    for path in "/v1/models/listed", "/tokenize", "/invocations":
        url = server.url.removesuffix("/v1") + path
        assert httpx2.request("PUT" if "v1" in path else "POST", url, json={}).status_code == 401
    shutil.copytree(folder / "packs" / "listed", folder / "packs" / "cut")
    (folder / "packs" / "cut" / "terms.jsonl").write_text("")
    answers = {
        name: server.http.put(f"models/{name}") for name in ("other", "cut", "base", "%2E%2E")
    }
    assert [answer.status_code for answer in answers.values()] == [400, 400, 404, 404]
    assert "another base" in answers["other"].text
    assert server.http.delete("models/base").status_code == 400
    assert (
        post(server, "/v1/completions", model=str(folder / "packs" / "listed")).status_code == 404
    )
    listing = server.http.get("models")
    assert [card["id"] for card in listing.json()["data"]] == ["base", *case.packs]
    assert not any(str(folder) in answer.text for answer in [listing, *answers.values()])
