"""Run an export beside its base in llama.cpp, through token ids. It needs llama-server."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from scoring import encode, evenly, passages, percent, read_lines, report
from transformers import AutoModelForCausalLM, AutoTokenizer

from sidevocab.exporting.gguf import GGUF_FILE, write_gguf

_HOST = "127.0.0.1"
_SECONDS_TO_START = 60
_GREEDY = {"temperature": 0, "cache_prompt": False, "return_tokens": True}


def main(base, export, test, count, tokens):
    """Print what the base does in llama.cpp, what the export does, and how it reads plain text."""
    base_tokenizer = AutoTokenizer.from_pretrained(base)
    prompts = evenly(passages(read_lines(test), 200), count)
    with TemporaryDirectory() as folder:
        write_gguf(base, Path(folder, GGUF_FILE), base_tokenizer)
        with _serving(Path(folder, GGUF_FILE)) as ask:
            report(base=_compare_with_transformers(base, ask, prompts, tokens))
    with _serving(Path(export, GGUF_FILE)) as ask:
        report(export=_compare_with_transformers(export, ask, prompts, tokens))
        same = [ask("/tokenize", content=p)["tokens"] == encode(base_tokenizer, p) for p in prompts]
        report(text_gives_base_ids=sum(same))


@torch.no_grad()
def _compare_with_transformers(checkpoint, ask, prompts, tokens):
    model = AutoModelForCausalLM.from_pretrained(checkpoint).float()
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    encoded, same_tokens, same_texts = [encode(tokenizer, text) for text in prompts], [], 0
    for prompt in encoded:
        reply = ask("/completion", prompt=prompt, n_predict=tokens, **_GREEDY)
        ids = torch.tensor(prompt + reply["tokens"])
        best = model(ids[None, :-1]).logits[0, len(prompt) - 1 :].argmax(-1)
        same_tokens += (best == ids[len(prompt) :]).tolist()
        text = tokenizer.decode(reply["tokens"], skip_special_tokens=True)
        # A reply may end inside a character.
        same_texts += text.rstrip("\ufffd") == reply["content"].rstrip("\ufffd")
    return {
        "tokens_read": sum(map(len, encoded)),
        "as_in_transformers": percent(sum(same_tokens) / len(same_tokens)),
        "decoded_alike": same_texts,
    }


@contextmanager
def _serving(file):
    """Run llama-server on a free port, and yield a function that posts a request to it."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    options = {"model": file, "host": _HOST, "port": port, "ctx-size": 2048, "parallel": 1}
    options |= {"threads": 1, "cache-ram": 0, "poll": 0}
    command = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    with subprocess.Popen(["llama-server", "--log-disable", *command]) as process:
        try:
            for _ in range(5 * _SECONDS_TO_START):
                with suppress(OSError):
                    _ask(port, "/completion", prompt="Hello", n_predict=0)
                    break
                time.sleep(0.2)
            yield partial(_ask, port)
        finally:
            process.terminate()


def _ask(port, path, **request):
    connection = http.client.HTTPConnection(_HOST, port)
    connection.request("POST", path, json.dumps(request))
    with connection.getresponse() as response:
        if response.status != http.HTTPStatus.OK:
            raise OSError(response.read().decode())
        return json.load(response)
