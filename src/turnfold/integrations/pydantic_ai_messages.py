"""Pydantic AI's messages, into a conversation and back out of a prompt.

A response is one recorded message, and so is each part of a request that says something. The other
parts steer the framework. They are not recorded, and are put back where they stood.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as ai

from turnfold.formats.blocks import as_text
from turnfold.formats.plain import safe
from turnfold.formats.writer import joined, stand_in
from turnfold.integrations import native
from turnfold.integrations.mirror import Shown
from turnfold.messages import NATIVE, Json, Media, Message, Part, Reasoning, ToolCall
from turnfold.text import safe_text

FRAMEWORK = "pydantic-ai"
_SAYING = (
    ai.SystemPromptPart,
    ai.UserPromptPart,
    ai.ToolReturnPart,
    ai.RetryPromptPart,
    ai.RetryFeedbackPart,
    ai.DataCapabilityPart,
)


def pieces(messages: Iterable[ai.ModelMessage]) -> list[Any]:
    return [p for m in messages for p in ([m] if isinstance(m, ai.ModelResponse) else m.parts)]


def recorded(piece: Any) -> Json:
    if isinstance(piece, ai.ModelResponse):
        return _reply(piece) | _native(piece, piece)
    if isinstance(piece, _SAYING):
        return _said(piece) | _native(piece, ai.ModelRequest([piece]))
    return {}


def restored(shown: Sequence[Shown], asked: Sequence[ai.ModelMessage]) -> list[ai.ModelMessage]:
    """The prompt as a history. Each part goes back into the request in `asked` that it came in."""
    requests = {id(p): m for m in asked if isinstance(m, ai.ModelRequest) for p in m.parts}
    history: list[ai.ModelMessage] = []
    last = None
    for each in shown:
        request = requests.get(id(each.given))
        for piece in _restored(each):
            if isinstance(piece, ai.ModelResponse):
                history.append(piece)
            elif history and history[-1].kind == "request" and (not request or request is last):
                history[-1].parts = [*history[-1].parts, piece]
            else:
                history.append(replace(request or ai.ModelRequest([]), parts=[piece]))
                last = request
    return history


def _native(piece: Any, message: ai.ModelMessage) -> Json:
    try:
        (form,) = ai.ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=str)
    except ValueError:  # such as a lone surrogate: the message is then rebuilt from its text
        form = None
    key = f"{piece.timestamp.isoformat()} {getattr(piece, 'tool_call_id', '')}".strip()
    return native.field(FRAMEWORK, key, form)


def _said(part: Any) -> Json:
    if isinstance(part, ai.SystemPromptPart):
        return {"role": "system", "content": part.content}
    if isinstance(part, ai.UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        return {"role": "user", "content": native.content(_blocks(items))}
    if isinstance(part, ai.DataCapabilityPart):
        items = part.content if isinstance(part.content, list | tuple) else [part.content]
        return {"role": "user", "content": native.content(_blocks(items))}
    if isinstance(part, ai.ToolReturnPart):
        said = _blocks([part.model_response_str(wrap_if_error=False), *part.files])
        content, failed = native.content(said), part.outcome != "success"
    else:
        content, failed = part.model_response(), True
    if not getattr(part, "tool_name", None):
        return {"role": "user", "content": content}
    answers = {"tool_call_id": part.tool_call_id, "name": part.tool_name}
    return {"role": "tool", "content": content, **answers, **({"is_error": True} if failed else {})}


def _blocks(items: Iterable[Any]) -> list[Json]:
    blocks: list[Json] = []
    for item in items:
        if isinstance(item, ai.ImageUrl) or getattr(item, "is_image", False):
            url = item.url if isinstance(item, ai.ImageUrl) else item.data_uri
            blocks.append({"type": "image_url", "image_url": {"url": url}})
        elif isinstance(item, ai.BinaryContent):
            blocks.append({"type": "file", "file": {"file_data": item.data_uri}})
        elif isinstance(item, ai.FileUrl | ai.UploadedFile):
            blocks.append({"type": "file", "file": {"file_url": getattr(item, "url", "")}})
        elif not isinstance(item, ai.CachePoint):
            text = getattr(item, "content", item)
            blocks.append({"type": "text", "text": text if isinstance(text, str) else str(text)})
    return blocks


def _reply(response: ai.ModelResponse) -> Json:
    blocks, calls, thoughts = list[Json](), list[ToolCall](), list[ai.ThinkingPart]()
    for part in response.parts:
        if isinstance(part, ai.ToolCallPart):
            calls.append(ToolCall(part.tool_call_id, part.tool_name, as_text(part.args or {})))
        elif isinstance(part, ai.ThinkingPart):
            thoughts.append(part)
        elif isinstance(part, ai.TextPart | ai.FilePart):
            blocks += _blocks([part.content])
        else:
            said = getattr(part, "content", None) or getattr(part, "args", "")
            blocks.append(native.unreadable(part.part_kind, str(said)))
    # OpenAI's encrypted reasoning also has a signature, but is not bound to the prompt.
    signed = any(t.signature and not (t.id or "").startswith("rs_") for t in thoughts)
    return native.reply(blocks, calls, "\n".join(t.content for t in thoughts), signed=signed)


def _restored(shown: Shown) -> list[Any]:
    piece, message, notices = shown
    if message is None:
        return [piece]
    if piece is None and (form := native.form_of(message, FRAMEWORK)):
        (piece,) = pieces(ai.ModelMessagesTypeAdapter.validate_python([safe(form)]))
    if piece is None or notices is None or (notices and message.role == "tool"):
        return [_rebuilt(message)]
    if notices and isinstance(piece, ai.UserPromptPart):
        if isinstance(piece.content, str):
            return [_rebuilt(message)]
        return [replace(piece, content=[*piece.content, *notices])]
    return [piece, *(map(ai.UserPromptPart, notices))]


def _rebuilt(message: Message) -> Any:
    if message.role == "tool":
        (result,) = message.tool_results
        return ai.ToolReturnPart(
            result.name or "tool",
            _content(result.content),
            result.call_id,
            outcome="failed" if result.is_error else "success",
        )
    said = [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]
    if message.role == "user":
        return ai.UserPromptPart(_content(said))
    text = safe_text(joined(said))
    if message.role == "system":
        return ai.SystemPromptPart(text)
    calls = [ai.ToolCallPart(c.name, safe_text(c.arguments), c.id) for c in message.tool_calls]
    return ai.ModelResponse([*_unsigned(message), *([ai.TextPart(text)] if text else []), *calls])


def _unsigned(message: Message) -> list[ai.ThinkingPart]:
    """Plain thinking, which some providers want back on every turn that has calls."""
    text = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
    parts = (message.original.get(NATIVE, {}).get("form") or {}).get("parts", ())
    was = next((part for part in parts if part.get("part_kind") == "thinking"), None)
    if not text or not was or was.get("signature"):
        return []
    return [ai.ThinkingPart(text, id=was.get("id"), provider_name=was.get("provider_name"))]


def _content(parts: Sequence[Part]) -> str | list[Any]:
    def item(part: Part) -> Any:
        if isinstance(part, Media) and part.url.startswith("data:"):
            return ai.BinaryContent.from_data_uri(part.url)
        if isinstance(part, Media) and part.url:
            return (ai.ImageUrl if part.kind == "image" else ai.DocumentUrl)(part.url)
        return safe_text(stand_in(part))

    items = [item(part) for part in parts]
    return safe_text(joined(parts)) if all(isinstance(each, str) for each in items) else items
