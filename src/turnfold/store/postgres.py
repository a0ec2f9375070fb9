"""A store on a PostgreSQL server. Its tables may share a database with other programs' tables."""

import math
import re
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from turnfold.errors import InvalidInput, StoreError, needs_extra
from turnfold.store.driver import PING_SECONDS, Driver

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

RECONNECT_SECONDS = 10.0
ANSWER_SECONDS = 10.0
"""How long a query may take, beyond its wait for a lock, before the server is taken for dead."""
_DEFAULTS = {"connect_timeout": 10, "application_name": "turnfold", "tcp_user_timeout": 60_000}
_NOT_YET = re.compile("the database system is|too many clients")
_BAD_URL = (
    "The store's URL cannot be read. Write it as postgresql://user:password@host:port/database, "
    "with any @, /, % or space in a value as %40, %2F, %25 or %20."
)


class _Connection(psycopg.Connection[Any]):
    """The deadline is kept on our side, since a server that has gone silent keeps none."""

    seconds = math.inf

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._in_time(gen), *args, **options)

    def _in_time(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes this whenever the socket is ready, and ten times a second besides."""
        deadline = time.monotonic() + self.seconds
        try:
            awaited = next(steps)
            while time.monotonic() < deadline:
                awaited = steps.send((yield awaited))
        except StopIteration as done:
            return done.value
        self.close()
        raise psycopg.OperationalError(f"it gave no answer in {self.seconds:.0f} seconds")


class Postgres(Driver):
    """Nothing is left on a connection between transactions, so a pooler can stand in between."""

    label = "the PostgreSQL address"
    errors = (psycopg.Error,)
    most_connections = 10
    remote = True
    tables = (
        "SELECT relname FROM pg_class "
        "WHERE relkind = 'r' AND starts_with(relname, 'turnfold_') AND pg_table_is_visible(oid)"
    )

    def __init__(self, address: str) -> None:
        """`address` is the URL after its `://`."""
        given = _parse(address)
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self.place = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.options = str(given.get("options", ""))
        self.dialect = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]
        self._reached = False
        self._down_since: float | None = None

    @property
    def begin(self) -> str:
        wait = math.ceil(self.wait_seconds * 1_000)
        return f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {wait}"

    def open(self, **options: Any) -> Any:
        try:
            connection = _Connection.connect(
                autocommit=True, prepare_threshold=None, **self._options | options
            )
        except UnicodeError:
            raise InvalidInput(_BAD_URL) from None
        except psycopg.Error:
            self._down_since = self._down_since or time.monotonic()
            raise
        self._reached, self._down_since = True, None
        connection.seconds = self.wait_seconds + ANSWER_SECONDS
        return connection

    def ping(self) -> None:
        with closing(self.open(connect_timeout=PING_SECONDS)) as connection:
            connection.seconds = PING_SECONDS
            connection.execute("SELECT 1")

    def is_passing(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.OperationalError):
            return False
        if not self._reached:  # most likely a wrong address or password, which should fail at once
            return bool(_NOT_YET.search(str(error)))
        # The connection broke, the server is stopping, or it chose us to end a deadlock.
        return error.sqlstate is None or error.sqlstate.startswith(("08", "57P", "40P01"))

    def has_patience(self, waited: float) -> bool:
        # In a long outage, callers fail at once instead of each waiting anew.
        down = time.monotonic() - self._down_since if self._down_since else 0
        return max(waited, down) < RECONNECT_SECONDS

    def explain(self, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0].rstrip(".")  # later lines may quote a row
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return self.busy()
        if isinstance(error, psycopg.OperationalError) and error.sqlstate is None:
            advice = "Check the URL, and that the server is running."
            return StoreError(f"The store at {self.place} cannot be reached: {cause}. {advice}")
        return StoreError(f"The store at {self.place} failed: {cause}.")


def _parse(address: str) -> dict[str, Any]:
    # With a stray @ or /, libpq would take part of the password for a host, and show it.
    login, at, _ = address.rpartition("@")
    if "\0" in address or (at and re.search(r"[@/]|\?\w+=", login)):
        raise InvalidInput(_BAD_URL)
    try:
        given = conninfo_to_dict(f"postgresql://{address}")
    except (psycopg.Error, UnicodeError):
        given = None  # raised below, so that the error, which quotes the URL, is not chained
    if given is None or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise InvalidInput(_BAD_URL)
    return given
