"""OpenAI's Responses."""

import re
from collections.abc import Callable
from typing import Any

from turnfold.conversation.prompt import Prompt
from turnfold.formats.provider import without
from turnfold.messages import Json, Message, text_of
from turnfold.server.proxy.chat import with_implicit_caching
from turnfold.server.proxy.route import PROVIDERS_STATE, Route, without_blank_system
from turnfold.server.proxy.wire import Event, fields, objects

_STATE_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
_OPENINGS = ("response.created", "response.queued", "response.in_progress")


class Responses(Route):
    format = "responses"
    label = "/v1/responses"
    paths = re.compile("/responses(/compact|(?P<count>/input_tokens))?$")
    endings = ("response.completed", "response.incomplete")

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        super().__init__(path, body, raw)
        if isinstance(body.get("input"), str):
            self.asked = body | {"input": [{"role": "user", "content": body["input"]}]}
        self._input = objects(self.asked.get("input"))
        if any(map(body.get, _STATE_FIELDS)) or any(map(_is_reference, self._input)):
            self.obstacle = PROVIDERS_STATE
        self.has_tools |= any(item.get("tools") for item in self._input)  # as Codex sends them
        self.can_hide_calls = not path.endswith("/compact")
        self._id: Any = None
        self._opened: set[str] = set()
        self._sequence: int | None = None
        self._items = self._streams = 0
        self._places: dict[str, int] = {}
        self._hidden: set[str] = set()
        """The indexes and the ids of this round's own calls."""

    def request(self, prompt: Prompt) -> Json:
        request = with_implicit_caching(self.body) | prompt.request(self.format)
        items = request["input"]
        items = items[1:] if self.body.get("instructions") else without_blank_system(items)
        return request | {"input": _detached(self.orphans, items) if self.orphans else items}

    def orphan_in(self, error: str) -> str | None:
        named = re.search(r"\brs_\w+", error) if "follow" in error else None
        return named[0] if named else None

    def as_recorded(self, reply: Json) -> Json | None:
        whole = reply.get("status") in (None, "completed", "incomplete")
        if not self.can_hide_calls:  # what /compact gives comes back as the next request's history
            return None
        return reply if whole and isinstance(reply.get("output"), list) else None

    def merged(self, last: Json) -> Json:
        items = (item for reply in (*self.rounds, last) for item in objects(reply.get("output")))
        merged = self._as_asked(last) | {"output": [i for i in items if not self._is_own(i)]}
        return merged | self.usage_in(last)

    def sequel(self, last: Json, answers: list[Message]) -> tuple[str, Json] | None:
        shown, results = self._as_asked(last).get("id"), (m.tool_results[0] for m in answers)
        if shown == last.get("id") and not answers:
            return None
        outputs = [
            {"type": "function_call_output", "call_id": result.call_id, "output": text_of(result)}
            for result in results
        ]
        return str(shown), {"previous_response_id": last.get("id"), "input": outputs}

    def resumed(self, sequel_of: Callable[[str], Json | None]) -> Json | None:
        if not (sequel := sequel_of(str(self.body.get("previous_response_id")))):
            return None
        return self.body | sequel | {"input": sequel["input"] + self._input}

    def begin_round(self) -> None:
        super().begin_round()
        self._places, self._hidden, self._streams = {}, set(), self._streams + 1

    def shown(self, event: Event) -> list[Event]:
        data, kind = event.data, str(event.data.get("type"))
        if self.is_final(event):
            self.held.append(event)
            return []
        if kind in self._opened:
            return []
        if kind in _OPENINGS:
            self._opened.add(kind)
            self._id = self._id or fields(data.get("response")).get("id")
        if "response" in data:
            event = event.changed(response=self._as_asked(fields(data["response"])))
        item, index = fields(data.get("item")), data.get("output_index")
        # llama.cpp numbers no item, and names each by its id.
        name = str(item.get("id") or data.get("item_id") if index is None else index)
        if self._is_own(item):
            self._hidden.add(name)
        if name in self._hidden and (item or index is not None or "item_id" in data):
            return []
        if index is not None:
            if name not in self._places:
                self._places[name], self._items = self._items, self._items + 1
            event = event.changed(output_index=self._places[name])
        return [self._numbered(event)]

    def ending(self, last: Json) -> list[Event]:
        return [self._numbered(event.changed(response=self.merged(last))) for event in self.held]

    def error_event(self, body: Json) -> Event:
        # The documented event is flat, and the SDKs raise only for one that has `error`.
        error = fields(body.get("error"))
        flat = {key: error.get(key) for key in ("code", "message", "param")}
        data = {"type": "error", **flat, "error": error, "sequence_number": 0}
        return self._numbered(Event.of(data, b"error"))

    def _numbered(self, event: Event) -> Event:
        if type(number := event.data.get("sequence_number")) is not int:
            return event
        self._sequence = number if self._sequence is None else self._sequence + 1
        return event.changed(sequence_number=self._sequence)

    def _as_asked(self, response: Json) -> Json:
        """With the id that the stream began with, and echoing only the client's tools."""
        response = response | {"id": self._id} if self._id and self._streams > 1 else response
        if not (tools := objects(response.get("tools"))):
            return response
        return response | {"tools": [tool for tool in tools if not self.is_own(tool.get("name"))]}

    def _is_own(self, item: Json) -> bool:
        return item.get("type") == "function_call" and self.is_own(item.get("name"))


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _detached(orphans: frozenset[str], items: list[Json]) -> list[Json]:
    """Without that reasoning, and without the ids that tie what follows to it."""
    kept, detached = [], False
    for item in items:
        kind = item.get("type")
        if kind == "reasoning":
            detached = str(item.get("id")) in orphans
            if detached:
                continue
        elif detached and kind in ("message", "function_call", "custom_tool_call"):
            item = without(item, "id")
        kept.append(item)
    return kept
