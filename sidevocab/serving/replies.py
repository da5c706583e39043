"""Sending the text of some jobs as one JSON object, or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from sidevocab.generation.batching.job import Job
from sidevocab.serving.errors import ApiError
from sidevocab.serving.gate import error_response, event
from sidevocab.serving.jobs import Delta, TextJob
from sidevocab.serving.logprobs import chat_logprobs, completion_logprobs
from sidevocab.serving.schema import ChatRequest, CompletionRequest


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
        async with stopping_on_disconnect(self._jobs, receive):
            if self._request.stream:
                headers = {"Cache-Control": "no-cache"}
                events = StreamingResponse(self._events(), 200, headers, "text/event-stream")
                await events.stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)

    async def _whole(self) -> Response:
        try:  # Each job sends all that it has at once.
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
            formatted = chat_logprobs if self._is_chat else completion_logprobs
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
        read = sum(len(job.prompt) for job in self._jobs[:: self._request.n])
        written = sum(len(job.tokens) for job in self._jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
