"""The `serve` command."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sidevocab.cli.options import (
    AllowOtherWeights,
    LocalModel,
    MergeTerms,
    base_of,
    expand_user,
    load_base,
)
from sidevocab.errors import SideVocabError
from sidevocab.serving.config import ServerConfig

if TYPE_CHECKING:
    from fastapi import FastAPI

_LIMITS = "Limits"


def serve(
    packs: Annotated[
        list[str], typer.Argument(metavar="PACK...", help="Folders or Hub ids, for one base.")
    ],
    model: LocalModel = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SIDEVOCAB_API_KEY", help="For every request to carry.")
    ] = None,
    pack_dir: Annotated[
        Path | None,
        typer.Option(help="Packs in it can be loaded by name later.", callback=expand_user),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Only draft, so that the text is the base's.")
    ] = False,
    merge_terms: MergeTerms = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Shorten prompts, and write base tokens.")
    ] = False,
    allow_other_weights: AllowOtherWeights = False,
    max_batch: Annotated[
        int, typer.Option(min=1, help="Sequences in one pass.", rich_help_panel=_LIMITS)
    ] = ServerConfig.max_batch,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Sequences that wait.", rich_help_panel=_LIMITS)
    ] = ServerConfig.max_queue,
    max_context: Annotated[
        int, typer.Option(min=2, help="Tokens in a prompt and its reply.", rich_help_panel=_LIMITS)
    ] = ServerConfig.max_context,
    max_body: Annotated[
        int, typer.Option(min=1, help="Bytes in a request.", rich_help_panel=_LIMITS)
    ] = ServerConfig.max_body,
) -> None:
    """Serve packs through OpenAI's API. Each is a model, named after its folder, beside "base"."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise SideVocabError('Serving needs an extra. In your clone, run: pip install ".[serve]"')
    if exact and (read_only or merge_terms):
        other = "--read-only" if read_only else "--merge-terms"
        raise SideVocabError(f"Give --exact or {other}, not both.")
    if pack_dir and not pack_dir.is_dir():
        raise SideVocabError(f"--pack-dir needs a folder, and {pack_dir} isn't one.")
    from sidevocab.serving import process

    with process.bind(host, port, api_key) as listener:
        flags = {"exact": exact, "read_only": read_only, "allow_other_weights": allow_other_weights}
        options = {name: True for name, is_given in flags.items() if is_given}
        if merge_terms is not None:
            options["merge_terms"] = merge_terms
        config = ServerConfig(
            api_key, pack_dir, options, max_batch, max_queue, max_context, max_body
        )
        process.serve(partial(_load, packs, model, config), listener)


def _load(packs: list[str], model: str | None, config: ServerConfig) -> "FastAPI":
    from sidevocab.pack import Pack
    from sidevocab.serving.app import create_app
    from sidevocab.wrapper import wrap

    vocab = wrap(*load_base(*base_of(Pack.from_pretrained(packs[0]), model)))
    return create_app(vocab, packs, config)
