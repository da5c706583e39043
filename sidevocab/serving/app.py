"""The routes of the HTTP API, and their responses in OpenAI's format."""

import asyncio
import base64
import logging
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from torch import Tensor

from sidevocab.generation.batching import Job, OneAtATime, worker_for
from sidevocab.pack import Pack
from sidevocab.serving.completions import Completion, Delta, TextJob
from sidevocab.serving.embeddings import Embedder, EmbeddingJob, default_prompt
from sidevocab.serving.engine import Catalog, Scheduler, in_passing_thread
from sidevocab.serving.processors import Scored
from sidevocab.serving.rules import (
    ApiError,
    PackSources,
    ServerConfig,
    check_may_change,
    hiding_paths,
    naming_pack,
)
from sidevocab.serving.schema import ChatRequest, CompletionRequest, EmbeddingRequest
from sidevocab.serving.transport import HEALTH, Gate, error_response, event
from sidevocab.wrapper import SideVocab

logger = logging.getLogger(__name__)


def create_app(
    vocab: SideVocab, sources: Sequence[str], config: ServerConfig, checkpoint: str | None = None
) -> FastAPI:
    """Return the app that serves a wrapped model.

    Args:
        vocab: A base with no packs, or a loaded checkpoint.
        sources: The folders or Hub ids of the packs to load onto a base.
        config: The server's settings.
        checkpoint: The model name of a checkpoint, which is served alone.

    Raises:
        SideVocabError: A pack can't be loaded, or two have one name.
    """
    api = _Api(vocab, sources, config, checkpoint)
    app = FastAPI(lifespan=api.lifespan, openapi_url=None)
    app.add_middleware(Gate, config)
    if config.origins:  # Outside `Gate`, since a browser's preflight carries no key.
        app.add_middleware(CORSMiddleware, config.origins, allow_methods=["*"], allow_headers=["*"])
    for kind in ApiError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(kind, _answer_error)
    for method, path, route in [
        ("GET", HEALTH, api.health),
        ("GET", "/v1/models", api.list_models),
        ("GET", "/v1/models/{name}", api.get_model),
        ("PUT", "/v1/models/{name}", api.load_model),
        ("DELETE", "/v1/models/{name}", api.unload_model),
        ("POST", "/v1/completions", api.complete),
        ("POST", "/v1/chat/completions", api.chat),
        ("POST", "/v1/embeddings", api.embed),
    ]:
        app.add_api_route(path, route, methods=[method])  # type: ignore[arg-type]
    return app


