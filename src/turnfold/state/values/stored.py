"""A value as strict JSON, and back again with its types.

A scalar that JSON holds exactly stands for itself. Anything else is a list that starts with the
name of its type. Subclasses are refused, because they would come back as something else.
"""

import base64
import math
from datetime import date, datetime, time, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from turnfold.formats.plain import MAX_DEPTH

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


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
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is not dict and kind not in _COLLECTIONS.values():
        raise Unstorable(kind.__qualname__)
    if depth >= MAX_DEPTH:
        raise Unstorable(f"{kind.__name__}, which holds itself or is nested over {MAX_DEPTH} deep")
    items = (item for pair in value.items() for item in pair) if kind is dict else value
    return [kind.__name__, *(pack(item, depth + 1) for item in items)]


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
    return _COLLECTIONS[kind](map(unpack, rest))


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
