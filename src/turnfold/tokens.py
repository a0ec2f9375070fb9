"""Counting tokens: text by a counter, images by their pixels, and the whole by reported usage."""

import base64
import binascii
import copy
import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Sized
from typing import Any, SupportsFloat, assert_never

from msgspec import Struct

from turnfold.errors import InvalidInput
from turnfold.messages import (
    Media,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
    document_text,
)
from turnfold.text import fence, safe_text

Count = Callable[[str], int]

MESSAGE_OVERHEAD = 3
JOIN_OVERHEAD = 2
PLACEHOLDER = 24
PAGE = 2_000  # a PDF page goes to the model as text and as an image
UNSEEN_IMAGE = (1_568, 1_568)
FAR_BELOW = 0.75
MOST_SCALE = 4.0
_UNSEEN = 1.04
_NO_OUTPUT = 6  # Anthropic refuses a blank error, so a few words stand in
_ENCRYPTED, _RECORDED = 5, 400  # base64 characters to a token, of text and of sound or pictures

_ENCODED = re.compile(
    r'"(encrypted_\w+|data|result|url)": "(?:data:[^",]*,)?([A-Za-z0-9+/=_-]{500,})"'
)
_PROBES = ("The quick brown fox", "def f(x_1):\n\treturn  {}", "你好，世界 é 🙂", "1234567890" * 5)
_AMOUNT = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|\d{1,12})|(\d{1,9}(?:\.\d{1,3})?) ?([km])")


def o200k(text: str) -> int:
    import toktok  # type: ignore[import-untyped]

    return int(toktok.batch_count([safe_text(text)], "o200k_base", threads=1)[0]) if text else 0


def as_count(counter: Any) -> Count:
    """A counting function from a function, or from a tiktoken or Hugging Face tokenizer."""
    if counter is None or counter is o200k:
        return o200k
    if hasattr(counter, "truncation") and hasattr(counter, "padding"):
        counter = _without_limits(counter)
    methods = (getattr(counter, name, None) for name in ("encode_ordinary", "encode"))
    encode = next(filter(callable, (*methods, counter)), None)
    if encode is None or isinstance(counter, str):
        raise InvalidInput("counter must be a function from text to a number, or a tokenizer.")

    def count(text: str) -> int:
        tokens: Any = encode(safe_text(text)) if text else 0
        if not isinstance(tokens, Sized | SupportsFloat):
            raise InvalidInput(f"counter must return a number or tokens, not {tokens!r}.")
        return len(tokens) if isinstance(tokens, Sized) else math.ceil(tokens)

    return count


def _without_limits(tokenizer: Any) -> Any:
    """A copy of a `tokenizers.Tokenizer` that neither cuts nor pads, as published ones often do."""
    tokenizer = copy.deepcopy(tokenizer)
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def fingerprint(count: Count) -> int:
    """Tells counters apart, so that one's stored counts are never taken for another's."""
    return 0 if count is o200k else zlib.crc32(repr([count(p) for p in _PROBES]).encode())


def parse_amount(value: object, name: str = "budget", least: int = 1) -> int:
    """A number of tokens from 32000, "32000", "32k" or "32,000"."""
    amount = value
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.strip().lower())):
        whole, number, unit = match.groups()
        scale = 1_000 if unit == "k" else 1_000_000
        amount = int(re.sub(r"\D", "", whole)) if whole else round(float(number) * scale)
    if isinstance(amount, bool) or not isinstance(amount, int) or not least <= amount <= 10**12:
        raise InvalidInput(f"{name} must be a number of tokens, as in 32000 or 32k, not {value!r}.")
    return amount


