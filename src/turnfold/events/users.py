"""Whose conversation this is, and what it has of that user's other conversations."""

from collections.abc import Iterable

from turnfold.events.log import Event, Log, Record, View


class UserSet(Event, frozen=True, tag="user.set"):
    """The user never changes once it is set. `memory` may."""

    user: str
    memory: bool = False


class QuotesErased(Event, frozen=True, tag="user.quotes_erased"):
    """A conversation that this one had quoted was erased, and the quotes with it."""


class Owner(View):
    user: str = ""
    memory: bool = False
    last_erasure: int = 0

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("user", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case UserSet():
                self.user, self.memory = event.user, event.memory
            case QuotesErased():
                self.last_erasure = record.seq
