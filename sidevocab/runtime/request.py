"""One caller's batch, with packs of its own for each row."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import BatchEncoding

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView, start_token_id
from sidevocab.runtime.selection import Selection
from sidevocab.tokenization.tokenizer import PackTokenizer

Prompt = str | list[dict[str, Any]]
"""A text, or the messages of a chat."""

Stack = str | Sequence[str] | None
"""A pack's name, the names of several to stack, or None for no pack."""


def stacks_by_row(texts: str | Sequence[Prompt], packs: Any) -> list[tuple[str, ...]]:
    rows = [packs] if isinstance(texts, str) else packs
    rows = [packs] * len(texts) if isinstance(rows, str | None) else rows
    if not isinstance(rows, Sequence) or not (isinstance(texts, str) or len(rows) == len(texts)):
        raise SideVocabError(
            f"packs must be one name, or a list with an entry for each of the {len(texts)} texts. "
            "An entry is a name, a tuple of names to stack, or None for no pack."
        )
    return [tuple(row) if isinstance(row, list | tuple) else (row,) * bool(row) for row in rows]


class Request:
    def __init__(
        self,
        view: ModelView,
        tokenizer: PackTokenizer,
        texts: Sequence[Prompt],
        rows: list[Selection],
    ) -> None:
        self.rows, self._view = rows, view
        self._tokenizers = [tokenizer.with_active(row.term_indexes) for row in rows]
        self._ids = list(map(self._encode, self._tokenizers, texts))
        self._pad_id = tokenizer.pad_token_id
        if self._pad_id is None:
            self._pad_id = start_token_id(tokenizer)

    @property
    def inputs(self) -> BatchEncoding:
        side = "left" if self._view.is_causal else "right"
        rows = [torch.tensor(ids, dtype=torch.long) for ids in self._ids]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side).to(self._view.device)
        padded = ids.masked_fill(ids < 0, self._pad_id)
        return BatchEncoding({"input_ids": padded, "attention_mask": (ids >= 0).long()})

    def generate(self, skip_special_tokens: bool, **options: Any) -> list[str]:
        """The new text of each sequence."""
        model, inputs, tokenizer = self._view.model, self.inputs, self._tokenizers[0]
        if not self._view.writes_in_order:
            raise SideVocabError("This model doesn't write text. Use vocab.request() to run it.")
        options = {"tokenizer": tokenizer, "pad_token_id": self._pad_id} | options
        output = model.generate(**inputs, **options)
        sequences = getattr(output, "sequences", output)
        is_new_text = model.config.is_encoder_decoder
        written = sequences[:, 1 if is_new_text else inputs.input_ids.shape[1] :].tolist()
        stops = options.get("eos_token_id", model.generation_config.eos_token_id)
        ends = {options["pad_token_id"], *(stops if isinstance(stops, list) else [stops])}

        texts = []
        for index, ids in enumerate(written):
            while ids and ids[-1] in ends:
                ids.pop()
            # A token's spacing may depend on what it follows.
            prompt = [] if is_new_text else self._ids[index * len(self._ids) // len(written)]
            before, whole = tokenizer.batch_decode([prompt, prompt + ids], skip_special_tokens)
            texts.append(whole[len(before) :])
        return texts

    def _encode(self, tokenizer: PackTokenizer, text: Prompt) -> list[int]:
        if isinstance(text, str):
            return tokenizer.encode(text) or [start_token_id(tokenizer)]
        if not isinstance(text, list):
            raise SideVocabError(f"A prompt is a text or a list of messages, not {text!r:.60}.")
        if tokenizer.chat_template is None:
            raise SideVocabError("This base has no chat template. Give the prompt as plain text.")
        return list(tokenizer.apply_chat_template(text, add_generation_prompt=True)["input_ids"])
