"""Reading content blocks. One reader serves all formats, because real histories mix them."""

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
    Opaque,
    Part,
    Reasoning,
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
_IMAGE_TYPES = {"iVBOR": "png", "/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}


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


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_name(data: Json, field: str) -> str:
    """A name that providers take back: models do sometimes leave it empty."""
    return expect(data.get("name"), str, f"{field}.name") or "unnamed"


def read_id(data: Json, key: str, field: str) -> str:
    return str(data[key]) if type(data.get(key)) is int else optional(data, key, str, field)


def image_url(data: str) -> str:
    """A data URL for bare base64, as Ollama gives it."""
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if data.startswith(start)), "png")
    return data if data.startswith(("data:", "http")) else f"data:image/{kind};base64,{data}"


def _read_block(block: Any, format: Format, field: str) -> Part:
    if isinstance(block, str):
        return Text(block)
    kind = expect(expect(block, dict, field).get("type"), str, f"{field}.type")
    part = _known_block(kind, block, format, field)
    if part is None:
        return Opaque(kind, block)
    is_own = kind in OWN_BLOCKS[format] and "mimeType" not in block
    return replace(part, raw=block) if is_own else part


def _known_block(kind: str, block: Json, format: Format, field: str) -> Part | None:
    match kind:
        case "text" | "input_text" | "output_text":
            return Text(expect(block.get("text"), str, f"{field}.text"))
        case "refusal":
            return Text(expect(block.get("refusal"), str, f"{field}.refusal"))
        case "image_url" | "input_image":
            url = block.get("image_url")
            url = url.get("url") if isinstance(url, dict) else url
            url = "" if url is None and block.get("file_id") else url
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
            return Reasoning(optional(block, "thinking", str, field))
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
