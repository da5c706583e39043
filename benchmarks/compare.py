"""Compare sidevocab with the usual recipes: python benchmarks/compare.py FOLDER --out results

FOLDER holds train.txt and test.txt, one document a line. Every method gets the same terms. Those
that train get the time that sidevocab's whole build took, after their learning rate is tuned.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from ablations import VARIANTS
from baselines import STARTS, TRAINED, Task, add_tokens
from chart import draw
from scoring import Reading, encode, passages, percent, read_lines
from transformers import PreTrainedModel

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import load_base
from sidevocab.corpus import Corpus, read_documents

_FIRST_RATE, _RATE_STEP = 3e-3, 3
_TUNING_SHARE = 0.15

Row = dict[str, Any]


def tuned_rate(
    train: Callable[[float], PreTrainedModel], task: Task, held_out: list[str], count: int
) -> tuple[float, dict[str, float]]:
    """Walk the rates until both neighbours of one are worse. Returns it, and each try's bits."""
    tries: dict[str, float] = {}

    @cache
    def loss(steps: int) -> float:
        rate = _FIRST_RATE * _RATE_STEP**steps
        total = sum(Reading.of(train(rate), task.tokenizer, held_out, count).sample_bits)
        return tries.setdefault(f"{rate:.2g}", round(total))

    at = 0
    while (best := min(at, at - 1, at + 1, key=loss)) != at:
        at = best
    return _FIRST_RATE * _RATE_STEP**at, tries


def run_methods(task: Task, terms: list[str], base: Reading, tokens: int | None) -> Iterator[Row]:
    model, tokenizer, seconds = task.base, task.tokenizer.base_tokenizer, {}
    for name, variant in VARIANTS.items():
        with variant():
            began = time.monotonic()
            pack = sidevocab.build(model, tokenizer, task.documents, terms=terms, tokens=tokens)
            seconds[name] = round(time.monotonic() - began)
            vocab = sidevocab.wrap(model, tokenizer)
            vocab.load(pack)
        yield {"method": name, "seconds": seconds[name], **base.compare(model, vocab.tokenizer)}
        vocab.unwrap()

    for name, start in STARTS.items():
        yield {"method": name, **base.compare(start(task), task.tokenizer)}

    budget, corpus = seconds["sidevocab"], Corpus.split(task.documents)
    for name, train in TRAINED.items():
        briefly = partial(
            train, replace(task, documents=corpus.train), seconds=_TUNING_SHARE * budget
        )
        rate, tries = tuned_rate(briefly, task, passages(corpus.held_out), len(base.sample) // 6)
        figures = base.compare(train(task, rate, budget), task.tokenizer)
        yield {"method": name, "seconds": budget, **figures, "rate": rate, "tuning_bits": tries}

    resized, extended = add_tokens(task, [term for term in terms if term.isalpha()])
    intact = sum(extended.decode(encode(extended, text)) == text for text in base.texts)
    figures = base.compare(resized, extended) | {"round_trip": percent(intact / len(base.texts))}
    yield {"method": "add_tokens, single words", **figures}


def main(
    folder: Annotated[Path, typer.Argument(help="A folder with train.txt and test.txt.")],
    out: Annotated[Path, typer.Option(help="A folder for the JSON and the chart.")],
    model: str = "HuggingFaceTB/SmolLM2-135M",
    pack: Annotated[Path | None, typer.Option(help="The default build, if you have it.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Sets every method's training time.")] = None,
    count: Annotated[int, typer.Option(min=6, help="How many passages to score.")] = 64,
) -> None:
    documents = list(read_documents([folder / "train.txt"]))
    test = passages(read_lines(folder / "test.txt"))
    base_model, tokenizer = load_base(model)
    built = (
        Pack.from_pretrained(pack) if pack else sidevocab.build(base_model, tokenizer, documents)
    )
    base = Reading.of(base_model, tokenizer, test, count)
    vocab = sidevocab.wrap(base_model, tokenizer)
    vocab.load(built)
    rows = [{"method": "sidevocab, default build", **base.compare(base_model, vocab.tokenizer)}]
    vocab.unwrap()

    assert built.manifest.training, "--pack must be a trained one"
    dtype = getattr(torch, str(built.manifest.training.settings.precision))
    task = Task(base_model, built.tokenizer(tokenizer), documents, dtype)
    terms = [term.text for term in built.terms]
    result = {"corpus": folder.resolve().name, "model": model, "terms": len(terms), "rows": rows}
    file = out / f"{result['corpus']}.json"
    out.mkdir(parents=True, exist_ok=True)
    for row in run_methods(task, terms, base, tokens):
        print(json.dumps(row), flush=True)
        rows.append(row)
        file.write_text(json.dumps(result, indent=2) + "\n")
    draw([file], file.with_suffix(".png"))


if __name__ == "__main__":
    typer.run(main)
