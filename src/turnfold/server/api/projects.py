"""Project budgets and their items."""

from typing import Annotated

from fastapi import Path
from msgspec import Meta
from msgspec.structs import asdict

from turnfold.projects import budgets, wire
from turnfold.projects.items import TYPES, ProjectSummary
from turnfold.server.api.routing import PAGE, Body, Limit, Offset, Page, Routes, Segment, page
from turnfold.server.opened import Opened

route = Routes("/api/projects", "projects")
CONTEXT = "/{projectId}/context"
ITEM = CONTEXT + "/items/{contextItemId}"

ProjectId = Annotated[Segment, Path(alias="projectId")]
ItemId = Annotated[Segment, Path(alias="contextItemId")]
# These are only documented here. The library checks them, since their faults are 400, not 422.
Tokens = Annotated[int, Meta(extra_json_schema={"minimum": 0})]
Type = Annotated[str, Meta(extra_json_schema={"enum": list(TYPES)})]


class NewTotal(Body):
    total_tokens: Tokens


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
    """With `evict`, the oldest unpinned items make room if need be."""

    items: list[NewItem]
    evict: bool = False


class ItemChange(Body):
    """What is left out or null stays. New content is counted, unless `tokens` comes with it."""

    pinned: bool | None = None
    tokens: Tokens | None = None
    name: str | None = None
    content: str | None = None


@route("GET")
def list_projects(opened: Opened, offset: Offset = 0, limit: Limit = PAGE) -> Page[ProjectSummary]:
    """List the projects that have been changed"""
    return page(budgets.list_projects(store=opened.database)[offset:], offset, limit)


@route("GET", CONTEXT)
def get_budget(opened: Opened, project: ProjectId) -> wire.Budget:
    """Get a project's budget and items"""
    return wire.budget(budgets.calculate_budget(project, store=opened.database))


@route("PATCH", CONTEXT)
def set_budget(opened: Opened, project: ProjectId, body: NewTotal) -> wire.Budget:
    """Change a project's total"""
    return wire.budget(budgets.set_budget(project, body.total_tokens, store=opened.database))


@route("POST", CONTEXT + "/items", 409)
def add_items(opened: Opened, project: ProjectId, body: NewItems) -> wire.ItemsAdded:
    """Add items, all or none"""
    items = map(asdict, body.items)
    done = budgets.add_items(project, items, evict=body.evict, store=opened.database)
    return wire.added(done, body.evict)


@route("GET", ITEM)
def get_item(opened: Opened, project: ProjectId, item: ItemId) -> wire.Item:
    """Get an item with its content"""
    return wire.item(budgets.get_item(project, item, store=opened.database))


@route("PATCH", ITEM)
def update_item(
    opened: Opened, project: ProjectId, item: ItemId, body: ItemChange
) -> wire.ItemChanged:
    """Change an item"""
    changed, budget = budgets.change_item(project, item, asdict(body), opened.database)
    return wire.ItemChanged(wire.item(changed), wire.budget(budget))


@route("DELETE", ITEM)
def remove_item(opened: Opened, project: ProjectId, item: ItemId) -> wire.ItemRemoved:
    """Remove an item"""
    return wire.ItemRemoved(wire.budget(budgets.remove_item(project, item, store=opened.database)))
