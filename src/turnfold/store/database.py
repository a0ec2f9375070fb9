"""Sessions and transactions, shared by every conversation on one store."""

import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from threading import get_ident
from typing import Any, TypeVar

from sqlalchemy import ClauseElement, Select

from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.store import files, schema, upgrade
from turnfold.store.connections import Interrupted, Link, Pool, Unanswered
from turnfold.store.driver import Driver
from turnfold.store.sqlite import File, Sqlite

T = TypeVar("T")
Location = str | os.PathLike[str] | None

MEMORY = ":memory:"
DEFAULT = f"{files.FOLDER}/turnfold.db"
KEPT_OPEN = 8
"""How many stores stay open with no conversation using them."""
_KEPT_FOR_READERS = 3
_MOST_STALLED = 8
_MOST_TRIES = 3

_POSTGRES = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://(.*?)\s*", re.IGNORECASE | re.DOTALL)
_NOT_A_PATH = re.compile(r"^\s*[a-z][\w+]+:/|\b(password|dbname)=|\0", re.IGNORECASE)

_shared: weakref.WeakValueDictionary[str, "Database"] = weakref.WeakValueDictionary()
_recent: deque["Database"] = deque(maxlen=KEPT_OPEN)
_compiled: dict[str, dict[ClauseElement, tuple[str, dict[str, Any]]]] = {}


def connect(store: "Location | Database", *, create: bool = True) -> "Database":
    """The database at `store`, migrated if need be. If none is there, it is made or `NotFound`."""
    if isinstance(store, Database):
        return store
    place = _place(store)
    database = _shared.get(place)
    if database is None:
        database = Database(_driver(place))
        if place != MEMORY:
            database = _shared.setdefault(place, database)
    database.make_ready(create)
    if place != MEMORY and database not in list(_recent):
        _recent.append(database)
    return database


def _place(store: Location) -> str:
    if not isinstance(store, str | os.PathLike | None):
        raise InvalidInput(f"A store is a path or a URL, not {type(store).__name__}.")
    place = os.fsdecode(store or os.environ.get("TURNFOLD_STORE") or DEFAULT)
    if place == MEMORY or _POSTGRES.fullmatch(place):
        return place
    if not _NOT_A_PATH.search(place):
        with suppress(OSError, RuntimeError, ValueError):
            return str(Path(place).expanduser().resolve())
    # It is not shown, since it may hold a password.
    raise InvalidInput("The store must be a file's path, a postgresql:// URL, or ':memory:'.")


def _driver(place: str) -> Driver:
    if url := _POSTGRES.fullmatch(place):
        from turnfold.store.postgres import Postgres

        return Postgres(url[1])
    return Sqlite(place) if place == MEMORY else File(place)


