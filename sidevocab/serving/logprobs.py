"""The log-probabilities of a prompt's and a reply's tokens, and OpenAI's two ways to give them."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from sidevocab.serving.catalog import ServedModel

_LOWEST = -9999.0  # As in OpenAI's API, since JSON has no infinity.


class Scored(NamedTuple):
    """A token, its log-probability unless nothing came before it, and the likeliest others."""

    token: bytes
    logprob: float | None = None
    likeliest: Sequence["Scored"] = ()
    offset: int = 0


class Scorer(LogitsProcessor):
    """Records the model's distributions, after the pointer and before any setting of the request.

    Args:
        model: Spells the tokens.
        count: How many of the likeliest tokens to report at each step.
        prompt: The ids that the model reads first.
        text: Their text.

    Attributes:
        scored: The tokens that nobody has taken yet.
    """

    def __init__(self, model: ServedModel, count: int, prompt: list[int], text: str) -> None:
        self._model, self._count, self._prompt = model, count, prompt
        self._steps: deque[Tensor] = deque()
        self._spellings: dict[int, bytes] = {}
        self._anchor = model.tokenizer.backend_tokenizer.base_encoder.bare.encode("a").ids[:1]
        self._unread, self._read_count = text.encode(), 0
        self._prompt_offset, self._offset = 0, len(text)
        self.scored: list[Scored] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._steps.append(scores[0].log_softmax(0))
        return scores

    def append(self, token: int) -> None:
        """Score the token that was chosen at the next step."""
        self.scored.append(self._score(token, self._steps.popleft(), self._offset))
        self._offset += _characters(self.scored[-1].token)

    def read(self, pointer: LogitsProcessorList, logits: Tensor) -> None:
        """Score the prompt's next tokens. `logits` is (positions, vocabulary)."""
        ids = torch.tensor([self._prompt], device=logits.device)
        if not self._read_count:
            first = self._spelling(self._prompt[0])
            self.scored.append(Scored(first, offset=self._pass(first)))
        for row in logits[:, None, : self._model.selection.id_stop]:
            self._read_count = at = self._read_count + 1
            # A meaning id spells nothing, and is never predicted.
            if at < len(self._prompt) and (spelling := self._spelling(self._prompt[at])):
                log_probs = pointer(ids[:, :at], row.float())[0].log_softmax(0)
                self.scored.append(self._score(self._prompt[at], log_probs, self._pass(spelling)))

    def _pass(self, token: bytes) -> int:
        """Return where a token of the prompt starts. The tokenizer may have added to the text."""
        offset = self._prompt_offset
        written = next(filter(self._unread.startswith, [token, token.lstrip(), b""]))
        self._unread = self._unread[len(written) :]
        self._prompt_offset += _characters(written)
        return offset

    def _score(self, token: int, log_probs: Tensor, offset: int) -> Scored:
        log_probs = log_probs.clamp(min=_LOWEST)
        values, ids = log_probs.topk(self._count)
        likeliest = list(map(Scored, map(self._spelling, ids.tolist()), values.tolist()))
        return Scored(self._spelling(token), float(log_probs[token]), likeliest, offset)

    def _spelling(self, token: int) -> bytes:
        if token not in self._spellings:
            decode = self._model.tokenizer.backend_tokenizer.decode
            # Alone, a token may lose its leading space.
            text = decode([*self._anchor, token], False).removeprefix(decode(self._anchor, False))
            is_whole = "\ufffd" not in text
            spelling = text.encode() if is_whole else self._model.token_table.decode_bytes([token])
            self._spellings[token] = spelling
        return self._spellings[token]


def chat_logprobs(tokens: Sequence[Scored]) -> dict[str, Any]:
    """Return the `logprobs` of a chat's choice."""

    def entry(scored: Scored) -> dict[str, Any]:
        return {"token": _name(scored), "logprob": scored.logprob, "bytes": list(scored.token)}

    content = [entry(each) | {"top_logprobs": list(map(entry, each.likeliest))} for each in tokens]
    return {"content": content, "refusal": None}


def completion_logprobs(tokens: Sequence[Scored]) -> dict[str, Any]:
    """Return the `logprobs` of a completion's choice."""

    def top(scored: Scored) -> dict[str, float | None] | None:
        if scored.logprob is None:
            return None
        entries: dict[str, float | None] = {}
        for each in *scored.likeliest, scored:  # Of two ids with one text, the likelier stands.
            entries.setdefault(_name(each), each.logprob)
        return entries

    return {
        "tokens": list(map(_name, tokens)),
        "token_logprobs": [scored.logprob for scored in tokens],
        "top_logprobs": list(map(top, tokens)),
        "text_offset": [scored.offset for scored in tokens],
    }


def _name(scored: Scored) -> str:
    try:
        return scored.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in scored.token)


def _characters(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)  # In UTF-8, the other bytes are 0b10xxxxxx.
