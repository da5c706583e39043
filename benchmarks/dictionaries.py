"""The three kinds of table: python benchmarks/dictionaries.py size|cost MODEL FILE"""

import json
import random
import time
from pathlib import Path

import torch
import typer
from scoring import read_lines, rise
from snippets import find_snippets, neighbours_nats, read_glossary

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import load_base
from sidevocab.model.view import ModelView

TABLES = "full", "clusters", "none"

app = typer.Typer()


def megabytes(pack: Pack) -> float:
    return round(sum(map(len, pack.files().values())) / 1e6, 2)


@app.command()
def size(model: str, terms: Path, most: int = 100_000) -> None:
    """Measure time and size for a list, and for longer lists of pairs of its terms."""
    (base, tokenizer), listed = load_base(model), read_glossary(terms)
    rng = random.Random(0)
    pairs = [rng.choice(listed).text + rng.choice(listed).text for _ in range(most)]
    runs = [(listed, table) for table in TABLES] + [
        (pairs[:n], "clusters") for n in (most // 4, most)
    ]
    for some, table in runs:
        began = time.monotonic()
        pack = Pack.from_terms(base, tokenizer, some, table=table)
        figures = {"untrained_mb": megabytes(pack), "seconds": round(time.monotonic() - began, 1)}
        ((weights, _),) = pack.unpack(ModelView(base, tokenizer))
        for tensor in (*weights.parameters(), weights.projected):  # Zeros take no room in a file.
            torch.nn.init.normal_(tensor)
        figures["trained_mb"] = megabytes(pack.with_weights([weights]))
        print(json.dumps({"terms": len(pack.terms), "table": table, **figures}), flush=True)


@app.command()
def cost(model: str, text: Path, terms: int = 250, tokens: int = 12_000) -> None:
    """Measure the cost on a masked model, adding a fifth of the mined words after training."""
    (base, tokenizer), lines = load_base(model), read_lines(text)
    words = sidevocab.mine(tokenizer, lines[::2], kind="words", size=terms).terms
    late = words[4::5]
    untrained = Pack.from_terms(base, tokenizer, words)
    snippets = find_snippets(untrained.tokenizer(tokenizer), lines[1::2], per_term=4)
    is_late = [snippet.term in {term.text for term in late} for snippet in snippets]
    spelled = neighbours_nats(base, tokenizer, snippets)

    def report(name: str, pack: Pack) -> None:
        rows = list(
            zip(spelled, neighbours_nats(base, tokenizer, snippets, pack), is_late, strict=True)
        )
        costs = {
            label: rise(*zip(*(row[:2] for row in rows if row[2] == wanted), strict=True))
            for label, wanted in (("early", False), ("added later", True))
        }
        print(json.dumps({name: costs}), flush=True)

    report("untrained", untrained)
    for table in TABLES:
        early = [term for term in words if term not in late]
        built = sidevocab.build(
            base,
            tokenizer,
            lines[::2],
            terms=early,
            merge_terms=True,
            table=table,
            tokens=tokens,
            keep_terms=True,
        )
        report(table, built.add_terms(base, tokenizer, late))


if __name__ == "__main__":
    app()
