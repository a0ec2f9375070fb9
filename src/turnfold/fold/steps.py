"""Repair: any history becomes whole steps, in which each call is followed by exactly one result."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from turnfold.calls.outcomes import has_failed
from turnfold.fold.items import Item
from turnfold.fold.passages import Reading
from turnfold.messages import ToolCall, ToolResult, text_of

REACH = 3
"""How many turns back a result may still move to join its call."""


@dataclass(slots=True)
class Piece:
    """Some parts of a message. Each result is a piece of its own."""

    item: Item
    parts: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.item.size if self.is_whole else self.item.size_of(self.parts)

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == len(self.item.tokens)


@dataclass(slots=True)
class Exchange:
    call: ToolCall
    caller: Item
    part: int
    turn: int
    result: Piece | None = None

    @property
    def reading(self) -> Reading:
        return self.caller.readings[self.part]

    @property
    def failed(self) -> bool:
        answer = self.result and self.result.item.message.parts[self.result.parts[0]]
        return isinstance(answer, ToolResult) and has_failed(text_of(answer), answer.is_error)


@dataclass(slots=True)
class Step:
    """A model's turn with its results, a user's message, or an aside, which becomes a notice.

    An aside is a system message after the first turn, or a result that answers nothing.
    """

    kind: Literal["turn", "user", "aside"]
    said: list[Piece]
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def pieces(self) -> Iterator[Piece]:
        yield from self.said
        yield from (exchange.result for exchange in self.exchanges if exchange.result)

    @property
    def seq(self) -> int:
        return self.said[0].item.seq


def repair(items: Iterable[Item]) -> list[Step]:
    steps: list[Step] = []
    waiting: dict[str, deque[Exchange]] = {}
    turns, in_turn = 0, False
    for item in items:
        parts, role = item.message.parts, item.message.role
        if role == "assistant":
            if not in_turn:
                turns += 1
                steps.append(Step("turn", []))
            steps[-1].said.append(Piece(item, tuple(range(len(parts)))))
            for index, call in enumerate(parts):
                if not isinstance(call, ToolCall):
                    continue
                queue = waiting.setdefault(call.id, deque())
                if queue and queue[0].turn != turns:
                    queue.clear()  # the id is being used again
                queue.append(Exchange(call, item, index, turns))
                steps[-1].exchanges.append(queue[-1])
        else:
            for index, part in enumerate(parts):
                if isinstance(part, ToolResult):
                    asked = waiting.get(part.call_id)
                    if asked and turns - asked[0].turn < REACH:
                        asked.popleft().result = Piece(item, (index,))
                    else:
                        steps.append(Step("aside", [Piece(item, (index,))]))
            if role != "tool":
                rest = tuple(i for i, part in enumerate(parts) if not isinstance(part, ToolResult))
                steps.append(Step("user" if role == "user" else "aside", [Piece(item, rest)]))
        in_turn = role == "assistant"
    return steps
