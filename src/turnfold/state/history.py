"""A context's messages: which of them are visible, and where its newest turn stands."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import cast

from msgspec import Struct

from turnfold.events.core import Appended, Branched, CallStarted, Rewound, Said, Span, SystemSet
from turnfold.events.log import Log, Record, View
from turnfold.formats.registry import provider
from turnfold.messages import Message, ToolCall
from turnfold.tokens import MESSAGE_OVERHEAD


class Call(Struct, array_like=True):
    """A call of the newest turn. `result` is the `seq` of its answer, once it has one."""

    id: str
    name: str
    seq: int
    part: int
    result: int = 0
    runner: str = ""


class History(View):
    system: list[int] = []
    spans: list[Span] = []
    tokens: int = 0
    calls: list[Call] = []
    in_turn: bool = False
    finished: bool = False
    cut: bool = False
    """Whether hidden messages follow the last span, so that it must not grow over them."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("message", self.key), ("history", self.key)]

    @property
    def length(self) -> int:
        return sum(span.count for span in self.spans)

    @property
    def last(self) -> int:
        return self.spans[-1].last if self.spans else 0

    def waiting(self, call_id: str) -> Call | None:
        return next((c for c in self.calls if c.id == call_id and not c.result), None)

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Appended():
                self._append(record)
            case SystemSet():
                self.system = [*([] if event.replaces else self.system), record.seq]
            case CallStarted():
                if call := self.waiting(event.call_id):
                    call.runner = event.runner
            case Branched():
                self.system, self.spans = list(event.system), list(event.spans)
                self.tokens = event.tokens
                self._find_turn(log)
            case Rewound():
                self._rewind(event.upto, log)

    def _append(self, record: Record) -> None:
        seq = record.seq
        if self.spans and (span := self.spans[-1]).context == self.key and not self.cut:
            self.spans[-1] = Span(self.key, span.first, seq, span.count + 1)
        else:
            self.spans.append(Span(self.key, seq, seq, 1))
        self.cut = False
        self.tokens += size_of(record)
        self._follow_turn(record)

    def _follow_turn(self, record: Record) -> None:
        message = message_of(record)
        if message.role == "assistant":
            if not self.in_turn:
                self.calls = []
            self.calls += [
                Call(part.id, part.name, record.seq, index)
                for index, part in enumerate(message.parts)
                if isinstance(part, ToolCall)
            ]
        for result in message.tool_results:
            if call := self.waiting(result.call_id):
                call.result = record.seq
        self.in_turn = message.role == "assistant"
        if message.role != "system":
            is_reply = self.in_turn and not self.calls
            is_last_word = is_reply and not provider(message.format).goes_on(message)
            self.finished = is_last_word and not cast(Appended, record.event).unseen

    def _rewind(self, upto: int, log: Log) -> None:
        hidden = list(backwards(log, self.spans, after=upto))
        self.tokens -= sum(map(size_of, hidden))
        self.spans = [span for span in self.spans if span.first <= upto]
        if self.spans:
            span = self.spans[-1]
            gone = sum(record.seq <= span.last for record in hidden)
            self.spans[-1] = Span(span.context, span.first, upto, span.count - gone)
        self.cut = True
        self._find_turn(log)

    def _find_turn(self, log: Log) -> None:
        tail: list[Record] = []
        for record in backwards(log, self.spans):
            role = message_of(record).role
            if tail and role != "assistant" and message_of(tail[-1]).role == "assistant":
                break
            tail.append(record)
        self.calls, self.in_turn, self.finished = [], False, False
        for record in reversed(tail):
            self._follow_turn(record)


def message_of(record: Record) -> Message:
    return cast(Message, record.message)


def size_of(record: Record) -> int:
    return MESSAGE_OVERHEAD + sum(cast(Said, record.event).tokens)


def recorded(
    log: Log,
    context: str | None = None,
    *,
    after: int = 0,
    upto: int | None = None,
    reverse: bool = False,
) -> Iterator[Record]:
    """Every message of a context, or of all, hidden ones and system prompts included."""
    streams = (
        log.read(topic, context, after=after, upto=upto, reverse=reverse)
        for topic in ("message", "history")
    )
    records = heapq.merge(*streams, key=lambda record: record.seq, reverse=reverse)
    return (record for record in records if record.message)


def forwards(log: Log, spans: Sequence[Span], skip: int = 0, after: int = 0) -> Iterator[Record]:
    for span in spans:
        if skip < span.count and after < span.last:
            start = max(after, span.first - 1)
            yield from log.read("message", span.context, after=start, upto=span.last, skip=skip)
        skip = max(0, skip - span.count)


def backwards(log: Log, spans: Sequence[Span], after: int = 0, skip: int = 0) -> Iterator[Record]:
    for span in reversed(spans):
        if span.last <= after:
            return
        if skip < span.count:
            start = max(after, span.first - 1)
            yield from log.read(
                "message", span.context, after=start, upto=span.last, reverse=True, skip=skip
            )
        skip = max(0, skip - span.count)


def between(log: Log, spans: Sequence[Span], start: int, stop: int) -> list[Record]:
    """The messages at positions `start` to `stop`, reached from the nearer end."""
    length = sum(span.count for span in spans)
    if start < length - stop:
        return list(islice(forwards(log, spans, start), stop - start))
    return list(islice(backwards(log, spans, skip=length - stop), stop - start))[::-1]
