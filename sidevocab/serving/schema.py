"""The bodies of requests. A field that would change the answer is either obeyed or refused."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    model_validator,
)

from sidevocab.serving.rules import ApiError

_MAX_CHOICES = 16
_MAX_MESSAGES = 512
_MAX_TEXTS = 2048
_MAX_TOOLS = 128
_MAX_LOGPROBS = 20

# Fields that don't affect the reply: the caller's identity, billing, caching and priority.
_WITHOUT_EFFECT = frozenset(
    "cache_prompt cache_salt metadata prediction priority prompt_cache_key prompt_cache_retention "
    "request_id safety_identifier service_tier store user".split()
)
# Fields of other servers, each with the value that asks for what this one does anyway.
_ONLY_VALUES = {
    **dict.fromkeys(["add_generation_prompt", "skip_special_tokens"], True),
    **dict.fromkeys(["continue_final_message", "ignore_eos", "use_beam_search"], False),
    **dict.fromkeys(["echo", "include_stop_str_in_output"], False),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], 1),
    "min_tokens": 0,
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
}
# With these, other servers take media in a message, or continue it.
_OTHER_MESSAGE_FIELDS = "audio", "images", "partial", "prefix"


def _as_list(value: object) -> object:
    """Put a single text, or a single list of ids, in a list."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids or isinstance(value, str) else value


def _as_texts(value: object) -> object:
    value = _as_list(value)
    if isinstance(value, list) and any(isinstance(item, list) for item in value):
        raise ValueError(
            "send text, since token ids may be another tokenizer's. In LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return value


def _joined_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _encodable(value: object) -> object:
    """Refuse lone surrogates, NaN and infinity, anywhere within `value`."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _parsed(arguments: object) -> object:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("a tool call's arguments must be a JSON object") from None


_Text = Annotated[str, Field(min_length=0)]  # A constraint makes pydantic refuse lone surrogates.
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Id = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
_Object = Annotated[dict[str, JsonValue], AfterValidator(_encodable)]


class _Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        """Clients send null for a field that they leave at its default."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class _Request(_Body):
    model_config = ConfigDict(extra="allow")

    model: _Text

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _WITHOUT_EFFECT and value not in ("", [], {}, _ONLY_VALUES.get(name)):
                message = f"This server doesn't support {name!a:.80}. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", ascii(name)[1:-1][:80])
        return self


class StreamOptions(_Body):
    include_usage: bool = False


class JsonSchema(_Body):
    model_config = ConfigDict(extra="forbid")  # A schema that isn't under "schema" would be lost.

    name: _Text = ""
    description: _Text = ""
    strict: bool = False
    schema_: _Object = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Body):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The JSON schema of the reply, unless that is free text."""
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(_Request):
    """What completions and chats have in common, with vLLM's extensions to OpenAI's fields."""

    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_Id, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[
        list[_Text | Annotated[list[_Id], Field(min_length=1)]], BeforeValidator(_as_list)
    ] = Field(min_length=1, max_length=_MAX_TEXTS)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: StrictBool | Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] = False
    echo: bool = False

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens may be 0 only with echo.", param="max_tokens")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each step, or None for no logprobs."""
        return None if self.logprobs is False else int(self.logprobs)


class Function(_Body):
    name: _Name
    description: _Text = ""
    parameters: _Object = Field({"type": "object", "properties": {}})
    strict: bool = False


class Tool(_Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(_Body):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1)


class ToolSubset(_Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Calls(NamedTuple):
    """The tools that a reply may call, whether it must, and whether more than once."""

    functions: Sequence[Function] = ()
    is_required: bool = False
    is_parallel: bool = True


class FunctionCall(_Body):
    name: _Text
    arguments: Annotated[_Object, BeforeValidator(_parsed)] = Field({})


class ToolCall(_Body):
    id: _Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(_Body):
    model_config = ConfigDict(extra="allow")  # Clients send back whatever a reply had.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Text, BeforeValidator(_joined_parts)] = ""
    name: _Text = ""
    reasoning_content: _Text = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], max_length=_MAX_TOOLS)
    tool_call_id: _Text = ""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        others = self.model_extra or {}
        if others.get("function_call") or (self.tool_calls and self.role != "assistant"):
            raise ValueError("calls belong in the tool_calls of an assistant's message")
        if name := next(filter(others.get, _OTHER_MESSAGE_FIELDS), None):
            raise ValueError(f"this server doesn't support a message's {name}")
        others.clear()
        return self


class ChatRequest(GenerationRequest):
    """The body of `/v1/chat/completions`."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_LOGPROBS)
    tools: list[Tool] = Field([], max_length=_MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: _Object = Field({})

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each step, or None for no logprobs."""
        return self.top_logprobs if self.logprobs else None

    def calls(self) -> Calls:
        """Return what `tools` and `tool_choice` allow, or raise if they disagree."""
        offered = {tool.function.name: tool.function for tool in self.tools}
        if len(offered) < len(self.tools):
            raise ApiError(400, "Two tools have one name.", param="tools")
        choice, is_parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, Tool):
            chosen, mode, is_parallel = [choice], "required", False
        elif isinstance(choice, ToolSubset):
            chosen, mode = choice.allowed_tools.tools, choice.allowed_tools.mode
        else:
            chosen, mode = [] if choice == "none" else self.tools, choice
        names = dict.fromkeys(tool.function.name for tool in chosen)
        if names.keys() - offered.keys() or (mode == "required" and not names):
            raise ApiError(
                400, "tool_choice asks for a tool that isn't in tools.", param="tool_choice"
            )
        return Calls([offered[name] for name in names], mode == "required", is_parallel)


class EmbeddingRequest(_Request):
    """The body of `/v1/embeddings`."""

    input: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_texts)] = Field(
        min_length=1, max_length=_MAX_TEXTS
    )
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
