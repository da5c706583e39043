"""The commands that make a pack or a term list: `build`, `mine` and `init`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

import sidevocab
from sidevocab.cli.display import console, print_survey, report_saved, save_and_report, save_trained
from sidevocab.cli.options import (
    BUILD_DEFAULTS,
    CORPUS,
    AccountFile,
    Anywhere,
    Column,
    Decomposition,
    Encoding,
    Exact,
    InitializerName,
    ModelName,
    Out,
    OutOfDomain,
    Overwrite,
    ReadOnly,
    TableKind,
    TermsColumn,
    TermsFile,
    base_of,
    check_output,
    check_outputs,
    expand_user,
    load_base,
    read_optional_documents,
)
from sidevocab.config import BuildConfig, Precision
from sidevocab.errors import PackError, SideVocabError

_EXIT_INTERRUPTED = 130
_merging = partial(typer.Option, rich_help_panel="Merged terms")
_training = partial(typer.Option, rich_help_panel="Training")


def build(
    context: typer.Context,
    model: ModelName,
    out: Out,
    corpus: Annotated[list[Path] | None, CORPUS] = None,
    terms: Annotated[
        Path | None,
        typer.Option(help="A glossary or a term list, in place of mining. It needs no corpus."),
    ] = None,
    merge_terms: Annotated[
        bool,
        typer.Option(
            "--merge-terms",
            help="Make each term one new token. That shortens text, but a causal model then "
            "reproduces the terms less reliably.",
        ),
    ] = BUILD_DEFAULTS.merge_terms,
    read_only: ReadOnly = BUILD_DEFAULTS.read_only,
    exact: Exact = BUILD_DEFAULTS.exact,
    extend: Annotated[
        str | None,
        typer.Option(metavar="PACK", help="Add to this pack, whose terms stay as they are."),
    ] = None,
    size: Annotated[
        int | None,
        _merging(help="The most terms to keep. With --terms, mine more up to this many."),
    ] = BUILD_DEFAULTS.size,
    max_cost: Annotated[
        float, _merging(metavar="PERCENT", help="The most that the loss on held-out text may rise.")
    ] = BUILD_DEFAULTS.max_cost,
    max_ordinary_cost: Annotated[
        float,
        _merging(
            metavar="PERCENT",
            help="The same on out-of-domain text, which is synthetic without --ordinary.",
        ),
    ] = BUILD_DEFAULTS.max_ordinary_cost,
    ordinary: OutOfDomain = None,
    keep_terms: Annotated[
        bool, _merging("--keep-terms", help="Keep every listed term, however much the loss rises.")
    ] = BUILD_DEFAULTS.keep_terms,
    fidelity: Annotated[
        bool,
        _merging(help="Also require that long passages, copying and recall of terms don't suffer."),
    ] = BUILD_DEFAULTS.fidelity,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    table: TableKind = BUILD_DEFAULTS.table,
    column: Column = None,
    encoding: Encoding = "utf-8",
    terms_column: TermsColumn = None,
    anywhere: Anywhere = False,
    terms_encoding: Annotated[
        str | None,
        typer.Option(help="The encoding of --terms. With a corpus, it is UTF-8 by default."),
    ] = None,
    account: AccountFile = None,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue an interrupted build, from OUT.resume.")
    ] = False,
    seed: Annotated[int, _training(help="The random seed.")] = BUILD_DEFAULTS.seed,
    tokens: Annotated[
        int | None, _training(help="How many tokens to train on in each round.")
    ] = BUILD_DEFAULTS.tokens,
    rounds: Annotated[
        int | None, _training(help="The most rounds, with early stopping.")
    ] = BUILD_DEFAULTS.rounds,
    precision: Annotated[
        Precision | None, _training(help="The base's dtype. By default, the faster.")
    ] = BUILD_DEFAULTS.precision,
    micro_batch_tokens: Annotated[
        int, _training(help="The most tokens in one forward pass.")
    ] = BUILD_DEFAULTS.micro_batch_tokens,
    gradient_checkpointing: Annotated[
        bool, _training("--gradient-checkpointing", help="Recompute activations, to save memory.")
    ] = BUILD_DEFAULTS.gradient_checkpointing,
) -> None:
    """Train a pack that teaches a glossary, speeds up generation, or makes terms single tokens."""
    from sidevocab.distributed import Distributed
    from sidevocab.pack.history import was_interrupted
    from sidevocab.readers.corpus import Corpus

    # Each field of the config is an option of the same name.
    config = BuildConfig(**{name: context.params[name] for name in BuildConfig.model_fields})
    state_file = Path(f"{out.resolve()}.resume")
    _check_state_file(state_file, resume=resume)
    inputs = [model, terms, decomposition, *(corpus or ()), *(ordinary or ())]
    check_outputs(out, account, inputs, overwrite=overwrite)
    if not (corpus or terms):
        raise SideVocabError("Give a corpus, or --terms, or both.")

    # Every input is read first, so that a bad one is refused before any model is downloaded.
    terms_encoding = terms_encoding or ("utf-8" if corpus else encoding)
    listed_terms = (
        sidevocab.read_terms(terms, column=terms_column, encoding=terms_encoding, anywhere=anywhere)
        if terms
        else None
    )
    extended_pack = sidevocab.Pack.from_pretrained(extend) if extend else None
    documents = _read_sample(corpus, column, encoding, seed)
    ordinary_documents = _read_sample(ordinary, column, encoding, seed)
    if documents:
        holds_out = merge_terms or read_only
        (Corpus.split if holds_out else Corpus.whole)(documents, seed)  # Raises if too few.

    # This comes before the model is loaded, so that each process takes its own GPU.
    distributed = Distributed()
    base = base_of(extended_pack, model) if extended_pack else (model, None)
    pack = sidevocab.build(
        *load_base(*base),
        documents,
        terms=listed_terms,
        extend=extended_pack,
        ordinary=ordinary_documents,
        initializer=initializer,
        decomposition=decomposition,
        state_file=state_file,
        config=config,
    )
    is_interrupted = was_interrupted(pack, extended_pack)
    if distributed.is_main:
        if not is_interrupted or _is_finished(pack) or not _holds_finished_pack(out):
            save_trained(pack, out, overwrite=overwrite)
            report_saved(pack, out, account, overwrite=overwrite)
        else:
            console().print(f"Interrupted. The pack in {out} is as it was.")
    if is_interrupted:
        options = "--resume --overwrite" if state_file.exists() else "--overwrite"
        if distributed.is_main:
            console().print(f"To continue, repeat the command with {options}.")
        raise typer.Exit(_EXIT_INTERRUPTED)


def _read_sample(
    paths: list[Path] | None, column: str | None, encoding: str, seed: int
) -> list[str] | None:
    from sidevocab.readers.corpus import sample_documents

    documents = read_optional_documents(paths, column, encoding)
    return None if documents is None else sample_documents(documents, seed)


def _is_finished(pack: "sidevocab.Pack") -> bool:
    """Return whether a build has trained its terms, or if it has none, its drafter."""
    training = pack.versions[-1].training
    return training.completed if training else not pack.interrupted


def _holds_finished_pack(folder: Path) -> bool:
    try:
        return _is_finished(sidevocab.Pack.from_pretrained(folder))
    except PackError:
        return False


def _check_state_file(state_file: Path, *, resume: bool) -> None:
    if resume and not state_file.exists():
        raise SideVocabError(f"There is no {state_file} to resume from. Leave out --resume.")
    if state_file.exists() and not resume:
        raise SideVocabError(
            f"{state_file} holds a build that is unfinished or unsaved. "
            "Continue it with --resume, or delete that file."
        )


def mine(
    model: ModelName,
    corpus: Annotated[list[Path], CORPUS],
    out: Annotated[
        Path, typer.Option(help="A .csv or .tsv file for the list.", callback=expand_user)
    ],
    size: Annotated[int, typer.Option(min=1, help="The most terms to list.")] = 1000,
    kind: Annotated[
        Literal["phrases", "words", "characters", "abbreviations"],
        typer.Option(help="What to list. Phrases include words, and characters are unknown ones."),
    ] = "phrases",
    rank: Annotated[
        Literal["savings", "specificity"],
        typer.Option(help="Rank by tokens saved, or by how specific a term is to the domain."),
    ] = "savings",
    ordinary: Annotated[
        list[Path] | None, typer.Option(help="Out-of-domain text, for --rank specificity.")
    ] = None,
    column: Column = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """List a corpus's terms, to edit and pass to build --terms. Only the tokenizer is loaded."""
    from sidevocab.building.mining.survey import TERM_LIST_FILE
    from sidevocab.model.loading import load_tokenizer

    check_output(out, TERM_LIST_FILE, [model, *corpus, *(ordinary or ())], overwrite=overwrite)
    documents = sidevocab.read_documents(corpus, column=column, encoding=encoding)
    ordinary_documents = read_optional_documents(ordinary, column, encoding)
    survey = sidevocab.mine(
        load_tokenizer(model),
        documents,
        size=size,
        kind=kind,
        rank=rank,
        ordinary=ordinary_documents,
    )
    survey.save(out, overwrite=overwrite)
    print_survey(survey, out)


def init(
    model: ModelName,
    terms: TermsFile,
    out: Out,
    merge_terms: Annotated[
        bool,
        typer.Option(
            "--merge-terms", help="Make each term one token, even if it has a definition."
        ),
    ] = False,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    table: TableKind = BUILD_DEFAULTS.table,
    terms_column: TermsColumn = None,
    anywhere: Anywhere = False,
    encoding: Encoding = "utf-8",
    account: AccountFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a pack with no training: it teaches a glossary, or adds a token for each term."""
    from sidevocab.pack.glossary import has_meaning

    check_outputs(out, account, [model, terms, decomposition], overwrite=overwrite)
    listed_terms = sidevocab.read_terms(
        terms, column=terms_column, encoding=encoding, anywhere=anywhere
    )
    wants_tokens = merge_terms or (initializer, table) != ("auto", BUILD_DEFAULTS.table)
    base = load_base(model)
    if wants_tokens or not any(map(has_meaning, listed_terms)):
        pack = sidevocab.Pack.from_terms(
            *base, listed_terms, initializer=initializer, table=table, decomposition=decomposition
        )
    else:
        pack = sidevocab.Pack.from_glossary(*base, listed_terms)
    save_and_report(pack, out, account, overwrite=overwrite)
