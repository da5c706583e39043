"""The server in a process of its own or in this one, and the official client for it."""

import subprocess
import sys
import time
from contextlib import contextmanager

import httpx2
import openai
from fastapi.testclient import TestClient

import sidevocab
from sidevocab.serving.app import create_app
from sidevocab.serving.rules import ServerConfig


class Server:
    def __init__(self, process, url, key):
        self.process, self.url = process, url
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=60)

    def health(self):
        return httpx2.get(self.url.removesuffix("/v1") + "/health").json()

    def wait_for(self, **load):
        for _ in range(1000):
            if load.items() <= self.health().items():
                return
            time.sleep(0.01)
        raise AssertionError(f"The server's load is {self.health()}, and not {load}.")


@contextmanager
def serving(*arguments, key=None, program=("-m", "sidevocab")):
    options = ["--port", "0", *(["--api-key", key] if key else [])]
    command = [sys.executable, *program, "serve", *map(str, arguments), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, process.stdout.readline().split()[-1], key)
        finally:
            process.terminate()
            assert process.wait(60) == 0


def served(model, tokenizer, pack, folder, **settings):
    """Return the wrapped model, and a client of an app in this process that has it as "pack"."""
    pack.save_pretrained(folder / "pack")
    vocab = sidevocab.wrap(model, tokenizer)
    app = create_app(vocab, [str(folder / "pack")], ServerConfig(**settings))
    return vocab, TestClient(app, "http://localhost")


def client_of(http):
    return openai.OpenAI(
        base_url="http://localhost/v1", api_key="none", http_client=http, max_retries=0
    )
