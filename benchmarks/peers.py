"""Compare merged terms with the usual ways to add tokens, which baselines.py implements.

    python benchmarks/peers.py causal|masked --help

Every method gets the pack's terms and ids. Those that train get the time that the pack's build
took, after their learning rate is tuned on held-out training text.
"""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import torch
import typer
from baselines import (
    TRAINED,
    UNTRAINED,
    Task,
    add_tokens,
    masked_trainable_tokens,
    subword_mean,
    tuned_rate,
)
from scoring import (
    DEVICE,
    LocalModel,
    PackName,
    TextScores,
    encode,
    evenly,
    load_merged,
    passages,
    percent,
    read_lines,
    report,
    rise,
    start_token_id,
)
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import sidevocab
from sidevocab.readers.corpus import Corpus

_TUNING_SHARE = 0.15
_MASKED_PASSAGE_BYTES = 450
_ANSWER_TOKENS = 24
# No build trains or validates on these wordings.
_RECALL_PROMPTS = (
    "Subject: snow\nThe letter concerns snow\n\nSubject: {}\nThe letter concerns",
    "Ann studies wild geese. Tom studies {}. Ann wrote a book on wild geese, and Tom one on",
    "Search: rye\nShowing results for rye\nSearch: oak\nShowing results for oak\n"
    "Search: {}\nShowing results for",
)

Span = tuple[int, int]
Folder = Annotated[Path, typer.Argument(help="Holds train.txt and test.txt, a document a line.")]
Count = Annotated[int, typer.Option(min=6, help="How many passages to score.")]
TuningShare = Annotated[float, typer.Option(help="The share of the time for each learning rate.")]

app = typer.Typer(help=__doc__)


