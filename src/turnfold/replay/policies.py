"""The prompts to compare, each as the list of what would have been sent."""

from dataclasses import dataclass, field

from turnfold.conversation.prompt import Prompt
from turnfold.formats.parsing import parse
from turnfold.formats.registry import provider
from turnfold.messages import Format, Json, Message
from turnfold.replay.needs import readable
from turnfold.tokens import MESSAGE_OVERHEAD, image_tokens, o200k, text_tokens


@dataclass(frozen=True, slots=True)
class Piece:
    """One message of a prompt. Two are equal when a provider's cache would take them to be."""

    sent: Json
    role: str = field(compare=False)
    tokens: int = field(compare=False)
    text: str = field(compare=False)

    @classmethod
    def of(cls, message: Message) -> "Piece":
        tokens = sum(text_tokens(part, o200k) + image_tokens(part, "") for part in message.parts)
        return cls(message.original, message.role, MESSAGE_OVERHEAD + tokens, readable(message))


class Trimming:
    """All that comes before the first reply, then the newest whole steps that fit."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._opening: list[Piece] = []
        self._steps: list[Piece] = []
        self._start = 0

    def add(self, piece: Piece) -> None:
        (self._steps if self._steps or piece.role == "assistant" else self._opening).append(piece)
        self._room -= piece.tokens

    def prompt(self) -> list[Piece]:
        steps = self._steps
        while self._start < len(steps) and (self._room < 0 or steps[self._start].role == "tool"):
            self._room += steps[self._start].tokens
            self._start += 1
        return self._opening + steps[self._start :]


class Reader:
    """Reads turnfold's prompts back from their requests, so that what is scored is what is sent."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self._last: list[Piece] = []

    def pieces(self, prompt: Prompt) -> list[Piece]:
        items = provider(self._format).messages_in(prompt.request(self._format, cache=None))
        known = 0
        while known < min(len(items), len(self._last)) and self._last[known].sent == items[known]:
            known += 1
        fresh = [Piece.of(parse(item, self._format)) for item in items[known:]]
        self._last = self._last[:known] + fresh
        return self._last
