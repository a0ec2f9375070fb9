"""What the store needs to know of a database engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from sqlalchemy import Dialect

from turnfold.errors import NotFound, StoreBusy, StoreError

PING_SECONDS = 2

Execute = Callable[[str], list[Any]]


class Driver(ABC):
    place: str
    """Where the store is, fit to be shown: it never holds a password."""
    options = ""
    """What else tells it from other stores at that place, such as its schema."""
    label: str
    """What to call it in an error that a server may pass on to its callers."""
    wait_seconds: float = 120
    """How long a call waits for its turn to write."""
    most_stalled: float = math.inf
    """With this many waiting in a queue that has stalled, newcomers are refused at once."""
    dialect: Dialect
    errors: tuple[type[Exception], ...]
    most_connections: int
    remote = False
    """Whether this is a server, whose writers lock rows and whose connections can be lost."""
    in_memory = False
    tables: str
    """The query for the names of the tables that tell whose database this is."""

    @property
    @abstractmethod
    def begin(self) -> str:
        """The SQL that starts a transaction."""

    @abstractmethod
    def open(self) -> Any:
        """A new connection that commits each statement until `begin` is sent."""

    @abstractmethod
    def is_passing(self, error: Exception) -> bool:
        """Whether waiting may cure this: a busy file, or a server that is restarting."""

    @abstractmethod
    def has_patience(self, waited: float) -> bool: ...

    @abstractmethod
    def explain(self, error: Exception) -> StoreError: ...

    @abstractmethod
    def ping(self) -> None:
        """Raise one of `errors` unless the database answers within `PING_SECONDS`."""

    def missing(self) -> NotFound:
        return NotFound(f"There is no store at {self.label}.")

    def busy(self) -> StoreBusy:
        return StoreBusy(
            f"The store at {self.place} stayed busy with other writers. Nothing of this call was "
            "stored. Try again, or look for a program that holds a transaction open."
        )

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

    def check_room(self, execute: Execute, size: int) -> None:
        """Called before the commit of `size` bytes. Raises if the disk cannot spare them."""
        return

    def set_flushing(self, execute: Execute, flush: bool) -> None:
        """Say whether this connection's next commits must outlast a power cut."""
        return
