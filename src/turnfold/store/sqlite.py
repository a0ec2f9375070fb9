"""A store in one SQLite file, or in memory."""

import os
import sqlite3
import stat
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

from turnfold.errors import InvalidInput, StoreError
from turnfold.store import files
from turnfold.store.driver import WAIT_SECONDS, Driver, Execute

SCRUB_SECONDS = 10.0
_SMALLEST_DATABASE = 512
_CHEAP_TO_REWRITE = 25_000  # pages in use: 100 MB, for which writers wait about a second
# Short, because SQLite's own waiting is deaf to Ctrl-C, and polls ever more rarely, which would
# put those who have waited longest last.
_POLL_SECONDS = 0.1

_ADVICE = {
    sqlite3.SQLITE_BUSY: "stayed busy ({}). Look for a program that holds a transaction open",
    sqlite3.SQLITE_FULL: "has no room ({}). Free some space, and try again",
    sqlite3.SQLITE_IOERR: "could not be read or written ({}). Check that its disk is not full",
    sqlite3.SQLITE_CORRUPT: "is damaged ({}). Restore it from a backup",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not a turnfold store ({}). Check the path",
    sqlite3.SQLITE_READONLY: "cannot be written ({}). Check the permissions of the file and folder",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened ({}). Check the permissions of the file and folder",
}


class Sqlite(Driver):
    errors = sqlite3.Error
    begin = "BEGIN IMMEDIATE"
    tables = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
    dialect = SQLiteDialect_pysqlite(paramstyle="named")

    def __init__(self, place: str) -> None:
        self.place = place

    def _connect(self, uri: str, *pragmas: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            uri, uri=True, timeout=_POLL_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            for pragma in ("foreign_keys=ON", *pragmas):
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def is_passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def has_patience(self, waited: float) -> bool:
        return waited < WAIT_SECONDS

    def explain(self, error: Exception) -> str:
        advice = _ADVICE.get(_code(error), "failed ({}). Run: turnfold check")
        return f"The store at {self.place} {advice.format(error)}."


class Memory(Sqlite):
    in_memory = True
    most_connections = 1

    def open(self) -> Any:
        return self._connect(self.place)


class File(Sqlite):
    most_connections = 32

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._path = Path(place)
        self._file: tuple[int, int] | None = None
        self._wal: tuple[int, int] | None = None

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
        connection = self._connect(
            f"{self._path.as_uri()}?mode=rw",
            f"synchronous={sync}",
            f"fullfsync={sync == 'full'}",
            "secure_delete=ON",
            "journal_size_limit=4194304",
        )
        self._wal = _identity(f"{self.place}-wal")
        return connection

    def adopt(self, execute: Execute) -> None:
        # A backup has no write-ahead log, so it can be read where nothing can be written.
        if os.access(self.place, os.W_OK) and os.access(self._path.parent, os.W_OK):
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
        connection.close()

    def scrub(self, execute: Execute, thorough: bool) -> None:
        # Deleted rows are overwritten, but SQLite leaves copies where it once moved them.
        pages, free = (execute(f"PRAGMA {name}_count")[0][0] for name in ("page", "freelist"))
        if not thorough and pages - free > max(_CHEAP_TO_REWRITE, free):
            self._warn("it is too large to rewrite at each deletion")
        else:
            try:
                execute("VACUUM")
            except StoreError:  # deleting is how room is made, so this must not fail it
                self._warn("it could not be rewritten, which needs as much free disk again")
        deadline = time.monotonic() + SCRUB_SECONDS
        while execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                self._warn("another program is in the middle of a long read")
                return
            time.sleep(0.01)

    def _warn(self, why: str) -> None:
        warnings.warn(
            f"Traces of the deleted text may remain in {self.place}, because {why}. "
            "`turnfold prune` removes them.",
            stacklevel=2,
        )


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (every call pays for this, and a Path costs more)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _sync_setting() -> str:
    setting = os.environ.get("TURNFOLD_SYNC", "").strip().lower() or "normal"
    if setting not in ("normal", "full"):
        raise InvalidInput(f"TURNFOLD_SYNC must be 'normal' or 'full', not {setting!r}.")
    return setting
