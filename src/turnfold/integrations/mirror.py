"""A context that mirrors a framework's history, and one run of an agent on it.

A framework has two lists: its *history*, and the *request* that its middleware makes of it for one
model call. The context is made to match the request, so whatever was removed or redacted on the way
is taken back. Only what was merely put in, such as a line with the time, stays out of the context.
It is counted, and goes back in its place.

The lists hold *pieces*: the framework's own objects, each of which is recorded as one message or
none. A piece that the prompt shows whole goes back as the very same object.
"""

import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from turnfold.conversation.context import Context
from turnfold.conversation.matcher import additions, whole
from turnfold.conversation.port import Port
from turnfold.formats.call_ids import given_id
from turnfold.formats.provider import Usage
from turnfold.formats.reader import read_all
from turnfold.formats.writer import PAUSE
from turnfold.integrations.native import key_of, noted
from turnfold.messages import (
    NATIVE,
    OWN_TOOLS,
    READING_TOOLS,
    Format,
    Json,
    Message,
    Text,
    arguments_of,
)
from turnfold.text import safe_text
from turnfold.tokens import MESSAGE_OVERHEAD

_ATTEMPTS = 4
"""How often one request is made while the provider finds it too long."""
_SYSTEM_ROLES = ("system", "developer")
_TELLING_FIELDS = ("id", "timestamp", "content", "parts", "args", "tool_calls", "tool_call_id")


class Mirror:
    """One context, which outlives the runs on it. `path` is its name; the main one has none."""

    def __init__(self, context: Context, path: str = "") -> None:
        self.context, self.path = context, path
        self.port = Port(context)
        self.lock = threading.RLock()
        self.pieces: dict[Hashable, Piece] = {}
        """Those of the last request, by their marks, so that each is converted once."""
        self.latest: Any = None
        """The adapter's own record of the newest run."""


class Piece(NamedTuple):
    given: Any
    mark: Hashable
    value: Json
    """What is recorded for it. Empty for a piece that only steers the framework."""

    @property
    def role(self) -> str:
        return str(self.value.get("role", ""))


class Shown(NamedTuple):
    """One item of a fitted request. Either field may be None, but not both."""

    given: Any
    message: Message | None
    notices: list[str] | None
    """What the prompt has added to the message, or None if it has changed it in another way."""


@dataclass(slots=True)
class Request:
    """A request, taken apart."""

    system: list[Piece]
    turns: list[Piece]
    asides: dict[int, list[Piece]]
    """What is not recorded, by the place in `turns` before which it stands."""


