"""A value as strict JSON, and back again with its types.

A scalar that JSON holds exactly stands for itself. Anything else is a list that starts with the
name of its type. Subclasses are refused, because they would come back as something else.

A dataclass, a Pydantic model or an enum is stored as its class's name and its data. Unlike pickle,
reading imports nothing that the store names, and builds only those three kinds. Where the program
has not imported the class, it gets the data.
"""

import base64
import dataclasses
import json
import math
import sys
import weakref
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from turnfold.formats.plain import MAX_DEPTH

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_AS_TEXT = {kind.__name__: kind for kind in (Decimal, UUID, Path, PurePosixPath, PureWindowsPath)}

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""Those that this process has stored, since one defined in a function has no other name."""


class Unstorable(Exception):
    """Its text names the type that cannot be stored."""


def pack(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool):
        return value
    if kind is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if kind is float:
        return value if math.isfinite(value) else ["float", repr(value)]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind is date:
        return ["date", value.isoformat()]
    if kind in (datetime, time):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return [kind.__name__, value.isoformat(), value.fold, zone, value.tzname()]
    if (
        kind.__module__.startswith("pandas")
        and kind.__name__ == "Timestamp"
        and not value.nanosecond
    ):
        return pack(value.to_pydatetime())  # which is equal to it
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if isinstance(value, Path) or kind in _AS_TEXT.values():
        return ["Path" if isinstance(value, Path) else kind.__name__, str(value)]
    if kind.__module__ == "numpy" and isinstance(value, sys.modules["numpy"].generic):
        return ["numpy", value.dtype.str, str(value), pack(value.item())]
    if depth >= MAX_DEPTH:
        raise Unstorable(f"{kind.__name__}, which holds itself or is nested over {MAX_DEPTH} deep")
    if kind is not dict and kind not in _COLLECTIONS.values():
        return _pack_object(value, depth + 1)
    items = (item for pair in value.items() for item in pair) if kind is dict else value
    return [kind.__name__, *(pack(item, depth + 1) for item in items)]


def _pack_object(value: Any, depth: int) -> list[Any]:
    kind: Any = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, Enum):
        form, data = "enum", pack(value.value, depth)
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        form, data = "dataclass", pack(fields, depth)
    elif not _is_model(kind):
        raise Unstorable(kind.__qualname__)
    else:
        try:
            form, data = "model", pack(dict(value), depth)
        except Unstorable:
            # Pydantic can write some types of its own, such as URLs. A secret comes back as stars.
            with suppress(ValueError):
                text = value.model_dump_json(by_alias=True, round_trip=True)
                if kind.model_validate_json(text) == value:
                    _classes[name] = kind
                    return ["model json", name, text]
            raise
    _classes[name] = kind
    return [form, name, data]


def unpack(packed: Any) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, *rest = packed
    match kind:
        case "int":
            return int(rest[0], 16)
        case "float":
            return float(rest[0])
        case "bytes":
            return base64.b64decode(rest[0])
        case "date":
            return date.fromisoformat(rest[0])
        case "datetime":
            return _in_zone(datetime.fromisoformat(rest[0]), *rest[1:])
        case "time":
            return _in_zone(time.fromisoformat(rest[0]), *rest[1:])
        case "timedelta":
            return timedelta(*rest)
        case "dict":
            return dict(zip(map(unpack, rest[::2]), map(unpack, rest[1::2]), strict=True))
        case "numpy":
            return _numpy_scalar(*rest)
        case "enum" | "dataclass" | "model" | "model json":
            return _unpack_object(kind, _class_called(rest[0]), unpack(rest[1]))
    return _AS_TEXT[kind](rest[0]) if kind in _AS_TEXT else _COLLECTIONS[kind](map(unpack, rest))


class _Fields(dict[str, Any]):
    """Stands in for an object whose class is not at hand, even in a set."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


def _unpack_object(form: str, kind: Any, data: Any) -> Any:
    """Validators and `__post_init__` ran when it was made. Run again, they might change it."""
    with suppress(ValueError):  # the class has changed since, and no longer takes the data
        if form == "enum" and issubclass(kind, Enum):
            return kind(data)
        if form == "model" and _is_model(kind):
            return kind.model_construct(**data)
        if form == "model json" and _is_model(kind):
            return kind.model_validate_json(data)
        if form == "dataclass" and dataclasses.is_dataclass(kind):
            made: Any = object.__new__(kind)  # type: ignore[arg-type]
            for field in dataclasses.fields(kind):
                object.__setattr__(made, field.name, _field_value(field, data))
            return made
    data = json.loads(data) if form == "model json" else data
    return _Fields(data) if isinstance(data, dict) else data


def _field_value(field: dataclasses.Field[Any], data: dict[str, Any]) -> Any:
    if field.name in data:
        return data[field.name]
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        raise ValueError(field.name)
    return field.default


def _class_called(name: str) -> type:
    """`object` if there is none. Looking in `vars` runs no code, as a module's getattr may."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return _classes.get(name) or (found if isinstance(found, type) else object)


def _is_model(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(kind, pydantic.BaseModel)


def _numpy_scalar(dtype: str, text: str, plain: Any) -> Any:
    try:
        import numpy
    except ImportError:
        return unpack(plain)
    # Python's own types hold neither every float of NumPy's nor every date.
    return numpy.array(text if dtype[1] in "fM" else unpack(plain), dtype)[()]


def _in_zone(moment: datetime | time, fold: int, zone: str | None, name: str | None) -> Any:
    moment, offset = moment.replace(fold=fold), moment.utcoffset()
    if zone:
        try:
            return moment.replace(tzinfo=ZoneInfo(zone))
        except ZoneInfoNotFoundError:
            pass  # This machine lacks the zone. The offset still gives the same instant.
    if offset is not None and name and name != moment.tzname():
        return moment.replace(tzinfo=timezone(offset, name))
    return moment
