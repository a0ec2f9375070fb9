"""What a project holds, and what makes an item valid."""

import uuid
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict

from turnfold.errors import InvalidInput, TurnfoldError, check_name
from turnfold.text import safe_text
from turnfold.tokens import o200k

ItemType = Literal["PDF", "REPO", "CHAT", "CUSTOM"]
TYPES: tuple[str, ...] = get_args(ItemType)
LARGEST_TOTAL = 10**12
LONGEST_LABEL = 2_000


class BudgetExceededError(TurnfoldError, ValueError):
    """The change would leave `needed_tokens` in use, of `total_tokens`. Nothing was stored."""

    def __init__(self, needed_tokens: int, total_tokens: int, detail: str) -> None:
        super().__init__(needed_tokens, total_tokens, detail)
        self.needed_tokens = needed_tokens
        self.total_tokens = total_tokens

    def __str__(self) -> str:
        return (
            f"Budget exceeded: {self.needed_tokens} tokens would be in use, of {self.total_tokens} "
            f"({self.needed_tokens - self.total_tokens} over). {self.args[2]}"
        )


class DuplicateItemError(InvalidInput):
    """The project, or the batch, already has an item with that id."""


class OutOfRange(InvalidInput):
    """A value of the right kind that is not allowed, such as negative tokens."""


class ContextItem(Struct, kw_only=True, gc=False):
    """A document, repository, chat or note.

    Adding it fills in `created_at`, and `id` and `tokens` if they are None. A budget's items leave
    `content` out.
    """

    id: str | None = None
    name: str
    type: ItemType = "CUSTOM"
    tokens: int | None = None
    pinned: bool = False
    created_at: datetime | None = None
    canonical_document_id: str | None = None
    content: str | None = None


class ContextBudget(Struct, frozen=True):
    """A project as it stands. `items` is oldest first."""

    project_id: str
    total_tokens: int
    used_tokens: int
    available_tokens: int
    items: list[ContextItem]


class AddedItems(Struct, frozen=True):
    """What `add_items` did. It can also be used as the sequence of its `items`."""

    items: list[ContextItem]
    budget: ContextBudget
    evicted: list[ContextItem]

    def __iter__(self) -> Iterator[ContextItem]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> ContextItem:
        return self.items[index]


class ProjectSummary(Struct, frozen=True, rename="camel"):
    project_id: str
    total_tokens: int
    used_tokens: int
    item_count: int


_SPELLINGS = {"createdAt": "created_at", "canonicalDocumentId": "canonical_document_id"}


def completed(given: object, place: str) -> ContextItem:
    """A checked copy of an item or a dict, with its id and tokens."""
    if not isinstance(given, ContextItem | Mapping):
        raise InvalidInput(f"{place} must be a ContextItem or a dict, not {_shown(given)}.")
    pairs = (asdict(given) if isinstance(given, ContextItem) else given).items()
    fields = {_SPELLINGS.get(key, key): value for key, value in pairs if value is not None}
    fields.pop("created_at", None)
    check_fields(fields, f"{place}.")
    if "name" not in fields:
        raise InvalidInput(f"{place} needs a name.")
    if "tokens" not in fields:
        if "content" not in fields:
            raise InvalidInput(f"{place} needs tokens, or content to count.")
        fields["tokens"] = o200k(fields["content"])
    return ContextItem(**{"id": str(uuid.uuid4()), **fields})


def check_fields(fields: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in fields.items():
        what = f"{prefix}{key}"
        match key:
            case "id":
                if check_name(value, what) in (".", ".."):
                    raise InvalidInput(f"{what} cannot be '{value}', which no URL can name.")
            case "name" | "canonical_document_id":
                if not isinstance(value, str) or not 0 < len(value) <= LONGEST_LABEL:
                    raise InvalidInput(f"{what} must be 1 to {LONGEST_LABEL} characters of text.")
                if safe_text(value) != value:
                    raise InvalidInput(f"{what} cannot hold a NUL or a lone surrogate.")
            case "tokens":
                _check_tokens(value, what)
            case "type" if value not in TYPES:
                raise OutOfRange(f"{what} must be one of {', '.join(TYPES)}, not {_shown(value)}.")
            case "pinned" if not isinstance(value, bool):
                raise InvalidInput(f"{what} must be true or false, not {_shown(value)}.")
            case "content" if not isinstance(value, str):
                raise InvalidInput(f"{what} must be text, not {_shown(value)}.")
            case _ if key not in ContextItem.__struct_fields__:
                known = ", ".join(ContextItem.__struct_fields__)
                raise InvalidInput(f"{prefix}{_shown(key)} is unknown. An item has: {known}.")


def check_total(total: int) -> None:
    _check_tokens(total, "The total")
    if total > LARGEST_TOTAL:
        raise OutOfRange(f"The total can be at most {LARGEST_TOTAL} tokens.")


def _check_tokens(value: object, what: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidInput(f"{what} must be a whole number, not {_shown(value)}.")
    if value < 0:
        raise OutOfRange(f"{what} cannot be negative.")


def _shown(value: object) -> str:
    return ascii(value)[:60]
