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
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, product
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
from sidevocab.model.loading import load_config, load_model, load_tokenizer

warnings.filterwarnings("ignore", "deprecated$")  # openai says so of completions.

_KEY = "benchmark"
_SECONDS_TO_START = 300
# Ample for the load. By default, transformers' cache takes most of the free memory.
_PEER_OPTIONS = "--continuous-batching", "--cb-num-blocks", 32, "--cb-max-batch-tokens", 512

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


async def load(url: str, clients: list[list[Case]], tokens: int) -> tuple[int, list[str]]:
    """Have each client send its requests in turn. Return the count of tokens, and the replies."""
    async with openai.AsyncOpenAI(base_url=url, api_key=_KEY, max_retries=0) as client:

        async def send(cases: list[Case]) -> list[openai.types.Completion]:
            return [await complete(client, case, tokens) for case in cases]

        replies = [reply for own in await asyncio.gather(*map(send, clients)) for reply in own]
    texts = [reply.choices[0].text for reply in replies]
    return sum(reply.usage.completion_tokens for reply in replies), texts


@contextmanager
def resumed(server: psutil.Process) -> Iterator[None]:
    """Let a server run for a block, and keep it off the processor afterwards."""
    family = [server, *server.children(recursive=True)]
    for process in family:
        process.resume()
    yield
    for process in family:
        process.suspend()


def processor_seconds(server: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in [server, *server.children(recursive=True)])


@app.command()
def throughput(
    packs: Packs,
    tests: Tests,
    clients: int = 8,
    rounds: Annotated[int, typer.Option(help="In each, every server takes a turn.")] = 3,
    tokens: int = 64,
    prompt_bytes: int = 300,
    exact: bool = False,
    peer: Annotated[bool, typer.Option(help="Also run transformers serve.")] = True,
    model: LocalModel = None,
) -> None:
    """Time greedy completions for many clients, with packs and without, and for one client."""
    base, _ = base_of(Pack.from_pretrained(packs[0]), model)
    dtypes = load_model(base).dtype, load_config(base).dtype  # Ours, and the peer's default.
    dtypes = list(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes))
    cases = cases_for(tests, clients, rounds + 1, prompt_bytes)
    with ExitStack() as stack:
        ours = stack.enter_context(serving(packs, clients, base, *["--exact"] * exact))
        turns = {"packs": (*ours, None), "plain base": (*ours, "base")}
        for dtype in dtypes if peer else ():
            command = "transformers.cli.transformers", "serve", base, "--log-level", "error"
            server = stack.enter_context(running(*command, "--dtype", dtype, *_PEER_OPTIONS))
            turns[f"transformers serve, {dtype}"] = *server, base
        turns["packs, one client"] = turns["packs"]
        for _, process, _ in turns.values():  # A suspended process wouldn't end.
            for each in process, *process.children(recursive=True):
                stack.callback(each.resume)

        totals, texts = {label: Counter[str]() for label in turns}, {}
        for number, (label, (url, process, name)) in product(range(rounds + 1), turns.items()):
            sent = [[own[number]._replace(model=name or own[number].model)] for own in cases]
            if label == "packs, one client":
                if number != rounds:
                    continue
                sent = [[case for [case] in sent]]
            with resumed(process):
                began, used = time.perf_counter(), processor_seconds(process)
                count, texts[label] = asyncio.run(load(url, sent, tokens if number else 4))
                seconds, used = time.perf_counter() - began, processor_seconds(process) - used
            if number:  # The first round only warms up.
                size = len("".join(texts[label]).encode())
                totals[label].update(tokens=count, bytes=size, seconds=seconds, used=used)
    for label, total in totals.items():
        rates = {
            "tokens_a_second": total["tokens"] / total["seconds"],
            "tokens_a_processor_second": total["tokens"] / total["used"],
            "bytes_a_processor_second": total["bytes"] / total["used"],
        }
        print(json.dumps({label: {name: round(rate, 1) for name, rate in rates.items()}}))
    same = sum(map(str.__eq__, texts["packs"], texts["packs, one client"]))
    print(json.dumps({"same text": [same, clients], "dtype": dtypes[0]}))


@contextmanager
def in_fp32(base: str) -> Iterator[str]:
    """Yield a copy of the base. In half precision, a row's company would change its greedy text."""
    with TemporaryDirectory() as folder:
        load_model(base, dtype="float32").save_pretrained(folder)
        load_tokenizer(base).save_pretrained(folder)
        yield folder


@app.command()
def soak(
    packs: Packs, tests: Tests, requests: int = 2000, tokens: int = 12, model: LocalModel = None
) -> None:
    """Mix good requests with swaps, disconnects and bad ones. Any loss gives status 1."""
    base, _ = base_of(Pack.from_pretrained(packs[0]), model)
    cases = [case for own in cases_for(tests, 4, 6, 100) for case in own]
    with in_fp32(base) as folder, serving(packs, 4, folder) as (url, process):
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
