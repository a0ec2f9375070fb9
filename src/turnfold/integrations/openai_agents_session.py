"""A conversation as the list of Responses items that the OpenAI Agents SDK saves and sends.

The main context holds what the SDK has saved, and serves each request that continues it. A request
that does not, because a filter, a limit or a handoff has left something out, is served by a private
context instead, from which the saved items cannot be searched. A subagent has one of its own.

An item may be needed before the SDK saves it: a call must be on record before it runs. It is then
recorded *early*, and the next save either confirms it or takes it back.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from turnfold.errors import InvalidInput
from turnfold.formats.plain import plain
from turnfold.formats.reader import read_all
from turnfold.integrations.mirror import Piece, Request, Run
from turnfold.integrations.openai_agents_messages import as_items, input_of, is_item
from turnfold.integrations.setup import Caller, Place, Setup, caller
from turnfold.messages import READING_TOOLS, Json, Message

FILTERED = "filtered"
_EARLY = "recorded_early"
"""In a reply's response: how many items the reply has. Until a result follows, none is saved."""


class Stream(Run):
    """A context that follows the requests of one agent."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.mirror, lambda item: plain(item, "input"), "responses")
        self.place = place


class Saved(Stream):
    """The main context, which is the session if the SDK saves to it."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.is_session = False
        self._lock = place.mirror.lock
        self._saved: int | None = None
        """How many messages of the history are saved, if early ones follow them."""
        self._cut_off: dict[int, Json] = {}
        """By their places, the items of calls that began in a run that never saved them."""
        self._reply: list[Any] = []
        self._response: Json | None = None

    @cached_property
    def filtered(self) -> Stream:
        """For the requests that do not continue this context."""
        mirror = self.place.setup.beside(self.place.name, self.mirror, FILTERED)
        return Stream(replace(self.place, mirror=mirror))

    def get(self, limit: int | None) -> list[Any]:
        if limit is not None and type(limit) is not int:
            raise InvalidInput(f"limit must be a whole number or None, not {limit!r}.")
        with self._lock:
            self.is_session = True
            items = plain(as_items([*self._system_items(), *self._kept().values()]), "items")
        return list(items if limit is None or limit < 0 else items[max(0, len(items) - limit) :])

    def add(self, items: Iterable[Any]) -> None:
        with self._lock:
            self.is_session = True
            new = [message.original for message in read_all(items, "responses")]
            if new and self._saved is not None:
                early = self.port.after(self._saved)
                pairs = zip(early, new, strict=False)
                same = len(list(takewhile(lambda pair: pair[0].original == pair[1], pairs)))
                self._saved, early, new = self._saved + same, early[same:], new[same:]
                if new and early:
                    self._take_back(early, new)
                if new or not early:
                    self._saved = None
            self._record(new, {})

    def pop(self) -> Json | None:
        self._forget_filtered()
        with self._lock:
            if kept := self._kept():
                place, last = kept.popitem()
                self._rewind(place)
                return next(reversed(as_items([last])), None)
            if given := self._system_items():
                self.port.set_system(self.port.system[:-1])
            return given[-1].original if given else None

    def clear(self) -> None:
        self._forget_filtered()
        with self._lock:
            self._rewind(0)
            if self._system_items():
                self.port.set_system([m for m in self.port.system if not is_item(m)])

    def continues(self, instructions: str, request: Request) -> bool:
        """Whether the request has all that is saved. If so, it gains any call that was cut off."""
        if not self.is_session:
            return True
        if [p.value for p in request.system] != [m.original for m in self._system_items()]:
            return False
        turns, asides = list(request.turns), request.asides
        for place, item in self._cut_off.items():
            turns.insert(place, Piece(item, None, item))
            asides = {at + (at >= place): each for at, each in asides.items()}
        values = [*self.lead(instructions, request), *(piece.value for piece in turns)]
        saved = self.port.status.length if self._saved is None else self._saved
        if self.port.compare(values, "responses", exact=True).kept < saved:
            return False
        request.turns, request.asides = turns, asides
        self._saved = saved if len(turns) > saved else None
        return True

    def replied(self, given: Sequence[Any], response: Json | None) -> None:
        """A session waits, because a guardrail may yet keep the reply out of the history."""
        with self._lock:
            self._reply, self._response = list(given), response
            if not self.is_session:
                self._record(self._reply, {})

    def refusal(self, name: str, arguments: Any, history: Sequence[Any] | None = None) -> str:
        """A call is about to run, so it is recorded: after a crash its outcome is unknown."""
        with self._lock:
            if self._reply and self._saved is None:
                self._saved = self.port.status.length
            self._record(self._reply, {_EARLY: len(self._reply)})
        return super().refusal(name, arguments)

    def _forget_filtered(self) -> None:
        """It has copies of the items, and the notes that were saved in its turns."""
        if self.port.has_context(FILTERED):
            self.filtered.mirror.context.rewind(0)

    def _record(self, items: list[Any], facts: Json) -> None:
        if items:
            self.port.reply(items, "responses", {**(self._response or {}), **facts})
            self._reply, self._response = [], None

    def _take_back(self, early: list[Message], new: list[Json]) -> None:
        """Unless they are calls that began in an earlier run, of which the model must be told."""
        begun = {call.id for message in early for call in message.tool_calls}
        is_cut_off = _EARLY in (early[-1].response or {})
        if is_cut_off and begun.isdisjoint(item.get("call_id") for item in new):
            self._saved = None
            self._kept()
        else:
            self._rewind(self._saved or 0)

    def _rewind(self, length: int) -> None:
        self.mirror.context.rewind(self.port.status.system + length)
        self._saved = None
        self._cut_off = {place: item for place, item in self._cut_off.items() if place < length}

    def _kept(self) -> dict[int, Message]:
        """The saved messages by their places. It notes those that were cut off."""
        history = self.port.after(0)[: self._saved]
        kept, self._cut_off = dict(enumerate(history)), {}
        for end, message in enumerate(history, 1):
            if end == len(history) or history[end].role != "tool":
                for place in range(end - (message.response or {}).get(_EARLY, 0), end):
                    self._cut_off[place] = kept.pop(place).original
        return kept

    def _system_items(self) -> list[Message]:
        """The system prompt holds the agent's instructions, and then what was saved as items."""
        return list(filter(is_item, self.port.system))


