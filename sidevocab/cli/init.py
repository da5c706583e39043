from pathlib import Path
from typing import Annotated

import typer

from sidevocab.cli.display import print_summary
from sidevocab.cli.options import ModelName, Out, Overwrite, load_base
from sidevocab.terms import read_terms


def init(
    model: ModelName,
    terms: Annotated[Path, typer.Option(help="A UTF-8 file with one term a line.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Make an untrained pack from a list of terms."""
    from sidevocab.pack import Pack
    from sidevocab.pack.folder import check_destination

    check_destination(out, overwrite=overwrite)
    listed = read_terms(terms)
    pack = Pack.from_terms(*load_base(model, needs_head=False), listed)
    pack.save_pretrained(out, overwrite=overwrite)
    print_summary(pack, out)
