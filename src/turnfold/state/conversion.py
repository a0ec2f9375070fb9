"""Any Python value as JSON or as text, and a short fingerprint of text."""

import dataclasses
import hashlib
import json
import math
from collections import deque
from collections.abc import Mapping, MappingView
from datetime import date, time
from enum import Enum
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import MAX_CHARACTERS, MAX_DEPTH

_LONGEST_NUMBER = 4_000
"""In bits. Python refuses to write a much longer one in decimal."""


def jsonable(value: Any, what: str, depth: int = 0) -> Any:
    """The value as strict JSON, one way: what JSON lacks becomes a list or text.

    `what` names it in the error for one that is too deep.
    """
    if depth > MAX_DEPTH:
        raise InvalidInput(f"{what} cannot be recorded: circular, or nested over {MAX_DEPTH} deep.")
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)
        case int():
            return int(value) if value.bit_length() < _LONGEST_NUMBER else hex(value)
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case date() | time():
            return value.isoformat()
        case Mapping():
            return {
                str(jsonable(key, what, depth + 1)): jsonable(item, what, depth + 1)
                for key, item in value.items()
            }
        case set() | frozenset():
            return sorted((jsonable(item, what, depth + 1) for item in value), key=repr)
        case list() | tuple() | deque() | MappingView():
            return [jsonable(item, what, depth + 1) for item in value]  # type: ignore[union-attr]
    return jsonable(_simpler(value), what, depth + 1)


def _simpler(value: Any) -> Any:
    """The data of dataclasses, enums and Pydantic's, NumPy's and pandas' objects; else its text."""
    if isinstance(value, type | bytes):
        return repr(value)
    try:
        if isinstance(value, BaseException):
            return f"{type(value).__name__}: {value}"
        if isinstance(value, Enum):
            return value.value
        if dataclasses.is_dataclass(value):
            shown = (field.name for field in dataclasses.fields(value) if field.repr)
            return {name: getattr(value, name) for name in shown}
        if hasattr(value, "model_dump"):
            return value.model_dump()
        if hasattr(value, "tolist"):
            # As a list, a Series would lose its labels.
            return value.to_dict() if hasattr(value, "to_dict") else value.tolist()
        return str(value)
    except Exception:  # the object's own code, whose fault must not stop the agent
        return f"<{type(value).__qualname__}>"


def as_text(value: Any, what: str) -> str:
    """The value as JSON, or without the quotes if it comes to text."""
    data = jsonable(value, what)
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{what} cannot be recorded: over {MAX_CHARACTERS:,} characters.")
    return text


def fingerprint(*texts: str) -> str:
    """Names and events hold these, so the way they are made cannot change."""
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(text.encode("utf-8", "surrogatepass"))
        hashed.update(b"\0")
    return hashed.hexdigest()[:16]
