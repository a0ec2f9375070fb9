"""Recognising and reading whatever is appended: a message, an item or a whole response."""

from collections.abc import Iterable
from typing import Any, get_args

from msgspec.structs import replace

from turnfold.errors import InvalidInput, InvalidMessage
from turnfold.formats import blocks
from turnfold.formats.blocks import read_name
from turnfold.formats.parsing import RESPONSES_BLOCKS, parse, read_arguments
from turnfold.formats.plain import expect, plain
from turnfold.messages import (
    Format,
    Json,
    Message,
    ToolCall,
)

_ANTHROPIC_BLOCKS = (blocks.OWN_BLOCKS["anthropic"] - {"text"}) | {
    *("server_tool_use", "mcp_tool_use", "search_result", "compaction", "container_upload")
}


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
    if kinds & RESPONSES_BLOCKS:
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


def reported_usage(response: Json) -> int:
    """All the input tokens that a response reports, cached or not; 0 when it reports none."""
    usage = response.get("usage")
    usage = usage if isinstance(usage, dict) else response

    def number(key: str) -> int:
        value = usage.get(key)
        return value if isinstance(value, int) and 0 < value < 10**12 else 0

    anthropic = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return number("prompt_tokens") or number("prompt_eval_count") or sum(map(number, anthropic))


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
