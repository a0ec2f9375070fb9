"""A message as the fold sees it: measured, and with any rewriting done."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from turnfold.calls.outcomes import has_failed
from turnfold.events.core import Edit
from turnfold.fold import tuning
from turnfold.fold.pages import page_text
from turnfold.fold.passages import Reading, read
from turnfold.formats.models import takes_one_system_message, too_many_images, with_thinking_rules
from turnfold.messages import (
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    blocks_of,
    document_text,
    loaded_by,
    text_of,
)
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD, Count, image_tokens, text_tokens
from turnfold.tokens.sizes import pixels_of

P = TypeVar("P", bound=Part)


class Item:
    """`tokens` has each part's size. `edits` are the changes that `message` already shows.

    Items outlive their place in the prompt, so `message` is without the bytes of its attachments,
    and is not for sending. `deferred` has the schemas of the tools that a message may load.
    """

    def __init__(
        self,
        seq: int,
        message: Message,
        count: Count,
        *,
        counted: Sequence[int] | None = None,
        model: str = "",
        rewrite: Callable[[str], str] | None = None,
        deferred: Mapping[str, Json] | None = None,
    ) -> None:
        self.seq = seq
        self.model = model
        self.edits = _rewritten(message, rewrite) if rewrite else {}
        self.as_given = message.declared and not takes_one_system_message(model)
        """Whether it may stay where its caller put it, though not every provider would take it."""
        message = with_thinking_rules(edited(message, self.edits), model)
        parts = message.parts
        if counted is None or self.edits or len(counted) != len(parts):
            counted = [text_tokens(part, count) for part in parts]
        self.pixels = [[image_tokens(b, model) for b in blocks_of([part])] for part in parts]
        """For each part, what each of its blocks costs as an image."""
        self.tokens = [n + sum(images) for n, images in zip(counted, self.pixels, strict=True)]
        for index, part in enumerate(parts if message.stands and deferred else ()):
            schemas = map((deferred or {}).get, loaded_by([part]))
            self.tokens[index] += sum(count(json.dumps(schema)) for schema in schemas if schema)
        media = [block for block in blocks_of(parts) if isinstance(block, Media)]
        self.image_sides = [max(pixels_of(each)) for each in media if each.kind == "image"]
        if media:
            message = replace(message, parts=tuple(map(_without_bytes, parts)), original={})
        self.message = message
        self.memo: dict[object, object] = {}
        """What a fold has worked out about this message, for the next one."""
        self._readings: dict[int, Reading] = {}
        self.size = self.size_of(range(len(parts)))

    def size_of(self, parts: Sequence[int], tokens: Mapping[int, int] | None = None) -> int:
        """The size of a message made of these parts, some with other sizes than their own."""
        sizes = ((tokens or {}).get(index, self.tokens[index]) for index in parts)
        texts = sum(isinstance(self.message.parts[i], Text | Media | Opaque) for i in parts)
        return MESSAGE_OVERHEAD + sum(sizes) + JOIN_OVERHEAD * max(0, texts - 1)

    def first_line(self, part: int) -> int:
        """Where a part starts in the message's whole text."""
        return self._first_lines[part]

    @cached_property
    def _first_lines(self) -> list[int]:
        starts = [1]
        for text in map(text_of, self.message.parts[:-1]):
            starts.append(starts[-1] + (text.count("\n") + 1 if text else 0))
        return starts

    def reading(self, index: int) -> Reading:
        if not (reading := self._readings.get(index)):
            text = text_of(part := self.message.parts[index])
            density = min(1.0, self.tokens[index] / (len(text) or 1))
            reading = self._readings[index] = read(part, text, density, self.first_line(index))
        return reading

    @cached_property
    def pages(self) -> dict[int, Reading]:
        """The text of each result or document that is a web page."""
        pages = {}
        for index, part in enumerate(self.message.parts):
            if isinstance(part, ToolResult | Media) and (text := page_text(text_of(part))):
                pages[index] = read(part, text, 1 / tuning.CHARACTERS_A_TOKEN, 1)
                pages[index].is_page = True
        return pages

    @cached_property
    def failures(self) -> list[bool]:
        """For each part, whether it is the result of a call that failed."""
        parts = self.message.parts
        return [isinstance(p, ToolResult) and has_failed(text_of(p), p.is_error) for p in parts]

    @property
    def has_bound_thinking(self) -> bool:
        return any(isinstance(part, Reasoning) and part.bound for part in self.message.parts)


def has_too_many_images(items: Iterable[Item], times: int = 1) -> bool:
    """Whether their model would refuse a prompt with these images, taken so many `times`."""
    shown = [item for item in dict.fromkeys(items) if item.image_sides]
    sides = [side for item in shown for side in item.image_sides] * times
    return bool(shown) and too_many_images(sides, shown[0].model)


def _without_bytes(part: P) -> P:
    if isinstance(part, ToolResult):
        return replace(part, content=tuple(map(_without_bytes, part.content)), raw=None)
    if isinstance(part, Media) and part.url.startswith("data:") and not document_text(part):
        return replace(part, url="data:", raw=None)
    return part


def edited(message: Message, edits: Mapping[int, Edit]) -> Message:
    if not edits:
        return message
    parts = (edited_part(p, edits[i]) if i in edits else p for i, p in enumerate(message.parts))
    return replace(message, parts=tuple(parts), edited=True)


def edited_part(part: Part, text: Edit) -> Part:
    if not isinstance(text, str):
        assert isinstance(part, ToolResult)
        changes = ((old, new) for old, new in zip(part.content, text, strict=True) if new != "")
        return replace(part, content=tuple(Text(new) if new else old for old, new in changes))
    match part:
        case Text():
            # Citations and the like describe the text as it was.
            return Text(text)
        case Reasoning():
            return Reasoning(text, signed=part.signed)
        case ToolCall():
            return replace(part, arguments=text)
        case ToolResult():
            return replace(part, content=(Text(text),))
    return Text(text)


def _rewritten(message: Message, rewrite: Callable[[str], str]) -> dict[int, Edit]:
    def change(part: Part) -> str | None:
        if isinstance(part, Text) and (text := rewrite(part.text)) != part.text:
            return text or " "  # blocks keep their places, for a clip to name
        return None

    edits: dict[int, Edit] = {}
    for index, part in enumerate(message.parts):
        if isinstance(part, ToolResult):
            if any(changes := tuple(map(change, part.content))):
                edits[index] = changes
        elif changed := change(part):
            edits[index] = changed
    return edits
