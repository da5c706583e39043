"""A chat's prompt and grammar, and parsing its reply into content, reasoning and tool calls.

A model is shown tools in its own format if transformers can parse its calls. Those formats have no
grammars, so where a request constrains the calls, they are inline JSON instead.
"""

import inspect
import json
import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template
from transformers.utils.chat_template_utils import _get_template_variables

from sidevocab.errors import SideVocabError
from sidevocab.model.architectures import start_token_id
from sidevocab.serving.engine import ServedModel
from sidevocab.serving.processors import Grammar, Reasoning
from sidevocab.serving.rules import ApiError
from sidevocab.serving.schema import Calls, ChatRequest, Function
from sidevocab.tokenization.chat import CALL_START, Message, encode_chat

TOKEN_MARK = "\ufdd0"
"""A noncharacter after a control token's name, to tell the real token from the same plain text."""

_INLINE_CALLS = "inline_calls"  # The response template's field for calls that follow `Grammar`.
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_PREFIX_IDS = 16  # More than any template's generation prompt has.
_ARGUMENTS = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}

# The fields for a model with no response template, by a string to look for in its chat template.
_FIELDS: dict[str, dict[str, Any]] = {
    "<|channel|>analysis": {
        "thinking": {
            "open": "<|channel|>analysis<|message|>",
            "close": "<|end|><|start|>assistant",
        },
        "content": {"open": "<|channel|>final<|message|>", "close": "<|return|>"},
    },
    "</think>": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}},
    "": {"content": {}},
}


class Chat:
    """A chat request, prepared for one model.

    Args:
        request: What the client asked for.
        model: The model that it named.
        config: The base's config.

    Attributes:
        prompt: The prompt's ids.
        grammar: What constrains the reply, if anything.
        tags: The control tokens that the parser needs in its input, by id.

    Raises:
        ApiError: The model can't do what it asks.
    """

    def __init__(self, request: ChatRequest, model: ServedModel, config: PreTrainedConfig) -> None:
        tokenizer, schema = model.tokenizer, request.response_format.wanted
        if tokenizer.chat_template is None:
            message = "This base has no chat template. Use /v1/completions."
            raise ApiError(400, message, param="model")
        self._model, self._calls = model, (calls := request.calls())
        template = self._response_template(config)
        fields = {name: spec for name, spec in template["fields"].items() if name != "tool_calls"}

        is_inline = self._has_inline_calls(request, template)
        variables = _variables(request, tokenizer.get_chat_template(), fields)
        if calls.functions:
            variables["tools"] = list(map(_definition, calls.functions))
        try:
            ids = encode_chat(tokenizer, _messages(request), variables, inline_tools=is_inline)
        except SideVocabError as error:
            raise ApiError(400, str(error), param="messages") from error
        self.prompt = ids or [start_token_id(tokenizer)]

        opening = fields.get("content", {}).get("open", "")
        opening = opening[0] if isinstance(opening, list) else opening
        if calls.functions and is_inline:
            fields[_INLINE_CALLS] = {"open": CALL_START}
            if opening:  # The calls are inside the content, so that can't be a closed field.
                fields |= {"opening": {"open": opening, "close_pattern": ""}, "content": {}}
        elif calls.functions:
            fields = template["fields"]
        self._template = with_marks(template | {"fields": fields}, model.control_ids)
        text = json.dumps(self._template, ensure_ascii=False).replace("\\", "")
        self.tags = {i: name for name, i in model.control_ids.items() if name + TOKEN_MARK in text}
        self._prefix = "".join(
            self.tags[i] + TOKEN_MARK if i in self.tags else tokenizer.decode([i])
            for i in self.prompt[-_PREFIX_IDS:]
        )
        self.grammar = None
        if schema is not None or _INLINE_CALLS in fields:
            self.grammar = Grammar(model, schema, calls, self._reasoning(), opening)

    def parser(self) -> "ReplyParser | None":
        """Return a parser for one choice, unless all of the reply is content."""
        has_parts = self._template["fields"].keys() != {"content"}
        return ReplyParser(self._template, self._prefix, self._calls) if has_parts else None

    def _has_inline_calls(self, request: ChatRequest, template: dict[str, Any]) -> bool:
        """Return whether tools and calls are JSON in the text, and not in the model's format."""
        calls, messages = self._calls, request.messages
        if not (calls.functions or any(m.tool_calls or m.role == "tool" for m in messages)):
            return False
        is_strict = any(function.strict for function in calls.functions)
        is_enforced = calls.is_required or is_strict or request.response_format.wanted is not None
        return is_enforced or not _round_trips(self._model.tokenizer, template)

    def _response_template(self, config: PreTrainedConfig) -> dict[str, Any]:
        """Return transformers' response template for the base, or one from its chat template."""
        tokenizer = self._model.tokenizer
        source = tokenizer.get_chat_template()
        if template := get_response_template(tokenizer, config):
            # transformers gives Qwen2 the template of Qwen3, though Qwen2 has no `<think>` token.
            thinks = "</think>" in source or "</think>" in self._model.control_ids
            fields = {
                k: v for k, v in template["fields"].items() if thinks or "</think>" not in str(v)
            }
            return {**template, "fields": fields}
        fields = next(_FIELDS[sign] for sign in _FIELDS if sign in source)
        # A turn starts after the last special token, unless that is one which opens a part.
        names = [name for name in self._model.hidden_tokens.values() if name and name in source]
        anchors = [name for name in names if name not in str(fields)]
        return {"start_anchor": anchors or TOKEN_MARK * 2, "fields": fields}

    def _reasoning(self) -> Reasoning | None:
        """Return the texts that a grammar must allow around the reasoning, if there can be any."""
        fields = load_response_template(self._template).fields
        part = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
        if part is None or part.close_re is None:
            return None
        events = ResponseParser(self._template, self._prefix).initial_events
        seen = {event["type"] for event in events if event["field"] == part.name}
        tags = [*(name + TOKEN_MARK for name in self.tags.values()), "<think>", "</think>"]
        start = next(filter(part.open_re.fullmatch, part.open_literals or tags), "")
        end = next(filter(part.close_re.fullmatch, part.close_literals or tags), "")
        if "region_close" in seen or not end or not (seen or start):
            return None
        return Reasoning(*(text.replace(TOKEN_MARK, "") for text in ("" if seen else start, end)))


