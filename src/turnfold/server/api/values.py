"""Values and their history."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Path
from msgspec import UNSET, UnsetType

from turnfold.errors import NotFound
from turnfold.messages import Json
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
from turnfold.server.api.scope import CONVERSATION, Name
from turnfold.server.opened import Opened
from turnfold.state.values import as_json

route = Routes(CONVERSATION + "/values", "values")

Key = Annotated[Segment, Path()]


class Value(Reply):
    """What JSON cannot hold, such as a date or bytes stored from Python, is given as text."""

    key: str
    value: Any


class PastValue(Reply):
    value: Any
    timestamp: datetime
    context: str | None
    taken_back: bool


class NewValue(Body):
    value: Any


class NewValues(Body):
    values: Json


class KeyOptions(Body):
    """`limit` keeps only that many of the newest values; null lifts it."""

    show_in_brief: bool | UnsetType = UNSET
    limit: int | UnsetType | None = UNSET


@route("GET")
def list_values(opened: Opened, name: Name, offset: Offset = 0, limit: Limit = PAGE) -> Page[Value]:
    """List each key's latest value"""
    values = opened.existing(name).values
    keys = values.keys()[offset : offset + limit + 1]
    return page([Value(key, as_json(values.get(key))) for key in keys], offset, limit)


@route("PATCH")
def update_values(opened: Opened, name: Name, body: NewValues) -> Done:
    """Set several keys, all or none"""
    opened.existing(name).values.update(body.values)
    return Done()


@route("GET", "/{key}")
def get_value(opened: Opened, name: Name, key: Key) -> Value:
    """Get a key's latest value"""
    values = opened.existing(name).values
    if key not in values:
        raise NotFound(f"The key {key!r:.80} has no value.")
    return Value(key, as_json(values.get(key)))


@route("PUT", "/{key}")
def set_value(opened: Opened, name: Name, key: Key, body: NewValue) -> Value:
    """Replace a key's history with one value"""
    opened.existing(name).values.set(key, body.value)
    return Value(key, body.value)


@route("POST", "/{key}")
def add_value(opened: Opened, name: Name, key: Key, body: NewValue) -> Value:
    """Append a value to a key's history"""
    opened.existing(name).values.add(key, body.value)
    return Value(key, body.value)


@route("DELETE", "/{key}")
def remove_value(opened: Opened, name: Name, key: Key) -> Done:
    """Remove a key and its history"""
    if not opened.existing(name).values.remove(key):
        raise NotFound(f"The key {key!r:.80} has no value.")
    return Done()


@route("PATCH", "/{key}")
def configure_key(opened: Opened, name: Name, key: Key, body: KeyOptions) -> Done:
    """Show a key to the model or hide it, or limit its history"""
    values = opened.existing(name).values
    if body.limit is not UNSET:
        values.limit_history(body.limit, key)
    if body.show_in_brief is not UNSET:
        (values.show_in_brief if body.show_in_brief else values.hide_from_brief)(key)
    return Done()


@route("GET", "/{key}/history")
def get_value_history(
    opened: Opened, name: Name, key: Key, offset: Offset = 0, limit: Limit = PAGE
) -> Page[PastValue]:
    """List a key's values, oldest first"""
    some = opened.existing(name).values.get_timed_history(key)[offset : offset + limit + 1]
    past = [PastValue(as_json(t.value), t.timestamp, t.context, t.taken_back) for t in some]
    return page(past, offset, limit)
