"""The read-only view of a conversation, for the inspector, the HTTP API and the command line.

Each method reads one moment of the log and returns values that stay as they are, so its caller
takes no lock. Two calls may see different moments: read `version` first, and look again when it
has changed.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.forks import call_of
from turnfold.conversation.prompt import entries_of
from turnfold.conversation.usage import Bill, charges_in
from turnfold.errors import NotFound
from turnfold.events.core import Folded, Prompted, SystemSet, ToolsOffered
from turnfold.events.log import Log, Record
from turnfold.fold.entries import show
from turnfold.messages import Json, Message, Opaque, leaves
from turnfold.state.history import History, forwards, message_of, recorded, size_of
from turnfold.state.plan.actions import action_history
from turnfold.state.plan.tree import Replanned, Tree
from turnfold.state.sent import Sent
from turnfold.state.values import TimedValue
from turnfold.state.values.events import Added, Keys
from turnfold.state.values.values import history, timed
from turnfold.state.visibility import TakenBack

Mark = Literal["", "taken back", "replaced", "compacted", "attempt failed", "no reply"]
Test = Callable[[str], bool]

_BATCH = 160
_REMEMBERED_PHRASES = 8
_MOST_RECORDED = 5


class Call(Struct, frozen=True, gc=False):
    """A model call as numbers: a `Prompted` without its text."""

    number: int
    seq: int
    time: int
    tokens: int
    budget: int
    sizes: tuple[int, int, int, int]
    cached: int
    full: int
    reason: str

    @classmethod
    def of(cls, record: Record) -> "Call":
        p = cast(Prompted, record.event)
        place = p.number, record.seq, record.time
        return cls(*place, p.tokens, p.budget, p.sizes, p.cached, p.full, p.reason)

    @property
    def counted(self) -> int:
        return sum(self.sizes)

    @property
    def scale(self) -> float:
        """From our count to the provider's, which is the one that the budget limits."""
        return self.tokens / self.counted if self.counted else 1.0


class Moment(Struct, frozen=True):
    """A recorded message. `mark` says why it is not live, or how its side context ended."""

    seq: int
    message: Message
    tokens: int
    mark: Mark


class Replan(Struct, frozen=True):
    reason: str
    replaced: list[str]


