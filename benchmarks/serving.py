"""Compare `sidevocab serve` with `transformers serve`: python benchmarks/serving.py PACK TEST

Each client has its own copy of the pack. The servers take turns, and the idle ones are suspended.
"""

import asyncio
import socket
import subprocess
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import httpx2
import openai
import psutil
import typer
from scoring import LocalModel, TestFile, evenly, passages, read_lines, report
from transformers import AutoConfig

import sidevocab

warnings.filterwarnings("ignore", "deprecated$")  # openai says so of completions.

_KEY = "benchmark"
_HOST = "127.0.0.1"
_SECONDS_TO_START = 300
_PROMPT_BYTES = 300
_WARM_UP_TOKENS = 4
# Ample for the load. By default, transformers' KV cache takes most of the free memory.
_PEER_OPTIONS = "--continuous-batching", "--cb-num-blocks", 32, "--cb-max-batch-tokens", 512


class Request(NamedTuple):
    model: str
    prompt: str


class Server(NamedTuple):
    """A server that this script started."""

    url: str
    process: psutil.Process

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=_KEY, max_retries=0)


@contextmanager
def running(*arguments: object) -> Iterator[Server]:
    """Run a Python module that serves on `--port`, and yield it once it is healthy."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *map(str, [*arguments, "--host", _HOST, "--port", port])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        server = Server(f"http://{_HOST}:{port}", psutil.Process(process.pid))
        try:
            for _ in range(_SECONDS_TO_START * 2):
                with suppress(httpx2.TransportError):
                    if process.poll() is not None or httpx2.get(f"{server.url}/health"):
                        break
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()


@contextmanager
def serving_copies(pack: Path, count: int, base: str) -> Iterator[Server]:
    """Run `sidevocab serve` with `count` copies of a pack, named "0", "1" and so on."""
    with TemporaryDirectory() as folder:
        links = [Path(folder, str(number)) for number in range(count)]
        for link in links:
            link.symlink_to(pack.absolute())
        with running("sidevocab", "serve", *links, "--model", base, "--api-key", _KEY) as server:
            yield server


async def complete(
    client: openai.AsyncOpenAI, request: Request, tokens: int
) -> openai.types.Completion:
    return await client.completions.create(**request._asdict(), max_tokens=tokens, temperature=0)


async def send(
    server: Server, clients: Sequence[Sequence[Request]], tokens: int
) -> list[openai.types.Completion]:
    """Run the clients at once, each of which sends its own requests one after another."""
    async with server.client() as client:

        async def in_order(requests: Sequence[Request]) -> list[openai.types.Completion]:
            return [await complete(client, request, tokens) for request in requests]

        return [reply for own in await asyncio.gather(*map(in_order, clients)) for reply in own]


def take_turn(
    server: Server, clients: Sequence[Sequence[Request]], tokens: int
) -> tuple[Counter[str], list[str]]:
    """Resume a server for some requests. Return the tokens and the time, and the replies."""
    for process in server.processes:
        process.resume()
    began, used = time.perf_counter(), server.cpu_seconds()
    replies = asyncio.run(send(server, clients, tokens))
    totals = Counter(
        tokens=sum(reply.usage.completion_tokens for reply in replies),
        seconds=time.perf_counter() - began,
        cpu_seconds=server.cpu_seconds() - used,
    )
    for process in server.processes:
        process.suspend()
    return totals, [reply.choices[0].text for reply in replies]


def main(
    pack: Annotated[Path, typer.Argument(help="A pack's folder.")],
    test: TestFile,
    clients: Annotated[int, typer.Option(min=1)] = 8,
    rounds: Annotated[int, typer.Option(min=1, help="In each, every server takes a turn.")] = 3,
    tokens: Annotated[int, typer.Option(min=1, help="How many each request asks for.")] = 64,
    peer: Annotated[bool, typer.Option(help="Also run transformers serve.")] = True,
    model: LocalModel = None,
) -> None:
    """Time greedy completions for many clients, with packs and without, and for one client."""
    base = model or sidevocab.Pack.from_pretrained(pack).manifest.base.name
    # The peer runs in our dtype, and in the checkpoint's, which is its default.
    our_dtype = sidevocab.from_pretrained(pack, model).model.dtype
    dtypes = our_dtype, AutoConfig.from_pretrained(base).dtype
    dtype_names = list(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes))
    prompts = evenly(passages(read_lines(test), _PROMPT_BYTES), clients * (rounds + 1))

    with ExitStack() as stack:
        ours = stack.enter_context(serving_copies(pack, clients, base))
        names = [str(number) for number in range(clients)]
        turns = {"packs": (ours, names), "base": (ours, ["base"] * clients)}
        for dtype in dtype_names if peer else ():
            command = "transformers.cli.transformers", "serve", base, "--log-level", "error"
            server = stack.enter_context(running(*command, "--dtype", dtype, *_PEER_OPTIONS))
            turns[f"transformers serve, {dtype}"] = server, [base] * clients
        for server, _ in turns.values():  # A suspended process wouldn't end.
            for process in server.processes:
                stack.callback(process.resume)

        totals, texts = defaultdict(Counter), {}
        for number in range(rounds + 1):  # The first round only warms up.
            batch = prompts[number * clients : (number + 1) * clients]
            length = tokens if number else _WARM_UP_TOKENS
            for label, (server, models) in turns.items():
                requests = [[request] for request in map(Request, models, batch)]
                total, texts[label] = take_turn(server, requests, length)
                if number:
                    totals[label].update(total)
        in_a_row = [list(map(Request, names, batch))]
        totals["packs, one client"], alone = take_turn(ours, in_a_row, tokens)

    for label, total in totals.items():
        report(
            server=label,
            tokens_a_second=round(total["tokens"] / total["seconds"], 1),
            tokens_a_cpu_second=round(total["tokens"] / total["cpu_seconds"], 1),
        )
    report(dtype=dtype_names[0], same_text_alone=sum(map(str.__eq__, texts["packs"], alone)))


if __name__ == "__main__":
    typer.run(main)
