"""The one matcher of histories: how a caller's own list of messages stands to the recorded one.

Clients do not send back what they were given. They merge and split messages, drop reasoning, move
cache markers and respace JSON. So messages are not compared. Each is reduced to its *points*: the
words, calls and results in it, spelled one way. Both histories become streams of points, and equal
points cancel from the front until the streams differ.

Whenever both sides run out of points at the end of a message, they *agree* up to there. The last
such place decides: the recorded messages before it are kept, those after it are hidden, and the
rest of the caller's list is new. Places of agreement are remembered, so the next list is compared
only from the last one that still holds.

Calls to turnfold's own tools, and their results, have no points unless the caller has them too:
behind the proxy, a client never sees them.

An adapter asks for an *exact* match. Its framework keeps every message as it was made, and must
get each back as the object that it gave. There a whole message is one point, and none is skipped.

A framework may also put a message into one request that its history lacks, such as a line with the
time. `additions` finds those, by comparing the two lists as multisets.

What is hidden is taken back, unless the caller has compacted it: see `_is_compaction`.
"""

import copy
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, takewhile
from typing import Any, NamedTuple

import msgspec

from turnfold.conversation.core import Core
from turnfold.conversation.recorder import Recorder
from turnfold.events.core import Rewound, Span
from turnfold.events.log import Record
from turnfold.formats.call_ids import given_id
from turnfold.formats.plain import MARKERS
from turnfold.formats.reader import read, require_list
from turnfold.messages import (
    OWN_TOOLS,
    Format,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
    has_compaction,
)
from turnfold.state.history import backwards, between, forwards, message_of

_SAYS_SUMMARY = re.compile(r"summar|compact", re.IGNORECASE)
_WORDS = "words"
_NEAR = 8
"""How many messages at either end of what is hidden are searched for signs of a summary."""


class Point(NamedTuple):
    """One thing that a message says, however it is spelled."""

    kind: str
    says: tuple[str, ...]
    id: str = ""


def essence(message: Message, hidden: set[str] | frozenset[str] = frozenset()) -> list[Point]:
    """What a message says, without its reasoning and the calls and results in `hidden`."""
    said = [part for part in message.parts if isinstance(part, Text | Media | Opaque)]
    if message.role == "assistant":
        words = [Point(_WORDS, (text,)) for part in said if (text := _content(part).strip())]
        return words + [_call(call) for call in message.tool_calls if call.id not in hidden]
    results = [_result(r) for r in message.tool_results if r.call_id not in hidden]
    return results if message.role == "tool" else [*results, Point(message.role, _contents(said))]


def whole(message: Message) -> list[Point]:
    """The message as a single point, with its reasoning."""
    thoughts = (part.text for part in message.parts if isinstance(part, Reasoning))
    said = (text for point in essence(message) for text in (point.kind, point.id, *point.says))
    return [Point(message.role, (*thoughts, *said))]


def additions(history: Sequence[Hashable], request: Sequence[Hashable]) -> set[int]:
    """The places in a request of what was only put in. What replaces something else is an edit."""
    left, origins = Counter(history), list[int | None]()
    places = {mark: deque[int]() for mark in left}
    for place, mark in enumerate(history):
        places[mark].append(place)
    for mark in request:
        origins.append(places[mark].popleft() if left[mark] > 0 else None)
        left[mark] -= 1
    edges, found = [-1, *origins, len(history)], set[int]()
    for is_new, group in groupby(range(len(request)), lambda place: origins[place] is None):
        run = list(group)
        if is_new and edges[run[-1] + 2] == (edges[run[0]] or 0) + 1:
            found.update(run)
    return found


def _contents(parts: Iterable[Part]) -> tuple[str, ...]:
    return tuple(filter(None, map(_content, parts)))


def _content(part: Part) -> str:
    if isinstance(part, Media):
        return part.url or _canonical(part.raw)
    if isinstance(part, Opaque):
        return _canonical({k: v for k, v in part.raw.items() if k not in ("id", "status")})
    return part.text if isinstance(part, Text) else ""


def _canonical(value: Any) -> str:
    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {k: cleaned(v) for k, v in item.items() if v is not None and k not in MARKERS}
        return [cleaned(inner) for inner in item] if isinstance(item, list) else item

    return json.dumps(cleaned(value), sort_keys=True)


def _call(call: ToolCall) -> Point:
    arguments = arguments_of(call)
    text = call.arguments if arguments is None else json.dumps(arguments, sort_keys=True)
    return Point("call", (call.name, text), given_id(call.id))


