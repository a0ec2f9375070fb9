"""What the folded routes share. A round is one upstream reply; a client sees them all as one."""

import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

from turnfold.conversation.prompt import Prompt
from turnfold.errors import InvalidMessage
from turnfold.formats.plain import expect
from turnfold.formats.registry import provider
from turnfold.messages import Format, Json, Message
from turnfold.server.proxy.wire import Event, fields, objects, text_at

Lifetime = Literal["5m", "1h"] | None
PROVIDERS_STATE = "the provider holds part of the history"


class Route:
    """One client's request, and the reply that is being put together for it."""

    format: ClassVar[Format]
    label: ClassVar[str]
    """Its name in the log and the metrics."""
    paths: ClassVar[re.Pattern[str]]
    """How the paths that it folds end. The group `count` marks one that only counts tokens."""
    signs: ClassVar[tuple[str, ...]] = ()
    """The headers by which its clients are known, on the paths that it does not fold."""
    adds_version: ClassVar[bool] = False
    """Whether its clients add /v1 to their base URL. OpenAI's have it in theirs."""
    most_tools: ClassVar[int] = 10_000
    endings: ClassVar[tuple[str, ...]] = ()
    """The types of the events that end a stream, beside `[DONE]`."""

    def __init__(self, path: str, body: Json, raw: bytes) -> None:
        self.path = path
        self.body = body
        self.raw = raw
        # What the request says. A subclass corrects what its provider puts elsewhere.
        self.asked = body
        """The request in the provider's plainest shape, from which history and tools are read."""
        self.model = text_at(body, "model") or path.rpartition(":")[0].rpartition("/")[2]
        """Google has it in the path, before the method."""
        self.person = text_at(body, "safety_identifier") or text_at(body, "user")
        """The id by which an application tells the provider whom it is serving."""
        self.session = ""
        """The client's id for its session, if that travels in the body."""
        self.obstacle = ""
        """Why the request cannot be rebuilt, if it cannot."""
        found = self.paths.search(path)
        self.only_counts = bool(found and found.groupdict().get("count"))
        self.has_tools = bool(body.get("tools"))
        self.can_hide_calls = True
        # What the proxy has decided and heard.
        self.own: frozenset[str] = frozenset()
        """The tools that the proxy answers, and whose calls the client must not see."""
        self.orphans: frozenset[str] = frozenset()
        """The ids of reasoning that led to such calls, in a history that lacks the calls."""
        self.may_ask_usage = True
        self.rounds: list[Json] = []
        """The rounds before the one in hand."""
        self.held: list[Event] = []
        """The events that end the round in hand, which wait until it is known to be the last."""

    @classmethod
    def error(cls, status: int, message: str) -> Json:
        """An error of the proxy's own, in the shape that this route's clients read."""
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"type": kind, "message": message, "param": None, "code": None}}

    # The request

    @property
    def lifetime(self) -> Lifetime:
        """What the client's cache markers ask for its history. None if it sets none."""
        if b'"cache_control"' not in self.raw:
            return None
        turns = objects(self.body.get("messages"))[::-1]
        return lifetime_in([self.body, *turns]) or self.fixed_lifetime

    @property
    def fixed_lifetime(self) -> Lifetime:
        """The same for its system prompt and tools, which it may keep for longer."""
        rules = [turn for turn in objects(self.body.get("messages"))[:1] if is_system(turn)]
        rules += objects(self.body.get("system"))[::-1]
        return lifetime_in([*rules, *objects(self.body.get("tools"))])

    def history(self) -> list[Any]:
        """The system prompt and the messages."""
        key = provider(self.format).writer.key
        if not expect(self.asked.get(key), list, key):
            raise InvalidMessage(key, "is empty, and needs at least one message")
        return provider(self.format).messages_in(self.asked)

    def tool_names(self) -> list[str]:
        tools = objects(self.body.get("tools"))
        return [
            text_at(tool.get("function") or tool.get("custom") or tool, "name") for tool in tools
        ]

    def request(self, prompt: Prompt) -> Json:
        """The client's request, with the prompt in place of its history."""
        raise NotImplementedError

    def orphan_in(self, error: str) -> str | None:
        """The id of the reasoning that the upstream refused for want of what it led to."""
        return None

    def sequel(self, last: Json, answers: list[Message]) -> tuple[str, Json] | None:
        """Where the provider keeps state: the id that the client saw, and how to go on from it.

        The provider's copy ends with the last round, and may wait for `answers` to our own calls.
        """
        return None

    def resumed(self, sequel_of: Callable[[str], Json | None]) -> Json | None:
        """The request as it must be sent, if it goes on from such an id."""
        return None

    # The reply

    def unwrapped(self, data: Json) -> Json:
        """The provider's own response or chunk, where a service puts it in an envelope."""
        return data

    def as_recorded(self, reply: Json) -> Json | None:
        """What to append for a whole response; None if it is no reply after all."""
        raise NotImplementedError

    def merged(self, last: Json) -> Json:
        """Every round as one response, without the proxy's own calls."""
        raise NotImplementedError

    def begin_round(self) -> None:
        self.held = []

    def shown(self, event: Event) -> list[Event]:
        """What the client gets at once for an event of the round in hand."""
        raise NotImplementedError

    def is_final(self, event: Event) -> bool:
        return event.data.get("type") in self.endings if self.endings else event.is_done

    @property
    def has_ended(self) -> bool:
        """Whether the round in hand has had the event that ends it."""
        return any(map(self.is_final, self.held))

    def ending(self, last: Json) -> list[Event]:
        """The held events, as they end the whole stream."""
        return self.held

    def between_rounds(self) -> list[Event]:
        """What the held events owe the client when another round follows."""
        return []

    def error_event(self, body: Json) -> Event:
        """An error body as the event that makes this route's clients raise."""
        return Event.of(body)

    def is_own(self, name: object) -> bool:
        return isinstance(name, str) and name in self.own

    @property
    def hidden_usage(self) -> dict[str, int]:
        """The tokens of the rounds before the last."""
        used = [provider(self.format).usage(self.unwrapped(reply)) for reply in self.rounds]
        kinds = ("input", "output", "cache_read", "cache_write")
        return {"rounds": len(used)} | {k: sum(getattr(each, k) for each in used) for k in kinds}

    def usage_in(self, data: Json, key: str = "usage") -> Json:
        """The last round's usage, which clients take for the size of their context.

        The other rounds' totals go in a field of their own, since a stream's headers are long gone.
        """
        if not (self.rounds and fields(data.get(key))):
            return {}
        return {key: data[key] | {"hidden_rounds": self.hidden_usage}}


def is_system(turn: Json) -> bool:
    return turn.get("role") in ("system", "developer")


def without_blank_system(turns: list[Json]) -> list[Json]:
    """A blank system prompt is how a conversation forgets the one that it had."""
    return turns[1:] if turns[0] == {"role": "system", "content": ""} else turns


def lifetime_in(places: Iterable[Json]) -> Lifetime:
    """That of the first cache marker on these messages, blocks or tools, or in their content."""
    for place in places:
        if marker := fields(place.get("cache_control")):
            return "1h" if marker.get("ttl") == "1h" else "5m"
        if inner := lifetime_in(objects(place.get("content"))[::-1]):
            return inner
    return None


def marker_for(lifetime: Lifetime) -> Json:
    return {"type": "ephemeral"} | ({"ttl": "1h"} if lifetime == "1h" else {})