class _Api:
    """The handlers. They run on the event loop, and leave all slow work to threads."""

    def __init__(
        self, vocab: SideVocab, sources: Sequence[str], config: ServerConfig, checkpoint: str | None
    ) -> None:
        self._config, self._view, self._checkpoint = config, vocab.registry.view, checkpoint
        self._registry = vocab.registry
        self._view.check_is_a_text_model()
        self._is_generative = self._view.is_autoregressive
        limits = [config.max_context, self._view.context_length]
        if not self._is_generative:  # An encoder may have positions that no text can use.
            limits += [
                vocab.tokenizer.model_max_length,
                getattr(vocab.encoder, "max_seq_length", 0),
            ]
        self._context = min(filter(None, limits))
        worker = (
            worker_for(vocab.registry, self._context) if self._is_generative else Embedder(vocab)
        )
        max_batch = config.max_batch
        if isinstance(worker, OneAtATime):
            max_batch = 1
            logger.warning("This base, at this --max-context, answers one request at a time.")
        self._prefix = default_prompt(vocab)
        self._scheduler = Scheduler(worker, max_batch, config.max_batch + config.max_queue)
        self._catalog = Catalog(vocab, config, self._scheduler, checkpoint)
        self._sources = PackSources(sources, config.pack_dir)
        for name, source in self._sources.given.items():
            pack = Pack.from_pretrained(source)
            with naming_pack(name):
                self._catalog.put(name, pack)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._scheduler.start()
        try:
            yield
        finally:
            await asyncio.to_thread(self._scheduler.stop)

    async def health(self) -> Response:
        self._scheduler.check_running()
        return JSONResponse({"status": "ok", **self._scheduler.load})

    async def list_models(self) -> Response:
        cards = [model.card for model in self._catalog.models.values()]
        return JSONResponse({"object": "list", "data": cards})

    async def get_model(self, name: str) -> Response:
        return JSONResponse(self._catalog.get(name).card)

    async def load_model(self, name: str) -> Response:
        self._check_may_change()
        source = self._sources.find(name)
        with hiding_paths(name):
            pack = await asyncio.wrap_future(in_passing_thread(Pack.from_pretrained, source))
            model = await asyncio.wrap_future(self._scheduler.call(self._catalog.put, name, pack))
        return JSONResponse(model.card)

    async def unload_model(self, name: str) -> Response:
        self._check_may_change()
        await asyncio.wrap_future(self._scheduler.call(self._catalog.remove, name))
        return JSONResponse({"id": name, "object": "model", "deleted": True})

    async def complete(self, body: CompletionRequest) -> Response:
        return await self._generate(body, len(body.prompt))

    async def chat(self, body: ChatRequest) -> Response:
        return await self._generate(body, 1)

    async def embed(self, body: EmbeddingRequest, request: Request) -> Response:
        model = self._catalog.get(body.model)
        if self._is_generative:
            raise ApiError(400, "This base generates text, and has no embeddings.", param="model")
        self._scheduler.check_room(1)
        finished = asyncio.Event()
        on_finish = partial(asyncio.get_running_loop().call_soon_threadsafe, finished.set)
        kept = body.truncate_prompt_tokens or 0
        context = min(kept, self._context) if kept > 0 else self._context
        truncate = self._config.truncate or bool(kept)
        arguments = model, body.input, self._prefix, context, truncate, on_finish
        job = await asyncio.to_thread(EmbeddingJob, *arguments)
        self._scheduler.submit([job])
        async with _stopping_on_disconnect([job], request.receive):
            await finished.wait()
        if job.error:
            raise ApiError.of(job.error)
        return await asyncio.to_thread(_embedding_response, job, body.encoding_format)

    async def _generate(self, body: CompletionRequest | ChatRequest, prompts: int) -> Response:
        model = self._catalog.get(body.model)
        if not self._is_generative:
            raise ApiError(400, "This base is an encoder. Use /v1/embeddings.", param="model")
        self._scheduler.check_room(prompts * body.n)  # Before the work of encoding them.
        deltas = asyncio.Queue[Delta]()
        loop = asyncio.get_running_loop()

        def send(delta: Delta) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

        jobs = await asyncio.to_thread(
            lambda: Completion(body, model, self._registry, self._context).jobs(send)
        )
        self._scheduler.submit(jobs)
        return _TextResponse(body, jobs, deltas)

    def _check_may_change(self) -> None:
        self._scheduler.check_running()
        check_may_change(bool(self._config.api_key))
        if self._checkpoint:
            raise ApiError(400, "This server runs a checkpoint, whose packs can't be changed.")


