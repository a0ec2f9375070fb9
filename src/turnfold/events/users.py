"""Whose conversation this is, and what it has from other conversations."""

from collections.abc import Iterable

from turnfold.events.log import Event, Log, Record, View


class UserSet(Event, frozen=True, tag="user.set"):
    """The user never changes once it is set. `memory` may."""

    user: str
    memory: bool = False


class QuotesErased(Event, frozen=True, tag="user.quotes_erased"):
    """A conversation that this one had quoted was erased, and the quotes with it."""


class Forked(Event, frozen=True, tag="user.forked"):
    """All before this is from the conversation `name`, as that stood before a call in a context."""

    name: str
    context: str
    call: int
    until: int = 0
    """The time of that call, if it was made. The fork remembers nothing later."""


class Owner(View):
    user: str = ""
    memory: bool = False
    last_erasure: int = 0
    origin: Forked | None = None

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("user", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case UserSet():
                self.user, self.memory = event.user, event.memory
            case Forked():
                self.origin = event
            case QuotesErased():
                self.last_erasure = record.seq
