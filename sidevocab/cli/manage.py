"""The commands that inspect, evaluate, change and ship an existing pack.

Each change is saved in --out. To change a pack in place, give --out PACK --overwrite.
"""

from pathlib import Path
from typing import Annotated

import typer

import sidevocab
from sidevocab.cli.display import (
    one_line,
    print_diff,
    print_export,
    print_pack,
    print_report,
    report_saved,
    save_and_report,
    save_trained,
)
from sidevocab.cli.options import (
    BUILD_DEFAULTS,
    CORPUS,
    AccountFile,
    AllowOtherWeights,
    Anywhere,
    Column,
    Decomposition,
    Encoding,
    InitializerName,
    LocalModel,
    MergeTerms,
    Out,
    OutOfDomain,
    Overwrite,
    PackName,
    TermsColumn,
    TermsFile,
    base_of,
    check_output,
    check_outputs,
    expand_user,
    hide_loading_bars,
    load_base,
    read_optional_documents,
)
from sidevocab.config import Precision
from sidevocab.errors import SideVocabError
from sidevocab.evaluation.report import REPORT_FILE, MendMethod, Report
from sidevocab.files import user_path

_EXIT_CHECK_FAILED = 3


def inspect(
    pack: PackName,
    terms: Annotated[int, typer.Option(min=0, help="How many of its terms to list.")] = 15,
    every_term: Annotated[
        bool, typer.Option("--all", help="Print every term, with its meaning or related words.")
    ] = False,
) -> None:
    """Describe a pack: its base model, what was measured, its versions and its top terms."""
    from sidevocab.pack.hub import locate

    folder = locate(pack)
    loaded = sidevocab.Pack.from_pretrained(folder)
    if not every_term:
        print_pack(loaded, folder, terms)
        return
    for term in loaded.all_terms:
        if term.text:  # An erased term has none.
            related_words = [term.gloss] if term.meaning else dict(term.related).keys()
            print(*map(one_line, [term.text, *related_words]), sep="\t")


def diff(
    old: Annotated[str, typer.Argument(help="The earlier pack's folder or Hub id.")],
    new: Annotated[str, typer.Argument(help="The later pack's folder or Hub id.")],
    terms: Annotated[int, typer.Option(min=0, help="How many terms to list of each change.")] = 20,
) -> None:
    """Compare two packs: terms that were added, removed, renumbered or retrained."""
    print_diff(sidevocab.Pack.from_pretrained(old), sidevocab.Pack.from_pretrained(new), terms)


def eval(
    pack: PackName,
    text: Annotated[list[Path] | None, CORPUS] = None,
    ordinary: OutOfDomain = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="Save the report as .json or .html. Repeat for both.")
    ] = None,
    passages: Annotated[int, typer.Option(min=1, help="How many passages to score.")] = 48,
    merge_terms: MergeTerms = None,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Compare the model with and without a pack. Exits with 3 unless every check passes."""
    paths = list(dict.fromkeys(map(user_path, out or ())))
    for path in paths:
        check_output(
            path, REPORT_FILE, [pack, model, *(text or ()), *(ordinary or ())], overwrite=overwrite
        )
    loaded = sidevocab.Pack.from_pretrained(pack)
    documents = read_optional_documents(text, column, encoding)
    ordinary_documents = read_optional_documents(ordinary, column, encoding)
    report = sidevocab.evaluate(
        *load_base(*base_of(loaded, model)),
        loaded,
        documents,
        ordinary=ordinary_documents,
        passages=passages,
        merge_terms=merge_terms,
        allow_other_weights=allow_other_weights,
    )
    try:
        print_report(report)
    finally:  # A pipe that was closed, as by `head`, mustn't lose the report.
        for path in paths:
            report.save(path, overwrite=overwrite)
    if not report.passed:
        raise typer.Exit(_EXIT_CHECK_FAILED)


def mend(
    pack: PackName,
    report: Annotated[Path, typer.Argument(help="The JSON report that eval saved for this pack.")],
    how: Annotated[
        MendMethod,
        typer.Option(
            help="Remove the terms, pull their embeddings towards related words, or retrain them."
        ),
    ],
    out: Out,
    text: Annotated[list[Path] | None, typer.Option(help="The corpus to retrain on.")] = None,
    tokens: Annotated[
        int | None, typer.Option(help="How many tokens to retrain on.")
    ] = BUILD_DEFAULTS.tokens,
    merge_terms: Annotated[
        bool, typer.Option("--merge-terms", help="Needed to retrain a pack built without it.")
    ] = BUILD_DEFAULTS.merge_terms,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Remove or repair the terms that scored badly in eval."""
    check_outputs(out, None, [model, report, *(text or ())], overwrite=overwrite)
    loaded = sidevocab.Pack.from_pretrained(pack)
    evaluation = Report.load(report)
    documents = read_optional_documents(text, column, encoding)
    base, tokenizer = (None, None) if how == "prune" else load_base(*base_of(loaded, model))
    mended = sidevocab.mend(
        base, tokenizer, loaded, evaluation, how, documents, tokens=tokens, merge_terms=merge_terms
    )
    save_trained(mended, out, overwrite=overwrite)
    print(f"Terms that scored badly: {len(evaluation.poor_terms):,}\n")
    report_saved(mended, out)


