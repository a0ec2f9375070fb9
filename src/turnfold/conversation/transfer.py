"""Moving whole conversations out of a store and into one, with their refs and times."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation, existing
from turnfold.errors import check_name
from turnfold.events.log import Record
from turnfold.store import catalog
from turnfold.store.database import Database, Location, connect
from turnfold.store.journal import Journal


def records_of(conversation: Conversation) -> tuple[int, Iterator[Record]]:
    """How many events the log has now, and those events, also while others append."""
    log = log_of(conversation)
    with log.reading():
        head = log.head

    def records() -> Iterator[Record]:
        with log.reading():
            yield from log.read(None, upto=head)

    return head, records()


def restore(records: Iterable[Record], database: Database, name: str) -> Conversation:
    """A new conversation with exactly these events. A name that is taken is refused."""
    check_name(name, "A conversation's name")
    records = iter(records)
    with database.session(write=True):
        log = Journal(database, name, first=next(records))
        with log.writing():
            for record in records:
                log.emit(record.event, at=record.time)
    return existing(name, database)


def copy_all(named: Mapping[str, Conversation], store: Location) -> list[Conversation]:
    """Copy them all to a store under these names, or none."""
    database = connect(store)
    with database.session(write=True):
        for name, conversation in named.items():
            restore(records_of(conversation)[1], database, name)
    return [existing(name, database) for name in named]


def keep(conversation: Conversation, store: Location, name: str | None = None) -> str:
    """Copy a conversation to a store. A name that is taken gets a number."""
    database, base = connect(store), name or conversation.name
    with database.session(write=True):
        taken = {row.name for row in catalog.find(database, base)}
        names = (f"{base}-{number}" if number > 1 else base for number in count(1))
        free = next(name for name in names if name not in taken)
        restore(records_of(conversation)[1], database, free)
    return free
