"""Reading a message that has a role and content blocks.

One reader serves every format of that shape, because real histories mix their blocks and fields.
"""

import base64
import json
from typing import Any

from msgspec.structs import replace

from turnfold.errors import InvalidMessage
from turnfold.formats.plain import expect, optional
from turnfold.messages import (
    Content,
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
    text_of,
)
from turnfold.text import safe_text

OWN_BLOCKS: dict[Format, set[str]] = {
    "openai": {"text", "refusal", "image_url", "file"},
    "responses": {"input_text", "output_text", "refusal", "input_image", "input_file"},
    "anthropic": {
        *("text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result")
    },
    "ollama": set(),
}
THOUGHTS = ("reasoning_content", "reasoning", "thinking")
"""The fields in which servers put a reply's thinking as plain text."""
DETAILS = ("reasoning_details", "thinking_blocks")
"""Those in which OpenRouter and LiteLLM carry it with its signature."""
_IMAGE_TYPES = {"iVBOR": "png", "/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def read_message(data: Json, format: Format, field: str) -> Message:
    name = expect(data.get("role"), str, f"{field}.role").strip().lower()
    if name not in ROLES:
        raise InvalidMessage(f"{field}.role", f"is {name!r}; use system, user, assistant or tool")
    role = ROLES[name]
    if role == "tool":
        return Message(role, (_result(data, format, field),), format, data)
    has_other = data.get("images") or (role == "system" and data.get("output_config"))
    if role != "assistant" and data.get("content") is None and not has_other:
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
    return [Media("image", _image_url(image)) for image in images]


def _result(data: Json, format: Format, field: str) -> ToolResult:
    return ToolResult(
        read_id(data, "tool_call_id", field),
        (*read_output(data.get("content"), format, f"{field}.content"), *_images(data, field)),
        optional(data, "name", str, field) or optional(data, "tool_name", str, field),
        bool(data.get("is_error")),
    )


def _with_assistant_fields(content: list[Part], data: Json, field: str) -> list[Part]:
    parts = list(content)
    details = [d for key in DETAILS if isinstance(data.get(key), list) for d in data[key]]
    details = [detail for detail in details if isinstance(detail, dict)]
    is_claudes = data.get("thinking_blocks") or any(
        "anthropic" in str(d.get("format")) for d in details
    )
    bound = bool(details and is_claudes)
    # DeepSeek and Gemini want it back on turns with calls.
    needed = bool(data.get("tool_calls")) and not bound
    thoughts = (data.get(key) for key in THOUGHTS)
    if thought := next((text for text in thoughts if isinstance(text, str) and text), None):
        parts.insert(0, Reasoning(thought, bound=bound, needed=needed))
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
    if details:  # last, since stored prompts from before it was read name the others by position
        words = "" if thought else _gathered(details, "text", "thinking", "summary")
        hidden = {"thinking": words, "data": _gathered(details, "data")}
        parts.append(Reasoning("", hidden, signed=True, bound=bound, needed=needed))
    return parts


def _gathered(details: list[Json], *keys: str) -> str:
    return "".join(str(detail.get(key) or "") for detail in details for key in keys)


def read_arguments(body: Json) -> str:
    value = body.get("arguments", body.get("input"))
    return "{}" if value is None else as_text(value)


def read_content(content: Any, format: Format, field: str) -> list[Part]:
    if content is None or content == "":
        return []
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list):
        raise InvalidMessage(field, "must be text or a list of blocks")
    return [_read_block(block, format, f"{field}[{i}]") for i, block in enumerate(content)]


def read_output(content: Any, format: Format, field: str) -> tuple[Content, ...]:
    """A tool's output. Data in place of blocks is read as its JSON text."""
    is_blocks = isinstance(content, list) and all(
        isinstance(block, dict) and isinstance(block.get("type"), str) for block in content
    )
    if not is_blocks and content is not None:
        content = as_text(content)
    parts = read_content(content, format, field)
    return tuple(p if isinstance(p, Text | Media | Opaque) else Text(text_of(p)) for p in parts)


