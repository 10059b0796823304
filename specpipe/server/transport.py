"""Reads a call's body and sends its reply, while watching for a client that disconnects or stalls."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..api.async_generation import GenerationWatcher
from ..core.errors import UserError
from ..prompts.json_values import parse_json
from .errors import ApiError
from .reply import Reply
from .service import Service

CLIENT_TIMEOUT_SECONDS = 60  # to send a body, and to read each block of a reply
KEEP_ALIVE_SECONDS = 15
CHUNK_INTERVAL_SECONDS = 0.04  # each chunk takes a core from the engine, in the server and in a local client
BLOCK_BYTES = 65536
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class DeferredResponse(Response):
    """Runs `handle`, which sends its own response, so that one `with` block can cover a call from start to end."""

    def __init__(self, handle: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self._handle(send)


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large, body = ApiError(413, f"the body is larger than {max_bytes} bytes; see task.max_body_mb"), bytearray()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for block in request.stream():
                body += block
                if len(body) > max_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {CLIENT_TIMEOUT_SECONDS} s") from None
    return bytes(body)


def decode_body(data: bytes) -> dict[str, Any]:
    try:
        body = parse_json(data.decode("utf-8-sig"))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise UserError("the body should be a JSON object")
    return body


class ReplySender:
    def __init__(self, service: Service, reply: Reply, receive: Receive, send: Send) -> None:
        self._service, self._reply, self._receive, self._send = service, reply, receive, send
        self._watcher = GenerationWatcher(
            reply.generations, CHUNK_INTERVAL_SECONDS if reply.call.fields.stream else None
        )

    async def run_call(self) -> None:
        """Submit the generations and send the reply. A disconnect cancels them at once."""
        with self._service.run_generations(self._reply.generations):
            sending = asyncio.create_task(self._send_stream() if self._reply.call.fields.stream else self._send_whole())
            disconnect = asyncio.create_task(self._wait_for_disconnect())
            try:
                await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
                if sending.done():
                    with suppress(OSError):  # a closed connection, or the client's timeout
                        sending.result()
            finally:
                sending.cancel()
                disconnect.cancel()

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _send_message(self, message: Message) -> None:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            await self._send(message)

    async def _send_data(self, data: bytes, is_final: bool = False) -> None:
        """`send` waits while the socket's buffer is full, so a stalled client holds one block there."""
        for start in range(0, len(data), BLOCK_BYTES):
            has_more = not is_final or start + BLOCK_BYTES < len(data)
            block = data[start : start + BLOCK_BYTES]
            await self._send_message({"type": "http.response.body", "body": block, "more_body": has_more})

    async def _send_whole(self) -> None:
        while not all(generation.finished for generation in self._reply.generations):
            await self._watcher.wait_for_update()
        data = await self._service.run_in_worker(lambda: to_json(self._reply.build_body(), inf_nan_mode="null"))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await self._send_message({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_data(data, is_final=True)

    async def _send_stream(self) -> None:
        """The rounds that pass while a client is slow are merged into one chunk."""
        await self._send_message({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        reply = self._reply
        has_prompt_logprobs = reply.generations[0].result.prompt_logprobs is not None
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._watcher.wait_for_update()
            except TimeoutError:
                await self._send_data(b": keep-alive\n\n")
                continue
            if has_prompt_logprobs:  # the first chunk is large
                data, is_final = await self._service.run_in_worker(self._format_chunks)
            else:
                data, is_final = self._format_chunks()
            await self._send_data(data + b"data: [DONE]\n\n" * is_final, is_final)
            if is_final:
                return

    def _format_chunks(self) -> tuple[bytes, bool]:
        """Return the new events, and whether they end the stream."""
        chunks, has_failed = [], False
        try:
            for chunk in self._reply.take_chunks():
                chunks.append(chunk)
        except ApiError as error:
            chunks.append(error.build_body())
            has_failed = True
        data = b"".join(b"data: %b\n\n" % to_json(chunk, inf_nan_mode="null") for chunk in chunks)
        return data, has_failed or self._reply.is_complete
