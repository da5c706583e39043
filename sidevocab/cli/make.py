"""The commands that make a pack or its term list: `build`, `mine` and `init`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from sidevocab.cli.display import (
    console,
    one_line,
    plain_table,
    print_fields,
    report_saved,
    save_and_report,
    save_trained,
)
from sidevocab.cli.options import (
    BUILD_DEFAULTS,
    CORPUS,
    AccountFile,
    Anywhere,
    Column,
    Decomposition,
    Encoding,
    InitializerName,
    ModelName,
    Out,
    Overwrite,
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
from sidevocab.readers.corpus import Corpus, sample_documents
from sidevocab.readers.documents import read_documents
from sidevocab.readers.term_lists import read_terms

if TYPE_CHECKING:
    from sidevocab.pack import Pack

_EXIT_INTERRUPTED = 130
_TRAINING_PANEL = "Training"
_TERMS_SHOWN = 10


def build(
    model: ModelName,
    out: Out,
    corpus: Annotated[list[Path] | None, CORPUS] = None,
    merge_terms: Annotated[
        bool,
        typer.Option(
            "--merge-terms",
            help="Make terms single tokens: shorter text, but a causal model recalls them less.",
        ),
    ] = BUILD_DEFAULTS.merge_terms,
    terms: Annotated[
        Path | None,
        typer.Option(help="A glossary or a list, in place of mining. It needs no corpus."),
    ] = None,
    keep_terms: Annotated[
        bool, typer.Option("--keep-terms", help="Keep all listed terms, even over the budget.")
    ] = BUILD_DEFAULTS.keep_terms,
    extend: Annotated[
        str | None,
        typer.Option(metavar="PACK", help="Add to this pack, whose terms stay as they are."),
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="The most terms to keep. With --terms, mine up to this many.")
    ] = BUILD_DEFAULTS.size,
    max_cost: Annotated[
        float, typer.Option(metavar="PERCENT", help="The most that the model's loss may rise.")
    ] = BUILD_DEFAULTS.max_cost,
    max_ordinary_cost: Annotated[
        float, typer.Option(metavar="PERCENT", help="The same, on text from outside the domain.")
    ] = BUILD_DEFAULTS.max_ordinary_cost,
    ordinary: Annotated[
        list[Path] | None,
        typer.Option(help="Such text. Repeat for more. Otherwise the base writes it."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Only draft, and refuse options that would add terms.")
    ] = BUILD_DEFAULTS.exact,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Merge terms in prompts only, where more fit.")
    ] = BUILD_DEFAULTS.read_only,
    fidelity: Annotated[
        bool, typer.Option(help="Budget for long passages, copying and recall too.")
    ] = BUILD_DEFAULTS.fidelity,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    table: TableKind = BUILD_DEFAULTS.table,
    column: Column = None,
    encoding: Encoding = "utf-8",
    terms_column: TermsColumn = None,
    anywhere: Anywhere = False,
    terms_encoding: Annotated[
        str | None, typer.Option(help="Beside a corpus, the list is UTF-8 unless this is given.")
    ] = None,
    account: AccountFile = None,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the state that is kept beside --out.")
    ] = False,
    seed: Annotated[int, typer.Option(rich_help_panel=_TRAINING_PANEL)] = BUILD_DEFAULTS.seed,
    tokens: Annotated[
        int | None,
        typer.Option(
            help="How much text to train on; time follows it.", rich_help_panel=_TRAINING_PANEL
        ),
    ] = BUILD_DEFAULTS.tokens,
    rounds: Annotated[
        int | None,
        typer.Option(
            help="The most rounds, each on that much text. They stop once they don't help.",
            rich_help_panel=_TRAINING_PANEL,
        ),
    ] = BUILD_DEFAULTS.rounds,
    precision: Annotated[
        Precision | None,
        typer.Option(help="By default, whichever is faster here.", rich_help_panel=_TRAINING_PANEL),
    ] = BUILD_DEFAULTS.precision,
    micro_batch_tokens: Annotated[
        int, typer.Option(help="The most tokens in one pass.", rich_help_panel=_TRAINING_PANEL)
    ] = BUILD_DEFAULTS.micro_batch_tokens,
    gradient_checkpointing: Annotated[
        bool,
        typer.Option(
            "--gradient-checkpointing",
            help="Spend time to save memory.",
            rich_help_panel=_TRAINING_PANEL,
        ),
    ] = BUILD_DEFAULTS.gradient_checkpointing,
) -> None:
    """Train a pack: a glossary's meanings, a drafter for a corpus, or merged terms."""
    from sidevocab.building import build as building
    from sidevocab.distributed import Distributed
    from sidevocab.pack import Pack

    config = BuildConfig(
        merge_terms=merge_terms,
        size=size,
        max_cost=max_cost,
        max_ordinary_cost=max_ordinary_cost,
        keep_terms=keep_terms,
        fidelity=fidelity,
        exact=exact,
        read_only=read_only,
        table=table,
        seed=seed,
        tokens=tokens,
        rounds=rounds,
        precision=precision,
        micro_batch_tokens=micro_batch_tokens,
        gradient_checkpointing=gradient_checkpointing,
    )
    state_file = Path(f"{out.resolve()}.resume")
    _check_state_file(state_file, resume=resume)
    inputs = [model, terms, decomposition, *(corpus or ()), *(ordinary or ())]
    check_outputs(out, account, inputs, overwrite=overwrite)
    if not (corpus or terms):
        raise SideVocabError("Give a corpus, or --terms, or both.")

    # Every input is read first, so that a bad one is refused before any model is downloaded.
    terms_encoding = terms_encoding or ("utf-8" if corpus else encoding)
    listed_terms = (
        read_terms(terms, column=terms_column, encoding=terms_encoding, anywhere=anywhere)
        if terms
        else None
    )
    extended_pack = Pack.from_pretrained(extend) if extend else None
    documents = _read_sample(corpus, column, encoding, seed)
    ordinary_documents = _read_sample(ordinary, column, encoding, seed)
    if documents:
        holds_out = merge_terms or read_only
        (Corpus.split if holds_out else Corpus.whole)(documents, seed)  # Raises if too few.

    # This comes before the model is loaded, so that each process takes its own GPU.
    distributed = Distributed()
    base = base_of(extended_pack, model) if extended_pack else (model, None)
    pack = building.build(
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
    if distributed.is_main:
        _save_build(pack, out, account, overwrite=overwrite)
    if pack.interrupted:
        options = "--resume --overwrite" if state_file.exists() else "--overwrite"
        console().print(f"To go on, repeat the command with {options}.")
        raise typer.Exit(_EXIT_INTERRUPTED)


def _read_sample(
    paths: list[Path] | None, column: str | None, encoding: str, seed: int
) -> list[str] | None:
    documents = read_optional_documents(paths, column, encoding)
    return None if documents is None else sample_documents(documents, seed)


def _save_build(pack: "Pack", out: Path, account: Path | None, *, overwrite: bool) -> None:
    """Lose neither a finished pack to a Ctrl-C, nor a long build to a folder that changed."""
    if not _is_finished(pack) and _holds_finished_pack(out):
        console().print(f"Interrupted. The pack in {out} is as it was.")
        return
    save_trained(pack, out, overwrite=overwrite)
    report_saved(pack, out, account, overwrite=overwrite)


def _is_finished(pack: "Pack") -> bool:
    """Return whether a build's long part is done: its terms, or without any its drafter."""
    training = pack.versions[-1].training
    return training.completed if training else not pack.interrupted


def _holds_finished_pack(folder: Path) -> bool:
    from sidevocab.pack import Pack

    try:
        return _is_finished(Pack.from_pretrained(folder))
    except PackError:
        return False


def _check_state_file(state_file: Path, *, resume: bool) -> None:
    if resume and not state_file.exists():
        raise SideVocabError(f"There is no {state_file} to resume from. Leave out --resume.")
    if state_file.exists() and not resume:
        raise SideVocabError(
            f"{state_file} holds a build that is unfinished or unsaved. "
            "Go on with --resume, or delete that file."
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
    from sidevocab.building.mining import survey
    from sidevocab.model.loading import load_tokenizer

    check_output(
        out, survey.TERM_LIST_FILE, [model, *corpus, *(ordinary or ())], overwrite=overwrite
    )
    documents = read_documents(corpus, column=column, encoding=encoding)
    ordinary_documents = read_optional_documents(ordinary, column, encoding)
    found = survey.mine(
        load_tokenizer(model),
        documents,
        size=size,
        kind=kind,
        rank=rank,
        ordinary=ordinary_documents,
    )
    found.save(out, overwrite=overwrite)
    print_fields(
        {
            "Tokens per word": f"{found.tokens / found.words:.2f}, in {found.tokens:,} base tokens",
            "Unknown tokens": f"{found.unknown_tokens / found.tokens:.2%}",
            "Terms": f"{len(found.findings):,}, in {out}",
            "Tokens saved": f"{1 - found.tokens_with_terms / found.tokens:.1%} of this text",
        }
    )
    table = plain_table("Term", "Pieces", "Count", "Tokens saved")
    for term, pieces, _ in found.findings[:_TERMS_SHOWN]:
        table.add_row(
            Text(one_line(term.text)),
            Text(one_line("|".join(pieces))),
            f"{term.uses:,}",
            f"{term.tokens_saved:,}",
        )
    console().print("", table)


def init(
    model: ModelName,
    terms: TermsFile,
    out: Out,
    merge_terms: Annotated[
        bool,
        typer.Option("--merge-terms", help="Make each term one token, even if it has a meaning."),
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
    """Make a pack at once: a glossary's meanings, or else an untrained token for each term."""
    from sidevocab.pack import Pack
    from sidevocab.pack.glossary import has_meaning

    check_outputs(out, account, [model, terms, decomposition], overwrite=overwrite)
    listed_terms = read_terms(terms, column=terms_column, encoding=encoding, anywhere=anywhere)
    wants_tokens = merge_terms or (initializer, table) != ("auto", BUILD_DEFAULTS.table)
    base = load_base(model)
    if wants_tokens or not any(map(has_meaning, listed_terms)):
        pack = Pack.from_terms(
            *base, listed_terms, initializer=initializer, table=table, decomposition=decomposition
        )
    else:
        pack = Pack.from_glossary(*base, listed_terms)
    save_and_report(pack, out, account, overwrite=overwrite)
