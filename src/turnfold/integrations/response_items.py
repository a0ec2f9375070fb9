"""A conversation as the list of Responses items that the OpenAI Agents SDK keeps and sends.

The SDK tells of an item up to three times: in a reply, in a request and when it saves. Whichever
comes first when the item is needed records it, and the others are recognised.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from turnfold.conversation.context import Context, engine_of, log_of
from turnfold.conversation.matching import Point, essence
from turnfold.errors import InvalidInput
from turnfold.formats.reading import read, read_all
from turnfold.formats.writing import joined
from turnfold.integrations import link
from turnfold.integrations.response_input import cut_input, next_input
from turnfold.messages import Json, Message, Reasoning, ToolCall, ToolResult

Mark = tuple[Point, ...]
"""What tells one item from another. Its first point has its kind."""


class Items:
    def __init__(self, setup: link.Setup) -> None:
        self._setup = setup
        self._lock = threading.RLock()
        self._is_session = False
        """Whether the SDK saves here. If not, each request's input is the history."""
        self._early = Counter[Mark]()
        """What is recorded, and has not yet been saved by the SDK."""
        self._prompted = False
        """Whether the last request was a recorded prompt, so that its usage measures one."""
        self._reply: list[Json] = []
        self._used: Json | None = None
        self._marks: list[tuple[str, list[Mark]]] = []
        self._seen: dict[int, tuple[Json, Mark]] = {}

    @cached_property
    def conversation(self) -> Context:
        return self._setup.conversation()

    def get(self, limit: int | None) -> list[Json]:
        if limit is not None and type(limit) is not int:
            raise InvalidInput(f"limit must be a whole number or None, not {limit!r}.")
        self._is_session = True
        messages = self.conversation.messages
        if limit is None or limit < 0:
            return _items(messages)
        return _items(messages[-limit:])[-limit:] if limit else []

    def add(self, items: Iterable[Any]) -> None:
        with self._lock:
            self._is_session = True
            # A run that was paused for approval may have been recorded by another process.
            waiting = Counter((_point(call),) for call in self.conversation.pending_calls)
            known, new = self._early | waiting, []
            for message in read_all(items, "responses"):
                if known[mark := _mark(message)]:
                    known[mark] -= 1
                else:
                    new.append(message.original)
            self._record(new)
            self._early &= known

    def pop(self) -> Json | None:
        with self._lock, log_of(self.conversation).writing():
            self._early.clear()
            messages = self.conversation.messages
            if len(messages) > len(engine_of(self.conversation).history.system):
                self.conversation.rewind(len(messages) - 1)
                return next(reversed(_items(messages[-1:])), None)
            instructions, given = self._system()
            if given:
                self._set_system(instructions, given[:-1])
            return given[-1].original if given else None

    def clear(self) -> None:
        with self._lock, log_of(self.conversation).writing():
            self._early.clear()
            self.conversation.rewind(0)
            instructions, given = self._system()
            if given:
                self._set_system(instructions, [])

    def heard(self, reply: Sequence[Any], used: Json) -> None:
        """A session waits, because a guardrail may yet keep the reply out of the history."""
        with self._lock:
            self._reply, self._used = list(reply), used if self._prompted else None
            if not self._is_session:
                self._record(self._reply)

    def refusal(self, name: str, arguments: str) -> str:
        """A call is about to run, so it is recorded: after a crash its outcome is unknown."""
        with self._lock:
            self._record_early(self._reply)
        return link.refusal(self.conversation, name, arguments)

    def fitted(
        self, given: Sequence[Any], instructions: str | None, tools: list[Json]
    ) -> tuple[list[Json], str | None]:
        """The input and the instructions to send."""
        with self._lock:
            conversation, marks = self.conversation, self._marks_of(given)
            self._prompted = False
            if _unpaired(marks, "result", "call"):  # the provider keeps the rest of the history
                return list(given), instructions
            said = [{"role": "system", "content": instructions}] if instructions else []
            rules = read_all(said)
            if not self._is_session:
                conversation.sync([*rules, *given], format="responses")
            elif (new := self._unsaved(given, marks)) is None:
                # A filter or a limit has left something out, which no digest may bring back.
                budget = engine_of(conversation).settings.budget
                return cut_input(given, budget, tools, instructions), instructions
            else:
                self._record_early(new)
                if rules:
                    self._set_system(rules, self._system()[1])
            items = next_input(conversation, tools)
            self._prompted, stored = True, self._system()[0]
            text = instructions or "\n\n".join(message.content for message in stored)
            return items[len(stored) or len(rules) :], text or None

    def _record(self, items: list[Json]) -> None:
        if items:
            link.record(self.conversation, items, self._used, "responses")
            self._reply, self._used = [], None

    def _record_early(self, items: list[Json]) -> None:
        self._record(items)
        self._early.update(map(_mark, read_all(items, "responses")))

    def _unsaved(self, given: Sequence[Json], marks: list[Mark]) -> list[Json] | None:
        """What the input has beyond the history, or None if it lacks some of the history."""
        messages = self.conversation.messages
        start, known = len(engine_of(self.conversation).history.system), self._marks
        while known and not (
            start + len(known) <= len(messages)
            and messages[start + len(known) - 1].ref == known[-1][0]
        ):
            known.pop()
        for message in messages[start + len(known) :]:
            known.append((message.ref, list(map(_mark, read_all(_items([message]), "responses")))))
        ours = [*map(_mark, self._system()[1]), *(mark for _, each in known for mark in each)]
        left, new = Counter(ours), []
        for item, mark in zip(given, marks, strict=True):
            if left[mark]:
                left[mark] -= 1
            else:
                new.append(item)
        # The SDK leaves out calls that have no result, and the reasoning that led to them.
        spared = _unpaired(ours, "call", "result")
        lacking = (mark[0] for mark in +left if mark[0].kind != "reasoning")
        return new if all(p.kind == "call" and p.id in spared for p in lacking) else None

    def _marks_of(self, items: Sequence[Json]) -> list[Mark]:
        # Each item is held, so that its id cannot pass to another.
        known = self._seen
        self._seen = {
            id(item): known.get(id(item)) or (item, _mark(read(item, "input", "responses")[0]))
            for item in items
        }
        return [self._seen[id(item)][1] for item in items]

    def _system(self) -> tuple[list[Message], list[Message]]:
        """The system prompt: the agent's instructions, and what was added as items."""
        with log_of(self.conversation).reading():
            system = self.conversation.messages[: len(engine_of(self.conversation).history.system)]
        return [m for m in system if not _is_item(m)], [m for m in system if _is_item(m)]

    def _set_system(self, instructions: list[Message], given: list[Message]) -> None:
        recorder = engine_of(self.conversation).recorder
        if instructions or given:
            recorder.set_system([*instructions, *given])
        else:
            recorder.clear_system()


