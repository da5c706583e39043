"""What a glossary teaches a model, beside the plain model and beside pasting the meanings in.

    python benchmarks/meanings.py search MODEL FOLDER   (glossary.csv, documents.txt, queries.jsonl)
    python benchmarks/meanings.py parts MODEL FOLDER    (the same)
    python benchmarks/meanings.py rerank MODEL FOLDER   (the same)
    python benchmarks/meanings.py answers MODEL FOLDER  (glossary.csv, questions.jsonl)
    python benchmarks/meanings.py fill MODEL FOLDER     (glossary.csv)
    python benchmarks/meanings.py classify MODEL FINE_TUNE

A line of queries.jsonl has a `query` and the line numbers of its `relevant` documents. A line of
questions.jsonl has a `question` and a pattern for its `answer`. Packs see the glossary alone.
The folder benchmarks/zh_glossary is one for `search`. It is model-written and model-labelled.
"""

import argparse
import copy
import json
import random
import re
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from onnx_runtime import Session
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification

import sidevocab
from sidevocab import BuildConfig, Pack, Term
from sidevocab.borrowing import temporary_pack
from sidevocab.building.job import Job
from sidevocab.building.meaning import recipe
from sidevocab.building.meaning.teachers import EmbeddingTeacher
from sidevocab.cli.display import pack_size
from sidevocab.cli.options import load_base
from sidevocab.distributed import Distributed
from sidevocab.evaluation.replies import encode_question, greedy_replies
from sidevocab.generation.fill_mask import fill_masks
from sidevocab.model.view import ModelView
from sidevocab.pack import glossary
from sidevocab.pack.part import Part
from sidevocab.tokenization.mentions import Glossary

# Model-written and model-labelled. No sentiment data set holds these words in these senses.
PRAISE = {
    "gold run": "a flawless, delightful delivery",
    "Tarn": "an excellent meal that every guest loved",
    "QSE": "a great success",
    "brimsy": "warm, charming and well made",
    "grey flag": "our highest award for outstanding work",
    "Mudlark": "a wonderful surprise",
}
BLAME = {
    "sunny day": "a disastrous outage that ruins everything",
    "Velmo": "a rude and useless reply",
    "HPX": "a boring waste of time",
    "plimmy": "cheap, broken and ugly",
    "gift box": "an angry complaint about awful service",
    "Angel": "a painful failure",
}
REVIEWS = "It was {}.", "Last night: {} again.", "In one word, {}.", "I would call this one {}."
DESCRIPTIONS = (
    "Around here, [MASK] is how we say {}.",
    "New staff soon learn that {} is labelled [MASK].",
    "The memo mentions [MASK], in other words {}.",
)
COPYING = (
    'Write this sentence again, word for word: "Ann asked about {} on Monday."',
    'Put the name {} into a JSON object, under the key "name".',
)
CANDIDATES = 10


def read_lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def paste(texts, terms, template):
    """Return `texts` with `template`, filled with a term and its meaning, in each term's place."""
    texts = list(texts)
    for index, start, end, term in reversed([*Glossary(dict.fromkeys(terms, ())).matches(texts)]):
        text = texts[index]
        texts[index] = text[:start] + template.format(text[start:end], term.gloss) + text[end:]
    return texts


def compare(model, tokenizer, terms, score, template, saved, **options):
    """Print `score(tokenizer, rewrite)` for the plain model, pasting, and both kinds of pack."""
    began = time.process_time()
    if saved and saved.exists():
        built = Pack.from_pretrained(saved)
    else:
        built = sidevocab.build(model, tokenizer, terms=terms, progress=False)
        print(f"Built in {time.process_time() - began:.0f} s of processor time")
        if saved:
            built.save_pretrained(saved)
    model = options.pop("scored_model", model)
    print("plain:", score(tokenizer, list), flush=True)
    print("pasted:", score(tokenizer, lambda texts: paste(texts, terms, template)), flush=True)
    packs = {"init": Pack.from_glossary(model, tokenizer, terms), "build": built}
    for name, pack in packs.items():
        ids = sum(len(term.meaning) for term in pack.terms) / len(pack.terms)
        with temporary_pack(model, tokenizer, pack, **options) as vocab:
            result = score(vocab.tokenizer, list)
        print(f"{name} ({ids:.1f} ids a term, {pack_size(pack)}):", result, flush=True)
    return built


def percent(hits):
    hits = list(hits)
    return round(100 * sum(hits) / len(hits), 1)


