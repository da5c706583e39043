"""The command line. It parses and prints; torch is imported only once a command runs."""

import sys
from collections.abc import Callable

import typer

from sidevocab.cli import demo
from sidevocab.cli.change import add, mend, merge, remove, rollback
from sidevocab.cli.check import diff, eval, inspect
from sidevocab.cli.display import printable
from sidevocab.cli.make import build, init, mine
from sidevocab.cli.run import fill, generate, tokenize
from sidevocab.cli.ship import export, push
from sidevocab.errors import SideVocabError

app = typer.Typer(
    help="Teach a frozen Hugging Face model a domain's vocabulary, as a small pack.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Make a pack": [demo.demo, build, mine, init],
    "Try it": [tokenize, generate, fill, inspect, eval],
    "Change and ship it": [add, remove, mend, rollback, merge, diff, push, export],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def main() -> None:
    try:
        app(prog_name="sidevocab")
    except SideVocabError as error:
        sys.exit(f"Error: {printable(str(error))}")
