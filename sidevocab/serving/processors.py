"""The logits processors that a request may ask for: logprobs, penalties and a grammar.

They run in that order, after those of the pack.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from sidevocab.errors import first_line
from sidevocab.generation.healing import TokenHealing, UnfinishedTerm
from sidevocab.serving.engine import ServedModel
from sidevocab.serving.rules import ApiError
from sidevocab.serving.schema import Calls, Function, GenerationRequest
from sidevocab.tokenization.chat import CALL_END, CALL_START

_LOWEST_LOGPROB = -9999.0  # As in OpenAI's API, since JSON has no infinity.
_LOWEST_SCORE = -1e9
# Given free white space, a small model may generate nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Scored(NamedTuple):
    """A token, its log-probability (None for a prompt's first), and the top alternatives."""

    token: bytes
    logprob: float | None = None
    top: Sequence["Scored"] = ()
    offset: int = 0

    @property
    def name(self) -> str:
        """Its text, or as in OpenAI's API its bytes if they aren't whole characters."""
        try:
            return self.token.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token)


class Scorer(LogitsProcessor):
    """Records logprobs, after the copy mechanism and before any setting of the request.

    Args:
        model: Decodes the tokens.
        count: How many of the likeliest tokens to report at each step.
        prompt: The prompt's ids.
        text: Their text.
        healing: The prompt's token healing, if it ends inside a term. The rest of each such term is
            then scored as one more candidate for the first token.

    Attributes:
        scored: The tokens that haven't been sent yet.
    """

    def __init__(
        self,
        model: ServedModel,
        count: int,
        prompt: list[int],
        text: str,
        healing: TokenHealing | None,
    ) -> None:
        self._model, self._count, self._prompt, self._healing = model, count, prompt, healing
        self._steps: deque[Tensor] = deque()
        self._token_bytes: dict[int, bytes] = {}
        self._anchor = model.tokenizer.backend_tokenizer.base_encoder.bare.encode("a").ids[:1]
        self._unscored, self._scored_count = text.encode(), 0
        self._prompt_offset, self._offset = 0, len(text)
        self.scored: list[Scored] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._steps.append(scores[0].log_softmax(0))
        return scores

    def append(self, token: int, healed: UnfinishedTerm | None) -> None:
        """Score the token that was chosen at the next step. `healed` is what healing chose."""
        log_probs, healing, self._healing = self._steps.popleft(), self._healing, None
        if healing:
            log_probs = healing.log_probs
            for index, term in enumerate(healing.terms, len(log_probs) - len(healing.terms)):
                typed = b"".join(map(self._bytes_of, self._prompt[term.position :]))
                self._token_bytes[index] = self._bytes_of(term.token_id)[len(typed) :]
                token = index if term == healed else token
        self.scored.append(self._score(token, log_probs, self._offset))
        self._offset += _characters(self.scored[-1].token)

    def read(self, processors: LogitsProcessorList, logits: Tensor) -> None:
        """Score the prompt's next chunk. The packs' `processors` get `logits` (positions, ids)."""
        ids = torch.tensor([self._prompt], device=logits.device)
        if not self._scored_count:
            first = self._bytes_of(self._prompt[0])
            self.scored.append(Scored(first, offset=self._offset_of(first)))
        for row in logits[:, None, : self._model.selection.id_stop]:
            self._scored_count = at = self._scored_count + 1
            # A meaning id has no text, and is never predicted.
            if at < len(self._prompt) and (data := self._bytes_of(self._prompt[at])):
                log_probs = processors(ids[:, :at], row.float())[0].log_softmax(0)
                self.scored.append(self._score(self._prompt[at], log_probs, self._offset_of(data)))

    def _offset_of(self, token: bytes) -> int:
        """Return where a token of the prompt starts. The tokenizer may have added to the text."""
        offset = self._prompt_offset
        typed = next(filter(self._unscored.startswith, [token, token.lstrip(), b""]))
        self._unscored = self._unscored[len(typed) :]
        self._prompt_offset += _characters(typed)
        return offset

    def _score(self, token: int, log_probs: Tensor, offset: int) -> Scored:
        log_probs = log_probs.clamp(min=_LOWEST_LOGPROB)
        values, ids = log_probs.topk(self._count)
        top = list(map(Scored, map(self._bytes_of, ids.tolist()), values.tolist()))
        return Scored(self._bytes_of(token), float(log_probs[token]), top, offset)

    def _bytes_of(self, token: int) -> bytes:
        if token not in self._token_bytes:
            decode = self._model.tokenizer.backend_tokenizer.decode
            # Alone, a token may lose its leading space.
            text = decode([*self._anchor, token], False).removeprefix(decode(self._anchor, False))
            is_whole = "\ufffd" not in text
            data = text.encode() if is_whole else self._model.token_table.decode_bytes([token])
            self._token_bytes[token] = data
        return self._token_bytes[token]


