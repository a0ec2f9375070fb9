"""A conversation's settings and pins, and what its replies have taught about counting."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from turnfold import tokens
from turnfold.events.core import Configured, Measured, Overflowed, Pinned, Unpinned
from turnfold.events.log import Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.tokens import Correction

DEFAULT_BUDGET = 32_000
_BELIEVABLE = 0.8


def default_reserve(window: int) -> int:
    return min(window // 4, max(4_096, window // 8), 32_000)


class Settings(View):
    version: ClassVar[int] = 2

    given_budget: int = DEFAULT_BUDGET
    window: int = 0
    reserve: int | None = None
    given_model: str = ""
    project: str = ""
    replying_model: str = ""
    ceiling: int = 0
    ceiling_of: str = ""
    """The first model to reply under the ceiling. It does not hold for another."""
    passing_ceiling: int = 0
    measured: Correction | None = None
    measured_by: int = 0
    pins: list[int] = []
    last_unpinned: int = 0

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("settings", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Configured():
                self._configure(event)
            case Measured():
                if self.replying_model not in ("", event.model) and event.model:
                    self.measured = None
                if self.ceiling_of not in ("", event.model) and event.model:
                    self.ceiling = 0
                self.ceiling_of = event.model or self.ceiling_of
                self.replying_model = event.model or self.replying_model
                if correction := Correction.from_usage(event.counted, event.reported):
                    self.measured, self.measured_by = correction, event.counter
            case Overflowed(passing=True):
                self.passing_ceiling = event.ceiling
            case Overflowed():
                self.ceiling, self.ceiling_of = event.ceiling, ""
            case Pinned():
                self.pins.append(record.seq)
            case Unpinned():
                self.pins.remove(event.pin)
                self.last_unpinned = record.seq

    def _configure(self, event: Configured) -> None:
        if event.budget or event.window:
            self.passing_ceiling = 0
        if event.budget is not None:
            self.given_budget, self.window, self.ceiling = event.budget, 0, 0
        if event.window is not None:
            self.window, self.ceiling = event.window, 0
        if event.reserve is not None:
            self.reserve = event.reserve
        if event.model is not None:
            self.given_model, self.measured, self.ceiling = event.model, None, 0
        if event.project is not None:
            self.project = event.project

    @property
    def budget(self) -> int:
        budget = self._wanted
        return min(budget, self.ceiling or budget, self.passing_ceiling or budget)

    @property
    def _wanted(self) -> int:
        return self.window - self.reserve_in(self.window) if self.window else self.given_budget

    @property
    def model(self) -> str:
        return (self.given_model or self.replying_model).lower()

    def reserve_in(self, window: int) -> int:
        return default_reserve(window) if self.reserve is None else self.reserve

    def correction(self, counter: int) -> Correction:
        """How to correct counts made by the counter with this fingerprint."""
        measured = self.measured if self.measured_by == counter else None
        # Usage that leaves no room at all would stop the prompts whose replies could put it right.
        if measured and measured.offset < self._wanted * _BELIEVABLE:
            return measured
        return Correction(1.0 if counter else tokens.margin(self.model))


class Pins(Source):
    def __init__(self, log: Log) -> None:
        self._log = log

    def texts(self) -> dict[int, str]:
        events = ((seq, self._log.get(seq).event) for seq in self._log.view(Settings).pins)
        return {seq: event.text for seq, event in events if isinstance(event, Pinned)}

    def sections(self, context: str, tokens: int) -> list[Section]:
        return self.notices(context, 0, (), tokens)

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section]:
        text = "\n\n".join(text for seq, text in self.texts().items() if seq > since)
        return [Section("Pinned", text, quoted=False, required=True)] if text else []

    def withdrawn(self, context: str, since: int) -> str:
        return "a pin was removed" if self._log.view(Settings).last_unpinned > since else ""
