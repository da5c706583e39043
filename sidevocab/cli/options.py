"""Arguments that several commands share, and the loading that they stand for."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sidevocab.errors import SideVocabError
from sidevocab.progress import announce

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from sidevocab.pack import Pack
    from sidevocab.wrapper import SideVocab


def _at_home(path: Path | None) -> Path | None:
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
OUT = typer.Option(help="The folder to save the pack as.", callback=_at_home)
Out = Annotated[Path, OUT]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a pack that is in --out.")]
AllowOtherWeights = Annotated[
    bool, typer.Option("--allow-other-weights", help="Accept a fine-tune of the pack's base.")
]


def base_of(pack: "Pack", model: str | None) -> tuple[str, str | None]:
    """The name and revision of the base to load."""
    base = pack.manifest.base
    if model is not None:
        return model, None
    if base.name is None:
        raise SideVocabError(f"This pack was built on {base.label}. Give its folder with --model.")
    return base.name, base.revision


def load_base(
    name: str, revision: str | None = None, *, needs_head: bool = True
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    from transformers.utils import logging

    from sidevocab.host.loading import load_model, load_tokenizer

    logging.disable_progress_bar()
    tokenizer = load_tokenizer(name, revision)
    return load_model(name, revision, needs_head=needs_head), tokenizer


def load_wrapped(pack: str, model: str | None, **options: bool) -> "SideVocab":
    """The pack's base, with the pack active."""
    from sidevocab.pack import Pack
    from sidevocab.wrapper import wrap

    loaded = Pack.from_pretrained(pack)
    vocab = wrap(*load_base(*base_of(loaded, model)))
    vocab.load(loaded, "pack", **options)
    announce("This pack is untrained: reading its terms costs accuracy.", show=not loaded.trained)
    return vocab
