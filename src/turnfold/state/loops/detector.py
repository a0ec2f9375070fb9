"""Loop detection over a context's log, with its part in prompts and dispatch, or on its own."""

import copy
import heapq
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, ClassVar, Unpack

from msgspec import field, to_builtins

from turnfold.errors import InvalidInput
from turnfold.events.core import Appended, Branched, Rewound, Span
from turnfold.events.log import Event, Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.formats.call_ids import name_parts, with_ids
from turnfold.formats.reader import read
from turnfold.messages import OWN_TOOLS, Json, Message, ToolCall
from turnfold.state.conversion import as_text
from turnfold.state.history import backwards, message_of
from turnfold.state.loops.events import Acted, Lifted, LimitsSet
from turnfold.state.loops.limits import Thresholds, checked
from turnfold.state.loops.patterns import ADVICE, BLOCK_ADVICE, Verdict, Watch
from turnfold.state.loops.steps import call_of

REPLAYED = 120
"""How far back a rewind or a branch looks for patterns, in messages."""


class Watched(View):
    version: ClassVar[int] = 6

    watch: Watch = field(default_factory=Watch)
    earlier: list[Span] = []
    since: int = 0
    """The visible history is `earlier`, then this context's messages after `since`."""
    called: int = 0
    """The `seq` of the newest call to a tool that is not turnfold's."""
    active: int = 0
    """The time of the newest message or action."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        own = [(topic, self.key) for topic in ("message", "history", "action", "loops")]
        return [*own, ("loops", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Branched():
                self._replay(event.spans, record, log)
            case Rewound():
                spans = [*self.earlier, Span(self.key, self.since + 1, record.seq, 1)]
                kept = (span for span in spans if span.first <= event.upto)
                cut = [Span(s.context, s.first, min(s.last, event.upto), 1) for s in kept]
                self._replay(cut, record, log)
            case _:
                _feed(self.watch, record, log)
        if isinstance(event, Appended | Acted):
            calls = record.message.tool_calls if record.message else []
            if isinstance(event, Acted) or any(call.name not in OWN_TOOLS for call in calls):
                self.called = record.seq
            self.active = record.time

    def _replay(self, spans: Sequence[Span], record: Record, log: Log) -> None:
        """Work out the trail afresh from the end of what is now the history."""
        self.earlier, self.since = list(spans[-REPLAYED:]), record.seq
        messages: list[Record] = []
        floor = 0
        for said in backwards(log, self.earlier):
            messages.append(said)
            # Results are of no use without their calls, so go further back for those.
            if len(messages) >= REPLAYED * (10 if message_of(said).tool_results else 1):
                floor = said.seq
                break
        keys = {"", self.key, *(span.context for span in spans)}
        streams = [messages[::-1]]
        for topic, key in [("action", self.key), *(("loops", key) for key in sorted(keys))]:
            newest = log.read(topic, key, after=floor, upto=record.seq, reverse=True)
            streams.append(list(islice(newest, REPLAYED))[::-1])
        fresh = Watch(copy.deepcopy(self.watch.allowances))
        fresh.trail.blocks = {
            k: b for k, b in self.watch.trail.blocks.items() if b.loop.seq < floor
        }
        for past in heapq.merge(*streams, key=lambda past: past.seq):
            if not isinstance(past.event, LimitsSet):
                _feed(fresh, past, log)
        self.watch.trail = fresh.trail


def _feed(watch: Watch, record: Record, log: Log) -> None:
    if isinstance(record.event, Appended):
        watch.hear(message_of(record), record.seq, log.ref(record.seq))
    else:
        watch.take(record.event, record.seq)


class Loops:
    """One context's loops. It sees every message that is appended to the context."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context

    @property
    def verdict(self) -> Verdict:
        """The judgement after the latest message or recorded action."""
        with self._watching() as watch:
            return watch.trail.verdict

    def check(self, name: str, args: Any = None) -> Verdict:
        """Whether this call may run: false, with a `reason`, if it is blocked. Records nothing."""
        name, arguments = _tool(name), _arguments(args)
        with self._watching() as watch:
            return watch.check(name, arguments)

    def record_action(
        self, name: str, args: Any = None, result: Any = "", error_msg: Any = ""
    ) -> bool:
        """Record a call and its result without messages. False means that the call is blocked."""
        output = "" if result is None else as_text(result, "The result")
        error = as_text(error_msg, "The error") if error_msg else ""
        acted = Acted(self._context, _tool(name), _arguments(args), output, error)
        with self._watching(write=True) as watch:
            self._tell(acted)
            return bool(watch.trail.verdict)

    def unblock(self, name: str | None = None, args: Any = None) -> int:
        """Lift one call's block, a tool's, or with no name, all. Returns how many were lifted.

        `name` may also be a block's `id` or `action`, as `get_loop_summary` gives them.
        """
        if name is not None or args is not None:
            name = _tool(name)
        key = None if args is None else call_of(name or "", _arguments(args)).key
        with self._watching(write=True) as watch:
            calls = [block.call for block in watch.trail.blocks.values()]
            named = [call for call in calls if name in (None, call.name, call.key, call.label)]
            if keys := tuple(call.key for call in named if key in (None, call.key)):
                self._tell(Lifted(self._context, keys))
            return len(keys)

    def configure(self, tool: str | None = None, **thresholds: Unpack[Thresholds]) -> None:
        """Set thresholds for all tools or for one. They apply to the calls that follow."""
        tool = "" if tool is None else _tool(tool)
        wanted = checked(thresholds, tool)
        with self._watching(write=True) as watch:
            now = watch.allowances.chosen.get(tool, {})
            if changed := {name: value for name, value in wanted.items() if now.get(name) != value}:
                self._tell(LimitsSet(tool, changed))

    def get_loop_summary(self) -> Json:
        """The newest loops, how often each action took part in one, and the blocks in force."""
        with self._watching() as watch:
            loops = to_builtins(watch.tally.loops)
            blocks = [
                {"id": block.call.key, "name": block.call.name, "action": block.call.label}
                | {
                    name: getattr(block.loop, name)
                    for name in ("kind", "description", "seq", "ref")
                }
                for block in watch.trail.blocks.values()
            ]
            return {
                "loops": [{k: v for k, v in loop.items() if k != "subject"} for loop in loops],
                "loop_counts": dict(watch.tally.counts),
                "blocked_actions": blocks,
                "total_loops": watch.tally.total,
                "wasted_calls": watch.tally.wasted,
            }

    @contextmanager
    def _watching(self, *, write: bool = False) -> Iterator[Watch]:
        with self._log.writing() if write else self._log.reading():
            yield self._log.view(Watched, self._context).watch

    def _tell(self, event: Event) -> None:
        self._log.emit(event)


