"""Sending the text of some jobs as one JSON object, or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from sidevocab.batching.job import Job
from sidevocab.serving.errors import ApiError
from sidevocab.serving.gate import error_response, event
from sidevocab.serving.generation import Delta, TextJob
from sidevocab.serving.schema import ChatRequest, GenerationRequest


@asynccontextmanager
async def stopping_on_disconnect(jobs: Sequence[Job], receive: Receive) -> AsyncIterator[None]:
    """Stop `jobs` as soon as the client leaves, and in any case when the block ends."""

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


class TextReply(Response):
    """The answer to a completion or a chat.

    Args:
        request: What the client asked for.
        jobs: A submitted job for each choice.
        deltas: Where the jobs put their text.
    """

    def __init__(
        self, request: GenerationRequest, jobs: Sequence[TextJob], deltas: asyncio.Queue[Delta]
    ) -> None:
        super().__init__()
        self._request, self._jobs, self._deltas = request, jobs, deltas
        self._is_chat = isinstance(request, ChatRequest)
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with stopping_on_disconnect(self._jobs, receive):
            if self._request.stream:
                headers = {"Cache-Control": "no-cache"}
                events = StreamingResponse(self._events(), 200, headers, "text/event-stream")
                await events.stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)

    async def _whole(self) -> Response:
        texts: list[list[str]] = [[] for _ in self._jobs]
        reasons = {}
        try:
            async for delta in self._each_delta():
                texts[delta.choice].append(delta.text)
                reasons[delta.choice] = delta.finish_reason
        except ApiError as error:
            return error_response(error)
        deltas = (Delta(index, "".join(text), reasons[index]) for index, text in enumerate(texts))
        choices = list(map(self._choice, deltas))
        return JSONResponse(self._header | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        unopened = set(range(len(self._jobs)))
        try:
            async for delta in self._each_delta():
                choice = self._choice(delta, with_role=delta.choice in unopened)
                unopened.discard(delta.choice)
                yield event(self._header | {"choices": [choice]})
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

    def _choice(self, delta: Delta, *, with_role: bool = True) -> dict[str, Any]:
        choice = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        if not self._is_chat:
            return choice | {"text": delta.text}
        message = ({"role": "assistant"} if with_role else {}) | {"content": delta.text}
        return choice | {"delta" if self._request.stream else "message": message}

    def _usage(self) -> dict[str, int]:
        read = sum(len(job.prompt) for job in self._jobs[:: self._request.n])
        written = sum(len(job.tokens) for job in self._jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
