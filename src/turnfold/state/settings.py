"""A conversation's settings and pins, and what its replies have taught about each model."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from msgspec.structs import replace

from turnfold import tokens
from turnfold.errors import BudgetTooSmall
from turnfold.events.core import Configured, Measured, Overflowed, Pinned, Unpinned
from turnfold.events.log import Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.tokens import Correction
from turnfold.tokens.calibration import Learned, Report
from turnfold.tokens.models import Cache, cache_of, window_of

DEFAULT_BUDGET = 32_000
USUAL_CACHE = Cache(read=0.1, write=1.25, ttl=600)
"""For a model that is not known. A long lifetime is the cautious guess: it leads to fewer folds."""
_BELIEVABLE = 0.8
_NOTHING = Learned()


def default_reserve(window: int) -> int:
    return min(window // 4, max(4_096, window // 8), 32_000)


class Settings(View):
    """A context reads a copy that has its own `context`, `parent` and settings laid over it.

    What is learned is kept under the name that replies give for their model, so it holds for
    every context on that model. Until a reply names one, it is kept under the context's `slot`.
    """

    version: ClassVar[int] = 4

    given_budget: int = 0
    auto: bool = False
    cache: dict[str, float] = {}
    """Those of the cache's terms that the program gave."""
    results: dict[str, str] = {}
    results_changed: int = 0
    window: int = 0
    reserve: int | None = None
    given_model: str = ""
    project: str = ""
    context: str = "main"
    parent: str = "main"
    models: dict[str, Learned] = {}
    replying: dict[str, str] = {}
    """For each slot, the model that last replied."""
    refused: dict[str, int] = {}
    """For each slot, a ceiling that waits for a reply to tell which model it belongs to."""
    passing: dict[str, int] = {}
    """For each slot, a ceiling that holds only until the next reply."""
    pins: list[int] = []
    last_unpinned: int = 0

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("settings", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Configured():
                self._configure(event)
                if event.results is not None:
                    self.results, self.results_changed = event.results, record.seq
            case Measured():
                self._measure(event, self._as_for(event))
            case Overflowed(passing=True, ceiling=0):
                self.passing.pop(self._as_for(event).slot, None)
            case Overflowed():
                ceilings = self.passing if event.passing else self.refused
                ceilings[self._as_for(event).slot] = event.ceiling
            case Pinned():
                self.pins.append(record.seq)
            case Unpinned():
                self.pins.remove(event.pin)
                self.last_unpinned = record.seq

    def _as_for(self, event: Measured | Overflowed) -> "Settings":
        model = self.given_model if event.asked is None else event.asked
        return replace(self, context=event.context, given_model=model)

    def _measure(self, event: Measured, seen: "Settings") -> None:
        slot = seen.slot
        if event.model:
            early = self.models.pop(slot, None)
            self.replying[slot] = event.model
            learned = self.models.setdefault(event.model, early or Learned())
            learned.ceiling = self.refused.pop(slot, learned.ceiling)
        else:
            learned = self.models.setdefault(self.replying.get(slot, slot), Learned())
        if event.reported:
            report = Report(event.counted, event.reported)
            margin = 1.0 if event.counter else tokens.margin(seen.model)
            learned.count(report, event.counter, event.least, margin)
            if event.least:
                learned.watch(report, event.certain)

    def _configure(self, event: Configured) -> None:
        if event.budget or event.window or event.auto:
            self.refused, self.passing = {}, {}
            for learned in self.models.values():
                learned.ceiling = learned.window = learned.most = 0
        if event.budget is not None:
            self.given_budget, self.window, self.auto = event.budget, 0, False
        if event.auto is not None:
            self.auto = event.auto
        if event.cache is not None:
            self.cache = event.cache
        if event.window is not None:
            self.window = event.window
        if event.reserve is not None:
            self.reserve = event.reserve
        if event.model is not None:
            self.given_model = event.model
        if event.project is not None:
            self.project = event.project

    @property
    def slot(self) -> str:
        """A context together with the model that it is set to, as a key that no model has."""
        return f"{self.context}\n{self.given_model}"

    @property
    def replying_model(self) -> str:
        """The model that last replied here, or else in the context that this one came from."""
        slots = (f"{name}\n{self.given_model}" for name in (self.context, self.parent, "main"))
        return next(filter(None, map(self.replying.get, slots)), "")

    @property
    def learned(self) -> Learned:
        own = self.replying.get(self.slot, self.slot)
        names = (own, self.replying_model, self.given_model)
        return next(filter(None, map(self.models.get, names)), _NOTHING)

    @property
    def budget(self) -> int:
        return min(self._wanted, self.ceiling or self._wanted)

    @property
    def ceiling(self) -> int:
        """The most that the model has turned out to take, or 0 if it has shown no limit."""
        learned, slot = self.learned, self.slot
        read = learned.window - min(self.reserve_in(learned.window), learned.window // 2)
        ceilings = (self.refused.get(slot, learned.ceiling), self.passing.get(slot), read)
        return min(filter(None, ceilings), default=0)

    def too_small(self, needed: int) -> BudgetTooSmall:
        return BudgetTooSmall(needed, self.budget, learned=self.budget < self._wanted)

    @property
    def _wanted(self) -> int:
        if self.given_budget and not (self.window or self.auto):
            return self.given_budget
        if not (window := self.window or window_of(self.model)):
            return DEFAULT_BUDGET
        most = window - min(self.reserve_in(window), window - 1)
        return most if self.window or self.auto else min(most, DEFAULT_BUDGET)

    @property
    def lacks_window(self) -> bool:
        return self.auto and not (self.window or window_of(self.model))

    def cache_terms(self, long: bool) -> Cache:
        """`long` is for a client that asks for the longer of a provider's two lifetimes."""
        known = len(self.cache) < 3 and cache_of(self.model, long)
        return replace(known or USUAL_CACHE, **self.cache)

    @property
    def model(self) -> str:
        return (self.given_model or self.replying_model).lower()

    def reserve_in(self, window: int) -> int:
        return default_reserve(window) if self.reserve is None else self.reserve

    def correction(self, counter: int) -> Correction:
        """How to correct counts made by the counter with this fingerprint."""
        learned = self.learned
        measured = learned.correction if learned.counter == counter else None
        # Usage that leaves no room would stop the very prompts whose replies could put it right.
        if (
            measured
            and measured.offset < self._wanted * _BELIEVABLE
            and measured.room(self.budget) >= learned.least
        ):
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