def add(
    pack: PackName,
    terms: TermsFile,
    out: Out,
    model: LocalModel = None,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    terms_column: TermsColumn = None,
    anywhere: Anywhere = False,
    encoding: Encoding = "utf-8",
    account: AccountFile = None,
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Add listed terms to a pack, untrained. To train new terms, use build --extend."""
    check_outputs(out, account, [model, terms, decomposition], overwrite=overwrite)
    loaded = sidevocab.Pack.from_pretrained(pack)
    listed_terms = sidevocab.read_terms(
        terms, column=terms_column, encoding=encoding, anywhere=anywhere
    )
    changed = loaded.add_terms(
        *load_base(*base_of(loaded, model)),
        listed_terms,
        initializer=initializer,
        decomposition=decomposition,
        allow_other_weights=allow_other_weights,
    )
    save_and_report(changed, out, account, overwrite=overwrite)


def remove(
    pack: PackName,
    out: Out,
    terms: Annotated[Path | None, typer.Option(help="A list of the terms to remove.")] = None,
    erase: Annotated[
        bool,
        typer.Option(
            "--erase",
            help="Delete removed terms' text and weights, so that rollback can't restore them.",
        ),
    ] = False,
    terms_column: TermsColumn = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Remove terms from a pack. All others keep their token ids."""
    if not (terms or erase):
        raise SideVocabError("Give --terms to remove, or --erase for those removed before.")
    check_outputs(out, None, [terms], overwrite=overwrite)
    changed = sidevocab.Pack.from_pretrained(pack)
    if terms:
        changed = changed.remove_terms(
            sidevocab.read_terms(terms, column=terms_column, encoding=encoding)
        )
    if erase:
        changed = changed.erase_removed()
    save_and_report(changed, out, overwrite=overwrite)


def rollback(
    pack: PackName,
    version: Annotated[int, typer.Argument(help="Its number, as inspect lists it.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Save a pack exactly as it was at an earlier version."""
    save_and_report(
        sidevocab.Pack.from_pretrained(pack).rollback(version), out, overwrite=overwrite
    )


def merge(
    packs: Annotated[
        list[str], typer.Argument(help="Folders or Hub ids. For a shared term, the first wins.")
    ],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Combine packs into one, which behaves as they do when they are all active."""
    save_and_report(
        sidevocab.Pack.merge(map(sidevocab.Pack.from_pretrained, packs)), out, overwrite=overwrite
    )


def push(
    pack: PackName,
    repo_id: Annotated[str, typer.Argument(help="The repository, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Allow a public repository.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Upload a pack to the Hugging Face Hub, privately. Review it first with inspect --all."""
    loaded = sidevocab.Pack.from_pretrained(pack)
    revision = loaded.push_to_hub(repo_id, private=not public, overwrite=overwrite)
    print(f"Pushed {len(loaded.terms):,} terms to {repo_id}, as revision {revision}.")


def export(
    pack: Annotated[
        str, typer.Argument(metavar="PACK", help="A pack or a checkpoint: its folder or Hub id.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the model.", callback=expand_user)],
    text: Annotated[
        list[Path] | None,
        typer.Option(help="The domain's text, to fit and check the export on. Repeat for more."),
    ] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="Add a model.gguf for llama.cpp.")] = False,
    dtype: Annotated[
        Precision | None, typer.Option(help="The dtype to load and to save the model in.")
    ] = None,
    merge_terms: MergeTerms = None,
    allow_lost_terms: Annotated[
        bool,
        typer.Option(
            "--allow-lost-terms", help="Export even if the model then fails to reproduce its terms."
        ),
    ] = False,
    model: LocalModel = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    allow_other_weights: AllowOtherWeights = False,
    overwrite: Overwrite = False,
) -> None:
    """Merge a pack or a checkpoint into its base, as a model that loads without sidevocab."""
    from sidevocab.exporting.export import EXPORT_FOLDER, export_saved
    from sidevocab.integrations.checkpoint_index import locate_checkpoint

    check_output(out, EXPORT_FOLDER, [pack, model, *(text or ())], overwrite=overwrite)
    hide_loading_bars()
    comparison, packs = export_saved(
        locate_checkpoint(pack),
        out,
        read_optional_documents(text, column, encoding),
        model=model,
        dtype=dtype,
        merge_terms=merge_terms,
        allow_other_weights=allow_other_weights,
        gguf=gguf,
        allow_lost_terms=allow_lost_terms,
        overwrite=overwrite,
    )
    print_export(out, packs, comparison)
