"""The commands that describe, compare and change the versions of a pack.

Each change is saved in --out. To change a pack in place, give --out PACK --overwrite.
"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from sidevocab.cli.display import (
    console,
    one_line,
    plain_table,
    print_summary,
    printable,
    save_and_report,
)
from sidevocab.cli.options import (
    AccountFile,
    AllowOtherWeights,
    Anywhere,
    Decomposition,
    Encoding,
    InitializerName,
    LocalModel,
    Out,
    Overwrite,
    PackName,
    TermsColumn,
    TermsFile,
    base_of,
    check_outputs,
    load_base,
)
from sidevocab.errors import SideVocabError
from sidevocab.readers.term_lists import read_terms

if TYPE_CHECKING:
    from sidevocab.pack import Pack


def inspect(
    pack: PackName,
    terms: Annotated[int, typer.Option(min=0, help="How many of its terms to list.")] = 15,
    every_term: Annotated[
        bool, typer.Option("--all", help="Print all the terms, meanings and related words in it.")
    ] = False,
) -> None:
    """Describe a pack: its base, its figures, its versions and the terms that save most."""
    from sidevocab.pack import Pack

    loaded = Pack.from_pretrained(pack)
    if every_term:
        for term in loaded.all_terms:
            if term.text:  # An erased term has none.
                related_words = [term.gloss] if term.meaning else dict(term.related).keys()
                print(*map(one_line, [term.text, *related_words]), sep="\t")
        return

    print_summary(loaded)
    training = loaded.manifest.training
    if training:
        settings = training.settings.model_dump(exclude_none=True)
        listing = ", ".join(f"{name}={value}" for name, value in settings.items())
        console().print(f"\nBuilt with {listing}")
    console().print("", _versions_table(loaded))
    if terms and loaded.terms:
        console().print("", _terms_table(loaded, terms))


def _versions_table(pack: "Pack") -> Table:
    table = plain_table("Version", "Change", "Ids", "Start")
    first_id = pack.manifest.base.vocabulary_size
    for number, version in enumerate(pack.versions, 1):
        action = (
            f"{version.change} and trained"
            if version.training or (version.meanings and version.meanings.checked)
            else version.change
        )
        count = len(version.removed or range(*version.terms))
        start, stop = version.ids
        ids = f"{first_id + start} to {first_id + stop - 1}" if stop > start else ""
        change = "added a drafter" if action == "drafter" else f"{action} {count:,} terms"
        table.add_row(str(number), change, ids, Text(version.initializer or ""))
    return table


def _terms_table(pack: "Pack", count: int) -> Table:
    from sidevocab.pack.card import most_saving

    if taught := [term for term in pack.terms if term.meaning]:
        table = plain_table("Term", "Ids", "Meaning")
        for term in taught[:count]:
            cells = term.text, str(len(term.meaning)), term.gloss
            table.add_row(*(Text(one_line(cell)) for cell in cells))
        return table
    has_usage = pack.manifest.training is not None
    usage_headers = ["Uses", "Tokens saved"] if has_usage else []
    table = plain_table("Term", "Pieces", *usage_headers)
    for term in most_saving(pack.terms, count):
        usage = [f"{term.uses:,}", f"{term.tokens_saved:,}"] if has_usage else []
        table.add_row(Text(one_line(term.text)), str(len(term.forms[0])), *usage)
    return table


def diff(
    old: Annotated[str, typer.Argument(help="A pack's folder or Hub id.")],
    new: Annotated[str, typer.Argument(help="Another.")],
    terms: Annotated[int, typer.Option(min=0, help="How many to list of each kind.")] = 20,
) -> None:
    """Compare two packs: terms that were added, removed, renumbered or retrained."""
    from sidevocab.pack import Pack
    from sidevocab.pack.card import summary
    from sidevocab.pack.diff import PackDiff

    old_pack, new_pack = Pack.from_pretrained(old), Pack.from_pretrained(new)
    before = summary(old_pack.manifest, old_pack.all_terms, old_pack.terms)
    after = summary(new_pack.manifest, new_pack.all_terms, new_pack.terms)
    lines = []
    for label in before | after:
        was, now = before.get(label, "not stated"), after.get(label, "not stated")
        if was != now:
            lines += [f"{label}:", f"  was {was}", f"  now {now}"]
    for change, texts in asdict(PackDiff.between(old_pack, new_pack)).items():
        if texts:
            lines.append(f"{change.capitalize()}: {len(texts):,}")
            lines += [f"  {text}" for text in texts[:terms]]
        if len(texts) > terms:
            lines.append("  ...")
    output = "\n".join(lines) or "The packs have the same terms, ids and weights."
    console().print(printable(output), soft_wrap=True)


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
    from sidevocab.pack import Pack

    check_outputs(out, account, [model, terms, decomposition], overwrite=overwrite)
    loaded = Pack.from_pretrained(pack)
    listed_terms = read_terms(terms, column=terms_column, encoding=encoding, anywhere=anywhere)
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
    terms: Annotated[Path | None, typer.Option(help="Those to remove, as a term list.")] = None,
    erase: Annotated[
        bool, typer.Option("--erase", help="Leave no trace of any removed term, nor a way back.")
    ] = False,
    terms_column: TermsColumn = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
) -> None:
    """Remove terms from a pack. All others keep their ids."""
    from sidevocab.pack import Pack

    if not (terms or erase):
        raise SideVocabError("Give --terms to remove, or --erase for those removed before.")
    check_outputs(out, None, [terms], overwrite=overwrite)
    changed = Pack.from_pretrained(pack)
    if terms:
        changed = changed.remove_terms(read_terms(terms, column=terms_column, encoding=encoding))
    if erase:
        changed = changed.erase_removed()
    save_and_report(changed, out, overwrite=overwrite)


def rollback(
    pack: PackName,
    version: Annotated[int, typer.Argument(help="As inspect lists them.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Save a pack exactly as it was at an earlier version."""
    from sidevocab.pack import Pack

    save_and_report(Pack.from_pretrained(pack).rollback(version), out, overwrite=overwrite)


def merge(
    packs: Annotated[list[str], typer.Argument(help="A shared term belongs to the first.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Make one pack that does what several do when they are stacked."""
    from sidevocab.pack import Pack

    save_and_report(Pack.merge(map(Pack.from_pretrained, packs)), out, overwrite=overwrite)
