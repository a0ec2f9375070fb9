"""One conversation's log: its transactions, and catching up with other writers.

A `writing` block takes the conversation's lock, catches up, and gathers events in memory. They are
appended when the outermost block ends. If the connection was lost meanwhile, and the lock with it,
that append is tried again, and goes through if the log's head has not moved.
"""

import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from sqlalchemy import bindparam, exists, select, text

from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.events.core import Created
from turnfold.events.log import Event, Record, V
from turnfold.events.users import QuotesErased
from turnfold.messages import Message
from turnfold.store import codec
from turnfold.store.connections import Interrupted, Unanswered
from turnfold.store.database import Database
from turnfold.store.records import Records
from turnfold.store.schema import IS_LIVE, conversations, events, matching
from turnfold.store.views import SNAPSHOT_EVERY, Views

_LETTERS = "bcdfghjkmnpqrstvwxz"

_FIND = select(conversations.c.id).where(*matching(conversations, "name"))
_CREATE = text("INSERT INTO turnfold_conversations (name) VALUES (:name) ON CONFLICT DO NOTHING")
_THIS = conversations.c.id == bindparam("conversation")
_LOCK = select(conversations.c.id).where(_THIS).with_for_update(key_share=True)  # only writers wait
_TIMES = select(events.c.seq, events.c.time).where(*matching(events, "conversation"))
_HEAD = _TIMES.where(exists().where(_THIS, IS_LIVE)).order_by(events.c.seq.desc()).limit(1)
_AT = _TIMES.where(*matching(events, "seq"))


