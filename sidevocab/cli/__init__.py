"""The command line. It parses and prints; torch is imported only once a command runs."""

import sys
from collections.abc import Callable

import typer

from sidevocab.cli.build import build
from sidevocab.cli.changes import add, merge, remove, rollback
from sidevocab.cli.demo import demo
from sidevocab.cli.diff import diff
from sidevocab.cli.display import printable
from sidevocab.cli.eval import eval
from sidevocab.cli.export import export
from sidevocab.cli.fill import fill
from sidevocab.cli.generate import generate
from sidevocab.cli.init import init
from sidevocab.cli.inspect import inspect
from sidevocab.cli.mend import mend
from sidevocab.cli.mine import mine
from sidevocab.cli.push import push
from sidevocab.cli.tokenize import tokenize
from sidevocab.errors import SideVocabError

app = typer.Typer(
    help="Teach a frozen Hugging Face model a domain's vocabulary, as a small pack.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Make a pack": [demo, build, mine, init],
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
