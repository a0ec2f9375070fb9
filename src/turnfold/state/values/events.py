"""Each key is a stream of its own in the log's index, so no view has to hold the values."""

from collections.abc import Iterable
from typing import Any, ClassVar

from turnfold.events.log import Event, Log, Record, View


class KeyEvent(Event, frozen=True):
    """From here on the key's history is its last `length` values, and its own limit is `limit`."""

    name: str
    length: int
    limit: int = 0

    @property
    def key(self) -> str:
        return self.name


class Added(KeyEvent, frozen=True, tag="value.added"):
    value: Any = None
    """In the form that `codec.pack` gives."""
    unstorable: str = ""
    """The type of an object that only memory could hold."""
    note: bool = False
    """Whether the model wrote it."""
    context: str = ""


class Removed(KeyEvent, frozen=True, tag="value.removed"):
    pass


class KeyLimited(KeyEvent, frozen=True, tag="value.limited"):
    pass


class AllLimited(Event, frozen=True, tag="values.limited"):
    limit: int


class Shown(Event, frozen=True, tag="values.shown"):
    """The key is in the brief, with a value that only the context `known_to` has seen."""

    name: str
    known_to: str = ""


class Hidden(Event, frozen=True, tag="values.hidden"):
    name: str
    withdrawn: bool = False
    """Whether it must leave the next prompt, rather than the next brief."""
    context: str = ""
    """The context whose model removed this note."""


class Choices(View):
    """The limits for all keys, each with its `seq`, and the shown keys, least recent first."""

    version: ClassVar[int] = 3

    limits: list[tuple[int, int]] = []
    shown: dict[str, tuple[int, str]] = {}
    writers: set[str] = set()
    """The contexts whose models have saved notes."""
    unnoted: dict[str, tuple[int, str]] = {}
    """The notes that a model removed, each with when and in which context."""
    last_shown: int = 0
    last_withdrawn: int = 0

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("values", "")]

    @property
    def limit(self) -> int:
        return self.limits[-1][1] if self.limits else 0

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case AllLimited():
                self.limits.append((record.seq, event.limit))
            case Shown():
                self.shown.pop(event.name, None)
                self.unnoted.pop(event.name, None)
                self.shown[event.name] = (record.seq, event.known_to)
                self.last_shown = record.seq
                if event.known_to:
                    self.writers.add(event.known_to)
            case Hidden():
                self.shown.pop(event.name, None)
                self.unnoted.pop(event.name, None)
                if event.context:
                    self.unnoted[event.name] = (record.seq, event.context)
                self.last_withdrawn = record.seq if event.withdrawn else self.last_withdrawn


class Keys(View):
    """Loaded only to list the keys."""

    version: ClassVar[int] = 2

    names: dict[str, bool] = {}
    """Each key, and whether its latest value is a note."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("value", None)]

    def apply(self, record: Record, log: Log) -> None:
        if isinstance(record.event, Added):
            self.names[record.event.name] = record.event.note
        elif isinstance(record.event, Removed):
            self.names.pop(record.event.name, None)