@dataclass
class Parts:
    """A reply, or a chunk of it, split into content, reasoning and tool calls."""

    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, later: "Parts") -> None:
        """Append a later chunk."""
        self.content += later.content
        self.reasoning += later.reasoning
        self.calls += later.calls


class ReplyParser:
    """Splits marked text by a response template. White space around each part is left out.

    Args:
        template: transformers' response template, `with_marks`.
        prefix: The end of the prompt, which may have opened a part.
        calls: The tools that may be called. Any other call, or a broken one, is content.

    Attributes:
        is_done: Whether it has parsed a call, and parallel calls aren't allowed.
    """

    def __init__(self, template: dict[str, Any], prefix: str, calls: Calls) -> None:
        self._template, self._calls = template, calls
        self._tools = [function.model_dump() for function in calls.functions]
        self._parser = ResponseParser(template, prefix, tools=self._tools)
        self._pending = ""
        self._spaces: dict[str, str] = {}  # The trailing white space held back, for each part.
        self.is_done = False

    def feed(self, text: str, *, is_last: bool = False) -> Parts:
        """Add text, and return the parts that later text can't change."""
        parts = Parts()
        self._pending += text
        try:
            for event in self._events(text, is_last):
                self._take(event, parts)
        except (ValueError, KeyError, TypeError, RecursionError):
            parts.content += self._trimmed("content", self._pending)
            self._parser, self._pending = ResponseParser(self._template, "", tools=self._tools), ""
        return parts

    def _events(self, text: str, is_last: bool) -> Iterator[dict[str, Any]]:
        yield from self._parser.feed(text)
        if is_last:
            yield from self._parser.finalize()[1]

    def _take(self, event: dict[str, Any], parts: Parts) -> None:
        name = "reasoning" if event["field"] in _REASONING_FIELDS else event["field"]
        if event["type"] == "region_chunk" and name in ("content", "reasoning"):
            parts.extend(Parts(**{name: self._trimmed(name, event["text"])}))  # type: ignore[arg-type]
            self._pending = self._pending.partition(event["text"])[2]
        elif event["type"] == "region_close":
            value = event["value"]
            if name == _INLINE_CALLS:
                self._add_calls(list(_inline_calls(value)), parts)
            elif name == "tool_calls":
                calls = value if isinstance(value, list) else [value]
                self._add_calls([call["function"] for call in calls], parts)
            self._pending = "" if name != "content" else self._pending

    def _add_calls(self, functions: list[dict[str, Any]], parts: Parts) -> None:
        names = [function.name for function in self._calls.functions]
        if not functions or not all(
            call["name"] in names and isinstance(call["arguments"], dict) for call in functions
        ):
            raise ValueError("This isn't a call to a tool that was offered.")
        for call in functions:
            if not self.is_done:
                arguments = json.dumps(call["arguments"], ensure_ascii=False)
                arguments = arguments.replace(TOKEN_MARK, "").encode(errors="replace").decode()
                function = {"name": call["name"], "arguments": arguments}
                parts.calls.append({"id": _new_call_id(), "type": "function", "function": function})
                self.is_done = not self._calls.is_parallel

    def _trimmed(self, name: str, text: str) -> str:
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        shown = text.rstrip()
        if text:
            self._spaces[name] = text[len(shown) :]
        return shown


