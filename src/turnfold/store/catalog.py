"""Which conversations a store holds. Filters, order and pages are all done in SQL."""

import functools
from typing import Any, NamedTuple

from sqlalchemy import Integer, bindparam, func, select

from turnfold.store.database import Database
from turnfold.store.schema import IS_LIVE, conversations, matching

_MOST_WORDS = 10
_ALL = 2**31 - 1
_C = conversations.c


class Listed(NamedTuple):
    """`updated` is the time of the event at `head`. A user or project is empty if there is none."""

    name: str
    updated: int
    user: str
    project: str
    id: int
    head: int


def find(
    database: Database,
    prefix: str = "",
    *,
    latest_first: bool = False,
    offset: int = 0,
    limit: int | None = None,
    **filters: Any,
) -> list[Listed]:
    """A page of conversations, by name unless `latest_first`. See `_rows` for the `filters`."""
    page = {"offset": min(offset, _ALL), "limit": _ALL if limit is None else min(limit, _ALL)}
    rows = _rows(database, "latest" if latest_first else "name", page, prefix, **filters)
    return list(map(Listed._make, rows))


def summary(database: Database, prefix: str = "", **filters: Any) -> tuple[int, int]:
    """How many there are, and the time of the newest event in any of them."""
    count, newest = (_rows(database, "summary", {}, prefix, **filters) or [(0, 0)])[0]
    return count, newest or 0


def _rows(
    database: Database,
    shape: str,
    page: dict[str, int],
    prefix: str,
    *,
    contains: str = "",
    user: str | None = None,
    project: str | None = None,
    id: int | None = None,
    after: str = "",
    idle_since: int | None = None,
) -> list[Any]:
    """The name starts with `prefix`, sorts `after`, and `contains` each word, in any case."""
    words = {f"word{n}": word for n, word in enumerate(contains.lower().split()[:_MOST_WORDS])}
    texts = (prefix, after, user or "", project or "", *words.values())
    if not all(isinstance(text, str) and text.isprintable() for text in texts):
        return []
    equal = {"owner": user, "project": project, "id": id}
    columns = tuple(name for name, value in equal.items() if value is not None)
    statement = _statement(shape, columns, tuple(words), database.driver.remote)
    names = {"prefix": prefix, "end": f"{prefix}\U0010ffff", "after": after}
    idle = 2**63 - 1 if idle_since is None else idle_since
    return database.run(statement, idle=idle, **names, **equal, **words, **page)


@functools.cache
def _statement(shape: str, columns: tuple[str, ...], words: tuple[str, ...], remote: bool) -> Any:
    # One user's few conversations are best found by their own index, and not by that of all names.
    name = _C.name.concat("") if columns else _C.name
    place = func.strpos if remote else func.instr
    lowered = func.lower(_C.name.collate("default") if remote else _C.name)
    found = select(_C.name, _C.updated, _C.owner, _C.project, _C.id, _C.head).where(
        name >= bindparam("prefix"),
        name < bindparam("end"),
        name > bindparam("after"),
        name >= IS_LIVE.right,
        _C.updated < bindparam("idle"),
        *matching(conversations, *columns),
        *(place(lowered, bindparam(word)) > 0 for word in words),
    )
    if shape == "summary":
        return found.with_only_columns(func.count(), func.max(_C.updated))
    order = (_C.updated.desc(), name) if shape == "latest" else (name,)
    size, skip = (bindparam(each, type_=Integer) for each in ("limit", "offset"))
    return found.order_by(*order).limit(size).offset(skip)
