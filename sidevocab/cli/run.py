from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import TERM_STYLE, console, plain_table, print_piece, printable, visible
from sidevocab.cli.options import (
    AllowOtherWeights,
    LocalModel,
    PackName,
    PlainText,
    base_of,
    load_wrapped,
)

if TYPE_CHECKING:
    from sidevocab.tokenization.tokenizer import PackTokenizer


def tokenize(pack: PackName, text: PlainText, model: LocalModel = None) -> None:
    """Show a text in the base's tokens and in the pack's, side by side."""
    from sidevocab.host.loading import load_tokenizer
    from sidevocab.pack import Pack

    loaded = Pack.from_pretrained(pack)
    print_tokens(loaded.tokenizer(load_tokenizer(*base_of(loaded, model))), text)


def print_tokens(tokenizer: "PackTokenizer", text: str) -> None:
    """One row for each term, and one for each stretch between terms."""
    from sidevocab.tokenization.decoding import compare_tokens

    stretches = compare_tokens(tokenizer, text)
    base_count = sum(len(stretch.base_tokens) for stretch in stretches)
    pack_count = sum(1 if each.term else len(each.base_tokens) for each in stretches)
    table = plain_table(f"Base: {base_count} tokens", f"Pack: {pack_count} tokens")
    for stretch in stretches:
        base = Text("|", "dim").join(
            Text(visible(token), "not dim") for token in stretch.base_tokens
        )
        table.add_row(
            base, Text(f"⟦{visible(stretch.term)}⟧", TERM_STYLE) if stretch.term else base
        )
    console().print(table)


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

    from sidevocab.inference.generate import Continuation

    vocab = load_wrapped(
        pack, model, read_only=read_only, restrain=restrain, allow_other_weights=allow_other_weights
    )
    continuation = Continuation(vocab, prompt, chat=chat, max_new_tokens=max_new_tokens)
    torch.manual_seed(torch.seed() if seed is None else seed)
    print("" if chat or continuation.is_a_new_text else printable(prompt), end="", flush=True)
    continuation.stream(partial(print_piece, mark_terms=mark), temperature)
    print()


def fill(
    pack: PackName,
    text: PlainText,
    model: LocalModel = None,
    top: Annotated[int, typer.Option(min=1, help="How many guesses to show for each mask.")] = 5,
    terms_only: Annotated[
        bool, typer.Option("--terms-only", help="Leave out the base's own tokens.")
    ] = False,
    allow_other_weights: AllowOtherWeights = False,
) -> None:
    """Guess what each mask in a text stands for. One mask may be a whole term, shown in ⟦ ⟧."""
    from sidevocab.inference.fill_mask import fill_masks

    vocab = load_wrapped(pack, model, allow_other_weights=allow_other_weights)
    for number, guesses in enumerate(fill_masks(vocab, text, top, terms_only=terms_only), 1):
        table = plain_table(f"Mask {number}", "Probability")
        for guess in guesses:
            shown = visible(guess.text)
            label = Text(f"⟦{shown}⟧", TERM_STYLE) if guess.is_term else Text(shown)
            table.add_row(label, f"{guess.probability:.1%}")
        console().print(table)
