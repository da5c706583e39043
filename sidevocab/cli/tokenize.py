from typing import TYPE_CHECKING

from rich.text import Text

from sidevocab.cli.display import TERM_STYLE, console, plain_table, visible
from sidevocab.cli.options import LocalModel, PackName, PlainText, base_of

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
