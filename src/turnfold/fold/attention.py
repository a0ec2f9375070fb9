"""Guessing what the agent will use next, from what it has lately been working on.

Agents come back to the names, paths and commands that they have used, edit the files that they
have been reading and editing, and build on text that they wrote themselves. Nothing here knows any
particular tool. The weights are rough on purpose: halving or doubling one changes little.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from turnfold.fold.items import Item
from turnfold.fold.passages import Reading
from turnfold.fold.steps import Exchange, Piece, Step
from turnfold.messages import Reasoning, Text, ToolCall

HALF_LIFE = 30  # steps

SAID = 1.5  # a name in prose, against one in a call
SEEN = 0.03  # a name in a recent result
SEEN_PATH = 0.4
ANY_LINE = 0.01
FILE_LINE = 0.05  # a line of a file in focus
EDITING = 1.5  # how much more when that file is being edited, not just read
OWN_LINE = 3.0  # how much more a line counts when the agent wrote it
NEWEST_OF_TOOL = 0.4  # such as the latest to-do list, or the error being chased
SPENT = 0.3
IN_FOCUS = 0.5


@dataclass(slots=True, eq=False)
class Quotable:
    """A part of a folded message. `weight` is how likely each of its lines is to be used again."""

    item: Item
    part: int
    age: int
    weight: float
    exchange: Exchange | None = None
    stale: frozenset[str] = frozenset()
    """Lines that an edit has since taken out."""
    edited_since: bool = False

    @property
    def reading(self) -> Reading:
        return self.item.readings[self.part]


class Attention:
    """How much each name, argument value and file is on the agent's mind."""

    def __init__(self, steps: Sequence[Step], asks: Sequence[Item]) -> None:
        self._steps = steps
        self.names: defaultdict[str, float] = defaultdict(float)
        self.values: defaultdict[str, float] = defaultdict(float)
        self._edited: set[str] = set()
        self._files: defaultdict[str, float] = defaultdict(float)
        for age, step in enumerate(reversed(steps)):
            recency = 1 / (1 + age / HALF_LIFE)
            for piece in step.said:
                self._heed(piece, recency)
            for exchange in step.exchanges:
                if exchange.reading.removes:
                    self._edited |= exchange.reading.files
                values = exchange.reading.values
                for value in values:
                    self.values[value] += recency / len(values)
                if exchange.result and age < HALF_LIFE:
                    for name in exchange.result.item.readings[exchange.result.parts[0]].names:
                        self.names[name] += recency * (SEEN_PATH if "/" in name else SEEN)
        users = [ask for ask in asks if ask.message.role == "user"]
        for ask in users[:1] + users[-1:]:
            self._heed(Piece(ask, tuple(range(len(ask.tokens)))), 1.0)

    def _heed(self, piece: Piece, recency: float) -> None:
        names, files = self.names, self._files
        for index in piece.parts:
            part = piece.item.message.parts[index]
            if not isinstance(part, ToolCall | Text | Reasoning):
                continue
            reading = piece.item.readings[index]
            weight = recency / (1 + len(reading.names) / 30)
            if isinstance(part, ToolCall):
                for_file = recency * (1.5 if reading.writes else 1) / (len(reading.files) or 1)
            else:
                weight *= SAID
                for_file = weight / 2
            for file in reading.files:
                files[file] += for_file
            for name in reading.names:
                names[name] += weight

    def quotables(
        self, first: int, spent: Callable[[int], bool], depth: float
    ) -> Iterator[Quotable]:
        """What the steps before `first` offer, newest first.

        Past `depth` tokens of results, only those about a file in focus are looked into.
        """
        removed: dict[str, frozenset[str]] = {}
        tools: set[str] = set()
        for age, step in enumerate(reversed(self._steps)):
            folded = len(self._steps) - age <= first
            fading = (SPENT if spent(step.seq) else 1) / (1 + age / HALF_LIFE)
            for exchange in reversed(step.exchanges):
                call, result = exchange.reading, exchange.result
                edited = not call.files.isdisjoint(removed)
                if call.writes and not exchange.failed:
                    for file in call.files:
                        removed[file] = removed.get(file, frozenset()) | call.removes
                is_newest = exchange.call.name not in tools
                tools.add(exchange.call.name)
                if not folded:
                    continue
                focus = max((self._files[file] for file in call.files), default=0.0)
                weight = (ANY_LINE + FILE_LINE * min(focus, 3.0) ** 0.7) * fading
                weight *= 1 if call.files.isdisjoint(self._edited) else EDITING
                own = weight * OWN_LINE + NEWEST_OF_TOOL * fading * (is_newest and not call.files)
                stale = frozenset().union(*(removed.get(file, ()) for file in call.files))
                about = (exchange, stale, edited)
                own = own if result and not exchange.failed else 0.0
                if exchange.failed and is_newest:
                    weight += NEWEST_OF_TOOL * fading
                yield Quotable(exchange.caller, exchange.part, age, own, *about)
                if result and (depth > 0 or focus > IN_FOCUS):
                    depth -= result.size
                    yield Quotable(result.item, result.parts[0], age, weight, *about)
            for piece in reversed(step.said) if folded else ():
                for index in piece.parts:
                    if not isinstance(piece.item.message.parts[index], ToolCall | Reasoning):
                        yield Quotable(piece.item, index, age, ANY_LINE * fading)