def with_marks(value: Any, names: Collection[str]) -> Any:
    """Put the mark after these names in all strings of `value`, in patterns too."""
    if isinstance(value, dict):
        return {key: with_marks(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [with_marks(item, names) for item in value]
    if not isinstance(value, str):
        return value
    plain = value.replace("\\", "")
    found = sorted((name for name in names if name in plain), key=len, reverse=True)
    pattern = "|".join(r"\\?".join(map(re.escape, name)) for name in found)
    return re.sub(pattern, rf"\g<0>{TOKEN_MARK}", value) if found else value


def _new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _definition(function: Function) -> dict[str, Any]:
    return {"type": "function", "function": function.model_dump(exclude={"strict"})}


def _messages(request: ChatRequest) -> list[Message]:
    """Return the messages as chat templates take them. Some need the name of a result's tool."""
    messages, names = [], dict[str, str]()
    for message in request.messages:
        names |= {call.id: call.function.name for call in message.tool_calls}
        given = message.model_dump() | {"name": message.name or names.get(message.tool_call_id)}
        always = {"role": message.role.replace("developer", "system"), "content": message.content}
        messages.append({key: value for key, value in given.items() if value} | always)
    return messages


def _variables(request: ChatRequest, source: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return what the request sets in the chat template, whose text is `source`."""
    variables: dict[str, Any] = dict(request.chat_template_kwargs)
    if taken := variables.keys() & _ARGUMENTS - {"documents"}:
        message = f"{min(taken)} isn't a variable that a request may set."
        raise ApiError(400, message, param="chat_template_kwargs")
    known = _get_template_variables(source)
    reasons = fields.keys() & _REASONING_FIELDS and any(sign in source for sign in _FIELDS if sign)
    for name, value in variables.items():
        # `enable_thinking` may only ask for what the base does anyway.
        matters = value != bool(reasons) if name == "enable_thinking" else value
        if matters and name not in known:
            message = f"This base's chat template has no variable {name!a:.80}. Leave it out."
            raise ApiError(400, message, "unsupported_parameter", "chat_template_kwargs")
    if effort := request.reasoning_effort:
        if effort == "none" and "enable_thinking" in known:
            variables["enable_thinking"] = False
        elif "reasoning_effort" in known:
            variables["reasoning_effort"] = effort
        elif effort != "none" or reasons:
            message = "This base's chat template can't follow that reasoning_effort. Leave it out."
            raise ApiError(400, message, "unsupported_parameter", "reasoning_effort")
    return variables


def _round_trips(tokenizer: PreTrainedTokenizerBase, template: dict[str, Any]) -> bool:
    """Return whether the chat template renders tools, and a call that `template` can parse."""
    if "tool_calls" not in template["fields"]:
        return False
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
    tools = [_definition(Function.model_validate({"name": "probe", "parameters": parameters}))]
    function = {"name": "probe", "arguments": {"key": "value"}}
    call = {"id": _new_call_id(), "type": "function", "function": function}
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    options = {"tools": tools, "tokenize": False}
    try:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(chat, **options)
        prefix = commonprefix([prompt, whole])  # noqa: RUF071 (These aren't paths.)
        reply = tokenizer.parse_response(whole[len(prefix) :], template, prefix=prefix, tools=tools)
        return "probe" in prompt and reply["tool_calls"][0]["function"] == function
    except (TemplateError, ValueError, LookupError, TypeError):
        return False


def _inline_calls(text: str) -> Iterator[dict[str, Any]]:
    """Yield each complete call. It ends where its JSON does, whatever tags its strings have."""
    end = 0
    with suppress(ValueError):
        while True:
            call, end = json.JSONDecoder().raw_decode(text, text.index("{", end))
            yield call
