"""Conversations: their settings, contexts and pins, recording messages, and finding them again."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, cast

from fastapi import Header, Query
from msgspec import Meta
from msgspec.structs import asdict

from turnfold.conversation import conversation as library
from turnfold.conversation.context import Context
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.port import Port
from turnfold.errors import NotFound, WrongUser, check_name
from turnfold.events.log import as_datetime
from turnfold.formats.reader import read_all
from turnfold.messages import Format, Json, Role
from turnfold.server.api.endpoints import Body, Reply, Routes
from turnfold.server.api.parameters import (
    ContextName,
    Limit,
    Name,
    Page,
    Paging,
    Segment,
    TheContext,
    TheConversation,
)
from turnfold.server.opened import Opened, Store
from turnfold.store import catalog
from turnfold.store.database import Location

P = ParamSpec("P")
R = TypeVar("R")

route = Routes("/api/conversations", "conversations")
user_route = Routes("/api/users", "users")
message_route = Routes("/api/conversations/{name}", "messages")
ROUTES = route, user_route, message_route

_TRIES = 20


def _creating(handler: Callable[P, R]) -> Callable[P, R]:
    """For a route that makes its conversation. If that is deleted meanwhile, it starts again."""

    @functools.wraps(handler)
    def persistent(*args: P.args, **options: P.kwargs) -> R:
        for _ in range(_TRIES - 1):
            with suppress(NotFound):
                return handler(*args, **options)
        return handler(*args, **options)

    return persistent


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


class Call(Reply):
    """`arguments` is text as the model wrote it, usually JSON."""

    id: str
    name: str
    arguments: str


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


class Erased(Reply):
    """How many conversations went."""

    conversations: int


class Usage(Reply):
    """As providers reported it. Money is in US dollars, and `cost` is null if any is unknown."""

    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None


class ListedContext(Reply):
    name: str
    temporary: bool


class Quoted(Reply):
    ref: str
    text: str


@route("GET")
def list_conversations(
    store: Store,
    paging: Paging,
    prefix: str = "",
    user: str | None = None,
    project: str | None = None,
) -> Page[Listed]:
    """List conversations by name"""
    whose = store.whose(user, project)
    rows = catalog.find(store.database, prefix, offset=paging.offset, limit=paging.size, **whose)
    return paging.page(
        Listed(r.name, as_datetime(r.updated), r.user or None, r.project or None) for r in rows
    )


@route("PUT", "/{name}")
@_creating
def open_conversation(store: Store, name: Name, *, body: Settings) -> Standing:
    """Create a conversation, or change its settings"""
    store.open(name, **asdict(body))
    return get_conversation(store.existing(name))


@route("GET", "/{name}")
def get_conversation(conversation: TheConversation, context: ContextName = "main") -> Standing:
    """Get a conversation's settings, and where it stands"""
    stream = library.existing_context(conversation, context)
    status = Port(stream).status
    return Standing(
        conversation.name,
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
def delete_conversation(conversation: TheConversation) -> None:
    """Erase a conversation, with all its contexts and state"""
    conversation.delete()


@route("PUT", "/{name}/user")
def give_conversation(conversation: TheConversation, *, user: str) -> Standing:
    """Give a conversation that has no user to this one, with all that it holds"""
    conversation.give_to(user)
    return get_conversation(conversation)


@user_route("DELETE", "/{user}")
def delete_user(store: Store, user: Segment, project: str | None = None) -> Erased:
    """Erase a user's conversations, in one project or else in all"""
    if store.user not in (None, user):
        raise WrongUser("The request's header names another user.")
    whose = store.whose(user, project if project is None else store.require_project(project))
    return Erased(library.delete_user(**whose, store=cast(Location, store.database)))


@route("GET", "/{name}/usage")
def get_usage(conversation: TheConversation) -> Usage:
    """Get the tokens and the money that its model calls took"""
    return Usage.of(conversation.usage)


@route("GET", "/{name}/contexts")
def list_contexts(conversation: TheConversation, paging: Paging) -> Page[ListedContext]:
    """List a conversation's contexts, in the order made"""
    names = conversation.contexts.get_context_names()[paging.slice]
    temporary = conversation.contexts.get_temp_contexts()
    return paging.page(ListedContext(each, each in temporary) for each in names)


@route("PUT", "/{name}/contexts/{context}")
def open_context(
    conversation: TheConversation,
    context: Segment,
    *,
    branch_from: str | None = None,
    temporary: bool = False,
) -> Standing:
    """Make a context, empty or as a branch of another. One that exists stays as it is"""
    conversation.contexts.get_context(context, branch_from=branch_from, temporary=temporary)
    return get_conversation(conversation, context)


@route("GET", "/{name}/pins")
def list_pins(conversation: TheConversation, paging: Paging) -> Page[Quoted]:
    """List the pins"""
    return paging.page([Quoted(*each) for each in conversation.pins.items()][paging.slice])


@route("POST", "/{name}/pins")
def pin(conversation: TheConversation, *, text: str) -> Quoted:
    """Put text in every prompt, verbatim"""
    return Quoted(conversation.pin(text), text)


@route("DELETE", "/{name}/pins/{ref}")
def unpin(conversation: TheConversation, ref: Segment) -> None:
    """Remove a pin"""
    conversation.unpin(ref)


# Messages

IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="The same key again records nothing more."),
]