class Inspection:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._log = log_of(conversation)

    @property
    def version(self) -> tuple[int, int, int]:
        """It changes with every event, and when another conversation takes the name."""
        with self._log.reading():
            return self._log.id, self._log.head, self._log.get(self._log.head).time

    def bill(self) -> Bill:
        return Bill.of(charges_in(self._log))

    def totals(self) -> dict[str, Sent]:
        """What each context has sent, in the order in which they were made."""
        with self._log.reading():
            names = self.conversation.contexts.get_context_names()
            return {name: replace(self._log.view(Sent, name)) for name in names}

    # Calls

    def calls(self, context: str) -> list[Call]:
        """Every call. They are read once, and then only the new ones."""
        log = self._log
        with log.reading():
            calls: list[Call] = log.local.setdefault(f"calls.{log.rollbacks}.{context}", [])
            calls += map(Call.of, log.read("prompt", context, after=calls[-1].seq if calls else 0))
            return calls.copy()

    def some_calls(self, context: str, skip: int, most: int) -> list[Call]:
        with self._log.reading():
            return list(map(Call.of, islice(self._log.read("prompt", context, skip=skip), most)))

    def sighting(self, context: str, holds: Test) -> "Sighting":
        """Which calls held a text that passes the test. Equal tests share what was read."""
        log = self._log
        with log.reading():
            known: dict[Any, _Search] = log.local.setdefault("sightings", {})
            key = log.rollbacks, context, holds
            search = known.pop(key) if key in known else _Search(log, context, holds)
            known[key] = search
            if len(known) > _REMEMBERED_PHRASES:
                del known[next(iter(known))]
        while True:  # in batches, so that an agent which shares this log is not kept waiting
            with log.reading():
                if not search.go_on():
                    return Sighting(search.stays.copy(), search.recorded.copy())

    # Messages

    @property
    def id(self) -> int:
        """The conversation's number in its store."""
        return self._log.id

    def updated(self) -> datetime:
        with self._log.reading():
            return self._log.get(self._log.head).timestamp

    def call_of(self, ref: str) -> int | None:
        """The model call that a message belongs to."""
        with self._log.reading():
            return call_of(self._log, seq) if (seq := self._log.seq_of(ref)) else None

    def seq_of(self, ref: str) -> int:
        """Where a ref stands in the log."""
        with self._log.reading():
            if seq := self._log.seq_of(ref):
                return seq
        raise NotFound(f"Nothing in this conversation has the ref {ascii(ref)[:60]}.")

    def message(self, ref: str) -> Moment:
        with self._log.reading():
            if (record := self._log.get(self.seq_of(ref))).message:
                return self._moment(record)
        raise NotFound(f"No message has the ref {ascii(ref)[:60]}.")

    def timeline(
        self, most: int, context: str | None = None, *, after: int | None, before: int | None = None
    ) -> list[Moment]:
        """The messages that follow `after`. If that is None, the last ones ahead of `before`."""
        log = self._log
        with log.reading():
            upto = None if before is None else min(before - 1, log.head)
            found = recorded(log, context, after=after or 0, upto=upto, reverse=after is None)
            return sorted(map(self._moment, list(islice(found, most))), key=lambda each: each.seq)

    def first_request(self, context: str) -> str:
        with self._log.reading():
            records = forwards(self._log, self._log.view(History, context).spans)
            messages = map(message_of, islice(records, _BATCH))
            return next((m.content for m in messages if m.role == "user" and m.content.strip()), "")

    def _moment(self, record: Record) -> Moment:
        return Moment(record.seq, message_of(record), size_of(record), self._mark(record))

    def _mark(self, record: Record) -> Mark:
        log, message, seq = self._log, message_of(record), record.seq
        history = log.view(History, message.context)
        if isinstance(record.event, SystemSet):
            return "" if seq in history.system else "replaced"
        if log.view(TakenBack, message.context).holds(seq):
            return "taken back"
        if not any(span.first <= seq <= span.last for span in history.spans):
            return "compacted"
        if any(result.is_error and result.name == "attempt" for result in message.tool_results):
            return "attempt failed"
        if seq == history.last and not history.finished:
            opening = next(log.read("context", message.context), None)
            return "no reply" if opening and getattr(opening.event, "temporary", False) else ""
        return ""

    # State

    def value_keys(self) -> list[str]:
        """Also those that hold only notes which were taken back."""
        with self._log.reading():
            return list(self._log.view(Keys).names)

    def latest_value(self, key: str) -> tuple[TimedValue, int]:
        """A key's value, and the length of its history."""
        with self._log.reading():
            if not (record := next(history(self._log, key), None)):
                raise NotFound(f"There is no value named {key!r}.")
            return timed(self._log, record), cast(Added, record.event).length

    def replans(self) -> dict[str, list[Replan]]:
        """Those of the present goal, oldest first, by their task's description."""
        found: dict[str, list[Replan]] = {}
        with self._log.reading():
            tree = self._log.view(Tree)
            for record in self._log.read("plan", "", after=tree.goal) if tree.goal else ():
                if isinstance(event := record.event, Replanned):
                    replaced = [tree.subtasks[number].description for number in event.dropped]
                    task = tree.tasks[event.task].description
                    found.setdefault(task, []).append(Replan(event.reason, replaced))
        return found

    def actions(self, contexts: Iterable[str]) -> list[Json]:
        """Every action of these contexts in order, each with the subtask that it was made for."""
        with self._log.reading():
            return action_history(self._log, contexts)

    def last_context_of(self, subtask_id: str) -> str:
        """The context that last worked on a subtask."""
        with self._log.reading():
            nodes = (n for n in self._log.view(Tree).in_order() if n.id == subtask_id and n.stints)
            return next((node.stints[-1].context for node in nodes), "main")


