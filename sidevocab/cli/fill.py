from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import TERM_STYLE, console, plain_table, visible
from sidevocab.cli.options import AllowOtherWeights, LocalModel, PackName, PlainText, load_wrapped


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
    from sidevocab.filling import fill_masks

    vocab = load_wrapped(pack, model, allow_other_weights=allow_other_weights)
    for number, guesses in enumerate(fill_masks(vocab, text, top, terms_only=terms_only), 1):
        table = plain_table(f"Mask {number}", "Probability")
        for guess in guesses:
            shown = visible(guess.text)
            label = Text(f"⟦{shown}⟧", TERM_STYLE) if guess.is_term else Text(shown)
            table.add_row(label, f"{guess.probability:.1%}")
        console().print(table)
