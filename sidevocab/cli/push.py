from typing import Annotated

import typer

from sidevocab.cli.options import Overwrite, PackName


def push(
    pack: PackName,
    repo_id: Annotated[str, typer.Argument(help="As owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone read it.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Upload a pack to the Hugging Face Hub, privately. Read its terms first: inspect --all."""
    from sidevocab.pack import Pack

    loaded = Pack.from_pretrained(pack)
    revision = loaded.push_to_hub(repo_id, private=not public, overwrite=overwrite)
    print(f"Pushed {len(loaded.terms):,} terms to {repo_id}, as revision {revision}.")
