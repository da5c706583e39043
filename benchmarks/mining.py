"""Time and memory of mining a large file: python benchmarks/mining.py TEXT_FILE

Everything that grows with the corpus is run: reading, sampling, spelling, choosing and ranking.
The model's one pass over a fixed number of tokens is left out, and random losses stand in for it.
"""

import json
import resource
import time
from pathlib import Path

import numpy as np
import typer

from sidevocab.host.loading import load_tokenizer
from sidevocab.inputs.corpus import Corpus
from sidevocab.inputs.corpus_files import read_documents
from sidevocab.mining.prices import Prices
from sidevocab.mining.ranking import rank_terms
from sidevocab.mining.selection import select_terms
from sidevocab.mining.text import WindowedText
from sidevocab.tokenization.speller import Speller


def main(text: Path, model: str = "HuggingFaceTB/SmolLM2-135M", size: int = 4000) -> None:
    speller, began = Speller(load_tokenizer(model)), time.monotonic()
    windows = WindowedText.of(Corpus.split(read_documents([text])).train, speller, 256)
    symbols = windows.stream.symbols
    surprise = np.random.default_rng(0).exponential(2.5, len(symbols))
    counts = np.maximum(np.bincount(symbols[symbols >= 0]), 1.0)
    prices = Prices(windows, surprise, counts, symbols[:10_000].tolist())
    found = select_terms(prices, speller, size, cost=100, ordinary_cost=100)
    terms = rank_terms([], speller.with_forms(found.terms), prices, found.ordinary_weight)
    figures = {
        "megabytes": round(text.stat().st_size / 1e6),
        "terms": len(terms),
        "seconds": round(time.monotonic() - began),
        "peak_gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
