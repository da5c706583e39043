"""The `serve` command."""

import re
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sidevocab.cli.options import (
    AllowOtherWeights,
    Exact,
    LocalModel,
    MergeTerms,
    ReadOnly,
    base_of,
    expand_user,
    load_base,
    load_wrapped,
)
from sidevocab.errors import SideVocabError
from sidevocab.serving.rules import ServerConfig, name_of

if TYPE_CHECKING:
    from fastapi import FastAPI

_limit = partial(typer.Option, rich_help_panel="Limits")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")


def serve(
    packs: Annotated[
        list[str],
        typer.Argument(metavar="PACK...", help="Folders or Hub ids for one base, or a checkpoint."),
    ],
    model: LocalModel = None,
    engine: Annotated[
        Literal["embedded", "vllm"], typer.Option(help="Options after -- go to vLLM.")
    ] = "embedded",
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SIDEVOCAB_API_KEY", help="A key that requests must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="An origin to allow for CORS, such as http://localhost:3000."),
    ] = None,
    pack_dir: Annotated[
        Path | None,
        typer.Option(help="A folder of packs to load by name later.", callback=expand_user),
    ] = None,
    exact: Exact = False,
    merge_terms: MergeTerms = None,
    read_only: ReadOnly = False,
    allow_other_weights: AllowOtherWeights = False,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Truncate a text that is too long to embed.")
    ] = False,
    max_batch: Annotated[int, _limit(min=1, help="Sequences in a batch.")] = ServerConfig.max_batch,
    max_queue: Annotated[int, _limit(min=0, help="Queued sequences.")] = ServerConfig.max_queue,
    max_context: Annotated[
        int, _limit(min=2, help="Prompt and reply tokens.")
    ] = ServerConfig.max_context,
    max_body: Annotated[int, _limit(min=1, help="Bytes in a request.")] = ServerConfig.max_body,
) -> None:
    """Serve packs through OpenAI's API. Each is a model, named after its folder, beside "base"."""
    sources = list(takewhile(lambda word: not word.startswith("-"), packs))
    packs, vllm_options = sources, packs[len(sources) :]
    if not packs or (vllm_options and engine != "vllm"):
        raise SideVocabError("Give the packs first. Options after -- need --engine vllm.")
    if engine == "vllm" and not find_spec("vllm"):
        raise SideVocabError('vLLM is an extra. In your clone, run: pip install ".[vllm]"')
    if not all(map(find_spec, ["fastapi", "llguidance", "uvicorn"])):
        raise SideVocabError('Serving needs an extra. In your clone, run: pip install ".[serve]"')
    if exact and (read_only or merge_terms):
        other = "--read-only" if read_only else "--merge-terms"
        raise SideVocabError(f"Give --exact or {other}, not both.")
    if pack_dir and not pack_dir.is_dir():
        raise SideVocabError(f"--pack-dir needs a folder, and {pack_dir} isn't one.")
    origins = tuple(_checked_origin(origin, api_key) for origin in allow_origin or ())
    from sidevocab.serving import transport

    with transport.bind(host, port, api_key) as listener:
        flags = {"exact": exact, "read_only": read_only, "allow_other_weights": allow_other_weights}
        options = {name: True for name, is_given in flags.items() if is_given}
        if merge_terms is not None:
            options["merge_terms"] = merge_terms
        limits = max_batch, max_queue, max_context, max_body
        config = ServerConfig(api_key, pack_dir, options, *limits, origins, truncate)
        if engine == "vllm":
            from sidevocab.pack import Pack
            from sidevocab.serving.vllm.launch import launch

            base = base_of(Pack.from_pretrained(packs[0]), model)
            launch(packs, base, (host, listener.getsockname()[1]), config, vllm_options)
        from sidevocab.serving.engine import in_passing_thread

        transport.serve(in_passing_thread(_load, packs, model, config).result(), listener)


def _checked_origin(origin: str, api_key: str | None) -> str:
    if origin == "*" and not api_key:
        raise SideVocabError("Allowing every origin needs an API key. Set SIDEVOCAB_API_KEY.")
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise SideVocabError(f"An origin is like http://localhost:3000, unlike {origin!r}.")
    return origin


def _load(packs: list[str], model: str | None, config: ServerConfig) -> "FastAPI":
    from sidevocab.integrations.checkpoint_index import INDEX, locate_checkpoint
    from sidevocab.pack import Pack
    from sidevocab.serving.app import create_app
    from sidevocab.wrapper import wrap

    checkpoint = next((path for path in packs if (locate_checkpoint(path) / INDEX).exists()), None)
    if checkpoint is None:
        vocab = wrap(*load_base(*base_of(Pack.from_pretrained(packs[0]), model)))
        return create_app(vocab, packs, config)
    if len(packs) > 1 or config.pack_dir:
        raise SideVocabError(
            f"{checkpoint} is a checkpoint, which may have changed its base. Serve it alone, with "
            "no other pack and no --pack-dir."
        )
    vocab = load_wrapped(checkpoint, model, **config.load_options)
    return create_app(vocab, [], config, name_of(checkpoint))
