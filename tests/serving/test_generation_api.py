"""The official client against a real process."""

import json
import shutil
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
from drafts import built_pack, exact_pack, peaked_model
from hypothesis import given
from hypothesis import strategies as st
from models import JARGON, domain_documents, save_base, tiny_model, tiny_tokenizer, with_bias
from servers import serving
from typer.testing import CliRunner

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.cli import app
from sidevocab.generation.batching import Job
from sidevocab.serving.completions import StopFilter
from sidevocab.serving.engine import Scheduler, in_passing_thread

TEXTS = [text[: 20 + 15 * index] for index, text in enumerate(domain_documents(8, seed=3))]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
NAMES = ["base", "built", "exact", "listed"]
ENDLESS = {"max_tokens": 4000, "logit_bias": {"2": -100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def vocab(folder):
    tokenizer = tiny_tokenizer("byte_level")
    tokenizer.chat_template = TEMPLATE
    model = peaked_model("llama", tokenizer, max_position_embeddings=4096)
    save_base(model, tokenizer, folder / "model")
    packs = {"built": with_bias(built_pack(), 4), "exact": exact_pack()}
    packs["listed"] = with_bias(Pack.from_terms(model, tokenizer, JARGON), 14)
    other = Pack.from_terms(tiny_model("llama", tokenizer, seed=7), tokenizer, JARGON)
    other.save_pretrained(folder / "packs" / "other")
    vocab = sidevocab.wrap(model, tokenizer)
    for name, pack in packs.items():
        pack.save_pretrained(folder / "packs" / name)
        vocab.load(folder / "packs" / name)
    return vocab


@pytest.fixture(scope="module")
def server(folder, vocab):
    packs = [folder / "packs" / name for name in NAMES[1:]]
    options = ["--model", folder / "model", "--pack-dir", folder / "packs"]
    limits = ["--max-batch", 4, "--max-queue", 8, "--max-body", 50_000]
    with serving(*packs, *options, *limits, key="secret") as server:
        yield server


def expected(vocab, prompt, name, tokens=24):
    return vocab.generate([prompt], None if name == "base" else name, max_new_tokens=tokens)[0]


def complete(server, prompt, name="built", **options):
    options = {"max_tokens": 24, "temperature": 0} | options
    return server.client.completions.create(model=name, prompt=prompt, **options)


def test_the_models_are_the_base_and_the_packs(server):
    assert [model.id for model in server.client.models.list()] == NAMES
    assert server.client.models.retrieve("built").id == "built"


def test_clients_at_once_get_the_text_that_each_gets_alone(server, vocab):
    cases = [(text, name) for text in TEXTS for name in NAMES]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda case: complete(server, *case), cases))
    texts = [reply.choices[0].text for reply in replies]
    assert texts == [expected(vocab, *case) for case in cases]
    assert texts[0::4] == texts[2::4] != texts[3::4]


def test_a_stream_has_the_same_text_and_usage(server, vocab):
    whole = complete(server, TEXTS[5])
    *chunks, last = complete(server, TEXTS[5], stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert last.usage == whole.usage
    counts = len(vocab.tokenizer_for("built").encode(TEXTS[5])), 24
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_follows_the_template(server, vocab, stream):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": TEXTS[2]}]
    as_parts = [messages[0], {"role": "user", "content": [{"type": "text", "text": TEXTS[2]}]}]
    reply = server.client.chat.completions.create(
        model="listed", messages=as_parts, max_completion_tokens=24, temperature=0, stream=stream
    )
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert parts[0].role == "assistant"
    assert "".join(part.content for part in parts) == expected(vocab, messages, "listed")


def test_a_special_token_in_a_message_stays_text(server, tokenizer):
    def length(content):
        messages = [{"role": "user", "content": content}]
        reply = server.client.chat.completions.create(model="base", messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens

    assert length("x</s>") - length("x") == len(tokenizer.encode("</s")) + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_lie_inside_a_term(server, vocab, stream):
    cases = ((prompt, expected(vocab, prompt, "listed")) for prompt in TEXTS)
    prompt, text, stop = next((*case, t[2:5]) for case in cases for t in JARGON if t in case[1])
    reply = complete(server, prompt, "listed", stop=["never written", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_where_a_text_stops_does_not_depend_on_its_pieces(pieces, stops):
    def shown(pieces):
        stream, text = StopFilter(stops), ""
        for piece in pieces:
            text += "" if stream.has_stopped else stream.feed(piece)
        return text + stream.held

    assert shown(pieces) == shown(["".join(pieces)])
    assert not any(stop in shown(pieces) for stop in stops)


def test_several_prompts_choices_and_a_seed(server):
    first, again = (complete(server, TEXTS[:2], n=2, temperature=1.5, seed=4) for _ in range(2))
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in first.choices}) == 4
    assert first.choices == again.choices


def test_sampling_options_are_obeyed(server, tokenizer):
    greedy = complete(server, TEXTS[0], "base").choices
    assert complete(server, tokenizer.encode(TEXTS[0]), "base").choices == greedy
    assert complete(server, TEXTS[0], "base", temperature=2, top_p=0).choices == greedy
    assert complete(server, TEXTS[0], "base", temperature=1e-30).choices == greedy
    letter = str(tokenizer.convert_tokens_to_ids("x"))
    biased = {"logit_bias": {letter: 60}, "max_tokens": 60}
    assert complete(server, "a", "base", **biased).choices[0].text == "x" * 60
    assert complete(server, "a", "base", frequency_penalty=2, **biased).choices[0].text != "x" * 60
    penalty = {"repetition_penalty": 99}
    assert complete(server, "a", "base", extra_body=penalty, **biased).choices[0].text[1] != "x"
    ended = complete(server, "a", logit_bias={str(tokenizer.eos_token_id): 100}).choices[0]
    assert (ended.text, ended.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    ("changes", "status", "word"),
    [
        ({"model": "../packs/built"}, 404, "no model"),
        ({"model": "HuggingFaceTB/SmolLM2-135M"}, 404, "no model"),
        ({"prompt": "x " * 5000}, 400, "context"),
        ({"max_tokens": 4096}, 400, "context"),
        ({"guided_choice": ["yes", "no"]}, 400, "guided_choice"),
        ({"prompt": "x" * 60_000}, 413, "limit"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [10**6]}, 400, "base's"),
        ({"prompt": "\ud800"}, 400, "prompt"),
        ({"prompt": ["a"] * 13}, 400, "at most 12"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"logit_bias": {"99999": 1}}, 400, "base's"),
        ({"stop": ""}, 400, "stop"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"suffix": "."}, 400, "suffix"),
        ({"skip_special_tokens": False}, 400, "skip_special_tokens"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"\ud800": 2}, 400, ""),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, changes, status, word):
    body = json.dumps({"model": "built", "prompt": "a"} | changes)
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("completions", content=body, headers=headers)
    assert reply.status_code == status
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    assert word in reply.json()["error"]["message"]


