"""Reads generations from an asyncio event loop, without blocking it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ..core.errors import UserError
from ..core.request import Result
from .generation import Generation


class GenerationWatcher:
    """Create it on the event loop. It reports only the updates that follow.

    Progress wakes it once in `interval_seconds`, and also whenever a generation's token count has doubled. With an
    interval of None, only the end of a generation wakes it.
    """

    def __init__(self, generations: Iterable[Generation], interval_seconds: float | None) -> None:
        self._loop, self._event, self._interval_seconds = asyncio.get_running_loop(), asyncio.Event(), interval_seconds
        self._wake_time, self._token_count = 0.0, 0
        for generation in generations:
            generation.listeners.append(partial(self._notify_loop, generation))

    def _notify_loop(self, generation: Generation) -> None:
        now, token_count = time.monotonic(), generation.progress.token_count
        is_due = self._interval_seconds is not None and (
            now - self._wake_time >= self._interval_seconds or token_count >= 2 * self._token_count
        )
        if is_due or generation.finished:
            self._wake_time, self._token_count = now, token_count
            with suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait_for_update(self) -> None:
        """Return once a generation has been updated since the previous call returned."""
        await self._event.wait()
        self._event.clear()


class AsyncGeneration:
    """The request is tokenized in a worker thread, and submitted when the stream is first awaited or iterated over."""

    def __init__(self, create: Callable[[], Generation], submit: Callable[[list[Generation]], None]) -> None:
        self._create, self._submit, self._lock = create, submit, asyncio.Lock()
        self._generation: Generation | None = None
        self._is_cancelled = False

    @property
    def result(self) -> Result:
        if not self._generation:
            raise UserError("the stream has no result before it is awaited or iterated over")
        return self._generation.result

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._generation:
            self._generation.cancel()

    async def _start_request(self) -> Generation:
        async with self._lock:
            if not self._generation:
                generation = await asyncio.to_thread(self._create)
                self._finish_watcher = GenerationWatcher([generation], interval_seconds=None)
                self._submit([generation])
                self._generation = generation
                if self._is_cancelled:
                    generation.cancel()
        return self._generation

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._start_request().__await__()
        return self

    async def wait(self) -> Result:
        """Cancelling the waiting task cancels the request."""
        generation = await self._start_request()
        try:
            while not generation.finished:
                await self._finish_watcher.wait_for_update()
            return generation.wait()
        finally:
            generation.cancel()

    async def __aiter__(self) -> AsyncIterator[str]:
        """Leaving the loop early cancels the request."""
        generation = await self._start_request()
        watcher = GenerationWatcher([generation], interval_seconds=0)
        try:
            while True:
                is_finished = generation.finished  # read before the text, which is then complete
                if text := generation.take_text():
                    yield text
                if is_finished:
                    break
                await watcher.wait_for_update()
            generation.wait()
        finally:
            generation.cancel()
