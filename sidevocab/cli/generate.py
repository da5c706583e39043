from functools import partial
from typing import Annotated

import typer

from sidevocab.cli.display import print_piece, printable
from sidevocab.cli.options import LocalModel, PackName, PlainText, base_of, load_base
from sidevocab.progress import announce


def generate(
    pack: PackName,
    prompt: PlainText,
    model: LocalModel = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the base's chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="Sample. 0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="For sampling.")] = None,
    mark: Annotated[bool, typer.Option(help="Put ⟦ ⟧ around each side token.")] = True,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Shorten the prompt, but write base tokens only.")
    ] = False,
    allow_other_weights: Annotated[
        bool, typer.Option("--allow-other-weights", help="Accept a fine-tune of the pack's base.")
    ] = False,
) -> None:
    """Continue a prompt with the pack active, printing the text as it comes."""
    import torch

    from sidevocab.generation import Continuation
    from sidevocab.pack import Pack
    from sidevocab.wrapper import wrap

    loaded = Pack.from_pretrained(pack)
    vocab = wrap(*load_base(*base_of(loaded, model)))
    vocab.load(loaded, read_only=read_only, allow_other_weights=allow_other_weights)
    continuation = Continuation(vocab, prompt, chat=chat, max_new_tokens=max_new_tokens)
    announce("This pack is untrained: reading its terms costs accuracy.", show=not loaded.trained)
    torch.manual_seed(torch.seed() if seed is None else seed)
    print("" if chat else printable(prompt), end="", flush=True)
    continuation.stream(partial(print_piece, mark_terms=mark), temperature)
    print()
