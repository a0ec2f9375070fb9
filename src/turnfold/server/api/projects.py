"""Project budgets and their items."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated

from fastapi import Header, Path, Response
from msgspec import Meta
from msgspec.structs import asdict
from starlette.exceptions import HTTPException

from turnfold.errors import WrongUser
from turnfold.projects import budgets, wire
from turnfold.projects.items import TYPES, ProjectSummary
from turnfold.server.api.conversations import Erased
from turnfold.server.api.endpoints import Body, Routes
from turnfold.server.api.parameters import Page, Paging, ProjectId, Segment
from turnfold.server.opened import Opened, Store

route = Routes("/api/projects", "projects")
CONTEXT = "/{projectId}/context"
ITEM = CONTEXT + "/items/{contextItemId}"

ItemId = Annotated[Segment, Path(alias="contextItemId")]
IfMatch = Annotated[str | None, Header(description="An ETag. If it is stale, nothing is changed.")]
# These are only documented here. The library checks them, since their faults are 400, not 422.
Tokens = Annotated[int, Meta(extra_json_schema={"minimum": 0})]
Type = Annotated[str, Meta(extra_json_schema={"enum": list(TYPES)})]


class NewItem(Body):
    """It needs `tokens`, or `content` for the server to count. `createdAt` is ignored."""

    name: str
    id: str | None = None
    type: Type = "CUSTOM"
    tokens: Tokens | None = None
    pinned: bool | None = False
    canonical_document_id: str | None = None
    content: str | None = None
    created_at: str | None = None


class NewItems(Body):
    """With `evict`, the oldest unpinned items make room if need be.

    With `dryRun`, the reply says what would be done, and nothing is.
    """

    items: list[NewItem]
    evict: bool = False
    dry_run: bool = False


class ItemChange(Body):
    """What is left out or null stays. New content is counted, unless `tokens` comes with it."""

    pinned: bool | None = None
    tokens: Tokens | None = None
    name: str | None = None
    content: str | None = None


@route("GET")
def list_projects(store: Store, paging: Paging) -> Page[ProjectSummary]:
    """List the projects that have been changed"""
    return paging.page(store.projects()[paging.slice])


@route("DELETE", "/{projectId}")
def delete_project(store: Store, project: ProjectId) -> Erased:
    """Erase a project, with its items and all its conversations"""
    if store.user is not None:
        raise WrongUser("A request for one user cannot erase a project.")
    return Erased(budgets.delete_project(project, store=store.database))


@route("GET", CONTEXT)
def get_budget(store: Store, project: ProjectId, response: Response) -> wire.Budget:
    """Get a project's budget and items"""
    budget = budgets.calculate_budget(project, store=store.database)
    response.headers["ETag"] = _tag(budget)
    return wire.budget(budget)


@route("PATCH", CONTEXT)
def set_budget(store: Store, project: ProjectId, *, total_tokens: Tokens) -> wire.Budget:
    """Change a project's total"""
    return wire.budget(budgets.set_budget(project, total_tokens, store=store.database))


@route("POST", CONTEXT + "/items", 409, 412)
def add_items(
    store: Store,
    project: ProjectId,
    response: Response,
    if_match: IfMatch = None,
    *,
    body: NewItems,
) -> wire.ItemsAdded:
    """Add items, all or none

    If-Match takes the budget's ETag, which a dry run also gives.
    """
    database, items = store.database, map(asdict, body.items)
    expected = if_match or ("*" if body.dry_run else None)
    with suppress(_Undo), _if_match(expected, store, project) as tag:
        done = budgets.add_items(project, items, evict=body.evict, store=database)
        if body.dry_run:
            response.headers["ETag"] = tag
            raise _Undo
    return wire.added(done, body.evict)


@route("GET", ITEM)
def get_item(store: Store, project: ProjectId, item: ItemId, response: Response) -> wire.Item:
    """Get an item with its content"""
    found = budgets.get_item(project, item, store=store.database)
    response.headers["ETag"] = _tag(found)
    return wire.item(found)


@route("PATCH", ITEM, 412)
def update_item(
    store: Store,
    project: ProjectId,
    item: ItemId,
    response: Response,
    if_match: IfMatch = None,
    *,
    body: ItemChange,
) -> wire.ItemChanged:
    """Change an item"""
    with _if_match(if_match, store, project, item):
        changed, budget = budgets.change_item(project, item, asdict(body), store.database)
    response.headers["ETag"] = _tag(changed)
    return wire.ItemChanged(wire.item(changed), wire.budget(budget))


@route("DELETE", ITEM, 412)
def remove_item(
    store: Store, project: ProjectId, item: ItemId, if_match: IfMatch = None
) -> wire.ItemRemoved:
    """Remove an item"""
    with _if_match(if_match, store, project, item):
        budget = budgets.remove_item(project, item, store=store.database)
    return wire.ItemRemoved(wire.budget(budget))


class _Undo(Exception):
    """Takes back a dry run."""


@contextmanager
def _if_match(expected: str | None, store: Opened, project: str, item: str = "") -> Iterator[str]:
    """Check the ETag of an item or else the budget, and hold the project still until the change.

    A proxy may have weakened the tag. A change that expects none holds the project for less.
    """
    if not expected:
        yield ""
        return
    read = partial(budgets.get_item, item_id=item) if item else budgets.calculate_budget
    with budgets.locked(project, store.database):
        tag = _tag(read(project, store=store.database))
        if expected.strip() != "*" and tag not in expected:
            raise HTTPException(412, "That has changed since you read it. Get it again, and retry.")
        yield tag


def _tag(state: object) -> str:
    return f'"{hashlib.sha256(ascii(state).encode()).hexdigest()[:32]}"'
