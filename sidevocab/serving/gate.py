"""Turning a request away for its key, its address or its size, or because the server stops."""

import asyncio
import json
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidevocab.serving.config import ServerConfig
from sidevocab.serving.errors import ApiError
from sidevocab.serving.rules import check_caller

HEALTH = "/health"

_BODY_SECONDS = 30


def error_response(error: ApiError) -> JSONResponse:
    """Return the whole HTTP answer to an error."""
    return JSONResponse(error.body, error.status, error.headers)


def event(data: dict[str, Any]) -> str:
    """Return a JSON object as a server-sent event."""
    return f"data: {json.dumps(data)}\n\n"


class Gate:
    """ASGI middleware that lets a request through with its whole body, or answers it."""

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
            unread = [{"type": "http.request", "body": await self._read_body(request)}]
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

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
