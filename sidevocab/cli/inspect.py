from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import console, plain_table, print_summary, printable
from sidevocab.cli.options import PackName


def inspect(
    pack: PackName,
    terms: Annotated[int, typer.Option(min=0, help="How many of its terms to list.")] = 15,
) -> None:
    """Describe a pack: its base, its measured figures and the terms that save most."""
    from sidevocab.pack import Pack
    from sidevocab.pack.card import most_saving

    loaded = Pack.from_pretrained(pack)
    print_summary(loaded)
    if training := loaded.manifest.training:
        settings = training.settings.model_dump(exclude_none=True)
        console().print("\nBuilt with " + ", ".join(f"{k}={v}" for k, v in settings.items()))

    table = plain_table("Term", "Pieces", *(["Uses", "Tokens saved"] if training else []))
    for term in most_saving(loaded.terms, terms):
        counts = [f"{term.uses:,}", f"{term.tokens_saved:,}"] if training else []
        table.add_row(Text(printable(term.text)), str(len(term.forms[0])), *counts)
    if terms:
        console().print("", table)
