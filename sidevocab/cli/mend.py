from pathlib import Path
from typing import Annotated, Literal

import typer

from sidevocab.cli.display import save_and_report
from sidevocab.cli.options import (
    Column,
    Encoding,
    LocalModel,
    Out,
    Overwrite,
    PackName,
    base_of,
    check_outputs,
    load_base,
)


def mend(
    pack: PackName,
    report: Annotated[Path, typer.Argument(help="The JSON that eval wrote for this pack.")],
    how: Annotated[
        Literal["prune", "pull", "retrain"],
        typer.Option(help="Remove them, pull them towards related words, or train them anew."),
    ],
    out: Out,
    text: Annotated[list[Path] | None, typer.Option(help="The corpus to retrain on.")] = None,
    tokens: Annotated[int | None, typer.Option(help="How much text to retrain on.")] = None,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Deal with the terms that scored badly in eval."""
    from sidevocab import mending
    from sidevocab.evaluation.report import Report
    from sidevocab.inputs.corpus_files import read_documents
    from sidevocab.pack import Pack

    check_outputs(out, overwrite=overwrite)
    old, found = Pack.from_pretrained(pack), Report.load(report)
    documents = read_documents(text, column=column, encoding=encoding) if text else None
    base, tokenizer = (None, None) if how == "prune" else load_base(*base_of(old, model))
    new = mending.mend(base, tokenizer, old, found, how, documents, tokens=tokens)
    print(f"Terms that scored badly: {len(found.poor_terms):,}\n")
    save_and_report(new, out, overwrite=overwrite)
