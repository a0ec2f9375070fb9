"""Choosing a digest's lines and excerpts, which compete by what they add for each token.

What the prompt already holds adds nothing, so no text is quoted twice and its newest view wins.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from turnfold.fold import wording
from turnfold.fold.attention import Attention, Quotable
from turnfold.fold.passages import Passage, Reading, names_in
from turnfold.messages import text_of

STEP = 0.3  # the worth of knowing that a step was taken
VALUE = 3.0  # of a whole path or command
NAME = 0.5  # of a name in an excerpt, against one in a step's line
HOT_COMPANY = 4.0  # a line among names in use is likelier to be used itself
FRESH = 0.08  # of any name that the prompt lacks
UNBROKEN = 1.2
_TITLE, _GAP = 19, 10  # tokens, with a penalty that keeps excerpts from crumbling
_LINE, _UNREAD = -1, -2
HOPE = 12.0  # the most lines' worth that one passage is expected to bring
_TYPICAL = 50  # tokens in a passage


@dataclass(slots=True, eq=False)
class Line:
    """Tells of a call and its result, or of something said."""

    text: str
    names: frozenset[str]
    values: frozenset[str]
    """With what it says, so that a repeated step is told once."""

    @property
    def tokens(self) -> float:
        return len(self.text) / 3.3 + 2


@dataclass(slots=True)
class Choice:
    """An excerpt, or without `passage`, the line that it stands under."""

    quotable: Quotable
    line: Line
    passage: Passage | None


class Chooser:
    def __init__(self, quotables: list[Quotable], attention: Attention) -> None:
        self._quotables = quotables
        self._heat = attention.names
        self._values = attention.values
        self._names: set[str] = set()
        self._texts: set[str] = set()

    def hold(self, readings: Iterable[Reading]) -> None:
        """Take note of what the prompt has elsewhere."""
        for reading in readings:
            self._names |= reading.names
            self._texts |= reading.values
            self._texts.update(*(passage.lines for passage in reading.passages))

    def hold_digest(self, text: str, lines: set[str]) -> None:
        self._names |= names_in(text)
        self._texts |= lines
        for quotable in self._quotables:
            if (line := line_of(quotable)).text in lines:
                self._texts |= line.values

    def choose(self, room: float) -> list[Choice]:
        """Best first. Worth falls as more is chosen, so an old bid is checked only when on top."""
        heap = list(self._bids())
        heapq.heapify(heap)
        chosen: list[Choice] = []
        told: set[Line] = set()
        taken: dict[int, set[int]] = {}
        misses = 0
        while heap and room > 10 and misses < 20:
            _, q, p = heapq.heappop(heap)
            quotable, has = self._quotables[q], taken.get(q, ())
            if p == _UNREAD:
                for p, passage in enumerate(quotable.reading.passages):
                    if worth := self._quoted(quotable, passage):
                        heapq.heappush(heap, (-worth / (passage.tokens + _GAP), q, p))
                continue
            line = line_of(quotable)
            worth, cost = (0.0, 0.0) if line in told else (self._told(quotable, line), line.tokens)
            if p != _LINE and p not in has:
                passage = quotable.reading.passages[p]
                beside = p - 1 in has or p + 1 in has
                if not (quoted := self._quoted(quotable, passage)):
                    continue
                worth += quoted * (UNBROKEN if beside else 1)
                cost += passage.tokens + (0 if beside else _GAP if has else _TITLE)
            if not worth:
                continue
            if heap and worth / cost < -heap[0][0] * 0.98:
                heapq.heappush(heap, (-worth / cost, q, p))
            elif cost > room:
                misses += 1
            else:
                room -= cost
                if line not in told:
                    told.add(line)
                    chosen.append(Choice(quotable, line, None))
                    self._names |= line.names
                    self._texts |= line.values
                if p != _LINE and p not in has:
                    taken.setdefault(q, set()).add(p)
                    chosen.append(Choice(quotable, line, passage))
                    self._names |= passage.names
                    self._texts |= passage.lines
                    for neighbour in (p - 1, p + 1):
                        if 0 <= neighbour < len(quotable.reading.passages):
                            heapq.heappush(heap, (float("-inf"), q, neighbour))
        return chosen

    def _bids(self) -> Iterator[tuple[float, int, int]]:
        """A bid for each line, and one guess at the best of each text, to be read if it wins."""
        hot = {name for name, heat in self._heat.items() if heat > 0.2} - self._names
        for q, quotable in enumerate(self._quotables):
            if not quotable.exchange or quotable.item is quotable.exchange.caller:
                line = line_of(quotable)
                yield -self._told(quotable, line) / line.tokens, q, _LINE
            if quotable.weight and (reading := quotable.reading).passages:
                hottest = max(map(self._heat.__getitem__, hot & reading.names), default=0.0)
                yield -(HOPE * quotable.weight + NAME * hottest) / _TYPICAL, q, _UNREAD

    def _told(self, quotable: Quotable, line: Line) -> float:
        values = line.values - self._texts - self._names
        if not values:
            return 0.0
        names = sum(0.02 + min(self._heat.get(name, 0.0), 2.0) for name in line.names - self._names)
        repeats = sum(self._values.get(value, 0.0) ** 0.7 for value in values)
        return STEP / (1 + quotable.age / 8) + names + VALUE * repeats

    def _quoted(self, quotable: Quotable, passage: Passage) -> float:
        if quotable.stale and not quotable.stale.isdisjoint(passage.lines):
            return 0.0
        heat, held, company, names = self._heat, self._names, 0.0, 0.0
        for name in passage.names:
            warmth = heat.get(name, 0.0)
            company += warmth if warmth < 1 else 1
            if name not in held:
                names += quotable.weight / 4 + FRESH + (warmth if warmth < 2 else 2)
        lines = len(passage.lines - self._texts) * quotable.weight
        return lines * (1 + HOT_COMPANY * company / (2 + len(passage.names))) + NAME * names


def line_of(quotable: Quotable) -> Line:
    exchange = quotable.exchange
    item, part = (exchange.caller, exchange.part) if exchange else (quotable.item, quotable.part)
    result = exchange.result if exchange else None
    key = (part, result.item.seq if result else 0)
    line = item.memo.get(key)
    if not isinstance(line, Line):
        reading, ref = item.readings[part], item.message.ref
        if exchange:
            what = wording.call_line(exchange.call.name, reading.gist)
            outcome = wording.NO_OUTCOME
            if result:
                said = text_of(result.item.message.parts[result.parts[0]])
                outcome = wording.outcome(result.item.message.ref, said, exchange.failed)
            has_more = reading.passages or not result
            text = f"{ref if has_more else ''} {what} → {outcome}".strip()
        else:
            what = wording.said_line(item.message.role, reading.text)
            text = f"{ref} {what}".strip()
        line = item.memo[key] = Line(text, names_in(text), reading.values | {what})
    return line
