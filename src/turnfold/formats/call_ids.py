"""Giving ids to the calls and results that came without, or that share one.

Some local servers give every call of a reply the same id. All but the first are renamed as they
are recorded, so that everything else can pair a result with its call by id alone.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from turnfold.messages import (
    Message,
    Part,
    ToolCall,
    ToolResult,
)

MADE_ID = "call_tf_"
LATE = "late_"
"""Starts the id of output that came after its call had been answered or rewound."""
_WAS = "_was_"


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
    """Ids for `with_ids`, or none if its own will do.

    `waiting` has the ids and names of the unanswered calls in the turn that the message is part of.
    """
    calls, results = message.tool_calls, message.tool_results
    if not calls and not results:
        return ()
    left, ids = dict(waiting), []
    for index, call in enumerate(calls):
        made = f"{MADE_ID}{ref}_{index}"
        ids.append(f"{made}{_WAS}{call.id}" if call.id in left else call.id or made)
        left[ids[-1]] = call.name
    for result in results:
        ids.append(result.call_id if result.call_id in left else _answered(result, left))
        left.pop(ids[-1], None)
    own = [*(call.id for call in calls), *(result.call_id for result in results)]
    is_plain = ids == own and not any(each.startswith(MADE_ID) for each in ids)
    return () if is_plain else tuple(ids)


def _answered(result: ToolResult, waiting: dict[str, str]) -> str:
    """The id of the call that a result answers, when no waiting call has the result's own."""
    named = [call_id for call_id, name in waiting.items() if result.name in ("", name)]
    if not result.call_id:
        return next(iter(named), "")
    twins = [call_id for call_id in waiting if given_id(call_id) == result.call_id]
    # A client may make up an id of its own for a call that came without one, as Gemini CLI does.
    is_made_up = bool(result.name) and MADE_ID not in result.call_id and LATE not in result.call_id
    unnamed = [call_id for call_id in named if is_made_up and not given_id(call_id)]
    return next(iter(twins + unnamed), result.call_id)


def given_id(call_id: str) -> str:
    """The id that a call came with, which is empty if it had none."""
    return call_id.partition(_WAS)[2] if call_id.startswith(MADE_ID) else call_id