class Run:
    def __init__(
        self, mirror: Mirror, convert: Callable[[Any], Json], format: Format = "openai"
    ) -> None:
        self.mirror, self.port = mirror, mirror.port
        self._convert, self._format = convert, format
        self._earlier: list[Piece] = []
        self._opening = ""
        """The key of the run's first message, if the run follows the recorded history."""
        self._last: tuple[list[Piece], Request] | None = None
        self._settled: list[Json] = []
        self._left_at: list[str] | None = None
        self._answers: dict[str, tuple[str, bool]] = {}

    def follow(self, given: Sequence[Any]) -> None:
        """Find the recorded history that comes before the list that the run starts with.

        A list with no reply in it is new input, and follows all of it. A list that starts with such
        input, because an earlier run returned it, stands where that did. Any other stands alone.
        """
        turns = [p.value for p in self._pieces(given) if p.value and p.role not in _SYSTEM_ROLES]
        if not turns:
            return
        recorded, key = self.port.after(0), key_of(turns[0])
        if any(turn["role"] == "assistant" for turn in turns):
            openings = (m.original.get(NATIVE, {}).get("opens") for m in recorded)
            places = [place for place, opens in enumerate(openings) if key and opens == key]
            if not places:
                return
            del recorded[places[-1] :]
        elif list(map(whole, recorded[-len(turns) :])) == list(map(whole, read_all(turns))):
            del recorded[-len(turns) :]  # it got no reply last time, and is being tried again
        self._earlier = [Piece(None, None, message.original) for message in recorded]
        self._opening = key

    # One model call

    def fitted(
        self, instructions: str, history: Sequence[Any], asked: Sequence[Any], tools: list[Json]
    ) -> tuple[str, list[Shown]]:
        """Record the request, and give the instructions and the messages to send instead."""
        with self.mirror.lock:
            return self.shown(instructions, self.take_apart(history, asked), tools)

    def take_apart(self, history: Sequence[Any], asked: Sequence[Any]) -> Request:
        kept = self._pieces(history)
        is_same = len(history) == len(asked) and all(map(operator.is_, history, asked))
        pieces = kept if is_same else self._pieces(asked)
        if self._last:
            self._note_additions(pieces)
        self.mirror.pieces = {piece.mark: piece for piece in (*kept, *pieces)}
        system, pieces = _split(pieces)
        marks = [piece.mark for piece in _split(kept)[1]]
        added = additions(marks, [piece.mark for piece in pieces])
        # Made-up turns must be paired and folded like real ones, and so must a very long text.
        if any(pieces[place].role not in ("user", *_SYSTEM_ROLES) for place in added) or (
            added and self._size([pieces[p] for p in added]) > self.port.status.budget // 2
        ):
            added = set()
        request = Request(system, [], {})
        for place, piece in enumerate(pieces):
            if place in added or not piece.value:
                request.asides.setdefault(len(request.turns), []).append(piece)
            else:
                request.turns.append(piece)
        self._last, self._answers = (kept, request), {}
        return request

    def shown(
        self, instructions: str, request: Request, tools: list[Json]
    ) -> tuple[str, list[Shown]]:
        lead = self.lead(instructions, request)
        earlier, turns = self._joined(request.turns)
        asides = dict(request.asides)
        prompt = self.port.begin(
            [*lead, *(piece.value for piece in (*earlier, *turns))],
            tools,
            self._format,
            keep_system=False,
            exact=True,
            beside=self._size([piece for each in asides.values() for piece in each]),
        )
        shown = [Shown(piece.given, None, []) for piece in request.system]
        last = at = -1
        for message, place in self.port.placed(prompt):
            if message is PAUSE or (place is None and message.role == "system"):
                continue
            last, at = max(last, at), -1 if place is None else place - len(lead) - len(earlier)
            if message.stands_for:  # a notice that quotes a message, which may go as it came
                message = message.stands_for
                later = range(last + 1, len(turns))
                at = next((n for n in later if turns[n].value == message.original), -1)
            while asides and (first := next(iter(asides))) <= at:
                shown += (Shown(piece.given, None, []) for piece in asides.pop(first))
            given = turns[at].given if at >= 0 else None
            shown.append(Shown(given, message, self._notices_in(message)))
        shown += (Shown(piece.given, None, []) for each in asides.values() for piece in each)
        rules = read_all(lead[: len(lead) - len(request.system)])
        return instructions or "\n\n".join(message.content for message in rules), shown

    def lead(self, instructions: str, request: Request) -> list[Json]:
        """The system prompt to record: the agent's, or else one that the program has stored."""
        values = [piece.value for piece in request.system]
        if instructions:
            return [noted({"role": "system", "content": instructions}, own=True), *values]
        if values and self._format != "responses":  # a session's items only add to the stored one
            return values
        stored = (m for m in self.port.system if m.content and m.format != "responses")
        return [*(m.original for m in stored if NATIVE not in m.original), *values]

    def replied(self, given: Sequence[Any], response: Json | None) -> None:
        values = [piece.value for piece in self._pieces(given) if piece.value]
        self.port.reply(values, self._format, response)
        self._left_at = self._newest()

    def should_retry(self, error: object, attempt: int) -> bool:
        """Learn from a provider's error. True if a shorter request is worth trying."""
        return self.port.refused(error) and attempt < _ATTEMPTS

    def settle(self, history: Sequence[Any], *, failed: bool = False) -> None:
        """Record what has become of the history since the last request, such as a redaction."""
        with self.mirror.lock:
            now = self._pieces(history)
            turns = _turns(now)
            if self._last:
                before, request = self._last
                old, new = {piece.mark for piece in before}, {piece.mark for piece in now}
                sent = [piece.mark for piece in request.turns]
                if failed and self.mirror.context.finished:
                    turns = request.turns
                elif sent != [piece.mark for piece in _turns(before)]:
                    # What the request left out or changed must not come back from the history.
                    stay = [p for p in request.turns if p.mark in new or p.mark not in old]
                    turns = [*stay, *(piece for piece in turns if piece.mark not in old)]
            earlier, turns = self._joined(turns)
            self._settled = [piece.value for piece in (*earlier, *turns)]
            self.port.sync(self._settled, self._format, exact=True)
            self._left_at = self._newest()

    @property
    def is_current(self) -> bool:
        """Whether nobody else has changed the history since this run last did."""
        return self._left_at == self._newest()

    def _newest(self) -> list[str]:
        return [message.ref for message in self.mirror.context.messages[-1:]]

    # One tool call

    def refusal(self, name: str, arguments: Any, history: Sequence[Any] | None = None) -> str:
        """What to answer in place of running a blocked call, which `history` ends with.

        A run that resumes here made no request. What the paused one recorded then stands.
        """
        if history is not None and (self._last or not self.mirror.context.pending_calls):
            self.settle(history)
        return self.port.refusal(name, arguments)

    def answer(self, call_id: str, name: str, arguments: Json) -> tuple[str, bool]:
        """The result of one of turnfold's tools, and whether it is an error.

        Frameworks run a reply's calls in any order. So the first of those that write to arrive
        answers the ones before it too, and their results are kept until they are asked for.
        """
        with self.mirror.lock:
            if self._settled and not self.is_current:  # the model must not search another run's
                self.port.sync(self._settled, self._format, exact=True)
            calls = [call for call in self.mirror.context.pending_calls if call.name in OWN_TOOLS]
            own = [call for call in calls if given_id(call.id) == call_id]
            mine = next((call for call in own if arguments_of(call) == arguments), None)
            if mine is None or name in READING_TOOLS:
                return self.port.answer(name, arguments)
            for call in calls[: calls.index(mine) + 1]:
                may_run = call is mine or not self.port.refusal(call.name, call.arguments)
                if may_run and call.name not in READING_TOOLS and call.id not in self._answers:
                    self._answers[call.id] = self.port.answer(call.name, arguments_of(call) or {})
            return self._answers[mine.id]

    def _pieces(self, given: Sequence[Any]) -> list[Piece]:
        known, pieces = self.mirror.pieces, []
        for each in given:
            mark = _mark(each)
            value = known[mark].value if mark in known else self._convert(each)
            pieces.append(Piece(each, mark, value))
        return pieces

    def _note_additions(self, pieces: list[Piece]) -> None:
        """In the middle of a run nobody is typing: a new user's message is the framework's."""
        for place in reversed(range(len(pieces))):
            piece = pieces[place]
            if piece.role == "assistant" or piece.mark in self.mirror.pieces:
                return
            if piece.role == "user" and NATIVE in piece.value:
                pieces[place] = piece._replace(value=noted(piece.value, added=True))

    def _joined(self, turns: list[Piece]) -> tuple[list[Piece], list[Piece]]:
        """The earlier history and the turns. Trimming the run's first message trims all before."""
        if not (self._opening and turns and self._last):
            return self._earlier if self._opening else [], turns
        kept = _turns(self._last[0])
        starts = kept and key_of(kept[0].value) == self._opening and len(turns) >= len(kept)
        if not starts and key_of(turns[0].value) != self._opening:
            return [], turns
        first = turns[0]._replace(value=noted(turns[0].value, opens=self._opening))
        return self._earlier, [first, *turns[1:]]

    def _size(self, pieces: Sequence[Piece]) -> int:
        texts = (str(p.value.get("content") or getattr(p.given, "content", "")) for p in pieces)
        return sum(MESSAGE_OVERHEAD + self.port.count(text) for text in texts)

    def _notices_in(self, message: Message) -> list[str] | None:
        if message.edited or not message.original or safe_text(message.text) != message.text:
            return None
        (original,) = read_all([message])
        was: Sequence[Any] = original.parts
        now: Sequence[Any] = message.parts
        if message.role == "tool":
            was, now = getattr(was[0], "content", ()), message.tool_results[0].content
        if len(now) < len(was):
            return None
        return [part.text for part in now[len(was) :] if isinstance(part, Text)]


