"""Encoding a chat so that its messages can't inject control tokens.

transformers' `sanitize_control_tokens` knows no control terms, treats all roles alike, and misses
a token that is split over two parts of a message. So it is done here, in three steps:

1. Wherever a control token starts in a message, a marker is put after its first character.
2. The template is rendered. The markers now show which characters came from a message.
3. A segment in which such a character is part of a control token is encoded again, as text.
"""

import json
import secrets
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import regex
from jinja2 import TemplateError
from tokenizers import AddedToken

from sidevocab.errors import SideVocabError, first_line
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.batch import MergedBatch
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.tokenization.tokens import Token

Message = dict[str, Any]

# These turns come from the application or the model, so control terms and tags in them are real.
_TRUSTED_ROLES = "system", "developer", "assistant"
_TEXT_KEYS = "content", "text"

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_TOOL_TAG = regex.compile(r"<(?=/?(?:tools|tool_call|tool_response)>)")
_TOOL_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Their results will be given to you. If you need no tool, answer in plain text."""
# Without this, a small model repeats its call or the results.
_AFTER_RESULTS = "Those are the results. If they are enough, tell me the answer."


def encode_chat(
    tokenizer: PackTokenizer,
    messages: Sequence[Message],
    variables: Mapping[str, Any] | None = None,
    *,
    inline_tools: bool = False,
) -> list[int]:
    """Return the ids of a chat, up to where the assistant's answer starts.

    The base's special tokens are text in every message. The active packs' control terms and the
    template's other tags, such as `<tool_call>`, are text in all but system and assistant turns.

    Args:
        tokenizer: A pack tokenizer, with the packs to use active.
        messages: The chat.
        variables: For the template, such as `tools`. No control token in them is matched.
        inline_tools: Whether to put tools, calls and results into the text of the messages, for
            a template that doesn't support them.

    Raises:
        SideVocabError: The base has no chat template, or the template can't render the messages.
    """
    if tokenizer.chat_template is None:
        raise SideVocabError(
            "This base has no chat template. Give the prompt as plain text, without --chat."
        )
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise SideVocabError("A chat is a list of messages, each a dict with a role and content.")
    return _ChatEncoder(tokenizer, variables or {}, inline_tools).encode(messages)


def _with_tools_inline(messages: Sequence[Message], tools: object) -> list[Message]:
    """Rewrite tools, calls and results as the text of system, assistant and user turns."""

    def as_json(value: object) -> str:  # Escaped, a tag in a value can't close the block.
        return _TOOL_TAG.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))

    chat: list[Message] = []
    for is_result, turns in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (as_json({"name": m.get("name"), "result": m["content"]}) for m in turns)
            blocks = "".join(f"<tool_response>{result}</tool_response>\n" for result in results)
            chat.append({"role": "user", "content": blocks + _AFTER_RESULTS})
            continue
        for turn in map(dict, turns):
            if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
                turn["content"] += CALL_START + as_json(calls) + CALL_END
            chat.append(turn)
    if tools:
        own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
        content = "\n\n".join([*own, _TOOL_INSTRUCTIONS.format(tools=as_json(tools))])
        chat.insert(0, {"role": "system", "content": content})
    return chat


class _ChatEncoder:
    """Encodes one chat with the packs that are active when it is made."""

    def __init__(
        self, tokenizer: PackTokenizer, variables: Mapping[str, Any], inline_tools: bool
    ) -> None:
        self._variables, self._inline_tools = variables, inline_tools
        self._active = tokenizer.backend_tokenizer.active
        self._tokenizer = tokenizer.with_active(self._active)
        self._base_encoder: BaseEncoder = tokenizer.backend_tokenizer.base_encoder
        # Digits come through a template's `tojson`, `trim` and `upper` unchanged.
        self._marker = f"{secrets.randbits(128):040}"

        bare = self._base_encoder.bare
        template = tokenizer.get_chat_template(
            tools=None if inline_tools else variables.get("tools")
        )
        if inline_tools:
            template += "<tools></tools><tool_call></tool_call><tool_response></tool_response>"
        self._tags = tokenizer._get_control_tokens(template)
        self._controls = {bare.token_to_id(tag): tag for tag in self._tags}
        self._controls.pop(None, None)  # The packs' tags, of which only the active ones count.
        for term_index in self._active:
            for token_id, term in term_index.added_tokens.items():
                if term.control or term.text in self._tags:
                    self._controls[token_id] = term.text
        self._any_control = _pattern(self._controls.values())
        self._any_special = _pattern(list(map(bare.id_to_token, self._base_encoder.special_ids)))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids of the chat."""
        marked = [self._mark_message(message) for message in messages]
        variables = {key: self._mark(v, self._any_control) for key, v in self._variables.items()}
        if self._inline_tools:
            marked = _with_tools_inline(marked, variables.pop("tools", None))
        try:
            rendered = self._tokenizer.apply_chat_template(
                marked, tokenize=False, **{"add_generation_prompt": True} | variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise SideVocabError(
                f"The chat template can't render these messages ({first_line(error)}). Check "
                "their roles, and whether it takes content as a text or as a list of parts."
            ) from error
        parts = rendered.split(self._marker)
        marked_at = [end - 1 for end in accumulate(map(len, parts[:-1]))]
        if not marked_at:
            return list(self._tokenizer.encode(rendered, add_special_tokens=False))
        return self._encode_with_text_at("".join(parts), marked_at)

    def _mark_message(self, message: Message) -> Message:
        is_trusted = message.get("role") in _TRUSTED_ROLES
        return {
            key: self._mark(
                value,
                self._any_special
                if is_trusted and key not in ("tool_calls", "name")
                else self._any_control,
                is_text=key in _TEXT_KEYS,
            )
            for key, value in message.items()
        }

    def _mark(self, value: Any, pattern: regex.Pattern[str], *, is_text: bool = False) -> Any:
        """Mark the matches in all strings within `value`, and partial matches at their ends."""
        if isinstance(value, Mapping):
            return {
                self._mark(key, pattern): self._mark(item, pattern, is_text=key in _TEXT_KEYS)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._mark(item, pattern, is_text=is_text) for item in value]
        if not isinstance(value, str):
            return value
        end = len(value.rstrip())  # A template may trim a text, and then join the next to it.
        matches = [*pattern.finditer(value, overlapped=True)]
        unfinished = pattern.finditer(value, endpos=end, overlapped=True, partial=True)
        # A template compares words such as a role or a type, so those must stay as they are.
        matches += [match for match in unfinished if is_text or not match[0].isalnum()]
        cuts = sorted({match.start() + 1 for match in matches if match[0]})
        spans = zip([0, *cuts], [*cuts, len(value)], strict=True)
        return self._marker.join(value[start:stop] for start, stop in spans)

    def _encode_with_text_at(self, text: str, marked_at: Sequence[int]) -> list[int]:
        """Encode `text`. A control token over one of the sorted offsets `marked_at` stays text."""
        with self._base_encoder.settings_lock:
            self._base_encoder.bare.encode_special_tokens = False
            tokens = MergedBatch([text], self._base_encoder, self._active).tokens(0)

        ids: list[int] = []
        segment: list[int] = []
        start, has_injected_control = 0, False
        for token in tokens:
            if not self._is_control(token, text):
                segment.append(token.symbol)
            elif bisect_left(marked_at, token.start) < bisect_left(marked_at, token.end):
                has_injected_control = True
            else:
                ids += self._as_text(text, start, token.start) if has_injected_control else segment
                ids.append(token.symbol)
                segment, start, has_injected_control = [], token.end, False
        return ids + (self._as_text(text, start, len(text)) if has_injected_control else segment)

    def _is_control(self, token: Token, text: str) -> bool:
        if token.symbol == self._base_encoder.unknown_id:  # It also stands for unknown characters.
            return text[token.start : token.end].strip() == self._controls.get(token.symbol)
        return token.symbol in self._controls

    def _as_text(self, text: str, start: int, end: int) -> list[int]:
        """Return the ids of a segment between two control tokens, with none inside it."""
        # Some tokenizers put a space before a whole text, so a later segment needs a dummy token.
        anchors = [f"<{self._marker}>"] if start else []
        batch = MergedBatch(["".join([*anchors, text[start:end]])], self._as_plain, self._active)
        ids = []
        for token_id in batch.ids(0)[len(anchors) :]:
            if token_id in self._controls and token_id != self._base_encoder.unknown_id:
                # A Unigram model has its special tokens in its vocabulary too.
                subwords = map(self._as_plain.bare.model.tokenize, self._controls[token_id])
                ids += [subword.id for character in subwords for subword in character]
            else:
                ids.append(token_id)
        return ids

    @cached_property
    def _as_plain(self) -> BaseEncoder:
        encoder = self._base_encoder.reading_as_text(self._tags)
        encoder.bare.add_tokens([AddedToken(f"<{self._marker}>", normalized=False)])
        return encoder


def _pattern(tokens: Collection[str]) -> regex.Pattern[str]:
    """Match any of `tokens` in any case, since the template or the normaliser may change it."""
    return regex.compile("|".join(map(regex.escape, tokens)) or "(?!)", regex.IGNORECASE)
