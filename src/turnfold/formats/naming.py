"""Giving ids to the calls and results that came without."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from turnfold.messages import (
    Message,
    Part,
    ToolCall,
    ToolResult,
)

MADE_ID = "call_tf_"


def with_ids(message: Message, ids: Sequence[str]) -> Message:
    """The message with its calls and results named by `ids`, in order."""
    if not ids:
        return message
    left = iter(ids)

    def named(part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, id=next(left))
        return replace(part, call_id=next(left)) if isinstance(part, ToolResult) else part

    return replace(message, parts=tuple(map(named, message.parts)))


def name_parts(message: Message, ref: str, waiting: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """Ids for `with_ids`, or none if all are there. `waiting` has open calls' ids and names."""
    calls, results = message.tool_calls, message.tool_results
    if all(call.id for call in calls) and all(result.call_id for result in results):
        return ()
    ids = [call.id or f"{MADE_ID}{ref}_{index}" for index, call in enumerate(calls)]
    left = dict(waiting)
    for result in results:
        named = (call_id for call_id, name in left.items() if result.name in ("", name))
        ids.append(result.call_id or next(named, ""))
        left.pop(ids[-1], None)
    return tuple(ids)