def _is_item(message: Message) -> bool:
    return message.format == "responses"


def _point(call: ToolCall) -> Point:
    return Point("call", (call.name,), call.id)


def _mark(message: Message) -> Mark:
    if message.tool_calls:
        return tuple(map(_point, message.tool_calls))
    if any(isinstance(part, Reasoning) for part in message.parts):
        return (Point("reasoning", (message.text,)),)
    return tuple(essence(message)) or (Point(message.role, ()),)


def _unpaired(marks: Sequence[Mark], kind: str, other: str) -> set[str]:
    def ids(wanted: str) -> set[str]:
        return {mark[0].id for mark in marks if mark[0].kind == wanted}

    return ids(kind) - ids(other)


def _items(messages: Iterable[Message]) -> list[Json]:
    """Items as they were added. What was recorded in another format is translated."""
    items: list[Json] = []
    for message in messages:
        if _is_item(message):
            items.append(message.original)
        elif message.role != "system":
            items += (
                {"type": "function_call_output", "call_id": r.call_id, "output": joined(r.content)}
                for r in message.tool_results
            )
            said = [
                p for p in message.parts if not isinstance(p, Reasoning | ToolCall | ToolResult)
            ]
            items += [{"role": message.role, "content": joined(said)}] if said else []
            items += (
                {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
                for c in message.tool_calls
            )
    return items
