"""The command line. It parses and prints; torch is imported only once a command runs."""

import sys

import typer

from sidevocab.cli.build import build
from sidevocab.cli.demo import demo
from sidevocab.cli.display import printable
from sidevocab.cli.fill import fill
from sidevocab.cli.generate import generate
from sidevocab.cli.init import init
from sidevocab.cli.inspect import inspect
from sidevocab.cli.tokenize import tokenize
from sidevocab.errors import SideVocabError

app = typer.Typer(
    help="Teach a frozen Hugging Face model a domain's vocabulary, as a small pack.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, build, init, tokenize, generate, fill, inspect):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="sidevocab")
    except SideVocabError as error:
        sys.exit(f"Error: {printable(str(error))}")
