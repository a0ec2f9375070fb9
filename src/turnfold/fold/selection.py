"""Choosing steps' lines and excerpts, which compete by what they add for each token.

What the prompt already holds adds nothing, so no text is quoted twice and its newest view wins.
"""

import heapq
from collections.abc import Iterable, Iterator

from msgspec import Struct

from turnfold.fold import tuning, wording
from turnfold.fold.attention import Attention, Quotable
from turnfold.fold.passages import Passage, Reading, names_in

_LINE, _UNREAD = -1, -2
"""In a bid, in the place of a passage's number: the step's line, and a text not yet looked into."""


class Line(Struct, eq=False, gc=False):
    """Tells of a call and its result, or of something said."""

    text: str
    told: str
    """The same without a ref before it, as the thread has it."""
    tokens: float
    names: tuple[str, ...]
    values: tuple[str, ...]
    """With what it says, so that a repeated step is told once."""
    path: str
    """The long path among them, which an excerpt spells out only once."""


class Choice(Struct, gc=False):
    """An excerpt, or without `passage`, the line that it stands under."""

    quotable: Quotable
    line: Line
    passage: Passage | None


class Chooser:
    def __init__(self, quotables: list[Quotable], attention: Attention) -> None:
        self._quotables = quotables
        self._lines = list(map(_line_of, quotables))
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
        self._texts.update(*(line.values for line in self._lines if line.told in lines))

    def choose(self, room: float) -> list[Choice]:
        """Best first. Worth falls as more is chosen, so an old bid is checked only when on top."""
        heap = list(self._bids())
        heapq.heapify(heap)
        chosen: list[Choice] = []
        told: set[Line] = set()
        taken: dict[int, set[int]] = {}
        paths: set[str] = set()
        misses = 0
        while heap and room > 10 and misses < tuning.MOST_MISSES:
            _, q, p = heapq.heappop(heap)
            quotable, has = self._quotables[q], taken.get(q, ())
            if p == _UNREAD:
                for p, passage in enumerate(quotable.reading.passages):
                    if worth := self._quoted(quotable, passage):
                        heapq.heappush(heap, (-worth / (passage.tokens + tuning.GAP), q, p))
                continue
            line = self._lines[q]
            worth, cost = (0.0, 0.0) if line in told else (self._told(quotable, line), line.tokens)
            if cost and line.path in paths:
                cost -= len(line.path.rsplit("/", 2)[0]) / tuning.CHARACTERS_A_TOKEN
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
                    paths.add(line.path)
                    chosen.append(Choice(quotable, line, None))
                    self._names.update(line.names)
                    self._texts.update(line.values)
                if p != _LINE and p not in has:
                    taken.setdefault(q, set()).add(p)
                    chosen.append(Choice(quotable, line, passage))
                    self._names.update(passage.names)
                    self._texts.update(passage.lines)
                    for neighbour in (p - 1, p + 1):
                        if 0 <= neighbour < len(quotable.reading.passages):
                            heapq.heappush(heap, (float("-inf"), q, neighbour))
        return chosen

    def _bids(self) -> Iterator[tuple[float, int, int]]:
        """A bid for each line, and one guess at the best of each text, to be read if it wins."""
        hot = {name for name, heat in self._heat.items() if heat > tuning.WARM} - self._names
        for q, (quotable, line) in enumerate(zip(self._quotables, self._lines, strict=True)):
            is_call = quotable.exchange and quotable.item is quotable.exchange.caller
            if is_call and (worth := self._told(quotable, line)):
                yield -worth / line.tokens, q, _LINE
            if quotable.weight and (reading := quotable.reading).passages:
                hottest = max(map(self._heat.__getitem__, hot & reading.names), default=0.0)
                hope = tuning.HOPE * quotable.weight + tuning.NAME * hottest
                yield -hope / tuning.TYPICAL_PASSAGE, q, _UNREAD

    def _told(self, quotable: Quotable, line: Line) -> float:
        heat, held, texts = self._heat, self._names, self._texts
        if not (values := [v for v in line.values if v not in texts and v not in held]):
            return 0.0
        worth = tuning.STEP / (1 + quotable.age / tuning.STEP_HALF_LIFE)
        for name in line.names:
            if name not in held:
                more = tuning.PATH if "/" in name else 1
                worth += more * (tuning.ANY_NAME + min(heat.get(name, 0.0), tuning.MOST_HEAT))
        for value in values:
            worth += tuning.VALUE * self._values.get(value, 0.0) ** tuning.DIMINISHING
        return worth * (tuning.CHECK if quotable.reading.effect.check else 1)

    def _quoted(self, quotable: Quotable, passage: Passage) -> float:
        if quotable.stale and not quotable.stale.isdisjoint(passage.lines):
            return 0.0
        heat, held, company, names = self._heat, self._names, 0.0, 0.0
        fresh, most = quotable.weight / 4 + tuning.FRESH, tuning.MOST_HEAT
        for name in passage.names:
            warmth = heat.get(name, 0.0)
            company += warmth if warmth < 1 else 1
            if name not in held:
                names += fresh + (warmth if warmth < most else most)
        lines = len(passage.lines) - len(self._texts.intersection(passage.lines))
        company = 1 + tuning.HOT_COMPANY * company / (2 + len(passage.names))
        return lines * quotable.weight * company + tuning.NAME * names


def _line_of(quotable: Quotable) -> Line:
    exchange = quotable.exchange
    item, part = (exchange.caller, exchange.part) if exchange else (quotable.item, quotable.part)
    result = exchange.result if exchange else None
    key = (part, result.item.seq if result else 0)
    line = item.memo.get(key)
    if not isinstance(line, Line):
        reading, ref = exchange.reading if exchange else quotable.reading, item.message.ref
        if exchange:
            what = wording.call_line(exchange.call.name, reading.gist)
            told = f"{what} → {exchange.outcome}"
            ref = ref if reading.passages or not result else ""
        else:
            what = told = wording.said_line(item.message.role, reading.text)
        text, values = f"{ref} {told}".strip(), tuple(sorted(reading.values | {what}))
        tokens = len(text) / tuning.CHARACTERS_A_TOKEN + 2
        names = names_in(text)
        paths = (v for v in values if len(v) >= tuning.LONG_PATH and "/" in v and v in names)
        line = item.memo[key] = Line(text, told, tokens, names, values, next(paths, ""))
    return line
