"""Initialisers before and after training: python benchmarks/initializers.py MODEL TERMS TEXT...

Even lines of TEXT give contexts and are trained on; odd lines are scored.
"""

import json
from pathlib import Path
from typing import Annotated

import typer
from scoring import evenly, read_lines, rise
from snippets import find_snippets, neighbours_nats, read_glossary

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import load_base


def main(
    model: str,
    terms: Path,
    text: list[Path],
    untrained: Annotated[list[str], typer.Option(help="An initialiser to score as it starts.")],
    trained: Annotated[list[str] | None, typer.Option(help="One to train as well.")] = None,
    size: Annotated[int, typer.Option(help="The most terms to take from the list.")] = 80,
    tokens: int = 4000,
) -> None:
    base, tokenizer = load_base(model)
    lines = [line for path in text for line in read_lines(path)]
    whole = Pack.from_terms(base, tokenizer, glossary := read_glossary(terms), initializer="mean")
    snippets = find_snippets(whole.tokenizer(tokenizer), lines[1::2], per_term=4)
    present = {snippet.term for snippet in snippets}
    chosen = evenly([term for term in glossary if term.text in present], size)
    snippets = [snippet for snippet in snippets if snippet.term in {term.text for term in chosen}]
    spelled = neighbours_nats(base, tokenizer, snippets)
    print(
        json.dumps(
            {"terms": len(chosen), "snippets": len(snippets), "nats": sum(spelled) / len(spelled)}
        )
    )

    for name in dict.fromkeys([*untrained, *(trained or [])]):
        options = {"terms": chosen, "documents": lines[::2], "initializer": name}
        packs = {"untrained": Pack.from_terms(base, tokenizer, **options)}
        if name in (trained or []):
            packs["trained"] = sidevocab.build(
                base,
                tokenizer,
                merge_terms=True,
                tokens=tokens,
                keep_terms=True,
                progress=False,
                **options,
            )
        costs = {
            s: rise(spelled, neighbours_nats(base, tokenizer, snippets, p))
            for s, p in packs.items()
        }
        print(
            json.dumps({name: costs, "used": packs["untrained"].versions[0].initializer}),
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
