"""Matching a caller's own list of messages against the history, to record only what is new."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from turnfold.conversation.core import Core
from turnfold.conversation.essence import Point, cancel, essence
from turnfold.conversation.recording import Recorder
from turnfold.events.log import Record
from turnfold.formats.reading import read, require_list
from turnfold.messages import (
    OWN_TOOLS,
    Format,
    Message,
)
from turnfold.state.history import History, forwards, message_of


class _Agreed(NamedTuple):
    """A place up to which both say the same: how many messages of each, and our last `seq`."""

    theirs: int
    ours: int
    seq: int


@dataclass(slots=True)
class Difference:
    """A caller's list is its `system` prompt, the first `kept` of the history, and `new`."""

    system: list[Message]
    kept: int
    new: list[Message]
    same: int
    """How many of its values were in the last list."""
    read: list[list[Message]]
    agreed: list[_Agreed]
    basis: tuple[object, int]
    """The last list's state and the log's head, as they were at the time."""


class Syncer:
    """Remembers the last list, so that only what follows the part in common is read again."""

    def __init__(self, core: Core, context: str, recorder: Recorder) -> None:
        self._log = core.log
        self._context = context
        self._recorder = recorder
        self._values: list[Any] = []
        self._read: list[list[Message]] = []
        self._agreed: list[_Agreed] = []
        self._holds_for: tuple[Format | None, int] = (None, 0)

    def sync(
        self, history: Iterable[Any], format: Format | None, found: Difference | None = None
    ) -> list[Message]:
        """`found` is an earlier `compare` of this very list, to be used if it still holds."""
        values = list(require_list(history))
        with self._log.writing():
            if not (found and found.basis[0] is self._read and found.basis[1] == self._log.head):
                found = self.compare(values, format)
            self._values[found.same :] = map(_copy, values[found.same :])
            self._read, self._agreed = found.read, found.agreed
            self._holds_for = format, self._log.rollbacks
            if found.system:
                self._recorder.set_system(found.system)
            self._recorder.rewind(found.kept)
            if recorded := self._recorder.record(found.new):
                ours = self._log.view(History, self._context)
                self._agreed.append(_Agreed(sum(map(len, found.read)), ours.length, ours.last))
            return recorded

    def compare(self, values: list[Any], format: Format | None) -> Difference:
        """What `sync` would do. It changes nothing, and is called while the log is held."""
        last = self._values if self._holds_for == (format, self._log.rollbacks) else []
        changed = (i for i, (a, b) in enumerate(zip(values, last, strict=False)) if a != b)
        same = next(changed, min(len(values), len(last)))
        parsed = self._read[:same]
        unchanged = sum(map(len, parsed))
        parsed += (read(v, f"messages[{i}]", format) for i, v in enumerate(values[same:], same))
        theirs = list(chain.from_iterable(parsed))
        lead = next((i for i, m in enumerate(theirs) if m.role != "system"), len(theirs))
        spans, agreed = self._log.view(History, self._context).spans, self._agreed[:]
        while agreed and not (
            lead < agreed[-1].theirs <= unchanged
            and any(span.first <= agreed[-1].seq <= span.last for span in reversed(spans))
        ):
            agreed.pop()
        start = agreed[-1] if agreed else _Agreed(lead, 0, 0)
        rest = theirs[start.theirs :]
        known = {call.id for message in rest for call in message.tool_calls}
        known |= {result.call_id for message in rest for result in message.tool_results}
        ours = _as_they_see_it(forwards(self._log, spans, start.ours), known)
        taken, kept = _match(theirs, ours, start, agreed)
        basis = self._read, self._log.head
        return Difference(theirs[:lead], kept, theirs[taken:], same, parsed, agreed, basis)


_Ours = tuple[Record, list[Point]]


def _as_they_see_it(records: Iterable[Record], known: set[str]) -> Iterator[_Ours]:
    """Essences without turnfold's own exchanges, unless the caller has those too."""
    hidden: set[str] = set()
    for record in records:
        message = message_of(record)
        for call in message.tool_calls:
            own = call.name in OWN_TOOLS and call.id not in known
            (hidden.add if own else hidden.discard)(call.id)
        answers = message.tool_results
        hidden.update(r.call_id for r in answers if r.name in OWN_TOOLS and r.call_id not in known)
        yield record, essence(message, hidden)


def _match(
    theirs: Sequence[Message], ours: Iterator[_Ours], start: _Agreed, agreed: list[_Agreed]
) -> tuple[int, int]:
    """How many messages of each side say the same. Adds each such place to `agreed`."""
    taken, kept, _ = start
    at, ahead = taken, list[_Ours]()
    left, right = deque[Point](), deque[Point]()
    while True:
        if not left:
            if at == len(theirs):
                break
            left, at = deque(essence(theirs[at])), at + 1
        elif not right:
            if (following := next(ours, None)) is None:
                break
            ahead.append(following)
            right = deque(following[1])
        elif not cancel(left, right):
            break
        elif not left and not right:
            taken, kept = at, kept + len(ahead)
            agreed.append(_Agreed(taken, kept, ahead[-1][0].seq))
            ahead = []
    # What follows and says nothing stays if they repeat it, or if it is an exchange of our own.
    place, calling = kept, False
    for record, points in chain(ahead, ours):
        if points:
            return taken, kept
        message, place = message_of(record), place + 1
        calling = bool(message.tool_calls)
        if taken < len(theirs) and _is_repeated(message, theirs[taken]):
            taken, kept = taken + 1, place
        elif message.tool_results:
            kept = place
    return taken, place if calling else kept


def _is_repeated(ours: Message, theirs: Message) -> bool:
    return theirs.role == ours.role and theirs.text == ours.text and not essence(theirs)


def _copy(value: Any) -> Any:
    """A copy to compare with next time, since the caller may change the original in place."""
    if hasattr(value, "model_copy"):
        return value.model_copy(deep=True)
    if isinstance(value, dict):
        try:
            return msgspec.to_builtins(value)
        except (TypeError, ValueError):
            pass
    return copy.deepcopy(value)
