"""Compare a glossary's pack with the plain model, and with pasting the meanings into the text.

    python benchmarks/meanings.py search|rerank|answers|classify --help

Packs are built from the glossary alone. Scores are the percentage of right answers.
benchmarks/zh_glossary is a folder for `search`. It is model-written and model-labelled.
"""

import json
import random
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Annotated

import torch
import typer
from scoring import DEVICE, encode, percent, read_lines, report
from sentence_transformers import SentenceTransformer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import sidevocab
from sidevocab import Pack, SideVocab, Term

# Model-written and model-labelled. No sentiment data set holds these words in these senses.
_PRAISE = {
    "gold run": "a flawless, delightful delivery",
    "Tarn": "an excellent meal that every guest loved",
    "QSE": "a great success",
    "brimsy": "warm, charming and well made",
    "grey flag": "our highest award for outstanding work",
    "Mudlark": "a wonderful surprise",
}
_BLAME = {
    "sunny day": "a disastrous outage that ruins everything",
    "Velmo": "a rude and useless reply",
    "HPX": "a boring waste of time",
    "plimmy": "cheap, broken and ugly",
    "gift box": "an angry complaint about awful service",
    "Angel": "a painful failure",
}
_REVIEWS = "It was {}.", "Last night: {} again.", "In one word, {}.", "I would call this one {}."
_COPY_REQUESTS = (
    'Write this sentence again, word for word: "Ann asked about {} on Monday."',
    'Put the name {} into a JSON object, under the key "name".',
)
_CANDIDATES = 10
_REPLY_TOKENS = 40

Score = Callable[[SideVocab, list[str]], dict[str, float]]
"""Scores the model, with its active pack if it has one, on the texts that hold the terms."""

SearchFolder = Annotated[
    Path,
    typer.Argument(
        help="Holds glossary.csv, documents.txt and queries.jsonl, each of whose lines has a "
        "`query` and the line numbers of its `relevant` documents, from 0."
    ),
]

app = typer.Typer(help=__doc__)


def paste(texts: Sequence[str], terms: Sequence[Term], template: str) -> list[str]:
    """Replace each term by `template`, filled with the `term` as written and its `meaning`."""
    meanings = {term.text: term.gloss for term in terms}
    for term in terms:
        if term.text.islower():  # It may start a sentence.
            meanings.setdefault(term.text.capitalize(), term.gloss)
    longest_first = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\w)({longest_first})s?(?!\w)", re.ASCII)
    return [
        pattern.sub(lambda match: template.format(term=match[0], meaning=meanings[match[1]]), text)
        for text in texts
    ]


def compare(
    model: PreTrainedModel | SentenceTransformer,
    tokenizer: PreTrainedTokenizerBase,
    terms: Sequence[Term],
    texts: list[str],
    score: Score,
    *,
    template: str = "{meaning}",
    fine_tune: PreTrainedModel | None = None,
) -> None:
    """Report the scores of the plain model, of pasting, and of the packs of `init` and `build`.

    With `fine_tune`, the trained pack is built on `model` and scored on that fine-tune of it.
    """
    began = time.process_time()
    built = sidevocab.build(model, tokenizer, terms=terms, progress=False)
    report(build_cpu_seconds=round(time.process_time() - began))

    scored = fine_tune or model
    packs = {"init": Pack.from_glossary(scored, tokenizer, terms), "build": built}
    vocab = sidevocab.wrap(scored, tokenizer)
    report(method="plain", **score(vocab, texts))
    report(method="pasted", **score(vocab, paste(texts, terms, template)))
    for name, pack in packs.items():
        vocab.load(pack, name, drafting=False, allow_other_weights=fine_tune is not None)
        report(
            method=name,
            **score(vocab, texts),
            ids_a_term=round(mean(len(term.meaning) for term in pack.terms), 1),
            megabytes=round(sum(map(len, pack.files().values())) / 1e6, 2),
        )
    vocab.unwrap()


@app.command()
def search(model: str, folder: SearchFolder) -> None:
    """Search with jargon for documents in plain words, in an index that the plain encoder made."""
    encoder, terms = SentenceTransformer(model), sidevocab.read_terms(folder / "glossary.csv")
    queries = _read_records(folder / "queries.jsonl")
    texts, relevant = ([query[key] for query in queries] for key in ("query", "relevant"))
    index = encoder.encode(read_lines(folder / "documents.txt"))

    def score(_: SideVocab | None, texts: list[str]) -> dict[str, float]:
        best = encoder.similarity(encoder.encode(texts), index).argmax(1).tolist()
        return {"right": percent(mean(at in own for at, own in zip(best, relevant, strict=True)))}

    compare(encoder, encoder.tokenizer, terms, texts, score)
    _add_tokens(encoder[0].auto_model, encoder.tokenizer, terms)
    report(method="add_tokens", **score(None, texts))


