"""One conversation's log, and the views that are kept up to date with it."""

import functools
import heapq
import operator
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from msgspec.structs import replace
from sqlalchemy import ClauseElement, Integer, bindparam, delete, insert, select

from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.events.core import Created, Said
from turnfold.events.log import Event, Record, V, View, as_datetime
from turnfold.formats.reading import parse, with_ids
from turnfold.store import codec, search
from turnfold.store.database import Database
from turnfold.store.schema import blobs, conversations, events, snapshots

SNAPSHOT_EVERY = 200
CACHED_RECORDS = 4_000
CACHED_BYTES = 16 * 1024 * 1024  # as stored, so mostly deflated
_LETTERS = "bcdfghjkmnpqrstvwxz"


def _insert(table: Any) -> Any:
    return insert(table).values({column.name: bindparam(column.name) for column in table.c})


def _matching(table: Any, *names: str) -> list[Any]:
    return [table.c[name] == bindparam(name) for name in names]


_FIND = select(conversations.c.id).where(*_matching(conversations, "name"))
_CREATE = insert(conversations).values(name=bindparam("name"), indexed=0)
_EXISTS = select(conversations.c.id).where(*_matching(conversations, "id"))
_LOCK = _EXISTS.with_for_update()
_ERASE = delete(conversations).where(*_matching(conversations, "id"))
_ADD_EVENT = _insert(events)
_ADD_BLOB = _insert(blobs)
_HAS_BLOB = select(blobs.c.digest).where(*_matching(blobs, "conversation", "digest"))
_BLOB = _HAS_BLOB.with_only_columns(blobs.c.body)
_THE_SNAPSHOT = _matching(snapshots, "conversation", "view", "key")
_SNAPSHOT = select(snapshots.c.version, snapshots.c.seq, snapshots.c.body).where(*_THE_SNAPSHOT)
_DROP_SNAPSHOT = delete(snapshots).where(*_THE_SNAPSHOT)
_ADD_SNAPSHOT = _insert(snapshots)
_HEAD = (
    select(events.c.seq, events.c.time)
    .where(*_matching(events, "conversation"))
    .order_by(events.c.seq.desc())
    .limit(1)
)


@functools.cache
def _page(by_topic: bool, by_key: bool, reverse: bool) -> ClauseElement:
    names = ["conversation", *["topic"] * by_topic, *["key"] * by_key]
    return (
        select(events.c.seq, events.c.time, events.c.topic, events.c.body)
        .where(*_matching(events, *names))
        .where(events.c.seq > bindparam("after"), events.c.seq <= bindparam("upto"))
        .order_by(events.c.seq.desc() if reverse else events.c.seq)
        .limit(bindparam("size", type_=Integer))
        .offset(bindparam("skip", type_=Integer))
    )


@functools.cache
def event_type(topic: str) -> Any:
    """The union of a topic's event classes."""

    def descendants(kind: type[Event]) -> Iterator[type[Event]]:
        for child in kind.__subclasses__():
            yield child
            yield from descendants(child)

    kinds = [kind for kind in descendants(Event) if kind.topic() == topic]
    if not kinds:
        raise StoreError(f"The log has '{topic}' events, from a newer turnfold. Upgrade turnfold.")
    return functools.reduce(operator.or_, kinds)


