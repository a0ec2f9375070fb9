"""Writing OpenAI Chat requests, and Ollama's, which are close to them."""

from collections.abc import Sequence
from typing import ClassVar

from turnfold.formats.naming import MADE_ID
from turnfold.formats.plain import sendable
from turnfold.formats.writing import Writer, joined, stand_in
from turnfold.messages import (
    NATIVE,
    Format,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    arguments_of,
)

_UNSENDABLE = (
    *("annotations", "function_call", "parsed", "is_error", "images", "tool_calls", "refusal"),
    *("type", "id", "status", "usage", "index", "tool_call_id", NATIVE),
)
_REASONING = ("reasoning_content", "reasoning", "thinking")


class ChatWriter(Writer):
    format: ClassVar[Format] = "openai"

    def _system(self, run: list[Message]) -> None:
        if len(run) == 1:
            role = "developer" if self._own(run[0]).get("role") == "developer" else "system"
            self._add(self._message(role, run[0], run[0].parts))
        else:
            self._add({"role": "system", "content": joined([p for m in run for p in m.parts])})

    def _user(self, message: Message) -> None:
        self._add(self._message("user", message, message.parts))

    def _result(self, message: Message) -> None:
        (result,) = message.tool_results
        call_id = self._result_id(result.call_id)
        self._add({**self._message("tool", message, result.content), "tool_call_id": call_id})

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        self._ids.clear()  # Chat pairs by position, so an id may return in a later turn.
        items = [self._assistant(message) for message in run]
        if all(map(self._own, run)) and not any("tool_calls" in item for item in items[:-1]):
            for item in items:
                self._add(item)
            return
        merged = {key: value for item in items for key, value in item.items()}
        calls = [call for item in items for call in item.get("tool_calls", ())]
        text = joined([part for message in run for part in _content(message)])
        if text or calls:
            merged["content"] = text or None
            self._add({**merged, "tool_calls": calls} if calls else merged)

    def _assistant(self, message: Message) -> Json:
        item = self._message("assistant", message, _content(message))
        own = self._own(message)
        for part in message.parts:
            if isinstance(part, Reasoning):
                for key in (key for key in _REASONING if isinstance(own.get(key), str)):
                    item[key] = part.text
                    if not part.text:
                        del item[key]
        if isinstance(audio := item.get("audio"), dict):
            item["audio"] = {"id": audio.get("id")}
        if calls := message.tool_calls:
            item["tool_calls"] = [self._call(message, call) for call in calls]
            if not item["content"] and own.get("content") != "":
                item["content"] = None
                if own and "content" not in own:
                    del item["content"]
        return item

    def _call(self, message: Message, call: ToolCall) -> Json:
        raw = sendable(self._raw(message, call), "index")
        kind, key = (
            ("custom", "input") if raw.get("type") == "custom" else ("function", "arguments")
        )
        body = sendable(raw.get(kind, {}), "parsed_arguments", "index", "input", "arguments")
        body |= {"name": call.name, key: call.arguments}
        return {**raw, "id": self._call_id(call.id), "type": kind, kind: body}

    def _message(self, role: str, message: Message, parts: Sequence[Part]) -> Json:
        own = self._own(message)
        blocks = [self._block(role, message, part) for part in parts]
        as_list = isinstance(own.get("content"), list) and any(part.raw for part in parts)
        as_list = as_list or any(block["type"] != "text" for block in blocks)
        content = blocks if as_list else joined(parts)
        return {**sendable(own, *_UNSENDABLE), "role": role, "content": content}

    def _block(self, role: str, message: Message, part: Part) -> Json:
        raw = sendable(self._raw(message, part))
        if isinstance(part, Text) and raw.get("type") == "text":
            return {**raw, "text": part.text}
        if raw and role == "user" and isinstance(part, Media | Opaque):
            return raw
        if role == "user" and isinstance(part, Media):
            if part.kind == "image" and part.url:
                return {"type": "image_url", "image_url": {"url": part.url}}
            if part.url.startswith("data:application/pdf"):
                file = {"filename": part.name or "document.pdf", "file_data": part.url}
                return {"type": "file", "file": file}
        return {"type": "text", "text": stand_in(part)}


class OllamaWriter(ChatWriter):
    format = "ollama"

    def items(self) -> list[Json]:
        items, names = super().items(), {}
        for item in items:
            if isinstance(blocks := item.get("content"), list):
                urls = (block["image_url"]["url"] for block in blocks if "image_url" in block)
                item["images"] = [url.rpartition(";base64,")[2] for url in urls]
                item["content"] = "\n\n".join(block["text"] for block in blocks if "text" in block)
            item["content"] = item.get("content") or ""
            for call in item.get("tool_calls", ()):
                body = call.pop(call.pop("type"))
                text = body.pop("input", None) or body.get("arguments", "")
                call["function"] = body | {"arguments": arguments_of(ToolCall("", "", text)) or {}}
                names[call["id"]] = body["name"]
                _forget_made_id(call, "id")
            if item["role"] == "tool":
                item["tool_name"] = names[item["tool_call_id"]]
                _forget_made_id(item, "tool_call_id")
        return items


def _forget_made_id(data: Json, key: str) -> None:
    if data[key].startswith(MADE_ID):
        del data[key]


def _content(message: Message) -> list[Part]:
    return [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]
