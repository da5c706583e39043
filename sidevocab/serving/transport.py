"""HTTP below the routes: the socket, the process, and the checks that every request passes."""

import asyncio
import json
import signal
import socket
from collections.abc import Mapping

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidevocab.errors import SideVocabError
from sidevocab.serving.rules import ApiError, ServerConfig, check_caller, is_loopback

HEALTH = "/health"

_BODY_SECONDS = 30
_GRACE_SECONDS = 30


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Bind an address, so that a wrong one fails before the model is loaded.

    Raises:
        SideVocabError: It is taken, or other machines could reach it and there is no key.
    """
    if not (api_key or is_loopback(host)):
        raise SideVocabError(
            f"Other machines can reach {host or 'every address'}, so it needs an API key. Set "
            "SIDEVOCAB_API_KEY, or leave out --host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SideVocabError(
            f"Can't listen on port {port} of {host}: {error.strerror}. Try another --port."
        ) from error
    # Connections inherit this. Without it, each reply on a kept-alive one waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Answer until Ctrl-C or SIGTERM, and then give the open requests time to finish."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
    server = uvicorn.Server(config)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, server.handle_exit)  # uvicorn sends it again once it has stopped.
    host, port = listener.getsockname()[:2]
    print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    server.run([listener])


class Gate:
    """ASGI middleware that checks the key, the host and the size, and answers 503 at shutdown."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def watched(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._answer(scope, receive, watched)
        except asyncio.CancelledError:  # uvicorn has given up waiting, and would send a bare 500.
            error = ApiError(503, "The server stopped before it could answer. Try again.")
            if has_started:  # Only a stream is sent in parts.
                await send({"type": "http.response.body", "body": event(error.body).encode()})
            else:
                await error_response(error)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if scope["path"] != HEALTH:
                authorization = request.headers.get("authorization", "")
                check_caller(self._config.api_key, authorization, request.url.hostname or "")
            body = await self._read_body(request)
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await self._app(scope, replaying(body, receive), send)

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self._config.max_body, bytearray()
        too_large = ApiError(413, f"The body is over the limit of {limit:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"The body took over {_BODY_SECONDS} seconds to arrive.") from None
        return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives a body which middleware has read already."""
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def error_response(error: ApiError) -> JSONResponse:
    """Return the whole HTTP response to an error."""
    return JSONResponse(error.body, error.status, error.headers)


def event(data: Mapping[str, object]) -> str:
    """Return a JSON object as a server-sent event."""
    return f"data: {json.dumps(data)}\n\n"
