"""Where each topic's events are defined, so that any stored event can be read at any time."""

import functools
import operator
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from turnfold.errors import StoreError
from turnfold.events.log import Event

HOMES = {
    "action": "turnfold.state.loops",
    "loops": "turnfold.state.loops",
    "plan": "turnfold.state.plan",
    "project": "turnfold.projects.source",
    "user": "turnfold.events.users",
    "value": "turnfold.state.values",
    "values": "turnfold.state.values",
    "workspace": "turnfold.state.workspace",
}
"""Importing a topic's home must define all of its events. Any other topic is in `events.core`."""


@functools.cache
def event_type(topic: str) -> Any:
    """The union of a topic's event classes."""
    import_module(HOMES.get(topic, "turnfold.events.core"))
    kinds = [kind for kind in _descendants(Event) if kind.topic() == topic]
    if not kinds:
        raise StoreError(f"The log has '{topic}' events, from a newer turnfold. Upgrade turnfold.")
    return functools.reduce(operator.or_, kinds)


def _descendants(kind: type[Event]) -> Iterator[type[Event]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
