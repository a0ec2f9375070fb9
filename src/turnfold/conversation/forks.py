"""A new conversation as another stood before one of its model calls.

With the same settings, the log is copied up to that call's prompt, so refs and prompts stay as they
were. With others, everything but the prompts is copied, and each prompt is built again in its turn.
Events then get other numbers, so such a fork has refs of its own.
"""

from collections.abc import Iterable
from itertools import groupby, islice
from typing import Any, cast

from msgspec.structs import replace

from turnfold.conversation.context import Context
from turnfold.conversation.core import Core
from turnfold.events import core as events
from turnfold.events.core import Folded, Prompted, Reason, ToolsOffered
from turnfold.events.log import Event, Record
from turnfold.events.users import Forked, UserSet
from turnfold.state.history import message_of
from turnfold.store.database import Database
from turnfold.store.journal import Journal

_MADE_WITH_PROMPTS = ("prompt", "fold", "tools", "project", "request")
_SIZE_SETTINGS = {"budget", "window", "auto"}
_LONGEST_REPLY = 200  # in messages


def copy(old: Journal, upto: int, origin: Forked, database: Database, name: str) -> None:
    with database.session(write=True):
        new = Journal(database, name, first=old.get(1))
        with new.writing():
            for record in old.read(None, after=1, upto=upto):
                new.emit(record.event, at=record.time)
            new.emit(origin)


def first_event(old: Journal) -> Record:
    """For a fork that is folded anew. An old ref must fail there, and not find other text."""
    first = old.get(1)
    mark = cast(events.Created, first.event).mark
    return replace(first, event=events.Created(mark[::-1] if mark != mark[::-1] else f"{mark[0]}y"))


def fold_anew(
    old: Journal, upto: int, origin: Forked, core: Core, start: Iterable[Event], given: set[str]
) -> None:
    """Fill `core`'s log: the events at its `start`, then the old ones but for settings `given`."""
    new, moved = core.log, {0: 0}
    at = 0.0
    core.clock = lambda: at
    context = Context(core, origin.context)
    given = given | _SIZE_SETTINGS if given & _SIZE_SETTINGS else given
    with new.writing():
        for event in (*start, origin):
            new.emit(event, at=0)
    # One transaction for each call, so that other writers are not kept waiting.
    records = old.read(None, after=1, upto=upto)
    for is_prompt, some in groupby(records, lambda record: isinstance(record.event, Prompted)):
        with new.writing():
            for record in some:
                if is_prompt and record.event.key == origin.context:
                    new.replayed_time = record.time
                    at = cast(Prompted, record.event).at or record.time / 1e6
                    _prompt_again(old, cast(Prompted, record.event), context)
                elif kept := _carried(record.event, moved, given):
                    moved[record.seq] = new.emit(kept, at=record.time).seq
    new.replayed_time = 0
    with new.writing():
        new.emit(origin)


def call_of(log: Journal, seq: int) -> int | None:
    """The model call that gave a reply. For another message, the first call that came after it."""
    with log.reading():
        context = (record := log.get(seq)).event.key
        if message_of(record).role != "assistant":
            found = next(log.read("prompt", context, after=seq), None)
        elif found := next(log.read("prompt", context, upto=seq, reverse=True), None):
            between = islice(
                log.read("message", context, after=found.seq, upto=seq), _LONGEST_REPLY
            )
            turns = groupby(message_of(each).role == "assistant" for each in between)
            if sum(is_reply for is_reply, _ in turns) > 1:  # that prompt had had its reply
                found = None
    return cast(Prompted, found.event).number if found else None


def _prompt_again(old: Journal, prompted: Prompted, context: Context) -> None:
    fold = cast(Folded, old.get(prompted.base).event)
    tools = cast(ToolsOffered, old.get(fold.tools).event).schemas if fold.tools else None
    context.prompt(tools, focus=fold.focus, fold=prompted.reason == Reason.ASKED)


def _carried(event: Event, moved: dict[int, int], given: set[str]) -> Event | None:
    """The event as the fork is to have it, with its numbers of other events changed to the new."""
    changes: dict[str, Any] = {}
    match event:
        case _ if event.topic() in _MADE_WITH_PROMPTS or isinstance(event, Forked):
            return None
        case UserSet() if "memory" in given:
            return None
        case events.SystemSet(context="main") if "system" in given:
            return None
        case events.Configured():
            changes = dict.fromkeys(given.intersection(event.__struct_fields__))
        case events.Appended():
            changes = {"unseen": tuple(moved[seq] for seq in event.unseen)}
        case events.Rewound():
            changes = {"upto": moved[event.upto], "repeated": moved[event.repeated]}
        case events.Unpinned():
            changes = {"pin": moved[event.pin]}
        case events.Branched():
            changes = {
                "system": tuple(moved[seq] for seq in event.system if seq in moved),
                "spans": tuple(
                    replace(span, first=moved[span.first], last=moved[span.last])
                    for span in event.spans
                ),
            }
    return replace(event, **changes)