class LoopDetector(Loops):
    """Loop detection in memory, for any agent: give it each message, or each action."""

    def __init__(self, **thresholds: Unpack[Thresholds]) -> None:
        self._watch, self._lock, self._context = Watch(), threading.RLock(), "main"
        self.configure(**thresholds)

    def append(self, message: Any) -> Verdict:
        """Take in a message or a whole response, in any format, and return the verdict."""
        messages = [message] if isinstance(message, Message) else read(message)
        with self._watching() as watch:
            seq, trail = watch.seq + 1, watch.trail
            for index, each in enumerate(messages):
                waiting = ((i, c[0].name) for i, c in trail.open.items() if c[0].turn == trail.turn)
                ids = name_parts(each, f"{seq}_{index}", waiting)
                watch.hear(with_ids(each, ids), seq, each.ref)
            return trail.verdict

    @contextmanager
    def _watching(self, *, write: bool = False) -> Iterator[Watch]:
        with self._lock:
            yield self._watch

    def _tell(self, event: Event) -> None:
        self._watch.take(event, self._watch.seq + isinstance(event, Acted))


class LoopSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log

    def sections(self, context: str, tokens: int) -> list[Section]:
        return self._blocked(context, 0)

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section]:
        trail, found = self._log.view(Watched, context).watch.trail, self._blocked(context, since)
        # Only a block that the last prompt showed needs taking back.
        lifted = (call for call, (began, ended) in trail.lifted.items() if began <= since < ended)
        if text := "\n".join(lifted):
            found.append(Section("No longer blocked", text, "You may make these calls again."))
        if (loop := trail.warning) and trail.told > since:
            found.append(
                Section("You may be going in circles", loop.description, ADVICE[loop.kind])
            )
        return found

    def refusal(self, context: str, call: ToolCall) -> str:
        return refusal(self._log.view(Watched, context).watch.check(call.name, call.arguments))

    def _blocked(self, context: str, since: int) -> list[Section]:
        blocks = reversed(self._log.view(Watched, context).watch.trail.blocks.values())
        text = "\n".join(dict.fromkeys(b.loop.description for b in blocks if b.loop.seq > since))
        return [Section("Blocked calls", text, BLOCK_ADVICE)] if text else []


def refusal(verdict: Verdict) -> str:
    """What to answer in place of running a call; empty if it may run."""
    return "" if verdict else f"[turnfold] Not run. {verdict.reason}"


def _tool(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InvalidInput(f"A tool's name must be text, and not blank: got {ascii(name)[:80]}.")
    return name


def _arguments(args: Any) -> str:
    return "{}" if args is None else as_text(args, "The arguments")