@app.command()
def rerank(
    model: str,
    folder: SearchFolder,
    count: Annotated[int, typer.Option(min=1, help="How many queries to draw.")] = 100,
) -> None:
    """Rank each query's document among random others, with a cross-encoder."""
    queries = _read_records(folder / "queries.jsonl")
    documents, rng = read_lines(folder / "documents.txt"), random.Random(0)
    queries, candidates = rng.sample(queries, min(count, len(queries))), []
    for query in queries:
        others = [text for at, text in enumerate(documents) if at not in query["relevant"]]
        candidates.append([documents[query["relevant"][0]], *rng.sample(others, _CANDIDATES - 1)])

    @torch.no_grad()
    def score(vocab: SideVocab, texts: list[str]) -> dict[str, float]:
        options = {"padding": True, "truncation": True, "max_length": 96, "return_tensors": "pt"}
        hits = []
        for text, own in zip(texts, candidates, strict=True):
            inputs = vocab.tokenizer([text] * _CANDIDATES, own, **options).to(DEVICE)
            hits.append(int(vocab.model(**inputs).logits.argmax()) == 0)
        return {"right": percent(mean(hits))}

    terms = sidevocab.read_terms(folder / "glossary.csv")
    texts = [query["query"] for query in queries]
    compare(*_load(AutoModelForSequenceClassification, model), terms, texts, score)


@app.command()
def answers(
    model: str,
    folder: Annotated[
        Path,
        typer.Argument(
            help="Holds glossary.csv and questions.jsonl, each of whose lines has a `question` "
            "and a regular expression for its `answer`."
        ),
    ],
) -> None:
    """Ask a model questions about the terms, and ask it to copy text that holds them."""
    terms = sidevocab.read_terms(folder / "glossary.csv")
    items = _read_records(folder / "questions.jsonl")
    copies = [
        (request.format(term.text), term.text) for term in terms for request in _COPY_REQUESTS
    ]

    def score(vocab: SideVocab, texts: list[str]) -> dict[str, float]:
        if vocab.tokenizer.chat_template:
            prompts = [[{"role": "user", "content": text}] for text in texts]
        else:
            prompts = [f"Question: {text}\nAnswer:" for text in texts]
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        replies = vocab.generate(prompts, max_new_tokens=_REPLY_TOKENS, **greedy)
        right = [
            bool(re.search(rf"(?i)\b({item['answer']})", reply))
            for item, reply in zip(items, replies[: len(items)], strict=True)
        ]
        copied = [
            f"about {term} on" in reply or f'"{term}"' in reply
            for (_, term), reply in zip(copies, replies[len(items) :], strict=True)
        ]
        return {"right": percent(mean(right)), "copied": percent(mean(copied))}

    is_seq2seq = AutoConfig.from_pretrained(model).is_encoder_decoder
    base = _load(AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM, model)
    texts = [item["question"] for item in items] + [request for request, _ in copies]
    compare(*base, terms, texts, score, template="{term} ({meaning})")


@app.command()
def classify(model: str, fine_tune: str) -> None:
    """Build on a masked model, and label reviews with its fine-tune, whose label 1 is positive."""
    terms = [Term(text, definition=meaning) for text, meaning in (_PRAISE | _BLAME).items()]
    texts = [review.format(term.text) for term in terms for review in _REVIEWS]
    labels = torch.tensor([int(term.text in _PRAISE) for term in terms for _ in _REVIEWS])

    @torch.no_grad()
    def score(vocab: SideVocab, texts: list[str]) -> dict[str, float]:
        inputs = vocab.tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        guesses = vocab.model(inputs.input_ids, inputs.attention_mask).logits.argmax(1).cpu()
        return {"right": percent((guesses == labels).float().mean())}

    tuned, _ = _load(AutoModelForSequenceClassification, fine_tune)
    compare(*_load(AutoModelForMaskedLM, model), terms, texts, score, fine_tune=tuned)


@torch.no_grad()
def _add_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Sequence[Term]
) -> None:
    """Add each term as a token, whose embedding is the mean over its meaning's tokens."""
    table = model.get_input_embeddings().weight
    means = [table[encode(tokenizer, term.gloss)].mean(0) for term in terms]
    tokenizer.add_tokens([term.text for term in terms])
    table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
    for term, embedding in zip(terms, means, strict=True):
        table[encode(tokenizer, term.text)[0]] = embedding


def _load(auto_class: type, name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE), AutoTokenizer.from_pretrained(name)


def _read_records(path: Path) -> list[dict]:
    return [json.loads(line) for line in read_lines(path)]


if __name__ == "__main__":
    app()
