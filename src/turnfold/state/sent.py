"""The prompts of a context: the newest, running totals, and what the cache has shown."""

from collections.abc import Iterable
from typing import ClassVar, cast

from turnfold.events.core import Appended, Prompted, Reason, Rewound
from turnfold.events.log import Log, Record, View
from turnfold.formats.provider import Usage
from turnfold.formats.registry import usage_of

CACHE_READ, CACHE_WRITE = 0.1, 1.25
"""The default prices of a cached and of a new input token, against the plain price."""


def price(tokens: int, cached: int, read: float = CACHE_READ, write: float = CACHE_WRITE) -> float:
    return read * cached + write * (tokens - cached)


_TELLING = 4_096
_HIT = 0.85
"""A reply tells of the cache if so many tokens should have been in it, and this share was."""


class Sent(View):
    version: ClassVar[int] = 2

    last: int = 0
    """The `seq` of the newest prompt."""
    count: int = 0
    folds: int = 0
    tokens: int = 0
    cached: int = 0
    full: int = 0
    full_cached: int = 0
    last_full: int = 0
    newest_sent: int = 0
    rewound: bool = False
    """Whether a message that was in a prompt has since been hidden."""
    answered: bool = True
    """Whether a reply has come since the newest prompt."""
    at: float = 0.0
    idle: float = 0.0
    """When the newest prompt was built under `auto`, and how long after the one before."""
    longest_hit: float = 0.0
    misses: list[float] = []
    """The longest pause that the cache has outlasted, and the last two that it has not."""
    long_cache: bool = False

    def lifetime(self, stated: float) -> float:
        """How long the cache lasts, as far as replies have borne out the `stated` time."""
        if len(self.misses) > 1:
            return min(stated, max(self.misses))
        return stated if self.longest_hit <= stated else 2 * self.longest_hit

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("prompt", self.key), ("history", self.key), ("message", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Prompted():
                self.last, self.count = record.seq, event.number
                self.folds += event.reason not in ("", Reason.REWOUND, Reason.OUTDATED)
                self.idle, self.at = event.at - self.at if self.at else 0.0, event.at
                self.tokens += sum(event.sizes)
                self.cached += event.cached
                self.full += event.full
                self.full_cached += min(self.last_full, event.full)
                self.last_full = event.full
                self.newest_sent, self.rewound, self.answered = event.upto, False, False
            case Rewound():
                self.rewound = self.rewound or event.upto < self.newest_sent
            case Appended() if record.message and record.message.role == "assistant":
                if self.at and record.message.response and self.last < record.seq:
                    self._learn(usage_of(record.message), cast(Prompted, log.get(self.last).event))
                self.answered = True

    def _learn(self, usage: Usage | None, asked: Prompted) -> None:
        if not usage or not usage.input:
            return
        self.long_cache = bool(usage.long_cache_write) if usage.cache_write else self.long_cache
        if asked.cached < _TELLING:
            return
        if usage.cache_read / usage.input >= _HIT * asked.cached / sum(asked.sizes):
            self.longest_hit = max(self.longest_hit, self.idle)
            self.misses = [idle for idle in self.misses if idle > self.idle]
        else:
            self.misses = [*self.misses[-1:], self.idle]
