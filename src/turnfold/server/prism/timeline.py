"""A stretch of the one timeline across a conversation's contexts."""

from dataclasses import dataclass
from itertools import islice

from turnfold.events.log import Log
from turnfold.messages import Message
from turnfold.state.history import message_of, recorded, size_of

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
        if after is None:
            upto = min(before - 1, log.head) if before else None
            records = list(islice(recorded(log, only, upto=upto, reverse=True), STRETCH))[::-1]
        else:
            records = list(islice(recorded(log, only, after=after), STRETCH))
        self.moments = [Moment(r.seq, message_of(r), size_of(r)) for r in records]
        self.has_earlier = bool(records) and any(recorded(log, only, upto=records[0].seq - 1))
        self.has_later = bool(records) and any(recorded(log, only, after=records[-1].seq))
