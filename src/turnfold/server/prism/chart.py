"""The geometry of the chart of calls.

Paths are in a box one unit wide for each column and `HEIGHT` high, which the browser stretches.
Marks and labels are placed in percent, so that they keep their shape.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from turnfold.conversation.inspection import Call
from turnfold.server.prism.renderer import PARTS

HEIGHT = 1_000
MOST_COLUMNS = 600
WINDOW = 200
"""How many calls are shown one by one when there are too many for a column each."""
_LEAST_COLUMNS = 24
_TRUE_SHARE = 0.7


@dataclass(frozen=True, slots=True)
class Scale:
    """Linear up to `knee`, and squeezed above it, so that a long history does not flatten all."""

    knee: float
    top: float

    @classmethod
    def over(cls, calls: Sequence[Call]) -> "Scale":
        budget = max(call.budget for call in calls)
        largest = max(max(call.full * call.scale, call.tokens, 1) for call in calls)
        knee, top = min(budget, largest * 1.1), max(budget * 1.12, largest * 1.04)
        return cls(knee if knee < top * _TRUE_SHARE else top, top)

    @property
    def squeezed(self) -> bool:
        return self.knee < self.top

    def y(self, tokens: float) -> float:
        share = _TRUE_SHARE if self.squeezed else 1.0
        height = min(tokens, self.knee) / self.knee * share
        if tokens > self.knee:
            height += (tokens - self.knee) / (self.top - self.knee) * (1 - share)
        return round(HEIGHT * (1 - height), 1)


class Chart:
    """A column for each call, or for each run of calls, which its largest then stands for."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.first, self.last = calls[0].number, calls[-1].number
        self.per = math.ceil(len(calls) / MOST_COLUMNS)
        runs = (calls[start : start + self.per] for start in range(0, len(calls), self.per))
        self.columns = [max(run, key=lambda call: call.tokens) for run in runs]
        self.width = max(len(self.columns), _LEAST_COLUMNS)
        self.scale = Scale.over(self.columns)
        self.folds = [call.number for call in calls if call.reason]

    def x(self, number: int, within: float = 0.5) -> float:
        """Where a call's column is, in percent."""
        return round(100 * ((number - self.first) // self.per + within) / self.width, 3)

    def y(self, tokens: float) -> float:
        return round(self.scale.y(tokens) * 100 / HEIGHT, 2)

    def places(self, numbers: Iterable[int]) -> list[float]:
        return sorted({self.x(n) for n in numbers if self.first <= n <= self.last})

    def band(self, first: int, last: int) -> tuple[float, float] | None:
        """The left edge and the width of a run of calls, if any of it is in view."""
        first, last = max(first, self.first), min(last, self.last)
        left = self.x(first, 0)
        return (left, round(self.x(last, 1) - left, 3)) if first <= last else None

    @property
    def stacks(self) -> list[str]:
        """A path for each part, from the bottom up."""
        gap = 0.09 if self.width <= WINDOW else 0
        paths: list[list[str]] = [[] for _ in PARTS]
        for x, call in enumerate(self.columns):
            below = 0
            for path, size in zip(paths, call.sizes, strict=True):
                if size:
                    low, high = (self.scale.y(n * call.scale) for n in (below, below + size))
                    path.append(f"M{x + gap:g} {low:g}V{high:g}h{1 - 2 * gap:g}V{low:g}z")
                below += size
        return ["".join(path) for path in paths]

    @property
    def budget_line(self) -> str:
        steps = (f"H{x}V{self.scale.y(call.budget):g}" for x, call in self._budget_changes())
        return f"M0 {self.scale.y(self.columns[0].budget):g}{''.join(steps)}H{self.width}"

    @property
    def full_line(self) -> str:
        heights = [self.scale.y(call.full * call.scale) for call in self.columns]
        points = "".join(f"L{x + 0.5:g} {y:g}" for x, y in enumerate(heights))
        return f"M0 {heights[0]:g}{points}H{len(heights)}"

    @property
    def token_ticks(self) -> list[int]:
        """Round numbers that stand clear of the budget's label and of each other."""
        knee, top = self.scale.knee, self.scale.top
        wanted = [self.columns[-1].budget, *_multiples(_round_step(knee / 4), knee)]
        if self.scale.squeezed:
            wanted += reversed(_multiples(_round_step(top / 6), top))
        ticks: list[int] = []
        for tick in wanted:
            if all(abs(self.y(tick) - self.y(other)) > 13 for other in ticks):
                ticks.append(tick)
        return ticks

    @property
    def call_ticks(self) -> list[int]:
        step = _round_step(self.width * self.per / 7)
        return [self.first, *(n for n in _multiples(step, self.last) if n > self.first + step / 2)]

    @property
    def readings(self) -> list[list[int]]:
        """What the pointer shows of each column."""
        return [[c.number, c.tokens, c.full, bool(c.reason), *c.sizes] for c in self.columns]

    def _budget_changes(self) -> Iterator[tuple[int, Call]]:
        for x, call in enumerate(self.columns[1:], 1):
            if call.budget != self.columns[x - 1].budget:
                yield x, call


def charts(calls: Sequence[Call], number: int) -> tuple[Chart, Chart | None]:
    """A chart with a column for each call near `number`, and an overview if that is not all."""
    if len(calls) <= MOST_COLUMNS:
        return Chart(calls), None
    start = min((number - 1) // WINDOW * WINDOW, len(calls) - WINDOW)
    return Chart(calls[start : start + WINDOW]), Chart(calls)


def _round_step(least: float) -> int:
    power = 10 ** int(math.log10(max(least, 1)))
    return int(next(power * n for n in (1, 2, 5, 10) if power * n >= least))


def _multiples(step: int, limit: float) -> list[int]:
    return list(takewhile(lambda n: n <= limit, count(0, step)))
