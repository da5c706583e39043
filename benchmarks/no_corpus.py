"""A pack built from a list alone, on real text: python benchmarks/no_corpus.py MODEL TERMS TEXT...

Only terms that occur in TEXT are taken from the list. No method reads TEXT before it is scored.
"""

import json
import time
from pathlib import Path

import torch
import typer
from baselines import Task, piece_mean
from scoring import TextScores, encode, evenly, passages, read_lines, rise
from snippets import find_snippets, neighbours_nats, read_glossary

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import load_base
from sidevocab.model.view import ModelView

_PASSAGE_BYTES = 300


def main(
    model: str, terms: Path, text: list[Path], tokens: int | None = None, count: int = 100
) -> None:
    base, tokenizer = load_base(model)
    lines = [line for path in text for line in read_lines(path)]
    merging = Pack.from_terms(base, tokenizer, glossary := read_glossary(terms)).tokenizer(
        tokenizer
    )
    snippets = find_snippets(merging, lines, per_term=3)
    chosen = [term for term in glossary if term.text in {snippet.term for snippet in snippets}]
    began = time.monotonic()
    built = sidevocab.build(
        base, tokenizer, terms=chosen, merge_terms=True, tokens=tokens, keep_terms=True
    )
    print(json.dumps({"terms": len(built.terms), "seconds": round(time.monotonic() - began)}))

    if ModelView(base, tokenizer).is_masked:
        spelled = neighbours_nats(base, tokenizer, snippets)
        plain = Pack.from_terms(base, tokenizer, chosen, initializer="pieces")
        for name, pack in {"piece mean": plain, "no corpus": built}.items():
            print(
                json.dumps({name: rise(spelled, neighbours_nats(base, tokenizer, snippets, pack))})
            )
        return

    merging = built.tokenizer(tokenizer)
    texts = passages(lines, _PASSAGE_BYTES)
    holding = [
        passage
        for passage in texts
        if max(encode(merging, passage)) >= merging.backend_tokenizer.side_start
    ]
    base_scores = TextScores.of(base, tokenizer, evenly(holding, count), count)
    resized = piece_mean(Task(base, merging, [], torch.float32))
    print(json.dumps({"piece mean": base_scores.compare(resized, merging)}), flush=True)
    sidevocab.wrap(base, tokenizer).load(built)
    print(json.dumps({"no corpus": base_scores.compare(base, merging)}))


if __name__ == "__main__":
    typer.run(main)