class NewMessages(Body):
    """Messages or whole responses, of OpenAI Chat, OpenAI Responses, Anthropic or Ollama.

    `format` is needed only to say whose unknown fields a plain text message carries.
    """

    messages: Annotated[list[Json], Meta(examples=[[{"role": "user", "content": "Fix the bug"}]])]
    format: Format | None = None


class Message(Reply):
    """`original` is exactly what was appended, in `format`. `content` is its text."""

    ref: str
    role: Role
    context: str
    timestamp: datetime | None
    content: str
    tool_calls: list[Call]
    is_error: bool
    format: Format | None
    original: Json


class Recorded(Reply):
    """What the request recorded, and where the context now stands."""

    messages: list[Message]
    finished: bool
    pending_calls: list[Call]


class Timeline(Reply):
    """`nextAfter` is null on the last page."""

    items: list[Message]
    next_after: str | None


class Hit(Reply):
    """`line` is where the snippet starts in the recalled text.

    A hit from the user's memory has the name of its `conversation`, and its `time`.
    """

    ref: str
    snippet: str
    role: str
    context: str
    line: int
    taken_back: bool
    conversation: str
    time: datetime | None


class Hits(Reply):
    items: list[Hit]


@message_route("GET", "/messages")
def list_messages(context: TheContext, paging: Paging) -> Page[Message]:
    """List a context's history, oldest first"""
    return paging.page(map(Message.of, context.messages[paging.slice]))


@message_route("POST", "/messages", 409)
@_creating
def append_messages(
    store: Store,
    name: Name,
    context: ContextName = "main",
    idempotency_key: IdempotencyKey = None,
    *,
    body: NewMessages,
) -> Recorded:
    """Append messages, all or none. The conversation and the context are made if need be"""
    stream = _to_record_in(store, name, context, body)
    if not idempotency_key:
        return Recorded.of(stream, messages=stream.extend(body.messages, format=body.format))
    request = json.dumps([context, body.format, body.messages], sort_keys=True)
    digest = hashlib.sha256(request.encode()).hexdigest()
    new = Port(stream).record_once(body.messages, body.format, idempotency_key, digest)
    return Recorded.of(stream, messages=new)


@message_route("PUT", "/messages")
@_creating
def sync_messages(
    store: Store, name: Name, context: ContextName = "main", *, body: NewMessages
) -> Recorded:
    """Make the history match the caller's own list

    What is new in it is recorded. An edit or a rewind hides messages, and loses none.
    """
    stream = _to_record_in(store, name, context, body)
    return Recorded.of(stream, messages=stream.sync(body.messages, format=body.format))


@message_route("POST", "/rewind")
def rewind(context: TheContext, *, length: Annotated[int, Meta(ge=0)]) -> Recorded:
    """Keep the first `length` messages, and hide the rest"""
    context.rewind(length)
    return Recorded.of(context, messages=[])


@message_route("GET", "/timeline")
def get_timeline(
    conversation: TheConversation,
    after: Annotated[str, Query(description="The ref of the last message seen.")] = "",
    limit: Limit = 100,
) -> Timeline:
    """List every message ever recorded, in every context, in order"""
    inspection = Inspection(conversation)
    moments = inspection.timeline(limit + 1, after=inspection.seq_of(after) if after else 0)
    some = [Message.of(moment.message) for moment in moments[:limit]]
    return Timeline(some, some[-1].ref if len(moments) > limit else None)


@message_route("GET", "/search")
def search(conversation: TheConversation, query: str, limit: Limit = 10) -> Hits:
    """Search the conversation, its project and its user's memory, best first"""
    return Hits(list(map(Hit.of, conversation.search(query, limit))))


@message_route("GET", "/recall/{ref}")
def recall(conversation: TheConversation, ref: Segment) -> Quoted:
    """Get the whole original text behind a ref"""
    return Quoted(ref, conversation.recall(ref))


def _to_record_in(store: Opened, name: str, context: str, body: NewMessages) -> Context:
    try:
        return library.existing_context(store.existing(name), context)
    except NotFound:
        # A request that is refused must not leave an empty conversation or context behind.
        check_name(context, "A context's name")
        read_all(body.messages, body.format)
        return store.open(name).contexts.get_context(context)
