"""Loop detection over a context's log, and its part in prompts and in dispatch."""

import copy
import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import ClassVar

from msgspec import field

from turnfold.events.core import Appended, Branched, Rewound, Span
from turnfold.events.log import Event, Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.messages import OWN_TOOLS, ToolCall
from turnfold.state.history import backwards, message_of
from turnfold.state.loops import wording
from turnfold.state.loops.detector import Detector
from turnfold.state.loops.events import Acted, LimitsSet
from turnfold.state.loops.trail import Place
from turnfold.state.loops.watch import Watch

REPLAYED = 120
"""How far back a rewind or a branch looks for patterns, in messages."""


class Watched(View):
    version: ClassVar[int] = 5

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
        fresh.trail.blocks = {k: b for k, b in self.watch.trail.blocks.items() if b.at.seq < floor}
        for past in heapq.merge(*streams, key=lambda past: past.seq):
            if not isinstance(past.event, LimitsSet):
                _feed(fresh, past, log)
        self.watch.trail = fresh.trail


def _feed(watch: Watch, record: Record, log: Log) -> None:
    if isinstance(record.event, Appended):
        watch.hear(message_of(record), Place(record.seq, log.ref(record.seq)))
    else:
        watch.take(record.event, Place(record.seq))


class Loops(Detector):
    """One context's loops. It sees every message that is appended to the context."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context

    @contextmanager
    def _watching(self, *, write: bool = False) -> Iterator[Watch]:
        with self._log.writing() if write else self._log.reading():
            yield self._log.view(Watched, self._context).watch

    def _tell(self, event: Event) -> None:
        self._log.emit(event)


class LoopSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log

    def sections(self, context: str, tokens: int) -> list[Section]:
        return self._blocked(context, 0)

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section]:
        trail = self._log.view(Watched, context).watch.trail
        found = self._blocked(context, since)
        # Only a block that the last prompt showed needs taking back.
        if lifted := [
            call for call, (began, ended) in trail.lifted.items() if began <= since < ended
        ]:
            found.append(Section(wording.LIFTED, "\n".join(lifted), wording.LIFTED_ADVICE))
        if (loop := trail.warning) and trail.told > since:
            found.append(Section(wording.WARNING, loop.what, wording.ADVICE[loop.kind]))
        return found

    def refusal(self, context: str, call: ToolCall) -> str:
        verdict = self._log.view(Watched, context).watch.check(call.name, call.arguments)
        return "" if verdict else wording.refusal(verdict.reason)

    def _blocked(self, context: str, since: int) -> list[Section]:
        blocks = reversed(self._log.view(Watched, context).watch.trail.blocks.values())
        text = "\n".join(dict.fromkeys(block.what for block in blocks if block.at.seq > since))
        return [Section(wording.BLOCKED, text, wording.BLOCK_ADVICE)] if text else []
