"""The commands that take a pack to release: `eval`, `mend`, `push` and `export`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import console, one_line, plain_table, report_saved, save_trained
from sidevocab.cli.options import (
    BUILD_DEFAULTS,
    CORPUS,
    AllowOtherWeights,
    Column,
    Encoding,
    LocalModel,
    MergeTerms,
    Out,
    Overwrite,
    PackName,
    base_of,
    check_output,
    check_outputs,
    expand_user,
    load_base,
    load_wrapped,
    read_optional_documents,
)
from sidevocab.config import Precision
from sidevocab.evaluation.report import REPORT_FILE, MendMethod, Report
from sidevocab.files import user_path

_EXIT_CHECK_FAILED = 3
_TERMS_SHOWN = 8
_CHECK_STATUS = {
    True: Text("pass", "green"),
    False: Text("FAIL", "bold red"),
    None: Text("undecided", "yellow"),
}


def eval(
    pack: PackName,
    text: Annotated[list[Path] | None, CORPUS] = None,
    ordinary: Annotated[
        list[Path] | None, typer.Option(help="Text from outside the domain. Repeat for more.")
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .json or .html file, or one of each.")
    ] = None,
    passages: Annotated[int, typer.Option(min=1, help="How many the model reads.")] = 48,
    merge_terms: MergeTerms = None,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure a pack beside its base. Exits with 3 unless every check passes."""
    from sidevocab.evaluation.evaluate import evaluate
    from sidevocab.pack import Pack

    paths = list(dict.fromkeys(map(user_path, out or ())))
    for path in paths:
        check_output(
            path, REPORT_FILE, [pack, model, *(text or ()), *(ordinary or ())], overwrite=overwrite
        )
    loaded = Pack.from_pretrained(pack)
    documents = read_optional_documents(text, column, encoding)
    ordinary_documents = read_optional_documents(ordinary, column, encoding)
    report = evaluate(
        *load_base(*base_of(loaded, model)),
        loaded,
        documents,
        ordinary=ordinary_documents,
        passages=passages,
        merge_terms=merge_terms,
        allow_other_weights=allow_other_weights,
    )
    try:
        _print_report(report)
    finally:  # A pipe that was closed, as by `head`, mustn't lose the report.
        for path in paths:
            report.save(path, overwrite=overwrite)
    if not report.passed:
        raise typer.Exit(_EXIT_CHECK_FAILED)


def _print_report(report: Report) -> None:
    figures = plain_table("", "Base", "Pack", "Change")
    for figure in report.figures.values():
        figures.add_row(
            figure.label, f"{figure.base:,.10g}", f"{figure.pack:,.10g}", figure.change_text
        )
    checks = plain_table("", "Check", "")
    for check in report.checks:
        checks.add_row(_CHECK_STATUS[check.passed], check.label, check.detail)
    console().print(Text(report.verdict, "bold"), soft_wrap=True)
    console().print(f"{report.title}\n", figures, "", checks)

    if report.unlearned:
        names = ", ".join(f"⟦{one_line(term)}⟧" for term in report.unlearned)
        console().print(f"\nMeanings that weren't learned: {names}.")
    poor_terms = report.poor_terms
    if poor_terms:
        examples = ", ".join(f"⟦{one_line(term)}⟧" for term in poor_terms[:_TERMS_SHOWN])
        console().print(
            f"\nTerms that score badly: {len(poor_terms):,}, such as {examples}. "
            "See sidevocab mend."
        )


def mend(
    pack: PackName,
    report: Annotated[Path, typer.Argument(help="The JSON that eval wrote for this pack.")],
    how: Annotated[
        MendMethod,
        typer.Option(help="Remove them, pull them towards related words, or train them anew."),
    ],
    out: Out,
    text: Annotated[list[Path] | None, typer.Option(help="The corpus to retrain on.")] = None,
    tokens: Annotated[
        int | None, typer.Option(help="How much text to retrain on.")
    ] = BUILD_DEFAULTS.tokens,
    merge_terms: Annotated[
        bool, typer.Option("--merge-terms", help="To retrain a pack that was built without it.")
    ] = BUILD_DEFAULTS.merge_terms,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Deal with the terms that scored badly in eval."""
    from sidevocab.building import mend as mending
    from sidevocab.pack import Pack

    check_outputs(out, None, [model, report, *(text or ())], overwrite=overwrite)
    loaded = Pack.from_pretrained(pack)
    evaluation = Report.load(report)
    documents = read_optional_documents(text, column, encoding)
    base, tokenizer = (None, None) if how == "prune" else load_base(*base_of(loaded, model))
    mended = mending.mend(
        base, tokenizer, loaded, evaluation, how, documents, tokens=tokens, merge_terms=merge_terms
    )
    save_trained(mended, out, overwrite=overwrite)
    print(f"Terms that scored badly: {len(evaluation.poor_terms):,}\n")
    report_saved(mended, out, None, overwrite=overwrite)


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
    pack: Annotated[
        str, typer.Argument(metavar="PACK", help="A pack or a checkpoint: its folder or Hub id.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint.", callback=expand_user)],
    text: Annotated[
        list[Path] | None,
        typer.Option(help="Text of the domain, to fit and compare it on. Repeat for more."),
    ] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="Add a model.gguf for llama.cpp.")] = False,
    dtype: Annotated[
        Precision | None, typer.Option(help="What to load the base in, and to write it in.")
    ] = None,
    merge_terms: MergeTerms = None,
    allow_lost_terms: Annotated[
        bool, typer.Option("--allow-lost-terms", help="Write it even if it can't give terms back.")
    ] = False,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a pack or a checkpoint and its base as one ordinary model, which needs no sidevocab."""
    import torch

    from sidevocab.exporting import export as exporting
    from sidevocab.integrations.checkpoint_index import INDEX, locate_checkpoint
    from sidevocab.pack import Pack

    check_output(out, exporting.EXPORT_FOLDER, [pack, model, *(text or ())], overwrite=overwrite)
    source = locate_checkpoint(pack)
    documents = read_optional_documents(text, column, encoding)
    if (source / INDEX).exists():
        # Merging in bf16 rounds small updates away, before anything is compared.
        vocab = load_wrapped(
            str(source),
            model,
            dtype=dtype or (None if torch.accelerator.is_available() else "float32"),
            merge_terms=merge_terms,
            allow_other_weights=allow_other_weights,
        )
        packs = [vocab.packs[name] for name in vocab.active]
        comparison = exporting.export_checkpoint(
            vocab,
            source,
            out,
            documents,
            gguf=gguf,
            allow_lost_terms=allow_lost_terms,
            overwrite=overwrite,
        )
    else:
        packs = [Pack.from_pretrained(source)]
        comparison = exporting.export(
            *load_base(*base_of(packs[0], model), **{"dtype": dtype} if dtype else {}),
            packs[0],
            out,
            documents,
            gguf=gguf,
            allow_lost_terms=allow_lost_terms,
            merge_terms=merge_terms,
            overwrite=overwrite,
            allow_other_weights=allow_other_weights,
        )
    verdict = f"is {'equal' if comparison.is_exact else 'close'} to the wrapped model"
    verdict = "LOSES its terms" if comparison.loses_terms else verdict
    print(f"Wrote {out}. {'. '.join(map(str, packs))}.")
    print(f"Loaded again, it {verdict}: {comparison}.")
