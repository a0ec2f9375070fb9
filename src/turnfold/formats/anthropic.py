"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from turnfold.formats.blocks import OWN_BLOCKS, block_types, blocks_in, read_message
from turnfold.formats.plain import field_of, optional, safe, sendable
from turnfold.formats.provider import (
    Provider,
    Stream,
    Unpacked,
    Usage,
    merge,
    merged,
    tokens_at,
    without,
)
from turnfold.formats.writer import GO_ON, Writer, joined, stand_in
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
    loaded_by,
)

_BLOCKS = (OWN_BLOCKS["anthropic"] - {"text"}) | {
    *("server_tool_use", "mcp_tool_use", "search_result", "compaction", "container_upload"),
    *("tool_addition", "tool_removal", "mcp_tool_listing", "fallback"),
}
_CHANGE_TOOLS = {"tool_addition", "tool_removal", "mcp_tool_listing"}
_UNMIXED = ("tool_reference", "search_result")
"""No text may join a result that holds one of these."""
_GIVEN_UP = "[not run]"
_LOOK_BACK = 20
_UNSENDABLE = (
    *("id", "type", "model", "usage", "stop_reason", "stop_sequence", "content", "role"),
    NATIVE,
)
_DATA_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp)|application/pdf);base64,")


class AnthropicWriter(Writer):
    format = "anthropic"
    system_apart = True

    def __init__(self, *, markers: bool = False) -> None:
        super().__init__(markers=markers)
        self._served: set[str] = set()
        """The server tool uses that wait for their result, which may come in a later turn."""
        self._running: set[str] = set()
        """The calls whose result said that another would follow."""
        self._toolsets: dict[str, Json] = {}
        self._is_paused = False
        self._system_blocks: list[Json] = []
        self._lasting: list[tuple[int, int]] = []
        """The turn and block at which each prefix ends that is likely to outlast the next fold."""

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
            is_long = sum(len(blocks_in(m)) or 1 for m in messages[-2:]) >= _LOOK_BACK
            if is_long and messages[:-2] and (before := blocks_in(messages[-3])):
                marked.append(before[-1])
            # The longest saves most. The shortest is what is left when the thread is merged.
            for turn, place in dict.fromkeys([*self._lasting[-1:], *self._lasting[:1]]):
                if isinstance(content := messages[turn]["content"], list) and content[place:]:
                    marked.append(content[place])
            for block in (request, *marked[:3]):
                block["cache_control"] = dict(marker)
        return {key: value for key, value in request.items() if value}

    def _system(self, run: list[Message]) -> None:
        for message in run:
            if not (message.stands and self._put_back(message)):
                parts = [p if isinstance(p, Text) else Text(stand_in(p)) for p in message.parts]
                self._system_blocks += self._blocks(message, parts)

    def _put_back(self, message: Message) -> bool:
        own, last = self._own(message), self._items[-1] if self._items else {}
        if message.role == "system":
            follows_user = last.get("role") in ("user", "system") or self._is_paused
            if not own or not (message.stands or follows_user):
                return False
            content = self._content(message, message.parts, own)
            if not content and not message.stands:
                return False
            self._add(sendable(own, NATIVE) | ({"content": content} if content else {}))
            return True
        result = next(iter(message.tool_results), None)
        said = _as_blocks(last["content"]) if last.get("role") == "user" else []
        if (
            not result
            or result.call_id not in self._running
            or block_types({"content": said}) - {"tool_result"}
        ):
            return False
        self._answer(message, result.call_id)
        return True

    def _pause(self) -> None:
        """A turn that the provider paused goes back as it is, for the model to go on with."""
        said = next((item for item in reversed(self._items) if item["role"] != "system"), {})
        if said.get("role") != "user" and not self._is_paused:
            self._add({"role": "user", "content": GO_ON})

    def _user(self, message: Message) -> None:
        if self._is_paused and self._items[-1]["role"] == "assistant":
            self._give_up(self._items[-1])
        if message.lasts and not self._lasting:
            self._mark_lasting()
        self._append("user", self._content(message, message.parts, message.original), message)
        if message.lasts:
            self._mark_lasting()

    def _mark_lasting(self) -> None:
        if self._items and self._items[-1]["role"] == "user":
            self._lasting.append(
                (len(self._items) - 1, len(_as_blocks(self._items[-1]["content"])) - 1)
            )

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        for message in run:
            content = self._content(message, message.parts, message.original)
            self._append("assistant", content, message)
        last = self._items[-1] if self._items else {}
        waits = any(block.get("id") in self._served for block in blocks_in(last))
        self._is_paused = last.get("role") == "assistant" and (waits or _is_paused(run[-1]))

    def _give_up(self, turn: Json) -> None:
        """Only results may follow a server tool's use that is still open, so it is taken out."""
        for place, block in enumerate(blocks_in(turn)):
            if block.get("id") in self._served:
                self._served.remove(block["id"])
                turn["content"][place] = {"type": "text", "text": _GIVEN_UP}

    def _result(self, message: Message) -> None:
        self._answer(message, self._result_id(message.tool_results[0].call_id))

    def _answer(self, message: Message, call_id: str) -> None:
        (result,) = message.tool_results
        raw = self._raw(message, result)
        block = sendable(raw, "content") | {"type": "tool_result", "tool_use_id": call_id}
        block |= self._toolsets.get(call_id, {})
        (self._running.add if raw.get("status") == "running" else self._running.discard)(call_id)
        content = self._content(message, result.content, raw)
        if result.is_error:
            block["is_error"], content = True, content or "(no output)"
        if content or raw.get("content") in ("", []):
            block["content"] = content or raw["content"]
        self._append("user", [block], message)

    def _append(self, role: str, content: str | list[Json], message: Message) -> None:
        self._is_paused &= role != "user"
        if not content:
            if role == "user":
                self._pause()
            return
        # The user's turn may not follow a system turn that says something, so it goes ahead of it.
        later: list[Json] = []
        while role == "user" and self._items and self._items[-1]["role"] == "system":
            if message.format and not self._items[-1].get("content"):
                break
            later.insert(0, self._items.pop())
        if role == "assistant" and all(item["role"] == "system" for item in self._items):
            self._pause()
        if self._items and (last := self._items[-1])["role"] == role:
            last["content"] = _as_blocks(last["content"])
            last["content"] += _as_blocks(safe(content))
        else:
            fields = sendable(self._own(message), *_UNSENDABLE)
            self._add({"role": role, "content": content, **fields})
        self._items += later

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
            if block and self._has_gaps and _caller(block) not in (None, *self._served):
                del block["caller"]  # the code that made the call has been folded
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
        elif block["type"].endswith("_tool_result") and "tool_use_id" in block:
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
            arguments, call_id = arguments_of(part), self._call_id(message, part)
            if raw.get("toolset_name"):
                self._toolsets[call_id] = {"toolset_name": raw["toolset_name"]}
            return sendable(raw if raw.get("type") == "tool_use" else {}) | {
                "type": "tool_use",
                "id": call_id,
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


def _caller(block: Json) -> Any:
    return field_of(block.get("caller"), "tool_id")


def _is_paused(reply: Message) -> bool:
    return (reply.response or {}).get("stop_reason") in ("pause_turn", "compaction")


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


class AnthropicStream(Stream):
    events = (
        *("message_start", "content_block_start", "content_block_delta", "message_delta"),
        "message_stop",
    )

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._blocks: dict[str, Json] = {}

    def feed(self, chunk: Json) -> None:
        kind, index = chunk["type"], str(chunk.get("index"))
        delta = without(optional(chunk, "delta", dict, "chunk"), "type")
        if kind == "message_start":
            self._head = {"stop_reason": None} | optional(chunk, "message", dict, "chunk")
        elif kind == "content_block_start":
            self._blocks[index] = optional(chunk, "content_block", dict, "chunk")
            self.has_output = True
        elif kind == "content_block_delta" and index in self._blocks:
            if "citation" in delta:
                delta["citations"] = [delta.pop("citation")]
            merge(self._blocks[index], delta)
            self.said.append(delta.get("text"))
        elif kind == "message_delta":
            usage = {k: v for k, v in optional(chunk, "usage", dict, "chunk").items() if v}
            self._head |= delta | {"usage": optional(self._head, "usage", dict, "chunk") | usage}
        elif kind == "message_stop":
            self.ended = "role" in self._head

    def response(self) -> Json:
        begun = optional(self._head, "content", list, "chunk.message")
        blocks = (_with_input(merged(block)) for block in self._blocks.values())
        return {**self._head, "content": [*begun, *blocks]}


def _with_input(block: Json) -> Json:
    if text := block.pop("partial_json", ""):
        try:
            block["input"] = json.loads(text)
        except (ValueError, TypeError, RecursionError):
            block["input"] = text  # cut short by the output limit; `dispatch` tells the model
    return block


class Anthropic(Provider):
    name = "anthropic"
    title = "Anthropic"
    writer = AnthropicWriter
    stream = AnthropicStream
    system_key = "system"

    def claims(self, message: Json) -> bool:
        return "role" in message and (
            any(kind in _BLOCKS or kind.endswith("_tool_result") for kind in block_types(message))
            or any("citations" in block for block in blocks_in(message))
            or bool(message.keys() & {"output_config", "clear_at"})
        )

    def parse(self, message: Json, field: str) -> Message:
        read, blocks = read_message(message, self.name, field), blocks_in(message)
        inner = (part for result in read.tool_results for part in result.content)
        sealed = any(isinstance(part, Opaque) and part.kind in _UNMIXED for part in inner)
        sets = message.get("output_config") or block_types(message) & _CHANGE_TOOLS
        answered = (b.get("tool_use_id") for b in blocks if b.get("type") != "tool_result")
        named = {key for key in (*map(_caller, blocks), *answered) if isinstance(key, str)}
        needs = named - {part.key for part in read.parts if isinstance(part, Opaque)}
        stands = bool(sets or loaded_by(read.parts))
        return replace(read, sealed=sealed, stands=stands, needs=tuple(sorted(needs)))

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if (
            "role" in data
            and data.get("type") == "message"
            and data.keys() & {"usage", "stop_reason"}
        ):
            message = {"role": data["role"], "content": data.get("content")}
            return Unpacked({field: message}, without(data, "role", "content"))
        return None

    def usage(self, response: Json) -> Usage:
        usage = response.get("usage")
        read = tokens_at(usage, "cache_read_input_tokens")
        written = tokens_at(usage, "cache_creation_input_tokens")
        total = tokens_at(usage, "input_tokens") + read + written
        for_long = tokens_at(usage, "cache_creation", "ephemeral_1h_input_tokens")
        return Usage(total, tokens_at(usage, "output_tokens"), read, written, for_long)

    def read_as_sent(self, reply: Message) -> bool:
        return not field_of(field_of(reply.response, "context_management"), "applied_edits")

    def goes_on(self, reply: Message) -> bool:
        return _is_paused(reply)

    def claims_tool(self, schema: Json) -> bool:
        is_built_in = re.search(r"_\d{8}$|_toolset$", str(schema.get("type")))
        return "input_schema" in schema or bool(is_built_in)

    def tools(self, functions: list[Json]) -> list[Json]:
        return [
            without(function, "parameters", "strict")
            | {"input_schema": {"type": "object", **function["parameters"]}}
            for function in functions
        ]
