"""Writing OpenAI Responses requests."""

from collections.abc import Sequence
from operator import and_

from turnfold.formats.plain import sendable
from turnfold.formats.writing import Writer, joined, stand_in
from turnfold.messages import Json, Media, Message, Opaque, Part, Reasoning, Text, ToolCall

_UNSENDABLE = ("parsed", "parsed_arguments", "created_by", "is_error")
_FUNCTION, _CUSTOM = "function_call", "custom_tool_call"


class ResponsesWriter(Writer):
    format = "responses"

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
