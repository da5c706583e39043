"""Questions and summaries over shortened documents: python benchmarks/tasks.py PACK TEST_FILE

A chat model reads each document whole, in the pack's tokens, and cut to as many base tokens as the
pack needs. Every answer comes from the document itself.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from scoring import encode, evenly, passages, percent, read_lines

import sidevocab
from sidevocab.cli.options import LocalModel, PackName

_DOCUMENT_BYTES = 2400
_FEWEST_SENTENCES = 4
_NEW_TOKENS = 48
_BATCH = 8

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z(])")
_ANSWER = re.compile(r"(?<= )[^\W\d_]{6,} [^\W\d_]{4,}\b")


class Item(NamedTuple):
    document: str
    request: str
    answer: str


def questions(documents: Sequence[str]) -> Iterator[Item]:
    """Blank two words of one sentence. They are chosen with no regard to the pack's terms."""
    rng = random.Random(0)
    for document in documents:
        blanks = [
            (sentence, answer)
            for sentence in _SENTENCE_END.split(document)
            for answer in _ANSWER.findall(sentence)
            if sentence.count(answer) == 1
        ]
        if blanks:
            sentence, answer = rng.choice(blanks)
            request = "Which two words of the text above fill the blank?\n"
            yield Item(document, request + sentence.replace(answer, "____"), answer)


def summaries(documents: Sequence[str]) -> Iterator[Item]:
    """Take the last sentence as the summary of the rest, as an abstract's conclusion is."""
    for document in documents:
        *body, last = _SENTENCE_END.split(document)
        yield Item(" ".join(body), "Give the conclusion of the text above in one sentence.", last)


def contains(reply: str, answer: str) -> float:
    return answer.casefold() in reply.casefold()


def rouge_1(reply: str, answer: str) -> float:
    ours, theirs = (Counter(re.findall(r"\w+", text.casefold())) for text in (reply, answer))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def run(
    vocab: sidevocab.SideVocab, items: Sequence[Item], metric: Callable[[str, str], float]
) -> dict[str, object]:
    """Return each way's mean score, and the 90% interval of its difference from the base's."""
    base, lengths = vocab.tokenizer.base_tokenizer, []
    for item in items:
        lengths.append([len(encode(side, item.document)) for side in (base, vocab.tokenizer)])
    whole = [item.document for item in items]
    cut = [base.decode(encode(base, t)[:n]) for t, (_, n) in zip(whole, lengths, strict=True)]

    scores = {}
    for way, documents in {"base": whole, "pack": whole, "cut": cut}.items():
        chats = [
            [{"role": "user", "content": f"{document}\n\n{item.request}"}]
            for document, item in zip(documents, items, strict=True)
        ]
        replies = []
        for start in range(0, len(chats), _BATCH):
            replies += vocab.generate(
                chats[start : start + _BATCH],
                "pack" if way == "pack" else None,
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
            )
        scores[way] = np.array(list(map(metric, replies, (item.answer for item in items))), float)

    base_tokens, pack_tokens = np.sum(lengths, axis=0)
    figures = {"items": len(items), "tokens_saved": percent(1 - pack_tokens / base_tokens)}
    draws = np.random.default_rng(0).integers(len(items), size=(1000, len(items)))
    for way, values in scores.items():
        interval = np.percentile((values - scores["base"])[draws].mean(1), [5, 95])
        figures[way] = {"score": percent(values.mean()), "gap": list(map(percent, interval))}
    return figures


def main(
    pack: PackName,
    test: Annotated[Path, typer.Argument(help="English documents, one a line.")],
    count: Annotated[int, typer.Option(min=1, help="How many documents each task gets.")] = 150,
    bfloat16: Annotated[bool, typer.Option(help="Quicker on a CPU that has it.")] = False,
    model: LocalModel = None,
) -> None:
    options = {"dtype": "bfloat16", "attn_implementation": "eager"} if bfloat16 else {}
    vocab = sidevocab.from_pretrained(
        pack, model, name="pack", merge_terms=True, drafting=False, **options
    )
    documents = [
        document
        for document in passages(read_lines(test), _DOCUMENT_BYTES)
        if len(_SENTENCE_END.split(document)) >= _FEWEST_SENTENCES
    ]
    for task, metric in (questions, contains), (summaries, rouge_1):
        items = list(task(evenly(documents, count)))
        items.sort(key=lambda item: len(item.document))  # A batch then needs little padding.
        print(json.dumps({task.__name__: run(vocab, items, metric)}), flush=True)


if __name__ == "__main__":
    typer.run(main)
