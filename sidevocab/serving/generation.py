"""From a request to jobs that write text: prompts, limits and the way of choosing tokens."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from sidevocab.generation.prompts import encode_prompt
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.pack.logits_processors import build_processors
from sidevocab.pack.registry import PackRegistry
from sidevocab.serving.catalog import ServedModel
from sidevocab.serving.chats import Chat
from sidevocab.serving.errors import ApiError
from sidevocab.serving.grammar import Grammar
from sidevocab.serving.jobs import Delta, TextJob
from sidevocab.serving.logprobs import Scorer
from sidevocab.serving.schema import ChatRequest, CompletionRequest, GenerationRequest

_COMPLETION_TOKENS = 16  # OpenAI's default.
_LEAST_TEMPERATURE = 1e-4  # Below it, sampling is greedy search but for overflows.


def text_jobs(
    request: CompletionRequest | ChatRequest,
    model: ServedModel,
    registry: PackRegistry,
    context: int,
    send: Callable[[Delta], object],
) -> list[TextJob]:
    """Return a job for each choice of each prompt.

    Args:
        request: What the client asked for.
        model: The model that it named.
        registry: The base and its packs.
        context: The most tokens in a prompt and its reply.
        send: Is given the text, on the model's thread.

    Raises:
        ApiError: A prompt can't be encoded or is too long, or the model can't do what is asked.
    """
    view, schema, count = registry.view, request.response_format.wanted, request.alternatives
    if isinstance(request, ChatRequest):
        chat = Chat(request, model, view.model.config)
        prompts, grammar, echo = [(chat.prompt, "")], chat.grammar, False
        wanted, default = request.max_completion_tokens or request.max_tokens, context
    else:
        prompts = [_encode(prompt, model, view) for prompt in request.prompt]
        chat, grammar = None, None if schema is None else Grammar(model, schema)
        wanted, default, echo = request.max_tokens, _COMPLETION_TOKENS, request.echo
    if scores_prompt := echo and count is not None:
        _check_scorable(model, view)
    shared, jobs = _config(request, model, view), list[TextJob]()
    penalty = request.repetition_penalty or shared.repetition_penalty or 1.0
    shared.repetition_penalty = 1.0  # `_adjustments` applies it, after the logprobs are taken.

    for prompt, text in prompts:
        shared.max_new_tokens = _new_tokens(len(prompt), wanted, default, context, view)
        after = prompt if view.is_causal else []
        for index in range(request.n):
            scorer = None if count is None else Scorer(model, count, prompt, text)
            job = TextJob(
                *(len(jobs), model, prompt, copy.copy(shared), send),
                after=after,
                stops=request.stop,
                streams=request.stream,
                chat=chat,
                scorer=scorer,
                echo=text if echo else "",
            )
            job.seed = None if request.seed is None else (request.seed + index) % 2**63
            job.processors += [scorer] if scorer else []
            job.processors += _adjustments(request, penalty, len(after) or 1)
            job.processors += [grammar.processor()] if grammar else []
            if scorer and scores_prompt:
                backend = model.tokenizer.backend_tokenizer
                pointer = build_processors([model.selection], registry.router, backend, shared)
                job.score_prompt = partial(scorer.read, pointer)
            jobs.append(job)
    return jobs


def _encode(prompt: str | list[int], model: ServedModel, view: ModelView) -> tuple[list[int], str]:
    """Return a prompt's ids and its text."""
    if isinstance(prompt, str):
        return encode_prompt(model.tokenizer, prompt), prompt
    _check_base_ids(prompt, view, "prompt")
    return prompt, model.tokenizer.decode(prompt)


def _new_tokens(
    length: int, wanted: int | None, default: int, context: int, view: ModelView
) -> int:
    """Return how many tokens may follow a prompt of this length."""
    room, needed = context - (length if view.is_causal else 1), 1 if wanted is None else wanted
    if length > context or needed > room:
        raise ApiError(
            400,
            f"The prompt's {length:,} tokens and {needed:,} new ones exceed the context of "
            f"{context:,}. Shorten the prompt, or lower max_tokens.",
            "context_length_exceeded",
        )
    return min(default, room) if wanted is None else wanted


def _check_scorable(model: ServedModel, view: ModelView) -> None:
    packs = model.selection.packs.values()
    if not view.is_causal or any(pack.options.read_only for pack in packs):
        raise ApiError(
            400,
            "An encoder-decoder or a read-only pack doesn't predict its prompt's tokens. Leave "
            "out echo or logprobs.",
            param="echo",
        )


def _check_base_ids(ids: Sequence[int], view: ModelView, param: str) -> None:
    """A pack's ids depend on what else was loaded, so a client can't know them."""
    if max(ids, default=0) >= view.token_count:
        message = f"Token ids must be the base's, which are below {view.token_count}."
        raise ApiError(400, message, param=param)


def _config(request: GenerationRequest, model: ServedModel, view: ModelView) -> GenerationConfig:
    """Return the model's own settings, with the request's way of sampling."""
    _check_base_ids(list(request.logit_bias), view, "logit_bias")
    config, _ = view.model._prepare_generation_config(None)
    config.num_beams = config.num_return_sequences = 1
    config.return_dict_in_generate, config.max_length = False, None
    config.do_sample = request.temperature >= _LEAST_TEMPERATURE
    if config.do_sample:
        config.temperature, config.top_p = request.temperature, request.top_p
        config.top_k, config.min_p = max(request.top_k, 0), request.min_p or None
    config.eos_token_id = model.end_ids or None
    if config.pad_token_id is None:
        config.pad_token_id = start_token_id(view.tokenizer)
    return config


def _adjustments(
    request: GenerationRequest, repetition_penalty: float, start: int
) -> Iterator[LogitsProcessor]:
    """Yield the request's biases and penalties, for a reply that begins at position `start`."""
    if request.logit_bias:
        yield SequenceBiasLogitsProcessor({(i,): bias for i, bias in request.logit_bias.items()})
    if repetition_penalty != 1:
        yield RepetitionPenaltyLogitsProcessor(repetition_penalty)
    if request.presence_penalty or request.frequency_penalty:
        yield _Penalties(start, request.presence_penalty, request.frequency_penalty)


class _Penalties(LogitsProcessor):
    """OpenAI's penalties on the ids from position `start` on."""

    def __init__(self, start: int, presence: float, frequency: float) -> None:
        self._start, self._presence, self._frequency = start, presence, frequency

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(1, written, scores.new_ones(written.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)
