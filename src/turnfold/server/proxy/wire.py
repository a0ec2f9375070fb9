"""JSON and server-sent events: as bytes, and as data that may have any shape."""

import gzip
import json
import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable
from io import BytesIO
from itertools import pairwise
from typing import Any

import msgspec
import zstandard
from starlette.exceptions import HTTPException

from turnfold.formats.plain import MAX_DEPTH
from turnfold.messages import Json

MOST_BYTES = 128 * 2**20
TOO_DEEP = f"The body is nested deeper than the limit of {MAX_DEPTH} levels."
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


def unpacked(data: bytes, encoding: str) -> bytes:
    """A request's body without its compression. One that is damaged or unknown stays as it is."""
    readers: dict[str, Callable[[BytesIO], Any]] = {
        "gzip": lambda file: gzip.GzipFile(fileobj=file),
        "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file),
    }
    if not (reader := readers.get(encoding.strip().lower())):
        return data
    whole = bytearray()
    try:
        with reader(BytesIO(data)) as file:
            while piece := file.read(2**20):
                whole += piece
                if len(whole) > MOST_BYTES:
                    raise HTTPException(413, f"The body unpacks to over {MOST_BYTES >> 20} MiB.")
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return data
    return bytes(whole)


def decode(data: bytes, *, refuse_deep: bool = False) -> Json:
    """The JSON object in `data`. Empty if that is not what it holds."""
    try:
        try:
            value = msgspec.json.decode(data)
        except ValueError:  # perhaps a lone surrogate, which JavaScript clients do send
            value = json.loads(data)
    except (ValueError, RecursionError) as error:
        if refuse_deep and isinstance(error, RecursionError):
            raise HTTPException(400, TOO_DEEP) from None
        return {}
    return value if isinstance(value, dict) else {}


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def objects(value: Any) -> list[Json]:
    """The objects of what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def fields(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def text_at(value: Any, key: str) -> str:
    return text if isinstance(text := fields(value).get(key), str) else ""


class Event(msgspec.Struct, frozen=True):
    """One event of a stream. `data` is empty for comments and for whatever is not an object."""

    raw: bytes
    name: bytes
    data: Json
    is_done: bool = False
    """Whether this is the `[DONE]` that ends a Chat stream."""

    @classmethod
    def read(cls, raw: bytes) -> "Event":
        lines = [line.partition(b":") for line in raw.removeprefix(b"\xef\xbb\xbf").splitlines()]
        name = next((value.strip() for key, _, value in lines if key == b"event"), b"")
        data = b"\n".join(value for key, _, value in lines if key == b"data")
        return cls(raw, name, decode(data), data.strip() == b"[DONE]")

    @classmethod
    def of(cls, data: Json, name: bytes = b"") -> "Event":
        head = b"event: %b\n" % name if name else b""
        return cls(b"%bdata: %b\n\n" % (head, encode(data)), name, data)

    def changed(self, **changes: Any) -> "Event":
        return self.replaced(self.data | changes)

    def replaced(self, data: Json) -> "Event":
        """The event with this data, and with its very bytes if it has that already."""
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
