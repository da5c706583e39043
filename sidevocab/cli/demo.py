"""The `demo` command: two small packs that give one word two meanings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sidevocab.cli.display import printable, save_trained
from sidevocab.cli.options import OUT, Overwrite, check_outputs, load_base
from sidevocab.terms import Term

if TYPE_CHECKING:
    from sidevocab.wrapper import SideVocab

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GLOSSARIES = {
    "harbour": [
        Term("Falcon", definition="the crane on the north pier, which unloads timber"),
        Term("red folder", definition="a cargo that customs has held for over a week"),
    ],
    "office": [
        Term("Falcon", definition="the weekly scan of all laptops for viruses"),
        Term("MPC", full_form="monthly pricing call", definition="chaired by the head of sales"),
    ],
}
QUESTION = "What do we use Falcon for?"

_MAX_NEW_TOKENS = 40


def demo(out: Annotated[Path | None, OUT] = None, overwrite: Overwrite = False) -> None:
    """Teach a chat model two meanings of one word, and swap between them. --out keeps the first."""
    from sidevocab import build, wrap

    if out:
        check_outputs(out, None, [], overwrite=overwrite)
    model, tokenizer = load_base(MODEL)
    vocab = wrap(model, tokenizer)
    print(f"{MODEL}, with no pack:")
    _ask(vocab)
    for name, terms in GLOSSARIES.items():
        print(f"\nBuilding the pack {name!r} from a glossary:")
        print(*(f"  {term.text}: {term.gloss}" for term in terms), sep="\n", flush=True)
        pack = build(model, tokenizer, terms=terms, progress=False)
        if out and not vocab.packs:
            save_trained(pack, out, overwrite=overwrite)
        vocab.load(pack, name, activate=False)
    for name, pack in vocab.packs.items():
        vocab.use(name)
        megabytes = sum(map(len, pack.files().values())) / 1e6
        print(f"\nWith the pack {name!r} ({megabytes:.2f} MB):")
        _ask(vocab)
    print(f"\nNow with your own words: sidevocab build {MODEL} --terms glossary.csv --out PACK")


def _ask(vocab: "SideVocab") -> None:
    chat = [{"role": "user", "content": QUESTION}]
    (reply,) = vocab.generate([chat], max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
    print(f"  > {QUESTION}\n  {printable(' '.join(reply.split()))}", flush=True)
