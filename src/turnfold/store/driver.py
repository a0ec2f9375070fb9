"""What the store needs to know of a database engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from sqlalchemy import Dialect

from turnfold.errors import NotFound

WAIT_SECONDS = 120
"""How long a call waits for its turn to write."""

Execute = Callable[[str], list[Any]]


class Driver(ABC):
    place: str
    """Where the store is, fit to be shown: it never holds a password."""
    dialect: Dialect
    errors: type[Exception]
    most_connections: int
    remote = False
    """Whether this is a server, whose writers lock rows and whose connections can be lost."""
    in_memory = False
    begin: str
    tables: str
    """The query for the names of the tables that tell whose database this is."""

    @abstractmethod
    def open(self) -> Any:
        """A new connection that commits each statement until `begin` is sent."""

    @abstractmethod
    def is_passing(self, error: Exception) -> bool:
        """Whether waiting may cure this: a busy file, or a server that is restarting."""

    @abstractmethod
    def has_patience(self, waited: float) -> bool: ...

    @abstractmethod
    def explain(self, error: Exception) -> str: ...

    def missing(self) -> NotFound:
        return NotFound(f"There is no store at {self.place}.")

    # A server needs none of the rest, which is the care of a file.

    def prepare(self, create: bool) -> None:
        """Called before the first connection is opened."""
        return

    def adopt(self, execute: Execute) -> None:
        """Called once the database is known to be ours, or empty."""
        return

    def has_moved(self) -> bool:
        """Whether `place` no longer leads to what the open connections are using."""
        return False

    def close(self, connection: Any) -> None:
        connection.close()

    def scrub(self, execute: Execute, thorough: bool) -> None:
        """Leave no copy of deleted rows. `thorough` may take as long as copying the store."""
        return
