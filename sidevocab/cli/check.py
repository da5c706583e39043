from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import console, plain_table, print_summary, printable, visible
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
from sidevocab.files import check_destination


def inspect(
    pack: PackName,
    terms: Annotated[int, typer.Option(min=0, help="How many of its terms to list.")] = 15,
    every_term: Annotated[
        bool, typer.Option("--all", help="Print all the terms and related words in its files.")
    ] = False,
) -> None:
    """Describe a pack: its base, its figures, its versions and the terms that save most."""
    from sidevocab.pack import Pack
    from sidevocab.pack.card import most_saving

    loaded = Pack.from_pretrained(pack)
    if every_term:
        for term in loaded.all_terms:
            if term.text:
                print(*map(printable, [term.text, *dict(term.related)]), sep="\t")
        return
    print_summary(loaded)
    if training := loaded.manifest.training:
        settings = training.settings.model_dump(exclude_none=True)
        console().print("\nBuilt with " + ", ".join(f"{k}={v}" for k, v in settings.items()))

    versions = plain_table("Version", "Change", "Ids", "Start")
    first_id = loaded.manifest.base.vocabulary_size
    for number, version in enumerate(loaded.versions, 1):
        count = len(version.removed or range(*version.terms))
        change = f"{version.change}{' and trained' * bool(version.training)} {count:,} terms"
        start, stop = (first_id + end for end in version.ids)
        ids = f"{start} to {stop - 1}" if stop > start else ""
        versions.add_row(str(number), change, ids, Text(version.initializer or ""))
    console().print("", versions)

    table = plain_table("Term", "Pieces", *(["Uses", "Tokens saved"] if training else []))
    for term in most_saving(loaded.terms, terms):
        counts = [f"{term.uses:,}", f"{term.tokens_saved:,}"] if training else []
        table.add_row(Text(printable(term.text)), str(len(term.forms[0])), *counts)
    if terms:
        console().print("", table)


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
    from sidevocab.data.corpus_files import read_documents
    from sidevocab.evaluation.evaluate import evaluate
    from sidevocab.evaluation.report import REPORT_FILE
    from sidevocab.pack import Pack

    paths = [path.expanduser() for path in out or []]
    for path in paths:
        check_destination(path, REPORT_FILE, overwrite=overwrite)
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


def diff(
    old: Annotated[str, typer.Argument(help="A pack's folder or Hub id.")],
    new: Annotated[str, typer.Argument(help="Another.")],
    terms: Annotated[int, typer.Option(min=0, help="How many to list of each kind.")] = 20,
) -> None:
    """Compare two packs: terms that were added, removed, renumbered or retrained."""
    from sidevocab.pack import Pack
    from sidevocab.pack.card import summary
    from sidevocab.pack.diff import PackDiff

    packs = Pack.from_pretrained(old), Pack.from_pretrained(new)
    before, after = (summary(each.manifest, each.all_terms, each.terms) for each in packs)
    lines = [
        f"{label}:\n  was {before.get(label, 'not stated')}\n  now {after.get(label, 'not stated')}"
        for label in before | after
        if before.get(label) != after.get(label)
    ]
    for change, texts in vars(PackDiff.between(*packs)).items():
        if texts:
            lines += [f"{change.capitalize()}: {len(texts):,}", *(f"  {t}" for t in texts[:terms])]
            lines += ["  ..."] if len(texts) > terms else []
    report = "\n".join(lines) or "The packs have the same terms, ids and weights."
    console().print(printable(report), soft_wrap=True)
