"""A masked pack beside the base and peft: python benchmarks/masked.py MODEL FOLDER --out DIR

FOLDER holds train.txt and test.txt, one document a line. peft's trainable tokens get the pack's
terms and the time that its whole build took, after their learning rate is tuned.
"""

import copy
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from baselines import TUNING_SHARE, Task, masked_trainable_tokens, piece_mean, tuned_rate
from scoring import evenly, passages, percent, read_lines, rise
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab.cli.options import load_base
from sidevocab.readers.corpus import Corpus
from sidevocab.readers.documents import read_documents

_PASSAGE_BYTES = 450

Span = tuple[int, int]


@dataclass(frozen=True)
class MaskedPassage:
    """A passage, and characters in it to mask. Each span is one token of the pack's tokenizer."""

    text: str
    neighbours: list[Span]
    """Tokens that touch a term, and that are one token of the base's too."""
    by_unknown: list[bool]
    """By neighbour: whether that term is an unknown token to the base."""
    terms: list[Span]


def choose_masks(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[MaskedPassage]:
    """Choose one of each term's two neighbours to mask, and for another pass every third term."""
    rng, backend, found = random.Random(0), tokenizer.backend_tokenizer, []
    for text in texts:
        encoded = tokenizer(text, return_offsets_mapping=True)
        ids, spans = encoded.input_ids, encoded.offset_mapping
        terms = [at for at, token_id in enumerate(ids) if token_id >= backend.side_start]
        neighbours = {}
        for at in terms:
            beside = at + rng.choice((-1, 1))
            if beside not in terms and ids[beside] not in tokenizer.all_special_ids:
                neighbours[spans[beside]] = isinstance(backend.expand([ids[at]])[0], str)
        masked_terms = [spans[at] for at in terms[rng.randrange(3) :: 3]]
        found.append(MaskedPassage(text, list(neighbours), list(neighbours.values()), masked_terms))
    return found


@torch.no_grad()
def score_masks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, spans: list[Span]
) -> tuple[Tensor, Tensor]:
    """Mask the token at each span. Return its loss, and whether it was the top prediction."""
    encoded = tokenizer(text, return_offsets_mapping=True)
    at = [encoded.offset_mapping.index(span) for span in spans]
    ids = torch.tensor(encoded.input_ids, device=model.device)
    masked = ids.clone()
    masked[at] = tokenizer.mask_token_id
    logits = model(input_ids=masked[None]).logits[0, at].float()
    return cross_entropy(logits, ids[at], reduction="none"), logits.argmax(-1) == ids[at]


