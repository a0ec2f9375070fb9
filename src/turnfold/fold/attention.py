"""Guessing what the agent will use next, from what it has lately been working on.

Agents come back to the names, paths and commands that they have used, edit the files that they
have been reading and editing, and build on text that they wrote themselves. Nothing here knows any
particular tool.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from msgspec import Struct

from turnfold.fold import tuning
from turnfold.fold.items import Item
from turnfold.fold.passages import Reading
from turnfold.fold.steps import Exchange, Piece, Step
from turnfold.messages import Reasoning, Text, ToolCall


class Quotable(Struct, eq=False, gc=False):
    """A part of a folded message. `weight` is how likely each of its lines is to be used again."""

    item: Item
    part: int
    reading: Reading
    age: int
    weight: float
    exchange: Exchange | None = None
    stale: frozenset[str] = frozenset()
    """Lines that an edit has taken out."""
    edited_since: bool = False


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
                call = exchange.reading
                if call.removes:
                    self._edited |= call.files
                for value in call.values:
                    self.values[value] += recency / len(call.values)
                if exchange.result and age < tuning.HALF_LIFE:
                    names, seen, path = self.names, tuning.SEEN, tuning.SEEN_PATH
                    for name in exchange.seen.names:
                        names[name] += recency * (path if "/" in name else seen)
        users = [ask for ask in asks if ask.message.role == "user"]
        for ask in users[:1] + users[-1:]:
            self._heed(Piece(ask, tuple(range(len(ask.tokens)))), 1.0)

    def _heed(self, piece: Piece, recency: float) -> None:
        names, files = self.names, self._files
        for index in piece.parts:
            part = piece.item.message.parts[index]
            if not isinstance(part, (ToolCall, Text, Reasoning)):
                continue
            reading = piece.item.reading(index)
            weight = recency / (1 + len(reading.names) / tuning.MANY_NAMES)
            if isinstance(part, ToolCall):
                use = tuning.WRITTEN if reading.effect.writes else 1
                for_file = recency * use / (len(reading.files) or 1)
            else:
                weight *= tuning.SAID
                for_file = weight / 2
            for file in reading.files:
                files[file] += for_file
            for name in reading.names:
                names[name] += weight

    def _of_files(self, files: frozenset[str]) -> tuple[float, float]:
        """How much a call's files are in focus, and the weight that this gives their lines."""
        focus = max(map(self._files.__getitem__, files), default=0.0)
        weight = tuning.FILE_LINE * min(focus, tuning.MOST_FOCUS) ** tuning.DIMINISHING
        editing = 1 if files.isdisjoint(self._edited) else tuning.EDITING
        return focus, (tuning.ANY_LINE + weight) * editing

    def quotables(
        self, first: int, spent: Callable[[int], bool], depth: float
    ) -> Iterator[Quotable]:
        """What the steps before `first` offer, newest first.

        A result is left out once a newer one on its topic has replaced it, and so is a failure
        that has been mended. Past `depth` tokens of results, only files in focus are looked into.
        """
        removed: dict[str, frozenset[str]] = {}
        tools, replaced, mended, pointed_at = set[str](), set[str](), set[str](), set[str]()
        of_files, least = cache(self._of_files), tuning.SHORT_RESULT
        for age, step in enumerate(reversed(self._steps)):
            folded = len(self._steps) - age <= first
            fading = (tuning.SPENT if spent(step.seq) else 1) / (1 + age / tuning.HALF_LIFE)
            for exchange in reversed(step.exchanges):
                call, result, failed = exchange.reading, exchange.result, exchange.failed
                effect, topic, edited = call.effect, call.topic, not call.files.isdisjoint(removed)
                if effect.writes and not failed:
                    for file in call.files:
                        removed[file] = removed.get(file, frozenset()) | call.removes
                    mended.add(topic)
                is_newest = exchange.call.name not in tools
                tools.add(exchange.call.name)
                is_old = exchange.outdated or (topic in replaced and not effect.writes)
                is_pointed_at = topic in pointed_at and not is_old
                if result:
                    (pointed_at if exchange.points_back else replaced).add(topic)
                # The newest call to a to-do tool shows the form in which the list is written.
                is_form = is_newest and effect.keeps_list
                if not folded or exchange.outdated or (exchange.is_told_elsewhere and not is_form):
                    continue
                if is_old and (failed or effect.looks):
                    continue
                if effect.writes and failed and topic in mended:
                    continue
                stale = frozenset().union(*[removed[f] for f in call.files if f in removed])
                about = exchange, stale, edited
                focus, weight = of_files(call.files)
                weight *= fading
                newest = tuning.NEWEST_OF_TOOL * fading * is_newest
                own = weight * tuning.OWN_LINE + (0 if call.files else newest)
                own = own if result and not failed else 0.0
                yield Quotable(exchange.caller, exchange.part, call, age, own, *about)
                if result and not is_old and (depth > 0 or focus > tuning.IN_FOCUS):
                    seen, item = exchange.seen, result.item
                    depth -= seen.tokens
                    weight *= (tuning.USUAL_RESULT / max(least, seen.tokens)) ** tuning.BREVITY
                    weight += newest * failed + tuning.POINTED_AT * fading * is_pointed_at
                    yield Quotable(item, result.parts[0], seen, age, weight, *about)
            for piece in reversed(step.said) if folded else ():
                item = piece.item
                for part in piece.parts:
                    if not isinstance(item.message.parts[part], (ToolCall, Reasoning)):
                        reading = item.pages.get(part) or item.reading(part)
                        yield Quotable(item, part, reading, age, tuning.ANY_LINE * fading)
