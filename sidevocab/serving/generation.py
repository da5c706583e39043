"""From a request to jobs that write text: prompts, limits, sampling and stop strings."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from sidevocab.batching.job import GenerationJob
from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView, start_token_id
from sidevocab.runtime.batch import encode_prompt
from sidevocab.serving.catalog import ServedModel
from sidevocab.serving.errors import ApiError
from sidevocab.serving.schema import ChatRequest, CompletionRequest, GenerationRequest
from sidevocab.tokenization.decoding import TextPiece, TextPieces

_COMPLETION_TOKENS = 16  # OpenAI's default.
_LEAST_TEMPERATURE = 1e-4  # Below it, sampling is greedy search but for overflows.


class Delta(NamedTuple):
    """New text of one choice. The last for each choice has a `finish_reason`, or an `error`."""

    choice: int
    text: str
    finish_reason: str | None = None
    error: Exception | None = None


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.has_stopped = stops, "", False

    def feed(self, text: str) -> str:
        """Take more text, and return what can be shown now."""
        text = self.held + text
        # The one that ends first counts, so that it doesn't matter how the text came in pieces.
        ends = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:
            self.held, self.has_stopped = "", True
            return text[: min(ends)[1]]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        shown = next(starts, len(text))
        self.held = text[shown:]
        return text[:shown]


class TextJob(GenerationJob):
    """Writes one choice of a reply, and sends its text on as it comes."""

    def __init__(
        self,
        choice: int,
        model: ServedModel,
        prompt: list[int],
        config: GenerationConfig,
        request: GenerationRequest,
        send: Callable[[Delta], object],
        *,
        continues_prompt: bool,
    ) -> None:
        processors = LogitsProcessorList()
        if request.presence_penalty or request.frequency_penalty:
            start = len(prompt) if continues_prompt else 1
            processors.append(
                _Penalties(start, request.presence_penalty, request.frequency_penalty)
            )
        seed = None if request.seed is None else (request.seed + choice % request.n) % 2**63
        super().__init__(prompt, model.selection, config, processors, seed)
        self._choice, self._model, self._send = choice, model, send
        after = prompt if continues_prompt else []
        self._pieces = TextPieces(model.tokenizer, after, skip_special_tokens=True)
        self._filter, self._streams, self._unsent = StopFilter(request.stop), request.stream, ""
        eos = config.eos_token_id
        self._end_ids = eos if isinstance(eos, list) else [eos]

    def append(self, token: int) -> None:
        super().append(token)
        if token not in self._end_ids:
            self._unsent += self._shown(self._pieces.append(token))
        if self._streams and self._unsent:
            self._send(Delta(self._choice, self._unsent))
            self._unsent = ""
        self.is_stopped |= self._filter.has_stopped

    def finish(self) -> None:
        text = self._unsent
        if not self.is_stopped:
            with self.keeping_errors():
                text += self._shown(self._pieces.finish()) + self._filter.held
        has_ended = self._filter.has_stopped or any(i in self._end_ids for i in self.tokens[-1:])
        self._send(Delta(self._choice, text, "stop" if has_ended else "length", self.error))

    def _shown(self, piece: TextPiece | None) -> str:
        return self._filter.feed(piece.text) if piece else ""


class _Penalties(LogitsProcessor):
    """OpenAI's penalties on the ids from position `start` on."""

    def __init__(self, start: int, presence: float, frequency: float) -> None:
        self._start, self._presence, self._frequency = start, presence, frequency

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(1, written, scores.new_ones(written.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)


def text_jobs(
    request: CompletionRequest | ChatRequest,
    model: ServedModel,
    view: ModelView,
    context: int,
    send: Callable[[Delta], object],
) -> list[TextJob]:
    """Return a job for each choice of each prompt.

    Args:
        request: What the client asked for.
        model: The model that it named.
        view: The base.
        context: The most tokens in a prompt and its reply.
        send: Is given the text, on the model's thread.

    Raises:
        ApiError: A prompt can't be encoded, or is too long.
    """
    if isinstance(request, ChatRequest):
        prompts = [_encode_chat(request, model)]
        wanted, default = request.max_completion_tokens or request.max_tokens, context
    else:
        prompts = [_encode(prompt, model, view) for prompt in request.prompt]
        wanted, default = request.max_tokens, _COMPLETION_TOKENS
    shared, jobs = _config(request, view), list[TextJob]()
    for prompt in prompts:
        room = context - len(prompt) if view.is_causal else context - 1
        if len(prompt) > context or (wanted or 1) > room:
            raise ApiError(
                400,
                f"The prompt's {len(prompt):,} tokens and {wanted or 1:,} new ones exceed the "
                f"context of {context:,}. Shorten the prompt, or lower max_tokens.",
                "context_length_exceeded",
            )
        for _ in range(request.n):
            config = copy.copy(shared)
            config.max_new_tokens = wanted or min(default, room)
            arguments = len(jobs), model, prompt, config, request, send
            jobs.append(TextJob(*arguments, continues_prompt=view.is_causal))
    return jobs


def _encode(prompt: str | list[int], model: ServedModel, view: ModelView) -> list[int]:
    if isinstance(prompt, str):
        return encode_prompt(model.tokenizer, prompt)
    _check_base_ids(prompt, view, "prompt")
    return prompt


def _encode_chat(request: ChatRequest, model: ServedModel) -> list[int]:
    if model.tokenizer.chat_template is None:
        raise ApiError(400, "This base has no chat template. Use /v1/completions.", param="model")
    messages = [
        {"role": message.role.replace("developer", "system"), "content": message.content}
        for message in request.messages
    ]
    try:
        return encode_prompt(model.tokenizer, messages)
    except SideVocabError as error:
        raise ApiError(400, str(error), param="messages") from error


def _check_base_ids(ids: Sequence[int], view: ModelView, param: str) -> None:
    """A pack's ids depend on what else was loaded, so a client can't know them."""
    if max(ids, default=0) >= view.token_count:
        message = f"Token ids must be the base's, which are below {view.token_count}."
        raise ApiError(400, message, param=param)


def _config(request: GenerationRequest, view: ModelView) -> GenerationConfig:
    """Return the model's own settings, with the request's way of choosing tokens."""
    _check_base_ids(list(request.logit_bias), view, "logit_bias")
    config, _ = view.model._prepare_generation_config(None)
    config.num_beams = config.num_return_sequences = 1
    config.return_dict_in_generate, config.max_length = False, None
    config.do_sample = request.temperature >= _LEAST_TEMPERATURE
    if config.do_sample:
        config.temperature, config.top_p = request.temperature, request.top_p
        config.top_k, config.min_p = max(request.top_k, 0), request.min_p or None
    config.repetition_penalty = request.repetition_penalty or config.repetition_penalty
    if request.logit_bias:
        config.sequence_bias = {(token,): bias for token, bias in request.logit_bias.items()}
    if config.pad_token_id is None:
        config.pad_token_id = start_token_id(view.tokenizer)
    return config
