"""From a completion or a chat to jobs, and from each job's ids to its text, up to a stop string."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from transformers import GenerationConfig

from sidevocab.generation.batching import GenerationJob
from sidevocab.generation.healing import TokenHealing
from sidevocab.generation.logits_processors import build_processors
from sidevocab.generation.prompts import ReplyDecoder, encode_prompt
from sidevocab.model.architectures import start_token_id
from sidevocab.pack.registry import PackRegistry
from sidevocab.serving.chats import TOKEN_MARK, Chat, Parts, with_marks
from sidevocab.serving.engine import ServedModel
from sidevocab.serving.processors import Grammar, Scored, Scorer, penalties
from sidevocab.serving.rules import ApiError
from sidevocab.serving.schema import ChatRequest, CompletionRequest
from sidevocab.tokenization.decoding import TextPiece

_COMPLETION_TOKENS = 16  # OpenAI's default.
_MIN_TEMPERATURE = 1e-4  # Lower ones mean greedy search, since they could overflow.


@dataclass
class Delta:
    """A chunk of one choice. The last for each choice has a `finish_reason`, or an `error`."""

    choice: int
    parts: Parts = field(default_factory=Parts)
    logprobs: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None


class Completion:
    """A request for text, checked and encoded for one model.

    Args:
        request: What the client asked for.
        model: The model that it named.
        registry: The base and its packs.
        context: The most tokens in a prompt and its reply.

    Attributes:
        chat: The request's prompt, grammar and parser, if it is a chat.

    Raises:
        ApiError: A prompt can't be encoded, or the model can't do what is asked.
    """

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        model: ServedModel,
        registry: PackRegistry,
        context: int,
    ) -> None:
        self.request, self.model = request, model
        self._registry, self._view, self._context = registry, registry.view, context
        self.chat: Chat | None = None
        if isinstance(request, ChatRequest):
            self.chat = Chat(request, model, self._view.model.config)
            self._prompts: list[tuple[list[int], str | None]] = [(self.chat.prompt, "")]
            self._grammar, self._echoes = self.chat.grammar, False
            self._max_tokens = request.max_completion_tokens or request.max_tokens
        else:
            self._prompts = list(map(self._encode, request.prompt))
            schema = request.response_format.wanted
            self._grammar = None if schema is None else Grammar(model, schema)
            self._max_tokens, self._echoes = request.max_tokens, request.echo
        if self._echoes and request.alternatives is not None:
            self._check_scorable()
        self._check_base_ids(list(request.logit_bias), "logit_bias")

    def jobs(self, send: Callable[[Delta], object]) -> list["TextJob"]:
        """Return a job for each choice of each prompt. They call `send` on the model's thread.

        Raises:
            ApiError: A prompt and its reply would exceed the context.
        """
        request, config, jobs = self.request, self._config(), list[TextJob]()
        penalty = request.repetition_penalty or config.repetition_penalty or 1.0
        config.repetition_penalty = 1.0  # `penalties` applies it, after the logprobs are taken.
        for prompt, given in self._prompts:
            text = self.model.tokenizer.decode(prompt) if given is None else given
            config.max_new_tokens = self._new_tokens(len(prompt))
            healing = None
            # Token healing would override a bias or a grammar, and a prompt of ids is left as is.
            if config.max_new_tokens and not (given is None or request.logit_bias or self._grammar):
                healing = TokenHealing.of(self._registry, self.model.selection, prompt, config)
            after = prompt if self._view.is_causal else []
            for index in range(request.n):
                first = Delta(len(jobs), Parts(text if self._echoes else ""))
                job = TextJob(self, prompt, after, copy.copy(config), first, send)
                job.healing = healing
                job.seed = None if request.seed is None else (request.seed + index) % 2**63
                if request.alternatives is not None:
                    self._add_scorer(job, request.alternatives, text)
                job.processors += penalties(request, penalty)
                job.processors += [self._grammar.processor()] if self._grammar else []
                jobs.append(job)
        return jobs

    def _encode(self, prompt: str | list[int]) -> tuple[list[int], str | None]:
        """Return a prompt's ids, and its text if it was given as text."""
        if isinstance(prompt, str):
            return encode_prompt(self.model.tokenizer, prompt), prompt
        self._check_base_ids(prompt, "prompt")
        return prompt, None

    def _config(self) -> GenerationConfig:
        """Return the model's own settings, with the request's sampling parameters."""
        request = self.request
        config, _ = self._view.model._prepare_generation_config(None)
        config.num_beams = config.num_return_sequences = 1
        config.return_dict_in_generate, config.max_length = False, None
        config.do_sample = request.temperature >= _MIN_TEMPERATURE
        if config.do_sample:
            config.temperature, config.top_p = request.temperature, request.top_p
            config.top_k, config.min_p = max(request.top_k, 0), request.min_p or None
        config.eos_token_id = self.model.end_ids or None
        if config.pad_token_id is None:
            config.pad_token_id = start_token_id(self._view.tokenizer)
        return config

    def _new_tokens(self, length: int) -> int:
        """Return how many tokens may follow a prompt of this length."""
        room = self._context - (length if self._view.is_causal else 1)
        needed = 1 if self._max_tokens is None else self._max_tokens
        if length > self._context or needed > room:
            raise ApiError(
                400,
                f"The prompt's {length:,} tokens and {needed:,} new ones exceed the context of "
                f"{self._context:,}. Shorten the prompt, or lower max_tokens.",
                "context_length_exceeded",
            )
        if self._max_tokens is not None:
            return self._max_tokens
        return room if self.chat else min(_COMPLETION_TOKENS, room)

    def _add_scorer(self, job: "TextJob", alternatives: int, text: str) -> None:
        job.scorer = scorer = Scorer(self.model, alternatives, job.prompt, text, job.healing)
        job.processors.append(scorer)
        if self._echoes:
            of_packs = build_processors(self._registry, job.config, [job.selection])
            job.score_prompt = partial(scorer.read, of_packs)

    def _check_scorable(self) -> None:
        packs = self.model.selection.packs.values()
        if not self._view.is_causal or any(pack.options.read_only for pack in packs):
            raise ApiError(
                400,
                "An encoder-decoder or a read-only pack doesn't predict its prompt's tokens. Leave "
                "out echo or logprobs.",
                param="echo",
            )

    def _check_base_ids(self, ids: Sequence[int], param: str) -> None:
        """A pack's ids depend on what else was loaded, so a client can't know them."""
        if max(ids, default=0) >= self._view.token_count:
            message = f"Token ids must be the base's, which are below {self._view.token_count}."
            raise ApiError(400, message, param=param)