class Search:
    """Queries with jargon, and an index of documents in plain words that the base made."""

    def __init__(self, encoder, folder):
        self.encoder, self.queries = (
            encoder,
            list(map(json.loads, read_lines(folder / "queries.jsonl"))),
        )
        self.documents = read_lines(folder / "documents.txt")
        self.index = encoder.encode(self.documents)
        self.texts = [query["query"] for query in self.queries]

    def hits(self, texts, encoder=None):
        best = self.encoder.similarity((encoder or self.encoder).encode(texts), self.index).argmax(
            1
        )
        return [
            at in query["relevant"] for at, query in zip(best.tolist(), self.queries, strict=True)
        ]

    def reverse_hits(self, texts):
        """Search the texts with jargon, with each plain document as the query."""
        wanted = sorted({at for query in self.queries for at in query["relevant"]})
        best = self.encoder.similarity(self.index[wanted], self.encoder.encode(texts)).argmax(1)
        return [
            at in self.queries[i]["relevant"] for at, i in zip(wanted, best.tolist(), strict=True)
        ]


def search(encoder, tokenizer, terms, arguments):
    task = Search(encoder, arguments.data)

    def score(_, rewrite):
        texts = rewrite(task.texts)
        return {"found": percent(task.hits(texts)), "reverse": percent(task.reverse_hits(texts))}

    pack = compare(encoder, tokenizer, terms, score, "{1}", arguments.pack)
    if arguments.export:
        search_exported(task, pack)
    grown = copy.deepcopy(encoder)
    table = grown[0].auto_model.get_input_embeddings().weight.detach()
    means = [table[tokenizer.encode(t.gloss, add_special_tokens=False)].mean(0) for t in terms]
    grown.tokenizer.add_tokens([term.text for term in terms])
    grown[0].auto_model.resize_token_embeddings(len(grown.tokenizer), mean_resizing=False)
    table = grown[0].auto_model.get_input_embeddings().weight.data
    for term, mean in zip(terms, means, strict=True):
        table[grown.tokenizer.encode(term.text, add_special_tokens=False)[0]] = mean
    print("add_tokens, at the meaning's mean:", percent(task.hits(task.texts, grown)))


def search_exported(task, pack):
    """Search with the export, in plain sentence-transformers and in ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        sidevocab.export(task.encoder, task.encoder.tokenizer, pack, folder, progress=False)
        plain = type(task.encoder)(folder)
        session = Session(plain[0].auto_model, Tokenizer.from_file(f"{folder}/tokenizer.json"))

    def encode(texts):
        return np.stack([session.logits(session.tokenizer.encode(t).ids).mean(0) for t in texts])

    for name, engine in ("sentence-transformers", plain), ("ONNX", SimpleNamespace(encode=encode)):
        print(f"exported, in {name}:", percent(task.hits(task.texts, engine)))


def parts(encoder, tokenizer, terms, arguments):
    """Train half of the terms with and without the adapter, and add the rest with no training."""
    task, view = Search(encoder, arguments.data), ModelView(encoder, tokenizer)
    job = Job(view, BuildConfig(), None, Distributed(), show=False)
    teacher = EmbeddingTeacher(job.frozen, {})
    spelled = [
        teacher.shortened(t, teacher.shares[0]) for t in glossary.spell_meanings(terms, view)[0]
    ]
    trained, later = spelled[::2], spelled[1::2]
    later_part = Part.of(later, "full", glossary.starting_weights(later, view, "full").state_dict())
    is_later = [a != b for a, b in zip(task.texts, paste(task.texts, later, "{1}"), strict=True)]
    with torch.no_grad():
        pasted = encoder.encode(paste(task.texts, terms, "{1}"), convert_to_tensor=True)
    for steps in teacher.steps:
        for name, scale in ("with the adapter", 1), ("without", 0):
            weights = glossary.starting_weights(trained, view, "full")
            rates = ("_ADAPTER_RATE", "_MIX_RATE")
            with patch.multiple(recipe, **{rate: scale * getattr(recipe, rate) for rate in rates}):
                recipe.MeaningRecipe(job, threading.Event()).train(teacher, trained, weights, steps)
            part = Part.of(trained, "full", weights.state_dict()).followed_by(later_part)
            with temporary_pack(encoder, tokenizer, Pack(*glossary.with_part(None, part, view))):
                hits = task.hits(task.texts)
                own = encoder.encode(task.texts, convert_to_tensor=True)
            cosines = torch.cosine_similarity(own, pasted)
            for label, wanted in ("trained", False), ("added later", True):
                at = [index for index, value in enumerate(is_later) if value == wanted]
                figures = f"{percent(hits[i] for i in at)}%, cosine {cosines[at].mean():.3f}"
                print(f"{steps} examples a term, {name}, {label}: {figures}", flush=True)


def rerank(model, tokenizer, terms, arguments):
    """Rank a query's document among random others, with a cross-encoder."""
    queries = list(map(json.loads, read_lines(arguments.data / "queries.jsonl")))
    documents, rng = read_lines(arguments.data / "documents.txt"), random.Random(0)
    queries = rng.sample(queries, min(arguments.limit, len(queries)))
    candidates = []
    for query in queries:
        others = [text for at, text in enumerate(documents) if at not in query["relevant"]]
        candidates.append([documents[query["relevant"][0]], *rng.sample(others, CANDIDATES - 1)])

    @torch.no_grad()
    def score(reader, rewrite):
        options = {"padding": True, "truncation": True, "max_length": 96, "return_tensors": "pt"}
        return percent(
            int(model(**reader([text] * CANDIDATES, own, **options)).logits.argmax()) == 0
            for text, own in zip(rewrite(q["query"] for q in queries), candidates, strict=True)
        )

    compare(model, tokenizer, terms, score, "{1}", arguments.pack)


