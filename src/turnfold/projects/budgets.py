"""Reading and changing a project. Each change is one transaction that holds the project's lock."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from turnfold.errors import InvalidInput, NotFound, check_name
from turnfold.events.log import as_datetime
from turnfold.projects.items import (
    AddedItems,
    BudgetExceededError,
    ContextBudget,
    ContextItem,
    DuplicateItemError,
    ItemType,
    ProjectSummary,
    check_fields,
    check_total,
    completed,
)
from turnfold.store import erasure
from turnfold.store.database import Database, Location, connect
from turnfold.store.projects import Head, ProjectRows, Row, totals
from turnfold.tokens import o200k

DEFAULT_TOTAL = 100_000

T = TypeVar("T")
Store = Location | Database
NewItem = ContextItem | Mapping[str, Any]


def calculate_budget(project_id: str, *, store: Store = None) -> ContextBudget:
    """The project's budget and items. One that was never changed is empty, with 100,000 tokens."""
    with _session(project_id, store) as rows:
        total, listed = rows.listing()
    return _budget(project_id, DEFAULT_TOTAL if total is None else total, listed)


def get_item(project_id: str, item_id: str, *, store: Store = None) -> ContextItem:
    """An item with its content."""
    with _session(project_id, store) as rows:
        return _item(*_find(rows, project_id, item_id))


def list_projects(*, store: Store = None) -> list[ProjectSummary]:
    """Every project that has been changed, by id."""
    database = _database(store)
    with database.session():
        return [ProjectSummary(*row) for row in totals(database)]


def set_budget(project_id: str, total_tokens: int, *, store: Store = None) -> ContextBudget:
    """Change the total, which cannot go below what is in use."""
    check_total(total_tokens)

    def change(project: _Locked) -> ContextBudget:
        if project.used > total_tokens:
            advice = f"Remove items first, or keep the total at {project.used} or more."
            raise BudgetExceededError(project.used, total_tokens, advice)
        project.total = total_tokens
        return project.budget()

    return _change(project_id, store, change)


def add_items(
    project_id: str, items: Iterable[NewItem] | NewItem, *, evict: bool = False, store: Store = None
) -> AddedItems:
    """Add them all, or none. With `evict`, the oldest unpinned items make room if need be."""
    several = isinstance(items, Iterable) and not isinstance(items, Mapping | str)
    batch = cast(Iterable[object], items if several else [items])
    new = [completed(item, f"items[{place}]") for place, item in enumerate(batch)]

    def change(project: _Locked) -> AddedItems:
        taken = set(project.items)
        for item in new:
            if item.id in taken:
                where = f"project '{project_id}'" if item.id in project.items else "this batch"
                raise DuplicateItemError(f"There is already an item '{item.id}' in {where}.")
            taken.add(cast(str, item.id))
        evicted = project.make_room(sum(item.tokens or 0 for item in new), evict=evict)
        added = [_item(project.add(item), item.content) for item in new]
        return AddedItems(added, project.budget(), [_item(row) for row in evicted])

    return _change(project_id, store, change)


def update_item(
    project_id: str,
    item_id: str,
    *,
    pinned: bool | None = None,
    tokens: int | None = None,
    name: str | None = None,
    content: str | None = None,
    store: Store = None,
) -> ContextItem:
    """Change what is given. New content is counted again, unless `tokens` comes with it."""
    changes = {"pinned": pinned, "tokens": tokens, "name": name, "content": content}
    return change_item(project_id, item_id, changes, store)[0]


def change_item(
    project_id: str, item_id: str, changes: Mapping[str, Any], store: Store
) -> tuple[ContextItem, ContextBudget]:
    """As `update_item`, with the budget as that same transaction left it."""
    fields = {key: value for key, value in changes.items() if value is not None}
    check_fields(fields)
    if (content := fields.pop("content", None)) is not None and "tokens" not in fields:
        fields["tokens"] = o200k(content)

    def change(project: _Locked) -> tuple[ContextItem, ContextBudget]:
        old, old_content = _find(project.rows, project_id, item_id)
        new = old._replace(**fields)
        project.make_room(new.tokens - old.tokens)
        project.update(old, new, None if content == old_content else content)
        return _item(new, old_content if content is None else content), project.budget()

    return _change(project_id, store, change)


def remove_item(project_id: str, item_id: str, *, store: Store = None) -> ContextBudget:
    """Erase an item, pinned or not."""

    def change(project: _Locked) -> ContextBudget:
        project.remove(_find(project.rows, project_id, item_id)[0])
        return project.budget()

    return _change(project_id, store, change)


