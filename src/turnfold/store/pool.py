"""A store's connections: one for each thread that is using it, and none across a fork."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from turnfold.errors import StoreError
from turnfold.store.driver import WAIT_SECONDS, Driver
from turnfold.store.link import Link

_PAUSE_SECONDS = 30


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._idle: list[Link] = []
        self.held: dict[int, Link] = {}
        """The connections in use, by thread."""
        self._inherited: list[Link] = []
        self._make_locks()
        with _forking:
            _pools.add(self)

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)
        self._waiting = self._pauses = 0

    def take(self, thread: int) -> Link:
        with self._lock:
            if not self._has_room():
                self._wait_for_room()
            link = self.held[thread] = self._idle.pop() if self._idle else Link(self._driver)
            return link

    def give_back(self, thread: int) -> None:
        with self._lock:
            if link := self.held.pop(thread, None):
                self._idle.append(link)
            if self._waiting or self._pauses:
                self._change.notify_all()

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

    def add(self, link: Link) -> None:
        self._idle.append(link)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _has_room(self) -> bool:
        if self._inherited and not self._driver.remote:
            raise StoreError(
                f"This process was forked in the middle of a call to {self._driver.place}, and "
                "cannot use it safely. Fork between calls, or start the process with 'spawn'."
            )
        return not self._pauses and len(self.held) < self._driver.most_connections

    def _wait_for_room(self) -> None:
        self._waiting += 1
        try:
            if not self._change.wait_for(self._has_room, WAIT_SECONDS):
                raise StoreError(
                    f"Every connection to {self._driver.place} stayed busy. Try again."
                )
        finally:
            self._waiting -= 1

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
