"""Time speculative decoding against its peers: python benchmarks/drafting.py PACK TEXT

TEXT has a document on each line. All methods take turns on each prompt, so a speed-up is a ratio to
the base's `generate` in the same run. It includes reading the prompt.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer
from scoring import encode, evenly, passages, read_lines
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base
from sidevocab.generation import speculative as decoding
from sidevocab.generation.drafts import Node, Tree
from sidevocab.generation.planner import Planner

_PROMPT_TOKENS = 128
_PASSAGE_BYTES = 900
_WARM_UP_TOKENS, _WARM_UP_PROMPTS = 12, 48
_TOP_K = 50
# A build uses none of these wordings. Every third prompt has only a sentence to go on.
_REQUESTS = (
    "{passage}\n\nSum this up for someone who has two minutes.",
    'Please answer from this text: "{passage}"\n\nWho is affected, and how?',
    'A colleague told me: "{sentence}" What is the reasoning behind that?',
    "I don't follow this. Walk me through it step by step.\n\n{passage}",
    "{passage}\n\nWhich details here are the most important ones, and why?",
    "Advise a beginner who has just read this line: {sentence}",
)
# How often the model takes a token's first, second and later successor, roughly.
_RANK_SHARES = 0.36, 0.11, 0.06, 0.04, 0.03, 0.02, 0.015, 0.01


class Run(NamedTuple):
    """What one method did for one batch of prompts."""

    seconds: float
    passes: int
    texts: list[list[int]]


Method = Callable[[Sequence[list[int]], int], tuple[list[list[int]], int]]
"""Continues some prompts by at most so many tokens, and returns the new ids and its passes."""


class TokenRecycling:
    """Drafts a tree of a fixed shape from each token's likeliest successors (arXiv 2408.08696).

    It stands in for our `TreeBuilder`, so it has our kernels. Its table lasts from call to call.
    """

    has_drafted = True

    def __init__(self, table: dict[int, list[int]], *args: object) -> None:
        self._table = table

    def append(self, token: int) -> None:
        self._last = token

    def observe(self, tree: Tree, logits: Tensor, last: int) -> None:
        successors = logits.topk(len(_RANK_SHARES)).indices.tolist()
        self._table.update(zip((node.token for node in tree), successors, strict=True))

    def build(self, hidden: Tensor, size: int, depth: int, *, branching: bool) -> Tree:
        tree, offered = [], [Node(self._last)]
        while offered and len(tree) < size:
            tree.append(node := offered.pop())
            successors = self._table.get(node.token, []) if node.depth < depth else []
            for token, share in zip(successors, _RANK_SHARES, strict=False):
                offered.append(Node(token, len(tree) - 1, node.depth + 1, node.probability * share))
            offered.sort(key=lambda node: node.probability)
        return tree


@torch.no_grad()
def warm_table(model: PreTrainedModel, texts: Sequence[list[int]]) -> dict[int, list[int]]:
    """Return the table that Token Recycling would have after a pass over each of `texts`."""
    table: dict[int, list[int]] = {}
    for ids in texts:
        logits = model(torch.tensor([ids], device=model.device)).logits[0]
        table.update(zip(ids, logits.topk(len(_RANK_SHARES)).indices.tolist(), strict=True))
    return table


@contextmanager
def at_width(vocab: sidevocab.SideVocab, width: int, builder: object = None) -> Iterator[None]:
    """Have every pass check so many tokens, from `builder` if one is given."""
    with ExitStack() as stack:
        stack.enter_context(vocab.using("untrained"))
        stack.enter_context(patch.object(Planner, "should_draft", width > 1))
        stack.enter_context(patch.object(Planner, "choose", lambda *_: width))
        stack.enter_context(patch.object(Planner, "record", lambda *_: None))
        if builder:
            stack.enter_context(patch.object(decoding, "TreeBuilder", builder))
        yield


def through_generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    block: Callable[[], AbstractContextManager[object]] = nullcontext,
    **options: Any,
) -> Method:
    def write(prompts: Sequence[list[int]], tokens: int) -> tuple[list[list[int]], int]:
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        calls: list[None] = []
        with block(), model.register_forward_hook(lambda *_: calls.append(None)):
            output = model.generate(**inputs.to(model.device), max_new_tokens=tokens, **options)
        rows, end = output[:, inputs.input_ids.shape[1] :].tolist(), tokenizer.eos_token_id
        return [row[: row.index(end) + 1] if end in row else row for row in rows], len(calls)

    return write


def through_llama_cpp(path: Path, end: int, temperature: float) -> Method:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    engine = Llama(str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)

    def write(prompts: Sequence[list[int]], tokens: int) -> tuple[list[list[int]], int]:
        (prompt,), written = prompts, []
        engine.reset()
        for token in engine.generate(prompt, top_k=_TOP_K, top_p=1, min_p=0, temp=temperature):
            written.append(token)
            if token == end or len(written) == tokens:
                break
        return [written], len(written)

    return write


def race(
    methods: dict[str, Method], batches: Sequence[Sequence[list[int]]], tokens: int
) -> Iterator[dict[str, object]]:
    """Yield each method's figures, with a 90% bootstrap interval. The first method is the base."""
    runs = defaultdict(list)
    for index, prompts in enumerate([[ids[:8] for ids in batches[0]], *batches]):
        for name, write in methods.items():
            torch.manual_seed(index)
            began = time.perf_counter()
            texts, passes = write(prompts, tokens if index else _WARM_UP_TOKENS)
            if index:
                runs[name].append(Run(time.perf_counter() - began, passes, texts))

    counts = {name: np.array([sum(map(len, r.texts)) for r in own]) for name, own in runs.items()}
    draws = np.random.default_rng(0).integers(len(batches), size=(2000, len(batches)))
    draws[0] = range(len(batches))
    speeds = {
        name: counts[name][draws].sum(1) / np.array([run.seconds for run in own])[draws].sum(1)
        for name, own in runs.items()
    }
    for name, own in runs.items():
        ratios, passes = speeds[name] / speeds["base"], sum(run.passes for run in own)
        yield {
            "method": name,
            "tokens_a_second": round(speeds[name][0], 1),
            "speed_up": round(ratios[0], 2),
            "interval": np.quantile(ratios, [0.05, 0.95]).round(2).tolist(),
            "tokens_a_step": round(counts[name].sum() / passes / len(batches[0]), 2),
            "same_texts": sum(a.texts == b.texts for a, b in zip(own, runs["base"], strict=True)),
        }


