"""Time exact drafting against its peers: python benchmarks/drafting.py PACK FOLDER

FOLDER holds train.txt and test.txt. All methods take turns on each prompt, so a speed-up is a ratio
to the base's `generate` in the same run. It includes reading the prompt.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import torch
import typer
from scoring import encode, evenly, passages, percent, read_lines
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import PromptLookupCandidateGenerator

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base

_PROMPT_TOKENS = 128
_DOCUMENT_BYTES = 2400
_DRAFT_LENGTHS = 1, 3, 7
_CONTEXT_LENGTHS = 3, 2, 1
_LEAST_SHARE = 0.25  # Of its context's uses, for an n-gram to be drafted.
_WARM_UP = {"min_new_tokens": 32, "max_new_tokens": 32}
_REPEAT_TOKENS = 8
_REQUESTS = "Summarise the text above.", "What does the text above report, and on what evidence?"


class Peer(StrEnum):
    lookup = "lookup"
    ngrams = "ngrams"


class Method(NamedTuple):
    """A block to generate in, and options for `generate`."""

    block: Callable[[], AbstractContextManager[object]] = nullcontext
    options: dict[str, Any] | None = None


class NGramDrafts(PromptLookupCandidateGenerator):
    """Drafts from the prompt as transformers does, and failing that from a corpus's n-grams."""

    table: dict[tuple[int, ...], int]

    def get_candidates(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        found, _ = super().get_candidates(input_ids, *args, **kwargs)
        ids = found[0].tolist()
        while len(ids) < min(input_ids.shape[1] + self.num_output_tokens, self.max_length - 1):
            contexts = (tuple(ids[-length:]) for length in _CONTEXT_LENGTHS)
            token = next((self.table[key] for key in contexts if key in self.table), None)
            if token is None:
                break
            ids.append(token)
        return input_ids.new_tensor([ids]), None


def ngram_table(ids: Sequence[int]) -> dict[tuple[int, ...], int]:
    """Return the token that usually follows each context that recurs in `ids`."""
    followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for length in _CONTEXT_LENGTHS:
        for end in range(length, len(ids)):
            followers[tuple(ids[end - length : end])][ids[end]] += 1
    best = {context: counts.most_common(1)[0] for context, counts in followers.items()}
    return {
        context: token
        for context, (token, count) in best.items()
        if count > 1 and count >= _LEAST_SHARE * followers[context].total()
    }


@contextmanager
def with_ngrams(table: dict[tuple[int, ...], int]) -> Iterator[None]:
    drafts = type("Drafts", (NGramDrafts,), {"table": table})
    with patch("transformers.generation.utils.PromptLookupCandidateGenerator", drafts):
        yield


def race(
    model: PreTrainedModel, methods: dict[str, Method], prompts: Sequence[list[int]], **options: Any
) -> dict[str, dict[str, float]]:
    """Return each method's figures. The first is the base, and a further prompt warms all up."""
    seconds, passes, texts = Counter[str](), Counter[str](), defaultdict(list)
    for index, prompt in enumerate([prompts[-1][::-1], *prompts]):
        ids = torch.tensor([prompt], device=model.device)
        settings = options if index else options | _WARM_UP
        for name, (block, own_options) in methods.items():
            torch.manual_seed(index)
            calls: list[None] = []
            with block(), model.register_forward_hook(lambda *_, calls=calls: calls.append(None)):
                began = time.perf_counter()
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                written = model.generate(**inputs, **settings, **own_options or {})[0].tolist()
            if index:
                seconds[name] += time.perf_counter() - began
                passes[name] += len(calls)
                texts[name].append(written[len(prompt) :])

    tokens = {name: sum(map(len, texts[name])) for name in methods}
    base = next(iter(methods))
    figures = {}
    for name in methods:
        speed = tokens[name] / seconds[name]
        figures[name] = {
            "tokens_a_second": round(speed, 1),
            "speed_up": round(speed * seconds[base] / tokens[base], 2),
            "tokens_a_step": round(tokens[name] / passes[name], 2),
            "repetition": repetition(texts[name]),
            "same_texts": sum(a == b for a, b in zip(texts[name], texts[base], strict=True)),
        }
    return figures


def repetition(texts: Sequence[list[int]]) -> float:
    """Return the share of n-grams that came earlier in the same text."""
    runs = [[tuple(ids[at : at + _REPEAT_TOKENS]) for at in range(len(ids))] for ids in texts]
    return percent(1 - sum(len(set(own)) for own in runs) / sum(map(len, runs)))


def main(
    pack: PackName,
    folder: Annotated[Path, typer.Argument(help="A folder with train.txt and test.txt.")],
    test: Annotated[Path | None, typer.Option(help="Other text to take prompts from.")] = None,
    peer: Annotated[list[Peer] | None, typer.Option(help="Each runs at several lengths.")] = None,
    length: Annotated[list[int] | None, typer.Option(help="Those lengths of draft.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    chat: Annotated[bool, typer.Option(help="Ask about documents, in the chat template.")] = False,
    count: Annotated[int, typer.Option(min=1, help="How many prompts.")] = 16,
    tokens: Annotated[int, typer.Option(min=8, help="How many to write after each.")] = 128,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    base, tokenizer = load_base(*base_of(loaded, model))
    vocab = sidevocab.wrap(base.float(), tokenizer)
    vocab.load(loaded, "pack", exact=True, activate=False)
    methods = {"base": Method(), "sidevocab": Method(partial(vocab.using, "pack"))}
    for name in peer or ():
        block: Callable[[], AbstractContextManager[object]] = nullcontext
        if name is Peer.ngrams:
            corpus = encode(tokenizer, " ".join(read_lines(folder / "train.txt")))
            block = partial(with_ngrams, ngram_table(corpus))
        for size in length or _DRAFT_LENGTHS:
            methods[f"{name}, {size}"] = Method(block, {"prompt_lookup_num_tokens": size})

    options: dict[str, Any] = {"max_new_tokens": tokens, "pad_token_id": tokenizer.eos_token_id}
    options |= {"do_sample": True, "temperature": temperature} if temperature else {}
    documents = passages(read_lines(test or folder / "test.txt"), _DOCUMENT_BYTES)
    if chat:
        chats = [
            [{"role": "user", "content": f"{text}\n\n{_REQUESTS[index % len(_REQUESTS)]}"}]
            for index, text in enumerate(evenly(documents, count))
        ]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        openings = (encode(tokenizer, text)[:_PROMPT_TOKENS] for text in documents)
        prompts = evenly([ids for ids in openings if len(ids) == _PROMPT_TOKENS], count)
        options["min_new_tokens"] = tokens
    for name, figures in race(base, methods, prompts, **options).items():
        print(json.dumps({"method": name, **figures}), flush=True)


if __name__ == "__main__":
    typer.run(main)
