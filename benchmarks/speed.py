"""Speed and size, as ratios to the base in one run: python benchmarks/speed.py PACK TEST_FILE

The two sides take turns, call by call, so that a busy machine slows both alike.
"""

import json
import random
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any, TypeVar

import torch
import typer
from scoring import encode, evenly, passages, percent, read_lines
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab import Pack, Term
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base
from sidevocab.model.architectures import start_token_id
from sidevocab.tokenization.base_encoder import BaseEncoder

T = TypeVar("T")
Side = tuple[PreTrainedModel, PreTrainedTokenizerBase]


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def in_turns(
    base: Callable[[T], object], pack: Callable[[T], object], items: Iterable[T]
) -> list[tuple[float, float]]:
    """Return both sides' seconds for each item. They alternate in going first."""
    times = []
    for index, item in enumerate(items):
        order = 1 if index % 2 else -1
        first, second = [timed(partial(side, item)) for side in (base, pack)[::order]][::order]
        times.append((first, second))
    return times


def gain(work: Callable[..., None], base: Side, pack: Side, texts: list[str]) -> dict:
    """Return the speed-up on the same bytes, and its share of what the saved tokens allow."""
    times = in_turns(partial(work, *base), partial(work, *pack), texts)
    base_seconds, pack_seconds = map(sum, zip(*times, strict=True))
    tokens = [sum(len(encode(tokenizer, text)) for text in texts) for _, tokenizer in (base, pack)]
    measured, allowed = base_seconds / pack_seconds, tokens[0] / tokens[1]
    share = percent((measured - 1) / (allowed - 1))
    return {"speed_up": round(measured, 3), "allowed": round(allowed, 3), "share": share}


def prefill(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    model(**tokenizer(text, return_tensors="pt").to(model.device), logits_to_keep=1)


def generation(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    """Time `generate`, forced along the same text on both sides so that the bytes are equal."""
    start = start_token_id(tokenizer)
    ids = torch.tensor([[start, *encode(tokenizer, text)]], device=model.device)

    def steer(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.scatter(1, ids[:, so_far.shape[1], None], torch.inf)

    written = model.generate(
        ids[:, :1],
        attention_mask=torch.ones_like(ids[:, :1]),
        max_new_tokens=ids.shape[1] - 1,
        do_sample=False,
        logits_processor=[steer],
        pad_token_id=start,
    )
    tokenizer.decode(written[0])


def decoding_step(base: PreTrainedModel, wrapped: PreTrainedModel, steps: int = 400) -> float:
    def stepper(model: PreTrainedModel) -> Callable[[int], None]:
        cache = model(torch.arange(100, 228, device=model.device)[None]).cache
        token = torch.tensor([[100]], device=model.device)

        def step(index: int) -> None:
            model(token, cache=cache).logits.argmax()
            cache.crop(-1)

        return step

    return _median_ratio(in_turns(stepper(base), stepper(wrapped), range(steps)))


def encoding(
    base: PreTrainedTokenizerBase, pack: PreTrainedTokenizerBase, texts: list[str]
) -> dict:
    return {
        "batch": _median_ratio(in_turns(base, pack, [texts] * 15)),
        "one_at_a_time": _median_ratio(in_turns(base, pack, texts * 3)),
    }


def phrases(lines: Sequence[str], tokenizer: PreTrainedTokenizerBase, count: int) -> list[Term]:
    """Cut `count` terms from the text at random, so that they really match in it."""
    rng, base_encoder = random.Random(0), BaseEncoder(tokenizer)
    text = " ".join(lines)
    words, gap = (text.split(), " ") if text.count(" ") > len(text) / 20 else (list(text), "")
    starts = (rng.randrange(len(words)) for _ in range(3 * count))
    found = dict.fromkeys(gap.join(words[at : at + rng.randint(2, 5)]).strip() for at in starts)
    return base_encoder.with_forms(Term(phrase[:100]) for phrase in found if phrase)[:count]


def _median_ratio(times: Sequence[tuple[float, float]]) -> float:
    return round(median(pack / base for base, pack in times), 3)


def _report(name: str, figures: Any) -> None:
    print(json.dumps({name: figures}), flush=True)


@torch.no_grad()
def main(
    pack: PackName,
    test: Annotated[Path, typer.Argument(help="Domain text, one document a line.")],
    overhead: Annotated[bool, typer.Option(help="Also time packs of stated sizes.")] = True,
    model: LocalModel = None,
) -> None:
    loaded, lines = Pack.from_pretrained(pack), read_lines(test)
    base, tokenizer = load_base(*base_of(loaded, model))
    vocab = sidevocab.wrap(*load_base(*base_of(loaded, model)))
    vocab.load(loaded, merge_terms=True)
    sides = (base, tokenizer), (vocab.model, vocab.tokenizer)
    for side in sides:  # Warms it up.
        prefill(*side, passages(lines)[0])
    _report("prefill", gain(prefill, *sides, evenly(passages(lines, 2000), 10)))
    _report("generation", gain(generation, *sides, evenly(passages(lines, 150), 12)))
    if not overhead:
        return

    terms = phrases(lines, tokenizer, 50_000)
    ids = torch.tensor([len(term.forms) for term in terms]).cumsum(0)
    vocab.unload("default")
    vocab.load(Pack.from_terms(base, tokenizer, terms[: int((ids < 5000).sum()) + 1]))
    _report("decoding step, 5,000 side ids", decoding_step(base, vocab.model))
    for some in (terms[:5000], terms):
        merging = Pack.from_terms(base, tokenizer, some).tokenizer(tokenizer)
        _report(f"encoding, {len(some):,} terms", encoding(tokenizer, merging, passages(lines)))
    files = Pack.from_terms(base, tokenizer, terms[:1000]).files()
    _report("megabytes, 1,000 terms", round(sum(map(len, files.values())) / 1e6, 2))


if __name__ == "__main__":
    typer.run(main)
