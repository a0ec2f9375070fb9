"""`turnfold.open` for an event loop. The conversation's own awaitables are in its `aio`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from turnfold.conversation import conversation

P = ParamSpec("P")
R = TypeVar("R")

__all__ = ["open"]


def _in_thread(function: Callable[P, R]) -> Callable[P, Awaitable[R]]:
    async def run(*args: P.args, **options: P.kwargs) -> R:
        return await asyncio.to_thread(function, *args, **options)

    return functools.wraps(function)(run)


open = _in_thread(conversation.open)
