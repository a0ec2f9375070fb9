"""One message of a known format, as parts.

The log keeps originals, and stored prompts name their parts by position. So the number and order
of the parts that `parse` gives for a message must never change.
"""

from typing import Any

from turnfold.errors import InvalidMessage
from turnfold.formats import blocks
from turnfold.formats.blocks import as_text, read_content, read_id, read_name, read_output
from turnfold.formats.plain import expect, optional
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
RESPONSES_BLOCKS = blocks.OWN_BLOCKS["responses"] - {"refusal"}
_USER_ITEMS = ("mcp_approval_response", "additional_tools", "configuration_update")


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
        parts.append(ToolCall(read_id(call, "id", path), name, read_arguments(body), call))
    if legacy := optional(data, "function_call", dict, field):
        parts.append(
            ToolCall("", read_name(legacy, f"{field}.function_call"), read_arguments(legacy))
        )
    return parts


def read_arguments(body: Json) -> str:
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
        return "assistant", ToolCall(call_id, read_name(item, field), read_arguments(item), item)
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
    if kind in blocks.OWN_BLOCKS["anthropic"] | RESPONSES_BLOCKS:
        raise InvalidMessage(f"{field}.role", f"is missing: a {kind} block belongs in a message")
    # Any other type passes for a new kind of item. If it has words, they would then go unread.
    if isinstance(item.get("content"), str) or (item.get("content") and item.get("role")):
        cure = "Remove the type, and give a role: system, user, assistant or tool"
        raise InvalidMessage(f"{field}.type", f"is {kind!r:.40}, which no provider has. {cure}")
    return ("user" if kind in _USER_ITEMS else "assistant"), Opaque(kind, item)
