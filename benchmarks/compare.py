"""Compare a pack with the usual recipes: python benchmarks/compare.py PACK FOLDER --seconds N

FOLDER holds train.txt and test.txt, one document a line. Every method gets the pack's terms. Those
that train get the time that its whole build took, after their learning rate is tuned.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from ablations import VARIANTS
from baselines import STARTS, TRAINED, TUNING_SHARE, Task, add_tokens, tuned_rate
from health import recall
from scoring import TextScores, encode, passages, percent, read_lines
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base
from sidevocab.readers.corpus import Corpus
from sidevocab.readers.documents import read_documents

Row = dict[str, Any]
Base = tuple[PreTrainedModel, PreTrainedTokenizerBase]


def score(model: Base, terms: list[str], base: TextScores) -> Row:
    """Return what a model and its tokenizer save and cost, and how many `terms` they recall."""
    return base.compare(*model) | {"recalled": recall(*model, terms, len(base.sample))}


def score_pack(pack: Pack, base_model: Base, base: TextScores) -> Row:
    vocab = sidevocab.wrap(*base_model)
    vocab.load(pack, merge_terms=True)
    figures = score((vocab.model, vocab.tokenizer), [term.text for term in pack.terms], base)
    vocab.unwrap()
    return {"terms": len(pack.terms), **figures}


def run_ablations(
    pack: Pack, base_model: Base, documents: list[str], base: TextScores
) -> Iterator[Row]:
    """Build the pack again with one part taken out, and with all of its terms."""
    terms = [term.text for term in pack.terms]
    config = pack.manifest.training.settings.replace(merge_terms=True, size=None, keep_terms=True)
    for name, variant in VARIANTS.items():
        with variant():
            built = sidevocab.build(*base_model, documents, terms=terms, config=config)
            yield {"method": name, **score_pack(built, base_model, base)}


def run_peers(
    task: Task, terms: list[str], base: TextScores, budget: float, tuning_share: float
) -> Iterator[Row]:
    for name, start in STARTS.items():
        yield {"method": name, **score((start(task), task.tokenizer), terms, base)}

    corpus = Corpus.split(task.documents)
    held_out, count = passages(corpus.held_out), len(base.sample) // 6

    def held_out_bits(train: Callable[[Task, float, float], PreTrainedModel], rate: float) -> float:
        model = train(replace(task, documents=corpus.train), rate, tuning_share * budget)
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
    pack: PackName,
    folder: Annotated[Path, typer.Argument(help="A folder with train.txt and test.txt.")],
    seconds: Annotated[float, typer.Option(help="How long the pack's build took here.")],
    tuning_share: Annotated[float, typer.Option(help="Of that, for each rate.")] = TUNING_SHARE,
    ablations: Annotated[bool, typer.Option(help="Also build it without some parts.")] = False,
    count: Annotated[int, typer.Option(min=6, help="How many passages to score.")] = 64,
    model: LocalModel = None,
) -> None:
    loaded = Pack.from_pretrained(pack)
    documents = list(read_documents([folder / "train.txt"]))
    base_model = load_base(*base_of(loaded, model))
    base = TextScores.of(*base_model, passages(read_lines(folder / "test.txt")), count)
    terms = [term.text for term in loaded.terms]
    dtype = getattr(torch, loaded.manifest.training.settings.precision)
    task = Task(base_model[0], loaded.tokenizer(base_model[1]), documents, dtype)

    first_rows = [
        {"method": "base", "recalled": recall(*base_model, terms, count)},
        {"method": "sidevocab", "seconds": seconds, **score_pack(loaded, base_model, base)},
    ]
    peers = run_peers(task, terms, base, seconds, tuning_share)
    ablated = run_ablations(loaded, base_model, documents, base) if ablations else ()
    for row in chain(first_rows, peers, ablated):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    typer.run(main)
