"""What the folded routes share. A round is one upstream reply; a client sees them all as one."""

from collections.abc import Callable
from typing import Any, ClassVar

from turnfold.conversation.prompt import Prompt
from turnfold.errors import InvalidMessage
from turnfold.formats.plain import expect
from turnfold.formats.tools import read_tools
from turnfold.messages import Format, Json, Message
from turnfold.server.proxy.wire import Event


class Route:
    """One client's request, and the reply that is being put together for it."""

    format: ClassVar[Format]

    def __init__(self, body: Json, raw: bytes) -> None:
        self.body = body
        self.raw = raw
        self.own: frozenset[str] = frozenset()
        """The tools that the proxy answers, and whose calls the client must not see."""
        self.orphans: frozenset[str] = frozenset()
        """The ids of reasoning that led to such calls, in a history that lacks the calls."""
        self.rounds: list[Json] = []
        """The rounds before the one in hand."""
        self.held: list[Event] = []
        """The events that end the round in hand, which wait until it is known to be the last."""

    @property
    def passes_through(self) -> bool:
        """Whether the request holds less than the whole history, or cannot be rebuilt."""
        raise NotImplementedError

    @property
    def has_one_reply(self) -> bool:
        return True

    def history(self) -> list[Any]:
        """The system prompt and the messages."""
        raise NotImplementedError

    def tools(self) -> list[Json]:
        return read_tools(self.body.get("tools"))

    def request(self, prompt: Prompt) -> Json:
        """The client's request, with the prompt in place of its history."""
        raise NotImplementedError

    def orphan_in(self, error: str) -> str | None:
        """The id of the reasoning that the upstream refused for want of what it led to."""
        return None

    def as_recorded(self, reply: Json) -> Json | None:
        """What to append for a whole response; None if it is no reply after all."""
        raise NotImplementedError

    def merged(self, last: Json) -> Json:
        """Every round as one response, without the proxy's own calls."""
        raise NotImplementedError

    def sequel(self, last: Json, answers: list[Message]) -> tuple[str, Json] | None:
        """Where the provider keeps state: the id that the client saw, and how to go on from it.

        The provider's copy ends with the last round, and may wait for `answers` to our own calls.
        """
        return None

    def unfolded(self, sequel_of: Callable[[str], Json | None]) -> bytes:
        """The body of a request that passes through."""
        return self.raw

    def begin_round(self) -> None:
        self.held = []

    def shown(self, event: Event) -> list[Event]:
        """What the client gets at once for an event of the round in hand."""
        raise NotImplementedError

    def is_final(self, event: Event) -> bool:
        raise NotImplementedError

    def ending(self, last: Json) -> list[Event]:
        """The held events, as they end the whole stream."""
        raise NotImplementedError

    def between_rounds(self) -> list[Event]:
        """What the held events owe the client when another round follows."""
        return []

    def error_event(self, body: Json) -> Event:
        """An error body as the event that makes this route's clients raise."""
        return Event.of(body)

    def is_own(self, name: object) -> bool:
        return isinstance(name, str) and name in self.own

    def total(self, usage: Any) -> Any:
        """This round's usage, with that of the rounds before it."""
        for earlier in self.rounds:
            usage = _added(usage, earlier.get("usage"))
        return usage


def turns_in(value: Any, field: str) -> list[Any]:
    if not (turns := expect(value, list, field)):
        raise InvalidMessage(field, "is empty, and needs at least one message")
    return turns


def objects(value: Any) -> list[Json]:
    """The objects of what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def fields(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def with_system(rules: Any, turns: list[Any]) -> list[Any]:
    return [{"role": "system", "content": rules}, *turns] if rules else turns


def without_blank_system(turns: list[Json]) -> list[Json]:
    """A blank system prompt is how a conversation forgets the one that it had."""
    return turns[1:] if turns[0] == {"role": "system", "content": ""} else turns


def _added(one: Any, other: Any) -> Any:
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _added(one.get(key), other.get(key)) for key in one | other}
    if type(one) in (int, float) and type(other) in (int, float):
        return one + other
    return other if one is None else one
