"""Choosing steps' lines and excerpts, which compete by what they add for each token.

What the prompt already holds adds nothing, so no text is quoted twice and its newest view wins.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from turnfold.fold import tuning, wording
from turnfold.fold.attention import Attention, Quotable
from turnfold.fold.passages import Passage, Reading, names_in

_LINE, _UNREAD = -1, -2
"""In a bid, in the place of a passage's number: the step's line, and a text not yet looked into."""


@dataclass(slots=True, eq=False)
class Line:
    """Tells of a call and its result, or of something said."""

    text: str
    told: str
    """The same without a ref before it, as the thread has it."""
    names: frozenset[str]
    values: frozenset[str]
    """With what it says, so that a repeated step is told once."""

    @property
    def tokens(self) -> float:
        return len(self.text) / tuning.CHARACTERS_A_TOKEN + 2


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

    def hold_text(self, names: set[str], lines: set[str]) -> None:
        self._names |= names
        self._texts |= lines
        for quotable in self._quotables:
            if quotable.exchange and (line := line_of(quotable)).told in lines:
                self._texts |= line.values

    def choose(self, room: float) -> list[Choice]:
        """Best first. Worth falls as more is chosen, so an old bid is checked only when on top."""
        heap = list(self._bids())
        heapq.heapify(heap)
        chosen: list[Choice] = []
        told: set[Line] = set()
        taken: dict[int, set[int]] = {}
        misses = 0
        while heap and room > 10 and misses < tuning.MOST_MISSES:
            _, q, p = heapq.heappop(heap)
            quotable, has = self._quotables[q], taken.get(q, ())
            if p == _UNREAD:
                for p, passage in enumerate(quotable.reading.passages):
                    if worth := self._quoted(quotable, passage):
                        heapq.heappush(heap, (-worth / (passage.tokens + tuning.GAP), q, p))
                continue
            line = line_of(quotable)
            worth, cost = (0.0, 0.0) if line in told else (self._told(quotable, line), line.tokens)
            if p != _LINE and p not in has:
                passage = quotable.reading.passages[p]
                beside = p - 1 in has or p + 1 in has
                if not (quoted := self._quoted(quotable, passage)):
                    continue
                worth += quoted * (tuning.UNBROKEN if beside else 1)
                cost += passage.tokens + (0 if beside else tuning.GAP if has else tuning.TITLE)
            if not worth:
                continue
            if heap and worth / cost < -heap[0][0] * tuning.NEAR_ENOUGH:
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
        hot = {name for name, heat in self._heat.items() if heat > tuning.WARM} - self._names
        for q, quotable in enumerate(self._quotables):
            if quotable.exchange and quotable.item is quotable.exchange.caller:
                line = line_of(quotable)
                yield -self._told(quotable, line) / line.tokens, q, _LINE
            if quotable.weight and (reading := quotable.reading).passages:
                hottest = max(map(self._heat.__getitem__, hot & reading.names), default=0.0)
                yield (
                    -(tuning.HOPE * quotable.weight + tuning.NAME * hottest)
                    / tuning.TYPICAL_PASSAGE,
                    q,
                    _UNREAD,
                )

    def _told(self, quotable: Quotable, line: Line) -> float:
        values = line.values - self._texts - self._names
        if not values:
            return 0.0
        names = sum(
            tuning.ANY_NAME + min(self._heat.get(name, 0.0), tuning.MOST_HEAT)
            for name in line.names - self._names
        )
        repeats = sum(self._values.get(value, 0.0) ** tuning.DIMINISHING for value in values)
        return round(
            tuning.STEP / (1 + quotable.age / tuning.STEP_HALF_LIFE)
            + names
            + tuning.VALUE * repeats,
            9,
        )

    def _quoted(self, quotable: Quotable, passage: Passage) -> float:
        if quotable.stale and not quotable.stale.isdisjoint(passage.lines):
            return 0.0
        heat, held, company, names = self._heat, self._names, 0.0, 0.0
        for name in passage.names:
            warmth = heat.get(name, 0.0)
            company += warmth if warmth < 1 else 1
            if name not in held:
                names += quotable.weight / 4 + tuning.FRESH + (warmth if warmth < 2 else 2)
        lines = len(passage.lines - self._texts) * quotable.weight
        worth = (
            lines * (1 + tuning.HOT_COMPANY * company / (2 + len(passage.names)))
            + tuning.NAME * names
        )
        return round(worth, 9)  # a set's order varies between processes, and must not break a tie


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
            told = f"{what} → {exchange.outcome}"
            ref = ref if reading.passages or not result else ""
        else:
            what = told = wording.said_line(item.message.role, reading.text)
        text = f"{ref} {told}".strip()
        line = item.memo[key] = Line(text, told, names_in(text), reading.values | {what})
    return line
