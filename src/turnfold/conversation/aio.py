"""A context's methods as awaitables. There is one synchronous core; this runs it in threads."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from turnfold.conversation.context import Context, engine_of
from turnfold.conversation.dispatching import Started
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
    _target: Context

    async def record(self, stream: AsyncIterable[T]) -> AsyncIterator[T]:
        assembler = Assembler()
        try:
            async for chunk in stream:
                assembler.feed(chunk)
                yield chunk
        finally:
            if (response := assembler.response) is not None:
                await self.append(response)

    async def dispatch(
        self, call: Any, run: Callable[[str, Json], Awaitable[Any] | Any] | None = None
    ) -> Message:
        """As `dispatch`. An async `run` is awaited on the event loop; a plain one gets a thread."""
        begin = functools.partial(
            engine_of(self._target).dispatcher.begin, call, can_run=callable(run)
        )
        beginning = asyncio.ensure_future(asyncio.to_thread(begin))
        try:
            started = await asyncio.shield(beginning)
            if isinstance(started, Message):
                return handed_out(started)
            assert run is not None
            try:
                output = await asyncio.to_thread(run, started.name, started.arguments)
                output = await output if inspect.isawaitable(output) else output
            except Exception as error:
                return handed_out(await asyncio.to_thread(started.fail, error))
            return handed_out(await asyncio.to_thread(started.finish, output))
        finally:
            beginning.add_done_callback(_release)


def _release(beginning: "asyncio.Future[Message | Started]") -> None:
    """Runs also when the caller was cancelled while its thread was still starting the call."""
    succeeded = not beginning.cancelled() and not beginning.exception()
    if succeeded and isinstance(started := beginning.result(), Started):
        started.release()
