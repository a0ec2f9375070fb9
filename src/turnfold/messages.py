"""Messages and their parts, the same for every provider.

A part's `raw` is the block that it was read from. Only the message's own format may send it.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, assert_never
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from turnfold.text import shorten

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Format = Literal["openai", "responses", "anthropic", "gemini", "ollama"]

READING_TOOLS = ("turnfold_recall", "turnfold_search")
OWN_TOOLS = (*READING_TOOLS, "turnfold_plan", "turnfold_notes")
NATIVE = "turnfold_native"
"""The field that keeps a framework's own form of a message. No provider is sent it."""


class Text(Struct, frozen=True):
    text: str
    raw: Json | None = None


class Media(Struct, frozen=True):
    """An image or a document. `url` may be a data URL, and is empty for a provider's file id."""

    kind: Literal["image", "document"]
    url: str
    name: str = ""
    raw: Json | None = None


class Reasoning(Struct, frozen=True):
    """A model's thinking. `text` is the readable share of it, which may be none."""

    text: str
    raw: Json | None = None
    signed: bool = False
    """Whether it goes back exactly or not at all."""
    bound: bool = False
    """Whether it is valid only while all that came before it is as it was."""
    needed: bool = False
    """Whether its provider wants it back for as long as its step is sent."""


class Opaque(Struct, frozen=True):
    """A block that only its own provider understands."""

    kind: str
    raw: Json
    key: str = ""
    """What later messages name it by, in their `needs`."""
    loads: tuple[str, ...] = ()
    """The deferred tools that it makes the model see."""


class ToolCall(Struct, frozen=True):
    """A model's request to run a tool. `arguments` is text as the model wrote it, usually JSON."""

    id: str
    name: str
    arguments: str
    raw: Json | None = None
    answered_later: bool = False
    """Whether the conversation may go on before its result comes."""

    def __repr__(self) -> str:
        return f"ToolCall(id={self.id!r}, name={self.name!r}, arguments={self.arguments!r})"


Content = Text | Media | Opaque


class ToolResult(Struct, frozen=True):
    call_id: str
    content: tuple[Content, ...]
    name: str = ""
    is_error: bool = False
    raw: Json | None = None


Part = Content | Reasoning | ToolCall | ToolResult


class Message(Struct, frozen=True):
    """One appended message. `original` is exactly what was appended, as plain data."""

    role: Role
    parts: tuple[Part, ...]
    format: Format | None = None
    original: Json = {}
    ref: str = ""
    context: str = "main"
    timestamp: datetime | None = None
    response: Json | None = None
    """The rest of the provider's response, usage included, when a whole one was appended."""
    edited: bool = False
    """Whether this is a prompt's changed copy of the message, never one from the history."""
    lasts: bool = False
    """Whether the prompt up to here is likely to outlast the next fold, and so worth caching."""
    stands: bool = False
    """Whether it sets up the work, as tools or a subagent's task do, and so outlasts every fold."""
    sealed: bool = False
    """Whether no text can be added to it, so that a notice must be a message of its own."""
    needs: tuple[str, ...] = ()
    """The keys of earlier parts that it is not valid without, such as the code behind a call."""
    declared: bool = False
    """Whether its format is certain, so that its caller also chose its place in the history."""
    stands_for: "Message | None" = None
    """For a notice: the message that it quotes, which that one's own format may send as it came."""

    @property
    def content(self) -> str:
        """What was said or returned, without reasoning and calls."""
        return "\n".join(text_of(p) for p in self.parts if isinstance(p, Text | ToolResult))

    @property
    def text(self) -> str:
        """Everything readable in the message. This is what `recall` gives."""
        return text_of_all(self.parts)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]

    @property
    def is_error(self) -> bool:
        return any(result.is_error for result in self.tool_results)

    def __repr__(self) -> str:
        return f"<Message {self.ref} {self.role}: {shorten(self.text, 60)!r}>"


def text_of(part: Part) -> str:
    match part:
        case Text() | Reasoning():
            return part.text
        case ToolResult():
            return text_of_all(part.content)
        case ToolCall():
            return _call_text(part)
        case Media():
            return "\n".join(filter(None, (_label(part), document_text(part))))
        case Opaque():
            return f"[{shorten(part.kind, 40)}]"
        case _:
            assert_never(part)


def words_of(parts: Iterable[Part]) -> str:
    """What the speaker wrote, with only the names of attachments, whose text is not theirs."""
    said = (
        p.text if isinstance(p, Text) else _label(p) for p in parts if isinstance(p, Text | Media)
    )
    return "\n".join(filter(None, said))


def _label(media: Media) -> str:
    name = media.name or ("" if media.url.startswith("data:") else media.url)
    return f"[{media.kind} {shorten(name, 200)}]" if name else f"[{media.kind}]"


def document_text(part: Part) -> str:
    """What a plain text document says. Empty for anything else."""
    if not (isinstance(part, Media) and part.kind == "document" and part.url[:10] == "data:text/"):
        return ""
    header, _, body = part.url.partition(",")
    charset = re.search(r';\s*charset="?([\w.-]+)', header, re.IGNORECASE)
    try:
        data = base64.b64decode(body) if header.endswith(";base64") else unquote_to_bytes(body)
        return data.decode(charset[1] if charset else "utf-8", "replace")
    except (ValueError, LookupError):
        return ""


def text_of_all(parts: Iterable[Part]) -> str:
    return "\n".join(filter(None, map(text_of, parts)))


def _call_text(call: ToolCall) -> str:
    """A call, with its values unescaped so that they can be read and quoted."""
    is_plain = len(call.arguments) <= 300 and "\\" not in call.arguments
    arguments = None if is_plain else arguments_of(call)
    if arguments is None:
        return f"{call.name}({call.arguments})"
    lines = [f"{call.name}("]
    for key, value in leaves(arguments):
        text = value if isinstance(value, str) else json.dumps(value)
        lines.append(f"{key}:\n{text}" if "\n" in text else f"{key}: {text}")
    return "\n".join([*lines, ")"])


def gist_of(message: Message) -> str:
    """All that a system message says or sets, however its text is spelled."""
    return repr(message.original) if message.stands else message.text


def blocks_of(parts: Iterable[Part]) -> Iterator[Part]:
    """The parts, with each result's content in its place."""
    for part in parts:
        yield from part.content if isinstance(part, ToolResult) else (part,)


def loaded_by(parts: Iterable[Part]) -> list[str]:
    return [name for part in blocks_of(parts) if isinstance(part, Opaque) for name in part.loads]


def has_compaction(message: Message) -> bool:
    return any(isinstance(part, Opaque) and part.kind == "compaction" for part in message.parts)


def arguments_of(call: ToolCall) -> Json | None:
    """The call's arguments, or None when they are not a JSON object."""
    if not call.arguments.strip():
        return {}
    try:
        value = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    is_shallow = isinstance(value, dict) and (len(call.arguments) < 200 or _is_shallow(value))
    return value if is_shallow else None


def _is_shallow(value: Json, levels: int = 100) -> bool:
    level: list[Any] = [value]
    for _ in range(levels):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [c for group in children for c in group if isinstance(c, dict | list)]
        if not level:
            return True
    return False


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar of a JSON value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value
