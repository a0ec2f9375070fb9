"""Conversations, their contexts and their pins."""

from datetime import datetime
from typing import Annotated, Any, Literal, cast

from fastapi import Path
from msgspec.structs import asdict

from turnfold.conversation import conversation as library
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.port import Port
from turnfold.errors import WrongUser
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
from turnfold.server.api.shapes import Call, Erased
from turnfold.server.opened import Opened
from turnfold.store import catalog
from turnfold.store.database import Location

route = Routes("/api/conversations", "conversations")
user_route = Routes("/api/users", "users")


class Listed(Reply):
    name: str
    updated_at: datetime
    user: str | None
    project: str | None


class Settings(Body):
    """As for `turnfold.open`. What is left out or null keeps its value."""

    system: str | list[Any] | None = None
    budget: int | str | None = None
    window: int | str | None = None
    reserve: int | str | None = None
    model: str | None = None
    project: str | None = None
    user: str | None = None
    memory: bool | None = None
    results: dict[str, Literal["keep", "latest"]] | None = None
    cache: dict[str, float] | None = None


class Standing(Reply):
    """A conversation's settings, and where one of its contexts stands."""

    name: str
    context: str
    budget: int
    model: str | None
    project: str | None
    user: str | None
    memory: bool
    message_count: int
    prompt_count: int
    is_new: bool
    finished: bool
    pending_calls: list[Call]


class Usage(Reply):
    """As providers reported it. Money is in US dollars, and `cost` is null if any is unknown."""

    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None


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
    opened: Opened,
    prefix: str = "",
    user: str | None = None,
    project: str | None = None,
    offset: Offset = 0,
    limit: Limit = PAGE,
) -> Page[Listed]:
    """List conversations by name"""
    user = user if opened.user is None else opened.user
    project = project if opened.project is None else opened.project
    rows = catalog.find(
        opened.database, prefix, user=user, project=project, offset=offset, limit=limit + 1
    )
    listed = [
        Listed(r.name, as_datetime(r.updated), r.user or None, r.project or None) for r in rows
    ]
    return page(listed, offset, limit)


@route("PUT", "/{name}")
@creating
def open_conversation(opened: Opened, name: Name, body: Settings) -> Standing:
    """Create a conversation, or change its settings"""
    opened.open(name, **asdict(body))
    return get_conversation(opened, name)


@route("GET", "/{name}")
def get_conversation(opened: Opened, name: Name, context: ContextName = "main") -> Standing:
    """Get a conversation's settings, and where it stands"""
    conversation, stream = opened.existing(name), context_of(opened, name, context)
    status = Port(stream).status
    return Standing(
        name,
        context,
        status.budget,
        status.model or None,
        status.project or None,
        conversation.user_id or None,
        conversation.memory,
        status.messages,
        status.prompts,
        stream.is_new,
        status.finished,
        list(map(Call.of, stream.pending_calls)),
    )


@route("DELETE", "/{name}")
def delete_conversation(opened: Opened, name: Name) -> Done:
    """Erase a conversation, with all its contexts and state"""
    opened.existing(name).delete()
    return Done()


@user_route("DELETE", "/{user}")
def delete_user(
    opened: Opened, user: Annotated[Segment, Path()], project: str | None = None
) -> Erased:
    """Erase a user's conversations, in one project or else in all"""
    if opened.user not in (None, user):
        raise WrongUser("The request's header names another user.")
    project = project if opened.project is None else opened.project
    return Erased(library.delete_user(user, project, store=cast(Location, opened.database)))


@route("GET", "/{name}/usage")
def get_usage(opened: Opened, name: Name) -> Usage:
    """Get the tokens and the money that its model calls took"""
    bill = Inspection(opened.existing(name)).bill()
    return Usage.picked(vars(bill), cost=bill.cost)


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
