"""Turning a request away before it is parsed: for its key, its address or its size."""

import asyncio
import ipaddress
import secrets

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidevocab.serving.config import ServerConfig
from sidevocab.serving.errors import ApiError

HEALTH = "/health"

_BODY_SECONDS = 30


def is_loopback(host: str) -> bool:
    """Return whether a name or an address stands for this machine alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Gate:
    """ASGI middleware that lets a request through with its whole body, or answers it."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            if scope["path"] != HEALTH:
                self._check_caller(request)
            unread = [{"type": "http.request", "body": await self._read_body(request)}]
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_caller(self, request: Request) -> None:
        if key := self._config.api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
                raise ApiError(401, message, "invalid_api_key")
        elif not is_loopback(request.url.hostname or ""):
            # Otherwise a web page could reach it, through a name that resolves to loopback.
            raise ApiError(403, "Use localhost as the host, or start the server with an API key.")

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
