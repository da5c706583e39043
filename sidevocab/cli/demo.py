"""What the demo builds on: a small model, and real text that every Python install has."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import regex

from sidevocab.cli.display import print_piece, print_summary
from sidevocab.cli.options import OUT, Overwrite, check_outputs, load_base
from sidevocab.cli.run import print_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M"
OPTIONS: dict[str, Any] = {"tokens": 40_000, "max_cost": 5.0}
SAMPLE = "A user-defined function returns the value of the expression list in its return statement."
PROMPT = "When an exception is raised in the"

_DOCUMENT_CHARACTERS = 800


def language_reference() -> list[str]:
    """The prose of Python's language reference. Topics quote each other; a paragraph comes once."""
    paragraphs = (
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    documents = [""]
    for paragraph in dict.fromkeys(paragraphs):
        if len(regex.findall(r"\p{L}", paragraph)) > 0.6 * len(paragraph):  # Not a table or code.
            if len(documents[-1]) > _DOCUMENT_CHARACTERS:
                documents.append("")
            documents[-1] += f"{paragraph}\n"
    return documents


def demo(
    out: Annotated[Path | None, OUT] = None,
    overwrite: Overwrite = False,
) -> None:
    """Build a pack from Python's language reference and try it: 5 to 10 minutes on two cores."""
    from sidevocab import build, wrap
    from sidevocab.inference.generate import Continuation

    if out:
        check_outputs(out, overwrite=overwrite)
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
