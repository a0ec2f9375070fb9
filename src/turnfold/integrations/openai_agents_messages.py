"""Recorded messages as the items that the OpenAI Agents SDK takes, for any of its models.

For Chat Completions and LiteLLM, the SDK makes up Responses items. They all have one id, which a
Responses request may hold only once, and keep the rest of the reply under `provider_data`.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from turnfold.formats.call_ids import given_id
from turnfold.formats.responses import ResponsesWriter
from turnfold.formats.writer import joined
from turnfold.integrations.mirror import Shown
from turnfold.messages import NATIVE, Json, Message, Reasoning, ToolCall, ToolResult

_NO_ID = "__fake_id__"


def input_of(shown: Sequence[Shown]) -> list[Json]:
    """A fitted request. Only a step that the prompt has changed is written anew."""
    items: list[Json] = []
    for step in _steps(shown):
        is_given = [each.given is not None and each.notices == [] for each in step]
        if all(is_given):
            items += (each.given for each in step)
            continue
        writer = ResponsesWriter(markers=True)
        writer.write([_unnamed(each.message) for each in step if each.message])
        written = list(map(_convertible, writer.items()))
        if len(written) == len(step) and all(map(_is_whole_or_result, step)):
            written = [
                each.given if given else _with_id(item, each)
                for each, given, item in zip(step, is_given, written, strict=True)
            ]
        items += written
    return items


def is_item(message: Message) -> bool:
    """Whether the SDK saved it. Its agent's instructions are recorded too, and are no item."""
    is_blank = message.role == "system" and not message.content
    return message.format == "responses" and NATIVE not in message.original and not is_blank


def as_items(messages: Iterable[Message]) -> list[Json]:
    """Items as they were added. What was recorded in another format is translated."""
    items: list[Json] = []
    for message in messages:
        if is_item(message):
            items.append(message.original)
        elif message.role != "system":
            items += (
                {"type": "function_call_output", "call_id": r.call_id, "output": joined(r.content)}
                for r in message.tool_results
            )
            said = [
                p for p in message.parts if not isinstance(p, Reasoning | ToolCall | ToolResult)
            ]
            items += [{"role": message.role, "content": joined(said)}] if said else []
            items += (
                {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
                for c in message.tool_calls
            )
    return items


def _steps(shown: Sequence[Shown]) -> Iterator[list[Shown]]:
    """Each reply with its results, and each other item by itself."""
    step, before = list[Shown](), ""
    for each in shown:
        role = each.message.role if each.message else ""
        if step and not (role == "tool" or role == before == "assistant"):
            yield step
            step = []
        step.append(each)
        before = role
    if step:
        yield step


def _is_whole_or_result(shown: Shown) -> bool:
    if not shown.message or shown.notices == []:
        return True
    kind = shown.message.original.get("type", "function_call_output")
    return shown.message.role == "tool" and kind == "function_call_output"


def _with_id(item: Json, shown: Shown) -> Json:
    """The writer may respell an id, which must stay that of the call as the SDK gave it."""
    results = shown.message.tool_results if shown.message else []
    return item | {"call_id": given_id(results[0].call_id)} if results else item


def _unnamed(message: Message) -> Message:
    item = {key: value for key, value in message.original.items() if (key, value) != ("id", _NO_ID)}
    return replace(message, original=item)


def _convertible(item: Json) -> Json:
    """A clipped reply is written as plain text, beside which the SDK takes no `provider_data`."""
    if "provider_data" in item and item.get("role") == "assistant":
        text = item.get("content")
        if isinstance(text, str):
            return item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
    return item
