"""A context's history as a sequence that reads only what is asked for."""

from collections.abc import Iterator, Sequence
from typing import TypeVar, overload

import msgspec
from msgspec.structs import replace

from turnfold.events.log import Log
from turnfold.messages import Message
from turnfold.state.history import History, between, message_of

T = TypeVar("T")
_PAGE = 256


def handed_out(message: Message) -> Message:
    """The message with its own copy of the original, so that a caller's change reaches nothing."""
    original, response = msgspec.to_builtins((message.original, message.response))
    return replace(message, original=original, response=response)


class Lazy(Sequence[T]):
    """A sequence with an element for each message, read from the log a range at a time."""

    _length: int

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._between(places, places + 1)[0]
        if not places:
            return []
        low, high = sorted((places[0], places[-1]))
        return self._between(low, high + 1)[:: places.step]

    def __iter__(self) -> Iterator[T]:
        for start in range(0, self._length, _PAGE):
            yield from self[start : start + _PAGE]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{self._length} messages>"

    def _between(self, start: int, stop: int) -> list[T]:
        raise NotImplementedError


class Messages(Lazy[Message]):
    """The system prompt and the history, as they stood when this was made."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        with log.reading():
            history = log.view(History, context)
            self._system, self._spans = tuple(history.system), tuple(history.spans)
            self._length = len(self._system) + history.length

    def _between(self, start: int, stop: int) -> list[Message]:
        lead = len(self._system)
        with self._log.reading():
            records = [self._log.get(seq) for seq in self._system[start:stop]]
            if stop > lead:
                records += between(self._log, self._spans, max(0, start - lead), stop - lead)
        return [handed_out(message_of(record)) for record in records]
