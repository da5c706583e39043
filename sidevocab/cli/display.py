"""Printing. Terms, prompts and a model's words are always text, never markup or escape codes."""

import io
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidevocab.errors import PackError
from sidevocab.files import write_file
from sidevocab.readers.tables import as_csv

if TYPE_CHECKING:
    from sidevocab.pack import Pack
    from sidevocab.tokenization.decoding import TextPiece
    from sidevocab.tokenization.tokenizer import PackTokenizer

# Control characters but for tab and newline, lone surrogates, and bidirectional overrides.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class _PlainLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


@contextmanager
def terminal_output() -> Iterator[None]:
    """Print sidevocab's log as plain text, and escape what standard output can't encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("sidevocab"), _PlainLog()
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def console() -> Console:
    """Return a console for standard output that interprets nothing in a string."""
    return Console(markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Escape the characters that could control or confuse a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape newlines and tabs as well, as for a table's cell."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def marked_term(escaped_text: str) -> Text:
    """Return a term in the brackets and colour that set it apart from base tokens."""
    return Text(f"⟦{escaped_text}⟧", "bold cyan")


def plain_table(*headers: str) -> Table:
    """Return an empty table without borders, whose cells wrap."""
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def print_fields(fields: dict[str, str]) -> None:
    """Print each label and its value on a line, with the values aligned."""
    width = max(map(len, fields)) + 2
    for label, value in fields.items():
        line = Text.assemble((label.ljust(width), "bold"), printable(value))
        console().print(line, soft_wrap=True)


def pack_size(pack: "Pack") -> str:
    """Return the size of a pack's files, as in "0.42 MB"."""
    return f"{sum(map(len, pack.files().values())) / 1e6:.2f} MB"


def print_summary(pack: "Pack", folder: Path | None = None) -> None:
    """Print a pack's base, figures and size, and the folder that it was saved in, if any."""
    from sidevocab.pack.card import summary

    fields = summary(pack.manifest, pack.all_terms, pack.terms)
    size = pack_size(pack)
    fields["Pack size"] = f"{size}, in {folder}" if folder else size
    print_fields(fields)


def report_saved(pack: "Pack", out: Path, account: Path | None, *, overwrite: bool) -> None:
    """Print a new pack's summary, and what became of the terms that were listed for it.

    Args:
        pack: The pack.
        out: The folder that it was saved in.
        account: A CSV file to write, with a row for each listed term.
        overwrite: Whether to replace that file.
    """
    from sidevocab.pack.account import tally

    if account:  # Before any printing, which a closed pipe would end.
        rows = [("term", "outcome", "detail"), *pack.account]
        write_file(account, as_csv(rows), overwrite=overwrite)
    print_summary(pack, out)
    if pack.account:
        lines = "\n  ".join([f"\nOf {len(pack.account):,} listed terms:", *tally(pack.account)])
        console().print(printable(lines), soft_wrap=True)


def save_and_report(
    pack: "Pack", out: Path, account: Path | None = None, *, overwrite: bool
) -> None:
    """Save a pack in `out`, and then call `report_saved`."""
    pack.save_pretrained(out, overwrite=overwrite)
    report_saved(pack, out, account, overwrite=overwrite)


def save_trained(pack: "Pack", out: Path, *, overwrite: bool) -> None:
    """Save a pack that took long to make. If `out` fails, say where it can be had from."""
    try:
        pack.save_pretrained(out, overwrite=overwrite)
    except PackError as error:
        advice = " To save it again, repeat the command with --resume." if pack.state_files else ""
        try:
            spare_folder = Path(tempfile.mkdtemp(prefix="sidevocab-pack-"))
            # A temporary folder is no safe place, so the training state stays.
            replace(pack, state_files=()).save_pretrained(spare_folder)
        except (OSError, PackError):
            raise PackError(f"{error}{advice}") from error
        raise PackError(f"{error} The new pack is in {spare_folder} for now.{advice}") from error


def print_tokens(tokenizer: "PackTokenizer", text: str) -> None:
    """Print a text in base tokens and in the pack's, side by side. Each term has its own row."""
    from sidevocab.tokenization.decoding import compare_tokens

    spans = compare_tokens(tokenizer, text)
    base_count = sum(len(span.base_tokens) for span in spans)
    pack_count = sum(1 if span.term else len(span.base_tokens) for span in spans)
    table = plain_table(f"Base: {base_count} tokens", f"Pack: {pack_count} tokens")
    for span in spans:
        tokens = [Text(one_line(token), "not dim") for token in span.base_tokens]
        base_cell = Text("|", "dim").join(tokens)
        table.add_row(base_cell, marked_term(one_line(span.term)) if span.term else base_cell)
    console().print(table)


def print_piece(piece: "TextPiece", *, mark_terms: bool = True) -> None:
    """Print a piece of generated text at once, with no newline after it."""
    text = printable(piece.text)
    if piece.is_term and mark_terms:
        term = text.lstrip()
        leading_space = text.removesuffix(term)
        console().print(Text.assemble(leading_space, marked_term(term)), end="", soft_wrap=True)
    else:
        print(text, end="", flush=True)
