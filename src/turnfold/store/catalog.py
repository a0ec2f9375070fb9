"""Which conversations a store holds."""

from sqlalchemy import bindparam, func, select

from turnfold.store.database import Database
from turnfold.store.schema import conversations, events

_LAST_TIME = (
    select(events.c.time)
    .where(events.c.conversation == conversations.c.id)
    .order_by(events.c.seq.desc())
    .limit(1)
    .scalar_subquery()
)
_LISTING = select(conversations.c.name, _LAST_TIME).where(
    func.substr(conversations.c.name, 1, bindparam("length")) == bindparam("prefix")
)


def listing(database: Database, prefix: str = "") -> list[tuple[str, int]]:
    """Each name with the time of its last event, by name."""
    with database.session():
        return sorted(map(tuple, database.run(_LISTING, prefix=prefix, length=len(prefix))))
