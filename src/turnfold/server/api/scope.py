"""The parameters that say which conversation, and which of its contexts, a request is about."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, ParamSpec, TypeVar

from fastapi import Path, Query

from turnfold.conversation.context import Context
from turnfold.conversation.conversation import existing_context
from turnfold.errors import NotFound
from turnfold.server.api.routing import Segment
from turnfold.server.opened import Opened

P = ParamSpec("P")
R = TypeVar("R")

_TRIES = 20

CONVERSATION = "/api/conversations/{name}"

Name = Annotated[Segment, Path(description="The conversation's name. Write a slash as %2F.")]
ContextName = Annotated[str, Query(description="One of the conversation's contexts.")]


def context_of(opened: Opened, name: str, context: str) -> Context:
    """It makes nothing: a name that is unknown gives `NotFound`."""
    return existing_context(opened.existing(name), context)


def creating(handler: Callable[P, R]) -> Callable[P, R]:
    """For a route that makes its conversation. If that is deleted meanwhile, it starts again."""

    @functools.wraps(handler)
    def persistent(*args: P.args, **options: P.kwargs) -> R:
        for _ in range(_TRIES - 1):
            with suppress(NotFound):
                return handler(*args, **options)
        return handler(*args, **options)

    return persistent
