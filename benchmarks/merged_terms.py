"""Compare a causal pack that merges terms with its base.

    python benchmarks/merged_terms.py cost|tasks|speed PACK TEST

Savings and costs are percentages. A cost is the relative rise in the loss.
"""

import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from scoring import (
    LocalModel,
    PackName,
    T,
    TestFile,
    TextScores,
    bits,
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
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab import Pack, SideVocab, Term

_LONG_PASSAGE_BYTES = 6000

_DOCUMENT_BYTES = 2400
_FEWEST_SENTENCES = 4
_REPLY_TOKENS = 48
_BATCH = 8
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z(])")
_TWO_WORDS = re.compile(r"(?<= )[^\W\d_]{6,} [^\W\d_]{4,}\b")

_SIDE_IDS = 5000
_TERM_COUNTS = 5000, 50_000

Side = tuple[PreTrainedModel, PreTrainedTokenizerBase]

app = typer.Typer(help=__doc__)


@app.command()
def cost(
    pack: PackName,
    test: TestFile,
    count: Annotated[int, typer.Option(min=1, help="How many passages to score.")] = 64,
    model: LocalModel = None,
) -> None:
    """Measure the tokens saved and the rise in loss, on short passages and on long ones."""
    vocab, lines = load_merged(pack, model), read_lines(test)
    score = _score_after_prompt if vocab.packs["pack"].read_only else _score_whole
    report(passages="short", **score(vocab, passages(lines), count))
    size = min(_LONG_PASSAGE_BYTES, vocab.model.config.max_position_embeddings * 3 // 4)
    long_passages = passages([" ".join(lines)], size)[:-1]
    report(passages="long", **score(vocab, long_passages, max(1, count // 10)))


def _score_whole(vocab: SideVocab, texts: Sequence[str], count: int) -> dict[str, object]:
    with vocab.using():
        base = TextScores.of(vocab.model, vocab.tokenizer, texts, count)
    return base.compare(vocab.model, vocab.tokenizer)


def _score_after_prompt(vocab: SideVocab, texts: Sequence[str], count: int) -> dict[str, object]:
    """Score each text's second half in base tokens, after its first half in the pack's."""
    encoded = [encode(vocab.tokenizer, text) for text in texts]
    rows = [[start_token_id(vocab.tokenizer), *ids] for ids in evenly(encoded, count)]
    halves = [(ids[: len(ids) // 2], vocab.expand(ids[len(ids) // 2 :])) for ids in rows]
    with vocab.using():
        base_bits = [bits(vocab.model, vocab.expand(prompt), rest) for prompt, rest in halves]
    pack_bits = [bits(vocab.model, prompt, rest) for prompt, rest in halves]
    saved = 1 - sum(map(len, encoded)) / sum(map(len, vocab.expand(encoded)))
    return {"tokens_saved": percent(saved), **rise(base_bits, pack_bits)}


class Item(NamedTuple):
    """A request about a document, whose answer comes from the document itself."""

    document: str
    request: str
    answer: str


@app.command()
def tasks(
    pack: PackName,
    test: TestFile,
    count: Annotated[int, typer.Option(min=1, help="How many documents each task gets.")] = 150,
    bfloat16: Annotated[bool, typer.Option(help="Faster on a CPU that supports it.")] = False,
    model: LocalModel = None,
) -> None:
    """Ask a chat model about English documents: whole, merged, and cut to the merged length."""
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"} if bfloat16 else {}
    vocab = load_merged(pack, model, drafting=False, **options)
    documents = [
        document
        for document in passages(read_lines(test), _DOCUMENT_BYTES)
        if len(_SENTENCE_END.split(document)) >= _FEWEST_SENTENCES
    ]
    for task, metric in (questions, contains), (summaries, rouge_1):
        # Sorted by length, a batch needs little padding.
        items = sorted(task(evenly(documents, count)), key=lambda item: len(item.document))
        report(task=task.__name__, **score_task(vocab, items, metric))


def questions(documents: Sequence[str]) -> Iterator[Item]:
    """Blank two words of one sentence, chosen without regard to the pack's terms."""
    rng = random.Random(0)
    for document in documents:
        blanks = [
            (sentence, answer)
            for sentence in _SENTENCE_END.split(document)
            for answer in _TWO_WORDS.findall(sentence)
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


def score_task(
    vocab: SideVocab, items: Sequence[Item], metric: Callable[[str, str], float]
) -> dict[str, object]:
    """Return each method's mean score, and the 90% interval of its difference from the base's."""

    def scores_on(documents: Sequence[str], pack: str | None) -> np.ndarray:
        chats = [
            [{"role": "user", "content": f"{document}\n\n{item.request}"}]
            for document, item in zip(documents, items, strict=True)
        ]
        replies = []
        for start in range(0, len(chats), _BATCH):
            batch = chats[start : start + _BATCH]
            replies += vocab.generate(batch, pack, max_new_tokens=_REPLY_TOKENS, do_sample=False)
        return np.array(list(map(metric, replies, (item.answer for item in items))), float)

    base, whole = vocab.tokenizer.base_tokenizer, [item.document for item in items]
    base_ids = [encode(base, text) for text in whole]
    lengths = [len(encode(vocab.tokenizer, text)) for text in whole]
    cut = [base.decode(ids[:length]) for ids, length in zip(base_ids, lengths, strict=True)]
    scores = {
        "base": scores_on(whole, None),
        "pack": scores_on(whole, "pack"),
        "cut": scores_on(cut, None),
    }

    saved = 1 - sum(lengths) / sum(map(len, base_ids))
    figures: dict[str, object] = {"items": len(items), "tokens_saved": percent(saved)}
    draws = np.random.default_rng(0).integers(len(items), size=(1000, len(items)))
    for method, values in scores.items():
        interval = np.percentile((values - scores["base"])[draws].mean(1), [5, 95])
        figures[method] = {"score": percent(values.mean()), "gap": list(map(percent, interval))}
    return figures


@app.command()
@torch.no_grad()
def speed(pack: PackName, test: TestFile, model: LocalModel = None) -> None:
    """Time the pack on the same bytes as the base, and then the overhead of packs of set sizes."""
    vocab, lines = load_merged(pack, model), read_lines(test)
    base, tokenizer = load_merged(pack, model).unwrap(), vocab.tokenizer.base_tokenizer
    sides = (base, tokenizer), (vocab.model, vocab.tokenizer)
    for side in sides:  # The first pass is slow.
        _prefill(*side, passages(lines)[0])
    report(prefill=_speed_up(_prefill, *sides, evenly(passages(lines, 2000), 10)))
    report(generation=_speed_up(_generate, *sides, evenly(passages(lines, 150), 12)))

    terms = Pack.from_terms(base, tokenizer, _phrases(lines, 3 * max(_TERM_COUNTS))).terms
    id_counts = np.cumsum([len(term.forms) for term in terms])
    vocab.unload("pack")
    vocab.load(Pack.from_terms(base, tokenizer, terms[: id_counts.searchsorted(_SIDE_IDS) + 1]))
    steps = _in_turns(_decoding_step(base), _decoding_step(vocab.model), range(400))
    report(side_ids=len(vocab.ids("default")), decoding_step=_median_ratio(steps))

    texts = passages(lines)
    for some in (terms[:count] for count in _TERM_COUNTS):
        merging = Pack.from_terms(base, tokenizer, some).tokenizer(tokenizer)
        report(
            terms=len(some),
            encoding_a_batch=_median_ratio(_in_turns(tokenizer, merging, [texts] * 15)),
            encoding_singly=_median_ratio(_in_turns(tokenizer, merging, texts * 3)),
        )


def _speed_up(
    work: Callable[..., None], base: Side, pack: Side, texts: Sequence[str]
) -> dict[str, float]:
    """Return the speed-up on `texts`, beside the ratio of their token counts."""
    times = _in_turns(partial(work, *base), partial(work, *pack), texts)
    base_seconds, pack_seconds = map(sum, zip(*times, strict=True))
    tokens = [sum(len(encode(tokenizer, text)) for text in texts) for _, tokenizer in (base, pack)]
    return {
        "speed_up": round(base_seconds / pack_seconds, 3),
        "token_ratio": round(tokens[0] / tokens[1], 3),
    }


def _prefill(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    model(**tokenizer(text, return_tensors="pt").to(model.device), logits_to_keep=1)


def _generate(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    """Run `generate`, forced along `text` so that both sides write the same bytes."""
    start = start_token_id(tokenizer)
    ids = torch.tensor([[start, *encode(tokenizer, text)]], device=model.device)

    def force(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.scatter(1, ids[:, so_far.shape[1], None], torch.inf)

    output = model.generate(
        ids[:, :1],
        attention_mask=torch.ones_like(ids[:, :1]),
        max_new_tokens=ids.shape[1] - 1,
        do_sample=False,
        logits_processor=[force],
        pad_token_id=start,
    )
    tokenizer.decode(output[0])


def _decoding_step(model: PreTrainedModel) -> Callable[[int], None]:
    """Return a function that runs a forward pass on one token, with 128 in the KV cache."""
    cache = model(torch.arange(100, 228, device=model.device)[None]).cache
    token = torch.tensor([[100]], device=model.device)

    def step(_: int) -> None:
        model(token, cache=cache).logits.argmax()
        cache.crop(-1)

    return step


def _phrases(lines: Sequence[str], draws: int) -> list[Term]:
    """Cut phrases from the text at random, so that they match densely in it."""
    rng, text = random.Random(0), " ".join(lines)
    words, gap = (text.split(), " ") if text.count(" ") > len(text) / 20 else (list(text), "")
    starts = (rng.randrange(len(words)) for _ in range(draws))
    found = dict.fromkeys(gap.join(words[at : at + rng.randint(2, 5)]).strip() for at in starts)
    return [Term(phrase[:100]) for phrase in found if phrase]


def _in_turns(
    base: Callable[[T], object], pack: Callable[[T], object], items: Iterable[T]
) -> list[tuple[float, float]]:
    """Return both sides' seconds for each item. They alternate, so other load slows both alike."""
    times = []
    for index, item in enumerate(items):
        seconds = {}
        for side in (base, pack) if index % 2 else (pack, base):
            began = time.perf_counter()
            side(item)
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[side] = time.perf_counter() - began
        times.append((seconds[base], seconds[pack]))
    return times


def _median_ratio(times: Sequence[tuple[float, float]]) -> float:
    return round(median(pack / base for base, pack in times), 3)


if __name__ == "__main__":
    app()
