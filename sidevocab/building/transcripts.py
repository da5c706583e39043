"""The drafter's training data: prompts made from a corpus, and the base's own replies to them."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, dropwhile
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, StaticCache

from sidevocab.building.job import Job
from sidevocab.building.teacher import FrozenModel
from sidevocab.errors import SideVocabError
from sidevocab.evaluation.inference import batch_by_length, sample_ids
from sidevocab.generation.prompts import end_token_ids
from sidevocab.model.architectures import start_token_id
from sidevocab.model.drafter import TEMPERATURE
from sidevocab.progress import track
from sidevocab.readers.sources import Chat, chat_of
from sidevocab.tokenization.chat import encode_chat
from sidevocab.tokenization.tokenizer import PackTokenizer

# Bare text gets a reply in its own language.
_ABOUT_A_PASSAGE = (
    *("{}", "{}", "Summarize this:\n\n{}", "{}\n\nWhat are the key points?"),
    *("Explain the following in plain words.\n\n{}", "{}\n\nWhat does this mean in practice?"),
    *("{}\n\nRewrite this more clearly.", "Here is an excerpt: {}\n\nWhat is it about?"),
    *("{}\n\nWhy does this matter, and to whom?", "Read this and list the main facts.\n\n{}"),
    *("{}\n\nWhat can be concluded from this?", "Context: {}\n\nQuestion: How does this work?"),
    *("{}\n\nWhat is missing or unclear here?", "Write three questions with answers on this: {}"),
    *("{}\n\nExplain the technical terms.", "Write a short note to a colleague about this.\n{}"),
    *("According to this passage, what applies, and when?\n\n{}", "{}\n\nGive an example."),
)
_ABOUT_A_SENTENCE = (
    *("{}", "{}", "{} Why?", 'What does "{}" mean?', "Is this true? {}", "{} Tell me more."),
    *("Can you explain this? {}", "{} What should I know about this?", "{} What should I do?"),
    *("Write a paragraph on the topic of this sentence: {}", "{} How does that work?"),
    "Give me some background on this: {}",
)
_SENTENCE_TOKENS = 28
_EXCERPT_TOKENS = _SENTENCE_TOKENS, 72, _SENTENCE_TOKENS, 160, 72, _SENTENCE_TOKENS, 72
_PLAIN_TEXT_TOKENS = 256
_CHAT_TOKENS = 320
_CHAT_OPENING_TOKENS = 32  # Kept when a chat is cut: they are the attention sinks.
_SENTENCE = regex.compile(r".+?(?:[.!?]+(?=\s)|[。！？]|\n|$)\s*", regex.DOTALL)

_REPLY_TOKENS = 96
_CPU_CACHE_BYTES, _ACCELERATOR_CACHE_BYTES = 1.25e9, 6e9
_MAX_BATCH_TOKENS = 16_384
_PREFILL_TOKENS = 768


class Transcript(NamedTuple):
    """A prompt and a reply, on the CPU.

    Attributes:
        ids: (length,)
        hidden: (length, head width), the input of the head just before each id.
        reply_start: The index of the first id that the base generated.
        document: The index of the document that the prompt was made from, if any.
    """

    ids: Tensor
    hidden: Tensor
    reply_start: int
    document: int | None = None


def sample_transcripts(job: Job, documents: Sequence[str], tokens: int) -> list[Transcript]:
    """Return this process's share of about `tokens` tokens of prompts and replies."""
    frozen, seed, distributed = job.frozen, job.config.seed, job.distributed
    reply = min(_REPLY_TOKENS, frozen.max_window_tokens // 3)
    prompts, total = [], 0
    for document, (start, *rest) in domain_prompts(documents, frozen.view.tokenizer, seed):
        prompts.append((document, [start, *rest[reply + 1 - frozen.max_window_tokens :]]))
        total += len(prompts[-1][1]) + reply
        if total >= tokens:
            break

    own, transcripts = distributed.share(prompts), []
    generator = torch.Generator().manual_seed(seed + distributed.rank)
    with track("Sampling the base's replies", len(own), show=job.show) as advance:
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
    ends = end_token_ids(model.generation_config) + end_token_ids(frozen.view.tokenizer)
    with frozen.head.module.register_forward_pre_hook(record, prepend=True):
        ids = sample_ids(frozen.view, prompts, tokens, generator, ends, TEMPERATURE, **options)
    # Without a cache, each step reads the whole text again.
    read = len(states) - tokens + 1
    hidden = torch.cat([*states[:read], *(step[:, -1:] for step in states[read:])], dim=1)
    return ids.cpu(), hidden if hidden.shape[1] == ids.shape[1] - 1 else hidden[:, -tokens:]


def _cache_tokens(frozen: FrozenModel) -> int:
    """Return how many tokens of KV cache a batch may hold. Larger batches are faster per token."""
    config = frozen.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or frozen.view.head_width // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    token_bytes = 2 * width * getattr(config, "num_hidden_layers", 1) * frozen.dtype.itemsize
    budget = _CPU_CACHE_BYTES if frozen.device.type == "cpu" else _ACCELERATOR_CACHE_BYTES
    return min(int(budget / token_bytes), _MAX_BATCH_TOKENS)


def domain_prompts(
    documents: Sequence[str], tokenizer: PreTrainedTokenizerBase, seed: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield prompts without end, from each document in turn: its index, and the prompt's ids.

    A chat model is asked about an excerpt, or given a chat up to one of the user's turns. Any
    other model, or one whose template refuses that, gets an excerpt to continue.
    """
    rng, own = random.Random(seed), PackTokenizer.over(tokenizer, len(tokenizer))
    order = rng.sample(range(len(documents)), len(documents))
    for index, length in zip(cycle(order), cycle(_EXCERPT_TOKENS)):
        yield index, _prompt(documents[index], length, own, rng)


def _prompt(document: str, length: int, tokenizer: PackTokenizer, rng: random.Random) -> list[int]:
    base = tokenizer.base_tokenizer
    if tokenizer.chat_template is not None:
        if ids := _from_chat(chat_of(document), tokenizer, rng):
            return ids
        template = rng.choice(_ABOUT_A_SENTENCE if length == _SENTENCE_TOKENS else _ABOUT_A_PASSAGE)
        request = template.format(_excerpt(document, base, length, rng))
        if ids := _encode([{"role": "user", "content": request}], tokenizer):
            return ids
    text = _excerpt(document, base, _PLAIN_TEXT_TOKENS, rng)
    ids = base.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return [start_token_id(base), *ids]


def _excerpt(
    document: str, tokenizer: PreTrainedTokenizerBase, length: int, rng: random.Random
) -> str:
    """Return some sentences in a row, of about `length` tokens in all."""
    sentences = _SENTENCE.findall(document)
    offsets = tokenizer(
        sentences, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    ).offset_mapping
    starts = [at for at in range(len(sentences)) if sum(map(len, offsets[at:])) >= length]
    first, text, count = rng.choice(starts or [0]), "", 0
    for sentence, spans in zip(sentences[first:], offsets[first:], strict=True):
        room = length * 3 // 2 - count
        text += sentence[: spans[room][0]] if len(spans) > room else sentence
        count += len(spans)
        if count >= length * 3 // 4:
            break
    return text.strip()


def _from_chat(chat: Chat, tokenizer: PackTokenizer, rng: random.Random) -> list[int]:
    """Return the ids of a chat up to one of the user's turns, less its middle if it is long."""
    chat = list(dropwhile(lambda message: message["role"] not in ("system", "user"), chat))
    ends = [end for end, message in enumerate(chat, 1) if message["role"] == "user"]
    ids = _encode(chat[: rng.choice(ends)], tokenizer) if ends else []
    del ids[_CHAT_OPENING_TOKENS : _CHAT_OPENING_TOKENS - _CHAT_TOKENS]
    return ids


def _encode(chat: Chat, tokenizer: PackTokenizer) -> list[int]:
    """Return a chat's ids, or none if the template refuses it for its roles."""
    try:
        return encode_chat(tokenizer, list(map(dict, chat)))
    except SideVocabError:
        return []
