"""OpenAI's Responses API, in which a history is a list of items, and only some are messages."""

from collections.abc import Sequence
from operator import and_
from typing import Any

from turnfold.errors import InvalidMessage
from turnfold.formats.blocks import (
    OWN_BLOCKS,
    as_text,
    block_types,
    read_arguments,
    read_id,
    read_message,
    read_name,
    read_output,
)
from turnfold.formats.plain import expect, optional, sendable
from turnfold.formats.provider import Provider, Stream, Unpacked, Usage, tokens_at, without
from turnfold.formats.writing import Writer, joined, stand_in
from turnfold.messages import (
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

_BLOCKS = OWN_BLOCKS["responses"] - {"refusal"}
_USER_ITEMS = ("mcp_approval_response", "additional_tools", "configuration_update")
_UNSENDABLE = ("parsed", "parsed_arguments", "created_by", "is_error")
_FUNCTION, _CUSTOM = "function_call", "custom_tool_call"


class ResponsesWriter(Writer):
    format = "responses"
    key = "input"

    def __init__(self, *, markers: bool = False) -> None:
        super().__init__(markers=markers)
        self._item_ids: set[str] = set()
        self._kinds: dict[str, str] = {}
        """The type of each call that waits for its output."""
        self._held: list[Json] = []
        """Compactions, which may not come between a call and its output."""
        self._detached = False
        """Whether this turn lost its reasoning, without which items cannot keep their ids."""

    def _system(self, run: list[Message]) -> None:
        for message in run:
            developer = message.original.get("role") == "developer"
            self._add(self._message("developer" if developer else "system", message))

    def _user(self, message: Message) -> None:
        self._detached = False
        self._add(self._item(message) or self._message("user", message))

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        answers = {
            result.call_id: self._raw(message, result).get("type")
            for message in following
            for result in message.tool_results
            if self._is_intact(message)
        }
        intact = [self._is_new(m) and self._is_intact(m) for m in run]
        intact = [so and self._is_answered(m, answers) for so, m in zip(intact, run, strict=True)]
        thinks = [bool(self._own(m)) and isinstance(next(iter(m.parts), 0), Reasoning) for m in run]
        leads_nowhere = (m.original.get("type") == "compaction" for m in run[1:])
        is_cut_off = any(map(and_, thinks, [*leads_nowhere, True]))
        if is_cut_off or (any(thinks) and not all(intact)):
            self._detached = True
        for message, whole, thought in zip(run, intact, thinks, strict=True):
            if thought and self._detached:
                continue
            keeps_id = whole and not self._detached
            if item := self._item(message):
                if whole and item["type"] == "compaction":
                    (self._held.append if self._kinds else self._add)(item)
                elif keeps_id:
                    self._add(item)
                else:
                    self._add(_reply(joined(message.parts), {}))
                continue
            content = [p for p in message.parts if not isinstance(p, Reasoning | ToolCall)]
            own = self._own(message) if "role" in message.original else {}
            if keeps_id and own and content:
                self._add(self._message("assistant", message))
            elif text := joined(content):
                fields = sendable(own, "id", "status", *_UNSENDABLE)
                self._add(_reply(text, fields))
            for call in message.tool_calls:
                self._add(self._call(message, call, keeps_id))

    def _call(self, message: Message, call: ToolCall, keeps_id: bool) -> Json:
        raw = sendable(self._raw(message, call), *_UNSENDABLE)
        kind = raw.get("type", _FUNCTION)
        if kind not in (_FUNCTION, _CUSTOM) and not keeps_id:
            raw, kind = {}, _FUNCTION
        call_id = self._call_id(call.id)
        self._kinds[call_id] = kind
        item = {**(raw if keeps_id else sendable(raw, "id")), "type": kind, "call_id": call_id}
        if kind in (_FUNCTION, _CUSTOM):
            item |= {"name": call.name, "input" if kind == _CUSTOM else "arguments": call.arguments}
        return item

    def _result(self, message: Message) -> None:
        self._detached = False
        (result,) = message.tool_results
        call_id = self._result_id(result.call_id)
        kind = self._kinds.pop(call_id)
        raw = sendable(self._raw(message, result), *_UNSENDABLE)
        raw = raw if raw.get("type") == f"{kind}_output" else {}
        item = {**raw, "type": f"{kind}_output", "call_id": call_id}
        if kind in (_FUNCTION, _CUSTOM):
            item["output"] = self._content(message, result.content, raw.get("output"))
        self._add(item)
        while self._held and not self._kinds:
            self._add(self._held.pop(0))

    def _is_intact(self, message: Message) -> bool:
        return bool(self._own(message) and message.parts) and not message.edited

    def _is_new(self, message: Message) -> bool:
        """Notes the item's id, which a request may hold only once."""
        item_id = str(message.original.get("id") or "")
        is_new = not item_id or item_id not in self._item_ids
        self._item_ids.add(item_id)
        return is_new

    def _is_answered(self, message: Message, answers: dict[str, str | None]) -> bool:
        """A built-in tool's call stands only with its own kind of output, which we cannot write."""
        kind = message.original.get("type")
        return kind in (_FUNCTION, _CUSTOM) or all(
            answers.get(call.id) == f"{kind}_output" for call in message.tool_calls
        )

    def _item(self, message: Message) -> Json:
        """The message as it came, if it is an item of the provider's own."""
        own = self._own(message)
        if own and "role" not in own and isinstance(message.parts[0], Opaque | Reasoning):
            return sendable(own, *_UNSENDABLE)
        return {}

    def _message(self, role: str, message: Message) -> Json:
        own = self._own(message)
        own = own if "role" in own else {}
        content = self._content(message, message.parts, own.get("content"))
        return {**sendable(own, *_UNSENDABLE), "role": role, "content": content}

    def _content(self, message: Message, parts: Sequence[Part], came: object) -> str | list[Json]:
        if message.role == "assistant" and not all(part.raw for part in parts):
            return joined([part for part in parts if not isinstance(part, Reasoning | ToolCall)])
        blocks = [self._block(message, part) for part in parts]
        as_list = isinstance(came, list) and any(part.raw for part in parts)
        return (
            blocks if as_list or any(b["type"] != "input_text" for b in blocks) else joined(parts)
        )

    def _block(self, message: Message, part: Part) -> Json:
        if raw := sendable(self._raw(message, part), *_UNSENDABLE):
            return {**raw, "text": part.text} if isinstance(part, Text) and "text" in raw else raw
        if isinstance(part, Media) and part.url and message.role != "system":
            if part.kind == "image":
                return {"type": "input_image", "image_url": part.url, "detail": "auto"}
            if not part.url.startswith("data:"):
                return {"type": "input_file", "file_url": part.url}
            if part.url.startswith("data:application/pdf"):
                name = part.name or "document.pdf"
                return {"type": "input_file", "filename": name, "file_data": part.url}
        return {"type": "input_text", "text": stand_in(part)}


def _reply(text: str, fields: Json) -> Json:
    """OpenAI can do without the type, but llama.cpp cannot."""
    return {**fields, "type": "message", "role": "assistant", "content": text}


class ResponsesStream(Stream):
    events = ("response.",)

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._items: list[Json] = []

    def feed(self, chunk: Json) -> None:
        self.has_output |= "item" in chunk or "delta" in chunk
        self.failed |= chunk["type"] == "response.failed"
        if chunk["type"] == "response.output_text.delta":
            self.said.append(chunk.get("delta"))
        elif chunk["type"] == "response.output_item.done":
            self._items.append(optional(chunk, "item", dict, "chunk"))
        elif chunk["type"] in ("response.completed", "response.incomplete"):
            self.ended, self._head = True, optional(chunk, "response", dict, "chunk")

    def response(self) -> Json:
        return {**self._head, "output": self._head.get("output") or self._items}


class Responses(Provider):
    name = "responses"
    title = "OpenAI Responses"
    writer = ResponsesWriter
    stream = ResponsesStream
    system_key = "instructions"

    def claims(self, message: Json) -> bool:
        if "role" not in message:
            return "type" in message
        is_marked = message.get("type") == "message" or "phase" in message
        return is_marked or bool(block_types(message) & _BLOCKS)

    def parse(self, message: Json, field: str) -> Message:
        if message.get("type") in (None, "message"):
            return read_message(message, self.name, field)
        role, part = _read_item(message, field)
        sealed = message["type"] not in (f"{_FUNCTION}_output", f"{_CUSTOM}_output")
        return Message(role, (part,), self.name, message, sealed=sealed)

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if data.keys() & {"role", "type"} or not isinstance(data.get("output"), list):
            return None
        paths = {f"{field}.output[{i}]": item for i, item in enumerate(data["output"])}
        items = {path: expect(item, dict, path) for path, item in paths.items()}
        # The request's tools and instructions are echoed in every response, and already recorded.
        return Unpacked(items, without(data, "output", "tools", "instructions"))

    def usage(self, response: Json) -> Usage:
        usage = response.get("usage")
        return Usage(
            tokens_at(usage, "input_tokens"),
            tokens_at(usage, "output_tokens"),
            tokens_at(usage, "input_tokens_details", "cached_tokens"),
            tokens_at(usage, "input_tokens_details", "cache_write_tokens"),
        )

    def goes_on(self, reply: Message) -> bool:
        return all(isinstance(part, Reasoning | Opaque) for part in reply.parts)

    def claims_tool(self, schema: Json) -> bool:
        return bool(schema.get("type")) and not schema.keys() & {"function", "custom"}

    def tools(self, functions: list[Json]) -> list[Json]:
        return [{"type": "function", "strict": False, **function} for function in functions]


def _read_item(item: Json, field: str) -> tuple[Role, Part]:
    """An item that is not a message."""
    kind = expect(item["type"], str, f"{field}.type")
    call_id = read_id(item, "call_id", field)
    if kind == "reasoning":
        found = [*optional(item, "summary", list, field), *optional(item, "content", list, field)]
        texts = (str(block.get("text") or "") for block in found if isinstance(block, dict))
        return "assistant", Reasoning("\n".join(texts), item, signed=True, needed=True)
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
    if kind in OWN_BLOCKS["anthropic"] | _BLOCKS:
        raise InvalidMessage(f"{field}.role", f"is missing: a {kind} block belongs in a message")
    # Any other type passes for a new kind of item. If it has words, they would then go unread.
    if isinstance(item.get("content"), str) or (item.get("content") and item.get("role")):
        cure = "Remove the type, and give a role: system, user, assistant or tool"
        raise InvalidMessage(f"{field}.type", f"is {kind!r:.40}, which no provider has. {cure}")
    return ("user" if kind in _USER_ITEMS else "assistant"), Opaque(kind, item)
