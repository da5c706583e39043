"""The base's own replies to prompts from a corpus, with the hidden state before each token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StaticCache

from sidevocab.building.outputs import batch_by_length
from sidevocab.building.prompts import domain_prompts
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.synthetic import sample_ids
from sidevocab.model.drafter import TEMPERATURE
from sidevocab.progress import track

_REPLY_TOKENS = 96
_CPU_CACHE_BYTES, _ACCELERATOR_CACHE_BYTES = 1.25e9, 6e9
_MAX_BATCH_TOKENS = 16_384
_PREFILL_TOKENS = 768

# Tokens times parameters: about a quarter of an hour on two cores. A clock would spoil the seed.
_CPU_WORK = {torch.bfloat16: 1.55e14, torch.float32: 2.5e13}
_CPU_TOKENS = 20_000, 200_000
_ACCELERATOR_STATE_BYTES = 4e9
_TOKENS_PER_CORPUS_TOKEN = 5


class Transcript(NamedTuple):
    """A prompt and a reply, on the CPU.

    Attributes:
        ids: (length,)
        hidden: (length, head width), the input of the head just before each id.
        reply_start: The index of the first id that the base wrote.
        document: The index of the document that the prompt was made from, if any.
    """

    ids: Tensor
    hidden: Tensor
    reply_start: int
    document: int | None = None


def default_tokens(frozen: FrozenModel, corpus_tokens: int) -> int:
    """Return how many tokens of transcripts suit the model, the device and the corpus."""
    tokens = _ACCELERATOR_STATE_BYTES / (frozen.view.head_width * frozen.dtype.itemsize)
    if frozen.device.type == "cpu":
        fewest, most = _CPU_TOKENS
        tokens = min(most, max(fewest, _CPU_WORK[frozen.dtype] / frozen.model.num_parameters()))
    return int(min(tokens, _TOKENS_PER_CORPUS_TOKEN * corpus_tokens))


def write_transcripts(
    frozen: FrozenModel,
    documents: Sequence[str],
    tokens: int,
    seed: int,
    distributed: Distributed,
    *,
    show: bool,
) -> list[Transcript]:
    """Return this process's share of about `tokens` tokens of prompts and replies."""
    reply = min(_REPLY_TOKENS, frozen.max_window_tokens // 3)
    prompts, total = [], 0
    for document, (start, *rest) in domain_prompts(documents, frozen.view.tokenizer, seed):
        prompts.append((document, [start, *rest[reply + 1 - frozen.max_window_tokens :]]))
        total += len(prompts[-1][1]) + reply
        if total >= tokens:
            break

    own, transcripts = distributed.share(prompts), []
    generator = torch.Generator().manual_seed(seed + distributed.rank)
    with track("Sampling the base's replies", len(own), show=show) as advance:
        for batch in batch_by_length(own, lambda p: len(p[1]) + reply, _cache_tokens(frozen)):
            ids, hidden = _reply(frozen, [prompt for _, prompt in batch], reply, generator)
            for row, (document, prompt) in enumerate(batch):
                # No state precedes the first id, and a few models give none for the prompt.
                length = min(len(prompt) - 1 + reply, hidden.shape[1])
                copies = ids[row, -length:].clone(), hidden[row, -length:].clone()
                transcripts.append(Transcript(*copies, length - reply, document))
            advance(len(batch))
    return transcripts


def _reply(
    frozen: FrozenModel, prompts: Sequence[list[int]], tokens: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the ids, padded on the left, and the states before the last of them."""
    model, states = frozen.model, []

    def record(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        states.append(args[0].cpu())
        return args[0][:, -1:]

    options: dict[str, Any] = {"logits_to_keep": 0} if model._supports_logits_to_keep() else {}
    if model._can_compile_fullgraph:  # A dynamic cache is copied whole at each step.
        options["cache"] = StaticCache(model.config, max(map(len, prompts)) + tokens)
        options["prefill_chunk_size"] = max(2, _PREFILL_TOKENS // len(prompts))
    # A reply goes on past its natural end, so that no row of the batch is wasted.
    ends = frozen.end_ids
    with frozen.head.module.register_forward_pre_hook(record, prepend=True):
        ids = sample_ids(frozen, prompts, tokens, generator, ends, TEMPERATURE, **options)
    # Without a cache, each step reads the whole text again.
    read = len(states) - tokens + 1
    hidden = torch.cat([*states[:read], *(step[:, -1:] for step in states[read:])], dim=1)
    return ids.cpu(), hidden if hidden.shape[1] == ids.shape[1] - 1 else hidden[:, -tokens:]


def _cache_tokens(frozen: FrozenModel) -> int:
    """Return how many tokens a batch may hold. A larger one spends less time on each."""
    config = frozen.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or frozen.view.head_width // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    token_bytes = 2 * width * getattr(config, "num_hidden_layers", 1) * frozen.dtype.itemsize
    budget = _CPU_CACHE_BYTES if frozen.device.type == "cpu" else _ACCELERATOR_CACHE_BYTES
    return min(int(budget / token_bytes), _MAX_BATCH_TOKENS)
