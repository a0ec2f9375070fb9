"""Moving a whole log in or out of a store, and one conversation's state into another."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation, existing
from turnfold.errors import check_name
from turnfold.events.log import Record
from turnfold.state.loops.events import LimitsSet
from turnfold.state.plan import Goal
from turnfold.state.values import as_json, storable
from turnfold.state.values.events import KeyLimited
from turnfold.state.workspace.facts import SandboxSet
from turnfold.state.workspace.source import Extensions
from turnfold.store import catalog
from turnfold.store.database import Database, Location, connect
from turnfold.store.journal import Journal


def records_of(conversation: Conversation) -> tuple[int, Iterator[Record]]:
    """How many events the log has now, and those events, also while others append."""
    log = log_of(conversation)
    with log.reading():
        head = log.head

    def records() -> Iterator[Record]:
        with log.reading():
            yield from log.read(None, upto=head)

    return head, records()


def restore(records: Iterable[Record], database: Database, name: str) -> Conversation:
    """A new conversation with exactly these events. A name that is taken is refused."""
    check_name(name, "A conversation's name")
    records = iter(records)
    with database.session(write=True):
        log = Journal(database, name, first=next(records))
        with log.writing():
            for record in records:
                log.emit(record.event, at=record.time)
    return existing(name, database)


def copy_all(named: Mapping[str, Conversation], store: Location) -> list[Conversation]:
    """Copy them all to a store under these names, or none."""
    database = connect(store)
    with database.session(write=True):
        for name, conversation in named.items():
            restore(records_of(conversation)[1], database, name)
    return [existing(name, database) for name in named]


def keep(conversation: Conversation, store: Location, name: str | None = None) -> str:
    """Copy a conversation to a store. A name that is taken gets a number."""
    database, base = connect(store), name or conversation.name
    with database.session(write=True):
        taken = {row.name for row in catalog.find(database, base)}
        names = (f"{base}-{number}" if number > 1 else base for number in count(1))
        free = next(name for name in names if name not in taken)
        restore(records_of(conversation)[1], database, free)
    return free


def check_storable(source: Conversation) -> None:
    """Raises if a value can live only in memory."""
    with log_of(source).reading():
        for record in log_of(source).read("value"):
            storable(log_of(source), record)


def move_to_goal(
    old: Conversation, new: Conversation, goal: str | Goal, *, with_work: bool
) -> bool:
    """Resume or start the goal in `new`, with what `old` holds. True if it was resumed."""
    with log_of(new).writing():
        if with_work or new.plan.goal is None:
            _carry_state(old, new)
        if with_work:
            _carry_work(old, new)
        resumed = new.plan.load_or_init(goal)
    # Added sections and recovery rules are functions, and so in no log.
    log_of(new).local["workspace"] = Extensions.of(log_of(old))
    return resumed


def _carry_state(source: Conversation, target: Conversation) -> None:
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


def _carry_work(source: Conversation, target: Conversation) -> None:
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
