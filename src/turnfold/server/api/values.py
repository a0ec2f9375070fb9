"""A conversation's values, and their histories."""

from datetime import datetime
from typing import Any

from msgspec import UNSET, UnsetType

from turnfold.errors import NotFound
from turnfold.messages import Json
from turnfold.server.api.endpoints import Reply, Routes
from turnfold.server.api.parameters import (
    Page,
    Paging,
    Segment,
    TheConversation,
)
from turnfold.state.values import as_json

route = Routes("/api/conversations/{name}/values", "values")


class Value(Reply):
    """What JSON cannot hold, such as a date or bytes stored from Python, is given as text."""

    key: str
    value: Any


class PastValue(Reply):
    value: Any
    timestamp: datetime
    context: str | None
    taken_back: bool


@route("GET")
def list_values(conversation: TheConversation, paging: Paging) -> Page[Value]:
    """List each key's latest value"""
    values = conversation.values
    return paging.page(Value(key, as_json(values.get(key))) for key in values.keys()[paging.slice])


@route("PATCH")
def update_values(conversation: TheConversation, *, values: Json) -> None:
    """Set several keys, all or none"""
    conversation.values.update(values)


@route("GET", "/{key}")
def get_value(conversation: TheConversation, key: Segment) -> Value:
    """Get a key's latest value"""
    if key not in conversation.values:
        raise NotFound(f"The key {key!r:.80} has no value.")
    return Value(key, as_json(conversation.values.get(key)))


@route("PUT", "/{key}")
def set_value(conversation: TheConversation, key: Segment, *, value: Any) -> Value:
    """Replace a key's history with one value"""
    conversation.values.set(key, value)
    return Value(key, value)


@route("POST", "/{key}")
def add_value(conversation: TheConversation, key: Segment, *, value: Any) -> Value:
    """Append a value to a key's history"""
    conversation.values.add(key, value)
    return Value(key, value)


@route("DELETE", "/{key}")
def remove_value(conversation: TheConversation, key: Segment) -> None:
    """Remove a key and its history"""
    if not conversation.values.remove(key):
        raise NotFound(f"The key {key!r:.80} has no value.")


@route("PATCH", "/{key}")
def configure_key(
    conversation: TheConversation,
    key: Segment,
    *,
    show_in_brief: bool | UnsetType = UNSET,
    limit: int | UnsetType | None = UNSET,
) -> None:
    """Show a key to the model or hide it, or keep only its newest values. Null lifts a `limit`"""
    values = conversation.values
    if limit is not UNSET:
        values.limit_history(limit, key)
    if show_in_brief is not UNSET:
        (values.show_in_brief if show_in_brief else values.hide_from_brief)(key)


@route("GET", "/{key}/history")
def get_value_history(
    conversation: TheConversation, key: Segment, paging: Paging
) -> Page[PastValue]:
    """List a key's values, oldest first"""
    history = conversation.values.get_timed_history(key)[paging.slice]
    return paging.page(PastValue.of(timed, value=as_json(timed.value)) for timed in history)
