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
    from sidevocab.exporting import folder
    from sidevocab.inputs.corpus_files import read_documents
    from sidevocab.pack import Pack

    folder.check_destination(out, overwrite=overwrite)
    loaded = Pack.from_pretrained(pack)
    documents = read_documents(text, column=column, encoding=encoding) if text else None
    comparison = folder.export(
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