def _result(result: ToolResult) -> Point:
    return Point("result", _contents(result.content), given_id(result.call_id))


def _cancel(left: deque[Point], right: deque[Point]) -> bool:
    """Remove what both sides start with. False if they start differently.

    A reply's text may be split into blocks anywhere, so one side's may be the start of the other's.
    """
    one, other = left[0], right[0]
    if one[:2] == other[:2] and (one.id == other.id or not (one.id and other.id)):
        left.popleft()
        right.popleft()
        return True
    for short, long in ((left, right), (right, left)):
        if one.kind == other.kind == _WORDS and long[0].says[0].startswith(short[0].says[0]):
            rest = long[0].says[0][len(short.popleft().says[0]) :]
            long[0] = Point(_WORDS, (rest.lstrip(),))
            return True
    return False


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
    rewind: Rewound | None
    """The event that hides the rest of the history, if there is any."""
    same: int
    """How many of its values were in the last list."""
    read: list[list[Message]]
    agreed: list[_Agreed]
    basis: tuple[object, int]
    """The last list's state and the log's head, as they were at the time."""

    @property
    def compacted(self) -> bool:
        """Whether `new` holds a summary of the messages that are not kept."""
        return bool(self.rewind and self.rewind.compacted)


class Syncer:
    """Remembers the last list, so that only what follows the part in common is read again."""

    def __init__(self, core: Core, recorder: Recorder) -> None:
        self._core, self._log, self._context = core, core.log, core.context
        self._recorder = recorder
        self._values: list[Any] = []
        self._read: list[list[Message]] = []
        self._agreed: list[_Agreed] = []
        self._holds_for: tuple[Format | None, bool, int] = (None, False, 0)

    def sync(
        self,
        history: Iterable[Any],
        format: Format | None,
        found: Difference | None = None,
        exact: bool = False,
    ) -> list[Message]:
        """`found` is an earlier `compare` of this very list, to be used if it still holds."""
        values = list(require_list(history))
        with self._log.writing():
            if not (found and found.basis[0] is self._read and found.basis[1] == self._log.head):
                found = self.compare(values, format, exact)
            self._values[found.same :] = map(_copy, values[found.same :])
            self._read, self._agreed = found.read, found.agreed
            self._holds_for = format, exact, self._log.rollbacks
            if found.system:
                self._recorder.set_system(found.system)
            if found.rewind:
                self._log.emit(found.rewind)
            recorded = self._recorder.record(found.new)
            before = sum(map(len, found.read)) - len(recorded)
            places = [
                _Agreed(before + count, found.kept + count, self._log.seq_of(message.ref))
                for count, message in enumerate(recorded, 1)
            ]
            self._agreed += places if exact else places[-1:]
            return recorded

    @property
    def places(self) -> dict[int, int]:
        """After an exact `sync`: where in the list each message of the history is, by its `seq`."""
        return {place.seq: place.theirs - 1 for place in self._agreed}

    def compare(self, values: list[Any], format: Format | None, exact: bool = False) -> Difference:
        """What `sync` would do. It changes nothing, and is called while the log is held."""
        last = self._values if self._holds_for == (format, exact, self._log.rollbacks) else []
        changed = (i for i, (a, b) in enumerate(zip(values, last, strict=False)) if a != b)
        same = next(changed, min(len(values), len(last)))
        parsed = self._read[:same]
        unchanged = sum(map(len, parsed))
        parsed += (read(v, f"messages[{i}]", format) for i, v in enumerate(values[same:], same))
        theirs = list(chain.from_iterable(parsed))
        lead = next((i for i, m in enumerate(theirs) if m.role != "system"), len(theirs))
        spans, agreed = self._core.history.spans, self._agreed[:]
        while agreed and not (
            lead < agreed[-1].theirs <= unchanged
            and any(span.first <= agreed[-1].seq <= span.last for span in reversed(spans))
        ):
            agreed.pop()
        start = agreed[-1] if agreed else _Agreed(lead, 0, 0)
        rest = theirs[start.theirs :]
        known = {call.id or repr(_call(call)) for message in rest for call in message.tool_calls}
        known |= {result.call_id for message in rest for result in message.tool_results}
        records = forwards(self._log, spans, start.ours)
        ours = _as_they_see_it(records, known)
        if exact:
            ours = ((record, whole(message_of(record))) for record in records)
        taken, kept = _match(theirs, ours, whole if exact else essence, start, agreed)
        new, basis = theirs[taken:], (self._read, self._log.head)
        rewind = self._rewind(spans, kept, new)
        return Difference(theirs[:lead], kept, new, rewind, same, parsed, agreed, basis)

    def _rewind(self, spans: Sequence[Span], kept: int, new: list[Message]) -> Rewound | None:
        log, hidden = self._log, sum(span.count for span in spans) - kept
        if not hidden:
            return None
        upto = between(log, spans, kept - 1, kept)[0].seq if kept else 0
        if hidden > len(new) > 0 and any(map(_is_summary, new)):
            replaced = list(islice(backwards(log, spans), hidden))
            if _is_compaction(new, list(map(message_of, replaced))):
                said = {tuple(essence(message)) for message in new}
                again = takewhile(lambda r: tuple(essence(message_of(r))) in said, replaced)
                repeated = min((record.seq for record in again), default=0)
                return Rewound(self._context, upto, compacted=True, repeated=repeated)
        oldest = map(message_of, between(log, spans, kept, kept + min(hidden, _NEAR)))
        summaries = [essence(message) for message in oldest if _is_summary(message)]
        stays = any(essence(message) in summaries for message in new[:_NEAR])
        return Rewound(self._context, upto, summary_stays=stays)


