"""The routes of the HTTP API."""

import asyncio
import base64
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from torch import Tensor

from sidevocab.errors import SideVocabError
from sidevocab.generation.batching.batch import OneAtATime, worker_for
from sidevocab.pack import Pack
from sidevocab.serving.catalog import Catalog
from sidevocab.serving.config import ServerConfig
from sidevocab.serving.embeddings import Embedder, EmbeddingJob, default_prompt
from sidevocab.serving.errors import ApiError
from sidevocab.serving.gate import HEALTH, Gate, error_response
from sidevocab.serving.generation import text_jobs
from sidevocab.serving.jobs import Delta
from sidevocab.serving.replies import TextReply, stopping_on_disconnect
from sidevocab.serving.rules import PackSources, check_may_change, hiding_paths
from sidevocab.serving.scheduler import Scheduler, in_passing_thread
from sidevocab.serving.schema import ChatRequest, CompletionRequest, EmbeddingRequest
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
    if config.origins:  # Outside the gate, since a browser's preflight carries no key.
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
    def __init__(
        self, vocab: SideVocab, sources: Sequence[str], config: ServerConfig, checkpoint: str | None
    ) -> None:
        self._config, self._view, self._checkpoint = config, vocab.registry.view, checkpoint
        self._registry = vocab.registry
        self._view.check_is_a_text_model()
        self._writes = self._view.writes_in_order
        limits = [config.max_context, self._view.context_length]
        if not self._writes:  # An encoder may have positions that no text can use.
            limits += [
                vocab.tokenizer.model_max_length,
                getattr(vocab.encoder, "max_seq_length", 0),
            ]
        self._context = min(filter(None, limits))
        worker = worker_for(vocab.registry, self._context) if self._writes else Embedder(vocab)
        places = config.max_batch
        if isinstance(worker, OneAtATime):
            places = 1
            logger.warning("This base, at this --max-context, answers one request at a time.")
        self._prefix = default_prompt(vocab)
        self._scheduler = Scheduler(worker, places, config.max_batch + config.max_queue)
        self._catalog = catalog = Catalog(vocab, config, self._scheduler.call)
        if checkpoint:
            catalog.offer_only(checkpoint)
        self._sources = PackSources(config.pack_dir)
        for name in list(map(self._sources.add, sources)):
            pack = Pack.from_pretrained(self._sources.find(name))
            try:
                catalog.put(name, pack)
            except SideVocabError as error:
                raise type(error)(f"{name}: {error}") from error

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
        return await self._write(body, len(body.prompt))

    async def chat(self, body: ChatRequest) -> Response:
        return await self._write(body, 1)

    async def embed(self, body: EmbeddingRequest, request: Request) -> Response:
        model = self._catalog.get(body.model)
        if self._writes:
            raise ApiError(400, "This base writes text, and has no embeddings.", param="model")
        self._scheduler.check_room(1)
        finished = asyncio.Event()
        on_finish = partial(asyncio.get_running_loop().call_soon_threadsafe, finished.set)
        kept = body.truncate_prompt_tokens or 0
        context = min(kept, self._context) if kept > 0 else self._context
        truncate = self._config.truncate or bool(kept)
        arguments = model, body.input, self._prefix, context, truncate, on_finish
        job = await asyncio.to_thread(EmbeddingJob, *arguments)
        self._scheduler.submit([job])
        async with stopping_on_disconnect([job], request.receive):
            await finished.wait()
        if job.error:
            raise ApiError.of(job.error)
        return await asyncio.to_thread(_embedding_reply, job, body.encoding_format)

    async def _write(self, body: CompletionRequest | ChatRequest, prompts: int) -> Response:
        model = self._catalog.get(body.model)
        if not self._writes:
            raise ApiError(400, "This base is an encoder. Use /v1/embeddings.", param="model")
        self._scheduler.check_room(prompts * body.n)  # Before the work of encoding them.
        deltas = asyncio.Queue[Delta]()
        loop = asyncio.get_running_loop()

        def send(delta: Delta) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

        jobs = await asyncio.to_thread(text_jobs, body, model, self._registry, self._context, send)
        self._scheduler.submit(jobs)
        return TextReply(body, jobs, deltas)

    def _check_may_change(self) -> None:
        self._scheduler.check_running()
        check_may_change(bool(self._config.api_key))
        if self._checkpoint:
            raise ApiError(400, "This server runs a checkpoint, whose packs can't be changed.")


def _embedding_reply(job: EmbeddingJob, encoding: str) -> Response:
    def encoded(embedding: Tensor) -> Any:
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
