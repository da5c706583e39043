"""What the benchmarks share: reading text, loading a pack, and scoring in bits per byte.

The scores use none of sidevocab's own evaluation code, so the tests check that code against them.
"""

import json
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self, TypeVar

import numpy as np
import torch
import typer
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

import sidevocab

T = TypeVar("T")

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

PackName = Annotated[str, typer.Argument(help="A pack's folder or Hub id.")]
TestFile = Annotated[Path, typer.Argument(help="Held-out text, with a document on each line.")]
LocalModel = Annotated[str | None, typer.Option(help="The pack's base, if it is a local folder.")]


def load_merged(pack: str, model: str | None, **options: object) -> sidevocab.SideVocab:
    """Load a pack as "pack" with its terms merged, by default on a base in fp32."""
    options = {"dtype": torch.float32} | options
    return sidevocab.from_pretrained(pack, model, name="pack", merge_terms=True, **options)


def report(**figures: object) -> None:
    """Print one result as a line of JSON."""
    print(json.dumps(figures, ensure_ascii=False), flush=True)


def passages(lines: Sequence[str], size: int = 1000) -> list[str]:
    """Cut `lines` into parts of about `size` bytes, between words where there are any."""
    widths = (size * len(line) // len(line.encode()) for line in lines)
    return [
        passage
        for line, width in zip(lines, widths, strict=True)
        for passage in textwrap.wrap(line, width, break_on_hyphens=False)
    ]


def read_lines(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def evenly(texts: Sequence[T], count: int) -> list[T]:
    """Return up to `count` evenly spaced items."""
    count = min(count, len(texts))
    return [texts[index * len(texts) // count] for index in range(count)]


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the id that a causal model reads before a text: BOS, or failing that EOS."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


@torch.no_grad()
def bits(model: PreTrainedModel, context: list[int], ids: list[int]) -> float:
    """Return the negative log-likelihood of `ids` after `context`, in bits.

    A wrapped model is scored after its logits processors, a step at a time as `generate` runs them.
    """
    inputs = torch.tensor([context + ids], device=model.device)
    logits = model(input_ids=inputs, use_cache=False).logits[0, len(context) - 1 : -1].float()
    if hasattr(model, "sidevocab"):
        process = model.sidevocab.logits_processors(GenerationConfig())
        for step, row in enumerate(logits.split(1)):
            row.copy_(process(inputs[:, : len(context) + step], row))
    return float(cross_entropy(logits, inputs[0, len(context) :], reduction="sum")) / math.log(2)


def rise(base_bits: Sequence[float], new_bits: Sequence[float]) -> dict[str, object]:
    """Return the rise in loss in percent, and its 90% bootstrap interval over passages."""
    base, new = np.array(base_bits), np.array(new_bits)
    draws = np.random.default_rng(0).integers(len(base), size=(1000, len(base)))
    interval = np.percentile(new[draws].sum(1) / base[draws].sum(1), [5, 95])
    return {
        "cost": percent(new.sum() / base.sum() - 1),
        "interval": [percent(ratio - 1) for ratio in interval],
    }


def percent(share: float) -> float:
    return round(100 * float(share), 2)


@dataclass(frozen=True)
class TextScores:
    """One model's token count on some passages, and its loss in bits on a sample of them."""

    texts: Sequence[str]
    sample: Sequence[str]
    tokens: int
    sample_bits: list[float]

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        texts: Sequence[str],
        count: int,
    ) -> Self:
        """Count the tokens of all `texts`, and score `count` of them."""
        sample, start = evenly(texts, count), [start_token_id(tokenizer)]
        tokens = sum(len(encode(tokenizer, text)) for text in texts)
        return cls(
            texts, sample, tokens, [bits(model, start, encode(tokenizer, t)) for t in sample]
        )

    def compare(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> dict[str, object]:
        """Return the tokens that another model and tokenizer save, and their rise in loss."""
        other = TextScores.of(model, tokenizer, self.texts, len(self.sample))
        size = len("".join(self.sample).encode())
        return {
            "tokens_saved": percent(1 - other.tokens / self.tokens),
            **rise(self.sample_bits, other.sample_bits),
            "bits_per_byte": [round(sum(side.sample_bits) / size, 4) for side in (self, other)],
        }
