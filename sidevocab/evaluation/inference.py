"""Running a transformers model on many prompts: batching, padding, greedy search and sampling."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from sidevocab.errors import UnsupportedModelError
from sidevocab.generation.prompts import end_token_ids
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView, evaluating

TOP_K = 100
"""The `top_k` with which synthetic text is sampled."""

# Plain greedy search, whatever the model's own defaults are.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "return_dict_in_generate": False,
}
_REPLIES_AT_ONCE = 48

T = TypeVar("T")


def batch_by_length(
    items: Sequence[T], length: Callable[[T], int], max_tokens: int
) -> Iterator[list[T]]:
    """Yield batches of items of similar length, each of at most `max_tokens` once it is padded.

    An item that is longer than that makes a batch by itself.
    """
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > max_tokens:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def padded_inputs(
    rows: Sequence[Sequence[int]], pad_id: int, device: torch.device, side: str = "right"
) -> dict[str, Tensor]:
    """Return the `input_ids` and `attention_mask` of a batch, both (rows, longest length)."""
    tensors = [torch.tensor(row) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return {"input_ids": ids.masked_fill(ids < 0, pad_id), "attention_mask": (ids >= 0).long()}


@torch.no_grad()
def generate_ids(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], pad_id: int, **options: object
) -> Tensor:
    """Return what `generate` gives for one batch, by greedy search unless `options` differ."""
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = padded_inputs(prompts, pad_id, model.device, side)
    with evaluating(model):
        return model.generate(**inputs, pad_token_id=pad_id, **_GREEDY | options)


def sample_top_k(
    logits: Tensor, generator: torch.Generator, temperature: float = 1.0, top_k: int = TOP_K
) -> Tensor:
    """Sample an id at each position, with a generator on the CPU: (n, ids) -> (n,)."""
    top = logits.topk(min(top_k, logits.shape[1]))
    drawn = (top.values / temperature).softmax(-1).cpu().multinomial(1, generator=generator)
    return top.indices.gather(1, drawn.to(logits.device))[:, 0]


def sample_ids(
    view: ModelView,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    generator: torch.Generator,
    suppressed: Sequence[int],
    temperature: float = 1.0,
    **options: object,
) -> Tensor:
    """Sample from a causal model's `TOP_K` likeliest tokens, past any end of the text.

    Args:
        view: The model. Its own generation config is ignored.
        prompts: The ids of each prompt.
        tokens: How many ids to sample after each.
        generator: The source of randomness, on the CPU.
        suppressed: Ids that are never sampled.
        temperature: What the logits are divided by.
        **options: More arguments for `generate`.

    Returns:
        (prompts, longest prompt + tokens), padded on the left.
    """
    suppressed = [token_id for token_id in suppressed if token_id < view.head_size]

    def draw_from_top_k(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leave one sampled token for greedy search, which is much faster than `do_sample`."""
        scores[:, suppressed] = -torch.inf
        return scores.scatter_(1, sample_top_k(scores, generator, temperature)[:, None], torch.inf)

    options["logits_processor"] = LogitsProcessorList([draw_from_top_k])
    model, own_config = view.model, view.model.generation_config
    # `generate` would fill the gaps of a config that is passed to it from the model's own.
    model.generation_config = GenerationConfig(max_new_tokens=tokens, disable_compile=True)
    try:
        return generate_ids(model, prompts, start_token_id(view.tokenizer), **options)
    finally:
        model.generation_config = own_config


def greedy_replies(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    watch: Callable[[int, Tensor, Tensor], Tensor] | None = None,
) -> list[list[int]]:
    """Return the ids that follow each prompt, up to and including any that ends the text.

    Args:
        model: A causal model or an encoder-decoder.
        prompts: The ids of each prompt.
        max_new_tokens: The most ids in a reply.
        watch: A logits processor that also gets the index of the batch's first prompt.

    Raises:
        UnsupportedModelError: If a prompt and its reply don't fit in the model's context.
    """
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    check_context(max(map(len, prompts)) + max_new_tokens, context)
    ends, replies = end_token_ids(model.generation_config), []
    for first in range(0, len(prompts), _REPLIES_AT_ONCE):
        batch = prompts[first : first + _REPLIES_AT_ONCE]
        processors = LogitsProcessorList([partial(watch, first)] if watch else [])
        output = generate_ids(
            model, batch, 0, max_new_tokens=max_new_tokens, logits_processor=processors
        )
        start = 1 if model.config.is_encoder_decoder else max(map(len, batch))
        for reply in output[:, start:].tolist():
            stop = next((at + 1 for at, token in enumerate(reply) if token in ends), None)
            replies.append(reply[:stop])
    return replies


def as_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    """Return a question as the model is asked it, in its chat template if it has one."""
    if tokenizer.chat_template is None:
        return f"Question: {question}\nAnswer:"
    chat = [{"role": "user", "content": question}]
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    return str(tokenizer.apply_chat_template(chat, **options))


def encode_question(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    """Return the ids of `as_prompt`. A chat template has its own special tokens."""
    is_plain = tokenizer.chat_template is None
    return list(tokenizer.encode(as_prompt(tokenizer, question), add_special_tokens=is_plain))


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before a text, and those that it puts after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    first = probe.special_tokens_mask.index(0)
    return probe.input_ids[:first], probe.input_ids[first + probe.special_tokens_mask.count(0) :]


def check_context(needed: int, context: int | None) -> None:
    """Raise `UnsupportedModelError` unless texts of `needed` tokens fit in `context`."""
    if context and needed > context:
        raise UnsupportedModelError(
            f"Training and checking these meanings takes texts of {needed} tokens, and this "
            f"model's context has {context}. Use sidevocab init (Pack.from_glossary) instead."
        )
