"""What each context may see, and which recorded messages a model may still get.

A message leaves the prompt in one of two ways. One that is *folded*, by turnfold or by a client's
own compaction, can still be searched, recalled and brought to mind. One that is *taken back*, by a
rewind, an edit or a failed attempt, never reaches a model again. The program sees both.

Contexts see each other's messages, with two exceptions. An *isolated* one sees only its own, those
that it branched from and those of its own branches, and none of the shared state. A *private* one
holds a history that a framework decides: no message of it is seen elsewhere, nor the reverse.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import ClassVar

from turnfold.events.core import (
    Abandoned,
    Branched,
    ContextConfigured,
    ContextOpened,
    Rewound,
    Said,
    Span,
    SystemSet,
    ThreadJoined,
)
from turnfold.events.log import Log, Record, View
from turnfold.state.history import History


class Setup(View):
    """How one context was made, and the settings in which it differs from the conversation."""

    version: ClassVar[int] = 2

    parent: str = ""
    isolated: bool = False
    private: bool = False
    own: ContextConfigured = ContextConfigured("")
    thread: tuple[str, str] | None = None
    """The framework's thread that it records, and the agent in that thread."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("context", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case ContextOpened():
                self.parent, self.isolated = event.parent, event.isolated
                self.private = event.private
            case ContextConfigured():
                self.own = event
            case ThreadJoined():
                self.thread = event.thread, event.agent


class TakenBack(View):
    """What one context has taken back. A pair stands for messages with `after < seq <= upto`."""

    version: ClassVar[int] = 2

    ranges: list[tuple[int, int]] = []
    """They are in order, and apart."""
    compacted: list[tuple[int, int]] = []
    inherited: list[Span] = []
    abandoned: bool = False

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("history", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Branched():
                self.inherited = list(event.spans)
            case Rewound(compacted=True):
                self.compacted = _joined([*self.compacted, (event.upto, record.seq)])
                if event.repeated:
                    self.ranges = _joined([*self.ranges, (event.repeated - 1, record.seq)])
            case Rewound():
                after, taken = event.upto, []
                for start, end in self.compacted if event.summary_stays else ():
                    if after < end:
                        taken += [(after, start)] if after < start else []
                        after = end
                self.ranges = _joined([*self.ranges, *taken, (after, record.seq)])
            case Abandoned():
                self.abandoned = True

    def holds(self, seq: int) -> bool:
        place = bisect_left(self.ranges, (seq, 0))
        return place > 0 and seq <= self.ranges[place - 1][1]


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for after, upto in sorted(ranges):
        if joined and after <= joined[-1][1]:
            after, before = joined.pop()
            upto = max(upto, before)
        joined.append((after, upto))
    return joined


def is_taken_back(log: Log, seq: int, context: str) -> bool:
    """Whether what `context` recorded at `seq` has since been taken back."""
    taken = log.view(TakenBack, context)
    return taken.abandoned or taken.holds(seq)


def in_scope(log: Log, record: Record, reader: str) -> bool:
    """Whether an isolated context may see this record. Any other context may see them all."""
    if not log.view(Setup, reader).isolated:
        return True
    if not isinstance(record.event, Said):
        return False
    owner = record.event.context
    while owner and owner != reader:
        owner = log.view(Setup, owner).parent
    return bool(owner) or _has(log, reader, record.seq, record.event.context)


def reaches_model(log: Log, record: Record, reader: str) -> bool:
    """Whether the model of the context `reader` may get this record by search or recall."""
    if not isinstance(said := record.event, Said):
        return in_scope(log, record, reader)
    seq, owner, taken = record.seq, said.context, log.view(TakenBack, reader)
    if _has(log, reader, seq, owner):
        return True
    if isinstance(said, SystemSet) and seq not in log.view(History, owner).system:
        return False
    if owner == reader:
        return not taken.holds(seq)
    if log.view(Setup, owner).private or log.view(Setup, reader).private:
        return False
    if taken.holds(seq) and _within(taken.inherited, seq, owner):
        return False
    return in_scope(log, record, reader) and not is_taken_back(log, seq, owner)


def _has(log: Log, context: str, seq: int, owner: str) -> bool:
    history = log.view(History, context)
    return seq in history.system or _within(history.spans, seq, owner)


def _within(spans: list[Span], seq: int, owner: str) -> bool:
    return any(span.context == owner and span.first <= seq <= span.last for span in spans)
