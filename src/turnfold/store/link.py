"""One connection and its transaction, which outlast a busy file and a server's restart."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnfold.errors import StoreError
from turnfold.store.driver import Driver

Parameters = dict[str, Any] | None


class Interrupted(StoreError):
    """A transaction was cut off and could not be taken up again. None of it was stored."""


class Link:
    """When a server drops the connection, the open transaction is sent again on a new one.

    That is sound as long as every statement gives the rows that it gave before, since the caller
    would then have done just the same.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._cursor: Any = None
        self._sent: list[tuple[str, Parameters, list[Any]]] = []
        self._failure: StoreError | None = None
        self.writing = False
        self.changed = False
        self.receipt: Callable[[], bool] | None = None
        """Tells whether the open transaction was stored, should its commit get no answer."""
        self.erased = False
        """Whether the open transaction deletes text, which is to be scrubbed after it."""

    @property
    def connection(self) -> Any:
        return self._cursor.connection

    def execute(self, sql: str, parameters: Parameters = None) -> list[Any]:
        if self._failure:  # the engine may have rolled back, and would store what follows alone
            raise self._failure
        try:
            rows = self._send(sql, parameters)
        except self._driver.errors as error:
            rows = self._retry(error, lambda: self._send(sql, parameters))
        if self.writing and self._driver.remote:
            self._sent.append((sql, parameters, rows))
        return rows

    def begin(self) -> None:
        self.writing = True
        self.execute(self._driver.begin)

    def commit(self) -> None:
        if self._failure:
            raise self._failure
        while True:
            try:
                self._send("COMMIT")
                break
            except self._driver.errors as error:
                if not self._driver.remote or not self._driver.is_passing(error):
                    self._retry(error, lambda: self._send("COMMIT"))
                    break
                if self._was_stored():
                    break
                self._retry(error, list)
        self._end()

    def rollback(self) -> None:
        try:
            if self._cursor:
                self.connection.rollback()
        except self._driver.errors:
            self.close()
        finally:
            self._end()

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            with suppress(self._driver.errors):
                self._driver.close(cursor.connection)

    def _end(self) -> None:
        self.writing = self.changed = False
        self._failure = self.receipt = None
        self._sent = []

    def _send(self, sql: str, parameters: Parameters = None) -> list[Any]:
        if self._cursor is None:
            self._cursor = self._driver.open().cursor()
        cursor = self._cursor
        cursor.execute(sql, parameters or ())
        return cursor.fetchall() if cursor.description else []

    def _retry(self, error: Exception, action: Callable[[], list[Any]]) -> list[Any]:
        driver, started, pause = self._driver, time.monotonic(), 0.0
        while driver.is_passing(error):
            if driver.remote:
                self.close()
            if pause and not driver.has_patience(time.monotonic() - started):
                break
            time.sleep(pause)
            pause = min(pause + 0.01, 0.2) if driver.remote else 0.001
            try:
                if any(self._send(sql, given) != rows for sql, given, rows in self._sent):
                    raise self._failed(
                        Interrupted(
                            f"The connection to {driver.place} was lost, and another writer came "
                            "between. Nothing of this call was stored: make it again."
                        )
                    )
                return action()
            except driver.errors as again:
                error = again
        raise self._failed(StoreError(driver.explain(error))) from error

    def _failed(self, failure: StoreError) -> StoreError:
        self._failure = failure if self.writing else None
        return failure

    def _was_stored(self) -> bool:
        self.close()
        if not self.changed:
            return True
        sent, self._sent, self.writing = self._sent, [], False
        try:
            if self.receipt:
                with suppress(StoreError):
                    return self.receipt()
        finally:
            self._sent, self.writing = sent, True
        raise StoreError(
            f"The connection to {self._driver.place} was lost during a commit, which may or may "
            "not have been stored. Look before you make the call again."
        )
