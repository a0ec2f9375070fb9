"""A store on a PostgreSQL server. Its tables may share a database with other programs' tables."""

import re
import time
from typing import Any

from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from turnfold.errors import InvalidInput, needs_extra
from turnfold.store.driver import WAIT_SECONDS, Driver

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

RECONNECT_SECONDS = 10.0
_DEFAULTS = {"connect_timeout": 10, "application_name": "turnfold", "tcp_user_timeout": 60_000}
_NOT_YET = re.compile("the database system is|too many clients")
_BAD_URL = (
    "The store's URL cannot be read. Write it as postgresql://user:password@host:port/database, "
    "with any @, /, % or space in a value as %40, %2F, %25 or %20."
)


class Postgres(Driver):
    errors = psycopg.Error
    most_connections = 10
    remote = True
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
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
        self.dialect = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]
        self._reached = False
        self._down_since: float | None = None

    def open(self) -> Any:
        try:
            connection = psycopg.connect(autocommit=True, **self._options)
        except UnicodeError:
            raise InvalidInput(_BAD_URL) from None
        except psycopg.Error:
            self._down_since = self._down_since or time.monotonic()
            raise
        self._reached, self._down_since = True, None
        connection.execute(f"SET lock_timeout = '{WAIT_SECONDS}s'")
        return connection

    def is_passing(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.OperationalError):
            return False
        if not self._reached:  # most likely a wrong address or password, which should fail at once
            return bool(_NOT_YET.search(str(error)))
        return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))

    def has_patience(self, waited: float) -> bool:
        # In a long outage, callers fail at once instead of each waiting anew.
        down = time.monotonic() - self._down_since if self._down_since else 0
        return max(waited, down) < RECONNECT_SECONDS

    def explain(self, error: Exception) -> str:
        cause = str(error).partition("\n")[0].rstrip(".")  # later lines may quote a row
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return f"The store at {self.place} stayed locked by another writer. Try again."
        if isinstance(error, psycopg.OperationalError) and error.sqlstate is None:
            advice = "Check the URL, and that the server is running."
            return f"The store at {self.place} cannot be reached: {cause}. {advice}"
        return f"The store at {self.place} failed: {cause}."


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