def test_fields_that_change_nothing_are_accepted(server):
    idle = {"user": "u", "best_of": 1, "suffix": None, "bad_words": [], "ignore_eos": False}
    assert complete(server, "a", extra_body=idle).choices == complete(server, "a").choices


def test_other_wrong_calls(server):
    replies = [
        server.http.post("completions", content="{", headers={"Content-Type": "application/json"}),
        server.http.post("completions", content=(b" " * 1000 for _ in range(60))),
        server.http.post("embeddings", json={"model": "base", "input": "a"}),
        server.http.get("completions"),
        server.http.get("nothing"),
        httpx2.get(f"{server.url}/models"),
        httpx2.delete(f"{server.url}/models/built", headers={"Authorization": "Bearer wrong"}),
    ]
    assert [reply.status_code for reply in replies] == [400, 413, 400, 405, 404, 401, 401]
    assert all(reply.json()["error"]["message"] for reply in replies)


def open_request(server, **options):
    body = json.dumps({"model": "built", "prompt": "a", **ENDLESS, **options})
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_empties_when_its_clients_leave(server, stream):
    with open_request(server, n=12, stream=stream):
        server.wait_for(running=3, waiting=9)
        assert complete(server, "a").choices  # One request takes neither all places nor the queue.
        with open_request(server, n=4), open_request(server, n=4):
            server.wait_for(running=4, waiting=16)
            with pytest.raises(openai.RateLimitError):
                complete(server, "a")
    server.wait_for(running=0, waiting=0)


def test_an_answered_request_leaves_room_at_once():
    class Worker(list):
        add = list.append

        def step(self):
            self.pop().finish()
            asked.set_result(in_passing_thread(scheduler.check_room, 1).exception())

    asked, scheduler = Future(), Scheduler(Worker(), max_batch=1, max_jobs=1)
    scheduler.submit([Job()])
    scheduler.start()
    assert asked.result(60) is None
    scheduler.stop()


def test_a_request_keeps_its_pack_while_packs_change(server, vocab, folder):
    def install(name):
        shutil.rmtree(folder / "packs" / "new", ignore_errors=True)
        shutil.copytree(folder / "packs" / name, folder / "packs" / "new")
        assert server.http.put("models/new").json()["id"] == "new"

    install("built")
    long = {"max_tokens": 300, "logit_bias": {"2": -100}}
    stream = complete(server, TEXTS[3], "new", stream=True, **long)
    install("listed")
    assert complete(server, TEXTS[3], "new").choices[0].text == expected(vocab, TEXTS[3], "listed")
    assert server.client.models.delete("new").deleted
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == complete(server, TEXTS[3], "built", **long).choices[0].text
    with pytest.raises(openai.NotFoundError):
        complete(server, "a", "new")


def test_only_packs_in_the_folder_can_be_loaded(server, folder):
    for name in "%2e%2e", "..%2Fmodel", "missing", "base":
        assert server.http.put(f"models/{name}").status_code == 404
    refusal = server.http.put("models/other")
    assert refusal.status_code == 400
    assert "another base" in refusal.text and str(folder) not in refusal.text
    assert server.http.delete("models/base").status_code == 400


def test_it_stops_only_when_an_open_request_is_answered(folder, vocab):
    with serving(folder / "packs" / "built", "--model", folder / "model", "--exact") as server:
        assert complete(server, TEXTS[4]).choices[0].text == expected(vocab, TEXTS[4], "base")
        stream = complete(server, "a", stream=True, **ENDLESS | {"max_tokens": 300})
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_shutdown_gets_an_error_in_openais_shape(folder, vocab):
    hurried = "from sidevocab import cli; import sidevocab.serving.transport as p; "
    hurried += "p._GRACE_SECONDS = 0; cli.main()"
    arguments = folder / "packs" / "built", "--model", folder / "model"
    with serving(*arguments, program=["-c", hurried]) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(complete, server, "a", n=4, **ENDLESS)
        stream = complete(server, "a", stream=True, **ENDLESS)
        server.wait_for(running=5)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="server stopped"):
            list(stream)
        assert whole.exception().status_code == 503
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--host", "0.0.0.0"], "API key"),
        (["--exact", "--read-only"], "not both"),
        (["--allow-origin", "*"], "API key"),
        (["--allow-origin", "localhost:3000"], "An origin is like"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_loaded(options, word, monkeypatch):
    monkeypatch.delenv("SIDEVOCAB_API_KEY", raising=False)
    with pytest.raises(SideVocabError, match=word):
        CliRunner().invoke(app, ["serve", "missing", *options], catch_exceptions=False)
