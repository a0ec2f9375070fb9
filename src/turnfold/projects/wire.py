"""Items and budgets as JSON, the same over HTTP and on the command line."""

from datetime import datetime

from msgspec import UNSET, Struct, UnsetType, convert

from turnfold.projects.items import AddedItems, ContextBudget, ContextItem, ItemType


class Item(Struct, rename="camel", omit_defaults=True, gc=False):
    id: str
    name: str
    type: ItemType
    tokens: int
    pinned: bool
    created_at: datetime
    canonical_document_id: str | None = None
    content: str | None = None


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
    return convert(stored, Item, from_attributes=True)


def budget(of: ContextBudget) -> Budget:
    return convert(of, Budget, from_attributes=True)


def added(done: AddedItems, evict: bool) -> ItemsAdded:
    evicted = list(map(item, done.evicted)) if evict else UNSET
    return ItemsAdded(list(map(item, done.items)), budget(done.budget), evicted)
