"""Gemini's `generateContent`: at Google AI, on Vertex, and behind Gemini CLI's Google login."""

import re

from turnfold.conversation.prompt import Prompt
from turnfold.formats.provider import without
from turnfold.messages import Json
from turnfold.server.proxy.route import PROVIDERS_STATE, Route
from turnfold.server.proxy.wire import Event, fields, objects, text_at

_METHODS = "(generateContent|streamGenerateContent|(?P<count>countTokens))$"
_DECLARED = ("functionDeclarations", "function_declarations")
_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class Gemini(Route):
    format = "gemini"
    label = "/v1beta/models/*:generateContent"
    paths = re.compile(f":{_METHODS}")
    signs = ("x-goog-api-key", "x-goog-api-client")
    adds_version = True
    envelope = "generateContentRequest"
    """The field that may hold the request proper."""

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        super().__init__(path, body, raw)
        asked = self.asked = fields(body.get(self.envelope)) or body
        if asked.get("cachedContent") or asked.get("cached_content"):
            self.obstacle = PROVIDERS_STATE
        self.has_tools = bool(self.tool_names())
        candidates = fields(asked.get("generationConfig")).get("candidateCount")
        self.can_hide_calls = candidates in (None, 1) and not self.only_counts

    @classmethod
    def error(cls, status: int, message: str) -> Json:
        name = _STATUSES.get(status, "FAILED_PRECONDITION" if status < 500 else "UNAVAILABLE")
        return {"error": {"code": status, "message": message, "status": name}}

    def tool_names(self) -> list[str]:
        groups = (tool.get(key) for tool in objects(self.asked.get("tools")) for key in _DECLARED)
        return [text_at(function, "name") for group in groups for function in objects(group)]

    def request(self, prompt: Prompt) -> Json:
        request, written = dict(self.asked), prompt.request(self.format)
        request["contents"] = written["contents"]  # the system prompt is never folded
        if len(objects(written.get("tools"))) > len(objects(request.get("tools"))):
            *tools, ours = written["tools"]
            # Vertex takes functions only in one list.
            lists = [tool[key] for tool in tools for key in _DECLARED if tool.get(key)]
            if lists:
                lists[-1] += ours["functionDeclarations"]
            request["tools"] = tools if lists else [*tools, ours]
        return self.body | {self.envelope: request} if self.envelope in self.body else request

    def _wrapped(self, data: Json, response: Json) -> Json:
        return response

    def as_recorded(self, reply: Json) -> Json | None:
        return self.unwrapped(reply) if self._parts(reply) else None

    def merged(self, last: Json) -> Json:
        parts = [part for reply in (*self.rounds, last) for part in self._parts(reply)]
        return self._showing(last, parts)

    def shown(self, event: Event) -> list[Event]:
        parts = self._parts(event.data)
        event = event.replaced(self._showing(event.data, parts))
        is_blocked = fields(self.unwrapped(event.data).get("promptFeedback")).get("blockReason")
        if self.held or is_blocked or self._candidate(event.data).get("finishReason"):
            self.held.append(event)
            return []
        return [] if parts and all(map(self._is_own, parts)) else [event]

    @property
    def has_ended(self) -> bool:
        return bool(self.held)  # there is no last event: usage may follow the finish

    def between_rounds(self) -> list[Event]:
        """The chunk that finishes a round often has its last words too."""
        owed = []
        for event in self.held:
            if any(any(part.values()) for part in self._parts(event.data)):
                candidate = without(self._candidate(event.data), "finishReason", "finishMessage")
                owed.append(Event.of(self._wrapped(event.data, {"candidates": [candidate]})))
        return owed

    def _showing(self, data: Json, parts: list[Json]) -> Json:
        """A response or a chunk that has these parts, less the proxy's own calls."""
        response, candidate = self.unwrapped(data), self._candidate(data)
        theirs = [part for part in parts if not self._is_own(part)]
        if theirs != self._parts(data):
            content = fields(candidate.get("content")) | {"parts": theirs or [{"text": ""}]}
            response = response | {"candidates": [candidate | {"content": content}]}
        return self._wrapped(data, response | self.usage_in(response, "usageMetadata"))

    def _candidate(self, data: Json) -> Json:
        return next(iter(objects(self.unwrapped(data).get("candidates"))), {})

    def _parts(self, data: Json) -> list[Json]:
        return objects(fields(self._candidate(data).get("content")).get("parts"))

    def _is_own(self, part: Json) -> bool:
        return self.is_own(text_at(part.get("functionCall"), "name"))


class CodeAssist(Gemini):
    """The same requests and responses, each in an envelope."""

    paths = re.compile(f"/v1internal:{_METHODS}")
    envelope = "request"

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        super().__init__(path, body, raw)
        self.session = text_at(self.asked, "session_id")

    def unwrapped(self, data: Json) -> Json:
        return fields(data.get("response")) or data

    def _wrapped(self, data: Json, response: Json) -> Json:
        return data | {"response": response} if data.get("response") else response