def make_prompts(tokenizer: PreTrainedTokenizerBase, text: Path, count: int) -> list[list[int]]:
    """Return requests about passages for a chat model, and their openings for any other."""
    chosen = evenly(passages(read_lines(text), _PASSAGE_BYTES), count)
    if tokenizer.chat_template is None:
        return [encode(tokenizer, passage)[:_PROMPT_TOKENS] for passage in chosen]
    chats = []
    for index, passage in enumerate(chosen):
        sentence = max(passage.split(". "), key=len)[:250] + "."
        request = _REQUESTS[index % len(_REQUESTS)].format(passage=passage, sentence=sentence)
        chats.append([{"role": "user", "content": request}])
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def main(
    pack: PackName,
    text: Annotated[Path, typer.Argument(help="Held-out text to make prompts from.")],
    untrained: Annotated[bool, typer.Option(help="Add a pack that has no drafter.")] = False,
    kernels: Annotated[bool, typer.Option(help="Add our kernels without drafts.")] = False,
    lookup: Annotated[list[int] | None, typer.Option(help="Prompt lookup of this length.")] = None,
    recycling: Annotated[list[int] | None, typer.Option(help="Token Recycling's tree.")] = None,
    assistant: Annotated[str | None, typer.Option(help="A small model to draft with.")] = None,
    warm_up: Annotated[Path | None, typer.Option(help="Text to fill its table from.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="The base, for llama-cpp-python.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    count: Annotated[int, typer.Option(min=1, help="How many prompts.")] = 12,
    batch: Annotated[int, typer.Option(min=1, help="How many of them in one call.")] = 1,
    tokens: Annotated[int, typer.Option(min=8, help="The most to write after each.")] = 128,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    base, tokenizer = load_base(*base_of(loaded, model))
    tokenizer.pad_token = tokenizer.eos_token
    vocab = sidevocab.wrap(base, tokenizer)
    vocab.load(loaded, "pack", exact=True, activate=False)
    blank = sidevocab.Pack.from_terms(base, tokenizer, ["<unused tag>"])
    vocab.load(blank, "untrained", exact=True, activate=False)

    options: dict[str, Any] = {"pad_token_id": tokenizer.eos_token_id, "do_sample": temperature > 0}
    options |= {"temperature": temperature, "top_k": _TOP_K} if temperature else {}
    method = partial(through_generate, base, tokenizer, **options)
    methods = {"base": method(), "pack": method(partial(vocab.using, "pack"))}
    if untrained:
        methods["untrained"] = method(partial(vocab.using, "untrained"))
    if kernels:
        methods["kernels"] = method(partial(at_width, vocab, 1))
    for length in lookup or ():
        methods[f"lookup, {length}"] = method(prompt_lookup_num_tokens=length)
    table = warm_table(base, make_prompts(tokenizer, warm_up, _WARM_UP_PROMPTS) if warm_up else [])
    for width in recycling or ():
        builder = partial(TokenRecycling, dict(table))
        methods[f"recycling, {width}"] = method(partial(at_width, vocab, width, builder))
    if assistant:
        methods["assistant"] = method(assistant_model=load_base(assistant)[0])
    if gguf:
        methods["llama.cpp"] = through_llama_cpp(gguf, tokenizer.eos_token_id, temperature)

    prompts = make_prompts(tokenizer, text, count)
    batches = [prompts[first : first + batch] for first in range(0, len(prompts), batch)]
    for figures in race(methods, batches, tokens):
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    typer.run(main)
