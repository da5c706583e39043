"""The commands that make a new version of a pack. Give --out PACK --overwrite to keep its place."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sidevocab.cli.display import save_and_report
from sidevocab.cli.options import (
    AccountFile,
    AllowOtherWeights,
    Column,
    Decomposition,
    Encoding,
    InitializerName,
    LocalModel,
    Out,
    Overwrite,
    PackName,
    TermsFile,
    base_of,
    check_outputs,
    load_base,
)
from sidevocab.data.term_lists import read_terms
from sidevocab.errors import SideVocabError


def add(
    pack: PackName,
    terms: TermsFile,
    out: Out,
    model: LocalModel = None,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    encoding: Encoding = "utf-8",
    account: AccountFile = None,
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Add listed terms to a pack, untrained. To train new terms, use build --extend."""
    from sidevocab.pack import Pack

    check_outputs(out, account, overwrite=overwrite)
    old, listed = Pack.from_pretrained(pack), read_terms(terms, encoding=encoding)
    new = old.add_terms(
        *load_base(*base_of(old, model), needs_head=False),
        listed,
        initializer=initializer,
        decomposition=decomposition,
        allow_other_weights=allow_other_weights,
    )
    save_and_report(new, out, account, overwrite=overwrite)


def remove(
    pack: PackName,
    out: Out,
    terms: Annotated[Path | None, typer.Option(help="Those to remove, as a term list.")] = None,
    erase: Annotated[
        bool, typer.Option("--erase", help="Leave no trace of any removed term, nor a way back.")
    ] = False,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Remove terms from a pack. All others keep their ids."""
    from sidevocab.pack import Pack

    if not (terms or erase):
        raise SideVocabError("Give --terms to remove, or --erase for those removed before.")
    new = Pack.from_pretrained(pack)
    new = new.remove_terms(read_terms(terms, encoding=encoding)) if terms else new
    save_and_report(new.erase_removed() if erase else new, out, overwrite=overwrite)


def rollback(
    pack: PackName,
    version: Annotated[int, typer.Argument(help="As inspect lists them.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Save a pack exactly as it was at an earlier version."""
    from sidevocab.pack import Pack

    save_and_report(Pack.from_pretrained(pack).rollback(version), out, overwrite=overwrite)


def merge(
    packs: Annotated[list[str], typer.Argument(help="A shared term belongs to the first.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Make one pack that does what several do when they are stacked."""
    from sidevocab.pack import Pack

    save_and_report(Pack.merge(map(Pack.from_pretrained, packs)), out, overwrite=overwrite)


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
    from sidevocab.data.corpus_files import read_documents
    from sidevocab.evaluation.report import Report
    from sidevocab.pack import Pack

    check_outputs(out, overwrite=overwrite)
    old, found = Pack.from_pretrained(pack), Report.load(report)
    documents = read_documents(text, column=column, encoding=encoding) if text else None
    base, tokenizer = (None, None) if how == "prune" else load_base(*base_of(old, model))
    new = mending.mend(base, tokenizer, old, found, how, documents, tokens=tokens)
    print(f"Terms that scored badly: {len(found.poor_terms):,}\n")
    save_and_report(new, out, overwrite=overwrite)
