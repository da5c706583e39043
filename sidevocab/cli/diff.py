from typing import Annotated

import typer

from sidevocab.cli.display import console, printable


def diff(
    old: Annotated[str, typer.Argument(help="A pack's folder or Hub id.")],
    new: Annotated[str, typer.Argument(help="Another.")],
    terms: Annotated[int, typer.Option(min=0, help="How many to list of each kind.")] = 20,
) -> None:
    """Compare two packs: terms that were added, removed, renumbered or retrained."""
    from sidevocab.pack import Pack
    from sidevocab.pack.card import summary
    from sidevocab.pack.difference import Difference

    packs = Pack.from_pretrained(old), Pack.from_pretrained(new)
    before, after = (summary(each.manifest, each.all_terms, each.terms) for each in packs)
    lines = [
        f"{label}:\n  was {before.get(label, 'not stated')}\n  now {after.get(label, 'not stated')}"
        for label in before | after
        if before.get(label) != after.get(label)
    ]
    for change, texts in vars(Difference.between(*packs)).items():
        if texts:
            lines += [f"{change.capitalize()}: {len(texts):,}", *(f"  {t}" for t in texts[:terms])]
            lines += ["  ..."] if len(texts) > terms else []
    report = "\n".join(lines) or "The packs have the same terms, ids and weights."
    console().print(printable(report), soft_wrap=True)
