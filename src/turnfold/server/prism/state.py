"""A conversation's plan, values and workspace, a page of each at a time."""

from dataclasses import dataclass
from typing import cast

from turnfold.conversation.context import Context, log_of
from turnfold.conversation.conversation import Conversation
from turnfold.messages import Json
from turnfold.server.prism.paging import Page, page_of, sliced
from turnfold.state.plan import Action
from turnfold.state.values import TimedValue
from turnfold.state.values.events import Added
from turnfold.state.values.values import latest, value_of

_SHORT_HISTORY = 8
_KINDS = {
    "files": "file",
    "artifacts": "artifact",
    "analyses": "analysis",
    "databases": "database",
    "apis": "API",
    "models": "model",
}
_TITLES = ("name", "service", "model_type", "summary", "type", "endpoint", "connection")


@dataclass(frozen=True, slots=True)
class Value:
    key: str
    now: TimedValue
    history: Page[TimedValue] | None
    """Newest first. A long one is read only when it is asked for."""


def values_of(conversation: Conversation, page: int, asked: str | None, past: int) -> Page[Value]:
    log, keys = log_of(conversation), conversation.values.keys()

    def value(key: str) -> Value:
        record = latest(log, key)
        assert record
        history = None
        if key == asked or cast(Added, record.event).length <= _SHORT_HISTORY:
            history = sliced(conversation.values.get_timed_history(key)[::-1], past)
        return Value(key, TimedValue(value_of(log, record), record.timestamp), history)

    return page_of(len(keys), page, lambda start, stop: list(map(value, keys[start:stop])))


def actions_of(context: Context, subtask_id: str | None, page: int) -> Page[Action]:
    """The actions of one subtask, newest first."""
    goal = context.plan.goal if subtask_id else None
    subtasks = (subtask for task in (goal.tasks if goal else ()) for subtask in task.subtasks)
    found = next((subtask for subtask in subtasks if subtask.id == subtask_id), None)
    return sliced(list(found.actions)[::-1] if found else [], page)


def workspace_of(conversation: Conversation, page: int) -> Page[tuple[str, str, Json]]:
    """Each thing that is known, with its kind and its title."""
    known = conversation.workspace.to_dict()
    entries = [
        (kind, str(next((fields[name] for name in _TITLES if fields.get(name)), "")), fields)
        for plural, kind in _KINDS.items()
        for fields in known[plural]
    ]
    if entries or len(known["sandbox"]) > 1:
        entries.insert(0, ("sandbox", known["sandbox"]["folder"], known["sandbox"]))
    return sliced(entries, page)
