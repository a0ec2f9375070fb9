"""Recording messages, and finding them again."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any

from fastapi import Header, Path, Query
from msgspec import Meta
from msgspec.structs import asdict
from starlette.exceptions import HTTPException

from turnfold import messages
from turnfold.conversation.context import Context
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.port import KeyReused, Port
from turnfold.errors import NotFound, check_name
from turnfold.formats.reader import read_all
from turnfold.messages import Format, Json
from turnfold.server.api.routing import (
    PAGE,
    Body,
    Limit,
    Offset,
    Page,
    Reply,
    Routes,
    Segment,
    page,
)
from turnfold.server.api.scope import CONVERSATION, ContextName, Name, context_of, creating
from turnfold.server.api.shapes import Call, Message
from turnfold.server.opened import Opened

route = Routes(CONVERSATION, "messages")

IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="The same key again records nothing more."),
]
_EXAMPLES = [[{"role": "user", "content": "Fix the login bug"}]]


class NewMessages(Body):
    """Messages or whole responses, of OpenAI Chat, OpenAI Responses, Anthropic or Ollama.

    `format` is needed only to say whose unknown fields a plain text message carries.
    """

    messages: Annotated[list[Json], Meta(examples=_EXAMPLES)]
    format: Format | None = None


class Recorded(Reply):
    """What the request recorded, and where the context now stands."""

    messages: list[Message]
    finished: bool
    pending_calls: list[Call]


class Rewind(Body):
    """How many messages to keep."""

    length: Annotated[int, Meta(ge=0)]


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


class Recalled(Reply):
    ref: str
    text: str


@route("GET", "/messages")
def list_messages(
    opened: Opened,
    name: Name,
    context: ContextName = "main",
    offset: Offset = 0,
    limit: Limit = PAGE,
) -> Page[Message]:
    """List a context's history, oldest first"""
    some = context_of(opened, name, context).messages[offset : offset + limit + 1]
    return page(list(map(Message.of, some)), offset, limit)


@route("POST", "/messages", 409)
@creating
def append_messages(
    opened: Opened,
    name: Name,
    body: NewMessages,
    context: ContextName = "main",
    idempotency_key: IdempotencyKey = None,
) -> Recorded:
    """Append messages, all or none

    The conversation and the context are made if need be.
    """
    stream = _to_record_in(opened, name, context, body)
    if not idempotency_key:
        return _reply(stream, stream.extend(body.messages, format=body.format))
    digest = _digest([context, body.format, body.messages])
    try:
        new = Port(stream).record_once(body.messages, body.format, idempotency_key, digest)
    except KeyReused:
        detail = "That Idempotency-Key was used for other messages. Choose a new one."
        raise HTTPException(409, detail) from None
    return _reply(stream, new)


@route("PUT", "/messages")
@creating
def sync_messages(
    opened: Opened, name: Name, body: NewMessages, context: ContextName = "main"
) -> Recorded:
    """Make the history match the caller's own list

    What is new in it is recorded. An edit or a rewind hides messages, and loses none.
    """
    stream = _to_record_in(opened, name, context, body)
    return _reply(stream, stream.sync(body.messages, format=body.format))


@route("POST", "/rewind")
def rewind(opened: Opened, name: Name, body: Rewind, context: ContextName = "main") -> Recorded:
    """Keep the first messages, and hide the rest"""
    stream = context_of(opened, name, context)
    stream.rewind(body.length)
    return _reply(stream, [])


@route("GET", "/timeline")
def get_timeline(
    opened: Opened,
    name: Name,
    after: Annotated[str, Query(description="The ref of the last message seen.")] = "",
    limit: Limit = PAGE,
) -> Timeline:
    """List every message ever recorded, in every context, in order"""
    inspection = Inspection(opened.existing(name))
    moments = inspection.timeline(limit + 1, after=inspection.seq_of(after) if after else 0)
    some = [moment.message for moment in moments]
    last = some[limit - 1].ref if len(some) > limit else None
    return Timeline(list(map(Message.of, some[:limit])), last)


@route("GET", "/search")
def search(opened: Opened, name: Name, query: str, limit: Limit = 10) -> Hits:
    """Search the conversation, its project and its user's memory, best first"""
    hits = opened.existing(name).search(query, limit)
    return Hits([Hit.picked(asdict(hit)) for hit in hits])


@route("GET", "/recall/{ref}")
def recall(opened: Opened, name: Name, ref: Annotated[Segment, Path()]) -> Recalled:
    """Get the whole original text behind a ref"""
    return Recalled(ref, opened.existing(name).recall(ref))


def _to_record_in(opened: Opened, name: str, context: str, body: NewMessages) -> Context:
    try:
        return context_of(opened, name, context)
    except NotFound:
        # A request that is refused must not leave an empty conversation or context behind.
        check_name(context, "A context's name")
        read_all(body.messages, body.format)
        return opened.open(name).contexts.get_context(context)


def _reply(stream: Context, new: list[messages.Message]) -> Recorded:
    calls = list(map(Call.of, stream.pending_calls))
    return Recorded(list(map(Message.of, new)), stream.finished, calls)


def _digest(request: list[Any]) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
