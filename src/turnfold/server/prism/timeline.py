"""A stretch of the one timeline across a conversation's contexts."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import cast

from turnfold.events.core import ContextOpened
from turnfold.events.log import Log, Record
from turnfold.messages import Message
from turnfold.state.history import message_of, size_of

STRETCH = 100


@dataclass(frozen=True, slots=True)
class Moment:
    seq: int
    message: Message
    tokens: int

    @property
    def ends_failed_attempt(self) -> bool:
        return any(r.is_error and r.name == "attempt" for r in self.message.tool_results)


class Timeline:
    """The messages just before `before` or just after `after`; without either, the newest."""

    def __init__(self, log: Log, only: str | None, before: int | None, after: int | None) -> None:
        self._log = log
        self._only = only
        if after is None:
            upto = min(before - 1, log.head) if before else None
            records = list(islice(self._read(0, upto, reverse=True), STRETCH))[::-1]
        else:
            records = list(islice(self._read(after, None), STRETCH))
        self.moments = [Moment(r.seq, message_of(r), size_of(r)) for r in records]
        self.has_earlier = bool(records) and any(self._read(0, records[0].seq - 1))
        self.has_later = bool(records) and any(self._read(records[-1].seq, None))
        opened = (cast(ContextOpened, record.event) for record in log.read("context"))
        self.temporary = {event.context for event in opened if event.temporary}

    def _read(self, after: int, upto: int | None, *, reverse: bool = False) -> Iterator[Record]:
        streams = (
            self._log.read(topic, self._only, after=after, upto=upto, reverse=reverse)
            for topic in ("message", "history")
        )
        records = heapq.merge(*streams, key=lambda record: record.seq, reverse=reverse)
        return (record for record in records if record.message)