@app.command()
def causal(
    pack: PackName,
    folder: Folder,
    seconds: Annotated[float, typer.Option(help="How long the pack's build took here.")],
    tuning_share: TuningShare = _TUNING_SHARE,
    count: Count = 64,
    model: LocalModel = None,
) -> None:
    """Compare on the rise in bits per byte, and on recalling terms from the prompt."""
    loaded = load_merged(pack, model)
    built, tokenizer = loaded.packs["pack"], loaded.tokenizer.base_tokenizer
    documents = list(sidevocab.read_documents(folder / "train.txt"))
    task = Task.of(loaded.unwrap(), tokenizer, built, documents)
    terms = [term.text for term in built.terms]
    base = TextScores.of(task.base, tokenizer, passages(read_lines(folder / "test.txt")), count)

    def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
        return base.compare(model, tokenizer) | {"recalled": recall(model, tokenizer, terms, count)}

    report(method="base", recalled=recall(task.base, tokenizer, terms, count))
    report(method="sidevocab", terms=len(terms), **score(task.vocab.model, task.tokenizer))
    for name, initialise in UNTRAINED.items():
        report(method=name, **score(initialise(task), task.tokenizer))

    corpus = Corpus.split(documents)
    tuning_task, held_out = replace(task, documents=corpus.train), passages(corpus.held_out)

    def held_out_bits(train: Callable[[Task, float, float], PreTrainedModel], rate: float) -> float:
        trained = train(tuning_task, rate, tuning_share * seconds)
        return sum(TextScores.of(trained, task.tokenizer, held_out, count // 6).sample_bits)

    for name, train in TRAINED.items():
        rate, tries = tuned_rate(partial(held_out_bits, train))
        figures = score(train(task, rate, seconds), task.tokenizer)
        report(method=name, **figures, rate=rate, tuning_bits=tries)

    words = [term for term in terms if term.isalpha()]
    report(method="add_tokens, single words", **score(*add_tokens(task, words)))


def recall(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Sequence[str], count: int
) -> float:
    """Name a term and ask for it in other words. Return how often greedy search gives it back."""
    asked = evenly([term for term in terms if term[0].isalpha()], count)
    start = start_token_id(tokenizer)
    prompts = [wording.format(term) for term, wording in zip(asked, cycle(_RECALL_PROMPTS))]
    rows = [torch.tensor([start, *encode(tokenizer, prompt)]) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    output = model.generate(
        input_ids=ids.masked_fill(ids < 0, start).to(model.device),
        attention_mask=(ids >= 0).long().to(model.device),
        max_new_tokens=_ANSWER_TOKENS,
        do_sample=False,
        pad_token_id=start,
    )
    replies = tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
    pairs = zip(replies, asked, strict=True)
    return percent(mean(reply.lstrip().startswith(term) for reply, term in pairs))


@app.command()
def masked(
    model: str,
    folder: Folder,
    ordinary: Annotated[Path, typer.Option(help="Out-of-domain text to score on.")],
    tokens: Annotated[int | None, typer.Option(help="As for a build.")] = None,
    max_cost: Annotated[float, typer.Option(help="As for a build.")] = 2.0,
    tuning_share: TuningShare = _TUNING_SHARE,
    count: Count = 200,
) -> None:
    """Build a pack for a masked model, and compare on the same masks beside and on its terms."""
    base = AutoModelForMaskedLM.from_pretrained(model, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(model)
    documents = list(sidevocab.read_documents(folder / "train.txt"))
    began = time.monotonic()
    pack = sidevocab.build(base, tokenizer, documents, tokens=tokens, max_cost=max_cost)
    seconds = time.monotonic() - began
    report(terms=len(pack.terms), build_seconds=round(seconds))

    task = Task.of(base, tokenizer, pack, documents)
    test = choose_masks(task, read_lines(folder / "test.txt"), count)
    other = evenly(passages(read_lines(ordinary), _MASKED_PASSAGE_BYTES), count // 2)

    def score(model: PreTrainedModel) -> dict[str, object]:
        right = torch.cat([_fill(model, task.tokenizer, own.text, own.terms)[1] for own in test])
        return {
            "masked_neighbours": sum(len(own.neighbours) for own in test),
            **_masked_cost(task, model, [(own.text, own.neighbours) for own in test]),
            "masked_terms": len(right),
            "terms_guessed": percent(right.float().mean()),
            "ordinary": _out_of_domain_cost(task, model, other),
        }

    report(method="sidevocab", **score(task.vocab.model))
    report(method="resize", **score(subword_mean(task)))

    corpus = Corpus.split(documents)
    tuning_task = replace(task, documents=corpus.train)
    held_out = choose_masks(task, corpus.held_out, count // 5)

    def held_out_nats(rate: float) -> float:
        trained = masked_trainable_tokens(tuning_task, rate, tuning_share * seconds)
        return sum(
            float(_fill(trained, task.tokenizer, own.text, spans)[0].sum())
            for own in held_out
            for spans in (own.neighbours, own.terms)
        )

    rate, tries = tuned_rate(held_out_nats)
    figures = score(masked_trainable_tokens(task, rate, seconds))
    report(method="peft trainable tokens", **figures, rate=rate, tuning_nats=tries)


class MaskedPassage(NamedTuple):
    """A passage, and the spans of characters to mask in it. Each is one of the pack's tokens.

    Attributes:
        text: The passage.
        neighbours: Base tokens that touch a term, masked in one pass.
        terms: Terms, masked in another.
    """

    text: str
    neighbours: list[Span]
    terms: list[Span]


def choose_masks(task: Task, lines: Sequence[str], count: int) -> list[MaskedPassage]:
    """In `count` passages, choose one of each term's two neighbours, and every third term."""
    rng, tokenizer, found = random.Random(0), task.tokenizer, []
    for text in evenly(passages(lines, _MASKED_PASSAGE_BYTES), count):
        encoded = tokenizer(text, return_offsets_mapping=True)
        ids, spans = encoded.input_ids, encoded.offset_mapping
        terms = [at for at, token_id in enumerate(ids) if token_id in task.new_ids]
        beside = dict.fromkeys(at + rng.choice((-1, 1)) for at in terms)
        neighbours = [
            spans[at]
            for at in beside
            if at not in terms and ids[at] not in tokenizer.all_special_ids
        ]
        masked_terms = [spans[at] for at in terms[rng.randrange(3) :: 3]]
        found.append(MaskedPassage(text, neighbours, masked_terms))
    return found


def _out_of_domain_cost(
    task: Task, model: PreTrainedModel, texts: Sequence[str]
) -> dict[str, object]:
    """Mask every seventh token, unless it is a term or a special token."""
    skipped, masks = {*task.new_ids, *task.tokenizer.all_special_ids}, []
    for text in texts:
        encoded = task.tokenizer(text, return_offsets_mapping=True)
        tokens = list(zip(encoded.input_ids, encoded.offset_mapping, strict=True))[3::7]
        masks.append((text, [span for token_id, span in tokens if token_id not in skipped]))
    return _masked_cost(task, model, masks)


def _masked_cost(
    task: Task, model: PreTrainedModel, masks: Sequence[tuple[str, list[Span]]]
) -> dict[str, object]:
    """Return the rise in the loss over the base's, with the same characters masked for both."""
    sides = (task.base, task.tokenizer.base_tokenizer), (model, task.tokenizer)
    return rise(*([float(_fill(*side, *own)[0].sum()) for own in masks] for side in sides))


@torch.no_grad()
def _fill(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, spans: list[Span]
) -> tuple[Tensor, Tensor]:
    """Mask the token at each span. Return its loss, and whether it was the top prediction."""
    encoded = tokenizer(text, return_offsets_mapping=True)
    at = [encoded.offset_mapping.index(span) for span in spans]
    ids = torch.tensor(encoded.input_ids, device=model.device)
    inputs = ids.clone()
    inputs[at] = tokenizer.mask_token_id
    logits = model(input_ids=inputs[None]).logits[0, at].float()
    return cross_entropy(logits, ids[at], reduction="none"), logits.argmax(-1) == ids[at]


if __name__ == "__main__":
    app()