def block_types(message: Json) -> set[str]:
    return {str(block.get("type")) for block in blocks_in(message)}


def blocks_in(message: Json) -> list[Json]:
    content = message.get("content")
    return [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_name(data: Json, field: str) -> str:
    """A name that providers take back: models do sometimes leave it empty."""
    return expect(data.get("name"), str, f"{field}.name") or "unnamed"


def read_id(data: Json, key: str, field: str) -> str:
    return str(data[key]) if type(data.get(key)) is int else optional(data, key, str, field)


def _image_url(data: str) -> str:
    """A data URL for bare base64, as Ollama gives it."""
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if data.startswith(start)), "png")
    return data if data.startswith(("data:", "http")) else f"data:image/{kind};base64,{data}"


def _read_block(block: Any, format: Format, field: str) -> Part:
    if isinstance(block, str):
        return Text(block)
    kind = expect(expect(block, dict, field).get("type"), str, f"{field}.type")
    part = _known_block(kind, block, format, field)
    if part is None:
        key = str(block.get("id") or "") if kind.endswith("_tool_use") else ""
        return Opaque(kind, block, key, () if kind == "tool_removal" else _references(block))
    is_own = kind in OWN_BLOCKS[format] and "mimeType" not in block
    return replace(part, raw=block) if is_own else part


def _references(value: Any) -> tuple[str, ...]:
    """The deferred tools that a block loads, however deep in it they are named."""
    if isinstance(value, dict) and value.get("type") == "tool_reference":
        return (str(value.get("tool_name") or value.get("name")),)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return tuple(name for each in inner for name in _references(each))


def _known_block(kind: str, block: Json, format: Format, field: str) -> Part | None:
    match kind:
        case "text" | "input_text" | "output_text":
            return Text(expect(block.get("text"), str, f"{field}.text"))
        case "refusal":
            return Text(expect(block.get("refusal"), str, f"{field}.refusal"))
        case "image_url" | "input_image":
            url = block.get("image_url")
            url = url.get("url") if isinstance(url, dict) else url
            url = "" if url is None and kind == "input_image" else url
            return Media("image", expect(url, str, f"{field}.image_url"))
        case "file" | "input_file":
            file = expect(block.get("file"), dict, f"{field}.file") if kind == "file" else block
            data = optional(file, "file_data", str, field)
            if data and not data.startswith("data:"):
                data = f"data:application/pdf;base64,{data}"
            url = data or optional(file, "file_url", str, field)
            return Media("document", url, optional(file, "filename", str, field))
        case "image" if "source" not in block and "mimeType" in block:  # as MCP tools return it
            data = expect(block.get("data"), str, f"{field}.data")
            return Media("image", f"data:{block['mimeType']};base64,{data}")
        case "image" | "document":
            url = _source_url(expect(block.get("source"), dict, f"{field}.source"), field)
            title = optional(block, "title", str, field)
            return Media("image" if kind == "image" else "document", url, title)
        case "thinking" | "redacted_thinking":
            return Reasoning(optional(block, "thinking", str, field), signed=True, bound=True)
        case "tool_use":
            arguments = as_text(block["input"]) if block.get("input") is not None else "{}"
            return ToolCall(read_id(block, "id", field), read_name(block, field), arguments)
        case "tool_result":
            content = read_output(block.get("content"), format, f"{field}.content")
            call_id = read_id(block, "tool_use_id", field)
            return ToolResult(call_id, content, is_error=bool(block.get("is_error")))
    return None


def _source_url(source: Json, field: str) -> str:
    field = f"{field}.source"
    if source.get("type") == "base64":
        data = expect(source.get("data"), str, f"{field}.data")
        return f"data:{optional(source, 'media_type', str, field)};base64,{data}"
    if source.get("type") in ("text", "content"):
        text = safe_text(as_text(source.get("data") or source.get("content") or ""))
        return f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"
    return optional(source, "url", str, field)