class MaskedTestSet:
    """Passages with fixed masks, on which any model with the pack's ids can be scored."""

    def __init__(self, task: Task, texts: Sequence[str], count: int) -> None:
        self._tokenizer = task.tokenizer
        self._passages = choose_masks(task.tokenizer, evenly(texts, count))
        self._base = self._losses(task.base, task.tokenizer.base_tokenizer)

    def loss(self, model: PreTrainedModel) -> float:
        """Return the loss on neighbours and terms together, which chooses a learning rate."""
        terms = (
            score_masks(model, self._tokenizer, passage.text, passage.terms)[0]
            for passage in self._passages
        )
        return float(torch.cat([*self._losses(model, self._tokenizer), *terms]).sum())

    def figures(self, model: PreTrainedModel) -> dict[str, Any]:
        losses, figures = self._losses(model, self._tokenizer), {}
        for name, wanted in (("neighbours", (True, False)), ("neighbours_of_unknown", (True,))):
            chosen = [[flag in wanted for flag in passage.by_unknown] for passage in self._passages]
            if count := sum(map(sum, chosen)):
                base, own = (
                    [float(row[flags].sum()) for row, flags in zip(side, chosen, strict=True)]
                    for side in (self._base, losses)
                )
                nats = [round(sum(side) / count, 3) for side in (base, own)]
                figures[name] = {"masked": count, "nats": nats, **rise(base, own)}
        right = torch.cat(
            [
                score_masks(model, self._tokenizer, passage.text, passage.terms)[1]
                for passage in self._passages
            ]
        )
        return figures | {"masked_terms": len(right), "cloze": percent(right.float().mean())}

    def _losses(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[Tensor]:
        return [
            score_masks(model, tokenizer, passage.text, passage.neighbours)[0]
            for passage in self._passages
        ]


def ordinary_cost(task: Task, model: PreTrainedModel, texts: Sequence[str]) -> dict[str, Any]:
    """Return the cost with every seventh token masked, unless it is a term or a special one."""
    tokenizer, sums = task.tokenizer, []
    plain = set(range(task.new_ids.start)) - set(tokenizer.all_special_ids)
    for text in texts:
        encoded = tokenizer(text, return_offsets_mapping=True)
        tokens = list(zip(encoded.input_ids, encoded.offset_mapping, strict=True))[3::7]
        spans = [span for token_id, span in tokens if token_id in plain]
        sides = (task.base, tokenizer.base_tokenizer), (model, tokenizer)
        sums.append([float(score_masks(*side, text, spans)[0].sum()) for side in sides])
    return rise(*zip(*sums, strict=True))


def coverage(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> dict[str, Any]:
    base, pack = (
        [i for ids in encoder(texts, add_special_tokens=False).input_ids for i in ids]
        for encoder in (tokenizer.base_tokenizer, tokenizer)
    )
    unknown = [ids.count(tokenizer.unk_token_id) for ids in (base, pack)]
    return {"tokens_saved": percent(1 - len(pack) / len(base)), "unknown_tokens": unknown}


def main(
    model: str,
    folder: Annotated[Path, typer.Argument(help="A folder with train.txt and test.txt.")],
    out: Annotated[Path, typer.Option(help="A folder for the JSON and the pack.")],
    tokens: Annotated[int | None, typer.Option(help="Sets every method's training time.")] = None,
    ordinary: Annotated[Path | None, typer.Option(help="Other text, to score on.")] = None,
    max_cost: float = 2.0,
    count: Annotated[int, typer.Option(min=6, help="How many passages to score.")] = 200,
    peers: Annotated[bool, typer.Option(help="Also run the other methods.")] = True,
) -> None:
    documents = list(read_documents([folder / "train.txt"]))
    test = passages(read_lines(folder / "test.txt"), _PASSAGE_BYTES)
    base, tokenizer = load_base(model)
    began = time.monotonic()
    pack = sidevocab.build(base, tokenizer, documents, tokens=tokens, max_cost=max_cost)
    seconds, name = round(time.monotonic() - began, 1), folder.resolve().name
    pack.save_pretrained(out / name, overwrite=True)

    dtype = getattr(torch, pack.manifest.training.settings.precision)
    task = Task(base, pack.tokenizer(tokenizer), documents, dtype)
    result = {"model": model, "terms": len(pack.terms), "seconds": seconds}
    result |= coverage(task.tokenizer, test)
    test_set = MaskedTestSet(task, test, count)

    def record(method: str, tuned: PreTrainedModel, **notes: Any) -> None:
        result[method] = figures = test_set.figures(tuned) | notes
        if ordinary:
            texts = evenly(passages(read_lines(ordinary), _PASSAGE_BYTES), count // 2)
            figures["ordinary"] = ordinary_cost(task, tuned, texts)
        print(json.dumps({method: figures}), flush=True)
        (out / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")

    vocab = sidevocab.wrap(copy.deepcopy(base), tokenizer)
    vocab.load(pack)
    record("sidevocab", vocab.model)
    if not peers:
        return
    record("Resize, piece mean", piece_mean(task))

    corpus = Corpus.split(documents)
    tuning_set = MaskedTestSet(task, passages(corpus.held_out, _PASSAGE_BYTES), count // 5)
    briefly = partial(
        masked_trainable_tokens,
        replace(task, documents=corpus.train),
        seconds=TUNING_SHARE * seconds,
    )
    rate, tries = tuned_rate(lambda rate: tuning_set.loss(briefly(rate)))
    tuned = masked_trainable_tokens(task, rate, seconds)
    record("peft trainable tokens", tuned, rate=rate, tuning_nats=tries)


if __name__ == "__main__":
    typer.run(main)
