"""What the providers' writers share.

A fold's entries are valid for every provider: a late result or a system turn in mid-history is a
notice. A writer sends what is of its own format as it came, and so puts such messages back.
"""

import hashlib
import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar

import msgspec

from turnfold.formats.call_ids import given_id
from turnfold.formats.plain import MARKERS, safe
from turnfold.messages import (
    Format,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    document_text,
)
from turnfold.text import fence

WRITER_VERSION = 1
"""Raise it when a writer makes something else of the same messages, placeholders included.

Each fold stores it. Past prompts are always written by today's writers, so where the number
differs, a past request is labelled as written anew, and the next prompt is a fold.
"""
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
GO_ON = "[turnfold] Continue."
PAUSE = Message("user", ())
"""Follows an assistant turn that once ended a prompt."""


class Writer:
    """Builds one request from repaired messages, a batch of whole steps at a time.

    What is written depends only on what came before, so a longer prompt extends a shorter one.
    """

    format: ClassVar[Format]
    key: ClassVar[str] = "messages"
    """The field of a request that holds what `items` gives."""
    system_apart: ClassVar[bool] = False
    """Whether the system prompt goes in a field of its own, and so is not among the items."""

    def __init__(self, *, markers: bool = False) -> None:
        """With `markers`, the caller's cache markers stay where they are."""
        self._markers = markers
        self._items: list[Json] = []
        self._ids: set[str] = set()
        self._waiting: dict[str, deque[str]] = {}
        self._has_gaps = False
        """Whether turnfold's own text has come, and so something earlier may have been folded."""

    def write(self, messages: Sequence[Message]) -> None:
        runs = [(role, list(run)) for role, run in groupby(messages, lambda m: m.role)]
        for index, (role, run) in enumerate(runs):
            if role == "system":
                self._system(run)
            elif role == "assistant":
                self._turn(run, runs[index + 1][1] if index + 1 < len(runs) else [])
            elif role == "tool":
                self._results(run)
            else:
                for message in run:
                    if message is PAUSE:
                        self._pause()
                    elif not (message.stands_for and self._put_back(message.stands_for)):
                        self._has_gaps |= message.format is None
                        self._user(message)

    def items(self) -> list[Json]:
        """A copy that the caller may change."""
        items: list[Json] = msgspec.to_builtins(self._items)
        return items

    def request(self, tools: list[Json], cache: str | None) -> Json:
        """The body of a request. `cache` is the lifetime to ask for, where markers are needed."""
        return {self.key: self.items(), **({"tools": tools} if tools else {})}

    def _pause(self) -> None:
        if not self._items:
            self._add({"role": "user", "content": GO_ON})

    def _put_back(self, message: Message) -> bool:
        """Writes a system turn or a late result as it came in place of its notice, if it can."""
        return False

    def _system(self, run: list[Message]) -> None:
        raise NotImplementedError

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        raise NotImplementedError

    def _results(self, run: list[Message]) -> None:
        for message in run:
            self._result(message)

    def _result(self, message: Message) -> None:
        raise NotImplementedError

    def _user(self, message: Message) -> None:
        raise NotImplementedError

    def _add(self, item: Json) -> None:
        self._items.append(safe(item))

    def _own(self, message: Message) -> Json:
        """The original, if it may be sent here."""
        return self._unmarked(message.original) if message.format == self.format else {}

    def _raw(self, message: Message, part: Part) -> Json:
        return self._unmarked(part.raw or {}) if message.format == self.format else {}

    def _unmarked(self, data: Json) -> Json:
        if self._markers or data.keys().isdisjoint(MARKERS):
            return data
        return {key: value for key, value in data.items() if key not in MARKERS}

    def _call_id(self, message: Message, call: ToolCall) -> str:
        """An id that is new to this request. It is safe everywhere, or else is this provider's own.

        Some ids carry meaning: Kimi's names the function, and LiteLLM's holds a signature.
        """
        given = chosen = call.id
        attempt, is_own = len(self._ids), self._raw(message, call) and given_id(given) == given
        if not (is_own or _SAFE_ID.fullmatch(given)):
            chosen = _hashed(given)
        while chosen in self._ids:
            chosen, attempt = _hashed(f"{given}#{attempt}"), attempt + 1
        self._ids.add(chosen)
        self._waiting.setdefault(given, deque()).append(chosen)
        return chosen

    def _result_id(self, given: str) -> str:
        return self._waiting[given].popleft()


def _hashed(text: str) -> str:
    return "call_" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


def stand_in(part: Part) -> str:
    """Text for a part that the target cannot take as it is."""
    if isinstance(part, Text):
        return part.text
    if text := document_text(part):
        return f"[document]\n{fence(text)}"
    kind = part.kind if isinstance(part, Media | Opaque) else "part"
    return f"[{re.sub('[^a-z_]', '', kind)[:24]} not shown: this API cannot take it]"


def joined(parts: Sequence[Part]) -> str:
    return "\n\n".join(filter(None, map(stand_in, parts)))
