"""A store in one SQLite file, or in memory."""

import os
import shutil
import sqlite3
import stat
import threading
from collections import Counter
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

from turnfold.errors import InvalidInput, StoreError
from turnfold.store import files
from turnfold.store.driver import Driver, Execute

_SMALLEST_DATABASE = 512
_SPARE_BYTES = 512 * 1024
"""Left free on the disk, because deleting must first write to the log."""
_PLENTY_BYTES = 2**30
# Short, because SQLite's own waiting is deaf to Ctrl-C, and polls ever more rarely, which would
# put those who have waited longest last.
_POLL_SECONDS = 0.1

_ADVICE = {
    sqlite3.SQLITE_FULL: "has no room ({}). Free some space on its disk, or run: turnfold prune",
    sqlite3.SQLITE_IOERR: "could not be read or written ({}). Check that its disk is not full",
    sqlite3.SQLITE_CORRUPT: "is damaged ({}). Restore it from a backup",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not a turnfold store ({}). Check the path",
    sqlite3.SQLITE_READONLY: "cannot be written ({}). Check the permissions of the file and folder",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened ({}). Check the permissions of the file and folder",
}

# Closing any descriptor of a file drops all of this process's locks on it, SQLite's too. So one
# that we open ourselves is closed only after the last connection. Both go by the file's identity.
_connections: Counter[object] = Counter()
_raw_files: dict[object, FileIO] = {}
_counting = threading.RLock()


class _Connection(sqlite3.Connection):
    file: object = None


class Sqlite(Driver):
    """As it is, a store in memory."""

    in_memory, most_connections = True, 1
    errors = (sqlite3.Error, UnicodeDecodeError)  # if its message quotes a damaged schema
    begin = "BEGIN IMMEDIATE"
    tables = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
    dialect = SQLiteDialect_pysqlite(paramstyle="named")

    def __init__(self, place: str) -> None:
        self.place = self.label = place

    def open(self) -> Any:
        return self._connect(self.place)

    def _connect(self, uri: str, *pragmas: str) -> _Connection:
        connection = _Connection(
            uri, uri=True, timeout=_POLL_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.create_function("lower", 1, str.lower)  # SQLite's own knows only ASCII
            for pragma in ("foreign_keys=ON", *pragmas):
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def is_passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def has_patience(self, waited: float) -> bool:
        return waited < self.wait_seconds

    def explain(self, error: Exception) -> StoreError:
        if self.is_passing(error):
            return self.busy()
        advice = _ADVICE.get(_code(error), "failed ({}). Run: turnfold check")
        return StoreError(f"The store at {self.place} {advice.format(error)}.")

    def ping(self) -> None:
        connection = self.open()
        try:
            connection.execute(self.tables)
        finally:
            self.close(connection)


class File(Sqlite):
    in_memory, most_connections = False, 32

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._path = Path(place)
        self._file: tuple[int, int] | None = None
        self._wal: tuple[int, int] | None = None
        self.raw_lock = threading.Lock()
        """Hold it while you use `raw`, whose position all threads share."""

    def prepare(self, create: bool) -> None:
        _sync_setting()
        try:
            if create and not self._path.exists():
                files.create(self._path)
            status = self._path.stat()
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not create:
                raise self.missing() from None
            raise StoreError(
                f"The store at {self.place} cannot be {'made' if create else 'opened'}: "
                f"{error.strerror}. Check its folder, or choose another store."
            ) from error
        if not stat.S_ISREG(status.st_mode):
            example = self._path / "turnfold.db"
            raise StoreError(f"{self.place} is not a file. Name a file, such as {example}.")
        if 0 < status.st_size < _SMALLEST_DATABASE:  # SQLite would write over the very shortest
            raise StoreError(
                f"{self.place} is damaged, or is not a turnfold store. Check the path."
            )
        if create and not status.st_size:
            with suppress(OSError):
                self._path.chmod(status.st_mode & 0o700)
        self._file = status.st_dev, status.st_ino

    def open(self) -> Any:
        sync = _sync_setting()
        with _counting:
            connection = self._connect(
                f"{self._path.as_uri()}?mode=rw",
                f"synchronous={sync}",
                f"fullfsync={sync == 'full'}",
                "secure_delete=ON",
                "journal_size_limit=4194304",
            )
            connection.file = self._file
            _connections[self._file] += 1
        self._wal = _identity(f"{self.place}-wal")
        return connection

    def raw(self) -> FileIO:
        """The file's bytes. Keep a connection open while you use this, and do not close it."""
        with _counting:
            if self._file not in _raw_files:
                _raw_files[self._file] = FileIO(self.place, "r+")
            if _identity(_raw_files[self._file].fileno()) != self._file:  # our locks are not on it
                raise StoreError(f"The store at {self.place} was replaced while in use.")
            return _raw_files[self._file]

    def adopt(self, execute: Execute) -> None:
        # A backup has no write-ahead log, so it can be read where nothing can be written.
        if os.access(self.place, os.W_OK) and os.access(self._path.parent, os.W_OK):
            with suppress(OSError):  # the repository may be newer than the store
                files.make_folder(self._path)
            execute("PRAGMA journal_mode=WAL")
            execute(self.tables)  # the log is made at the first read
            self._wal = _identity(f"{self.place}-wal")

    def has_moved(self) -> bool:
        return _identity(self.place) != self._file

    def close(self, connection: Any) -> None:
        if self.has_moved():
            # The log belongs to the file that left. It would ruin one that took its place.
            with suppress(sqlite3.Error):
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            with suppress(OSError), files.locked(self._path.parent):
                if self._wal and self._wal == _identity(f"{self.place}-wal"):
                    files.remove_side_files(self._path)
        with _counting:
            connection.close()
            _connections[connection.file] -= 1
            if not _connections[connection.file]:
                del _connections[connection.file]
                if raw := _raw_files.pop(connection.file, None):
                    raw.close()

    def free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self.place).free
        except OSError:  # the file has just been moved, which the next call will notice
            return _PLENTY_BYTES

    def check_room(self, execute: Execute, size: int) -> None:
        free = self.free_bytes()
        if free >= _PLENTY_BYTES + 2 * size:
            return
        # A commit goes to the log first, and the file must then have room to take the log in.
        pages, page = (execute(f"PRAGMA page_{what}")[0][0] for what in ("count", "size"))
        if free < size + max(0, pages * page - self._path.stat().st_size) + _SPARE_BYTES:
            raise StoreError(
                f"The disk that holds {self.place} is full, so nothing of this call was stored. "
                "Free some space, or run: turnfold prune"
            )

    def set_flushing(self, execute: Execute, flush: bool) -> None:
        execute(f"PRAGMA synchronous={_sync_setting() if flush else 'normal'}")


def _code(error: Exception) -> int:
    if isinstance(error, UnicodeDecodeError):
        return sqlite3.SQLITE_CORRUPT
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _identity(path: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (every call pays for this, and a Path costs more)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _sync_setting() -> str:
    setting = os.environ.get("TURNFOLD_SYNC", "").strip().lower() or "full"
    if setting not in ("normal", "full"):
        raise InvalidInput(f"TURNFOLD_SYNC must be 'normal' or 'full', not {setting!r}.")
    return setting
