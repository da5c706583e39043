"""Printing. Terms, prompts and generated text are never read as markup or escape codes."""

import io
import logging
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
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
    from sidevocab import Comparison, Pack, Report, Survey
    from sidevocab.tokenization.decoding import TextPiece
    from sidevocab.tokenization.tokenizer import PackTokenizer

_TERMS_SHOWN = 10
_CHECK_STATUS = {
    True: Text("pass", "green"),
    False: Text("FAIL", "bold red"),
    None: Text("undecided", "yellow"),
}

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


def _print_fields(fields: dict[str, str]) -> None:
    """Print each label and its value on a line, with the values aligned."""
    width = max(map(len, fields)) + 2
    for label, value in fields.items():
        line = Text.assemble((label.ljust(width), "bold"), printable(value))
        console().print(line, soft_wrap=True)


def _print_summary(pack: "Pack", folder: Path) -> None:
    """Print the base and the figures of a pack, and the size of its files in `folder`."""
    from sidevocab.pack.card import summary
    from sidevocab.pack.storage import FILES

    size = sum(path.stat().st_size for name in FILES if (path := folder / name).exists())
    _print_fields(summary(pack) | {"Pack size": f"{size / 1e6:.2f} MB, in {folder}"})


def report_saved(
    pack: "Pack", out: Path, account: Path | None = None, *, overwrite: bool = False
) -> None:
    """Print a new pack's summary, and what happened to the terms that were listed for it.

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
    _print_summary(pack, out)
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
    """Save a pack that took long to train. If that fails, save it elsewhere and say where."""
    try:
        pack.save_pretrained(out, overwrite=overwrite)
    except PackError as error:
        advice = " To save it again, repeat the command with --resume." if pack.state_files else ""
        try:
            spare_folder = Path(tempfile.mkdtemp(prefix="sidevocab-pack-"))
            # A temporary folder may be cleaned up, so the resume files stay.
            replace(pack, state_files=()).save_pretrained(spare_folder)
        except (OSError, PackError):
            raise PackError(f"{error}{advice}") from error
        raise PackError(f"{error} The new pack is in {spare_folder} for now.{advice}") from error


def print_pack(pack: "Pack", folder: Path, term_count: int) -> None:
    """Print the summary, the build settings, the versions and some terms of a saved pack."""
    _print_summary(pack, folder)
    if training := pack.manifest.training:
        settings = training.settings.model_dump(exclude_none=True)
        listing = ", ".join(f"{name}={value}" for name, value in settings.items())
        console().print(f"\nBuilt with {listing}")
    _print_table(["Version", "Change", "Token ids", "Initialisers"], _version_rows(pack))
    if term_count and pack.terms:
        _print_terms(pack, term_count)


def _version_rows(pack: "Pack") -> Iterator[Sequence[object]]:
    first_id = pack.manifest.base.vocabulary_size
    for number, version in enumerate(pack.versions, 1):
        is_trained = version.training or (version.meanings and version.meanings.checked)
        action = f"{version.change} and trained" if is_trained else version.change
        count = len(version.removed or range(*version.terms))
        change = "added a drafter" if action == "drafter" else f"{action} {count:,} terms"
        start, stop = version.ids
        ids = f"{first_id + start} to {first_id + stop - 1}" if stop > start else ""
        yield number, change, ids, version.initializer or ""


def _print_terms(pack: "Pack", count: int) -> None:
    from sidevocab.pack.card import most_saving

    if taught := [term for term in pack.terms if term.meaning]:
        rows = ((term.text, len(term.meaning), term.gloss) for term in taught[:count])
        _print_table(["Term", "Tokens", "Meaning"], rows)
    else:
        usage = ["Uses", "Tokens saved"] if pack.manifest.training else []
        terms = most_saving(pack.terms, count)
        top = ((t.text, len(t.forms[0]), t.uses, t.tokens_saved) for t in terms)
        _print_table(["Term", "Subwords", *usage], top)


def _print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a blank line and a table, with as many cells of each row as there are headers."""
    table = plain_table(*headers)
    for row in rows:
        cells = (
            f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row[: len(headers)]
        )
        table.add_row(*(Text(one_line(cell)) for cell in cells))
    console().print("", table)


def print_diff(old: "Pack", new: "Pack", term_count: int) -> None:
    """Print the lines of the summary that differ, and up to `term_count` terms of each change."""
    from sidevocab.pack.card import summary
    from sidevocab.pack.history import PackDiff

    before, after, lines = summary(old), summary(new), []
    for label in before | after:
        was, now = before.get(label, "not stated"), after.get(label, "not stated")
        if was != now:
            lines += [f"{label}:", f"  was {was}", f"  now {now}"]
    if old.drafter and new.drafter and not old.drafter.equals(new.drafter):
        lines.append("The drafters have different weights.")
    for change, texts in vars(PackDiff.between(old, new)).items():
        if texts:
            lines.append(f"{change.capitalize()}: {len(texts):,}")
            lines += [f"  {text}" for text in texts[:term_count]]
        if len(texts) > term_count:
            lines.append("  ...")
    output = "\n".join(lines) or "The packs have the same terms, ids and weights."
    console().print(printable(output), soft_wrap=True)


def print_survey(survey: "Survey", out: Path) -> None:
    """Print how well the base tokenizer fits a corpus, and the best terms that were mined."""
    _print_fields(
        {
            "Tokens per word": f"{survey.tokens / survey.words:.2f}, in {survey.tokens:,} tokens",
            "Unknown tokens": f"{survey.unknown_tokens / survey.tokens:.2%}",
            "Terms": f"{len(survey.findings):,}, in {out}",
            "Tokens saved": f"{1 - survey.tokens_with_terms / survey.tokens:.1%} of this text",
        }
    )
    best = survey.findings[:_TERMS_SHOWN]
    rows = ((t.text, "|".join(subwords), t.uses, t.tokens_saved) for t, subwords, _ in best)
    _print_table(["Term", "Subwords", "Count", "Tokens saved"], rows)


def print_report(report: "Report") -> None:
    """Print the verdict, the figures and the checks of an evaluation, and the terms that failed."""
    figures = plain_table("", "Base", "Pack", "Change")
    for figure in report.figures.values():
        figures.add_row(
            figure.label, f"{figure.base:,.10g}", f"{figure.pack:,.10g}", figure.change_text
        )
    checks = plain_table("", "Check", "")
    for check in report.checks:
        checks.add_row(_CHECK_STATUS[check.passed], check.label, check.detail)
    console().print(Text(report.verdict, "bold"), soft_wrap=True)
    console().print(f"{report.title}\n", figures, "", checks)

    if report.unlearned:
        names = ", ".join(f"⟦{one_line(term)}⟧" for term in report.unlearned)
        console().print(f"\nMeanings that weren't learned: {names}.")
    if poor := report.poor_terms:
        names = ", ".join(f"⟦{one_line(term)}⟧" for term in poor[:_TERMS_SHOWN])
        console().print(
            f"\nTerms that score badly: {len(poor):,}, such as {names}. See sidevocab mend."
        )


def print_export(out: Path, packs: Sequence["Pack"], comparison: "Comparison") -> None:
    """Print what an export holds, and how it differs from the wrapped model."""
    verdict = f"is {'equal' if comparison.is_exact else 'close'} to the wrapped model"
    verdict = "LOSES its terms" if comparison.loses_terms else verdict
    print(f"Wrote {out}. {'. '.join(map(str, packs))}.")
    print(f"Loaded again, it {verdict}: {comparison}.")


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
