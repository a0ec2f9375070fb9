"""What turnfold needs to know of a provider's API. A provider's module fills it in."""

import re
from abc import ABC, abstractmethod
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from turnfold.formats.plain import field_of
from turnfold.formats.writer import Writer
from turnfold.messages import Format, Json, Message


class Usage(Struct, frozen=True):
    """The tokens that a response reports. `input` includes the cached, and `output` thinking."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    long_cache_write: int = 0
    """The share of `cache_write` that is kept for the longer lifetime, at a higher price."""


class Unpacked(NamedTuple):
    """A whole response, taken apart."""

    messages: dict[str, Json]
    """Each by its path in the response, for errors to name."""
    rest: Json


class Stream(ABC):
    """Puts one streamed reply back together."""

    events: ClassVar[tuple[str, ...]] = ()
    """How the types of its events start, if they have types."""
    keys: ClassVar[tuple[str, ...]] = ()
    """Or else the fields, any of which marks a chunk as its own."""

    def __init__(self) -> None:
        self.failed = False
        self.ended = False
        self.has_output = False
        """Whether any of the reply has come, and not only the events that announce it."""
        self.said: list[Any] = []
        """The pieces of the reply's text so far."""

    @abstractmethod
    def feed(self, chunk: Json) -> None: ...

    @abstractmethod
    def response(self) -> Json:
        """The whole response, as if it had not been streamed. Asked only once it has ended."""


class Provider(ABC):
    name: ClassVar[Format]
    title: ClassVar[str]
    writer: ClassVar[type[Writer]]
    stream: ClassVar[type[Stream]]
    system_key: ClassVar[str] = ""
    """The field of a request that holds the system prompt, if it may stand beside the messages."""

    @abstractmethod
    def claims(self, message: Json) -> bool:
        """Whether a message has something that marks it as this format's."""

    @abstractmethod
    def parse(self, message: Json, field: str) -> Message:
        """The message as parts.

        Stored prompts name parts by position, so a change may add parts at the end only.
        """

    def check(self, message: Json, field: str) -> None:  # noqa: B027
        """Refuses what is more likely a mistake than something new, unless the format is given."""

    @abstractmethod
    def unpack(self, data: Json, field: str) -> Unpacked | None:
        """None unless `data` is a whole response of this provider's."""

    @abstractmethod
    def usage(self, response: Json) -> Usage: ...

    def model(self, response: Json) -> str:
        return response["model"] if isinstance(response.get("model"), str) else ""

    def read_as_sent(self, reply: Message) -> bool:
        """False if the response tells that the server edited the prompt or added to it."""
        return True

    def goes_on(self, reply: Message) -> bool:
        """Whether a reply without calls still is not the model's last word."""
        return False

    @abstractmethod
    def claims_tool(self, schema: Json) -> bool: ...

    def functions(self, schema: Json, field: str) -> list[Json]:
        """The functions in one of its schemas, for a format that groups them."""
        return [schema]

    @abstractmethod
    def tools(self, functions: list[Json]) -> list[Json]:
        """Schemas for functions that each have a name, and may have `parameters` and the like."""

    def messages_in(self, request: Json) -> list[Json]:
        """A request's messages, with its system prompt as the first."""
        system = request.get(self.system_key)
        return [*([self.system_message(system)] if system else []), *request[self.writer.key]]

    def system_message(self, system: Any) -> Json:
        return {"role": "system", "content": system}

    def request_of(self, messages: list[Json]) -> Json:
        """The reverse of `messages_in`."""
        if not self.writer.system_apart:
            return {self.writer.key: messages}
        system = list(takewhile(lambda message: message.get("role") == "system", messages))
        writer = self.writer()
        writer.write([self.parse(message, "system") for message in system])
        return writer.request([], None) | {self.writer.key: messages[len(system) :]}


def tokens_at(value: Any, *path: str) -> int:
    """The number at a path into a report of usage; 0 if there is none that can be true."""
    for key in path:
        value = field_of(value, key)
    # Logs and gateways also write a number as 1684.0 or "1684".
    whole = re.fullmatch(r"([0-9]{1,12})(?:\.0)?", str(value))
    return int(whole[1]) if whole else 0


def without(data: Json, *keys: str) -> Json:
    return {key: value for key, value in data.items() if key not in keys}


_WHOLE = ("id", "role", "type", "name", "format")
"""Fields that some servers repeat in every chunk, and that must not be joined."""


class _Growing(list[str]):
    """Text that arrives in pieces, joined once at the end."""


def merge(into: Json, delta: Json) -> None:
    """Adds a stream's fragment to what has come so far. `merged` gives the outcome."""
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
            merge(into[key], value)
        elif isinstance(value, list) and type(have) is list:
            have.extend(value)
        else:
            into[key] = value


def merged(value: Any) -> Any:
    if isinstance(value, _Growing):
        return "".join(value)
    return {key: merged(item) for key, item in value.items()} if isinstance(value, dict) else value
