"""Recognising and reading whatever is appended: a message, an item or a whole response.

The log keeps originals, and stored prompts name their parts by position. So the number and order
of the parts that `parse` gives for a message must never change.
"""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from turnfold.errors import InvalidInput, InvalidMessage
from turnfold.formats import blocks
from turnfold.formats.blocks import as_text, read_content, read_id, read_name, read_output
from turnfold.formats.plain import expect, optional, plain
from turnfold.messages import (
    Format,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_RESPONSES_BLOCKS = blocks.OWN_BLOCKS["responses"] - {"refusal"}
_ANTHROPIC_BLOCKS = (blocks.OWN_BLOCKS["anthropic"] - {"text"}) | {
    *("server_tool_use", "mcp_tool_use", "search_result", "compaction", "container_upload")
}
_USER_ITEMS = ("mcp_approval_response", "additional_tools", "configuration_update")
MADE_ID = "call_tf_"


def read(value: Any, field: str = "message", format: Format | None = None) -> list[Message]:
    """The messages in one appended value. `format` settles those that fit several."""
    check_format(format)
    if isinstance(value, list | tuple) and field == "message":
        raise InvalidMessage(field, "must be one message, but is a list; record it with extend()")
    if isinstance(value, Message):
        value, format = value.original, value.format
    originals, found, response = _unpack(expect(plain(value, field), dict, field), field)
    messages = [
        parse(original, found or detect(original) or format or likely(original), path)
        for path, original in originals
    ]
    if messages and response is not None:
        messages[-1] = replace(messages[-1], response=response)
    return messages


def check_format(format: Format | None) -> Format | None:
    if format not in (None, *get_args(Format)):
        raise InvalidInput(f"format must be one of {', '.join(get_args(Format))}, not {format!r}.")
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


def _unpack(data: Json, field: str) -> tuple[list[tuple[str, Json]], Format | None, Json | None]:
    """The messages of a response with their paths, its format, and the rest of it."""

    def rest(*keys: str) -> Json:
        return {key: value for key, value in data.items() if key not in keys}

    if "role" in data:
        if data.get("type") == "message" and ("usage" in data or "stop_reason" in data):
            message = {"role": data["role"], "content": data.get("content")}
            return [(field, message)], "anthropic", rest("role", "content")
    elif "choices" in data:
        choices = expect(data["choices"], list, f"{field}.choices")
        first = dict(expect(next(iter(choices), None), dict, f"{field}.choices[0]"))
        path = f"{field}.choices[0].message"
        message = {"role": "assistant", **expect(first.pop("message", None), dict, path)}
        return [(path, message)], "openai", {**data, "choices": [first, *choices[1:]]}
    elif "type" not in data and isinstance(data.get("output"), list):
        paths = (f"{field}.output[{i}]" for i in range(len(data["output"])))
        items = [(p, expect(item, dict, p)) for p, item in zip(paths, data["output"], strict=True)]
        # The request's tools and instructions are echoed in every response, and already recorded.
        return items, "responses", rest("output", "tools", "instructions")
    elif "type" not in data and isinstance(data.get("message"), dict):
        format: Format = "openai" if "finish_reason" in data else "ollama"  # one of Chat's choices
        return [(f"{field}.message", data["message"])], format, rest("message")
    return [(field, data)], None, None


def detect(data: Json) -> Format | None:
    """A message's format, or None when it is written the same in several."""
    if "role" not in data:
        return "responses" if "type" in data else None
    if data.get("images") or data.get("tool_name") or isinstance(data.get("thinking"), str):
        return "ollama"
    calls = data.get("tool_calls")
    first = calls[0] if isinstance(calls, list) and calls else None
    function = first.get("function") if isinstance(first, dict) and "type" not in first else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
        return "ollama"
    chat_keys = ("tool_calls", "tool_call_id", "function_call", "reasoning_content", "name")
    if any(key in data for key in chat_keys) or str(data["role"]).lower() in ("tool", "function"):
        return "openai"
    content = data.get("content")
    found = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
    kinds = {str(block.get("type")) for block in found}
    if kinds & _RESPONSES_BLOCKS:
        return "responses"
    if kinds & _ANTHROPIC_BLOCKS or any(kind.endswith("_tool_result") for kind in kinds):
        return "anthropic"
    if kinds & {"image_url", "file", "input_audio"}:
        return "openai"
    if any("citations" in block for block in found):
        return "anthropic"
    return "responses" if data.get("type") == "message" or "phase" in data else None


def likely(data: Json) -> Format:
    """The format of what `detect` cannot place. Gateways take cache markers in Chat, too."""
    content = data.get("content")
    found = content if isinstance(content, list) else []
    is_marked = any(isinstance(block, dict) and "cache_control" in block for block in found)
    return "anthropic" if is_marked else "openai"


def parse(data: Json, format: Format, field: str = "message") -> Message:
    """One message whose format is known."""
    if format == "responses" and data.get("type") not in (None, "message"):
        role, part = _item(data, field)
        return Message(role, (part,), format, data)
    name = expect(data.get("role"), str, f"{field}.role").strip().lower()
    if name not in _ROLES:
        raise InvalidMessage(f"{field}.role", f"is {name!r}; use system, user, assistant or tool")
    role = _ROLES[name]
    if role == "tool":
        return Message(role, (_result(data, format, field),), format, data)
    if role != "assistant" and data.get("content") is None and not data.get("images"):
        raise InvalidMessage(f"{field}.content", "must be text or a list of blocks, but is missing")
    parts = [*read_content(data.get("content"), format, f"{field}.content"), *_images(data, field)]
    if role == "assistant":
        parts = _with_assistant_fields(parts, data, field)
    for kinds, owner in (((ToolCall, Reasoning), "assistant"), ((ToolResult,), "user")):
        if role != owner and any(isinstance(part, kinds) for part in parts):
            raise InvalidMessage(f"{field}.content", f"has a block that needs the role {owner}")
    if role != "assistant" and data.get("tool_calls"):
        raise InvalidMessage(f"{field}.tool_calls", "needs the role assistant")
    only_results = parts and all(isinstance(part, ToolResult) for part in parts)
    return Message("tool" if only_results else role, tuple(parts), format, data)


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


def _images(data: Json, field: str) -> list[Media]:
    """Ollama's images, and those that some OpenAI-compatible servers put beside a reply."""
    images = [image for image in optional(data, "images", list, field) if isinstance(image, str)]
    return [Media("image", blocks.image_url(image)) for image in images]


def _result(data: Json, format: Format, field: str) -> ToolResult:
    return ToolResult(
        read_id(data, "tool_call_id", field),
        (*read_output(data.get("content"), format, f"{field}.content"), *_images(data, field)),
        optional(data, "name", str, field) or optional(data, "tool_name", str, field),
        bool(data.get("is_error")),
    )


def _with_assistant_fields(content: list[Part], data: Json, field: str) -> list[Part]:
    parts = list(content)
    thoughts = (data.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
    if thought := next((text for text in thoughts if isinstance(text, str) and text), None):
        parts.insert(0, Reasoning(thought))
    if not content and (refusal := optional(data, "refusal", str, field)):
        parts.append(Text(refusal))
    for i, call in enumerate(optional(data, "tool_calls", list, field)):
        path = f"{field}.tool_calls[{i}]"
        kind = "custom" if expect(call, dict, path).get("type") == "custom" else "function"
        body = expect(call.get(kind), dict, f"{path}.{kind}")
        name = read_name(body, f"{path}.{kind}")
        parts.append(ToolCall(read_id(call, "id", path), name, _arguments(body), call))
    if legacy := optional(data, "function_call", dict, field):
        parts.append(ToolCall("", read_name(legacy, f"{field}.function_call"), _arguments(legacy)))
    return parts


def _arguments(body: Json) -> str:
    value = body.get("arguments", body.get("input"))
    return "{}" if value is None else as_text(value)


def _item(item: Json, field: str) -> tuple[Role, Part]:
    """A Responses item that is not a message."""
    kind = expect(item["type"], str, f"{field}.type")
    call_id = read_id(item, "call_id", field)
    if kind == "reasoning":
        found = [*optional(item, "summary", list, field), *optional(item, "content", list, field)]
        texts = (str(block.get("text") or "") for block in found if isinstance(block, dict))
        return "assistant", Reasoning("\n".join(texts), item)
    if kind in ("function_call", "custom_tool_call"):
        return "assistant", ToolCall(call_id, read_name(item, field), _arguments(item), item)
    if kind.endswith("_call_output"):
        output = item.get("output")
        if isinstance(output, dict) and output.get("type") == "computer_screenshot":
            content: Any = (Media("image", optional(output, "image_url", str, field)),)
        else:
            content = read_output(output, "responses", f"{field}.output")
        call_id = call_id or (read_id(item, "id", field) if kind.startswith("local_") else "")
        return "tool", ToolResult(call_id, content, optional(item, "name", str, field), raw=item)
    if kind.endswith("_call") and call_id and kind != "tool_search_call":
        asked = {k: v for k, v in item.items() if k not in ("type", "id", "call_id", "status")}
        return "assistant", ToolCall(call_id, kind.removesuffix("_call"), as_text(asked), item)
    if kind in blocks.OWN_BLOCKS["anthropic"] | _RESPONSES_BLOCKS:
        raise InvalidMessage(f"{field}.role", f"is missing: a {kind} block belongs in a message")
    return ("user" if kind in _USER_ITEMS else "assistant"), Opaque(kind, item)


def reported_usage(response: Json) -> int:
    """All the input tokens that a response reports, cached or not; 0 when it reports none."""
    usage = response.get("usage")
    usage = usage if isinstance(usage, dict) else response

    def number(key: str) -> int:
        value = usage.get(key)
        return value if isinstance(value, int) and 0 < value < 10**12 else 0

    anthropic = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return number("prompt_tokens") or number("prompt_eval_count") or sum(map(number, anthropic))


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
            arguments = _arguments({"input": data.get("args"), **data})
            function = {"name": read_name(data, field), "arguments": arguments}
            call_id = data.get("call_id") or data.get("id")
            data = {
                **({"id": call_id} if call_id else {}),
                "type": "function",
                "function": function,
            }
        shaped.append(data)
    return shaped
