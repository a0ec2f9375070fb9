"""From entries to the messages that the model reads."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from turnfold.events.core import Entry
from turnfold.fold.items import edited, edited_part
from turnfold.formats.writing import PAUSE
from turnfold.messages import Message, Role, Text, ToolResult


def show(entry: Entry, message_at: Callable[[int], Message]) -> Message:
    if entry.kind == "pause":
        return PAUSE
    if entry.kind == "unknown":
        return Message("tool", (ToolResult(entry.call_id, (Text(entry.text),)),))
    if entry.kind in ("system", "message"):
        return _recorded(entry, message_at(entry.seq))
    given = None if entry.parts is None else _recorded(entry, message_at(entry.seq))
    return Message("user", (Text(entry.text),), lasts=entry.lasts, stands_for=given)


def _recorded(entry: Entry, message: Message) -> Message:
    edits = entry.edits or {}
    if entry.kind == "system":
        return replace(edited(message, edits), declared=entry.parts is not None)
    if entry.kind == "message" and message.role == "system":  # an item that sets up the work
        message = replace(message, role="user")
    if entry.parts is None:
        return edited(message, edits)
    chosen = ((index, message.parts[index]) for index in entry.parts)
    parts = tuple(edited_part(part, edits[i]) if i in edits else part for i, part in chosen)
    role: Role = "tool" if parts and isinstance(parts[0], ToolResult) else message.role
    return replace(message, parts=parts, role=role, edited=bool(edits))


def show_all(entries: Iterable[Entry], message_at: Callable[[int], Message]) -> list[Message]:
    """As `show`, with each notice that joins merged in."""
    messages: list[Message] = []
    for entry in entries:
        if entry.joins:
            messages[-1] = _with(messages[-1], Text(entry.text))
        else:
            messages.append(show(entry, message_at))
    return messages


def _with(message: Message, text: Text) -> Message:
    if message.role != "tool":
        return replace(message, parts=(*message.parts, text))
    (result,) = message.tool_results
    return replace(message, parts=(replace(result, content=(*result.content, text)),))