def penalties(request: GenerationRequest, repetition_penalty: float) -> Iterator[LogitsProcessor]:
    """Yield the request's biases and penalties, for one sequence."""
    if request.logit_bias:
        yield SequenceBiasLogitsProcessor({(i,): bias for i, bias in request.logit_bias.items()})
    if repetition_penalty != 1:
        yield RepetitionPenaltyLogitsProcessor(repetition_penalty)
    if request.presence_penalty or request.frequency_penalty:
        yield _CountPenalties(request.presence_penalty, request.frequency_penalty)


class _CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties, on the ids that follow its first call."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency, self._start = presence, frequency, 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._start = self._start or input_ids.shape[1]
        reply = input_ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(1, reply, scores.new_ones(reply.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)


class Reasoning(NamedTuple):
    """The tags around a reply's reasoning. `start` is empty if the prompt has opened it already."""

    start: str
    end: str


class Grammar:
    """Constrains a reply to a JSON schema or to tool calls, in llguidance's Lark syntax.

    Args:
        model: The served model. Its control tokens match only as ids, never as text.
        schema: What the answer must follow, unless it is free text or a call.
        calls: The tools to call, as `encode_chat` describes them with `inline_tools`.
        reasoning: Free text that may come first.
        opening: What starts an answer, in a format that marks it.

    Raises:
        ApiError: A schema can't be enforced.
    """

    def __init__(
        self,
        model: ServedModel,
        schema: dict[str, Any] | None,
        calls: Calls | None = None,
        reasoning: Reasoning | None = None,
        opening: str = "",
    ) -> None:
        self._model = model
        self._param = "response_format" if schema is not None else "tools"
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
        answers, calls = [], calls or Calls()
        is_free = schema is None and not calls.is_required
        if calls.functions:
            start = self._text_until(CALL_START) if is_free else self._literal(CALL_START)
            answers.append(f"{start} {self._calls(calls)}")
        if not calls.is_required:
            answers.append("TEXT" if schema is None else self._json(schema))
        before = ""
        if reasoning:
            before = f"({self._literal(reasoning.start)} {self._text_until(reasoning.end)}"
            before += f"{'' if is_free else ' SPACE?'}){'?' if reasoning.start else ''}"
        self._rules.append(f"start: {before} {self._literal(opening)} ({' | '.join(answers)})")
        limits = LLParserLimits(verbose_errors=False)
        lark = "\n".join(self._rules)
        self._matcher = LLMatcher(model.token_table, lark, log_level=0, limits=limits)
        _check(self._matcher, self._param)

    def processor(self) -> LogitsProcessor:
        """Return the logits processor for one sequence."""
        return _GrammarMask(self._matcher.deep_copy(), self._param)

    def _calls(self, calls: Calls) -> str:
        """Return what follows `CALL_START`. Some models generate a list, and some one call."""
        call = self._rule(" | ".join(map(self._call, calls.functions)))
        more = f'("," SPACE? {call})*' if calls.is_parallel else ""
        body = f'({call} | "[" SPACE? {call} {more} SPACE? "]")'
        block = self._rule(f"SPACE? {body} SPACE? {self._literal(CALL_END)}")
        again = f" (SPACE? {self._literal(CALL_START)} {block})*"
        return block + again * calls.is_parallel

    def _call(self, function: Function) -> str:
        schema = {"type": "object", **function.parameters}
        if "properties" in schema:  # A function can't take an argument that it doesn't list.
            schema.setdefault("additionalProperties", False)
        start = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        return f'{start} {self._json(schema, lenient=not function.strict)} "}}"'

    def _json(self, schema: dict[str, Any], *, lenient: bool = False) -> str:
        options = _ONE_LINE | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _text_until(self, end: str) -> str:
        """Return free text that ends with the first `end`."""
        if self._literal(end).startswith("<"):
            return f"TEXT {self._literal(end)}"
        return self._rule(f"TEXT {json.dumps(end)}", "[lazy]")

    def _literal(self, text: str) -> str:
        """Return `text` in Lark, with its control tokens as ids."""
        ids = {name: token_id for name, token_id in self._model.control_ids.items() if name in text}
        names = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({names})", text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


class _GrammarMask(LogitsProcessor):
    """Leaves only the ids that the grammar allows. It is called once for each token, in order.

    It runs after the copy mechanism, which would give masked ids their probability back.
    """

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher, self._param, self._has_begun = matcher, param, False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(input_ids[0, -1]))
        self._has_begun, width = True, scores.shape[1]
        flags = bytearray(self._matcher.compute_logit_bias()[:width].ljust(width, b"\0"))
        _check(self._matcher, self._param)
        is_banned = torch.frombuffer(flags, dtype=torch.uint8).to(scores.device) == 0
        return scores.clamp(min=_LOWEST_SCORE).masked_fill_(is_banned, -torch.inf)


def _check(matcher: LLMatcher, param: str) -> None:
    if matcher.is_error():
        reason = first_line(ValueError(matcher.get_error()))
        raise ApiError(400, f"That JSON schema can't be enforced: {reason:.300}", param=param)


def _characters(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)  # In UTF-8, the other bytes are 0b10xxxxxx.
