"""Sessions and transactions, shared by every conversation on one store."""

import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import get_ident
from typing import Any

from sqlalchemy import ClauseElement, Select

from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.store import files, schema, upgrade
from turnfold.store.driver import WAIT_SECONDS, Driver
from turnfold.store.link import Link
from turnfold.store.pool import Pool
from turnfold.store.sqlite import File, Memory

Location = str | os.PathLike[str] | None

MEMORY = ":memory:"
DEFAULT = f"{files.FOLDER}/turnfold.db"
KEPT_OPEN = 8
"""How many stores stay open with no conversation using them."""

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
    return Memory(place) if place == MEMORY else File(place)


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
        self._writer = threading.Lock()  # a file's writers queue here, not in SQLite's polling
        self._compiled = _compiled.setdefault(driver.dialect.name, {})
        self._openings = 0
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
            self._pool.add(link)
            self._openings += 1

    @contextmanager
    def session(self, *, write: bool = False) -> Iterator[None]:
        """Hold a connection for this thread; with `write`, in a transaction.

        Sessions may be nested. An inner one that fails takes back its own changes only.
        On PostgreSQL writers run side by side, so lock the rows that you rely on.
        """
        thread = get_ident()
        link = self._held.get(thread)
        outermost = link is None
        try:
            if link is None:
                if not self._openings or self.driver.has_moved():
                    self._follow_the_file()
                link = self._pool.take(thread)
            if not write:
                yield
            elif link.writing:
                yield from self._savepoint(link)
            else:
                yield from self._transaction(link)
        finally:
            if outermost:
                self._pool.give_back(thread)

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

    def _transaction(self, link: Link) -> Iterator[None]:
        queues = not self.driver.remote
        if queues and not self._writer.acquire(timeout=WAIT_SECONDS):
            raise StoreError(f"The store at {self.place} stayed busy with another thread's write.")
        try:
            link.erased = False
            link.begin()
            yield
            link.commit()
        except BaseException:
            link.rollback()
            raise
        finally:
            if queues:
                self._writer.release()
        if link.erased:
            self.driver.scrub(link.execute, thorough=False)

    def _savepoint(self, link: Link) -> Iterator[None]:
        receipt = link.receipt
        link.execute("SAVEPOINT inner_session")
        try:
            yield
        except BaseException:
            with suppress(StoreError):  # the link has then failed, and cannot commit
                link.execute("ROLLBACK TO inner_session")
                link.execute("RELEASE inner_session")
            link.receipt = receipt
            raise
        link.execute("RELEASE inner_session")
