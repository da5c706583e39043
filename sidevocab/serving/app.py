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
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from torch import Tensor

from sidevocab.batching.batch import OneAtATime, worker_for
from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.serving.catalog import Catalog
from sidevocab.serving.config import ServerConfig
from sidevocab.serving.embeddings import Embedder, EmbeddingJob, default_prompt
from sidevocab.serving.errors import ApiError
from sidevocab.serving.gate import HEALTH, Gate
from sidevocab.serving.generation import Delta, text_jobs
from sidevocab.serving.replies import TextReply, stopping_on_disconnect
from sidevocab.serving.scheduler import Scheduler, in_passing_thread
from sidevocab.serving.schema import ChatRequest, CompletionRequest, EmbeddingRequest
from sidevocab.wrapper import SideVocab

logger = logging.getLogger(__name__)


def create_app(vocab: SideVocab, sources: Sequence[str], config: ServerConfig) -> FastAPI:
    """Load the packs at `sources` onto a model that has none, and return the app that serves them.

    Raises:
        SideVocabError: A pack can't be loaded, or two have one name.
    """
    api = _Api(vocab, sources, config)
    app = FastAPI(lifespan=api.lifespan, openapi_url=None)
    app.add_middleware(Gate, config)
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
    def __init__(self, vocab: SideVocab, sources: Sequence[str], config: ServerConfig) -> None:
        self._config, self._view = config, vocab.registry.view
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
        if isinstance(worker, OneAtATime):
            logger.warning("This base, at this --max-context, answers one request at a time.")
        self._prefix = default_prompt(vocab)
        self._scheduler = Scheduler(worker, config)
        self._catalog = catalog = Catalog(vocab, config, self._scheduler.call)
        for name in list(map(catalog.add_source, sources)):
            pack = catalog.read(name)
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
        try:
            pack = await asyncio.wrap_future(in_passing_thread(self._catalog.read, name))
            model = await asyncio.wrap_future(self._scheduler.call(self._catalog.put, name, pack))
        except SideVocabError as error:
            logger.warning("The pack %s wasn't loaded: %s", name, error)  # It may name paths.
            why = "is for another base" if isinstance(error, WrongBaseError) else "can't be used"
            raise ApiError(400, f"That pack {why}. The server's log says more.") from error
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
        arguments = model, body.input, self._prefix, self._context, on_finish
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

        jobs = await asyncio.to_thread(text_jobs, body, model, self._view, self._context, send)
        self._scheduler.submit(jobs)
        return TextReply(body, jobs, deltas)

    def _check_may_change(self) -> None:
        self._scheduler.check_running()
        if not self._config.api_key:  # With one, the gate has checked it.
            raise ApiError(403, "Changing packs needs an API key. Start the server with one.")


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
    return ApiError.of(error).response()
