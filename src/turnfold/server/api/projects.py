"""Project budgets and their items."""

import hashlib
from contextlib import AbstractContextManager, nullcontext, suppress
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
    with suppress(_Undo), _guarded(store, project, if_match or body.dry_run):
        if if_match or body.dry_run:
            before = _matching(if_match, budgets.calculate_budget(project, store=database))
        done = budgets.add_items(project, items, evict=body.evict, store=database)
        if body.dry_run:
            response.headers["ETag"] = before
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
    with _guarded(store, project, if_match):
        if if_match:
            _matching(if_match, budgets.get_item(project, item, store=store.database))
        changed, budget = budgets.change_item(project, item, asdict(body), store.database)
    response.headers["ETag"] = _tag(changed)
    return wire.ItemChanged(wire.item(changed), wire.budget(budget))


@route("DELETE", ITEM, 412)
def remove_item(
    store: Store, project: ProjectId, item: ItemId, if_match: IfMatch = None
) -> wire.ItemRemoved:
    """Remove an item"""
    with _guarded(store, project, if_match):
        if if_match:
            _matching(if_match, budgets.get_item(project, item, store=store.database))
        budget = budgets.remove_item(project, item, store=store.database)
    return wire.ItemRemoved(wire.budget(budget))


class _Undo(Exception):
    """Takes back a dry run."""


def _guarded(store: Opened, project: str, needed: object) -> AbstractContextManager[object]:
    """Holds the project still from a check to its change. A plain change holds it for less."""
    return budgets.locked(project, store.database) if needed else nullcontext()


def _tag(state: object) -> str:
    return f'"{hashlib.sha256(ascii(state).encode()).hexdigest()[:32]}"'


def _matching(if_match: str | None, state: object) -> str:
    """The ETag of what is stored, unless the caller expects another. A proxy may weaken a tag."""
    tag = _tag(state)
    if if_match and if_match.strip() != "*" and tag not in if_match:
        raise HTTPException(412, "That has changed since you read it. Get it again, then retry.")
    return tag
