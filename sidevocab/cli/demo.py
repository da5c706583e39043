from pathlib import Path
from typing import Annotated

from sidevocab.cli.display import print_piece, print_summary
from sidevocab.cli.options import OUT, Overwrite, load_base
from sidevocab.cli.tokenize import print_tokens


def demo(
    out: Annotated[Path | None, OUT] = None,
    overwrite: Overwrite = False,
) -> None:
    """Build a pack from Python's language reference and try it: 5 to 10 minutes on two cores."""
    from sidevocab import build, wrap
    from sidevocab.demo import MODEL, OPTIONS, PROMPT, SAMPLE, language_reference
    from sidevocab.generation import Continuation
    from sidevocab.pack.folder import check_destination

    if out:
        check_destination(out, overwrite=overwrite)
    print(f"Teaching {MODEL} the vocabulary of Python's language reference.\n", flush=True)
    model, tokenizer = load_base(MODEL)
    pack = build(model, tokenizer, language_reference(), **OPTIONS)
    if out:
        pack.save_pretrained(out, overwrite=overwrite)
    print()
    print_summary(pack, out)

    vocab = wrap(model, tokenizer)
    vocab.load(pack)
    print()
    print_tokens(vocab.tokenizer, SAMPLE)
    print(f"\n{PROMPT}", end="")
    Continuation(vocab, PROMPT, max_new_tokens=40).stream(print_piece)
    print(f"\n\nNow with your own text: sidevocab build {MODEL} TEXT... --out PACK")
