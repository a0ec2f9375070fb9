"""What a message says, however a client has spelled it since."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from turnfold.formats.naming import MADE_ID
from turnfold.formats.plain import MARKERS
from turnfold.messages import (
    Media,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
)

_WORDS = "words"


class Point(NamedTuple):
    """One thing that a message says, however it is spelled."""

    kind: str
    says: tuple[str, ...]
    id: str = ""


def essence(message: Message, hidden: set[str] | frozenset[str] = frozenset()) -> list[Point]:
    """What a message says, without its reasoning and the calls and results in `hidden`."""
    said = [part for part in message.parts if isinstance(part, Text | Media | Opaque)]
    if message.role == "assistant":
        words = [Point(_WORDS, (text,)) for part in said if (text := _content(part).strip())]
        return words + [_call(call) for call in message.tool_calls if call.id not in hidden]
    results = [_result(r) for r in message.tool_results if r.call_id not in hidden]
    return results if message.role == "tool" else [*results, Point(message.role, _contents(said))]


def _contents(parts: Iterable[Part]) -> tuple[str, ...]:
    return tuple(filter(None, map(_content, parts)))


def _content(part: Part) -> str:
    if isinstance(part, Media):
        return part.url or _canonical(part.raw)
    if isinstance(part, Opaque):
        return _canonical({k: v for k, v in part.raw.items() if k not in ("id", "status")})
    return part.text if isinstance(part, Text) else ""


def _canonical(value: Any) -> str:
    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {k: cleaned(v) for k, v in item.items() if v is not None and k not in MARKERS}
        return [cleaned(inner) for inner in item] if isinstance(item, list) else item

    return json.dumps(cleaned(value), sort_keys=True)


def _given(call_id: str) -> str:
    return "" if call_id.startswith(MADE_ID) else call_id


def _call(call: ToolCall) -> Point:
    arguments = arguments_of(call)
    text = call.arguments if arguments is None else json.dumps(arguments, sort_keys=True)
    return Point("call", (call.name, text), _given(call.id))


def _result(result: ToolResult) -> Point:
    return Point("result", _contents(result.content), _given(result.call_id))


def cancel(left: deque[Point], right: deque[Point]) -> bool:
    """Take what both start with off both, if there is any. A turn's words may be split anywhere."""
    one, other = left[0], right[0]
    if one[:2] == other[:2] and (one.id == other.id or not (one.id and other.id)):
        left.popleft()
        right.popleft()
        return True
    for short, long in ((left, right), (right, left)):
        if one.kind == other.kind == _WORDS and long[0].says[0].startswith(short[0].says[0]):
            rest = long[0].says[0][len(short.popleft().says[0]) :]
            long[0] = Point(_WORDS, (rest.lstrip(),))
            return True
    return False
