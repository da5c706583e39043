"""A real `sidevocab serve` process, and the official client for it."""

import subprocess
import sys
import time
from contextlib import contextmanager

import httpx2
import openai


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
def serving(*arguments, key=None):
    options = ["--port", "0", *(["--api-key", key] if key else [])]
    command = [sys.executable, "-m", "sidevocab", "serve", *map(str, arguments), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, process.stdout.readline().split()[-1], key)
        finally:
            process.terminate()
            assert process.wait(60) == 0
