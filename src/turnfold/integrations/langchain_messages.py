"""LangChain's messages, into a conversation and back out of a prompt."""

from collections.abc import Sequence
from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    message_chunk_to_message,
    messages_from_dict,
)
from pydantic_core import to_jsonable_python

from turnfold.formats.blocks import as_text
from turnfold.formats.writer import joined, stand_in
from turnfold.integrations import native
from turnfold.integrations.mirror import Shown
from turnfold.messages import Json, Media, Message, Part, Reasoning, ToolCall, arguments_of
from turnfold.text import safe_text as safe

FRAMEWORK = "langchain"
_CALLS = ("tool_call", "invalid_tool_call", "tool_call_chunk")
_SIGNED = ("thinking", "redacted_thinking")


def recorded(message: BaseMessage) -> Json:
    message = message_chunk_to_message(message)
    blocks = cast(list[Json], message.content_blocks)
    said = [_block(block) for block in blocks if block["type"] not in ("reasoning", *_CALLS)]
    data: Json = {"role": _role(message), "content": native.content(said)}
    if isinstance(message, AIMessage):
        calls = [
            ToolCall(call["id"] or "", call["name"] or "", as_text(_plain(call["args"] or {})))
            for call in cast(list[Json], [*message.tool_calls, *message.invalid_tool_calls])
        ]
        thinking = "\n".join(
            str(b.get("reasoning", "")) for b in blocks if b["type"] == "reasoning"
        )
        raw = [block for block in message.content if isinstance(block, dict)]
        signed = any(b.get("type") in _SIGNED or "signature" in b.get("extras", ()) for b in raw)
        data = native.reply(said, calls, thinking, signed=signed)
    elif isinstance(message, ToolMessage):
        fields = {"name": message.name, "is_error": message.status == "error"}
        data |= {"tool_call_id": message.tool_call_id, **{k: v for k, v in fields.items() if v}}
    # An artifact is not for the model, and may be any object. Plain text is not kept twice.
    left_out = {"artifact", *(["content"] if message.content == data["content"] else [])}
    form = _plain({name: value for name, value in message if name not in left_out})
    return data | native.field(FRAMEWORK, message.id or "", form)


def restored(shown: Shown) -> AnyMessage:
    given, message, notices = shown
    if message and notices is not None and given is None:
        given = _from_form(message)
    if message and (given is None or notices is None):
        return _rebuilt(message)
    if not notices:
        return cast(AnyMessage, given)
    content = given.content
    if isinstance(content, str):
        content = "\n\n".join(filter(None, [content, *notices]))
    else:
        content = [*content, *({"type": "text", "text": notice} for notice in notices)]
    return cast(AnyMessage, given.model_copy(update={"content": content}))


def _from_form(message: Message) -> BaseMessage | None:
    if not (form := native.form_of(message, FRAMEWORK)):
        return None
    # The copy keeps a model's changes to its input out of the recorded form.
    data = _plain({"content": message.original["content"], **form})
    return messages_from_dict([{"type": form["type"], "data": data}])[0]


def _rebuilt(message: Message) -> AnyMessage:
    if message.role == "tool":
        (result,) = message.tool_results
        return ToolMessage(
            _content(result.content),
            tool_call_id=result.call_id,
            name=result.name or None,
            status="error" if result.is_error else "success",
        )
    said = [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]
    if message.role == "assistant":
        calls = [
            {"id": call.id, "name": call.name, "args": arguments_of(call) or {}}
            for call in message.tool_calls
        ]
        thinking = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
        told = (native.form_of(message, FRAMEWORK) or {}).get("additional_kwargs", {})
        extras = {"reasoning_content": thinking} if "reasoning_content" in told else {}
        return AIMessage(safe(joined(said)), tool_calls=calls, additional_kwargs=extras)
    return (SystemMessage if message.role == "system" else HumanMessage)(_content(said))


def _content(parts: Sequence[Part]) -> str | list[Any]:
    def block(part: Part) -> Json:
        if isinstance(part, Media) and part.kind == "image" and part.url:
            return {"type": "image_url", "image_url": {"url": part.url}}
        return {"type": "text", "text": safe(stand_in(part))}

    blocks = [block(part) for part in parts]
    return blocks if any(b["type"] != "text" for b in blocks) else safe(joined(parts))


def _role(message: BaseMessage) -> str:
    if isinstance(message, ChatMessage):
        return message.role if message.role in ("system", "developer", "assistant") else "user"
    return {"system": "system", "tool": "tool"}.get(message.type, "user")


def _block(block: Json) -> Json:
    kind, url = block["type"], block.get("url") or ""
    if kind == "text":
        return {"type": "text", "text": block.get("text", "")}
    if block.get("base64"):
        url = f"data:{block.get('mime_type')};base64,{block['base64']}"
    if kind == "image" and url:
        return {"type": "image_url", "image_url": {"url": url}}
    if kind in ("image", "file", "audio", "video"):
        return {"type": "file", "file": {"file_data" if "base64" in block else "file_url": url}}
    return native.unreadable(kind, _plain(block))


def _plain(value: Any) -> Any:
    """A copy as JSON data. Text is left as it is, since pydantic refuses lone surrogates."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