class Database:
    """Runs SQLAlchemy Core statements, each compiled once, straight on the driver.

    Columns hold only integers, text and bytes, so nothing is lost by skipping SQLAlchemy's
    result handling, which would cost more than SQLite does.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.place = driver.place
        self.in_memory = driver.in_memory
        self._pool = Pool(driver)
        self._held = self._pool.held
        self._compiled = _compiled.setdefault(driver.dialect.name, {})
        self._openings = 0
        self.local: dict[str, Any] = {}
        """What this process has worked out about the store. It goes when the file is replaced."""
        weakref.finalize(self, self._pool.close)

    def make_ready(self, create: bool) -> None:
        """See that the store is still there and in our format, or else open it afresh."""
        openings = self._openings
        if openings and not self.driver.has_moved():
            with suppress(StoreError):
                if self.run(upgrade.FORMAT) == [(schema.FORMAT,)]:
                    return
        with self._pool.emptied():
            if self._openings not in (0, openings):  # another thread has just done it
                return
            link = Link(self.driver)
            try:
                self.driver.prepare(create)
                upgrade.ensure_current(link, self.driver, create)
            except BaseException:
                self._openings = 0
                link.close()
                raise
            self._pool.idle.append(link)
            self._openings += 1
            self.local = {}

    def limit_waiting(self, seconds: float) -> None:
        """For a server, which would rather refuse a request than keep it waiting."""
        self.driver.wait_seconds, self.driver.most_stalled = seconds, _MOST_STALLED
        if self.driver.remote:
            self._pool.close()  # each connection has the old deadline

    def ping(self) -> None:
        """Answers or raises within seconds, however busy the other connections are."""
        try:
            self.driver.ping()
        except self.driver.errors as error:
            raise self.driver.explain(error) from error

    @contextmanager
    def session(self, *, write: bool = False, lock: str = "", flush: bool = True) -> Iterator[None]:
        """Hold a connection for this thread; with `write`, in a transaction.

        Sessions may be nested. An inner one that fails takes back its own changes only.
        On PostgreSQL writers run side by side, so lock the rows that you rely on, and name them in
        `lock`: those who want the same then wait here, where they hold no connection.
        A cache needs no `flush`, since a power cut may take it.
        """
        thread = get_ident()
        link, after_commit = self._held.get(thread), None
        with ExitStack() as stack:
            if link is None:
                if not self._openings or self.driver.has_moved():
                    self._follow_the_file()
                if write and self.driver.remote:
                    if lock:
                        stack.enter_context(self._pool.turn(lock))
                    writers = self.driver.most_connections - _KEPT_FOR_READERS
                    stack.enter_context(self._pool.turn(at_once=writers))
                stack.callback(self._pool.give_back, thread)
                link = self._pool.take(thread)
            if not write:
                yield
            elif link.writing:
                with link.savepoint():
                    yield
            else:
                if not self.driver.remote:
                    stack.enter_context(self.turn_to_write())
                with link.transaction(flush):
                    yield
                    after_commit = link.after_commit
        if after_commit:
            after_commit()

    def transact(
        self,
        work: Callable[[], T],
        lock: str = "",
        *,
        flush: bool = True,
        repeatable: bool = False,
        lost: StoreError | None = None,
    ) -> T:
        """Run `work` in a transaction, and again from its start if the connection is lost.

        It is `repeatable` if running it after its own commit does no harm. `lost` is how an earlier
        try ended. Inside another transaction nothing is tried again, since all of that is lost.
        """
        doubt = lost if isinstance(lost, Unanswered) else None
        tries = 0
        while True:
            tries += 1
            try:
                with self.session(write=True, lock=lock, flush=flush):
                    return work()
            except StoreError as error:
                doubt = error if isinstance(error, Unanswered) else doubt
                can_retry = isinstance(error, Interrupted) or (repeatable and error is doubt)
                if not can_retry or self.in_transaction or tries == _MOST_TRIES:
                    raise doubt or error from error.__cause__

    def turn_to_write(self) -> AbstractContextManager[None]:
        """A file's writers queue here, and not in SQLite's polling, which is unfair."""
        return self._pool.turn()

    @property
    def in_transaction(self) -> bool:
        link = self._held.get(get_ident())
        return link is not None and link.writing

    def run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        """The rows of a statement that was built once, with `bindparam` for what varies."""
        link = self._held.get(get_ident())
        if link is None:
            with self.session(write=not isinstance(statement, Select)):
                return self.run(statement, **parameters)
        compiled = self._compiled.get(statement)
        if compiled is None:
            built: Any = statement.compile(dialect=self.driver.dialect)
            compiled = self._compiled[statement] = (str(built), built.params)
        if not isinstance(statement, Select):
            link.changed = True
            link.size += len(parameters.get("body") or parameters.get("content") or b"")
        return link.execute(compiled[0], compiled[1] | parameters)

    @property
    def link(self) -> Link:
        """The connection of this thread's session."""
        return self._held[get_ident()]

    def let_go(self) -> None:
        """Close the idle connections to a file, so that Windows can remove it. They open again."""
        if not self.in_memory and not self.driver.remote:
            self._pool.close()

    def _follow_the_file(self) -> None:
        try:
            self.make_ready(create=False)
        except NotFound:
            raise StoreError(
                f"The store at {self.place} was deleted or moved while in use. "
                "Put it back, or open the conversation again to start anew."
            ) from None
