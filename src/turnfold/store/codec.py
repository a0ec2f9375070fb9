"""Events and snapshots as bytes.

A body is one flag byte, then MessagePack, deflated when that pays, then a CRC-32 of both.
Extension types carry what MessagePack cannot (lone surrogates, huge integers), and stand for long
text that is stored once.

They also stand for quotes of a user's other conversations. A quote is known by its label, wherever
it appears: `chat7-42 (user, a date): text` or `chat7-42| text`, to the end of the line. It is
stored apart, and goes when conversation 7 is erased.
"""

import hashlib
import re
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from turnfold.errors import StoreError

_DEFLATED, _EXTENDED = 1, 2
_TEXT, _INTEGER, _BLOB, _QUOTING = 1, 2, 3, 4
_WORTH_DEFLATING = 64
_WORTH_SHARING = 8_192
_LONGEST_KEY = 256
_SHORT = 4_096

# Deflate starts out knowing these, in MessagePack's spelling, which halves a short event.
# They are part of the format: with any change, no stored body could be read.
_PHRASES = """
type fold.made reason entries spans system tools_tokens mentions notice excerpt brief digest
type history.call_started context main call_id runner type settings.measured model counted reported
format responses type function_call_output output_text input_text status completed summary
format anthropic type tool_use input type tool_result tool_use_id is_error thinking signature
stop_reason input_tokens output_tokens cache_creation_input_tokens cache_read_input_tokens
response object chat.completion created choices index finish_reason logprobs refusal annotations
usage prompt_tokens completion_tokens total_tokens cached_tokens reasoning_content type text
type prompt.built context main number base upto tokens budget sizes cached full added message
role user content role tool tool_call_id tool_calls id type function function name arguments ids
type message.appended context main format openai original role assistant content
"""
_DICTIONARY = b"".join(map(msgspec.msgpack.encode, _PHRASES.split()))

DAMAGE = (msgspec.MsgspecError, zlib.error, IndexError, TypeError, ValueError)
"""What decoding raises when the bytes are not what was written."""

ERASED = "[erased]"
QUOTE_REF = re.compile(r"chat([1-9][0-9]{0,8})-([0-9]{1,18})")
_LABEL = rf"({QUOTE_REF.pattern})(?: \([^()\n]{{1,60}}\):|\|) "
# Inside JSON a line ends in an escape. The lines of one recalled message count as one quote.
_QUOTE = re.compile(_LABEL + r"((?:(?!\\nchat[0-9]).|\n\1\| )+)")
_ANY_LABEL = re.compile(_LABEL.encode())

SetAside = Callable[[int, str], bytes | None]
"""Stores a quote of a conversation and gives its key, or None if it is to stay where it is."""


class Damaged(StoreError):
    """A stored event cannot be read."""


class _Extension:
    """An `Ext` that can be a dict's key."""

    def __init__(self, code: int, data: bytes) -> None:
        self.ext = Ext(code, data)


_encoder = msgspec.msgpack.Encoder(enc_hook=lambda extension: extension.ext)


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes | memoryview) -> str:
    return bytes(data).decode("utf-8", "surrogatepass")


def to_key(text: str) -> bytes:
    """Text as it is indexed. PostgreSQL refuses long index entries."""
    data = to_bytes(text)
    return data if len(data) <= _LONGEST_KEY else b"\xff" + hashlib.sha256(data).digest()


def quote_ref(conversation: int, seq: int) -> str:
    return f"chat{conversation}-{seq}"


def has_quotes(value: Any) -> bool:
    try:
        return bool(_ANY_LABEL.search(_encoder.encode(value)))
    except (UnicodeEncodeError, OverflowError):
        return True  # it may have


def without_quotes(text: str) -> str:
    return _QUOTE.sub("", text)


