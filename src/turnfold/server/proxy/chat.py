"""OpenAI's Chat Completions, which gateways and local servers speak too."""

import re
from typing import Any

from turnfold.conversation.prompt import Prompt
from turnfold.formats.provider import without
from turnfold.messages import Json
from turnfold.server.proxy.route import Lifetime, Route, is_system, marker_for, without_blank_system
from turnfold.server.proxy.wire import Event, fields, objects

_TEXTS = ("content", "reasoning_content", "reasoning")
_BETWEEN = "\n\n"


class Chat(Route):
    format = "openai"
    label = "/v1/chat/completions"
    paths = re.compile("/chat/completions$")
    most_tools = 128

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        super().__init__(path, body, raw)
        self._choices = n if type(n := body.get("n")) is int and n > 1 else 1
        self.can_hide_calls = self._choices == 1
        self.obstacle = "it has the old functions field" if body.get("functions") else ""
        self._id: Any = None
        self._said: set[str] = set()
        self._places: dict[str, int] = {}
        self._calls: dict[str, tuple[Any, bool]] = {}
        """For each index of this round: the id of the call there, and whether it is our own."""
        self._finished = 0
        self._said_before: set[str] = set()

    @property
    def _asks_usage(self) -> bool:
        """A stream reports usage only on request. If the client does not ask, the proxy does."""
        asked = fields(self.body.get("stream_options")).get("include_usage")
        return self.may_ask_usage and self.body.get("stream") is True and not asked

    def request(self, prompt: Prompt) -> Json:
        request = with_implicit_caching(self.body) | prompt.request(self.format)
        turns = request["messages"] = without_blank_system(request["messages"])
        # Behind a gateway, Claude caches only up to a marker. A top-level one passes as it is.
        if (lifetime := self.lifetime) and not self.body.get("cache_control"):
            rules = next((at for at, turn in enumerate(turns) if not is_system(turn)), len(turns))
            _mark(turns[:rules], self.fixed_lifetime if lifetime == "5m" else lifetime)
            _mark(turns[rules:], lifetime)
        if self._asks_usage:
            options = fields(self.body.get("stream_options"))
            request["stream_options"] = options | {"include_usage": True}
        return request

    def as_recorded(self, reply: Json) -> Json | None:
        choice = next(iter(objects(reply.get("choices"))), {})
        return reply if choice and choice.get("finish_reason") != "error" else None

    def merged(self, last: Json) -> Json:
        choice, *others = last["choices"]
        message = dict(choice["message"])
        calls = objects(message.get("tool_calls"))
        theirs = [call for call in calls if not self._is_own(call)]
        if theirs != calls:
            message["tool_calls"] = theirs
            if not theirs:
                del message["tool_calls"]
                message["content"] = message.get("content") or ""
                choice = _without_calls(choice)
        for key in _TEXTS if self.rounds else ():
            texts = (reply["choices"][0]["message"].get(key) for reply in (*self.rounds, last))
            if joined := _BETWEEN.join(text for text in texts if text and isinstance(text, str)):
                message[key] = joined
        return last | {"choices": [choice | {"message": message}, *others]} | self.usage_in(last)

    def begin_round(self) -> None:
        super().begin_round()
        self._calls, self._finished, self._said_before = {}, 0, set(self._said)

    def shown(self, event: Event) -> list[Event]:
        choices = objects(event.data.get("choices"))
        if self._asks_usage and "usage" in event.data:
            if event.data["usage"] and not choices:
                return []
            event = event.replaced(without(event.data, "usage"))
        self._finished += sum(bool(choice.get("finish_reason")) for choice in choices)
        if choices:
            self._id = self._id or event.data.get("id")
            event = event.changed(choices=[self._choice(choice) for choice in choices])
        if self.rounds and "id" in event.data:
            event = event.changed(id=self._id, **self.usage_in(event.data))
        if self._finished >= self._choices or event.is_done:
            self.held.append(event)
            return []
        changed = objects(event.data.get("choices"))
        return [] if changed != choices and not any(map(_says_something, changed)) else [event]

    def ending(self, last: Json) -> list[Event]:
        if self._places or not self._calls:
            return self.held
        return [
            event.changed(choices=list(map(_without_calls, objects(event.data["choices"]))))
            if event.data.get("choices")
            else event
            for event in self.held
        ]

    def between_rounds(self) -> list[Event]:
        # Some servers put the last words in the chunk that finishes.
        return [
            Event.of(without(event.data, "usage") | {"choices": [choice | {"finish_reason": None}]})
            for event in self.held
            for choice in objects(event.data.get("choices"))
            if _says_something(choice)
        ]

    def _choice(self, choice: Json) -> Json:
        delta = dict(fields(choice.get("delta")))
        if not delta or not self.own:
            return choice
        if calls := objects(delta.get("tool_calls")):
            delta["tool_calls"] = [shown for call in calls if (shown := self._call(call))]
            if not delta["tool_calls"]:
                del delta["tool_calls"]
        if self.rounds:
            delta.pop("role", None)  # clients join it to the one that they have
        for key in _TEXTS:
            if delta.get(key) and isinstance(delta[key], str):
                if key in self._said_before:
                    delta[key] = _BETWEEN + delta[key]
                self._said_before.discard(key)
                self._said.add(key)
        return choice | {"delta": delta}

    def _call(self, call: Json) -> Json | None:
        index, call_id = str(call.get("index")), call.get("id")
        known, own = self._calls.get(index, (None, False))
        # Some servers give every call the same index, and tell them apart by id alone.
        if index not in self._calls or (call_id and known and call_id != known):
            own = self._is_own(call)
        self._calls[index] = call_id or known, own
        if own:
            return None
        place = self._places.setdefault(index, len(self._places))
        follows_own = any(hidden for _, hidden in self._calls.values())
        return call | {"index": place} if follows_own and "index" in call else call

    def _is_own(self, call: Json) -> bool:
        return self.is_own(fields(call.get("function")).get("name"))


def _mark(turns: list[Json], lifetime: Lifetime) -> None:
    """Put a cache marker on the last text of these messages."""
    for turn in reversed(turns):
        said = turn.get("content")
        blocks = objects([{"type": "text", "text": said}] if isinstance(said, str) else said)
        if texts := [block for block in blocks if block.get("text")]:
            texts[-1]["cache_control"] = marker_for(lifetime)
            turn["content"] = blocks
            return


def with_implicit_caching(body: Json) -> Json:
    """OpenAI's explicit breakpoints do not survive a fold, and without them nothing is cached."""
    options = fields(body.get("prompt_cache_options"))
    if options.get("mode") != "explicit":
        return body
    return body | {"prompt_cache_options": options | {"mode": "implicit"}}


def _says_something(choice: Json) -> bool:
    return any(fields(choice.get("delta")).values())


def _without_calls(choice: Json) -> Json:
    asks = choice.get("finish_reason") == "tool_calls"
    return choice | {"finish_reason": "stop"} if asks else choice