def response_of(model: object, usage: Usage) -> Json:
    """What a framework reports of a model call, in the shape of a provider's response."""
    details = {
        "cached_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "cache_creation_token_details": {"ephemeral_1h_input_tokens": usage.long_cache_write},
    }
    tokens = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
    named = model if isinstance(model, str) else ""
    return {"model": named, "usage": {**tokens, "prompt_tokens_details": details}}


def _split(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    """The system messages that a list opens with, and the rest."""
    head = list(takewhile(lambda piece: piece.role in _SYSTEM_ROLES or not piece.value, pieces))
    steering = [piece for piece in head if not piece.value]
    return [piece for piece in head if piece.value], [*steering, *pieces[len(head) :]]


def _turns(pieces: list[Piece]) -> list[Piece]:
    return [piece for piece in _split(pieces)[1] if piece.value]


def _mark(given: Any) -> Hashable:
    """What an object says now. Middleware may copy a message, or change it in place."""
    if given is None or isinstance(given, str | bytes | int | float):
        return given
    if isinstance(given, dict):
        return tuple((key, _mark(value)) for key, value in given.items())
    if isinstance(given, list | tuple):
        return tuple(map(_mark, given))
    fields = getattr(given, "__dict__", {})
    told = [_mark(fields[name]) for name in _TELLING_FIELDS if name in fields]
    return type(given), *(told or [id(given)])
