"""The `demo` command. It builds on a small model, from text that every Python install has."""

import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Annotated

import regex

from sidevocab.cli.display import print_piece, print_summary, save_trained
from sidevocab.cli.options import OUT, Overwrite, check_outputs, load_base
from sidevocab.config import BuildConfig

if TYPE_CHECKING:
    from sidevocab.tokenization.decoding import TextPiece
    from sidevocab.wrapper import SideVocab

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONFIG = BuildConfig(exact=True, tokens=60_000)
PROMPT = (
    "A function definition is an executable statement. Its execution binds the function name in "
    "the current local namespace to a function object. When the function is called,"
)
NEW_TOKENS = 80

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
    """Build a pack from Python's language reference, and race it against its base."""
    from sidevocab import build, wrap

    if out:
        check_outputs(out, None, [], overwrite=overwrite)
    print(f"Teaching {MODEL} to draft Python's language reference.\n", flush=True)
    model, tokenizer = load_base(MODEL)
    pack = build(model, tokenizer, language_reference(), config=CONFIG)
    if out:
        save_trained(pack, out, overwrite=overwrite)
    print()
    print_summary(pack, out)

    vocab = wrap(model, tokenizer)
    vocab.load(pack)
    vocab.generate(PROMPT[::-1], max_new_tokens=NEW_TOKENS // 2)  # Warms both up.
    print(f"\nThe prompt: {PROMPT}")
    with vocab.using():
        base_text, base_seconds = _write(vocab, "The base")
    text, seconds = _write(vocab, "With the pack")
    verdict = "The same text" if text == base_text else "The texts differ, as they may at a tie"
    print(f"\n{verdict}, at {base_seconds / seconds:.1f} times the speed.")
    print(f"Now with your own text: sidevocab build {MODEL} TEXT... --exact --out PACK")


def _write(vocab: "SideVocab", label: str) -> tuple[str, float]:
    """Print the text as it comes, and return it with the time that it took."""
    from sidevocab.inference.generate import Continuation

    pieces = []

    def show(piece: "TextPiece") -> None:
        pieces.append(piece.text)
        print_piece(piece)

    print(f"\n{label}:")
    began = time.perf_counter()
    Continuation(vocab, PROMPT, max_new_tokens=NEW_TOKENS).stream(show)
    seconds, text = time.perf_counter() - began, "".join(pieces)
    print(f"\n[{len(vocab.tokenizer.tokenize(text)) / seconds:.0f} tokens a second]")
    return text, seconds
