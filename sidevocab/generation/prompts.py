"""Encoding a batch of prompts, each with its own packs, and generating from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding

from sidevocab.errors import SideVocabError
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection
from sidevocab.tokenization.chat import Message, encode_chat
from sidevocab.tokenization.tokenizer import PackTokenizer

Prompt = str | list[Message]
"""A text, or the messages of a chat."""

Stack = str | Sequence[str] | None
"""A pack's name, the names of several to stack, or None for no pack."""


PacksByRow = Stack | Sequence[Stack] | EllipsisType
"""The packs for all prompts, or for each of them. `...` stands for the active ones."""


@contextmanager
def open_batch(
    registry: PackRegistry, prompts: str | Sequence[Prompt], packs: PacksByRow
) -> Iterator["PromptBatch"]:
    """Encode each prompt with its packs, and have the model follow them for a block."""
    prompt_list = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompt_list:
        raise SideVocabError("The batch is empty. Give at least one text.")
    if packs is ...:
        stacks = [tuple(registry.active.packs)] * len(prompt_list)
    else:
        stacks = _stacks_by_row(prompts, packs)
    with registry.request(stacks) as rows:
        yield PromptBatch(registry.view, registry.tokenizer, prompt_list, rows)


def encode_prompt(tokenizer: PackTokenizer, prompt: Prompt) -> list[int]:
    """Return the ids of a text, or of a chat whose messages stay text. There is at least one."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt) or [start_token_id(tokenizer)]
    if not isinstance(prompt, list):
        raise SideVocabError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
    return encode_chat(tokenizer, prompt) or [start_token_id(tokenizer)]


def _stacks_by_row(
    prompts: str | Sequence[Prompt], packs: Stack | Sequence[Stack]
) -> list[tuple[str, ...]]:
    """Return the names of the packs for each prompt, from `packs` as `generate` takes it."""
    if isinstance(prompts, str):
        return [_names_in(packs)]
    if isinstance(packs, str | None):
        return [_names_in(packs)] * len(prompts)
    if not isinstance(packs, Sequence) or len(packs) != len(prompts):
        raise SideVocabError(
            f"packs must be one name, or a list with an entry for each of the {len(prompts)} "
            "texts. An entry is a name, a tuple of names to stack, or None for no pack."
        )
    return [_names_in(stack) for stack in packs]


class PromptBatch:
    """Prompts that are encoded with the packs of their own rows.

    Args:
        view: The model that is to read them.
        tokenizer: The tokenizer that has all loaded packs.
        prompts: A prompt for each row.
        rows: The packs for each row.
    """

    def __init__(
        self,
        view: ModelView,
        tokenizer: PackTokenizer,
        prompts: Sequence[Prompt],
        rows: Sequence[Selection],
    ) -> None:
        self._view = view
        tokenizers = [tokenizer.with_active(row.term_indexes) for row in rows]
        self._prompt_ids = list(map(encode_prompt, tokenizers, prompts))
        self._tokenizer = tokenizers[0]  # Any of them decodes the ids of every pack.
        self._pad_id = tokenizer.pad_token_id
        if self._pad_id is None:
            self._pad_id = start_token_id(tokenizer)

    @property
    def inputs(self) -> BatchEncoding:
        """The padded `input_ids` and `attention_mask` (rows, length), on the model's device."""
        rows = [torch.tensor(ids, dtype=torch.long) for ids in self._prompt_ids]
        side = "left" if self._view.is_causal else "right"
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        ids = ids.to(self._view.device)
        padded = ids.masked_fill(ids < 0, self._pad_id)
        return BatchEncoding({"input_ids": padded, "attention_mask": (ids >= 0).long()})

    def generate(self, skip_special_tokens: bool, **options: Any) -> list[str]:
        """Return the new text of each sequence. `options` go to `model.generate`."""
        if not self._view.writes_in_order:
            raise SideVocabError("This model doesn't write text. Use vocab.request() to run it.")
        model, inputs = self._view.model, self.inputs
        options = {"tokenizer": self._tokenizer, "pad_token_id": self._pad_id} | options
        output = self._view.generator.generate(**inputs, **options)
        sequences = getattr(output, "sequences", output)

        continues_prompt = not model.config.is_encoder_decoder
        first_new = inputs.input_ids.shape[1] if continues_prompt else 1
        eos = options.get("eos_token_id", model.generation_config.eos_token_id)
        end_ids = {options["pad_token_id"], *(eos if isinstance(eos, list) else [eos])}
        sequences_per_prompt = len(sequences) // len(self._prompt_ids)

        texts = []
        for index, new_ids in enumerate(sequences[:, first_new:].tolist()):
            while new_ids and new_ids[-1] in end_ids:
                new_ids.pop()
            # A token's spacing may depend on what it follows, so decode it after its prompt.
            prompt_ids = self._prompt_ids[index // sequences_per_prompt] if continues_prompt else []
            before, whole = self._tokenizer.batch_decode(
                [prompt_ids, prompt_ids + new_ids], skip_special_tokens
            )
            texts.append(whole[len(before) :])
        return texts


def _names_in(stack: Any) -> tuple[str, ...]:
    """Return a stack as a tuple. The registry checks that its entries are loaded names."""
    if isinstance(stack, list | tuple):
        return tuple(stack)
    return (stack,) if stack else ()
