"""From a prompt to text: encode, heal, generate, stop and decode.

`vocab.generate` and `sidevocab generate` both run a `PromptBatch`. The server takes the same steps
for each sequence of its batch, with `encode_prompt`, `TokenHealing` and `ReplyDecoder`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from types import EllipsisType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding, GenerationConfig, LogitsProcessorList
from transformers.generation import BaseStreamer

from sidevocab.errors import SideVocabError
from sidevocab.generation.healing import ForcedToken, TokenHealing, UnfinishedTerm, without_term
from sidevocab.generation.logits_processors import PerRowProcessor
from sidevocab.generation.runner import PREPACKING
from sidevocab.model.architectures import start_token_id
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection
from sidevocab.tokenization.chat import Message, encode_chat
from sidevocab.tokenization.decoding import TextPiece, TextPieces
from sidevocab.tokenization.tokenizer import PackTokenizer

Prompt = str | list[Message]
"""A text, or the messages of a chat."""

Stack = str | Sequence[str] | None
"""A pack's name, the names of several to stack, or None for no pack."""

PacksByRow = Stack | Sequence[Stack] | EllipsisType
"""The packs for all prompts, or for each of them. `...` stands for the active ones."""

_TOKENS_WORTH_PREPACKING = 200  # About where it breaks even on a 1.7B model.


class Wrapped(Protocol):
    """What this package needs of a `SideVocab`."""

    @property
    def registry(self) -> PackRegistry: ...


