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

from sidevocab.building.mining.selection import CostModel, rank_terms, select_terms
from sidevocab.building.mining.text import WindowedText
from sidevocab.model.loading import load_tokenizer
from sidevocab.readers.corpus import Corpus
from sidevocab.readers.documents import read_documents
from sidevocab.tokenization.base_encoder import BaseEncoder


def main(text: Path, model: str = "HuggingFaceTB/SmolLM2-135M", size: int = 4000) -> None:
    base_encoder, began = BaseEncoder(load_tokenizer(model)), time.monotonic()
    windows = WindowedText.of(Corpus.split(read_documents([text])).train, base_encoder, 256)
    symbols = windows.stream.symbols
    nll = np.random.default_rng(0).exponential(2.5, len(symbols))
    counts = np.maximum(np.bincount(symbols[symbols >= 0]), 1.0)
    cost_model = CostModel(windows, nll, counts, symbols[:10_000].tolist())
    found = select_terms(cost_model, base_encoder, size, cost=100, ordinary_cost=100)
    terms = rank_terms([], base_encoder.with_forms(found.terms), cost_model, found.ordinary_weight)
    figures = {
        "megabytes": round(text.stat().st_size / 1e6),
        "terms": len(terms),
        "seconds": round(time.monotonic() - began),
        "peak_gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
