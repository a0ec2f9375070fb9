"""Recognising and reading whatever is appended: a message, an item or a whole response."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnfold.errors import InvalidMessage
from turnfold.formats.blocks import blocks_in, read_arguments, read_name
from turnfold.formats.call_ids import MADE_ID, with_ids
from turnfold.formats.plain import expect, plain
from turnfold.formats.registry import DEFAULT, PROVIDERS, provider
from turnfold.messages import Format, Json, Message, ToolCall


def read(value: Any, field: str = "message", format: Format | None = None) -> list[Message]:
    """The messages in one appended value. `format` settles those that fit several."""
    check_format(format)
    if isinstance(value, list | tuple) and field == "message":
        raise InvalidMessage(field, "must be one message, but is a list; record it with extend()")
    declared = format is not None
    if isinstance(value, Message):
        # It keeps the ids that were made for it, so that its calls and results still pair.
        (again,) = read(value.original, field, value.format)
        ids = [*(c.id for c in value.tool_calls), *(r.call_id for r in value.tool_results)]
        is_named = any(each.startswith(MADE_ID) for each in ids)
        return [replace(with_ids(again, ids if is_named else ()), declared=value.declared)]
    data = expect(plain(value, field), dict, field)
    for each in PROVIDERS.values():
        if whole := each.unpack(data, field):
            messages = [each.parse(message, path) for path, message in whole.messages.items()]
            return [*messages[:-1], *(replace(m, response=whole.rest) for m in messages[-1:])]
    speaker = provider(detect(data, format) or format or likely(data))
    if not (declared and speaker.name == format):
        speaker.check(data, field)
    message = speaker.parse(data, field)
    is_certain = message.format != DEFAULT or (declared and format == DEFAULT)
    return [replace(message, declared=True) if is_certain else message]


def check_format(format: Format | None) -> Format | None:
    provider(format)
    return format


def read_all(values: Iterable[Any], format: Format | None = None) -> list[Message]:
    listed = enumerate(require_list(values))
    return [message for i, value in listed for message in read(value, f"messages[{i}]", format)]


def require_list(values: Iterable[Any]) -> Iterable[Any]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise InvalidMessage("messages", f"must be a list, but is {type(values).__name__}")
    if hasattr(values, "model_dump"):
        raise InvalidMessage("messages", "must be a list; append a single response with append()")
    return values


def detect(data: Json, preferred: Format | None = None) -> Format | None:
    """A message's format, or None when it is written the same in several."""
    if preferred and provider(preferred).claims(data):
        return preferred
    return next((each.name for each in PROVIDERS.values() if each.claims(data)), None)


def likely(data: Json) -> Format:
    """The format of what `detect` cannot place. Gateways take cache markers in Chat, too."""
    return "anthropic" if any("cache_control" in block for block in blocks_in(data)) else DEFAULT


def format_of(messages: list[Message]) -> Format:
    """The format that a list came in."""
    found = next(filter(None, (detect(message.original) for message in messages)), None)
    hinted = (likely(message.original) for message in messages if message.role != "system")
    return found or next((format for format in hinted if format != DEFAULT), DEFAULT)


def settled(messages: list[Message], format: Format) -> list[Message]:
    """A list with its plain messages taken to be in `format`, which may be only the target."""
    found = [detect(message.original, format) for message in messages]
    is_own = set(found) <= {None, format}
    return [
        replace(m if known else provider(format).parse(m.original, "message"), declared=is_own)
        for m, known in zip(messages, found, strict=True)
    ]


def chat_calls(calls: Iterable[Any]) -> list[Json]:
    """Calls in any provider's shape, or as a name and arguments, in OpenAI Chat's shape."""
    if isinstance(calls, str | dict) or not isinstance(calls, Iterable):
        raise InvalidMessage("tool_calls", f"must be a list, but is {type(calls).__name__}")
    shaped = []
    for index, call in enumerate(calls):
        field = f"tool_calls[{index}]"
        if isinstance(call, ToolCall):
            call = {"id": call.id, "name": call.name, "arguments": call.arguments}
        data = expect(plain(call, field), dict, field)
        if "function" not in data and "custom" not in data:
            arguments = read_arguments({"input": data.get("args"), **data})
            function = {"name": read_name(data, field), "arguments": arguments}
            call_id = data.get("call_id") or data.get("id")
            data = {
                **({"id": call_id} if call_id else {}),
                "type": "function",
                "function": function,
            }
        shaped.append(data)
    return shaped