class Stay(Struct, frozen=True):
    """A run of calls that held a phrase in the same kinds of entry."""

    first: int
    last: int
    kinds: frozenset[str]
    left_because: str | None = None
    """The reason for the fold after which it was nowhere in the prompt."""


class Sighting(Struct, frozen=True):
    stays: list[Stay]
    recorded: list[Message]
    """If no prompt held the phrase: the first few messages, of any context, that do."""

    @property
    def calls(self) -> int:
        return sum(stay.last - stay.first + 1 for stay in self.stays)

    def holds(self, number: int) -> bool:
        return any(stay.first <= number <= stay.last for stay in self.stays)


class _Search:
    """Reads the stored prompts in order, so text that was clipped away does not count as seen."""

    def __init__(self, log: Log, context: str, holds: Test) -> None:
        self.stays: list[Stay] = []
        self.recorded: list[Message] = []
        self._log = log
        self._context = context
        self._holds = holds
        self._last_prompt = self._last_message = self._fold = 0
        self._kinds: frozenset[str] = frozenset()

    def go_on(self) -> bool:
        """Read one batch. False when there was nothing left."""
        return self._read_prompts() or (not self.stays and self._read_messages())

    def _read_prompts(self) -> bool:
        log = self._log
        records = list(islice(log.read("prompt", self._context, after=self._last_prompt), _BATCH))
        prompts = [cast(Prompted, record.event) for record in records]
        if seqs := [entry.seq for p in prompts for entry in p.added if entry.seq]:
            # One query puts them in the log's cache, where each would otherwise take its own.
            list(log.read("message", self._context, after=min(seqs) - 1, upto=max(seqs)))
        for record, prompted in zip(records, prompts, strict=True):
            self._take(prompted)
            self._last_prompt = record.seq
        return bool(records)

    def _read_messages(self) -> bool:
        if len(self.recorded) >= _MOST_RECORDED:
            return False
        records = list(islice(recorded(self._log, after=self._last_message), _BATCH))
        self.recorded += (m for m in map(message_of, records) if self._is_in(_texts_of(m)))
        del self.recorded[_MOST_RECORDED:]
        self._last_message = records[-1].seq if records else self._last_message
        return bool(records)

    def _take(self, prompted: Prompted) -> None:
        log, entries, kinds = self._log, prompted.added, set(self._kinds)
        if prompted.base != self._fold:
            fold = cast(Folded, log.get(prompted.base).event)
            entries = (*entries_of(log, fold), *entries)
            tools = cast(ToolsOffered, log.get(fold.tools).event).schemas if fold.tools else []
            kinds = {"tools"} if self._is_in(_strings_in(tools)) else set()
        for entry in entries:
            if entry.kind not in kinds and entry.kind != "pause":
                shown = show(entry, lambda seq: message_of(log.get(seq)))
                kinds |= {entry.kind} if self._is_in(_texts_of(shown)) else set()
        if kinds and kinds == self._kinds:
            self.stays[-1] = replace(self.stays[-1], last=prompted.number)
        elif kinds:
            self.stays.append(Stay(prompted.number, prompted.number, frozenset(kinds)))
        elif self._kinds:
            self.stays[-1] = replace(self.stays[-1], left_because=prompted.reason)
        self._fold, self._kinds = prompted.base, frozenset(kinds)

    def _is_in(self, texts: Iterable[str]) -> bool:
        return any(map(self._holds, texts))


def _texts_of(message: Message) -> Iterator[str]:
    yield message.text
    yield from (call.arguments for call in message.tool_calls)
    yield from _strings_in([part.raw for part in message.parts if isinstance(part, Opaque)])


def _strings_in(data: list[Any]) -> Iterator[str]:
    if data:
        yield json.dumps(data)
        yield from (value for _, value in leaves(data) if isinstance(value, str))