class Journal:
    """The `Log` of one conversation."""

    def __init__(
        self, database: Database, name: str, *, create: bool = True, first: Record | None = None
    ) -> None:
        """With `first`, the conversation must be new, and starts with that imported event."""
        self.database = database
        self.name = name
        self.in_memory = database.in_memory
        self.local: dict[str, Any] = {}
        self.rollbacks = 0
        """Rises when events are taken back, whose numbers others will then get."""
        self._lock = threading.RLock()
        self._depth = 0
        self._writing = False
        self._mark = ""
        self._forget()
        with database.session():
            found = database.run(_FIND, name=name)
        if not found and not create:
            raise NotFound(f"There is no conversation named '{name}' in {database.place}.")
        self.id: int = found[0][0] if found and not first else self._create(first)
        with self.reading():
            self._mark = cast(Created, self.get(1).event).mark

    def _create(self, imported: Record | None) -> int:
        with self.database.session(write=True):
            if found := self.database.run(_FIND, name=self.name):
                if imported:
                    raise InvalidInput(
                        f"There is already a conversation named '{self.name}' in "
                        f"{self.database.place}. Choose another name, or delete that one."
                    )
                return int(found[0][0])
            self.database.run(_CREATE, name=self.name)
            self.id = self.database.run(_FIND, name=self.name)[0][0]
            # A ref that strays in from another conversation should fail, not find other text.
            number = self.id + zlib.crc32(codec.to_bytes(self.name))
            first, second = divmod(number % len(_LETTERS) ** 2, len(_LETTERS))
            with self.writing():
                if imported:
                    self.emit(imported.event, at=imported.time)
                else:
                    self.emit(Created(_LETTERS[first] + _LETTERS[second]))
            return int(self.id)

    @property
    def head(self) -> int:
        return self._head

    def ref(self, seq: int) -> str:
        return f"{self._mark}{seq}"

    def seq_of(self, ref: str) -> int:
        """The event that a ref names, or 0."""
        number = ref.removeprefix(self._mark)
        valid = number != ref and number.isascii() and number.isdigit() and len(number) < 19
        return int(number) if valid and int(number) <= self._head else 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            try:
                if self._depth > 1:
                    yield
                else:
                    with self.database.session():
                        self._catch_up(_EXISTS)
                        yield
            finally:
                self._depth -= 1

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._lock:
            if self._writing:
                yield
                return
            head = None
            self._depth += 1
            self._writing = True
            try:
                with self.database.session(write=True):
                    self._catch_up(_LOCK)
                    head = self._head
                    yield
                    if self._unsaved >= SNAPSHOT_EVERY and self._head != head:
                        self._snapshot()
            except BaseException:
                if head != self._head:
                    self.rollbacks += 1
                    self._forget()
                raise
            finally:
                self._depth -= 1
                self._writing = False

    def emit(self, event: Event, at: int | None = None) -> Record:
        """Append an event. `at` gives an imported one its own time."""
        assert self._writing
        seq, topic = self._head + 1, event.topic()
        now = max(self._time, time.time_ns() // 1_000 if at is None else at)
        record = self._record(seq, now, event)
        shared: dict[bytes, bytes] = {}
        body = codec.encode(event, shared)
        for digest, data in shared.items():
            if not self._run(_HAS_BLOB, digest=digest):
                self._run(_ADD_BLOB, digest=digest, body=data)
        key = codec.to_bytes(event.key)
        self._run(_ADD_EVENT, seq=seq, time=now, topic=topic, key=key, body=body)
        self._remember(record, len(body) + sum(map(len, shared.values())))
        self._advance(record)
        return record

    def view(self, kind: type[V], key: str = "") -> V:
        self._used.add((kind, key))
        if (kind, key) not in self._views:
            view = self._load(kind, key)
            self._views[kind, key] = view
            for followed in view.follows():
                self._followers.setdefault(followed, []).append(view)
        return cast(V, self._views[kind, key])

    def get(self, seq: int) -> Record:
        record = self._records.get(seq) or next(self.read(None, after=seq - 1, upto=seq), None)
        if record is None:
            raise StoreError(f"Event {seq} of '{self.name}' is missing. Run: turnfold check")
        return record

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
        statement = _page(topic is not None, key is not None, reverse)
        where = {"topic": topic, "key": codec.to_bytes(key or "")}
        upto, size = self._head if upto is None else upto, 8
        while after < upto:
            rows = self._run(statement, after=after, upto=upto, size=size, skip=skip, **where)
            for row in rows:
                yield self._records.get(row[0]) or self._decode(*row)
            if len(rows) < size:
                return
            after, upto = (after, rows[-1][0] - 1) if reverse else (rows[-1][0], upto)
            size, skip = min(size * 4, 256), 0

    def erase(self) -> None:
        with self.writing():
            search.forget(self.database, self.id)
            self.database.run(_ERASE, id=self.id)
            self._forget()
            self.local.clear()

    def _run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        return self.database.run(statement, conversation=self.id, **parameters)

    def _forget(self) -> None:
        """Drop all that is held in memory; it is loaded again when it is asked for."""
        self._head = self._time = self._unsaved = self._cached_bytes = 0
        self._views: dict[tuple[type[View], str], View] = {}
        self._followers: dict[tuple[str, str | None], list[View]] = {}
        self._used: set[tuple[type[View], str]] = set()
        self._records: dict[int, Record] = {}
        self._sizes: dict[int, int] = {}

    def _catch_up(self, check: ClauseElement) -> None:
        if not self.database.run(check, id=self.id):
            raise NotFound(f"The conversation '{self.name}' was deleted. Open it to start anew.")
        head, now = next(iter(self._run(_HEAD)), (0, 0))
        if head == self._head:
            return
        if not self._views or not 0 < head - self._head <= SNAPSHOT_EVERY * 5:
            self._forget()
            self._head, self._time = head, now
            return
        try:
            for record in self.read(None, after=self._head, upto=head):
                self._advance(record)
        except BaseException:
            self._forget()
            raise

    def _advance(self, record: Record) -> None:
        self._head, self._time = record.seq, record.time
        self._unsaved += 1
        topic = record.event.topic()
        for followed in ((topic, record.event.key), (topic, None)):
            for view in self._followers.get(followed, ()):
                view.apply(record, self)

    def _load(self, kind: type[V], key: str) -> V:
        view, seq = kind(key=key), 0
        rows = self._run(_SNAPSHOT, view=kind.__name__, key=codec.to_bytes(key))
        if rows and rows[0][0] == kind.version:
            with suppress(*codec.DAMAGE):  # only a cache: the log is read from its start instead
                view, seq = codec.decode(rows[0][2], kind), rows[0][1]
        if seq > self._head:
            self._catch_up(_EXISTS)
        followed = list(view.follows())
        streams = [self.read(topic, its_key, after=seq) for topic, its_key in followed]
        replayed = 0
        for record in heapq.merge(*streams, key=lambda record: record.seq):
            view.apply(record, self)
            replayed += 1
        scanned = any(its_key is None for _, its_key in followed)
        self._unsaved = max(self._unsaved, self._head - seq if scanned else replayed)
        return view

    def _snapshot(self) -> None:
        """Save every loaded view, and unload those that have lain idle since the last time."""
        for (kind, key), view in list(self._views.items()):
            where = {"view": kind.__name__, "key": codec.to_bytes(key)}
            self._run(_DROP_SNAPSHOT, **where)
            body = codec.encode(view)
            self._run(_ADD_SNAPSHOT, version=kind.version, seq=self._head, body=body, **where)
            if (kind, key) not in self._used:
                del self._views[kind, key]
                for followed in view.follows():
                    others = [other for other in self._followers.pop(followed) if other is not view]
                    self._followers.update({followed: others} if others else {})
        self._used.clear()
        self._unsaved = 0

    def _decode(self, seq: int, at: int, topic: str, body: bytes) -> Record:
        size = len(body)

        def blob(digest: bytes) -> bytes:
            nonlocal size
            data = bytes(self._run(_BLOB, digest=digest)[0][0])
            size += len(data)
            return data

        try:
            event = codec.decode(body, event_type(topic), blob)
            record = self._record(seq, at, event)
        except codec.DAMAGE as error:
            raise StoreError(
                f"Event {seq} of '{self.name}' is damaged, or from a newer turnfold: {error}"
            ) from error
        self._remember(record, size)
        return record

    def _record(self, seq: int, at: int, event: Event) -> Record:
        if not isinstance(event, Said):
            return Record(seq, at, event)
        message = replace(
            with_ids(parse(event.original, event.format), event.ids),
            ref=self.ref(seq),
            context=event.context,
            timestamp=as_datetime(at),
            response=event.response,
        )
        return Record(seq, at, event, message)

    def _remember(self, record: Record, size: int) -> None:
        self._records[record.seq], self._sizes[record.seq] = record, size
        self._cached_bytes += size
        if len(self._records) > CACHED_RECORDS or self._cached_bytes > CACHED_BYTES:
            for seq in list(self._records)[: len(self._records) // 4]:
                del self._records[seq]
                self._cached_bytes -= self._sizes.pop(seq)
