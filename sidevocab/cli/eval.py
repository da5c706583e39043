from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import console, plain_table, visible
from sidevocab.cli.options import (
    CORPUS,
    AllowOtherWeights,
    Column,
    Encoding,
    LocalModel,
    Overwrite,
    PackName,
    base_of,
    load_base,
)

_CHECK_FAILED = 3
_TERMS_SHOWN = 8
_VERDICTS = {
    True: Text("pass", "green"),
    False: Text("FAIL", "bold red"),
    None: Text("skip", "dim"),
}


def eval(
    pack: PackName,
    text: Annotated[list[Path], CORPUS],
    ordinary: Annotated[
        list[Path] | None, typer.Option(help="Text from outside the domain. Repeat for more.")
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .json or .html file, or one of each.")
    ] = None,
    passages: Annotated[int, typer.Option(min=1, help="How many the model reads.")] = 48,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure a pack beside its base on new text. Exits with 3 if a check fails."""
    from sidevocab.evaluation.examination import evaluate
    from sidevocab.evaluation.report import check_destination
    from sidevocab.inputs.corpus_files import read_documents
    from sidevocab.pack import Pack

    paths = [path.expanduser() for path in out or []]
    for path in paths:
        check_destination(path, overwrite=overwrite)
    loaded = Pack.from_pretrained(pack)
    documents = read_documents(text, column=column, encoding=encoding)
    others = read_documents(ordinary, column=column, encoding=encoding) if ordinary else None
    report = evaluate(
        *load_base(*base_of(loaded, model)),
        loaded,
        documents,
        ordinary=others,
        passages=passages,
        allow_other_weights=allow_other_weights,
    )
    figures, checks = plain_table("", "Base", "Pack", "Change"), plain_table("", "Check", "")
    for figure in report.figures.values():
        figures.add_row(figure.label, f"{figure.base:,.10g}", f"{figure.pack:,.10g}", figure.remark)
    for check in report.checks:
        checks.add_row(_VERDICTS[check.passed], check.label, check.detail)
    console().print(f"{report.title}\n", figures, "", checks)
    if poor := report.poor_terms:
        examples = ", ".join(f"⟦{visible(term)}⟧" for term in poor[:_TERMS_SHOWN])
        console().print(
            f"\nTerms that score badly: {len(poor):,}, such as {examples}. See sidevocab mend."
        )
    for path in paths:
        report.save(path, overwrite=overwrite)
    if not report.passed:
        raise typer.Exit(_CHECK_FAILED)
