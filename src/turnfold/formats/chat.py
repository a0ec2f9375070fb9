"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

from collections.abc import Sequence
from typing import ClassVar

from turnfold.formats.blocks import OWN_BLOCKS, block_types, read_message
from turnfold.formats.plain import expect, field_of, optional, sendable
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
)

_UNSENDABLE = (
    *("annotations", "function_call", "parsed", "is_error", "images", "tool_calls", "refusal"),
    *("type", "id", "status", "usage", "index", "tool_call_id", NATIVE),
)
_OWN_FIELDS = {"tool_calls", "tool_call_id", "function_call", "reasoning_content", "name"}
_OTHERS_BLOCKS = (OWN_BLOCKS["anthropic"] | OWN_BLOCKS["responses"]) - OWN_BLOCKS["openai"]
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


def _content(message: Message) -> list[Part]:
    return [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]


class ChatStream(Stream):
    keys = ("choices", "usage")

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._message: Json = {}
        self._calls: dict[tuple[str, str], Json] = {}
        self._finish = ""

    def feed(self, chunk: Json) -> None:
        self._head |= {k: v for k, v in chunk.items() if v is not None and k != "choices"}
        for choice in optional(chunk, "choices", list, "chunk"):
            if expect(choice, dict, "chunk.choices").get("index"):
                continue
            delta = optional(choice, "delta", dict, "chunk.choices")
            for call in optional(delta, "tool_calls", list, "chunk.choices.delta"):
                self._call(dict(expect(call, dict, "chunk.choices.delta.tool_calls")))
            merge(self._message, without(delta, "tool_calls"))
            self.said.append(delta.get("content"))
            self.has_output |= any(without(delta, "role").values())
            if choice.get("finish_reason"):
                self.ended, self._finish = True, choice["finish_reason"]
                self.failed |= self._finish == "error"

    def _call(self, call: Json) -> None:
        # Some servers give every call the index 0, or none, and tell them apart by id alone.
        index, call_id = str(call.pop("index", None)), str(call.get("id") or "")
        open_key = next((key for key in reversed(self._calls) if key[0] == index), None)
        if open_key is None or (call_id and open_key[1] and call_id != open_key[1]):
            open_key = (index, call_id)
        merge(self._calls.setdefault(open_key, {}), call)

    def response(self) -> Json:
        message = {"role": "assistant", "content": None} | merged(self._message)
        if self._calls:
            message["tool_calls"] = [merged(call) for call in self._calls.values()]
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        return {**self._head, "object": "chat.completion", "choices": [choice]}


class Chat(Provider):
    name: ClassVar[Format] = "openai"
    title = "OpenAI Chat"
    writer: ClassVar[type[Writer]] = ChatWriter
    stream: ClassVar[type[Stream]] = ChatStream

    def claims(self, message: Json) -> bool:
        if "role" not in message:
            return False
        if message.keys() & _OWN_FIELDS or str(message["role"]).lower() in ("tool", "function"):
            return True
        kinds = block_types(message)
        return bool(kinds & {"image_url", "file", "input_audio"}) and not kinds & _OTHERS_BLOCKS

    def parse(self, message: Json, field: str) -> Message:
        return read_message(message, self.name, field)

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if "role" in data:
            return None
        if "choices" in data:
            choices = expect(data["choices"], list, f"{field}.choices")
            first = dict(expect(next(iter(choices), None), dict, f"{field}.choices[0]"))
            path = f"{field}.choices[0].message"
            message = {"role": "assistant", **expect(first.pop("message", None), dict, path)}
            return Unpacked({path: message}, {**data, "choices": [first, *choices[1:]]})
        if "finish_reason" in data and isinstance(data.get("message"), dict):  # one of the choices
            return Unpacked({f"{field}.message": data["message"]}, without(data, "message"))
        return None

    def usage(self, response: Json) -> Usage:
        usage = response.get("usage") or response
        details = field_of(usage, "prompt_tokens_details")
        return Usage(
            tokens_at(usage, "prompt_tokens"),
            tokens_at(usage, "completion_tokens"),
            tokens_at(details, "cached_tokens")
            or tokens_at(usage, "prompt_cache_hit_tokens"),  # DeepSeek
            tokens_at(details, "cache_write_tokens")
            or tokens_at(usage, "cache_creation_input_tokens"),  # LiteLLM
            tokens_at(details, "cache_creation_token_details", "ephemeral_1h_input_tokens"),
        )

    def read_as_sent(self, reply: Message) -> bool:
        cites = reply.original.get("annotations") or field_of(reply.response, "citations")
        return not cites  # else a search has put its results in the prompt

    def claims_tool(self, schema: Json) -> bool:
        return schema.get("type") in ("function", "custom") and bool(
            schema.keys() & {"function", "custom"}
        )

    def tools(self, functions: list[Json]) -> list[Json]:
        return [{"type": "function", "function": function} for function in functions]
