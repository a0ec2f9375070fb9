"""Items and budgets as JSON, the same over HTTP and on the command line."""

from datetime import datetime
from typing import cast

from msgspec import UNSET, Struct, UnsetType

from turnfold.projects.items import AddedItems, ContextBudget, ContextItem, ItemType


class Item(Struct, rename="camel", gc=False):
    id: str
    name: str
    type: ItemType
    tokens: int
    pinned: bool
    created_at: datetime
    canonical_document_id: str | UnsetType = UNSET
    content: str | UnsetType = UNSET


class Budget(Struct, rename="camel"):
    """Its items are oldest first, and leave their content out."""

    project_id: str
    total_tokens: int
    used_tokens: int
    available_tokens: int
    items: list[Item]


class ItemsAdded(Struct):
    """`evicted` is there when eviction was asked for."""

    items: list[Item]
    budget: Budget
    evicted: list[Item] | UnsetType = UNSET


class ItemChanged(Struct):
    item: Item
    budget: Budget


class ItemRemoved(Struct):
    budget: Budget


def item(stored: ContextItem) -> Item:
    return Item(
        stored.id or "",
        stored.name,
        stored.type,
        stored.tokens or 0,
        stored.pinned,
        cast(datetime, stored.created_at),
        stored.canonical_document_id or UNSET,
        UNSET if stored.content is None else stored.content,
    )


def budget(of: ContextBudget) -> Budget:
    items = list(map(item, of.items))
    return Budget(of.project_id, of.total_tokens, of.used_tokens, of.available_tokens, items)


def added(done: AddedItems, evict: bool) -> ItemsAdded:
    evicted = list(map(item, done.evicted)) if evict else UNSET
    return ItemsAdded(list(map(item, done.items)), budget(done.budget), evicted)
