"""`sidevocab serve` under load: python benchmarks/server.py throughput|soak PACK... --test TEXT...

Each pack has its own text, from which its clients take their prompts.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import httpx2
import openai
import psutil
import typer
from scoring import evenly, passages, read_lines

from sidevocab import Pack
from sidevocab.cli.options import LocalModel, base_of

warnings.filterwarnings("ignore", "deprecated$")  # openai says so of completions.

_KEY = "benchmark"
_SECONDS_TO_START = 300

Packs = Annotated[list[Path], typer.Argument(help="Folders. Each serves under several names.")]
Tests = Annotated[list[Path], typer.Option("--test", help="For each pack, text of its domain.")]

app = typer.Typer()


class Case(NamedTuple):
    model: str
    prompt: str


@contextmanager
def running(*arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    """Run a module that serves on `--port`, and yield its URL and process once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", port]
    command = [sys.executable, "-m", *map(str, [*arguments, *address])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            for _ in range(_SECONDS_TO_START * 2):
                with suppress(httpx2.TransportError):
                    if process.poll() is not None or httpx2.get(f"http://127.0.0.1:{port}/health"):
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def serving(
    packs: Sequence[Path], count: int, base: str, *options: str
) -> Iterator[tuple[str, psutil.Process]]:
    """Serve `count` packs, named 0, 1, ..., which are `packs` in turn."""
    with TemporaryDirectory() as folder:
        links = [Path(folder, str(number)) for number in range(count)]
        for link, pack in zip(links, cycle(packs)):
            link.symlink_to(pack.absolute())
        arguments = *links, "--model", base, "--api-key", _KEY, *options
        with running("sidevocab", "serve", *arguments) as server:
            yield server


def cases_for(tests: Sequence[Path], clients: int, each: int, size: int) -> list[list[Case]]:
    """Return the requests of each client. Client `i` uses the pack `i`."""
    cases = []
    for number, test in zip(range(clients), cycle(tests)):
        prompts = evenly(passages(read_lines(test), size), clients * each)[number::clients]
        cases.append([Case(str(number), prompt) for prompt in prompts])
    return cases


async def complete(client: openai.AsyncOpenAI, case: Case, tokens: int) -> openai.types.Completion:
    return await client.completions.create(**case._asdict(), max_tokens=tokens, temperature=0)


async def load(url: str, clients: list[list[Case]], tokens: int) -> tuple[dict, list[str]]:
    """Have each client send its requests in turn. Return the rates, and all the replies."""
    async with openai.AsyncOpenAI(base_url=url, api_key=_KEY, max_retries=0) as client:

        async def send(cases: list[Case]) -> list[openai.types.Completion]:
            return [await complete(client, case, tokens) for case in cases]

        began = time.perf_counter()
        replies = [reply for own in await asyncio.gather(*map(send, clients)) for reply in own]
        seconds = time.perf_counter() - began
    texts = [reply.choices[0].text for reply in replies]
    return {
        "seconds": round(seconds, 1),
        "tokens_a_second": round(sum(r.usage.completion_tokens for r in replies) / seconds, 1),
        "bytes_a_second": round(sum(len(text.encode()) for text in texts) / seconds, 1),
    }, texts


@app.command()
def throughput(
    packs: Packs,
    tests: Tests,
    clients: int = 8,
    requests: Annotated[int, typer.Option(help="For each client.")] = 2,
    tokens: int = 64,
    prompt_bytes: int = 300,
    exact: bool = False,
    peer: Annotated[bool, typer.Option(help="Also run transformers serve, in both ways.")] = True,
    model: LocalModel = None,
) -> None:
    """Time greedy completions: one client, many, and many on the plain base."""
    base, _ = base_of(Pack.from_pretrained(packs[0]), model)
    cases = cases_for(tests, clients, requests + 1, prompt_bytes)

    def measure(label: str, url: str, name: str | None = None, *, alone: bool = False) -> list[str]:
        named = [[case._replace(model=name or case.model) for case in own] for own in cases]
        warm_up, timed = [own[:1] for own in named], [own[1:] for own in named]
        if alone:
            warm_up, timed = ([[case for own in part for case in own]] for part in (warm_up, timed))
        asyncio.run(load(url, warm_up, tokens // 4))
        rates, texts = asyncio.run(load(url, timed, tokens))
        print(json.dumps({label: rates}), flush=True)
        return texts

    with serving(packs, clients, base, *["--exact"] * exact) as (url, _):
        alone = measure("one client", url, alone=True)
        together = measure(f"{clients} clients", url)
        same = sum(a == b for a, b in zip(alone, together, strict=True))
        print(json.dumps({"same text": [same, len(alone)]}), flush=True)
        measure(f"{clients} clients, plain base", url, "base")
    for options in ([], ["--continuous-batching"]) if peer else ():
        command = "transformers.cli.transformers", "serve", base, "--log-level", "error", *options
        with running(*command) as (url, _):
            measure(" ".join(["transformers serve", *options]), url, base)


@app.command()
def soak(
    packs: Packs, tests: Tests, requests: int = 2000, tokens: int = 12, model: LocalModel = None
) -> None:
    """Mix good requests with swaps, disconnects and bad ones. Any loss gives status 1."""
    base, _ = base_of(Pack.from_pretrained(packs[0]), model)
    cases = [case for own in cases_for(tests, 4, 6, 100) for case in own]
    with serving(packs, 4, base) as (url, process):
        _, texts = asyncio.run(load(url, [cases], tokens))
        expected = dict(zip(cases, texts, strict=True))
        outcomes, megabytes = Counter[str](), []
        for part in range(10):
            outcomes += asyncio.run(
                _mix(url, expected, requests // 10, tokens, random.Random(part))
            )
            megabytes.append(process.memory_info().rss // 10**6)
        time.sleep(1)
        health = httpx2.get(url.removesuffix("v1") + "health").json()
    print(json.dumps({"outcomes": outcomes, "megabytes": megabytes, "at the end": health}))
    raise typer.Exit(bool(outcomes["LOST"] or outcomes["WRONG"] or health["running"]))


async def _mix(
    url: str, expected: dict[Case, str], count: int, tokens: int, rng: random.Random
) -> Counter[str]:
    places = asyncio.Semaphore(16)

    async def send(client: openai.AsyncOpenAI, kind: str, case: Case) -> str:
        if kind == "swapped":
            await client.put(f"/models/{case.model}", cast_to=object)
        elif kind == "left":
            options = {"max_tokens": 20 * tokens, "stream": True}
            async with await client.completions.create(**case._asdict(), **options) as stream:
                await anext(stream)
        elif kind == "refused":
            with suppress(openai.BadRequestError):
                await complete(client, case, rng.choice([0, 10**6]))
                return "WRONG"
        elif (await complete(client, case, tokens)).choices[0].text != expected[case]:
            return "WRONG"
        return kind

    async def outcome(client: openai.AsyncOpenAI, kind: str, case: Case) -> str:
        async with places:
            with suppress(openai.APIError):
                return await send(client, kind, case)
            return "LOST"

    kinds = rng.choices(["answered", "left", "refused", "swapped"], [78, 10, 10, 2], k=count)
    async with openai.AsyncOpenAI(base_url=url, api_key=_KEY, max_retries=0) as client:
        sent = (outcome(client, kind, rng.choice(list(expected))) for kind in kinds)
        return Counter(await asyncio.gather(*sent))


if __name__ == "__main__":
    app()
