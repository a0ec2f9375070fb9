"""The size of a message's parts: text by a counter, images by their pixels."""

import base64
import binascii
import json
import math
import re
import struct
from typing import assert_never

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
from turnfold.text import fence
from turnfold.tokens.correction import (
    is_early_claude,
    is_openai,
)
from turnfold.tokens.counters import Count

MESSAGE_OVERHEAD = 3
JOIN_OVERHEAD = 2
PLACEHOLDER = 24
PAGE = 2_000  # a PDF page goes to the model as text and as an image
UNSEEN_IMAGE = (1_568, 1_568)
_UNKNOWN_MARGIN = 1.2  # for a block whose provider may show the model more than its JSON
_NO_OUTPUT = 6  # Anthropic refuses a blank error, so a few words stand in
_ENCRYPTED, _RECORDED = 5, 400  # base64 characters to a token, of text and of sound or pictures

_ENCODED = re.compile(
    r'"(encrypted_\w+|data|result|url)": "(?:data:[^",]*,)?([A-Za-z0-9+/=_-]{500,})"'
)


def text_tokens(part: Part, count: Count) -> int:
    """The share of a part's size that does not depend on the model."""
    match part:
        case Text():
            return count(part.text)
        case Reasoning():
            raw = part.raw or {}
            hidden = str(raw.get("encrypted_content") or raw.get("data") or "")
            return max(
                count(part.text or str(raw.get("thinking") or "")), len(hidden) // _ENCRYPTED
            )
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
            return max(PLACEHOLDER, math.ceil(_opaque_tokens(part, count) * _UNKNOWN_MARGIN))
        case _:
            assert_never(part)


def image_tokens(part: Part, model: str) -> int:
    """The share of a part's size that comes from pixels."""
    if isinstance(part, ToolResult):
        return sum(image_tokens(item, model) for item in part.content)
    if not isinstance(part, Media) or part.kind != "image":
        return 0
    width, height = pixels_of(part)
    squares = math.ceil(width / 28) * math.ceil(height / 28)
    shrink = min(1, 2048 / max(width, height), 768 / min(width, height))
    tiles = math.ceil(width * shrink / 512) * math.ceil(height * shrink / 512)
    if "claude" in model:
        cost = min(squares, 1_568 if is_early_claude(model) else 4_784)
    elif "gemini" in model:
        cost = max(1_120, 258 * math.ceil(width / 768) * math.ceil(height / 768))
    elif not is_openai(model):
        cost = max(min(squares, 1_568), 85 + 170 * tiles)
    elif "gpt-4o-mini" in model:
        cost = 2_833 + 5_667 * tiles
    elif re.search(r"gpt-4|\bo[13]\b", model):
        cost = 85 + 170 * tiles
    else:
        patches = math.ceil(width / 32) * math.ceil(height / 32)
        cost = math.ceil(1.2 * min(patches, _most_patches(part, model)))
    return max(PLACEHOLDER, cost)


def pixels_of(image: Media) -> tuple[int, int]:
    return _pixels(_decoded(image.url, 1 << 20)) or UNSEEN_IMAGE


def _most_patches(image: Media, model: str) -> float:
    """OpenAI's newer models take an image at its full size, unless its `detail` says otherwise."""
    raw = image.raw or {}
    detail = (raw["image_url"] if isinstance(raw.get("image_url"), dict) else raw).get("detail")
    found = re.search(r"gpt-(\d+(?:\.\d)?)", model)
    version = float(found[1]) if found else 0
    if detail in ("low", "high") or (version < 5.5 and detail != "original"):
        return 2_500
    return 10_000 if version < 5.6 else math.inf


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
