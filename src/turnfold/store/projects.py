"""A project's rows. Call everything inside a session, and write only after `lock`."""

import codecs
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, Integer, bindparam, delete, func, select, text, update

from turnfold.store import codec
from turnfold.store.database import Database
from turnfold.store.schema import inserting, items, projects


class Head(NamedTuple):
    """`revision` rises with each change. `withdrawn` is the last that took something back."""

    total_tokens: int
    revision: int = 0
    withdrawn: int = 0


class Row(NamedTuple):
    """An item but for its content. `position` is the revision that added it."""

    id: str
    position: int
    revision: int
    name: str
    type: str
    tokens: int
    pinned: bool
    created: int
    document: str | None


_HEAD_COLUMNS = [projects.c[name] for name in Head._fields]
_ROW_COLUMNS = [items.c[name] for name in Row._fields]
_PROJECT = projects.c.id == bindparam("of")
_ITEMS = items.c.project == bindparam("of")
_ITEM = items.c.id == bindparam("item")
_SIZE = bindparam("size", type_=Integer)

_HEAD = select(*_HEAD_COLUMNS).where(_PROJECT)
_LOCK = _HEAD.with_for_update()
_CREATE = text(
    "INSERT INTO turnfold_projects (id, total_tokens, revision, withdrawn) "
    "VALUES (:of, :total, 0, 0) ON CONFLICT DO NOTHING"
)
_SAVE_HEAD = update(projects).where(_PROJECT).values({n: bindparam(n) for n in Head._fields})
_LISTING = (
    select(projects.c.total_tokens, *_ROW_COLUMNS)
    .select_from(projects.outerjoin(items))
    .where(_PROJECT)
    .order_by(items.c.position)
)
_TOTALS = (
    select(projects.c.id, projects.c.total_tokens, func.sum(items.c.tokens), func.count(items.c.id))
    .select_from(projects.outerjoin(items))
    .group_by(projects.c.id)
)
_SIZED = select(*_ROW_COLUMNS, func.length(items.c.content)).where(_ITEMS)
_CHANGED = _SIZED.where(items.c.revision > bindparam("after")).order_by(items.c.position)
_WHOLE = select(*_ROW_COLUMNS, items.c.content).where(_ITEMS)
_BY_ID = _WHOLE.where(_ITEM)
_BY_POSITION = _WHOLE.where(items.c.position == bindparam("item"))
_OPENING = select(func.substr(items.c.content, 1, _SIZE)).where(_ITEMS, _ITEM)
_ADD = inserting(items)
_UPDATE = update(items).where(_ITEMS, _ITEM)
_SAVE = _UPDATE.values({name: bindparam(name) for name in ("revision", "name", "tokens", "pinned")})
_SAVE_CONTENT = _UPDATE.values(content=bindparam("content"))
_DROP_ITEMS = delete(items).where(_ITEMS)
_DROP = delete(projects).where(_PROJECT)
_REMOVE = delete(items).where(_ITEMS, _ITEM)


def totals(database: Database) -> list[tuple[str, int, int, int]]:
    """Each project's id, total tokens, used tokens and number of items."""
    rows = database.run(_TOTALS)
    return sorted((name, total, int(used or 0), count) for name, total, used, count in rows)


class ProjectRows:
    def __init__(self, database: Database, project: str) -> None:
        self._database, self._project = database, project

    def head(self) -> Head | None:
        return next(map(Head._make, self._run(_HEAD)), None)

    def lock(self, total_if_new: int) -> Head:
        """Shut out the project's other writers, on every machine, until the transaction ends."""
        while not (found := self._run(_LOCK)):
            self._run(_CREATE, total=total_if_new)
        return Head._make(found[0])

    def save_head(self, head: Head) -> None:
        self._run(_SAVE_HEAD, **head._asdict())

    def listing(self) -> tuple[int | None, list[Row]]:
        """The total and the items, oldest first. One statement, so that the two agree."""
        found = self._run(_LISTING)
        rows = [Row._make(row[1:]) for row in found if row[1] is not None]
        return found[0][0] if found else None, rows

    def changed(self, after: int) -> list[tuple[Row, int]]:
        """The items changed since a revision, oldest first, each with its content's bytes."""
        return [(Row._make(row[:-1]), row[-1] or 0) for row in self._run(_CHANGED, after=after)]

    def find(self, item: str | int) -> tuple[Row, str | None] | None:
        """The item with that id or position, and its content."""
        for *row, content in self._run(
            _BY_POSITION if isinstance(item, int) else _BY_ID, item=item
        ):
            return Row._make(row), None if content is None else codec.to_text(content)
        return None

    def opening(self, item: str, size: int) -> str:
        """The whole characters in the first `size` bytes of an item's content."""
        found = self._run(_OPENING, item=item, size=min(size, 2**30))
        data = bytes(found[0][0] or b"") if found else b""
        return codecs.getincrementaldecoder("utf-8")("surrogatepass").decode(data)

    def add(self, row: Row, content: str | None) -> None:
        body = None if content is None else codec.to_bytes(content)
        self._run(_ADD, project=self._project, content=body, **row._asdict())

    def save(self, row: Row, content: str | None) -> None:
        """`content` of None stays as it is."""
        self._run(_SAVE, item=row.id, **row._replace(pinned=bool(row.pinned))._asdict())
        if content is not None:
            self._run(_SAVE_CONTENT, item=row.id, content=codec.to_bytes(content))

    def remove(self, item: str) -> None:
        self._run(_REMOVE, item=item)

    def drop(self) -> None:
        self._run(_DROP_ITEMS)
        self._run(_DROP)

    def _run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        return self._database.run(statement, of=self._project, **parameters)
