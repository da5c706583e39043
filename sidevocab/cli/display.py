"""Printing. Terms, prompts and a model's words are always text, never markup or escape codes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidevocab.data.spreadsheets import as_csv
from sidevocab.files import write_file

if TYPE_CHECKING:
    from sidevocab.pack import Pack
    from sidevocab.tokenization.decoding import TextPiece

TERM_STYLE = "bold cyan"

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def visible(token: str) -> str:
    return printable(token).replace("\n", "\\n").replace("\t", "\\t")


def print_summary(pack: "Pack", folder: Path | None = None) -> None:
    from sidevocab.pack.card import summary

    lines = summary(pack.manifest, pack.all_terms, pack.terms)
    size = f"{sum(map(len, pack.files().values())) / 1e6:.2f} MB"
    lines["Pack size"] = f"{size}, in {folder}" if folder else size
    print_lines(lines)


def save_and_report(
    pack: "Pack", out: Path, account: Path | None = None, *, overwrite: bool
) -> None:
    pack.save_pretrained(out, overwrite=overwrite)
    report(pack, out, account, overwrite=overwrite)


def report(pack: "Pack", out: Path, account: Path | None, *, overwrite: bool) -> None:
    """The summary of a new pack, and the account of the terms that were listed for it."""
    from sidevocab.pack.account import tally

    print_summary(pack, out)
    if pack.account:
        lines = "\n  ".join([f"\nOf {len(pack.account):,} listed terms:", *tally(pack.account)])
        console().print(printable(lines), soft_wrap=True)
    if account:
        write_file(
            account, as_csv([("term", "outcome", "detail"), *pack.account]), overwrite=overwrite
        )


def print_lines(lines: dict[str, str]) -> None:
    width = max(map(len, lines)) + 2
    for label, value in lines.items():
        line = Text.assemble((label.ljust(width), "bold"), printable(value))
        console().print(line, soft_wrap=True)


def print_piece(piece: "TextPiece", *, mark_terms: bool = True) -> None:
    text = printable(piece.text)
    if piece.is_term and mark_terms:
        term = text.lstrip()
        shown = Text.assemble(text.removesuffix(term), (f"⟦{term}⟧", TERM_STYLE))
        console().print(shown, end="", soft_wrap=True)
    else:
        print(text, end="", flush=True)


def plain_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table
