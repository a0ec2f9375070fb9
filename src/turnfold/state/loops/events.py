"""What loop detection learns from, besides messages."""

from turnfold.events.log import ContextEvent, Event


class Acted(ContextEvent, frozen=True, tag="action.recorded"):
    """A call and its result, from a caller who keeps no messages."""

    name: str
    arguments: str
    result: str
    error: str = ""


class LimitsSet(Event, frozen=True, tag="loops.limits_set"):
    """Thresholds for one tool, or with `tool` empty, for all."""

    tool: str
    limits: dict[str, bool | int]


class Restarted(Event, frozen=True, tag="loops.restarted"):
    """New work has begun: no context's loops count against it."""


class Lifted(ContextEvent, frozen=True, tag="loops.lifted"):
    blocks: tuple[str, ...]


class Progressed(ContextEvent, frozen=True, tag="loops.progressed"):
    """The plan moved on, so what comes next does not continue an earlier pattern."""


class Escalated(ContextEvent, frozen=True, tag="loops.escalated"):
    subtask: str
    failures: int
    reason: str
