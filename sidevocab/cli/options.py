"""Arguments that several commands share, and the loading that they stand for."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sidevocab.errors import SideVocabError
from sidevocab.files import ANY_FILE, check_destination
from sidevocab.progress import announce

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from sidevocab.pack import Pack
    from sidevocab.wrapper import SideVocab


def at_home(path: Path | None) -> Path | None:
    """A shell leaves the `~` of `--out=~/pack` as it is."""
    return path and path.expanduser()


def _valid_text(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise SideVocabError("The text isn't valid in your terminal's encoding. Pass it as UTF-8.")
    return text


PlainText = Annotated[str, typer.Argument(callback=_valid_text)]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")]
PackName = Annotated[str, typer.Argument(metavar="PACK", help="A pack's folder or Hub id.")]
LocalModel = Annotated[
    str | None, typer.Option("--model", help="The base, if it isn't the one that the pack names.")
]
OUT = typer.Option(help="The folder to save the pack as.", callback=at_home)
Out = Annotated[Path, OUT]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote.")]
AllowOtherWeights = Annotated[
    bool, typer.Option("--allow-other-weights", help="Accept a fine-tune of the pack's base.")
]

CORPUS = typer.Argument(help="Text, JSON Lines, CSV or Parquet files, folders, or - for stdin.")
Column = Annotated[str | None, typer.Option(help="The corpus's column or field with the text.")]
Encoding = Annotated[str, typer.Option(help="Of the files that are read.")]
TermsFile = Annotated[Path, typer.Option(help="One term a line, CSV, TSV, JSON or JSON Lines.")]
AccountFile = Annotated[
    Path | None,
    typer.Option("--account", help="A CSV file for what became of each term.", callback=at_home),
]
InitializerName = Annotated[
    str, typer.Option(help="Where rows start: a name, or a mix like definition=0.7,context=0.3.")
]
Decomposition = Annotated[
    Path | None, typer.Option(help="A file of Han characters and their components.")
]
TableKind = Annotated[
    Literal["full", "clusters", "none"],
    typer.Option(help="A row for each term, an offset from a shared row, or the adapter alone."),
]


def check_outputs(out: Path, account: Path | None = None, *, overwrite: bool) -> None:
    from sidevocab.pack.io import PACK_FOLDER

    check_destination(out, PACK_FOLDER, overwrite=overwrite)
    if account:
        check_destination(account, ANY_FILE, overwrite=overwrite)
        if account.suffix.lower() != ".csv" or account.resolve().is_relative_to(out.resolve()):
            raise SideVocabError("--account needs a .csv file outside the pack's folder.")


def base_of(pack: "Pack", model: str | None) -> tuple[str, str | None]:
    from sidevocab.loading import base_name

    return base_name(pack.manifest.base, model)


def load_base(
    name: str, revision: str | None = None, *, needs_head: bool = True
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    from sidevocab.host.loading import load_model, load_tokenizer

    _hide_loading_bars()
    tokenizer = load_tokenizer(name, revision)
    return load_model(name, revision, needs_head=needs_head), tokenizer


def load_wrapped(pack: str, model: str | None, **options: bool) -> "SideVocab":
    """The base of a pack or of a checkpoint, with the pack active."""
    from sidevocab.loading import from_pretrained

    _hide_loading_bars()
    defaults = {"read_only": False, "restrain": True, "allow_other_weights": False}
    chosen: dict[str, Any] = dict(options.items() - defaults.items())
    vocab = from_pretrained(pack, model, **chosen)
    is_trained = all(each.trained for each in vocab.packs.values())
    announce("This pack has untrained terms: reading them costs accuracy.", show=not is_trained)
    return vocab


def _hide_loading_bars() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
