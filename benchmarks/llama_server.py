"""An export beside its base in llama.cpp, through token ids. It needs llama-server on the PATH.

    python benchmarks/llama_server.py BASE EXPORT TEST_FILE

EXPORT was written with --gguf. No pack is loaded.
"""

import http.client
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from scoring import encode, evenly, passages, percent, read_lines
from speed import in_turns
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from sidevocab.exporting.gguf import GGUF_FILE, write_gguf

_HOST = "127.0.0.1"
_SECONDS_TO_START = 60


@dataclass
class Server:
    port: int
    tokenizer: PreTrainedTokenizerBase
    replies: dict[str, dict[str, Any]] = field(default_factory=dict)

    def ask(self, path: str, **request: Any) -> dict[str, Any]:
        connection = http.client.HTTPConnection(_HOST, self.port)
        connection.request("POST", path, json.dumps(request))
        with connection.getresponse() as response:
            if response.status != http.HTTPStatus.OK:
                raise OSError(response.read().decode())
            return json.load(response)

    def read(self, text: str) -> None:
        self._complete(text, 0)

    def write(self, text: str, tokens: int) -> None:
        try:
            self.replies[text] = self._complete(text, tokens)
        except OSError as error:
            if "Failed to parse" not in str(error):  # It gives up on a reply with broken UTF-8.
                raise

    def _complete(self, text: str, tokens: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "cache_prompt": False, "return_tokens": True}
        ids = encode(self.tokenizer, text)
        return self.ask("/completion", prompt=ids, n_predict=tokens, **greedy)


@contextmanager
def serving(checkpoint: str, file: Path) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    options = {"model": file, "host": _HOST, "port": port, "threads": os.cpu_count()}
    options |= {"ctx-size": 2048, "parallel": 1, "cache-ram": 0, "poll": 0}
    command = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    server = Server(port, AutoTokenizer.from_pretrained(checkpoint))
    with subprocess.Popen(["llama-server", "--log-disable", *command]) as process:
        try:
            for _ in range(5 * _SECONDS_TO_START):
                with suppress(OSError):
                    server.read("Hello")
                    break
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


@torch.no_grad()
def agreement(checkpoint: str, server: Server, prompts: Sequence[str]) -> float:
    """Return the share of the server's tokens that transformers would choose too."""
    model, same = AutoModelForCausalLM.from_pretrained(checkpoint).float(), []
    for text in prompts:
        prompt = encode(server.tokenizer, text)
        ids = torch.tensor(prompt + server.replies[text]["tokens"])
        best = model(ids[None, :-1]).logits[0, len(prompt) - 1 :].argmax(-1)
        same += (best == ids[len(prompt) :]).tolist()
    return percent(sum(same) / len(same))


def main(
    base: str,
    export: str,
    test: Annotated[Path, typer.Argument(help="Domain text, one document a line.")],
    count: Annotated[
        int, typer.Option(min=1, help="How many passages to read and go on from.")
    ] = 16,
    tokens: Annotated[int, typer.Option(min=1, help="How many to write after each.")] = 48,
) -> None:
    lines = read_lines(test)
    texts, prompts = (evenly(passages(lines, size), count) for size in (1000, 200))
    with ExitStack() as stack:
        base_gguf = Path(stack.enter_context(TemporaryDirectory()), GGUF_FILE)
        write_gguf(base, base_gguf, AutoTokenizer.from_pretrained(base))
        plain = stack.enter_context(serving(base, base_gguf))
        packed = stack.enter_context(serving(export, Path(export, GGUF_FILE)))
        reading = in_turns(plain.read, packed.read, texts)
        writing = in_turns(*(lambda t, s=s: s.write(t, tokens) for s in (plain, packed)), prompts)
        own_ids = [packed.ask("/tokenize", content=text)["tokens"] for text in texts]

    answered = [text for text in prompts if text in plain.replies and text in packed.replies]
    seconds = [pair for text, pair in zip(prompts, writing, strict=True) if text in answered]
    for side, (checkpoint, server) in enumerate([(base, plain), (export, packed)]):
        replies = [server.replies[text] for text in answered]
        written = [token_id for reply in replies for token_id in reply["tokens"]]
        new_text = "".join(reply["content"] for reply in replies)
        figures = {
            "tokens_read": sum(len(encode(server.tokenizer, text)) for text in texts),
            "bytes_read_a_second": _rate("".join(texts), [pair[side] for pair in reading]),
            "bytes_written_a_second": _rate(new_text, [pair[side] for pair in seconds]),
            "broken_replies": sum(text not in server.replies for text in prompts),
            "terms_written": percent(
                sum(i >= len(plain.tokenizer) for i in written) / len(written)
            ),
            "as_in_transformers": agreement(checkpoint, server, answered),
            "decoded_alike": sum(_decodes_alike(server.tokenizer, reply) for reply in replies),
            "sample": [answered[0], replies[0]["content"]],
        }
        print(json.dumps({("base", "export")[side]: figures}, ensure_ascii=False))
    shared = [_shared_bytes(*(s.replies[t]["content"] for s in (plain, packed))) for t in answered]
    as_text = sum(ids == encode(plain.tokenizer, t) for ids, t in zip(own_ids, texts, strict=True))
    print(json.dumps({"bytes_before_texts_part": shared, "text_gives_base_ids": as_text}))


def _decodes_alike(tokenizer: PreTrainedTokenizerBase, reply: dict[str, Any]) -> bool:
    """Tell whether the text is the same but for its end, which may lie inside a character."""
    text = tokenizer.decode(reply["tokens"], skip_special_tokens=True)
    return text.rstrip("\ufffd") == reply["content"].rstrip("\ufffd")


def _shared_bytes(first: str, second: str) -> int:
    pairs = zip(first.encode(), second.encode(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _rate(text: str, seconds: Sequence[float]) -> int:
    return round(len(text.encode()) / sum(seconds))


if __name__ == "__main__":
    typer.run(main)
