"""Compare sidevocab with the usual recipes: python benchmarks/compare.py FOLDER --out results

FOLDER holds train.txt and test.txt, one document a line. Every method gets the same terms. Those
that train get the time that sidevocab's whole build took, after their learning rate is tuned.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from ablations import VARIANTS
from baselines import STARTS, TRAINED, TUNING_SHARE, Task, add_tokens, tuned_rate
from chart import draw
from health import recall
from scoring import TextScores, encode, passages, percent, read_lines
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import load_base
from sidevocab.data.corpus import Corpus
from sidevocab.data.corpus_files import read_documents

_NO_BUDGET = {"max_cost": 1e3, "max_ordinary_cost": 1e3}

Row = dict[str, Any]
Base = tuple[PreTrainedModel, PreTrainedTokenizerBase]


def score(model: Base, terms: list[str], base: TextScores) -> Row:
    """Return what a model and its tokenizer save and cost, and how many `terms` they recall."""
    return base.compare(*model) | {"recalled": recall(*model, terms, len(base.sample))}


def score_pack(pack: Pack, base_model: Base, base: TextScores) -> Row:
    vocab = sidevocab.wrap(*base_model)
    vocab.load(pack)
    figures = score((vocab.model, vocab.tokenizer), [term.text for term in pack.terms], base)
    vocab.unwrap()
    return {"terms": len(pack.terms), **figures}


def run_sidevocab(
    base_model: Base, documents: list[str], base: TextScores, **options: Any
) -> Iterator[tuple[Pack, Row]]:
    """Build and score a pack with no budget, so that the variants keep about the same terms."""
    for name, variant in VARIANTS.items():
        with variant():
            began = time.monotonic()
            pack = sidevocab.build(*base_model, documents, **_NO_BUDGET, **options)
            seconds = round(time.monotonic() - began, 1)
            figures = score_pack(pack, base_model, base)
        yield pack, {"method": name, "seconds": seconds, **figures}


def run_peers(task: Task, terms: list[str], base: TextScores, budget: float) -> Iterator[Row]:
    for name, start in STARTS.items():
        yield {"method": name, **score((start(task), task.tokenizer), terms, base)}

    corpus = Corpus.split(task.documents)
    held_out, count = passages(corpus.held_out), len(base.sample) // 6

    def held_out_bits(train: Callable[[Task, float, float], PreTrainedModel], rate: float) -> float:
        model = train(replace(task, documents=corpus.train), rate, TUNING_SHARE * budget)
        return sum(TextScores.of(model, task.tokenizer, held_out, count).sample_bits)

    for name, train in TRAINED.items():
        rate, tries = tuned_rate(partial(held_out_bits, train))
        figures = score((train(task, rate, budget), task.tokenizer), terms, base)
        yield {"method": name, "seconds": budget, **figures, "rate": rate, "tuning_bits": tries}

    resized, extended = add_tokens(task, [term for term in terms if term.isalpha()])
    intact = sum(extended.decode(encode(extended, text)) == text for text in base.texts)
    figures = score((resized, extended), terms, base)
    figures["round_trip"] = percent(intact / len(base.texts))
    yield {"method": "add_tokens, single words", **figures}


def main(
    folder: Annotated[Path, typer.Argument(help="A folder with train.txt and test.txt.")],
    out: Annotated[Path, typer.Option(help="A folder for the JSON and the chart.")],
    model: str = "HuggingFaceTB/SmolLM2-135M",
    size: Annotated[int, typer.Option(help="How many terms every method gets.")] = 1000,
    tokens: Annotated[int | None, typer.Option(help="Sets every method's training time.")] = None,
    pack: Annotated[Path | None, typer.Option(help="A default build, to show as well.")] = None,
    count: Annotated[int, typer.Option(min=6, help="How many passages to score.")] = 64,
) -> None:
    documents = list(read_documents([folder / "train.txt"]))
    base_model = load_base(model)
    base = TextScores.of(*base_model, passages(read_lines(folder / "test.txt")), count)
    result: Row = {"corpus": folder.resolve().name, "model": model, "rows": []}
    file = out / f"{result['corpus']}.json"
    out.mkdir(parents=True, exist_ok=True)

    def record(row: Row) -> None:
        print(json.dumps(row), flush=True)
        result["rows"].append(row)
        file.write_text(json.dumps(result, indent=2) + "\n")

    for built, row in run_sidevocab(base_model, documents, base, size=size, tokens=tokens):
        record(row)
        terms = [term.text for term in built.terms]
    result["base_recalled"] = recall(*base_model, terms, count)
    dtype = getattr(torch, built.manifest.training.settings.precision)
    task = Task(base_model[0], built.tokenizer(base_model[1]), documents, dtype)
    for row in run_peers(task, terms, base, budget=result["rows"][0]["seconds"]):
        record(row)
    if pack:
        figures = score_pack(Pack.from_pretrained(pack), base_model, base)
        record({"method": "sidevocab, default build", **figures})
    draw([file], file.with_suffix(".png"))


if __name__ == "__main__":
    typer.run(main)
