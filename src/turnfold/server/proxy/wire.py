"""JSON and server-sent events, as bytes."""

import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from itertools import pairwise
from typing import Any

import msgspec

from turnfold.errors import InvalidInput
from turnfold.messages import Json
from turnfold.server.replies import TOO_DEEP

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


def decode(data: bytes) -> Json | None:
    """The JSON object in `data`, or None if that is not what it holds."""
    try:
        return request_in(data)
    except InvalidInput:
        return None


def request_in(data: bytes) -> Json:
    """The JSON object in a request's body, or an error that says why there is none."""
    try:
        try:
            value = msgspec.json.decode(data)
        except ValueError:  # perhaps a lone surrogate, which JavaScript clients do send
            value = json.loads(data)
    except RecursionError:
        raise InvalidInput(TOO_DEEP) from None
    except ValueError as error:
        raise InvalidInput(f"The request's body must be a JSON object: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidInput("The request's body must be a JSON object.")
    return value


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


class Event(msgspec.Struct, frozen=True):
    """One event of a stream. `data` is empty for comments and for whatever is not an object."""

    raw: bytes
    name: bytes
    data: Json
    is_done: bool = False
    """Whether this is the `[DONE]` that ends a Chat stream."""

    @classmethod
    def read(cls, raw: bytes) -> "Event":
        fields = [line.partition(b":") for line in raw.removeprefix(b"\xef\xbb\xbf").splitlines()]
        name = next((value.strip() for key, _, value in fields if key == b"event"), b"")
        data = b"\n".join(value for key, _, value in fields if key == b"data")
        return cls(raw, name, decode(data) or {}, data.strip() == b"[DONE]")

    @classmethod
    def of(cls, data: Json, name: bytes = b"") -> "Event":
        head = b"event: %b\n" % name if name else b""
        return cls(b"%bdata: %b\n\n" % (head, encode(data)), name, data)

    def changed(self, **fields: Any) -> "Event":
        """The event with these fields, and with its very bytes if it has them already."""
        data = self.data | fields
        return self if data == self.data else Event.of(data, self.name)


async def events_in(chunks: AsyncIterable[bytes]) -> AsyncIterator[list[Event]]:
    """The events that each chunk completes. One that is cut short is left out."""
    buffer = bytearray()
    async for chunk in chunks:
        unsearched = max(0, len(buffer) - 2)
        buffer += chunk
        ends = [0, *(found.end() for found in _BLANK_LINE.finditer(buffer, unsearched))]
        yield [Event.read(bytes(buffer[start:end])) for start, end in pairwise(ends)]
        del buffer[: ends[-1]]
    last = Event.read(bytes(buffer) + b"\n\n")
    if last.data or last.is_done:
        yield [last]
