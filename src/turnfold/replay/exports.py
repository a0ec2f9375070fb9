"""A conversation's whole log as JSON Lines, and back.

The first line is a header, and each other line an event. What JSON cannot hold exactly is written
as an object whose only key is one of `_TAGS`.
"""

import base64
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import msgspec

from turnfold.conversation import transfer
from turnfold.conversation.conversation import Conversation
from turnfold.errors import InvalidInput, StoreError, check_name
from turnfold.events.log import Event, Record
from turnfold.events.topics import event_type
from turnfold.formats.plain import MAX_DEPTH
from turnfold.replay.files import Node
from turnfold.store.database import MEMORY, connect

FORMAT, VERSION = "turnfold-export", 1

# Two lone surrogates side by side would be read back as one character.
_BETWEEN_HALVES = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_TAGS: dict[str, Callable[[Any], Any]] = {
    "$bytes": lambda text: base64.b64decode(text, validate=True),
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$text": "".join,
    "$pairs": dict,
}


def export_lines(conversation: Conversation) -> Iterator[str]:
    """The log as it stood at the first line, also while others append."""
    count, records = transfer.records_of(conversation)
    name = conversation.name
    yield json.dumps({"format": FORMAT, "version": VERSION, "name": name, "events": count})
    for record in records:
        event = _tagged(msgspec.to_builtins(record.event, builtin_types=(bytes,)))
        crc = _crc(record.seq, record.time, event)
        yield json.dumps({"seq": record.seq, "time": record.time, "crc": crc, "event": event})


def is_export(values: list[Node]) -> bool:
    return bool(values[0].get("format") == FORMAT)


def read_export(values: list[Node]) -> Conversation:
    """The exported conversation, in memory and under its own name."""
    header, *lines = values
    version, count = header.get("version"), header.get("events")
    if type(version) is not int or type(count) is not int:
        raise header.error("an export's header needs a version and a count of events.")
    if version > VERSION:
        raise header.error(f"this export has version {version}. Upgrade turnfold to read it.")
    records = [_record(line, seq) for seq, line in enumerate(lines, 1)]
    if not records or len(records) != count:
        problem = f"the export ends after {len(records)} events, but its header says {count}."
        raise values[-1].error(f"{problem} Export it again.")
    try:
        name = check_name(header.get("name"), "A conversation's name")
    except InvalidInput as error:
        raise header.error(str(error)) from error
    return transfer.restore(records, connect(MEMORY), name)


def _record(line: Node, seq: int) -> Record:
    time, written = line.get("time"), line.get("event")
    if line.get("seq") != seq:
        raise line.error(f"event {seq} should be here. Lines were removed, added or reordered.")
    try:
        fields = _untagged(written)
        # Events refer to each other and hold counts, so a changed one would fail much later.
        if line.get("crc") != _crc(seq, time, written):
            raise ValueError("it is not as it was exported. Export it again")
        kind = event_type(fields["type"].partition(".")[0])
        event: Event = msgspec.convert(fields, kind, builtin_types=(bytes,))
    except (StoreError, msgspec.MsgspecError) as error:
        raise line.error("this event is from a newer turnfold. Upgrade turnfold.") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise line.error(f"this event was changed or damaged: {error}.") from error
    return Record(seq, time, event)


def _crc(seq: int, time: int, event: Any) -> int:
    return zlib.crc32(json.dumps([seq, time, event], sort_keys=True).encode())


def _is_tagged(value: dict[Any, Any]) -> bool:
    return len(value) == 1 and next(iter(value)) in _TAGS


def _tagged(value: Any) -> Any:
    match value:
        case str() if not value.isascii() and _BETWEEN_HALVES.search(value):
            return {"$text": _BETWEEN_HALVES.split(value)}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case int() if value.bit_length() > 64:
            return {"$int": hex(value)}
        case list() | tuple():
            return [_tagged(item) for item in value]
        case dict():
            pairs = [(_tagged(key), _tagged(item)) for key, item in value.items()]
            is_plain = all(isinstance(key, str) for key, _ in pairs) and not _is_tagged(value)
            return dict(pairs) if is_plain else {"$pairs": pairs}
    return value


def _untagged(value: Any, depth: int = 0) -> Any:
    # A level that is written as pairs takes three.
    if depth > 4 * MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, list):
        return list(map(_untagged, value, repeat(depth + 1)))
    if not isinstance(value, dict):
        return value
    items = list(map(_untagged, value.values(), repeat(depth + 1)))
    if _is_tagged(value):
        return _TAGS[next(iter(value))](items[0])
    return dict(zip(value, items, strict=True))