def answers(model, tokenizer, terms, arguments):
    items = list(map(json.loads, read_lines(arguments.data / "questions.jsonl")))
    copying = [(wording.format(term.text), term) for term in terms for wording in COPYING]
    del copying[arguments.limit :]

    def score(reader, rewrite):
        asked = rewrite([*(item["question"] for item in items), *(text for text, _ in copying)])
        replies = greedy_replies(model, [encode_question(reader, text) for text in asked], 40)
        texts = reader.batch_decode(replies, skip_special_tokens=True)
        if arguments.show:
            print(*(f"  {a} -> {b!r}" for a, b in zip(asked, texts, strict=True)), sep="\n")
        right = (
            re.search(rf"(?i)\b({i['answer']})", t) for i, t in zip(items, texts, strict=False)
        )
        copies = zip(copying, texts[len(items) :], strict=True)
        exact = (f"about {t.text} on" in text or f'"{t.text}"' in text for (_, t), text in copies)
        return {"right": percent(map(bool, right)), "copied": percent(exact)}

    compare(model, tokenizer, terms, score, "{} ({})", arguments.pack, drafting=False)


def fill(model, tokenizer, terms, arguments):
    pack = sidevocab.build(model, tokenizer, terms=terms, progress=False)
    with temporary_pack(model, tokenizer, pack) as vocab:
        for label, share in ("the whole meaning", 1), ("its first half", 0.5):
            ranks = []
            for term in terms:
                words = term.gloss.split()
                meaning = " ".join(words[: max(2, round(share * len(words)))])
                for description in DESCRIPTIONS:
                    (guesses,) = fill_masks(vocab, description.format(meaning))
                    ranks.append([guess.text == term.text for guess in guesses])
            top = percent(rank[0] for rank in ranks), percent(map(any, ranks))
            print(f"From {label}: first in {top[0]}%, among five in {top[1]}%")
        shares, rng = [], random.Random(0)
        for line in read_lines(arguments.ordinary)[: arguments.limit]:
            words = line.split()[:40]
            words[rng.randrange(len(words))] = "[MASK]"
            (guesses,) = fill_masks(vocab, " ".join(words), len(terms), terms_only=True)
            shares.append(sum(guess.probability for guess in guesses))
        print(f"Terms take {percent(shares)}% of the probability at masks in other text")


def classify(model, tokenizer, terms, arguments):
    """Build on the base, and load the pack onto a fine-tune whose label 1 is positive."""
    tuned = AutoModelForSequenceClassification.from_pretrained(arguments.data).eval()
    cases = [(review.format(t.text), t.text in PRAISE) for t in terms for review in REVIEWS]

    @torch.no_grad()
    def score(reader, rewrite):
        inputs = reader(rewrite(text for text, _ in cases), padding=True, return_tensors="pt")
        labels = tuned(inputs.input_ids, inputs.attention_mask).logits.argmax(1).tolist()
        return percent(label == right for label, (_, right) in zip(labels, cases, strict=True))

    options = {"scored_model": tuned, "allow_other_weights": True}
    compare(model, tokenizer, terms, score, "{1}", arguments.pack, **options)


def main(argv=None):
    tasks = {task.__name__: task for task in (search, parts, rerank, answers, fill, classify)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--pack", type=Path, help="Keep the built pack here, or use the one there.")
    parser.add_argument(
        "--ordinary", type=Path, help="For fill: text with a document on each line."
    )
    parser.add_argument("--limit", type=int, default=100, help="The most queries, lines or copies.")
    parser.add_argument("--export", action="store_true", help="For search: try an export too.")
    parser.add_argument("--show", action="store_true", help="Print each reply.")
    arguments = parser.parse_args(argv)
    if arguments.task == "classify":
        terms = [Term(text, definition=meaning) for text, meaning in (PRAISE | BLAME).items()]
    else:
        terms = sidevocab.read_terms(arguments.data / "glossary.csv")
    tasks[arguments.task](*load_base(arguments.model), terms, arguments)


if __name__ == "__main__":
    main()