_Ours = tuple[Record, list[Point]]


def _as_they_see_it(records: Iterable[Record], known: set[str]) -> Iterator[_Ours]:
    """Essences without turnfold's own exchanges, unless the caller has those too."""
    hidden: set[str] = set()
    for record in records:
        message = message_of(record)
        for call in message.tool_calls:
            if repr(_call(call)) in known:  # a call without an id is known by what it says
                known.add(call.id)
            own = call.name in OWN_TOOLS and call.id not in known
            (hidden.add if own else hidden.discard)(call.id)
        answers = message.tool_results
        hidden.update(r.call_id for r in answers if r.name in OWN_TOOLS and r.call_id not in known)
        yield record, essence(message, hidden)


def _match(
    theirs: Sequence[Message],
    ours: Iterator[_Ours],
    points_of: Callable[[Message], list[Point]],
    start: _Agreed,
    agreed: list[_Agreed],
) -> tuple[int, int]:
    """How many messages of each side agree. Adds each place of agreement to `agreed`."""
    taken, kept, _ = start
    at, ahead = taken, list[_Ours]()
    left, right = deque[Point](), deque[Point]()
    while True:
        if not left:
            if at == len(theirs):
                break
            left, at = deque(points_of(theirs[at])), at + 1
        elif not right:
            if (following := next(ours, None)) is None:
                break
            ahead.append(following)
            right = deque(following[1])
        elif not _cancel(left, right):
            break
        elif not left and not right:
            taken, kept = at, kept + len(ahead)
            agreed.append(_Agreed(taken, kept, ahead[-1][0].seq))
            ahead = []
    # Recorded messages with no points may follow the last agreement. One that holds only reasoning
    # is kept if the caller's list has it too. A call to our own tools is kept with its result.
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


def _is_compaction(new: Sequence[Message], replaced: Sequence[Message]) -> bool:
    """Whether a shorter list sums up the history that it replaces, given newest first.

    A provider marks its compaction. A client's shows in a message that calls itself a summary, and
    either repeats a reply (the model wrote the summary) or is followed by the newest messages. In
    doubt it is an edit, since text that was taken back must never return.
    """
    before = list(map(essence, replaced))
    for place, message in enumerate(new):
        # A provider's item was first recorded as a reply. It counts when what came before it goes.
        if has_compaction(message) and essence(message) not in before[::-1][: place + 1]:
            return True
    # A message that was already in the history sums nothing up now, whatever words it has.
    if not (summaries := [m for m in new if _is_summary(m) and essence(m) not in before]):
        return False
    newest, phrases = replaced[:_NEAR], _phrases("\n".join(m.content for m in summaries))
    replies = (_phrases(m.content) for m in newest if m.role == "assistant")
    if any(len(phrases & reply) * 3 > len(reply) for reply in replies):
        return True
    tail = list(filter(None, before))[:2]
    return any(essence(message) in tail for message in new[new.index(summaries[0]) + 1 :])


def _is_summary(message: Message) -> bool:
    says_so = message.role != "tool" and _SAYS_SUMMARY.search(message.content, 0, 600)
    return bool(says_so) or has_compaction(message)


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False))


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
