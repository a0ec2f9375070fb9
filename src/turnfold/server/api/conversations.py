"""Conversations, their contexts and their pins."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Path
from msgspec.structs import asdict

from turnfold.conversation.context import engine_of, log_of
from turnfold.events.log import as_datetime
from turnfold.server.api.routing import (
    PAGE,
    Body,
    Done,
    Limit,
    Offset,
    Page,
    Reply,
    Routes,
    Segment,
    page,
)
from turnfold.server.api.scope import ContextName, Name, context_of, creating
from turnfold.server.api.shapes import Call
from turnfold.server.opened import Opened
from turnfold.store import catalog

route = Routes("/api/conversations", "conversations")


class Listed(Reply):
    name: str
    updated_at: datetime


class Settings(Body):
    """As for `turnfold.open`. What is left out or null keeps its value."""

    system: str | list[Any] | None = None
    budget: int | str | None = None
    window: int | str | None = None
    reserve: int | str | None = None
    model: str | None = None
    project: str | None = None


class Standing(Reply):
    """A conversation's settings, and where one of its contexts stands."""

    name: str
    context: str
    budget: int
    model: str | None
    project: str | None
    message_count: int
    prompt_count: int
    is_new: bool
    finished: bool
    pending_calls: list[Call]


class NewContext(Body):
    """These count only when the context is made."""

    branch_from: str | None = None
    temporary: bool = False


class ListedContext(Reply):
    name: str
    temporary: bool


class NewPin(Body):
    text: str


class Pin(Reply):
    ref: str
    text: str


@route("GET")
def list_conversations(
    opened: Opened, prefix: str = "", offset: Offset = 0, limit: Limit = PAGE
) -> Page[Listed]:
    """List conversations by name"""
    found = catalog.listing(opened.database, prefix) if prefix.isprintable() else []
    some = found[offset : offset + limit + 1]
    return page([Listed(name, as_datetime(time)) for name, time in some], offset, limit)


@route("PUT", "/{name}")
@creating
def open_conversation(opened: Opened, name: Name, body: Settings) -> Standing:
    """Create a conversation, or change its settings"""
    opened.open(name, **asdict(body))
    return get_conversation(opened, name)


@route("GET", "/{name}")
def get_conversation(opened: Opened, name: Name, context: ContextName = "main") -> Standing:
    """Get a conversation's settings, and where it stands"""
    stream = context_of(opened, name, context)
    with log_of(stream).reading():
        settings = engine_of(stream).settings
        return Standing(
            name,
            context,
            settings.budget,
            settings.given_model or settings.replying_model or None,
            settings.project or None,
            len(stream.messages),
            stream.prompt_count,
            stream.is_new,
            stream.finished,
            list(map(Call.of, stream.pending_calls)),
        )


@route("DELETE", "/{name}")
def delete_conversation(opened: Opened, name: Name) -> Done:
    """Erase a conversation, with all its contexts and state"""
    opened.existing(name).delete()
    return Done()


@route("GET", "/{name}/contexts")
def list_contexts(
    opened: Opened, name: Name, offset: Offset = 0, limit: Limit = PAGE
) -> Page[ListedContext]:
    """List a conversation's contexts, in the order made"""
    contexts = opened.existing(name).contexts
    names = contexts.get_context_names()[offset : offset + limit + 1]
    temporary = contexts.get_temp_contexts()
    return page([ListedContext(each, each in temporary) for each in names], offset, limit)


@route("PUT", "/{name}/contexts/{context}")
def open_context(
    opened: Opened, name: Name, context: Annotated[Segment, Path()], body: NewContext
) -> Standing:
    """Make a context, empty or as a branch of another"""
    opened.existing(name).contexts.get_context(context, **asdict(body))
    return get_conversation(opened, name, context)


@route("GET", "/{name}/pins")
def list_pins(opened: Opened, name: Name, offset: Offset = 0, limit: Limit = PAGE) -> Page[Pin]:
    """List the pins"""
    pins = [Pin(ref, text) for ref, text in opened.existing(name).pins.items()]
    return page(pins[offset:], offset, limit)


@route("POST", "/{name}/pins")
def pin(opened: Opened, name: Name, body: NewPin) -> Pin:
    """Put text in every prompt, verbatim"""
    return Pin(opened.existing(name).pin(body.text), body.text)


@route("DELETE", "/{name}/pins/{ref}")
def unpin(opened: Opened, name: Name, ref: Annotated[Segment, Path()]) -> Done:
    """Remove a pin"""
    opened.existing(name).unpin(ref)
    return Done()
