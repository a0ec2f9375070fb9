"""/v1/messages."""

from typing import Any

from turnfold.conversation.prompt import Prompt
from turnfold.formats.plain import safe
from turnfold.formats.reading import read
from turnfold.messages import Json
from turnfold.server.proxy.route import Route, fields, objects, turns_in, with_system
from turnfold.server.proxy.wire import Event


class Messages(Route):
    format = "anthropic"

    def __init__(self, body: Json, raw: bytes) -> None:
        super().__init__(body, raw)
        self._begun: Json | None = None
        """A last turn that the model is to go on with: a prefill, or a turn that paused."""
        self._started = False
        self._blocks = 0
        self._places: dict[str, int | None] = {}

    @property
    def passes_through(self) -> bool:
        turns = objects(self.body.get("messages")) if b'"compaction"' in self.raw else []
        return any(b.get("type") == "compaction" for t in turns for b in objects(t.get("content")))

    def history(self) -> list[Any]:
        turns, rules = turns_in(self.body.get("messages"), "messages"), self.body.get("system")
        if len(turns) > 1 and fields(turns[-1]).get("role") == "assistant":
            (last,) = read(turns[-1], f"messages[{len(turns) - 1}]", self.format)
            if last.parts and not last.tool_calls:
                *turns, self._begun = turns
        return with_system(rules, turns)

    def request(self, prompt: Prompt) -> Json:
        # Inside a string the closing quote would be escaped, so these are keys and values.
        if b'"cache_control"' in self.raw:
            request = self.body | prompt.to_anthropic(cache="1h" if b'"1h"' in self.raw else "5m")
        else:
            request = self.body | prompt.to_anthropic(cache=None)
            if isinstance(rules := self.body.get("system"), str) and rules:
                request["system"] = safe(rules)
            if len(self.body["messages"]) > 2:  # a single question would only pay for the write
                request["cache_control"] = {"type": "ephemeral"}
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
        if self.rounds:
            merged["usage"] = self.total(last.get("usage"))
        return self._stopping(merged, last)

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

    def is_final(self, event: Event) -> bool:
        return event.data.get("type") == "message_stop"

    def ending(self, last: Json) -> list[Event]:
        usage = {"usage": self.total(last.get("usage"))} if self.rounds else {}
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
