"""Connections and transactions, shared by every conversation on one store."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import ClauseElement, Engine, create_engine
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import QueuePool, StaticPool

from turnfold.errors import StoreError
from turnfold.store import upgrade

Location = str | os.PathLike[str] | None

MEMORY = ":memory:"
DEFAULT = ".turnfold/turnfold.db"
WAIT_SECONDS = 120

_shared: dict[str, "Database"] = {}
_shared_lock = threading.Lock()


def connect(store: Location) -> "Database":
    """The database at `store`, made or migrated if need be."""
    place = os.fspath(store or os.environ.get("TURNFOLD_STORE") or DEFAULT)
    if place == MEMORY:
        return Database(place)
    place = str(Path(place).expanduser().resolve())
    with _shared_lock:
        if place not in _shared:
            _shared[place] = Database(place)
        return _shared[place]


class _Session(threading.local):
    cursor: Any = None
    writing = False


class Database:
    """Runs SQLAlchemy Core statements, each compiled once, straight on the driver.

    Columns hold only integers, text and bytes, so nothing is lost by skipping SQLAlchemy's
    result handling, which would cost more than SQLite does.
    """

    def __init__(self, place: str) -> None:
        self.place = place
        self.in_memory = place == MEMORY
        self._session = _Session()
        self._writer = threading.RLock()  # threads queue here, not in SQLite's polling
        self._compiled: dict[ClauseElement, tuple[str, dict[str, Any]]] = {}
        with self._translating():
            self.engine = _sqlite_engine(place)
            upgrade.ensure_current(self.engine, place)

    @contextmanager
    def session(self, *, write: bool = False) -> Iterator[None]:
        """Hold a connection for this thread; with `write`, in a transaction. May be nested."""
        session = self._session
        connection = None
        with self._writer if write or self.in_memory else nullcontext(), self._translating():
            if session.cursor is None:
                connection = self.engine.raw_connection()
                session.cursor = connection.cursor()
            begins = write and not session.writing
            try:
                if begins:
                    session.cursor.execute("BEGIN IMMEDIATE")
                    session.writing = True
                yield
                if begins:
                    session.cursor.execute("COMMIT")
            except BaseException:
                if begins:
                    session.cursor.connection.rollback()
                raise
            finally:
                session.writing = session.writing and not begins
                if connection is not None:
                    session.cursor = None
                    connection.close()

    def run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        """The rows of a statement that was built once, with `bindparam` for what varies."""
        compiled = self._compiled.get(statement)
        if compiled is None:
            built: Any = statement.compile(self.engine)
            compiled = self._compiled[statement] = (str(built), built.params)
        cursor = self._session.cursor
        cursor.execute(compiled[0], compiled[1] | parameters)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, SQLAlchemyError) as error:
            cause = getattr(error, "orig", error)
            raise StoreError(f"The store at {self.place} failed: {cause}") from error


def _sqlite_engine(place: str) -> Engine:
    def open_connection() -> sqlite3.Connection:
        connection = sqlite3.connect(
            place, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        for pragma in ("synchronous=NORMAL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    options: dict[str, Any] = {"poolclass": StaticPool}
    if place != MEMORY:
        options = {"poolclass": QueuePool, "pool_size": 8, "max_overflow": -1}
        try:
            Path(place).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise StoreError(f"The store at {place} cannot be made: {error.strerror}.") from error
    return create_engine(
        "sqlite://",
        creator=open_connection,
        paramstyle="named",
        pool_reset_on_return=None,
        **options,
    )
