"""Entity F1 with and without a pack: python benchmarks/ner.py PACK FOLDER

FOLDER holds train.jsonl and test.jsonl. A line has a `text` and its `entities`, each with a `start`
and an exclusive `end`. Both sides fine-tune the pack's base alike, from the same seeds.
"""

import json
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import torch
import typer
from scoring import percent, read_lines
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of

OUTSIDE, BEGINS, INSIDE = range(3)
_BATCH = 16
_SENTENCE = re.compile(r".+?(?:\.(?= [A-Z])|$)")

Span = tuple[int, int]


class Sentence(NamedTuple):
    text: str
    entities: set[Span]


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
    collate = DataCollatorForTokenClassification(tokenizer)
    model.train()
    for batch in batches:
        rows = [
            tokenizer(sentence.text, truncation=True, return_offsets_mapping=True)
            for sentence in batch
        ]
        for row, sentence in zip(rows, batch, strict=True):
            row["labels"] = tag(row.pop("offset_mapping"), sentence.entities)
        model(
            **{name: tensor.to(model.device) for name, tensor in collate(rows).items()}
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def score(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sentences: list[Sentence]
) -> dict[str, float]:
    """Return the F1 on exact character spans, which is the same measure for any tokenizer."""
    right = total = tokens = 0
    for sentence in sentences:
        row = tokenizer(sentence.text, truncation=True, return_offsets_mapping=True)
        logits = model.eval()(torch.tensor([row.input_ids], device=model.device)).logits[0]
        found = entities_of(row.offset_mapping, logits.argmax(-1).tolist())
        right += len(found & sentence.entities)
        total += len(found) + len(sentence.entities)
        tokens += len(row.input_ids) - tokenizer.num_special_tokens_to_add()
    return {"f1": percent(2 * right / total), "tokens": tokens}


def main(
    pack: PackName,
    folder: Annotated[Path, typer.Argument(help="A folder with train.jsonl and test.jsonl.")],
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    rate: float = 1e-4,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    name, revision = base_of(loaded, model)
    train, test = (list(read_sentences(folder / f"{part}.jsonl")) for part in ("train", "test"))
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    scores: dict[str, list[float]] = {"base": [], "pack": []}
    for seed in range(seeds):
        for side, f1s in scores.items():
            torch.manual_seed(seed)
            tagger = AutoModelForTokenClassification.from_pretrained(
                name, revision=revision, num_labels=3
            ).to(device)
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            if side == "pack":
                vocab = sidevocab.wrap(tagger, tokenizer)
                vocab.load(loaded, phrases=True)
                tokenizer = vocab.tokenizer
            began = time.monotonic()
            fine_tune(tagger, tokenizer, train, epochs, rate, random.Random(seed))
            run = {"side": side, "seed": seed, "seconds": round(time.monotonic() - began)}
            print(json.dumps(run := run | score(tagger, tokenizer, test)), flush=True)
            f1s.append(run["f1"])
    print(json.dumps({side: round(mean(f1s), 2) for side, f1s in scores.items()}))


if __name__ == "__main__":
    typer.run(main)
