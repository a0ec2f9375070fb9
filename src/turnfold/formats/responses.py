"""OpenAI's Responses API, in which a history is a list of items, and only some are messages."""

from collections.abc import Sequence
from operator import and_
from typing import Any

from turnfold.errors import InvalidMessage
from turnfold.formats.blocks import (
    OWN_BLOCKS,
    ROLES,
    as_text,
    block_types,
    read_arguments,
    read_id,
    read_message,
    read_name,
    read_output,
)
from turnfold.formats.plain import expect, field_of, optional, sendable
from turnfold.formats.provider import Provider, Stream, Unpacked, Usage, tokens_at, without
from turnfold.formats.writer import Writer, joined, stand_in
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

_BLOCKS = OWN_BLOCKS["responses"] - {"refusal"} | {"input_audio", "input_video_reference"}
_SPEAKERS: dict[str, Role] = {
    **dict.fromkeys(("additional_tools", "configuration_update"), "system"),
    **dict.fromkeys(("mcp_approval_response", "agent_message"), "user"),
}
"""Whose an item is, if it has no role and is not the model's."""
_STANDING = (
    *("additional_tools", "configuration_update", "tool_search_output", "mcp_list_tools"),
    "agent_message",
)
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
        self._open: dict[str, str] = {}
        """The same for asynchronous calls, whose output may come at any later point."""
        self._answered: set[str] = set()
        self._keys: set[str] = set()
        self._has_references = False
        """Whether some items are only named, and kept by the provider. They may be calls."""
        self._detached = False
        """Whether this turn lost its reasoning, without which items cannot keep their ids."""

    def _system(self, run: list[Message]) -> None:
        for message in run:
            role = "developer" if message.original.get("role") == "developer" else "system"
            self._add(self._item(message) or self._message(role, message))

    def _put_back(self, message: Message) -> bool:
        if message.role == "system" and (self._own(message) or not message.stands):
            self._system([message])
            return True
        result = next(iter(message.tool_results), None)
        if result and result.call_id in self._open:
            self._output(message, result.call_id, self._open.pop(result.call_id))
        elif result and self._is_intact(message) and (self._has_references or not result.call_id):
            self._add(sendable(self._own(message), *_UNSENDABLE))
        else:
            return False
        return True

    def _add(self, item: Json) -> None:
        """What was asked for by code that has been folded since is sent without saying so."""
        if self._has_gaps and not self._keys.issuperset(_needs(item)):
            if item["type"] in ("program_output", "mcp_approval_response"):
                return
            item = without(item, "caller", "approval_request_id")
        self._keys.add(_key(item))
        self._has_references |= _is_reference(item)
        super()._add(item)

    def _user(self, message: Message) -> None:
        self._detached = False
        self._add(self._item(message) or self._message("user", message))

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        if all(map(self._own, run)):
            self._ids -= self._answered  # its providers use an id again in later turns
            self._answered = set()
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
                if whole and item.get("type") == "compaction":
                    (self._held.append if self._kinds else self._add)(item)
                elif keeps_id:
                    self._add(item)
                elif message.stands or item.get("type") == "tool_search_call":
                    self._add(without(item, "id"))
                else:
                    self._add(_reply(joined(message.parts), {}))
                continue
            content = [p for p in message.parts if not isinstance(p, Reasoning | ToolCall)]
            own = self._own(message) if _is_message(message.original) else {}
            if keeps_id and own and (content or own.get("content") == ""):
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
        call_id = self._call_id(message, call)
        self._kinds[call_id] = kind
        if raw and call.answered_later:
            self._open[call_id] = kind
        item = {**(raw if keeps_id else sendable(raw, "id")), "type": kind, "call_id": call_id}
        if kind in (_FUNCTION, _CUSTOM):
            item |= {"name": call.name, "input" if kind == _CUSTOM else "arguments": call.arguments}
        return item

    def _result(self, message: Message) -> None:
        self._detached = False
        (result,) = message.tool_results
        call_id = self._result_id(result.call_id)
        kind = self._kinds.pop(call_id)
        # An asynchronous call needs no stand-in for the output that it still waits for.
        if message.format or call_id not in self._open:
            self._open.pop(call_id, None)
            self._output(message, call_id, kind)
        while self._held and not self._kinds:
            self._add(self._held.pop(0))

    def _output(self, message: Message, call_id: str, kind: str) -> None:
        (result,) = message.tool_results
        raw = sendable(self._raw(message, result), *_UNSENDABLE)
        raw = raw if raw.get("type") == f"{kind}_output" else {}
        item = {**raw, "type": f"{kind}_output", "call_id": call_id}
        if kind in (_FUNCTION, _CUSTOM):
            item["output"] = self._content(message, result.content, raw.get("output"))
        elif "call_id" not in raw and raw.get("id") == call_id:  # as a local shell's output has it
            del item["call_id"]
        self._answered.add(call_id)
        self._add(item)

    def _is_intact(self, message: Message) -> bool:
        own = self._own(message)
        return bool(own and (message.parts or own.get("content") == "")) and not message.edited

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
        if not own or _is_message(own) or not isinstance(message.parts[0], Opaque | Reasoning):
            return {}
        # Some of a built-in tool's fields are required, though they may be null.
        nulls = {k: None for k in ("result", "outputs", "code") if own.get(k, "") is None}
        return sendable(own, *_UNSENDABLE) | nulls

    def _message(self, role: str, message: Message) -> Json:
        own = self._own(message)
        own = own if _is_message(own) else {}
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
        if not message.keys() >= {"role", "content"}:
            return "type" in message or _is_reference(message)
        is_marked = message.get("type") == "message" or "phase" in message
        return is_marked or bool(block_types(message) & _BLOCKS)

    def check(self, message: Json, field: str) -> None:
        # Any other type passes for a new kind of item. If it has words, they would then go unread.
        content, kind = message.get("content"), message.get("type")
        has_words = isinstance(content, str) or (content and "role" in message)
        if has_words and kind not in (None, "message", *OWN_BLOCKS["anthropic"]):
            cure = "Remove the type, and give a role: system, user, assistant or tool"
            raise InvalidMessage(f"{field}.type", f"is {kind!r:.40}, which no provider has. {cure}")

    def parse(self, message: Json, field: str) -> Message:
        if _is_message(message):
            return read_message(message, self.name, field)
        role, part = _read_item(message, field)
        sealed = message.get("type") not in (f"{_FUNCTION}_output", f"{_CUSTOM}_output")
        stands, needs = message.get("type") in _STANDING, _needs(message)
        return Message(role, (part,), self.name, message, sealed=sealed, stands=stands, needs=needs)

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
    kind = expect(item.get("type") or "item_reference", str, f"{field}.type")
    call_id = read_id(item, "call_id", field)
    if kind == "reasoning":
        found = [*optional(item, "summary", list, field), *optional(item, "content", list, field)]
        texts = (str(block.get("text") or "") for block in found if isinstance(block, dict))
        # The Agents SDK carries Claude's signed thinking in an item that it makes up.
        bound = field_of(item.get("provider_data"), "thinking_blocks") is not None
        return "assistant", Reasoning("\n".join(texts), item, True, bound, needed=not bound)
    if kind in ("function_call", "custom_tool_call"):
        name, later = read_name(item, field), item.get("async") is True
        return "assistant", ToolCall(call_id, name, read_arguments(item), item, later)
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
    if kind in OWN_BLOCKS["anthropic"] | OWN_BLOCKS["responses"] - {"refusal"}:
        raise InvalidMessage(f"{field}.role", f"is missing: a {kind} block belongs in a message")
    speaker = ROLES.get(str(item.get("role"))) or _SPEAKERS.get(kind, "assistant")
    tools = item.get("tools") if kind == "tool_search_output" else None
    loads = tuple(str(field_of(tool, "name")) for tool in tools) if isinstance(tools, list) else ()
    return "user" if speaker == "tool" else speaker, Opaque(kind, item, _key(item), loads)


def _is_message(item: Json) -> bool:
    return item.get("type") in (None, "message") and not _is_reference(item)


def _is_reference(item: Json) -> bool:
    return "id" in item and sendable(without(item, "id")) in ({}, {"type": "item_reference"})


def _key(item: Json) -> str:
    """What later items name this one by, if they can."""
    names = {"program": "call_id", "mcp_approval_request": "id"}
    return str(item.get(names.get(str(item.get("type")), "")) or "")


def _needs(item: Json) -> tuple[str, ...]:
    ends = item.get("call_id") if item.get("type") == "program_output" else None
    keys = (field_of(item.get("caller"), "caller_id"), item.get("approval_request_id"), ends)
    return tuple(key for key in keys if isinstance(key, str))