class Journal:
    """The `Log` of one conversation.

    With `first`, the conversation must be new, and starts with that imported event.
    """

    def __init__(
        self, database: Database, name: str, *, create: bool = True, first: Record | None = None
    ) -> None:
        self.database = database
        self.name = name
        self.in_memory = database.in_memory
        self.local: dict[str, Any] = {}
        self.rollbacks = 0
        """Rises when what was read from the log may no longer hold, as after a rollback."""
        self.replayed_time = 0
        """While the past is replayed, the time that new events get."""
        self.after_writing: Callable[[], None] | None = None
        """Called when a block has committed, with no lock held."""
        self._lock = threading.RLock()
        self._depth = self._writing = self._head = self._time = 0
        with database.session():
            if not first and (found := database.run(_FIND, name=name)):
                with suppress(NotFound):  # it was deleted just now
                    self._attach(found[0][0])
                    return
        if not create:
            raise NotFound(f"There is no conversation named '{name}' in {database.driver.label}.")
        database.transact(lambda: self._create(first), repeatable=not first)

    def _create(self, first: Record | None) -> None:
        database = self.database
        while not (found := database.run(_FIND, name=self.name)):
            database.run(_CREATE, name=self.name)
        conversation = found[0][0]
        if not database.run(_HEAD, conversation=conversation):
            # A ref that strays in from another conversation should fail, not find other text.
            number = conversation + zlib.crc32(codec.to_bytes(self.name))
            one, two = divmod(number % len(_LETTERS) ** 2, len(_LETTERS))
            first = first or Record(1, _now(), Created(_LETTERS[one] + _LETTERS[two]))
            records = Records(database, conversation, self.name)
            records.add(1, first.time, first.event)
            records.append()
        elif first:
            raise InvalidInput(
                f"There is already a conversation named '{self.name}' in {database.driver.label}. "
                "Choose another name, or delete that one."
            )
        self._attach(conversation)

    def _attach(self, conversation: int) -> None:
        self.id = conversation
        self._records = Records(self.database, conversation, self.name)
        self.run = self._records.run
        """As `Database.run`, with this conversation's id for the parameter `conversation`."""
        self._views = Views(self.run)
        first = self.get(1)
        self._born, self._records.mark = first.time, cast(Created, first.event).mark
        self._head, self._time = self._newest()
        _journals.add(self)

    @property
    def head(self) -> int:
        return self._head

    def ref(self, seq: int) -> str:
        return f"{self._records.mark}{seq}"

    def seq_of(self, ref: str) -> int:
        """The event that a ref names, or 0."""
        number = ref.removeprefix(self._records.mark)
        valid = number != ref and number.isascii() and number.isdigit() and len(number) < 19
        return int(number) if valid and int(number) <= self._head else 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._enter()
        try:
            if self._depth > 1:
                yield
                return
            with self.database.session():
                self._catch_up()
                try:
                    yield
                except Exception:
                    self._newest()  # a reader takes no lock, so the cause may be a deletion
                    raise
        finally:
            self._depth -= 1
            self._lock.release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._enter()
        self._writing += 1
        pending = self._records.pending
        kept, before = len(pending), (self._head, self._time)
        decided = False
        try:
            if self._writing > 1:
                yield
                return
            try:
                with self.database.session(write=True, lock=f"conversation {self.id}"):
                    if self.database.driver.remote:
                        self.run(_LOCK)
                    self._catch_up()
                    before = self._head, self._time
                    yield
                    decided = True
                    if pending:
                        self._records.append()
                        self._views.save_if_due(self._head)
            except (Interrupted, Unanswered) as lost:
                if not decided or not pending or self.database.in_transaction:
                    raise
                self._append_again(before, lost)
            self._records.pending = []
            if self._records.holds_erased:
                self._take_back(pending[-1].seq, pending[-1].time)
        except BaseException:
            if len(pending) > kept:
                del pending[kept:]
                self._take_back(*before)  # the block around this one may carry on
            raise
        finally:
            self._writing -= 1
            self._depth -= 1
            self._lock.release()
        if self.after_writing and not self.database.in_transaction:
            self.after_writing()

    def _enter(self) -> None:
        if not self._lock.acquire(timeout=self.database.driver.wait_seconds):
            raise self.database.driver.busy()
        self._depth += 1

    def _append_again(self, before: tuple[int, int], lost: StoreError) -> None:
        def append() -> bool:
            self.run(_LOCK)  # it waits for our own commit, if that is still under way
            if self._newest() != before:
                return self._records.were_appended()
            self._records.append()
            return True

        if not self.database.transact(append, repeatable=True, lost=lost):
            raise Interrupted(
                f"The connection to {self.database.place} was lost, and another writer came "
                "between. Nothing of this call was stored: make it again."
            )

    def emit(self, event: Event, at: int | None = None, parsed: Message | None = None) -> Record:
        """Append an event. `at` gives an imported one its own time; `parsed` is its message."""
        assert self._writing
        now = max(self._time, (self.replayed_time or _now()) if at is None else at)
        record = self._records.add(self._head + 1, now, event, at is not None, parsed)
        self._advance(record)
        return record

    def view(self, kind: type[V], key: str = "") -> V:
        return self._views.get(self, kind, key)

    def get(self, seq: int) -> Record:
        record = self._records.cached.get(seq)
        record = record or next(self.read(None, after=seq - 1, upto=seq), None)
        if record is None:
            if not self.run(_HEAD):
                raise self._deleted()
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
        upto = self._head if upto is None else upto
        return self._records.read(topic, key, after, upto, reverse, skip)

    def let_go(self) -> None:
        """Drop all that is held in memory, once the conversation has been erased."""
        with self._lock:
            self._take_back()
            self.local.clear()

    def _deleted(self) -> NotFound:
        return NotFound(f"The conversation '{self.name}' was deleted. Open it to start anew.")

    def _take_back(self, head: int = 0, time: int = 0) -> None:
        """Drop all that is held in memory; it is loaded again when it is asked for."""
        self.rollbacks += 1
        self._head, self._time = head, time
        self._views = Views(self.run)
        self._records.forget()

    def _newest(self) -> tuple[int, int]:
        if rows := self.run(_HEAD):
            return rows[0][0], rows[0][1]
        raise self._deleted()

    def _catch_up(self) -> None:
        head, now = self._newest()
        if head == self._head and now == self._time:
            return
        # An event's time tells it from another with the same number, as there can be once an
        # outer transaction is rolled back, or the store is restored or made anew.
        if self.run(_AT, seq=self._head) != [(self._head, self._time)]:
            self._take_back()
            if self.run(_AT, seq=1) != [(1, self._born)]:
                raise self._deleted()
        if not self._views or head - self._head > SNAPSHOT_EVERY * 5:
            self._take_back(head, now)  # among what we skip, a quote may have been erased
            return
        try:
            for record in self.read(None, after=self._head, upto=head):
                if isinstance(record.event, QuotesErased):
                    self._take_back(head, now)
                    return
                self._advance(record)
        except BaseException:
            self._take_back()
            raise

    def _advance(self, record: Record) -> None:
        self._head, self._time = record.seq, record.time
        self._views.apply(record, self)

    def start_in_child(self) -> None:
        """The thread that held the lock at the fork does not exist here."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._depth, self._writing = threading.RLock(), 0, 0
            self._records.pending = []
            self._take_back()


def _now() -> int:
    return time.time_ns() // 1_000


def _start_in_child() -> None:
    for journal in _journals:
        journal.start_in_child()


_journals: weakref.WeakSet[Journal] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_in_child)
