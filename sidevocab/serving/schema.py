"""The bodies of requests. A field that would change the answer is either obeyed or refused."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CHOICES = 16
MAX_MESSAGES = 512
MAX_TEXTS = 2048


def _as_list(value: Any) -> Any:
    """Put a single text, or a single list of ids, in a list."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids or isinstance(value, str) else value


def _as_texts(value: Any) -> Any:
    value = _as_list(value)
    if isinstance(value, list) and any(isinstance(item, list) for item in value):
        raise ValueError(
            "send text, since token ids may be another tokenizer's. In LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return value


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _only(*allowed: object) -> AfterValidator:
    def check(value: object) -> object:
        if not any(type(value) is type(other) and value == other for other in allowed):
            raise ValueError("this server doesn't support it")
        return value

    return AfterValidator(check)


_Text = Annotated[str, Field(min_length=0)]  # A constraint makes pydantic refuse lone surrogates.
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Id = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Unsupported = Annotated[Any, _only(False, 0, "", [], {}, "none")]


class _Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        """Clients send null for a field that they leave at its default."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationRequest(_Body):
    """What completions and chats have in common, with vLLM's extensions to OpenAI's fields."""

    model: _Text
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_Id, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: Annotated[Any, _only(False)] = False
    min_tokens: _Unsupported = False
    ignore_eos: _Unsupported = False
    stop_token_ids: _Unsupported = False
    bad_words: _Unsupported = False
    structured_outputs: _Unsupported = False
    guided_json: _Unsupported = False
    guided_regex: _Unsupported = False
    guided_choice: _Unsupported = False
    guided_grammar: _Unsupported = False


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        list[_Text | Annotated[list[_Id], Field(min_length=1)]], BeforeValidator(_as_list)
    ] = Field(min_length=1, max_length=MAX_TEXTS)
    echo: _Unsupported = False
    suffix: _Unsupported = False
    best_of: Annotated[int, _only(1)] = 1


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Text, BeforeValidator(_joined_parts)] = ""
    tool_calls: _Unsupported = False


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: _Unsupported = False
    functions: _Unsupported = False
    chat_template_kwargs: _Unsupported = False
    response_format: Annotated[Any, _only({"type": "text"})] = None


class EmbeddingRequest(_Body):
    model: _Text
    input: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_texts)] = Field(
        min_length=1, max_length=MAX_TEXTS
    )
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Unsupported = False