class TextJob(GenerationJob):
    """Generates one choice. Its text goes through the stop filter, then any parser, and is sent.

    A control token appears in the text as its name and `TOKEN_MARK`, so that stop strings and
    the parser can match it. What is sent has no marks and no hidden tokens.

    Args:
        completion: The request.
        prompt: The prompt's ids.
        after: The context for decoding: the prompt, or nothing for an encoder-decoder.
        config: The job's own copy. With `max_new_tokens` of 0, it only prefills the prompt.
        first: The first delta, with the choice's index and any echoed prompt.
        send: Called with each `Delta`, on the model's thread.

    Attributes:
        scorer: One of its logits processors, if logprobs are asked for.
    """

    def __init__(
        self,
        completion: Completion,
        prompt: list[int],
        after: list[int],
        config: GenerationConfig,
        first: Delta,
        send: Callable[[Delta], object],
    ) -> None:
        model, chat, stops = completion.model, completion.chat, completion.request.stop
        super().__init__(prompt, model.selection, config)
        self.scorer: Scorer | None = None
        self._only_prefills = not config.max_new_tokens
        config.max_new_tokens = config.max_new_tokens or 1
        self._model, self._after, self._unsent, self._send = model, after, first, send
        self._streams, self._scores_the_end = completion.request.stream, chat is None
        self._parser = chat.parser() if chat else None
        self._tags = chat.tags if chat and self._parser else {}
        self._names = model.hidden_tokens | self._tags
        self._filter = StopFilter([*stops, *with_marks(stops, self._names.values())])
        self._hidden: set[str] = set()
        self._has_called = False

    @cached_property
    def _decoder(self) -> ReplyDecoder:
        """It is made at the first token, once the prompt is healed."""
        return ReplyDecoder(self._model.tokenizer, self._after, self.healed, self._model.end_ids)

    def append(self, token: int) -> None:
        if self._only_prefills:
            return
        super().append(token)
        is_end = token in self._model.end_ids
        if self.scorer and (self._scores_the_end or not is_end):
            self.scorer.append(token, self.healed)
        text = _text_of(self._decoder.append(token))
        if name := self._names.get(token):
            is_hidden = token in self._model.hidden_tokens
            self._take(self._filter.feed(text if is_hidden else text.removesuffix(name)))
            self._take_control(name + TOKEN_MARK, is_hidden=is_hidden, is_end=is_end)
        else:
            self._take(self._filter.feed(text))
        if self._streams and self._unsent.parts:
            self._send_delta()
        self.is_stopped |= self._has_ended()

    def finish(self) -> None:
        super().finish()
        with self.keeping_errors():
            rest = "" if self.is_stopped else self._filter.feed(_text_of(self._decoder.finish()))
            self._take(rest + self._filter.flush(), is_last=True)
        has_ended = self._has_ended() or any(i in self._model.end_ids for i in self.tokens[-1:])
        reason = "tool_calls" if self._has_called else "stop"
        self._unsent.finish_reason = reason if has_ended else "length"
        self._unsent.error = self.error
        self._send_delta()

    def _has_ended(self) -> bool:
        return self._filter.has_stopped or bool(self._parser and self._parser.is_done)

    def _take_control(self, marked: str, *, is_hidden: bool, is_end: bool) -> None:
        """Only a stop string that holds all of a control token can match it."""
        if self._filter.has_stopped:
            return
        if is_hidden:
            self._hidden.add(marked)
        if any(marked in stop for stop in self._filter.stops):
            self._take(self._filter.feed(marked))
            if is_end and self._filter.has_stopped:  # It may close a tool call.
                self._take(marked)
        else:
            self._take(self._filter.flush() + marked)

    def _take(self, text: str, *, is_last: bool = False) -> None:
        if self._parser:
            parts = self._parser.feed(
                self._without_hidden(text, kept=self._tags.values()), is_last=is_last
            )
        else:
            parts = Parts(text)
        parts.content, parts.reasoning = map(self._unmarked, (parts.content, parts.reasoning))
        self._has_called |= bool(parts.calls)
        self._unsent.parts.extend(parts)

    def _without_hidden(self, text: str, kept: Collection[str] = ()) -> str:
        for marked in self._hidden:
            if marked[:-1] not in kept:
                text = text.replace(marked, "")
        return text

    def _unmarked(self, text: str) -> str:
        return self._without_hidden(text).replace(TOKEN_MARK, "")

    def _send_delta(self) -> None:
        delta, self._unsent = self._unsent, Delta(self._unsent.choice)
        if self.scorer:
            delta.logprobs, self.scorer.scored = self.scorer.scored, []
        self._send(delta)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.has_stopped = stops, "", False

    def feed(self, text: str) -> str:
        """Add text, and return what can be sent now."""
        text = self.held + text
        # The stop string that ends first wins, so the result doesn't depend on the chunking.
        ends = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if ends:
            self.held, self.has_stopped = "", True
            return text[: min(ends)[1]]
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self.stops))
        shown = next(starts, len(text))
        self.held = text[shown:]
        return text[:shown]

    def flush(self) -> str:
        """Return what was held back."""
        text, self.held = self.held, ""
        return text


def _text_of(piece: TextPiece | None) -> str:
    """Return the text without `TOKEN_MARK`, so that generated text can't forge a control token."""
    return piece.text.replace(TOKEN_MARK, "") if piece else ""
