from pathlib import Path
from typing import Annotated

import typer

from sidevocab.cli.options import (
    AllowOtherWeights,
    Column,
    Encoding,
    LocalModel,
    Overwrite,
    PackName,
    at_home,
    base_of,
    load_base,
)
from sidevocab.files import check_destination


def push(
    pack: PackName,
    repo_id: Annotated[str, typer.Argument(help="As owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone read it.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Upload a pack to the Hugging Face Hub, privately. Read its terms first: inspect --all."""
    from sidevocab.pack import Pack

    loaded = Pack.from_pretrained(pack)
    revision = loaded.push_to_hub(repo_id, private=not public, overwrite=overwrite)
    print(f"Pushed {len(loaded.terms):,} terms to {repo_id}, as revision {revision}.")


def export(
    pack: PackName,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint.", callback=at_home)],
    text: Annotated[
        list[Path] | None,
        typer.Option(help="Text of the domain, to fit and compare it on. Repeat for more."),
    ] = None,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a pack and its base as one ordinary checkpoint, which needs no sidevocab."""
    from sidevocab.data.corpus_files import read_documents
    from sidevocab.exporting import export as exporting
    from sidevocab.pack import Pack

    check_destination(out, exporting.EXPORT_FOLDER, overwrite=overwrite)
    loaded = Pack.from_pretrained(pack)
    documents = read_documents(text, column=column, encoding=encoding) if text else None
    comparison = exporting.export(
        *load_base(*base_of(loaded, model)),
        loaded,
        out,
        documents,
        overwrite=overwrite,
        allow_other_weights=allow_other_weights,
    )
    verdict = "equal to" if comparison.is_exact else "close to"
    print(f"Wrote {out}. {loaded}.")
    print(f"Loaded again, it is {verdict} the wrapped model: {comparison}.")
