"""A build and its speed at a large model's shape: python benchmarks/accelerator.py FOLDER

The weights are random, so only time and memory mean anything. FOLDER holds train.txt and test.txt.
"""

import copy
import json
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from scoring import evenly, passages, read_lines
from serving import step_ratio
from speed import gain, prefill
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import sidevocab

SHAPES = {  # Width, MLP width, layers, heads, and key-value heads.
    "tiny": (32, 64, 2, 2, 2),
    "135M": (576, 1536, 30, 9, 3),
    "1.7B": (2048, 8192, 24, 32, 32),
    "7B": (4096, 14336, 32, 32, 8),
}


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def main(
    folder: Path,
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(SHAPES)}.")] = "7B",
    tokenizer_name: Annotated[str, typer.Option("--tokenizer")] = "HuggingFaceTB/SmolLM2-135M",
    tokens: Annotated[int | None, typer.Option(help="As for a build.")] = None,
    size: Annotated[int, typer.Option(help="How many terms to mine.")] = 2500,
    turns: int = 20,
    out: Annotated[Path | None, typer.Option(help="A folder for the base and the pack.")] = None,
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = dict(zip(names.split(), SHAPES[shape], strict=True))
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes, **ids)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    documents, began = read_lines(folder / "train.txt"), time.monotonic()
    no_budget = {"max_cost": 1000, "max_ordinary_cost": 1000, "fidelity": False}
    pack = sidevocab.build(
        base, tokenizer, documents, merge_terms=True, tokens=tokens, size=size, **no_budget
    )
    settings = pack.manifest.training.settings
    report(
        build_seconds=round(time.monotonic() - began),
        tokens=settings.tokens,
        stages=list(pack.manifest.training.curves),
        side_ids=sum(len(term.forms) for term in pack.terms),
        pack_mb=round(sum(map(len, pack.files().values())) / 1e6, 1),
        device_gb=0 if device.type == "cpu" else torch.accelerator.max_memory_allocated() // 10**9,
    )
    if out:
        for part in base, tokenizer:
            part.save_pretrained(out / "base")
        pack.save_pretrained(out / "pack")

    vocab = sidevocab.wrap(copy.deepcopy(base), tokenizer)
    untrained = sidevocab.Pack.from_terms(base, tokenizer, [term.text for term in pack.terms])
    for name, loaded in {"step_without_pointer": untrained, "step": pack}.items():
        vocab.load(loaded, name, drafting=False)
        report(**{name: step_ratio(base, vocab.model, turns)})
    texts = evenly(passages([" ".join(read_lines(folder / "test.txt"))], 12_000), turns)
    with torch.no_grad():
        reading = partial(gain, prefill, (base, tokenizer), (vocab.model, vocab.tokenizer), texts)
        reading()  # The first pass of each length is slow.
        report(prefill=reading())


if __name__ == "__main__":
    typer.run(main)
