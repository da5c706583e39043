"""The commands that run a pack on a text: `tokenize`, `generate`, `fill` and `nearest`."""

from functools import partial
from typing import Annotated

import typer
from rich.text import Text

from sidevocab.cli.display import (
    console,
    marked_term,
    one_line,
    plain_table,
    print_piece,
    print_tokens,
    printable,
)
from sidevocab.cli.options import (
    AllowOtherWeights,
    Exact,
    LocalModel,
    MergeTerms,
    PackName,
    PlainText,
    ReadOnly,
    base_of,
    load_wrapped,
)


def tokenize(
    pack: PackName, text: PlainText, model: LocalModel = None, merge_terms: MergeTerms = None
) -> None:
    """Show a text in the base's tokens and in the pack's, side by side."""
    from sidevocab.model.loading import load_tokenizer
    from sidevocab.pack import Pack

    loaded = Pack.from_pretrained(pack)
    base_tokenizer = load_tokenizer(*base_of(loaded, model))
    print_tokens(loaded.tokenizer(base_tokenizer, merge_terms=merge_terms), text)


def generate(
    pack: PackName,
    prompt: PlainText,
    model: LocalModel = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the base's chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy decoding.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="The random seed.")] = None,
    mark: Annotated[bool, typer.Option(help="Put ⟦ ⟧ around each side token.")] = True,
    exact: Exact = False,
    merge_terms: MergeTerms = None,
    read_only: ReadOnly = False,
    allow_other_weights: AllowOtherWeights = False,
) -> None:
    """Continue a prompt with the pack active, printing the text as it comes."""
    import torch

    from sidevocab.generation.prompts import Continuation

    vocab = load_wrapped(
        pack,
        model,
        exact=exact or None,
        merge_terms=merge_terms,
        read_only=read_only or None,
        allow_other_weights=allow_other_weights,
    )
    continuation = Continuation(vocab, prompt, chat=chat, max_new_tokens=max_new_tokens)
    torch.manual_seed(torch.seed() if seed is None else seed)
    if not (chat or vocab.model.config.is_encoder_decoder):
        print(printable(prompt), end="", flush=True)
    continuation.stream(partial(print_piece, mark_terms=mark), temperature)
    print()


def fill(
    pack: PackName,
    text: PlainText,
    model: LocalModel = None,
    top: Annotated[int, typer.Option(min=1, help="How many predictions to show per mask.")] = 5,
    terms_only: Annotated[
        bool, typer.Option("--terms-only", help="Leave out the base's own tokens.")
    ] = False,
    allow_other_weights: AllowOtherWeights = False,
) -> None:
    """Predict each mask in a text. One mask may be a whole term, shown in ⟦ ⟧."""
    from sidevocab.generation.fill_mask import fill_masks

    vocab = load_wrapped(pack, model, allow_other_weights=allow_other_weights)
    for number, guesses in enumerate(fill_masks(vocab, text, top, terms_only=terms_only), 1):
        table = plain_table(f"Mask {number}", "Probability")
        for guess in guesses:
            label = _token_label(guess.text, is_term=guess.is_term)
            table.add_row(label, f"{guess.probability:.1%}")
        console().print(table)


def nearest(
    pack: PackName,
    term: PlainText,
    model: LocalModel = None,
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 10,
    merge_terms: MergeTerms = None,
    allow_other_weights: AllowOtherWeights = False,
) -> None:
    """List the tokens with the nearest embeddings to a term's. Other terms are shown in ⟦ ⟧."""
    vocab = load_wrapped(
        pack, model, merge_terms=merge_terms, allow_other_weights=allow_other_weights
    )
    table = plain_table("Token", "Cosine")
    for text, is_term, similarity in vocab.nearest(term, top):
        table.add_row(_token_label(text, is_term=is_term), f"{similarity:.2f}")
    console().print(table)


def _token_label(text: str, *, is_term: bool) -> Text:
    return marked_term(one_line(text)) if is_term else Text(one_line(text))
