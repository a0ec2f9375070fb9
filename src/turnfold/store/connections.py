"""A store's connections: one for each thread that is using it, and none across a fork.

A `Link` is one connection and its transaction. The `Pool` hands them out, and has the queues in
which writers wait their turn. All waiting is first come, first served, and ends in `StoreBusy`.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from turnfold.errors import StoreError
from turnfold.store.driver import Driver

_PAUSE_SECONDS = 30
_STALLED_SECONDS = 1.0


class Interrupted(StoreError):
    """The connection was lost in a transaction, of which nothing was stored."""


class Unanswered(StoreError):
    """The connection was lost during a commit, which may or may not have been stored."""


class Link:
    """It waits for a busy file, and connects again to a server that restarts.

    A transaction that loses its connection loses its locks. It may go on reading, but raises
    `Interrupted` if it has changed anything or tries to. `Database.transact` then runs it again.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._cursor: Any = None
        self._end()

    def _end(self) -> None:
        self.writing = False
        self.changed = False
        self.size = 0
        """Roughly how many bytes the open transaction writes."""
        self.after_commit: Callable[[], None] | None = None
        self.erasing = False
        """Erasing is how room is made, so it may use the last of the disk."""
        self._failure: StoreError | None = None
        self._may_hold_locks = self._lost_locks = False

    @property
    def connection(self) -> Any:
        return self._cursor.connection

    def execute(self, sql: str, parameters: dict[str, Any] | None = None) -> list[Any]:
        driver, started, pause = self._driver, time.monotonic(), 0.0
        # After a failure the engine may have rolled back, and would store what follows alone.
        while not self._failure:
            if self._lost_locks and self.changed:
                self._failure = Interrupted(
                    f"The connection to {driver.place} was lost. "
                    "Nothing of this call was stored: make it again."
                )
                break
            try:
                return self._send(sql, parameters)
            except driver.errors as error:
                passing = driver.is_passing(error)
                if passing and driver.remote:
                    self.close()
                    self._lost_locks = self._may_hold_locks
                    if self._lost_locks and self.changed:
                        continue
                if not passing or not driver.has_patience(time.monotonic() - started):
                    failure = driver.explain(error)
                    self._failure = failure if self.writing else None
                    raise failure from error
            time.sleep(pause)
            pause = min(pause + 0.01, 0.2) if driver.remote else 0.001
        raise self._failure

    @contextmanager
    def transaction(self, flush: bool = True) -> Iterator[None]:
        """Without `flush`, a power cut may take it back."""
        if not flush:
            self._driver.set_flushing(self.execute, False)
        try:
            self.execute(self._driver.begin)
            self.writing, self._may_hold_locks = True, False
            yield
            if self.size and not self.erasing:
                self._driver.check_room(self.execute, self.size)
            self._commit()
        except BaseException:
            self._roll_back()
            raise
        finally:
            self._end()
            if not flush:
                self._driver.set_flushing(self.execute, True)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.changed = True  # a new connection would not have the savepoint
        self.execute("SAVEPOINT inner_session")
        try:
            yield
        except BaseException:
            with suppress(StoreError):  # the link has then failed, and cannot commit
                self.execute("ROLLBACK TO inner_session")
                self.execute("RELEASE inner_session")
            raise
        self.execute("RELEASE inner_session")

    def _commit(self) -> None:
        if self._failure:
            raise self._failure
        try:
            self.execute("COMMIT")
        except Interrupted:
            raise Unanswered(
                f"The connection to {self._driver.place} was lost during a commit, which may or "
                "may not have been stored. Look before you make the call again."
            ) from None

    def _roll_back(self) -> None:
        try:
            if self._cursor:
                self.connection.rollback()
        except self._driver.errors:
            self.close()

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            with suppress(*self._driver.errors):
                self._driver.close(cursor.connection)

    def _send(self, sql: str, parameters: dict[str, Any] | None) -> list[Any]:
        if self._cursor is None:
            self._cursor = self._driver.open().cursor()
            if self.writing:
                self._cursor.execute(self._driver.begin)
        cursor = self._cursor
        cursor.execute(sql, parameters or ())
        self._may_hold_locks = self.writing
        return cursor.fetchall() if cursor.description else []


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.idle: list[Link] = []
        self.held: dict[int, Link] = {}
        """The connections in use, by thread."""
        self._inherited: list[Link] = []
        self._make_locks()
        with _forking:
            _pools.add(self)

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)
        self._waiting: deque[int] = deque()
        self._pauses = 0
        self._queues: dict[str, list[tuple[threading.Lock, float]]] = {}
        """For each key, the writers whose turn it is and then those who wait, with their times."""

    def take(self, thread: int) -> Link:
        with self._lock:
            if not self._has_room() or self._waiting:
                self._wait_for_room(thread)
            link = self.held[thread] = self.idle.pop() if self.idle else Link(self._driver)
            return link

    def give_back(self, thread: int) -> None:
        with self._lock:
            if link := self.held.pop(thread, None):
                self.idle.append(link)
            if self._waiting or self._pauses:
                self._change.notify_all()

    @contextmanager
    def turn(self, key: str = "", at_once: int = 1) -> Iterator[None]:
        """Wait in the queue named `key`, which lets `at_once` threads through at a time."""
        ticket, now = threading.Lock(), time.monotonic()
        with self._lock:
            queue = self._queues.setdefault(key, [])
            ahead = len(queue) - at_once
            if ahead >= self._driver.most_stalled and now - queue[0][1] > _STALLED_SECONDS:
                raise self._driver.busy()
            if ahead >= 0:
                ticket.acquire()
            queue.append((ticket, now))
        try:
            if ahead >= 0 and not ticket.acquire(timeout=self._driver.wait_seconds):
                raise self._driver.busy()
            yield
        finally:
            with self._lock:
                place = queue.index((ticket, now))
                del queue[place]
                if place < at_once <= len(queue):
                    queue[at_once - 1][0].release()
                elif not queue:
                    self._queues.pop(key, None)

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Let other threads finish, close the connections, and hand out none during the block."""
        with self._lock:
            self._pauses += 1
            try:
                mine = {threading.get_ident()}
                self._change.wait_for(lambda: self.held.keys() <= mine, _PAUSE_SECONDS)
                if not self._driver.in_memory:
                    self.close()
                yield
            finally:
                self._pauses -= 1
                self._change.notify_all()

    def close(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().close()

    def _has_room(self) -> bool:
        if self._inherited and not self._driver.remote:
            raise StoreError(
                f"This process was forked in the middle of a call to {self._driver.place}, and "
                "cannot use it safely. Fork between calls, or start the process with 'spawn'."
            )
        return not self._pauses and len(self.held) < self._driver.most_connections

    def _wait_for_room(self, thread: int) -> None:
        def is_next() -> bool:
            return self._waiting[0] == thread and self._has_room()

        self._waiting.append(thread)
        try:
            if not self._change.wait_for(is_next, self._driver.wait_seconds):
                raise self._driver.busy()
        finally:
            self._waiting.remove(thread)
            self._change.notify_all()

    def start_in_child(self) -> None:
        self._inherited += self.held.values()  # kept, since closing them would harm the parent
        self.held.clear()
        self._make_locks()


# A child does not inherit its parent's file locks, though SQLite's memory says that it has them.
# Even a new connection would share that belief, so none may be open when the process forks.
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_forking = threading.RLock()
_pauses = ExitStack()


def _before_fork() -> None:
    _forking.acquire()
    for pool in list(_pools):
        _pauses.enter_context(pool.emptied())


def _in_parent() -> None:
    _pauses.close()
    _forking.release()


def _in_child() -> None:
    _in_parent()
    for pool in _pools:
        pool.start_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
