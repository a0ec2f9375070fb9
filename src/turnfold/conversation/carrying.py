"""Carrying what one conversation holds into another, which may hold things of its own."""

import heapq

from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.state.loops.events import LimitsSet
from turnfold.state.values import as_json, storable
from turnfold.state.values.events import KeyLimited
from turnfold.state.workspace.facts import SandboxSet
from turnfold.state.workspace.source import Extensions


def check_storable(source: Conversation) -> None:
    """Raises if a value can live only in memory."""
    with log_of(source).reading():
        for record in log_of(source).read("value"):
            storable(log_of(source), record)


def carry_state(source: Conversation, target: Conversation) -> None:
    """Values, workspace, pins and thresholds. Carrying the same ones again doubles no value."""
    old, new = log_of(source), log_of(target)
    with old.reading(), new.writing():
        for key in source.values:
            history = source.values.get_history(key)
            stored = target.values.get_history(key)[-len(history) :]
            # As JSON, since objects may not compare, and equal sets may differ in their order.
            if repr(as_json(stored)) != repr(as_json(history)):
                for value in history:
                    target.values.add(key, value)
        for topic in ("value", "values", "workspace", "loops"):
            for record in old.read(topic):
                match event := record.event:
                    case KeyLimited():
                        target.values.limit_history(event.limit or None, event.name)
                    case SandboxSet():
                        target.workspace.update_sandbox(event.fields)
                    case _ if topic in ("values", "workspace") or isinstance(event, LimitsSet):
                        new.emit(event)
        for text in source.pins.values():
            target.pin(text)


def carry_extensions(source: Conversation, target: Conversation) -> None:
    """The sections and recovery rules that were added, which are functions and in no log."""
    log_of(target).local["workspace"] = Extensions.of(log_of(source))


def carry_work(source: Conversation, target: Conversation) -> None:
    """Messages, actions and plan, unless the target has its own to resume. Probes in any case."""
    old, new = log_of(source), log_of(target)
    with old.reading(), new.writing():
        for name in source.contexts.get_context_names():
            if not (context := target.contexts.get_context(name)).messages:
                context.extend(source.contexts.get_context(name).messages)
        if target.plan.goal is None:
            for record in heapq.merge(old.read("plan"), old.read("action"), key=lambda r: r.seq):
                new.emit(record.event)
        target.plan.update_probe_state(source.plan.probe_state)
