"""The `demo` command. It builds on a small model, from text that every Python install has."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import regex

from sidevocab.cli.display import print_piece, print_summary, print_tokens, save_trained
from sidevocab.cli.options import OUT, Overwrite, check_outputs, load_base
from sidevocab.config import BuildConfig

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONFIG = BuildConfig(tokens=40_000, max_cost=5.0)
SAMPLE = "A user-defined function returns the value of the expression list in its return statement."
PROMPT = "When an exception is raised in the"

_DOCUMENT_CHARACTERS = 800
_MIN_LETTER_SHARE = 0.6  # A paragraph with fewer letters is a table or code.


def language_reference() -> list[str]:
    """Return the prose of Python's language reference as documents, with each paragraph once."""
    paragraphs = [
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
    ]
    documents = [""]
    for paragraph in dict.fromkeys(paragraphs):  # Topics quote each other.
        letter_count = len(regex.findall(r"\p{L}", paragraph))
        if letter_count <= _MIN_LETTER_SHARE * len(paragraph):
            continue
        if len(documents[-1]) > _DOCUMENT_CHARACTERS:
            documents.append("")
        documents[-1] += f"{paragraph}\n"
    return documents


def demo(out: Annotated[Path | None, OUT] = None, overwrite: Overwrite = False) -> None:
    """Build a pack from Python's language reference and try it: 5 to 10 minutes on two cores."""
    from sidevocab import build, wrap
    from sidevocab.inference.generate import Continuation

    if out:
        check_outputs(out, None, [], overwrite=overwrite)
    print(f"Teaching {MODEL} the vocabulary of Python's language reference.\n", flush=True)
    model, tokenizer = load_base(MODEL)
    pack = build(model, tokenizer, language_reference(), config=CONFIG)
    if out:
        save_trained(pack, out, overwrite=overwrite)
    print()
    print_summary(pack, out)

    vocab = wrap(model, tokenizer)
    vocab.load(pack)
    print()
    print_tokens(vocab.tokenizer, SAMPLE)
    print(f"\n{PROMPT}", end="")
    Continuation(vocab, PROMPT, max_new_tokens=40).stream(print_piece)
    print(f"\n\nNow with your own text: sidevocab build {MODEL} TEXT... --out PACK")
