"""Holding a reply to a JSON schema, or to calls of certain tools, with llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor
from transformers import LogitsProcessor

from sidevocab.errors import first_line
from sidevocab.serving.catalog import ServedModel
from sidevocab.serving.errors import ApiError
from sidevocab.serving.schema import Function
from sidevocab.tokenization.chat import CALL_END, CALL_START

# Given free white space, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LOWEST_SCORE = -1e9


class Calls(NamedTuple):
    """The tools that a reply may call, whether it must, and whether more than once."""

    functions: Sequence[Function] = ()
    is_required: bool = False
    is_parallel: bool = True


class Reasoning(NamedTuple):
    """What stands around a reply's reasoning. `start` is empty if the prompt has written it."""

    start: str
    end: str


class Grammar:
    """Writes a grammar in llguidance's Lark, over the ids of one model.

    Args:
        model: Its control tokens match only as ids.
        schema: What the answer must follow, unless it is free text or a call.
        calls: The tools to call, as `encode_chat` describes them with `inline_tools`.
        reasoning: Free text that may come first.
        opening: What starts an answer, in a format that marks it.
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
        """Return what follows `CALL_START`. Some models write a list there, and some a call."""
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
        if self._literal(end).startswith("<"):
            return f"TEXT {self._literal(end)}"
        return self._rule(f"TEXT {json.dumps(end)}", "[lazy]")

    def _literal(self, text: str) -> str:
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

    It runs after the pointer, which would give masked ids their probability back.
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