def delete_project(project_id: str, *, store: Store = None) -> int:
    """Erase a project with its items and all its conversations. Gives how many of those went."""
    check_name(project_id, "A project's id")
    database = _database(store)

    def drop() -> None:
        (rows := ProjectRows(database, project_id)).lock(DEFAULT_TOTAL)
        rows.drop()
        erasure.leave_no_trace(database)

    erased = len(list(erasure.erase_all(database, project=project_id)))
    database.transact(drop, repeatable=True)
    return erased


@contextmanager
def locked(project_id: str, store: Store) -> Iterator[None]:
    """Make the changes in the block one transaction, in which nobody else changes the project."""
    with _session(project_id, store, write=True) as rows:
        rows.lock(DEFAULT_TOTAL)
        yield


class _Locked:
    """A project that no one else can change for now."""

    def __init__(self, project_id: str, rows: ProjectRows) -> None:
        self.id = project_id
        self.rows = rows
        self.total, self.revision, self.withdrawn = self.found = rows.lock(DEFAULT_TOTAL)
        self.has_erased = False
        self.items = {row.id: row for row in rows.listing()[1]}

    @property
    def used(self) -> int:
        return sum(row.tokens for row in self.items.values())

    def budget(self) -> ContextBudget:
        return _budget(self.id, self.total, list(self.items.values()))

    def make_room(self, tokens: int, *, evict: bool = False) -> list[Row]:
        """Make sure that `tokens` more will fit, and return what was evicted for them."""
        used, evicted = self.used, []
        over = used + tokens - self.total
        for row in self.items.values() if evict else ():
            if over > 0 and row.tokens and not row.pinned:
                evicted.append(row)
                over -= row.tokens
        if over > 0:
            advice = "Remove items, or raise the total."
            if evict:
                advice = f"Evicting every unpinned item would still leave it {over} over."
            detail = f"This adds {tokens} to {used}, with {self.total - used} available. {advice}"
            raise BudgetExceededError(used + tokens, self.total, detail)
        for row in evicted:
            self.remove(row)
        return evicted

    def add(self, item: ContextItem) -> Row:
        self.revision += 1
        row = Row(
            id=cast(str, item.id),
            position=self.revision,
            revision=self.revision,
            name=item.name,
            type=item.type,
            tokens=item.tokens or 0,
            pinned=item.pinned,
            created=time.time_ns() // 1_000,
            document=item.canonical_document_id,
        )
        self.rows.add(row, item.content)
        self.items[row.id] = row
        return row

    def update(self, old: Row, new: Row, content: str | None) -> None:
        # A prompt does not show an item's tokens, so a change of those alone is no news.
        if content is not None or (new.name, new.pinned) != (old.name, old.pinned):
            self.revision += 1
            new = new._replace(revision=self.revision)
            if old.pinned:
                self.withdrawn = self.revision
        self.has_erased |= content is not None or new.name != old.name
        self.rows.save(new, content)
        self.items[new.id] = new

    def remove(self, row: Row) -> None:
        self.withdrawn = self.revision = self.revision + 1
        self.has_erased = True
        self.rows.remove(row.id)
        del self.items[row.id]


def _change(project_id: str, store: Store, change: Callable[[_Locked], T]) -> T:
    check_name(project_id, "A project's id")
    database = _database(store)

    def work() -> T:
        project = _Locked(project_id, ProjectRows(database, project_id))
        outcome = change(project)
        if (head := Head(project.total, project.revision, project.withdrawn)) != project.found:
            project.rows.save_head(head)
        if project.has_erased:
            erasure.leave_no_trace(database)
        return outcome

    return database.transact(work, f"project {project_id}")


@contextmanager
def _session(project_id: str, store: Store, *, write: bool = False) -> Iterator[ProjectRows]:
    check_name(project_id, "A project's id")
    database = _database(store)
    with database.session(write=write, lock=f"project {project_id}"):
        yield ProjectRows(database, project_id)


def _database(store: Store) -> Database:
    database = connect(store)
    if database.in_memory and database is not store:
        raise InvalidInput("':memory:' is private to one conversation. Give a project a file.")
    return database


def _find(rows: ProjectRows, project_id: str, item_id: str) -> tuple[Row, str | None]:
    if isinstance(item_id, str) and item_id.isprintable() and (found := rows.find(item_id)):
        return found
    raise NotFound(f"Context item {repr(item_id)[:100]} was not found in project '{project_id}'.")


def _budget(project_id: str, total: int, rows: list[Row]) -> ContextBudget:
    used = sum(row.tokens for row in rows)
    return ContextBudget(project_id, total, used, total - used, list(map(_item, rows)))


def _item(row: Row, content: str | None = None) -> ContextItem:
    return ContextItem(
        id=row.id,
        name=row.name,
        type=cast(ItemType, row.type),
        tokens=row.tokens,
        pinned=bool(row.pinned),
        created_at=as_datetime(row.created),
        canonical_document_id=row.document,
        content=content,
    )
