"""Which recorded messages a model may still get.

A message leaves the prompt in one of two ways. One that is *folded*, by turnfold or by a client's
own compaction, can still be searched, recalled and brought to mind. One that is *taken back*, by a
rewind, an edit or a failed attempt, never reaches a model again. The program sees both.
"""

from bisect import bisect_left
from collections.abc import Iterable

from turnfold.events.core import Abandoned, Appended, Rewound
from turnfold.events.log import Log, Record, View


class TakenBack(View):
    """What one context has taken back."""

    ranges: list[tuple[int, int]] = []
    """Its messages with `after < seq <= upto`, for each pair. They are in order, and apart."""
    abandoned: bool = False

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("history", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        match record.event:
            case Rewound(upto=after, compacted=False):
                while self.ranges and self.ranges[-1][1] > after:
                    after = min(after, self.ranges.pop()[0])
                self.ranges.append((after, record.seq))
            case Abandoned():
                self.abandoned = True

    def holds(self, seq: int) -> bool:
        place = bisect_left(self.ranges, (seq, 0))
        return place > 0 and seq <= self.ranges[place - 1][1]


def is_taken_back(log: Log, seq: int, context: str) -> bool:
    """Whether what `context` recorded at `seq` has since been taken back."""
    taken = log.view(TakenBack, context)
    return taken.abandoned or taken.holds(seq)


def reaches_model(log: Log, record: Record, reader: str) -> bool:
    """Whether the model of the context `reader` may get this record by search or recall."""
    if not isinstance(record.event, Appended):
        return True
    owner = record.event.context
    if owner == reader:
        return not log.view(TakenBack, owner).holds(record.seq)
    return not is_taken_back(log, record.seq, owner)
