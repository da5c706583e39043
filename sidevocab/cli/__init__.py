"""The command line, which only parses and prints.

`--help` must not wait for torch, transformers or numpy. So a command uses the package's lazy public
names, such as `sidevocab.Pack`, and imports any other heavy module inside its function.
"""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from sidevocab import __version__
from sidevocab.cli import demo, make, manage, run, serve
from sidevocab.cli.display import printable, terminal_output
from sidevocab.errors import SideVocabError

_HELP_PANELS: dict[str, list[Callable[..., None]]] = {
    "Make a pack": [demo.demo, make.build, make.mine, make.init],
    "Try it": [run.tokenize, run.generate, run.fill, run.nearest, manage.inspect, manage.eval],
    "Change and ship it": [
        manage.add,
        manage.remove,
        manage.mend,
        manage.rollback,
        manage.merge,
        manage.diff,
        manage.push,
        manage.export,
        serve.serve,
    ],
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in _HELP_PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sidevocab {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Teach a frozen Hugging Face model a domain's vocabulary, as a small pack."""


def main() -> None:
    """Run the command in `sys.argv`. A `SideVocabError` ends it with a message and status 1."""
    try:
        with terminal_output():
            app(prog_name="sidevocab")
    except SideVocabError as error:
        sys.exit(f"Error: {printable(str(error))}")
