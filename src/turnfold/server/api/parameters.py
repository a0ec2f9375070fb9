"""What a request's path and query name: a conversation, a context, a project, a page of a list."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar
from urllib.parse import unquote

from fastapi import Depends, Path, Query
from msgspec import Struct
from pydantic import AfterValidator
from starlette.types import ASGIApp, Receive, Scope, Send

from turnfold.conversation.context import Context
from turnfold.conversation.conversation import Conversation, existing_context
from turnfold.server.api.endpoints import Deferred
from turnfold.server.opened import Store

T = TypeVar("T")

AFTER_DOTS = "\t"
"""A browser resolves "." and ".." in a path however they are escaped, so it adds this to them."""
_KEPT_ESCAPES = re.compile("(%2F|%25)", re.IGNORECASE)


def name_in(segment: str) -> str:
    return segment[:-1] if segment in ("." + AFTER_DOTS, ".." + AFTER_DOTS) else segment


def whole_segments(app: ASGIApp) -> ASGIApp:
    """Middleware that keeps an escaped slash from splitting a name. `Segment` unescapes it."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith("/api/") and b"%" in scope["raw_path"]:
            pieces = _KEPT_ESCAPES.split(scope["raw_path"].decode("latin-1"))
            pieces[::2] = (unquote(piece).replace("%", "%25") for piece in pieces[::2])
            scope["path"] = "".join(pieces)
        await app(scope, receive, send)

    return serve


Segment = Annotated[str, AfterValidator(lambda segment: name_in(unquote(segment)))]
Name = Annotated[Segment, Path(description="The conversation's name. Write a slash as %2F.")]
ContextName = Annotated[str, Query(description="One of the conversation's contexts.")]
Offset = Annotated[int, Query(ge=0, le=10**12, description="How many to skip.")]
Limit = Annotated[int, Query(ge=1, le=1_000, description="How many to give, at most.")]


class Page(Struct, Generic[T], rename="camel"):
    """`nextOffset` is null on the last page."""

    items: list[T]
    next_offset: int | None


@dataclass
class Window:
    """A page and one item more, which tells whether another page follows."""

    offset: int
    size: int

    @property
    def slice(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def page(self, in_window: Iterable[T]) -> Page[T]:
        items, limit = list(in_window), self.size - 1
        return Page(items[:limit], self.offset + limit if len(items) > limit else None)


async def _window(offset: Offset = 0, limit: Limit = 100) -> Window:
    return Window(offset, limit + 1)


async def _project(store: Store, project: Annotated[Segment, Path(alias="projectId")]) -> str:
    return store.require_project(project)


async def _conversation(store: Store, name: Name) -> Deferred:
    return Deferred(store.existing, name)


async def find_context(store: Store, name: Name, context: ContextName = "main") -> Deferred:
    return Deferred(lambda: existing_context(store.existing(name), context))


Paging = Annotated[Window, Depends(_window)]
ProjectId = Annotated[str, Depends(_project)]
TheConversation = Annotated[Conversation, Depends(_conversation)]
TheContext = Annotated[Context, Depends(find_context)]
