"""Deleting conversations for good.

One small transaction renames a conversation out of sight, and from then on it does not exist. Its
rows then go a batch at a time, so that other writers get their turns and a full disk has room for
each step. Last, a SQLite file is scrubbed. What a crash or a fault leaves undone, `resume` does.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Integer, Table, bindparam, delete, select, tuple_, update

from turnfold.errors import NotFound, StoreBusy, StoreError
from turnfold.events.users import QuotesErased
from turnfold.store import catalog, schema, scrub, work_folders
from turnfold.store.database import Database
from turnfold.store.index import UserIndex
from turnfold.store.journal import Journal
from turnfold.store.schema import ERASED, IS_LIVE, conversations, matching, quotes

SCRUB_SECONDS = 10.0
RESUME_SECONDS = 60.0
_CONVERSATIONS_AT_ONCE = 200

_C = conversations.c
_THIS = _C.id == bindparam("conversation")
_LOCK = select(_C.name, _C.updated, _C.owner, _C.project).where(_THIS, IS_LIVE).with_for_update()
_HIDE = update(conversations).where(_THIS).values(name=bindparam("hidden"), owner="", project="")
_HIDDEN = select(_C.id, _C.name).where(~IS_LIVE).limit(_CONVERSATIONS_AT_ONCE)
_NAMED = select(_C.id).where(*matching(conversations, "name"))
_DROP = delete(conversations).where(_THIS)
_QUOTING = (
    select(_C.name)
    .where(_C.id == quotes.c.conversation, *matching(quotes, "source"), IS_LIVE)
    .distinct()
)
_DROP_MEMORY = delete(schema.segments).where(
    schema.segments.c.scope == UserIndex.scope,
    schema.segments.c.conversation.in_(
        select(_C.id).where(*matching(conversations, "owner", "project"))
    ),
)
_DROP_QUOTES = delete(quotes).where(*matching(quotes, "conversation", "source"))
_DROP_SNAPSHOTS = delete(schema.snapshots).where(*matching(schema.snapshots, "conversation"))


def _batches(table: Table, rows: int) -> tuple[Any, Any, int]:
    """The statements that look for one of a conversation's rows and delete some, and how many."""
    some = select(*table.primary_key).where(*matching(table, "conversation")).correlate(None)
    some = some.order_by(*table.primary_key).limit(bindparam("size", type_=Integer))
    return some, delete(table).where(tuple_(*table.primary_key).in_(some)), rows


_TABLES = [
    _batches(schema.events, 2_000),
    _batches(schema.blobs, 20),
    _batches(schema.snapshots, 200),
    _batches(schema.segments, 200),
]


def erase(log: Journal) -> None:
    def hide() -> None:
        _hide(log.database, [log.id])
        leave_no_trace(log.database)

    with log.reading():  # which raises if it is gone already
        pass
    try:
        log.database.transact(hide, repeatable=True)
    finally:
        log.let_go()


def erase_all(database: Database, prefix: str = "", **filters: Any) -> Iterator[str]:
    """Erase the conversations that `catalog.find` finds, and name each."""
    after, idle_since = "", filters.get("idle_since")
    try:
        while found := catalog.find(
            database, prefix, after=after, limit=_CONVERSATIONS_AT_ONCE, **filters
        ):
            scrub.make_room(database)
            ids, after = [row.id for row in found], found[-1].name
            yield from database.transact(partial(_hide, database, ids, idle_since))
    finally:
        finish(database)


def leave_no_trace(database: Database) -> None:
    """Call it in a transaction that deletes or replaces text. The rest follows its commit."""
    scrub.owe(database)
    database.link.after_commit = partial(finish, database)


def finish(database: Database) -> None:
    """Remove what is left of all that was deleted."""
    left: list[StoreError] = []
    database.local.pop("indexes", None)
    try:
        _purge(database, left)
        scrub.scrub(database, SCRUB_SECONDS)
    except StoreError as error:  # the deletion stands, so this must not look like its failure
        warnings.warn(
            f"It was deleted, but traces of its text are still in the store. {error} "
            "They go when a conversation is next opened, deleted or pruned.",
            stacklevel=2,
        )
    if left:
        raise left[0]


def resume(database: Database) -> None:
    """Finish what another process or an earlier call could not. It looks once in a while."""
    now = time.monotonic()
    if now >= database.local.get("resume at", now) and not database.in_transaction:
        database.local["resume at"] = now + RESUME_SECONDS
        with suppress(StoreError):
            _purge(database, [])
            scrub.scrub(database, seconds=0)


def _hide(database: Database, ids: list[int], idle_since: int | None = None) -> list[str]:
    names, users = [], set()
    for conversation in sorted(ids):
        for name, updated, user, project in database.run(_LOCK, conversation=conversation):
            if idle_since is None or updated < idle_since:  # else it has just come back to life
                hidden = f"{ERASED}{conversation} {name}"
                if user and (user, project) not in users:
                    users.add((user, project))
                    database.run(_DROP_MEMORY, owner=user, project=project)
                database.run(_HIDE, conversation=conversation, hidden=hidden)
                names.append(name)
    scrub.owe(database)
    return sorted(names)


def _purge(database: Database, left: list[StoreError]) -> None:
    """`left` gets the errors of work folders that could not be removed, which stop nothing."""
    for hidden in _while_any(database, _HIDDEN):
        for conversation, hidden_name in hidden:
            name = hidden_name.partition(" ")[2]
            try:
                if not database.run(_NAMED, name=name):  # else a new conversation has the folder
                    work_folders.remove(database, name)
            except StoreError as error:
                left.append(error)
            _take_back_quotes(database, conversation)
            for some, drop, size in _TABLES:
                for _ in _while_any(database, some, conversation=conversation, size=1):
                    size = _drop_rows(database, drop, conversation, size)
            _drop_rows(database, _DROP, conversation, size=1)


def _while_any(database: Database, statement: Any, **parameters: Any) -> Iterator[list[Any]]:
    """A statement's rows, again and again, for a caller who deletes them each time."""
    before = None
    while rows := database.run(statement, **parameters):
        if rows == before:  # a damaged index lists rows that are not there
            raise StoreError(f"The store at {database.place} is damaged. Run: turnfold check.")
        yield (before := rows)


def _drop_rows(database: Database, statement: Any, conversation: int, size: int) -> int:
    """Delete up to `size` rows, or fewer if the disk has no room for that. Gives how many."""

    def drop(rows: int) -> int:
        database.run(statement, conversation=conversation, size=rows)
        scrub.owe(database)
        return rows

    for rows in (size, size // 16 + 1):
        try:  # what a power cut takes back is done again, so this needs no flush
            return database.transact(partial(drop, rows), flush=False, repeatable=True)
        except StoreBusy:
            raise
        except StoreError:
            scrub.make_room(database)
    return database.transact(partial(drop, 1), flush=False, repeatable=True)


def _take_back_quotes(database: Database, source: int) -> None:
    for (name,) in database.run(_QUOTING, source=source):
        with suppress(NotFound), (log := Journal(database, name, create=False)).writing():
            log.run(_DROP_QUOTES, source=source)
            log.run(_DROP_SNAPSHOTS)
            scrub.owe(database)
            log.emit(QuotesErased(), at=0)  # at its last event's time, so that it stays as idle