class _TextResponse(Response):
    """The response to a completion or a chat: one JSON object, or a stream of events.

    Args:
        request: What the client asked for.
        jobs: A submitted job for each choice.
        deltas: Where the jobs put their text.
    """

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        jobs: Sequence[TextJob],
        deltas: asyncio.Queue[Delta],
    ) -> None:
        super().__init__()
        self._request, self._jobs, self._deltas = request, jobs, deltas
        self._is_chat = isinstance(request, ChatRequest)
        self._call_counts: dict[int, int] = {}  # For each choice that has begun.
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _stopping_on_disconnect(self._jobs, receive):
            if self._request.stream:
                headers = {"Cache-Control": "no-cache"}
                events = StreamingResponse(self._events(), 200, headers, "text/event-stream")
                await events.stream_response(send)
            else:
                await (await self._json_response())(scope, receive, send)

    async def _json_response(self) -> Response:
        try:  # Without streaming, each job sends a single delta.
            deltas = [delta async for delta in self._each_delta()]
        except ApiError as error:
            return error_response(error)
        choices = list(map(self._choice, sorted(deltas, key=lambda delta: delta.choice)))
        return JSONResponse(self._header | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for delta in self._each_delta():
                yield event(self._header | {"choices": [self._choice(delta)]})
            if self._request.stream_options.include_usage:
                yield event(self._header | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield event(error.body)
        yield "data: [DONE]\n\n"

    async def _each_delta(self) -> AsyncIterator[Delta]:
        unfinished = len(self._jobs)
        while unfinished:
            delta = await self._deltas.get()
            if delta.error:
                raise ApiError.of(delta.error)
            unfinished -= delta.finish_reason is not None
            yield delta

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "index": delta.choice,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if self._request.alternatives is not None:
            formatted = _chat_logprobs if self._is_chat else _completion_logprobs
            choice["logprobs"] = formatted(delta.logprobs)
        if not self._is_chat:
            return choice | {"text": delta.parts.content}
        return choice | {"delta" if self._request.stream else "message": self._message(delta)}

    def _message(self, delta: Delta) -> dict[str, Any]:
        parts, counts = delta.parts, self._call_counts
        message: dict[str, Any] = {} if delta.choice in counts else {"role": "assistant"}
        message["content"] = parts.content or (None if parts.calls else "")
        if parts.reasoning:  # Clients look for it under one name or the other.
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        first = counts.get(delta.choice, 0)
        counts[delta.choice] = first + len(parts.calls)
        if parts.calls:
            numbered = [call | {"index": index} for index, call in enumerate(parts.calls, first)]
            message["tool_calls"] = numbered if self._request.stream else parts.calls
        return message

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(job.prompt) for job in self._jobs[:: self._request.n])
        new = sum(len(job.tokens) for job in self._jobs)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


@asynccontextmanager
async def _stopping_on_disconnect(jobs: Sequence[Job], receive: Receive) -> AsyncIterator[None]:
    """Stop `jobs` as soon as the client disconnects, and in any case when the block ends."""

    def stop(*args: object) -> None:
        for job in jobs:
            job.is_stopped = True

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watcher = asyncio.create_task(wait_for_disconnect())
    watcher.add_done_callback(stop)
    try:
        yield
    finally:
        stop()
        watcher.cancel()


def _chat_logprobs(tokens: Sequence[Scored]) -> dict[str, object]:
    def entry(scored: Scored) -> dict[str, object]:
        return {"token": scored.name, "logprob": scored.logprob, "bytes": list(scored.token)}

    content = [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in tokens]
    return {"content": content, "refusal": None}


def _completion_logprobs(tokens: Sequence[Scored]) -> dict[str, object]:
    def top_logprobs(scored: Scored) -> dict[str, float | None] | None:
        if scored.logprob is None:
            return None
        entries: dict[str, float | None] = {}
        for each in *scored.top, scored:  # Of two ids with one text, keep the likelier.
            entries.setdefault(each.name, each.logprob)
        return entries

    return {
        "tokens": [scored.name for scored in tokens],
        "token_logprobs": [scored.logprob for scored in tokens],
        "top_logprobs": list(map(top_logprobs, tokens)),
        "text_offset": [scored.offset for scored in tokens],
    }


def _embedding_response(job: EmbeddingJob, encoding: str) -> Response:
    def encoded(embedding: Tensor) -> list[float] | str:
        if encoding == "float":
            return embedding.tolist()
        return base64.b64encode(embedding.numpy().astype("<f4").tobytes()).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(embedding)}
        for index, embedding in sorted(job.embeddings.items())
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.token_count)
    return JSONResponse({"object": "list", "data": data, "model": job.model.name, "usage": usage})


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, RequestValidationError):
        error = _invalid(error.errors()[0])
    return error_response(ApiError.of(error))


def _invalid(problem: dict[str, Any]) -> ApiError:
    _, *path = problem["loc"]
    if not path or not isinstance(path[0], str):
        return ApiError(400, "The body must be a JSON object, sent as application/json.")
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        reason = f"it has no field {path[-1]!a:.80} there"
    return ApiError(400, f"Invalid {path[0]}: {reason}.", param=path[0])
