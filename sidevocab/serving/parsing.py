"""Reading a chat's reply as it is written, into content, reasoning and tool calls."""

import json
import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from sidevocab.serving.grammar import Calls

TOKEN_MARK = "\ufdd0"
"""Follows a control token's name where the token itself was written. It is no character."""

INLINE_CALLS = "inline_calls"
"""The field of a response template that holds calls as `Grammar` has them written."""

REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


@dataclass
class Parts:
    """Some of a reply."""

    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, later: "Parts") -> None:
        """Add what came next."""
        self.content += later.content
        self.reasoning += later.reasoning
        self.calls += later.calls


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


def new_call_id() -> str:
    """Return an id for a tool call."""
    return f"call_{uuid.uuid4().hex[:24]}"


class ReplyParser:
    """Splits marked text by a response template. White space around each part is left out.

    Args:
        template: transformers' response template, `with_marks`.
        prefix: The end of the prompt, which may have opened a part.
        calls: The tools that may be called. Any other call, or a broken one, is content.

    Attributes:
        is_done: Whether it has the one call that was allowed.
    """

    def __init__(self, template: dict[str, Any], prefix: str, calls: Calls) -> None:
        self._template, self._calls = template, calls
        self._tools = [function.model_dump() for function in calls.functions]
        self._parser = ResponseParser(template, prefix, tools=self._tools)
        self._unshown = ""
        self._spaces: dict[str, str] = {}  # For each part that has begun, what is held back.
        self.is_done = False

    def feed(self, text: str, *, is_last: bool = False) -> Parts:
        """Take more text, and return what is certain now."""
        parts = Parts()
        self._unshown += text
        try:
            for event in self._events(text, is_last):
                self._take(event, parts)
        except (ValueError, KeyError, TypeError, RecursionError):
            parts.content += self._trimmed("content", self._unshown)
            self._parser, self._unshown = ResponseParser(self._template, "", tools=self._tools), ""
        return parts

    def _events(self, text: str, is_last: bool) -> Iterator[dict[str, Any]]:
        yield from self._parser.feed(text)
        if is_last:
            yield from self._parser.finalize()[1]

    def _take(self, event: dict[str, Any], parts: Parts) -> None:
        name = "reasoning" if event["field"] in REASONING_FIELDS else event["field"]
        if event["type"] == "region_chunk" and name in ("content", "reasoning"):
            parts.extend(Parts(**{name: self._trimmed(name, event["text"])}))  # type: ignore[arg-type]
            self._unshown = self._unshown.partition(event["text"])[2]
        elif event["type"] == "region_close":
            value = event["value"]
            if name == INLINE_CALLS:
                self._add_calls(list(_inline_calls(value)), parts)
            elif name == "tool_calls":
                calls = value if isinstance(value, list) else [value]
                self._add_calls([call["function"] for call in calls], parts)
            self._unshown = "" if name != "content" else self._unshown

    def _add_calls(self, functions: list[dict[str, Any]], parts: Parts) -> None:
        names = [function.name for function in self._calls.functions]
        if not functions or not all(
            call["name"] in names and isinstance(call["arguments"], dict) for call in functions
        ):
            raise ValueError("This is no call of a tool that was offered.")
        for call in functions:
            if not self.is_done:
                arguments = json.dumps(call["arguments"], ensure_ascii=False)
                arguments = arguments.replace(TOKEN_MARK, "").encode(errors="replace").decode()
                function = {"name": call["name"], "arguments": arguments}
                parts.calls.append({"id": new_call_id(), "type": "function", "function": function})
                self.is_done = not self._calls.is_parallel

    def _trimmed(self, name: str, text: str) -> str:
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        shown = text.rstrip()
        if text:
            self._spaces[name] = text[len(shown) :]
        return shown


def _inline_calls(text: str) -> Iterator[dict[str, Any]]:
    """Yield each whole call. JSON says where it ends, so a tag inside a string is only text."""
    end = 0
    with suppress(ValueError):
        while True:
            call, end = json.JSONDecoder().raw_decode(text, text.index("{", end))
            yield call
