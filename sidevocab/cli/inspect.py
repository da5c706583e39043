from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import console, plain_table, print_summary, printable
from sidevocab.cli.options import PackName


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
