"""Packs as models of `vllm serve`.

Each pack gets its own set of vLLM's request handlers, over the one engine. So every route that
takes `model` encodes with that pack and echoes its name.
"""

import asyncio
import json
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI, Request
from starlette.datastructures import State
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import RequestOutput, SamplingParams, envs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer

from sidevocab.errors import SideVocabError
from sidevocab.pack import Pack
from sidevocab.pack.untrained import warn_of_untrained
from sidevocab.serving.rules import (
    ApiError,
    PackSources,
    ServerConfig,
    check_may_change,
    hiding_paths,
    model_named,
    naming_pack,
)
from sidevocab.serving.transport import Gate, error_response, replaying
from sidevocab.serving.vllm import NAME, Settings
from sidevocab.serving.vllm.renderer import ServedPack, check_loaded


class _PackEngine:
    """A proxy of the engine for one pack's handlers. The pack is freed by reference counting.

    Attributes:
        state: The app's state with those handlers.
    """

    def __init__(self, engine: EngineClient, pack: ServedPack, shared: State) -> None:
        self._engine, self._pack, self._users = engine, pack, 1
        self.renderer = HfRenderer(engine.vllm_config, pack.tokenizer)
        self.state = _PackState(shared)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: Mapping[str, Any], sampling_params: SamplingParams, *args: Any, **kwargs: Any
    ) -> AsyncIterator[RequestOutput]:
        request = self._pack.request(prompt, sampling_params)  # It may refuse, before any stream.

        async def outputs() -> AsyncIterator[RequestOutput]:
            async with (
                self.in_use(),
                aclosing(self._engine.generate(*request, *args, **kwargs)) as all_outputs,
            ):
                async for output in all_outputs:
                    yield self._pack.reply(output)

        return outputs()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Keep the pack loaded for a block."""
        if not self._users:
            raise VLLMValidationError("This pack was unloaded.")
        self._users += 1
        try:
            yield
        finally:
            await self.leave()

    async def leave(self) -> None:
        """Drop one reference. The list of models holds the first."""
        self._users -= 1
        if not self._users:
            await asyncio.shield(self._free())  # A client that hangs up cancels its task.

    async def _free(self) -> None:
        await self._engine.collective_rpc("sidevocab_unload", args=(self._pack.key,))
        self._pack.release()


class _PackState:
    """An app state with one pack's handlers. All else, such as the server's load, is shared."""

    def __init__(self, shared: State) -> None:
        vars(self).update(shared=shared)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.shared, name, value)


class Routes:
    """The endpoint plugin: it loads the packs, and lists and changes them under `/v1/models`."""

    name, required_tasks = NAME, ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        self._settings = settings = Settings.from_environment()
        self._models: dict[str, _PackEngine] = {}
        self._has_key = any(app.state.args.api_key or [envs.VLLM_API_KEY])  # vLLM checks it.
        app.add_middleware(_ByModel, self)
        if settings.max_body:
            app.add_middleware(Gate, ServerConfig(envs.VLLM_API_KEY, max_body=settings.max_body))
        app.add_exception_handler(ApiError, _answer_error)
        app.add_api_route("/v1/models", self.list_models)
        app.add_api_route("/v1/models/{name}", self.get_model)
        app.add_api_route("/v1/models/{name}", self.load_model, methods=["PUT"])
        app.add_api_route("/v1/models/{name}", self.unload_model, methods=["DELETE"])

    async def init_state(self, engine_client: EngineClient, state: State, args: Namespace) -> None:
        self._engine, self._state, self._args = engine_client, state, args
        self._changing = asyncio.Lock()
        self._base_names: list[str] = args.served_model_name or [args.model]
        self._base = _PackEngine(engine_client, ServedPack(engine_client.renderer), state)
        await self._add_handlers(self._base, self._base_names)
        self._models = dict.fromkeys(self._base_names, self._base)
        self._sources = PackSources(self._settings.packs, self._settings.pack_dir)
        for name, source in self._sources.given.items():
            with naming_pack(name):
                await self._put(name, Pack.from_pretrained(source))

    def find(self, name: object) -> _PackEngine:
        """Return the model that a request names, or the base if it names none."""
        return model_named(name, self._models) if name and isinstance(name, str) else self._base

    async def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.get_model(name) for name in [*self._models]]}

    async def get_model(self, name: str) -> dict[str, Any]:
        cards = await self.find(name).state.openai_serving_models.show_available_models()
        card = next(card for card in cards.data if card.id == name)
        return dict(card.model_dump(exclude={"root"}))  # That is the base's path.

    async def load_model(self, name: str) -> dict[str, Any]:
        check_may_change(self._has_key)
        source = self._sources.find(name)
        async with self._changing:
            with hiding_paths(name):
                await self._put(name, await asyncio.to_thread(Pack.from_pretrained, source))
            return await self.get_model(name)

    async def unload_model(self, name: str) -> dict[str, Any]:
        check_may_change(self._has_key)
        async with self._changing:
            if self.find(name) is self._base:
                raise ApiError(400, "The base can't be unloaded.", param="model")
            await self._models.pop(name).leave()
        return {"id": name, "object": "model", "deleted": True}

    async def _put(self, name: str, pack: Pack) -> None:
        """Load a pack, replacing any of that name."""
        if name in self._base_names:
            raise SideVocabError(f"The base is served as {name!r}. Rename the pack's folder.")
        options: Any = self._settings.load_options
        served = ServedPack(self._engine.renderer, pack, **options)
        model = _PackEngine(self._engine, served, self._state)
        try:
            load = self._engine.collective_rpc("sidevocab_load", args=served.load_arguments)
            check_loaded(await load)
            await self._add_handlers(model, [name])
        except BaseException:
            await model.leave()
            raise
        (index,) = served.indexes
        warn_of_untrained(name, pack, (term for term, _ in index.in_use.values()))
        old, self._models[name] = self._models.get(name), model
        if old:
            await old.leave()

    async def _add_handlers(self, model: _PackEngine, names: list[str]) -> None:
        own, args = State(), Namespace(**vars(self._args) | {"served_model_name": names})
        await init_app_state(model, own, args, await self._engine.get_supported_tasks())
        del own.server_load_metrics
        vars(model.state).update(own._state)


class _ByModel:
    """ASGI middleware that routes a request to the handlers of the model that its body names."""

    def __init__(self, app: ASGIApp, routes: Routes) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
            model = self._routes.find(_model_in(body))
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        scope["app"] = SimpleNamespace(state=model.state)
        async with model.in_use():
            return await self._app(scope, replaying(body, receive), send)


def _model_in(body: bytes) -> object:
    with suppress(ValueError, AttributeError, RecursionError):  # vLLM says what is wrong with it.
        return json.loads(body).get("model")
    return None


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(ApiError.of(error))
