"""Every call of a context, as numbers. Read once, and then only what is new."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import cast

from msgspec import Struct

from turnfold.events.core import Prompted
from turnfold.events.log import Log

PARTS = ("Tools and system", "Brief", "Digest", "Newest steps")


class Call(Struct, frozen=True, gc=False):
    """A `Prompted` without its text."""

    number: int
    seq: int
    time: int
    tokens: int
    budget: int
    sizes: tuple[int, int, int, int]
    cached: int
    full: int
    reason: str

    @property
    def counted(self) -> int:
        return sum(self.sizes)

    @property
    def scale(self) -> float:
        """From our count to the provider's, which is the one that the budget limits."""
        return self.tokens / self.counted if self.counted else 1.0


def calls_of(log: Log, context: str) -> list[Call]:
    calls: list[Call] = log.local.setdefault(f"prism.calls.{context}", [])
    for record in log.read("prompt", context, after=calls[-1].seq if calls else 0):
        p = cast(Prompted, record.event)
        place = p.number, record.seq, record.time
        calls.append(Call(*place, p.tokens, p.budget, p.sizes, p.cached, p.full, p.reason))
    return calls


def number_after(calls: Sequence[Call], seq: int) -> int:
    """The first call made after an event, or the last call if none was."""
    return min(bisect_left(calls, seq, key=lambda call: call.seq) + 1, len(calls))
