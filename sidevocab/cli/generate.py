from functools import partial
from typing import Annotated

import typer

from sidevocab.cli.display import print_piece, printable
from sidevocab.cli.options import AllowOtherWeights, LocalModel, PackName, PlainText, load_wrapped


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
    restrain: Annotated[
        bool, typer.Option(help="Sample terms about as seldom as the base would write them.")
    ] = True,
    allow_other_weights: AllowOtherWeights = False,
) -> None:
    """Continue a prompt with the pack active, printing the text as it comes."""
    import torch

    from sidevocab.generation import Continuation

    vocab = load_wrapped(
        pack, model, read_only=read_only, restrain=restrain, allow_other_weights=allow_other_weights
    )
    continuation = Continuation(vocab, prompt, chat=chat, max_new_tokens=max_new_tokens)
    torch.manual_seed(torch.seed() if seed is None else seed)
    print("" if chat or continuation.is_a_new_text else printable(prompt), end="", flush=True)
    continuation.stream(partial(print_piece, mark_terms=mark), temperature)
    print()
