"""Plain JSON data: made from SDK objects, checked field by field, and made safe to send."""

import base64
import math
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, TypeVar

from turnfold.errors import InvalidMessage
from turnfold.messages import Json
from turnfold.text import safe_text

MARKERS = ("cache_control", "prompt_cache_breakpoint")
MAX_DEPTH = 100
MAX_CHARACTERS = 128 * 1024 * 1024

T = TypeVar("T")
_BINARY = re.compile(r"\.(inline_?data\.data|thought_?signature)$", re.IGNORECASE)
"""The fields that Python programs give as bytes, and that go over the wire as base64."""
_NAMES = {str: "text", list: "a list", dict: "an object", bool: "true or false"}


def plain(value: Any, field: str) -> Any:
    """A deep copy as dicts, lists and scalars. Refuses what JSON cannot hold, or is too large."""
    left = MAX_CHARACTERS

    def copy(item: Any, path: str, depth: int) -> Any:
        nonlocal left
        left -= len(item) if isinstance(item, str) else 1
        if left < 0:
            raise InvalidMessage(field, f"is over the limit of {MAX_CHARACTERS:,} characters")
        if item is None or type(item) in (str, int, float, bool):
            return item
        if depth > MAX_DEPTH:
            raise InvalidMessage(field, f"is nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(item, dict | Mapping):
            if not all(isinstance(key, str) for key in item):
                raise InvalidMessage(path, "has a key that is not text")
            return {str.__str__(k): copy(v, f"{path}.{k}", depth + 1) for k, v in item.items()}
        if isinstance(item, list | tuple):
            return [copy(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(item)]
        return copy(_unwrapped(item, path), path, depth + 1)

    return copy(value, field, 0)


def _unwrapped(item: Any, path: str) -> Any:
    if isinstance(item, bytes) and _BINARY.search(path):
        return base64.b64encode(item).decode()
    if hasattr(item, "model_dump"):
        if getattr(item, "model_config", {}).get("ser_json_bytes") == "base64":  # it holds bytes
            return item.model_dump(mode="json", exclude_none=True, by_alias=True, warnings=False)
        return item.model_dump(exclude_unset=True, by_alias=True, warnings=False)
    if isinstance(item, Enum):
        return item.value
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, int | float):
        return int(item) if isinstance(item, int) else float(item)
    raise InvalidMessage(path, f"is of type {type(item).__name__}, which JSON cannot hold")


def expect(value: Any, kind: type[T], field: str) -> T:
    if not isinstance(value, kind):
        found = "missing" if value is None else _NAMES.get(type(value), type(value).__name__)
        raise InvalidMessage(field, f"must be {_NAMES[kind]}, but is {found}")
    return value


def optional(data: Json, key: str, kind: type[T], field: str) -> T:
    """A field's value, or the empty one of its kind when it is absent or null."""
    value = data.get(key)
    return kind() if value is None else expect(value, kind, f"{field}.{key}")


def sendable(data: Json, *unwanted: str) -> Json:
    """The fields without nulls, timestamps and those named."""
    return {
        key: value
        for key, value in data.items()
        if value is not None and key not in unwanted and key != "timestamp"
    }


def safe(value: Any) -> Any:
    """A deep copy that any HTTP client can encode and any provider can decode."""
    if isinstance(value, str):
        return safe_text(value)
    if isinstance(value, dict):
        return {safe_text(key): safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [safe(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def field_of(value: Any, name: str) -> Any:
    """A field of a dict or of an SDK's object."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)
