"""How the templates write numbers and recorded text. Nothing here makes markup."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from turnfold.events.log import as_datetime
from turnfold.server.prism.addresses import segment
from turnfold.server.prism.totals import cost
from turnfold.state.values import as_json
from turnfold.text import counted, safe_text, shorten


def number(value: float) -> str:
    return f"{round(value):,}"


def rounded(value: float) -> str:
    """Three figures at most: 950, 32k, 1.25M."""
    value = float(f"{value:.3g}")
    size, unit = next((s for s in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= s[0]), (1, ""))
    return f"{value / size:g}{unit}"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def pretty(value: Any) -> str:
    if isinstance(value, str):
        return value
    value = as_json(value)
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, indent=2, ensure_ascii=False)


def marked(text: str, pattern: re.Pattern[str] | None) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is a match."""
    text, end = safe_text(text), 0
    for match in pattern.finditer(text) if pattern else ():
        yield text[end : match.start()], False
        yield match[0], True
        end = match.end()
    yield text[end:], False


def excerpts(text: str, ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether its lines are within a range."""
    lines, end = re.split(r"(?<=\n)", text), 0
    for first, last in sorted(ranges):
        start = max(first - 1, end)
        yield "".join(lines[end:start]), False
        end = max(start, last)
        yield "".join(lines[start:end]), True
    yield "".join(lines[end:]), False


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        as_datetime,
        cost,
        counted,
        excerpts,
        marked,
        number,
        percent,
        pretty,
        rounded,
        segment,
        shorten,
    )
}
