"""A task with no pack, a pack and add_tokens: python benchmarks/fine_tuning.py PACK FOLDER

If FOLDER holds train.jsonl and test.jsonl, the task is to tag entities: a line has a `text` and its
`entities`, each with a `start` and an exclusive `end`. Otherwise its train.txt and test.txt have
entries of the Bencao Gangmu, and the task is to name the section that a snippet is from.
"""

import json
import random
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import torch
import typer
from scoring import evenly, percent, read_lines
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BatchEncoding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of
from sidevocab.model.view import has_fast_bfloat16

OUTSIDE, BEGINS, INSIDE = range(3)
_BATCH = 16
_SENTENCE = re.compile(r".+?(?:\.(?= [A-Z])|$)")
SECTIONS = "釋名", "集解", "主治", "發明", "附方"
_HEADING = re.compile(f"({'|'.join(SECTIONS)}|氣味|修治|正誤|附[錄録])")
_SNIPPET = 24

Span = tuple[int, int]


class Sentence(NamedTuple):
    text: str
    label: set[Span] | int
    """Its entities, or its class."""


def read_snippets(path: Path) -> Iterator[Sentence]:
    """Yield a snippet from the middle of each section, which holds no heading."""
    for entry in read_lines(path):
        _, *parts = _HEADING.split(entry)
        for heading, text in zip(parts[::2], parts[1::2], strict=True):
            if heading in SECTIONS and len(text) >= _SNIPPET:
                start = (len(text) - _SNIPPET) // 2
                yield Sentence(text[start : start + _SNIPPET], SECTIONS.index(heading))


def read_sentences(path: Path) -> Iterator[Sentence]:
    for record in map(json.loads, read_lines(path)):
        for match in _SENTENCE.finditer(record["text"]):
            start, end = match.span()
            spans = ((entity["start"], entity["end"]) for entity in record["entities"])
            yield Sentence(match[0], {(a - start, b - start) for a, b in spans if start <= a < end})


def tag(offsets: list[Span], entities: set[Span]) -> list[int]:
    """Tag each token that overlaps an entity, so that a term across its edge costs an error."""
    tags, previous = [], None
    for start, end in offsets:
        entity = next((span for span in entities if span[0] < end and start < span[1]), None)
        tags.append(
            -100 if start == end else OUTSIDE if not entity else BEGINS + (entity == previous)
        )
        previous = entity
    return tags


def entities_of(offsets: list[Span], tags: list[int]) -> set[Span]:
    spans: list[Span] = []
    previous = OUTSIDE
    for (start, end), label in zip(offsets, tags, strict=False):
        label = label if start < end else OUTSIDE
        if label == INSIDE and previous != OUTSIDE:
            spans[-1] = spans[-1][0], end
        elif label != OUTSIDE:
            spans.append((start, end))
        previous = label
    return set(spans)


def encode(
    tokenizer: PreTrainedTokenizerBase, batch: Sequence[Sentence]
) -> tuple[BatchEncoding, list[list[Span]]]:
    """Return the inputs with their labels, and the tokens' offsets."""
    options = {"padding": True, "pad_to_multiple_of": 4, "truncation": True, "return_tensors": "pt"}
    inputs = tokenizer([text for text, _ in batch], return_offsets_mapping=True, **options)
    offsets = inputs.pop("offset_mapping").tolist()
    labels = [
        label if isinstance(label, int) else tag(spans, label)
        for (_, label), spans in zip(batch, offsets, strict=True)
    ]
    inputs["labels"] = torch.tensor(labels)
    return inputs, offsets


def autocast(model: PreTrainedModel) -> torch.autocast:
    device = model.device
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


def fine_tune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sentences: list[Sentence],
    epochs: int,
    rate: float,
    rng: random.Random,
) -> None:
    """Train on batches of sentences of like length, which are the same for any tokenizer."""
    batches = []
    for _ in range(epochs):
        ordered = sorted(sentences, key=lambda sentence: len(sentence.text) * rng.uniform(0.9, 1.1))
        epoch = [ordered[at : at + _BATCH] for at in range(0, len(ordered), _BATCH)]
        batches += rng.sample(epoch, len(epoch))
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    model.train()
    for batch in batches:
        with autocast(model):
            loss = model(**encode(tokenizer, batch)[0].to(model.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def score(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sentences: list[Sentence]
) -> dict[str, float]:
    """Return the F1 on exact character spans, the same for any tokenizer, or the accuracy."""
    right = total = tokens = 0
    ordered = sorted(sentences, key=lambda sentence: len(sentence.text))
    for batch in (ordered[at : at + _BATCH] for at in range(0, len(ordered), _BATCH)):
        inputs, offsets = encode(tokenizer, batch)
        with autocast(model):
            guesses = model.eval()(**inputs.to(model.device)).logits.argmax(-1).tolist()
        for (_, label), spans, guess in zip(batch, offsets, guesses, strict=True):
            is_class = isinstance(label, int)
            found, expected = ({guess}, {label}) if is_class else (entities_of(spans, guess), label)
            right, total = right + len(found & expected), total + len(found) + len(expected)
        tokens += int(inputs.attention_mask.sum())
    return {"score": percent(2 * right / total), "tokens": tokens}


def main(
    pack: PackName,
    folder: Path,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    rate: float = 1e-4,
    examples: Annotated[int, typer.Option(min=1, help="The most to train on.")] = 10_000,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    name, revision = base_of(loaded, model)
    tags = (folder / "train.jsonl").exists()
    read, suffix = (read_sentences, "jsonl") if tags else (read_snippets, "txt")
    train, test = (list(read(folder / f"{part}.{suffix}")) for part in ("train", "test"))
    auto = AutoModelForTokenClassification if tags else AutoModelForSequenceClassification
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    scores: dict[str, list[float]] = {"base": [], "pack": [], "add_tokens": []}
    for seed in range(seeds):
        for side, own_scores in scores.items():
            torch.manual_seed(seed)
            labels = INSIDE + 1 if tags else len(SECTIONS)
            tuned = auto.from_pretrained(name, revision=revision, num_labels=labels).to(device)
            if device == "cpu":
                tuned.set_attn_implementation("eager")  # It is the quicker one in bf16.
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            if side == "pack":
                vocab = sidevocab.wrap(tuned, tokenizer)
                vocab.load(loaded, phrases=True)
                tokenizer = vocab.tokenizer
            elif side == "add_tokens":
                tokenizer.add_tokens([term.text for term in loaded.terms])
                tuned.resize_token_embeddings(len(tokenizer))
            began = time.monotonic()
            fine_tune(tuned, tokenizer, evenly(train, examples), epochs, rate, random.Random(seed))
            run = {"side": side, "seed": seed, "seconds": round(time.monotonic() - began)}
            print(json.dumps(run := run | score(tuned, tokenizer, test)), flush=True)
            own_scores.append(run["score"])
    print(json.dumps({side: round(mean(own), 2) for side, own in scores.items()}))


if __name__ == "__main__":
    typer.run(main)
