"""A context's methods as awaitables. There is one synchronous core; this runs it in threads."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from turnfold.conversation.dispatch import Dispatcher, Started
from turnfold.conversation.messages import handed_out
from turnfold.formats.streams import Assembler
from turnfold.messages import Json, Message

T = TypeVar("T")
_STATE = ("plan", "loops", "values", "workspace", "contexts")


class Awaitables:
    """`await aio.method(...)` for a method, and `await aio.name` for a property."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(type(self._target), name, None)
        if member is None:
            raise AttributeError(f"{type(self._target).__name__} has no method {name!r}")
        if name in _STATE:
            return Awaitables(getattr(self._target, name))
        if callable(member):
            return functools.partial(asyncio.to_thread, getattr(self._target, name))
        return asyncio.to_thread(getattr, self._target, name)


class Aio(Awaitables):
    def __init__(self, context: Any, dispatcher: Dispatcher) -> None:
        super().__init__(context)
        self._dispatcher = dispatcher

    async def record(self, stream: AsyncIterable[T]) -> AsyncIterator[T]:
        assembler, call, so_far = Assembler(), await self.prompt_count, None
        try:
            async for chunk in stream:
                assembler.feed(chunk)
                yield chunk
        except (GeneratorExit, asyncio.CancelledError):
            so_far = assembler.cut_off if await self.prompt_count == call else None
            raise
        finally:
            if reply := assembler.response or so_far:
                await self.append(reply)

    async def dispatch(
        self, call: Any, run: Callable[[str, Json], Awaitable[Any] | Any] | None = None
    ) -> Message:
        """As `dispatch`. An async `run` is awaited on the event loop; a plain one gets a thread.

        Cancelling stops an async `run`. A thread cannot be stopped, so its result is recorded.
        """
        cancelled = asyncio.Event()
        job = asyncio.ensure_future(self._dispatch(call, run, cancelled))
        _jobs.add(job)
        job.add_done_callback(_jobs.discard)
        try:
            return handed_out(await asyncio.shield(job))
        finally:
            cancelled.set()

    async def _dispatch(self, call: Any, run: Any, cancelled: asyncio.Event) -> Message:
        begin = functools.partial(self._dispatcher.begin, call, can_run=callable(run))
        # Waiting on the event loop leaves the threads free for the run that is waited for.
        while isinstance(started := await asyncio.to_thread(begin), Future):
            await asyncio.wrap_future(started)
            if cancelled.is_set():
                raise asyncio.CancelledError
        if not isinstance(started, Started):
            return started
        try:
            try:
                if cancelled.is_set():
                    raise RuntimeError("The call was cancelled before it began.")
                output = await asyncio.to_thread(run, started.name, started.arguments)
                output = await _until(cancelled, output) if inspect.isawaitable(output) else output
            except Exception as error:
                return await asyncio.to_thread(started.fail, error)
            return await asyncio.to_thread(started.finish, output)
        finally:
            started.release()


_jobs: set["asyncio.Future[Message]"] = set()
"""Holds each dispatch to its end, since the event loop keeps only weak references to tasks."""


async def _until(cancelled: asyncio.Event, work: Awaitable[T]) -> T:
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(cancelled.wait())
    watch.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    finally:
        watch.cancel()
