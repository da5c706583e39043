"""Arguments and options that several commands share, with their checks and loaders."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sidevocab
from sidevocab.config import BuildConfig, Table
from sidevocab.errors import SideVocabError
from sidevocab.files import PRIVATE_FILE, OutputKind, check_destination, check_not_input, user_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

BUILD_DEFAULTS = BuildConfig()

Inputs = Sequence[Path | str | None]
"""The files, folders and models that a command reads, except a pack that it may change in place."""


def expand_user(path: Path | None) -> Path | None:
    """Expand a `~`, which a shell leaves as it is in `--out=~/pack`."""
    return None if path is None else user_path(path)


def _check_decoded(text: str) -> str:
    # Python turns the bytes of an argument that it can't decode into lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise SideVocabError("The text isn't valid in your terminal's encoding. Pass it as UTF-8.")
    return text


# Some commands require these two, and for others they are optional.
OUT = typer.Option(help="The folder to save the pack in.", callback=expand_user)
CORPUS = typer.Argument(
    help="The domain's text: text, JSON Lines, CSV or Parquet files, folders, or - for stdin."
)

PlainText = Annotated[str, typer.Argument(callback=_check_decoded)]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="The base model's Hub id or folder.")
]
PackName = Annotated[str, typer.Argument(metavar="PACK", help="A pack's folder or Hub id.")]
LocalModel = Annotated[
    str | None,
    typer.Option("--model", help="The base model's folder or Hub id. By default, the pack's own."),
]
Out = Annotated[Path, OUT]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote.")]
AllowOtherWeights = Annotated[
    bool, typer.Option("--allow-other-weights", help="Accept a fine-tune of the pack's base model.")
]
MergeTerms = Annotated[
    bool | None,
    typer.Option(
        help="Encode a causal pack's terms as single tokens. By default, as the pack was built.",
        show_default=False,
    ),
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Only speculative decoding, so that outputs don't change.")
]
ReadOnly = Annotated[
    bool, typer.Option("--read-only", help="Merge terms in prompts only, and never generate them.")
]
OutOfDomain = Annotated[
    list[Path] | None,
    typer.Option(help="Out-of-domain text, on which the pack should do no harm. Repeat for more."),
]
Column = Annotated[str | None, typer.Option(help="The corpus's column or field with the text.")]
Encoding = Annotated[str, typer.Option(help="The character encoding of the input files.")]
TermsFile = Annotated[
    Path, typer.Option(help="A glossary or a term list: one term a line, a table, or JSON.")
]
TermsColumn = Annotated[
    str | None, typer.Option(help="The column of --terms with the terms: its header or its number.")
]
Anywhere = Annotated[
    bool,
    typer.Option("--anywhere", help="Match the listed terms inside words too, as add_tokens does."),
]
AccountFile = Annotated[
    Path | None,
    typer.Option(
        "--account",
        help="Write a CSV file that says whether each listed term was added, and if not, why.",
        callback=expand_user,
    ),
]
InitializerName = Annotated[
    str,
    typer.Option(
        help="How to initialise new embeddings: a name such as pieces (the mean of the subwords), "
        "or a mixture such as definition=0.7,context=0.3."
    ),
]
Decomposition = Annotated[
    Path | None,
    typer.Option(help="A file of Han characters and their components, to initialise rare ones."),
]
TableKind = Annotated[
    Table,
    typer.Option(
        help="The weights that each term gets beside the shared adapter: its own embedding, a "
        "small offset from its cluster's, or none."
    ),
]


def check_output(path: Path, kind: OutputKind, inputs: Inputs, *, overwrite: bool) -> None:
    """Raise before any long work if `path` couldn't be written, or would replace an input."""
    # Suggest --overwrite last, and only if it would help.
    check_destination(path, kind, overwrite=True)
    check_not_input(path, [user_path(source) for source in inputs if source])
    check_destination(path, kind, overwrite=overwrite)


def check_outputs(out: Path, account: Path | None, inputs: Inputs, *, overwrite: bool) -> None:
    """Call `check_output` for a pack and for its `--account` file."""
    from sidevocab.pack.storage import PACK_FOLDER

    check_output(out, PACK_FOLDER, inputs, overwrite=overwrite)
    if account:
        if account.suffix.lower() != ".csv" or account.resolve().is_relative_to(out.resolve()):
            raise SideVocabError("--account needs a .csv file outside the pack's folder.")
        check_output(account, PRIVATE_FILE, inputs, overwrite=overwrite)


def read_optional_documents(
    paths: list[Path] | None, column: str | None, encoding: str
) -> Iterable[str] | None:
    """Return the documents in `paths`, or None if no path was given."""
    return sidevocab.read_documents(paths, column=column, encoding=encoding) if paths else None


def base_of(pack: "sidevocab.Pack", model: str | None) -> tuple[str, str | None]:
    """Return the name and revision of the base to load: `model` if given, or else the pack's."""
    from sidevocab.loading import base_name

    base = pack.manifest.base
    name, revision = base_name(base, model)
    return name, base.revision if name == base.name else revision


def load_base(
    name: str, revision: str | None = None
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """Load a model or a sentence encoder, and its tokenizer, from a Hub id or a folder."""
    from sidevocab.model import loading

    hide_loading_bars()
    return loading.load_base(name, revision)


def load_wrapped(source: str, model: str | None, **options: Any) -> "sidevocab.SideVocab":
    """Load a pack or a checkpoint onto its base, and warn if any term is untrained.

    Args:
        source: The folder or Hub id of the pack or checkpoint.
        model: The base, if it isn't the one that `source` names.
        **options: Passed on to `from_pretrained`. A checkpoint has its own, so None is left out.
    """
    from sidevocab.pack.untrained import warn_of_untrained

    hide_loading_bars()
    given = {name: value for name, value in options.items() if value is not None}
    loaded = sidevocab.from_pretrained(source, model, **given)
    vocab = getattr(loaded, "sidevocab", loaded)  # A sentence encoder holds its wrapper.
    if not isinstance(vocab, sidevocab.SideVocab):
        raise SideVocabError(f"{source} holds only a tokenizer. Give a pack or a checkpoint.")
    for name, pack in vocab.packs.items():
        warn_of_untrained(name, pack, pack.terms if vocab.ids(name) else ())
    return vocab


def hide_loading_bars() -> None:
    """Turn off transformers' progress bars, which would clutter a command's output."""
    from transformers.utils import logging

    logging.disable_progress_bar()
