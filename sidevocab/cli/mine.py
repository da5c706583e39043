from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.text import Text

from sidevocab.cli.display import console, plain_table, print_lines, visible
from sidevocab.cli.options import CORPUS, Column, Encoding, ModelName, Overwrite, at_home

_TERMS_SHOWN = 10


def mine(
    model: ModelName,
    corpus: Annotated[list[Path], CORPUS],
    out: Annotated[Path, typer.Option(help="A .csv or .tsv file for the list.", callback=at_home)],
    size: Annotated[int, typer.Option(min=1, help="The most terms to list.")] = 1000,
    kind: Annotated[
        Literal["phrases", "words", "characters", "abbreviations"],
        typer.Option(help="Phrases include words. Characters are those that the base lacks."),
    ] = "phrases",
    rank: Annotated[
        Literal["savings", "specificity"],
        typer.Option(help="By tokens saved, or by how specific a term is to the domain."),
    ] = "savings",
    ordinary: Annotated[
        list[Path] | None, typer.Option(help="Text from outside the domain, for specificity.")
    ] = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """List a corpus's terms, to edit and pass to build --terms. No model is run."""
    from sidevocab.host.loading import load_tokenizer
    from sidevocab.inputs.corpus_files import read_documents
    from sidevocab.mining import survey

    survey.check_destination(out, overwrite=overwrite)
    documents = read_documents(corpus, column=column, encoding=encoding)
    others = read_documents(ordinary, column=column, encoding=encoding) if ordinary else None
    found = survey.mine(
        load_tokenizer(model), documents, size=size, kind=kind, rank=rank, ordinary=others
    )
    found.save(out, overwrite=overwrite)
    print_lines(
        {
            "Tokens per word": f"{found.tokens / found.words:.2f}, in {found.tokens:,} base tokens",
            "Unknown tokens": f"{found.unknown_tokens / found.tokens:.2%}",
            "Terms": f"{len(found.findings):,}, in {out}",
            "Tokens saved": f"{1 - found.tokens_with_terms / found.tokens:.1%} of this text",
        }
    )
    table = plain_table("Term", "Pieces", "Count", "Tokens saved")
    for term, pieces, _ in found.findings[:_TERMS_SHOWN]:
        texts = (Text(visible(each)) for each in (term.text, "|".join(pieces)))
        table.add_row(*texts, f"{term.uses:,}", f"{term.tokens_saved:,}")
    console().print("", table)
