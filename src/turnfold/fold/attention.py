"""Guessing what the agent will use next, from what it has lately been working on.

Agents come back to the names, paths and commands that they have used, edit the files that they
have been reading and editing, and build on text that they wrote themselves. Nothing here knows any
particular tool.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from turnfold.fold import tuning
from turnfold.fold.items import Item
from turnfold.fold.passages import Reading
from turnfold.fold.steps import Exchange, Piece, Step
from turnfold.messages import Reasoning, Text, ToolCall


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
            recency = 1 / (1 + age / tuning.HALF_LIFE)
            for piece in step.said:
                self._heed(piece, recency)
            for exchange in step.exchanges:
                if exchange.reading.removes:
                    self._edited |= exchange.reading.files
                values = exchange.reading.values
                for value in values:
                    self.values[value] += recency / len(values)
                if exchange.result and age < tuning.HALF_LIFE:
                    for name in exchange.result.item.readings[exchange.result.parts[0]].names:
                        self.names[name] += recency * (
                            tuning.SEEN_PATH if "/" in name else tuning.SEEN
                        )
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
            weight = recency / (1 + len(reading.names) / tuning.MANY_NAMES)
            if isinstance(part, ToolCall):
                for_file = (
                    recency * (tuning.WRITTEN if reading.writes else 1) / (len(reading.files) or 1)
                )
            else:
                weight *= tuning.SAID
                for_file = weight / 2
            for file in reading.files:
                files[file] += for_file
            for name in reading.names:
                names[name] += weight

    def quotables(
        self, first: int, spent: Callable[[int], bool], depth: float
    ) -> Iterator[Quotable]:
        """What the steps before `first` offer, newest first.

        A result is left out once a newer one on its topic has replaced it, and so is a failure
        that has been mended. Past `depth` tokens of results, only files in focus are looked into.
        """
        removed: dict[str, frozenset[str]] = {}
        tools: set[str] = set()
        replaced: set[str] = set()
        mended: set[str] = set()
        pointed_at: set[str] = set()
        for age, step in enumerate(reversed(self._steps)):
            folded = len(self._steps) - age <= first
            fading = (tuning.SPENT if spent(step.seq) else 1) / (1 + age / tuning.HALF_LIFE)
            for exchange in reversed(step.exchanges):
                call, result = exchange.reading, exchange.result
                edited = not call.files.isdisjoint(removed)
                if call.writes and not exchange.failed:
                    for file in call.files:
                        removed[file] = removed.get(file, frozenset()) | call.removes
                    mended.add(call.topic)
                is_newest = exchange.call.name not in tools
                tools.add(exchange.call.name)
                is_old = exchange.outdated or (call.topic in replaced and not call.writes)
                is_pointed_at = call.topic in pointed_at and not is_old
                if result:
                    (pointed_at if exchange.points_back else replaced).add(call.topic)
                # The newest call to a to-do tool shows the form in which the list is written.
                is_form = is_newest and exchange.effect.keeps_list
                if not folded or (exchange.is_told_elsewhere and not is_form):
                    continue
                if exchange.outdated or (is_old and (exchange.failed or exchange.effect.looks)):
                    continue
                if call.writes and exchange.failed and call.topic in mended:
                    continue
                focus = max((self._files[file] for file in call.files), default=0.0)
                weight = (
                    tuning.ANY_LINE
                    + tuning.FILE_LINE * min(focus, tuning.MOST_FOCUS) ** tuning.DIMINISHING
                ) * fading
                weight *= 1 if call.files.isdisjoint(self._edited) else tuning.EDITING
                own = weight * tuning.OWN_LINE + tuning.NEWEST_OF_TOOL * fading * (
                    is_newest and not call.files
                )
                stale = frozenset().union(*(removed.get(file, ()) for file in call.files))
                about = (exchange, stale, edited)
                own = own if result and not exchange.failed else 0.0
                if exchange.failed and is_newest:
                    weight += tuning.NEWEST_OF_TOOL * fading
                weight += tuning.POINTED_AT * fading * is_pointed_at
                yield Quotable(exchange.caller, exchange.part, age, own, *about)
                if result and not is_old and (depth > 0 or focus > tuning.IN_FOCUS):
                    depth -= result.size
                    yield Quotable(result.item, result.parts[0], age, weight, *about)
            for piece in reversed(step.said) if folded else ():
                for index in piece.parts:
                    if not isinstance(piece.item.message.parts[index], ToolCall | Reasoning):
                        yield Quotable(piece.item, index, age, tuning.ANY_LINE * fading)