def text_tokens(part: Part, count: Count) -> int:
    """The share of a part's size that does not depend on the model."""
    match part:
        case Text():
            return count(part.text)
        case Reasoning():
            hidden = part.raw and (part.raw.get("encrypted_content") or part.raw.get("data"))
            return max(count(part.text), len(str(hidden or "")) // _ENCRYPTED)
        case ToolCall():
            is_object = arguments_of(part) is not None  # or else Anthropic gets it wrapped in one
            sent = (
                part.arguments
                if is_object
                else json.dumps({"input": part.arguments}, ensure_ascii=False)
            )
            return count(part.name) + count(sent or "{}")
        case ToolResult():
            joins = JOIN_OVERHEAD * max(0, len(part.content) - 1)
            said = sum(text_tokens(item, count) for item in part.content)
            return joins + max(said, _NO_OUTPUT * part.is_error)
        case Media():
            return _document_tokens(part, count) if part.kind == "document" else 0
        case Opaque():
            return max(PLACEHOLDER, _opaque_tokens(part, count))
        case _:
            assert_never(part)


def image_tokens(part: Part, model: str) -> int:
    """The share of a part's size that comes from pixels."""
    if isinstance(part, ToolResult):
        return sum(image_tokens(item, model) for item in part.content)
    if not isinstance(part, Media) or part.kind != "image":
        return 0
    width, height = _pixels(_decoded(part.url, 1 << 20)) or UNSEEN_IMAGE
    squares = math.ceil(width / 28) * math.ceil(height / 28)
    shrink = min(1, 2048 / max(width, height), 768 / min(width, height))
    tiles = 85 + 170 * math.ceil(width * shrink / 512) * math.ceil(height * shrink / 512)
    patches = math.ceil(1.2 * min(2_500, math.ceil(width / 32) * math.ceil(height / 32)))
    if "claude" in model:
        cost = min(squares, 1_568 if _is_early_claude(model) else 4_784)
    elif _is_openai(model):
        cost = tiles if re.search(r"gpt-4|\bo[13]\b", model) else patches
    else:
        cost = max(min(squares, 1_568), tiles)
    return max(PLACEHOLDER, cost)


def margin(model: str) -> float:
    """How far a model's tokenizer is taken to exceed o200k until a reply reports its usage."""
    if "claude" in model:
        return 1.25 if _is_early_claude(model) else 1.5
    return 1.0 if not model or _is_openai(model) else 1.2


def _is_openai(model: str) -> bool:
    return bool(re.search(r"gpt-|codex|(^|/)o\d", model))


def _is_early_claude(model: str) -> bool:
    return bool(re.search(r"claude-[23]|claude-[a-z]+-4(?![-.][7-9]\b)", model))


class Correction(Struct, frozen=True):
    """Turns our count into the provider's, and back.

    A provider that counted less than we did is believed only up to the size that it has seen.
    """

    scale: float = 1.0
    offset: int = 0
    seen: int = 0

    @classmethod
    def from_usage(cls, counted: int, reported: int) -> "Correction | None":
        """What one reply teaches, or None when it reports too little to be believed."""
        if counted <= 0 or reported < counted * FAR_BELOW:
            return None
        # In a short prompt the provider's fixed preamble would pass for a huge ratio.
        scale = min(reported / counted, max(2.0, (reported - 600) / counted), MOST_SCALE)
        return cls(scale, max(0, round(reported - scale * counted)), counted)

    @property
    def _beyond(self) -> float:
        """The scale for text that the provider has not seen, which its tokenizer may like less."""
        return self.scale * _UNSEEN if self.seen and self.scale > 1 else max(self.scale, 1.0)

    def apply(self, counted: int) -> int:
        known = min(counted, self.seen)
        scaled = known * self.scale + (counted - known) * self._beyond
        return self.offset + math.ceil(scaled - 1e-6)

    def room(self, budget: int) -> int:
        """The largest count that stays within `budget` once it is corrected."""
        free = budget - self.offset
        known = min(free / self.scale, self.seen)
        return math.floor(known + (free - known * self.scale) / self._beyond + 1e-7)


def _opaque_tokens(block: Opaque, count: Count) -> int:
    """Encrypted text, sound and generated images do not cost what their base64 would."""
    text, encoded = json.dumps(block.raw, ensure_ascii=False), 0
    for match in _ENCODED.finditer(text):
        is_encrypted = match[1].startswith("encrypted")
        encoded += len(match[2]) // (_ENCRYPTED if is_encrypted else _RECORDED)
    return encoded + count(_ENCODED.sub("", text))


def _document_tokens(document: Media, count: Count) -> int:
    if text := document_text(document):
        return PLACEHOLDER + count(document.name) + count(fence(text))
    data = _decoded(document.url, len(document.url))
    pages = len(re.findall(rb"/Type\s*/Page\b", data))
    return PAGE * (pages or 1 + len(data) // 50_000)


def _decoded(url: str, limit: int) -> bytes:
    head, _, body = url[: limit + 256].partition(",")
    if not head.startswith("data:") or not head.endswith(";base64"):
        return b""
    try:
        return base64.b64decode(body[: len(body) // 4 * 4])
    except (binascii.Error, ValueError):
        return b""


def _pixels(data: bytes) -> tuple[int, int] | None:
    """The width and height in a PNG, GIF, WebP or JPEG header."""
    try:
        if data.startswith(b"\x89PNG"):
            size = struct.unpack(">II", data[16:24])
        elif data.startswith(b"GIF8"):
            size = struct.unpack("<HH", data[6:10])
        elif data[8:16] == b"WEBPVP8X":
            size = tuple(1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27))
        elif data[8:16] == b"WEBPVP8L":
            (bits,) = struct.unpack("<I", data[21:25])
            size = (1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF))
        elif data[8:16] == b"WEBPVP8 ":
            size = tuple(side & 0x3FFF for side in struct.unpack("<HH", data[26:30]))
        elif data.startswith(b"\xff\xd8"):
            at = 2
            while not 0xC0 <= data[at + 1] <= 0xCF or data[at + 1] in (0xC4, 0xC8, 0xCC):
                at += 2 + struct.unpack(">H", data[at + 2 : at + 4])[0]
            size = struct.unpack(">HH", data[at + 5 : at + 9])[::-1]
        else:
            return None
    except (struct.error, IndexError):
        return None
    return (size[0], size[1]) if all(size) else None