class Items:
    """One session's contexts."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_attached = False
        self._subagents = WeakKeyDictionary[Caller, Stream]()
        self._main: Saved | None = None
        self._lock = threading.RLock()

    @property
    def main(self) -> Saved:
        with self._lock:
            if self._main is None or not self._main.port.exists:
                self._main = Saved(self.setup.place(may_serve=False))
            return self._main

    @property
    def caller(self) -> Caller | None:
        """The call of this session's run inside which we are."""
        above = caller.get()
        return above if above and above.place.setup is self.setup else None

    @property
    def functions(self) -> list[Json]:
        """turnfold's tools. A subagent is isolated, so it has no plan and no notes."""
        return [f for f in self.setup.functions if f["name"] in READING_TOOLS or not self.caller]

    def current(self) -> Stream:
        if not (above := self.caller):
            return self.main
        with self._lock:
            if above not in self._subagents:
                self._subagents[above] = Stream(self.setup.below(above, isolated=True, settings={}))
            return self._subagents[above]

    def fitted(
        self, instructions: str, history: Sequence[Any], asked: Sequence[Any], tools: list[Json]
    ) -> tuple[Stream | None, list[Json], str]:
        """The context that serves a request, and the input and the instructions to send."""
        stream = self.current()
        with stream.mirror.lock:
            request = stream.take_apart(history, asked)
            if _lacks_calls(request):  # the provider keeps the rest of the history
                return None, list(asked), instructions
            if isinstance(stream, Saved) and not stream.continues(instructions, request):
                stream = stream.filtered
                request = stream.take_apart(history, asked)
            instructions, shown = stream.shown(instructions, request, tools)
            return stream, input_of(shown), instructions


def _lacks_calls(request: Request) -> bool:
    items = [piece.value for piece in request.turns if "call_id" in piece.value]
    calls = {item["call_id"] for item in items if not item.get("type", "").endswith("_output")}
    return any(item["call_id"] not in calls for item in items)
