"""Writing Anthropic Messages requests."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from turnfold.formats.plain import safe, sendable
from turnfold.formats.writing import GO_ON, Writer, joined, stand_in
from turnfold.messages import (
    NATIVE,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    arguments_of,
    document_text,
)

_LOOK_BACK = 20
_UNSENDABLE = (
    *("id", "type", "model", "usage", "stop_reason", "stop_sequence", "content", "role"),
    NATIVE,
)
_DATA_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp)|application/pdf);base64,")


class AnthropicWriter(Writer):
    format = "anthropic"

    def __init__(self, *, markers: bool = False) -> None:
        super().__init__(markers=markers)
        self._served: set[str] = set()
        """The server tool uses that wait for their result, which may come in a later turn."""
        self._system_blocks: list[Json] = []
        self._preamble = 0
        """How many blocks of turnfold's own, the brief and the digest, open the first turn."""

    def request(self, tools: list[Json], cache: str | None) -> Json:
        """The request, marked for caching unless `cache` is None.

        The top-level marker follows the conversation's end. Three breakpoints are left: to bridge
        a step too long for the cache to look back over, and for what outlasts a fold.
        """
        messages, system = self.items(), safe(self._system_blocks)
        request: Json = {"system": system, "tools": tools, "messages": messages}
        if cache:
            marker = {"type": "ephemeral"} | ({} if cache == "5m" else {"ttl": cache})
            marked = (system or [tool for tool in tools if not tool.get("defer_loading")])[-1:]
            is_long = sum(len(_as_blocks(m["content"])) for m in messages[-2:]) >= _LOOK_BACK
            if is_long and messages[:-2] and isinstance(before := messages[-3]["content"], list):
                marked.append(before[-1])
            if self._preamble > 1:  # the second is the digest's lasting layer, which saves most
                earlier = messages[0]["content"][: self._preamble - 1]
                marked += [*earlier[1:2], *earlier[:1], *earlier[2:]]
            for block in (request, *marked[:3]):
                block["cache_control"] = dict(marker)
        return {key: value for key, value in request.items() if value}

    def _system(self, run: list[Message]) -> None:
        for message in run:
            parts = [p if isinstance(p, Text) else Text(stand_in(p)) for p in message.parts]
            self._system_blocks += self._blocks(message, parts)

    def _pause(self) -> None:
        if not self._items or self._items[-1]["role"] != "user":
            self._add({"role": "user", "content": GO_ON})

    def _user(self, message: Message) -> None:
        so_far = sum(len(_as_blocks(item["content"])) for item in self._items[:2])
        self._preamble += message.format is None and so_far == self._preamble
        self._append("user", self._content(message, message.parts, message.original), message)

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        for message in run:
            content = self._content(message, message.parts, message.original)
            self._append("assistant", content, message)

    def _result(self, message: Message) -> None:
        (result,) = message.tool_results
        raw = self._raw(message, result)
        block = sendable(raw, "content") | {"type": "tool_result"}
        block["tool_use_id"] = self._result_id(result.call_id)
        content = self._content(message, result.content, raw)
        if result.is_error:
            block["is_error"], content = True, content or "(no output)"
        if content or raw.get("content") in ("", []):
            block["content"] = content or raw["content"]
        self._append("user", [block], message)

    def _append(self, role: str, content: str | list[Json], message: Message) -> None:
        if not content:
            if role == "user":
                self._pause()
            return
        if not self._items and role == "assistant":
            self._pause()
        if self._items and (last := self._items[-1])["role"] == role:
            last["content"] = _as_blocks(last["content"])
            last["content"] += _as_blocks(safe(content))
        else:
            fields = sendable(self._own(message), *_UNSENDABLE)
            self._add({"role": role, "content": content, **fields})

    def _content(self, message: Message, parts: Sequence[Part], came: Json) -> str | list[Json]:
        if not isinstance(came.get("content"), list) and all(isinstance(p, Text) for p in parts):
            text = joined(parts)
            return text if text.strip() else ""
        return self._blocks(message, parts)

    def _blocks(self, message: Message, parts: Sequence[Part]) -> list[Json]:
        lost = _lost_results(message) if message.role == "assistant" and message.edited else set()
        blocks = []
        for part in parts:
            block = self._block(message, part)
            if block and isinstance(part, Opaque) and not self._is_paired(block, lost):
                block = {"type": "text", "text": stand_in(part)}
            if block and lost:
                block.pop("citations", None)
            if block and (block["type"] != "text" or block["text"].strip()):
                blocks.append(block)
        return blocks

    def _is_paired(self, block: Json, lost: set[str]) -> bool:
        """A server tool's use and its result stand or fall together."""
        if block["type"].endswith("_tool_use"):
            if str(block.get("id")) in lost:
                return False
            self._served.add(str(block.get("id")))
        elif "tool_use_id" in block:
            if str(block["tool_use_id"]) not in self._served:
                return False
            self._served.remove(str(block["tool_use_id"]))
        return True

    def _block(self, message: Message, part: Part) -> Json | None:
        raw = self._raw(message, part)
        if isinstance(part, Reasoning):
            signed = raw.get("signature") or raw.get("data")
            return sendable(raw) if signed and safe(raw) == raw else None
        if isinstance(part, ToolCall):
            arguments = arguments_of(part)
            return sendable(raw if raw.get("type") == "tool_use" else {}) | {
                "type": "tool_use",
                "id": self._call_id(part.id),
                "name": part.name,
                "input": {"input": part.arguments} if arguments is None else arguments,
            }
        if isinstance(part, Text):
            return {**sendable(raw, "parsed_output"), "type": "text", "text": part.text}
        if raw:
            return sendable(raw)
        if isinstance(part, Media) and message.role != "assistant" and (source := _source(part)):
            title = {"title": part.name} if part.name and part.kind == "document" else {}
            return {"type": part.kind, "source": source, **title}
        return {"type": "text", "text": stand_in(part)}


def _lost_results(message: Message) -> set[str]:
    """The server tool uses whose results were clipped away."""

    def answered(blocks: Iterable[Any]) -> set[str]:
        return {str(b["tool_use_id"]) for b in blocks if isinstance(b, dict) and "tool_use_id" in b}

    came = _as_blocks(message.original.get("content") or [])
    return answered(came) - answered(part.raw for part in message.parts)


def _source(media: Media) -> Json | None:
    if (match := _DATA_URL.match(media.url)) and match[1].startswith("i") == (
        media.kind == "image"
    ):
        return {"type": "base64", "media_type": match[1], "data": media.url[match.end() :]}
    if text := document_text(media):
        return {"type": "text", "media_type": "text/plain", "data": text}
    return {"type": "url", "url": media.url} if media.url.startswith("http") else None


def _as_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
