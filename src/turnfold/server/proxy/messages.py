"""Anthropic's Messages, at Anthropic, on Vertex and behind gateways."""

import re
from typing import Any

from turnfold.conversation.prompt import Prompt
from turnfold.formats.plain import safe
from turnfold.formats.reader import read
from turnfold.messages import Json
from turnfold.server.proxy.route import PROVIDERS_STATE, Route, marker_for
from turnfold.server.proxy.wire import Event, fields, objects, text_at

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block, which can change at every request. It passes unrecorded."""
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class Messages(Route):
    format = "anthropic"
    label = "/v1/messages"
    paths = re.compile(
        "(?P<count>/v1/messages/count_tokens|/anthropic/models/count-tokens:rawPredict)$"
        "|(/v1/messages|/anthropic/models/[^/]+:(rawPredict|streamRawPredict))$"
    )
    signs = ("anthropic-version",)
    adds_version = True
    endings = ("message_stop",)

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        super().__init__(path, body, raw)
        rules = objects(body.get("system"))
        self._billing = [b for b in rules[:1] if text_at(b, "text").startswith(_BILLING)]
        self.asked = body | {"system": rules[1:]} if self._billing else body
        self.person = text_at(body.get("metadata"), "user_id")
        self.obstacle = PROVIDERS_STATE if body.get("thread") else ""
        self._begun: Json | None = None
        """A last turn that the model is to go on with: a prefill, or a turn that paused."""
        self._started = False
        self._blocks = 0
        self._places: dict[str, int | None] = {}

    @classmethod
    def error(cls, status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "invalid_request_error") if status < 500 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def history(self) -> list[Any]:
        history, turns = super().history(), self.body["messages"]
        if len(turns) > 1 and fields(turns[-1]).get("role") == "assistant":
            (last,) = read(turns[-1], f"messages[{len(turns) - 1}]", self.format)
            if last.parts and not last.tool_calls:
                self._begun = history.pop()
        return history

    def request(self, prompt: Prompt) -> Json:
        lifetime = self.lifetime
        written = prompt.request(self.format, cache=lifetime)
        request = self.body | written
        if not lifetime:
            if isinstance(rules := self.body.get("system"), str) and rules:
                request["system"] = safe(rules)
            if len(self.body["messages"]) > 2:  # a single question would only pay for the write
                request["cache_control"] = marker_for("5m")
        elif self.fixed_lifetime == "1h":
            for block in (*objects(written.get("tools")), *objects(written.get("system"))):
                if "cache_control" in block:
                    block["cache_control"] = marker_for("1h")
        if self._billing:
            request["system"] = self._billing + objects(written.get("system"))
        if self._begun and not self.rounds:
            request["messages"].append(safe(self._begun))
        return request

    def as_recorded(self, reply: Json) -> Json | None:
        if reply.get("role") != "assistant" or not isinstance(reply.get("content"), list):
            return None
        begun = self._begun["content"] if self._begun and not self.rounds else []
        begun = [{"type": "text", "text": begun}] if isinstance(begun, str) else begun
        return {"type": "message", "usage": None} | reply | {"content": begun + reply["content"]}

    def merged(self, last: Json) -> Json:
        blocks = (block for reply in (*self.rounds, last) for block in objects(reply["content"]))
        merged = last | {"content": [block for block in blocks if not self._is_own(block)]}
        return self._stopping(merged | self.usage_in(last), last)

    def begin_round(self) -> None:
        super().begin_round()
        self._places = {}

    def shown(self, event: Event) -> list[Event]:
        kind, index = event.data.get("type"), str(event.data.get("index"))
        if kind == "message_start":
            again, self._started = self._started, True
            return [] if again else [event]
        if kind in ("message_delta", "message_stop"):
            self.held.append(event)
            return []
        if kind == "content_block_start":
            own = self._is_own(fields(event.data.get("content_block")))
            self._places[index] = None if own else self._blocks
            self._blocks += not own
        if index not in self._places:
            return [event]
        return [] if self._places[index] is None else [event.changed(index=self._places[index])]

    def ending(self, last: Json) -> list[Event]:
        usage = self.usage_in(last)
        return [
            event.changed(delta=self._stopping(fields(event.data["delta"]), last), **usage)
            if "delta" in event.data
            else event
            for event in self.held
        ]

    def error_event(self, body: Json) -> Event:
        return Event.of({**body, "type": "error"}, b"error")

    def _stopping(self, data: Json, last: Json) -> Json:
        """`data` with a stop reason that does not ask the client to run calls it never saw."""
        calls = [block for block in objects(last["content"]) if block.get("type") == "tool_use"]
        if data.get("stop_reason") == "tool_use" and calls and all(map(self._is_own, calls)):
            return data | {"stop_reason": "end_turn"}
        return data

    def _is_own(self, block: Json) -> bool:
        return block.get("type") == "tool_use" and self.is_own(block.get("name"))