def encode_prompt(tokenizer: PackTokenizer, prompt: Prompt) -> list[int]:
    """Return the ids of a text, or of a chat whose messages stay text. There is at least one."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt) or [start_token_id(tokenizer)]
    if not isinstance(prompt, list):
        raise SideVocabError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
    return encode_chat(tokenizer, prompt) or [start_token_id(tokenizer)]


def end_token_ids(settings: GenerationConfig | PackTokenizer) -> list[int]:
    """Return the ids at which generation stops. `eos_token_id` may be one, several or None."""
    if settings.eos_token_id is None:
        return []
    ids: list[int] = torch.as_tensor(settings.eos_token_id).flatten().tolist()
    return ids


class ReplyDecoder:
    """Decodes a stream of ids after their prompt, since a token's spacing depends on its context.

    Special tokens and control terms are left out.

    Args:
        tokenizer: Any that has the reply's packs loaded.
        prompt: The ids that the reply follows. For an encoder-decoder there are none.
        healed: The term that token healing chose, if any. The prompt's part of it is left out.
        end_ids: The ids that end a reply, and are no part of its text.
    """

    def __init__(
        self,
        tokenizer: PackTokenizer,
        prompt: list[int],
        healed: UnfinishedTerm | None,
        end_ids: Collection[int],
    ) -> None:
        self._pieces = TextPieces(tokenizer, prompt, skip_special_tokens=True)
        self._prompt, self._healed, self._end_ids = prompt, healed, end_ids

    def append(self, token: int) -> TextPiece | None:
        """Take the next id, and return any new text. It ends on a whole character."""
        if token in self._end_ids:
            return None
        healed, self._healed = self._healed, None
        if healed:
            return self._pieces.rewrite([*without_term(self._prompt, healed), token])
        return self._pieces.append(token)

    def finish(self) -> TextPiece | None:
        """Return any bytes that never became a whole character."""
        return self._pieces.finish()


class TokenStreamer(BaseStreamer):
    """Calls `on_token` with each new id of a single sequence."""

    def __init__(self, on_token: Callable[[int], object]) -> None:
        self._on_token = on_token

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # The prompt comes first, with a batch dimension.
            self._on_token(int(value))

    def end(self) -> None:
        pass


class PromptBatch:
    """Prompts that are each encoded with their own packs.

    Args:
        registry: The model and its packs.
        prompts: A prompt for each row.
        selections: The packs of each row, which the model must be using when it runs.

    Attributes:
        ids: The ids of each prompt.
    """

    def __init__(
        self, registry: PackRegistry, prompts: Sequence[Prompt], selections: Sequence[Selection]
    ) -> None:
        self._registry, self._view, self._selections = registry, registry.view, selections
        tokenizers = [registry.tokenizer.with_active(row.term_indexes) for row in selections]
        self.ids = list(map(encode_prompt, tokenizers, prompts))
        self._tokenizer = tokenizers[0]  # Any of them decodes the ids of every pack.
        self._pad_id = registry.tokenizer.pad_token_id
        if self._pad_id is None:
            self._pad_id = start_token_id(registry.tokenizer)

    @property
    def inputs(self) -> BatchEncoding:
        """The padded `input_ids` and `attention_mask` (rows, length), on the model's device."""
        return self._padded(self.ids)

    def generate(self, skip_special_tokens: bool, /, **options: Any) -> list[str]:
        """Return the new text of each sequence. `options` go to `model.generate`."""
        arguments, config, terms = self._prepare(options)
        output = self._view.generator.generate(**arguments)
        first_new = arguments["input_ids"].shape[1] if self._view.is_causal else 1
        replies = getattr(output, "sequences", output)[:, first_new:].tolist()

        texts, end_ids = [], {config.pad_token_id, *end_token_ids(config)}
        for row, reply in enumerate(replies):
            while reply and reply[-1] in end_ids:
                reply.pop()
            # A token's spacing depends on its context, so it is decoded after its prompt.
            prompt = self.ids[row * len(self.ids) // len(replies)] if self._view.is_causal else []
            whole = without_term(prompt, terms.get(row)) + reply
            before, text = self._tokenizer.batch_decode([prompt, whole], skip_special_tokens)
            texts.append(text[len(before) :])
        return texts

    def stream(self, on_piece: Callable[[TextPiece], object], /, **options: Any) -> None:
        """Generate a single sequence, and call `on_piece` with its text as it comes."""
        arguments, config, terms = self._prepare(options)
        prompt = self.ids[0] if self._view.is_causal else []
        decoder = ReplyDecoder(self._tokenizer, prompt, terms.get(0), end_token_ids(config))

        def show(piece: TextPiece | None) -> None:
            if piece:
                on_piece(piece)

        streamer = TokenStreamer(lambda token: show(decoder.append(token)))
        self._view.generator.generate(**arguments, streamer=streamer)
        show(decoder.finish())

    def _prepare(
        self, options: dict[str, Any]
    ) -> tuple[dict[str, Any], GenerationConfig, dict[int, UnfinishedTerm]]:
        """Return the arguments of `generate`, its settings, and each healed sequence's term."""
        if not self._view.is_autoregressive:
            raise SideVocabError("This model doesn't write text. Use vocab.request() to run it.")
        options = {"tokenizer": self._tokenizer, "pad_token_id": self._pad_id} | options
        config, others = self._view.model._prepare_generation_config(
            **{"generation_config": None} | options
        )
        inputs, copies = self.inputs, config.num_return_sequences or 1
        # Any other option, such as a cache, a streamer or a processor, relies on the prompts' ids.
        terms = self._heal(config, copies) if others.keys() <= {"tokenizer"} else []
        if any(terms):  # Each copy of a prompt has drawn for itself, so each gets its own row.
            prompts = [without_term(self.ids[row // copies], t) for row, t in enumerate(terms)]
            # `max_length` counts padding, so a batch keeps its width for the other prompts' sake.
            inputs = self._padded(prompts, max(map(len, self.ids)) if len(self.ids) > 1 else 0)
            forcing = _forcing(terms, inputs.input_ids.shape[1])
            options |= {"num_return_sequences": 1, "logits_processor": forcing}
        healed = {row: term for row, term in enumerate(terms) if term}
        return dict(**inputs, **options), config, healed

    def _heal(self, config: GenerationConfig, copies: int) -> list[UnfinishedTerm | None]:
        """Return the term that each copy of each prompt starts with, if it is healed."""
        healings = (
            TokenHealing.of(self._registry, selection, ids, config)
            for ids, selection in zip(self.ids, self._selections, strict=True)
        )
        return [each.choose() if each else None for each in healings for _ in range(copies)]

    def _padded(self, prompts: Sequence[list[int]], least_width: int = 0) -> BatchEncoding:
        rows = [torch.tensor(ids, dtype=torch.long) for ids in ([-1] * least_width, *prompts)]
        side = "left" if self._view.is_causal else "right"
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        ids = ids[1:].to(self._view.device)
        padded = ids.masked_fill(ids < 0, self._pad_id)
        return BatchEncoding({"input_ids": padded, "attention_mask": (ids >= 0).long()})


@contextmanager
def open_batch(
    registry: PackRegistry, prompts: str | Sequence[Prompt], packs: PacksByRow
) -> Iterator[PromptBatch]:
    """Encode each prompt with its packs, and have the model use them for a block."""
    if isinstance(prompts, str):
        prompts, packs = [prompts], packs if packs is ... else [packs]  # type: ignore[list-item]
    prompts = list(prompts)
    if not prompts:
        raise SideVocabError("The batch is empty. Give at least one text.")
    if packs is ...:
        packs = [tuple(registry.active.packs)] * len(prompts)
    elif isinstance(packs, str | None):
        packs = [packs] * len(prompts)
    elif not isinstance(packs, Sequence) or len(packs) != len(prompts):
        raise SideVocabError(
            f"packs must be one name, or a list with an entry for each of the {len(prompts)} "
            "texts. An entry is a name, a tuple of names to stack, or None for no pack."
        )
    with registry.request(list(map(_names_in, packs))) as selections:
        yield PromptBatch(registry, prompts, selections)


class Continuation:
    """The one prompt of `sidevocab generate`, which is checked before anything is printed.

    Args:
        vocab: A wrapped causal or encoder-decoder model. Its active packs are used.
        prompt: The text to continue.
        chat: Whether to apply the chat template, with `prompt` as the user's message.
        max_new_tokens: The most tokens to generate.

    Raises:
        SideVocabError: The model is masked, has no chat template for `chat`, or has too short a
            context.
    """

    def __init__(
        self, vocab: Wrapped, prompt: str, *, chat: bool = False, max_new_tokens: int = 100
    ) -> None:
        registry, view = vocab.registry, vocab.registry.view
        if not view.is_autoregressive:
            raise SideVocabError("This pack's base is a masked language model. Use fill.")
        messages = [{"role": "user", "content": prompt}]
        self._batch = PromptBatch(registry, [messages if chat else prompt], [registry.active])
        self._max_new_tokens = max_new_tokens

        length = len(self._batch.ids[0])
        needed = length + max_new_tokens if view.is_causal else max(length, max_new_tokens)
        if view.context_length and needed > view.context_length:
            raise SideVocabError(
                f"The prompt's {length:,} tokens and {max_new_tokens:,} new ones exceed the "
                f"model's context of {view.context_length:,}. Shorten the prompt, or lower "
                "--max-new-tokens."
            )

    def stream(self, on_piece: Callable[[TextPiece], object], temperature: float = 0.0) -> None:
        """Generate, and call `on_piece` with the text as it comes. A temperature of 0 is greedy."""
        options: dict[str, object] = {"num_beams": 1, "do_sample": temperature > 0}
        options |= {"temperature": float(temperature)} if temperature else {}
        tokens, context = self._max_new_tokens, copy_context()
        # No later call shares the cost of prepacking the weights.
        context.run(PREPACKING.set, tokens >= _TOKENS_WORTH_PREPACKING)
        context.run(self._batch.stream, on_piece, max_new_tokens=tokens, **options)


def _names_in(stack: Stack) -> tuple[str, ...]:
    """Return a stack as a tuple. The registry checks that its entries are loaded names."""
    if isinstance(stack, list | tuple):
        return tuple(stack)
    return (stack,) if stack else ()  # type: ignore[return-value]


def _forcing(terms: Sequence[UnfinishedTerm | None], position: int) -> LogitsProcessorList:
    """Return the processors that put each row's term, if it has one, at `position`."""
    rows = [[ForcedToken(position, term.token_id)] if term else [] for term in terms]
    return LogitsProcessorList([PerRowProcessor(list(map(LogitsProcessorList, rows)))])
