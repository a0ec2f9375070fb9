"""The prompts that a context has built: the newest, and running totals."""

from collections.abc import Iterable

from turnfold.events.core import Appended, Prompted, Rewound
from turnfold.events.log import Log, Record, View

CACHE_READ, CACHE_WRITE = 0.1, 1.25
"""The default prices of a cached and of a new input token, against the plain price."""


def price(tokens: int, cached: int, read: float = CACHE_READ, write: float = CACHE_WRITE) -> float:
    return read * cached + write * (tokens - cached)


class Sent(View):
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

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("prompt", self.key), ("history", self.key), ("message", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Prompted():
                self.last, self.count = record.seq, event.number
                self.folds += bool(event.reason)
                self.tokens += sum(event.sizes)
                self.cached += event.cached
                self.full += event.full
                self.full_cached += min(self.last_full, event.full)
                self.last_full = event.full
                self.newest_sent, self.rewound, self.answered = event.upto, False, False
            case Rewound():
                self.rewound = self.rewound or event.upto < self.newest_sent
            case Appended() if record.message and record.message.role == "assistant":
                self.answered = True
