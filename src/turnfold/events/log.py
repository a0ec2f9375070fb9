"""Events, the views derived from them, and the protocol through which both are reached."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, ClassVar, Protocol, TypeVar

from msgspec import Struct

from turnfold.messages import Message

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Event(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """A fact. A subclass is tagged "topic.what", and the log is indexed by topic and `key`."""

    @property
    def key(self) -> str:
        return ""

    @classmethod
    @cache
    def topic(cls) -> str:
        return str(cls.__struct_config__.tag).partition(".")[0]


class ContextEvent(Event, frozen=True):
    """An event that belongs to one context."""

    context: str

    @property
    def key(self) -> str:
        return self.context


class Record(Struct, frozen=True):
    """An event in its place. `time` is in microseconds, and never falls as `seq` rises."""

    seq: int
    time: int
    event: Event
    message: Message | None = None
    """The parsed message, when the event holds one."""

    @property
    def timestamp(self) -> datetime:
        return as_datetime(self.time)


def as_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)


class View(Struct):
    """State derived from events, loaded on first use and snapshotted now and then.

    Fields need defaults and types that msgspec can decode, and should stay small. A snapshot is
    only a cache: raise `version` when fields or `apply` change, and the log is read again.
    """

    version: ClassVar[int] = 1
    key: str = ""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        """The topics and keys whose events change this view. None stands for every key."""
        raise NotImplementedError

    def apply(self, record: Record, log: "Log") -> None:
        """Take in one event. It may `get` or `read` earlier ones, but never asks for a view."""
        raise NotImplementedError


V = TypeVar("V", bound=View)


class Log(Protocol):
    """One conversation's events. Everything but `ref` is called inside `reading` or `writing`."""

    in_memory: bool
    local: dict[str, Any]
    """For what cannot be stored, such as functions. It lasts as long as this opening."""

    @property
    def head(self) -> int:
        """The newest event's `seq`."""

    def reading(self) -> AbstractContextManager[object]:
        """Catch up with other writers, and hold views still for this thread. May be nested."""

    def writing(self) -> AbstractContextManager[object]:
        """As `reading`, with other writers shut out. What is emitted commits as one, or not."""

    def emit(self, event: Event) -> Record:
        """Append an event, and apply it to the views at once."""

    def view(self, kind: type[V], key: str = "") -> V:
        """The current view. Do not change it, or keep it past the block."""

    def get(self, seq: int) -> Record: ...

    def read(
        self,
        topic: str | None,
        key: str | None = None,
        *,
        after: int = 0,
        upto: int | None = None,
        reverse: bool = False,
        skip: int = 0,
    ) -> Iterator[Record]:
        """Records with `after < seq <= upto`, fetched as they are consumed."""

    def ref(self, seq: int) -> str: ...

    def seq_of(self, ref: str) -> int:
        """The event that a ref names, or 0."""
