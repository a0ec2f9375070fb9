"""Putting a streamed reply back together, for any provider."""

import json
from typing import Any

from turnfold.formats.plain import expect, field_of, optional, plain
from turnfold.messages import Json

_WHOLE = ("id", "role", "type", "name", "format")
"""Fields that some servers repeat in every chunk, and that must not be joined."""


class Assembler:
    """Feed it a stream's chunks. `response` is None until the reply is whole."""

    def __init__(self) -> None:
        self._head: Json = {}
        self._message: Json = {}
        self._blocks: dict[Any, Json] = {}
        self._ending: Json = {}
        self._kind = ""
        self._failed = self._item_began = False

    def feed(self, chunk: Any) -> None:
        kind = field_of(chunk, "type")
        if isinstance(kind, str) and not (kind in _EVENTS or kind.startswith("response.")):
            return  # pings, and the SDKs' own convenience events, which repeat the raw ones
        if kind == "chunk":
            chunk = field_of(chunk, "chunk")
        data = expect(plain(_without_snapshots(chunk), "chunk"), dict, "chunk")
        if kind in ("error", "response.failed") or data.get("error"):
            self._failed = True
        elif isinstance(kind, str) and kind.startswith("response."):
            self._responses(kind, data)
        elif kind in _EVENTS and kind != "chunk":
            self._anthropic(str(kind), data)
        elif "choices" in data or "usage" in data:
            self._chat(data)
        elif "message" in data:
            self._ollama(data)

    @property
    def has_output(self) -> bool:
        """Whether any of the reply has come, and not only the events that announce it."""
        said = (value for key, value in self._message.items() if key != "role")
        return self._item_began or bool(self._blocks) or any(map(_is_filled, said))

    @property
    def response(self) -> Json | None:
        """The whole response, as if it had not been streamed."""
        if self._failed or not self._kind:
            return None
        blocks = [_done(block) for block in self._blocks.values()]
        if self._kind == "responses":
            return {**self._head, "output": self._head.get("output") or blocks}
        if self._kind == "anthropic":
            begun = optional(self._head, "content", list, "chunk.message")
            return {**self._head, "content": [*begun, *map(_with_input, blocks)]}
        message = {"role": "assistant", "content": None} | _done(self._message)
        message |= {"tool_calls": blocks} if blocks else {}
        if self._kind == "ollama":
            return {**self._head, "message": message}
        choice = {"index": 0, "message": message, **self._ending}
        return {**self._head, "object": "chat.completion", "choices": [choice]}

    def _chat(self, data: Json) -> None:
        self._head |= {k: v for k, v in data.items() if v is not None and k != "choices"}
        for choice in optional(data, "choices", list, "chunk"):
            if expect(choice, dict, "chunk.choices").get("index"):
                continue
            delta = optional(choice, "delta", dict, "chunk.choices")
            for call in optional(delta, "tool_calls", list, "chunk.choices.delta"):
                self._chat_call(dict(expect(call, dict, "chunk.choices.delta.tool_calls")))
            _merge(self._message, {k: v for k, v in delta.items() if k != "tool_calls"})
            if choice.get("finish_reason"):
                self._kind, self._ending = "openai", {"finish_reason": choice["finish_reason"]}
                self._failed = self._failed or choice["finish_reason"] == "error"

    def _chat_call(self, call: Json) -> None:
        # Some servers give every call the index 0, or none, and tell them apart by id alone.
        index, call_id = str(call.pop("index", None)), str(call.get("id") or "")
        open_key = next((key for key in reversed(self._blocks) if key[0] == index), None)
        if open_key is None or (call_id and open_key[1] and call_id != open_key[1]):
            open_key = (index, call_id)
        _merge(self._blocks.setdefault(open_key, {}), call)

    def _ollama(self, data: Json) -> None:
        message = dict(optional(data, "message", dict, "chunk"))
        for call in optional(message, "tool_calls", list, "chunk.message"):
            self._blocks[len(self._blocks)] = expect(call, dict, "chunk.message.tool_calls")
        _merge(self._message, {k: v for k, v in message.items() if k != "tool_calls"})
        if data.get("done"):
            self._kind, self._head = "ollama", data

    def _responses(self, kind: str, data: Json) -> None:
        self._item_began = self._item_began or "item" in data or "delta" in data
        if kind == "response.output_item.done":
            self._blocks[len(self._blocks)] = optional(data, "item", dict, "chunk")
        elif kind in ("response.completed", "response.incomplete"):
            self._kind, self._head = "responses", optional(data, "response", dict, "chunk")

    def _anthropic(self, kind: str, data: Json) -> None:
        index, delta = str(data.get("index")), dict(optional(data, "delta", dict, "chunk"))
        if kind == "message_start":
            self._head = {"stop_reason": None} | optional(data, "message", dict, "chunk")
        elif kind == "content_block_start":
            self._blocks[index] = optional(data, "content_block", dict, "chunk")
        elif kind == "content_block_delta" and index in self._blocks:
            delta.pop("type", None)
            if "citation" in delta:
                delta["citations"] = [delta.pop("citation")]
            _merge(self._blocks[index], delta)
        elif kind == "message_delta":
            usage = {k: v for k, v in optional(data, "usage", dict, "chunk").items() if v}
            self._head |= delta | {"usage": optional(self._head, "usage", dict, "chunk") | usage}
        elif kind == "message_stop" and "role" in self._head:
            self._kind = "anthropic"


_EVENTS = (
    *("message_start", "content_block_start", "content_block_delta", "message_delta"),
    *("message_stop", "error", "chunk"),
)


class _Growing(list[str]):
    """Text that arrives in pieces, joined once at the end."""


def _is_filled(value: Any) -> bool:
    return any(value) if isinstance(value, _Growing) else bool(value)


def _without_snapshots(chunk: Any) -> Any:
    """OpenAI's helper events carry all the text so far, which would make copying quadratic."""
    if hasattr(chunk, "snapshot") and hasattr(chunk, "type"):
        return {"type": chunk.type}
    return chunk


def _merge(into: Json, delta: Json) -> None:
    for key, value in delta.items():
        have = into.get(key)
        if value is None or (key in _WHOLE and have):
            continue
        if isinstance(value, str) and key not in _WHOLE:
            if not isinstance(have, _Growing):
                have = into[key] = _Growing([have] if isinstance(have, str) else [])
            have.append(value)
        elif isinstance(value, dict):
            into[key] = have if isinstance(have, dict) else {}
            _merge(into[key], value)
        elif isinstance(value, list) and type(have) is list:
            have.extend(value)
        else:
            into[key] = value


def _done(value: Any) -> Any:
    if isinstance(value, _Growing):
        return "".join(value)
    return {key: _done(item) for key, item in value.items()} if isinstance(value, dict) else value


def _with_input(block: Json) -> Json:
    if text := block.pop("partial_json", ""):
        try:
            block["input"] = json.loads(text)
        except (ValueError, TypeError, RecursionError):
            block["input"] = text  # cut short by the output limit; `dispatch` tells the model
    return block