def encode(
    value: Any, blobs: dict[bytes, bytes] | None = None, set_aside: SetAside | None = None
) -> bytes:
    """The body for `value`. Given `blobs`, long text goes there instead, under its digest."""
    if not set_aside and (data := _plain(value, blobs)):
        return _pack(data, 0)
    builtins = msgspec.to_builtins(value, builtin_types=(bytes,))
    return _pack(_encoder.encode(_extend(builtins, blobs, set_aside)), _EXTENDED)


def decode(
    body: bytes,
    kind: Any,
    blob: Callable[[bytes], bytes] = bytes,
    quote: Callable[[bytes], str] = str,
) -> Any:
    """The value of type `kind`. `blob` and `quote` fetch what `encode` put aside."""
    if not body[0] & _EXTENDED:
        return msgspec.msgpack.decode(_unpack(body), type=kind)

    def restore(code: int, data: memoryview) -> str | int:
        if code == _INTEGER:
            return int.from_bytes(data, signed=True)
        if code == _QUOTING:  # text and the keys of quotes take turns
            pieces = enumerate(msgspec.msgpack.decode(data, type=list[bytes]))
            return "".join(quote(piece) if place % 2 else to_text(piece) for place, piece in pieces)
        return to_text(_unpack(blob(bytes(data))) if code == _BLOB else data)

    builtins = msgspec.msgpack.decode(_unpack(body), ext_hook=restore)
    return msgspec.convert(builtins, kind, builtin_types=(bytes,))


def _plain(value: Any, blobs: dict[bytes, bytes] | None) -> bytes | None:
    """The value as plain MessagePack, unless something in it may need an extension."""
    try:
        data = _encoder.encode(value)
    except (UnicodeEncodeError, OverflowError):
        return None
    return data if blobs is None or len(data) < _WORTH_SHARING else None


def _extend(value: Any, blobs: dict[bytes, bytes] | None, set_aside: SetAside | None) -> Any:
    if isinstance(value, str):
        if set_aside and (pieces := _without(value, set_aside)):
            return _Extension(_QUOTING, _encoder.encode(pieces))
        if blobs is not None and len(value) >= _WORTH_SHARING:
            data = to_bytes(value)
            digest = hashlib.sha256(data).digest()
            blobs[digest] = _pack(data, 0)
            return _Extension(_BLOB, digest)
        try:
            value.encode()
        except UnicodeEncodeError:
            return _Extension(_TEXT, to_bytes(value))
    elif not set_aside and _plain(value, blobs):
        return value
    elif isinstance(value, dict):
        return {
            _extend(key, None, None): _extend(item, blobs, set_aside) for key, item in value.items()
        }
    elif isinstance(value, list | tuple):
        return [_extend(item, blobs, set_aside) for item in value]
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        return _Extension(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    return value


def _without(text: str, set_aside: SetAside) -> list[bytes]:
    pieces, end = [], 0
    for quote in _QUOTE.finditer(text):
        if key := set_aside(int(quote[2]), quote[4]):
            pieces += [to_bytes(text[end : quote.start(4)]), key]
            end = quote.end()
    return [*pieces, to_bytes(text[end:])] if pieces else []


def _pack(data: bytes, flags: int) -> bytes:
    if len(data) >= _WORTH_DEFLATING:
        memory = 5 if len(data) < _SHORT else 8  # clearing large tables is most of a short job
        deflater = zlib.compressobj(4, wbits=-zlib.MAX_WBITS, memLevel=memory, zdict=_DICTIONARY)
        deflated = deflater.compress(data) + deflater.flush()
        if len(deflated) < len(data):
            data, flags = deflated, flags | _DEFLATED
    body = flags.to_bytes() + data
    return body + zlib.crc32(body).to_bytes(4)


def _unpack(body: bytes) -> bytes:
    if zlib.crc32(body[:-4]).to_bytes(4) != body[-4:]:
        raise ValueError("its checksum is wrong")
    if not body[0] & _DEFLATED:
        return body[1:-4]
    return zlib.decompressobj(-zlib.MAX_WBITS, _DICTIONARY).decompress(body[1:-4])
