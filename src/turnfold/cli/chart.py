"""A small chart of prompt size by call."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

ROWS, BUDGET_ROW = 8, 6
_WIDEST, _THICKEST = 68, 4


class Bar(NamedTuple):
    sent: int
    everything: int
    folded: bool


def chart(bars: Sequence[Bar], budget: int, width: int, behind: str) -> Text:
    """With more calls than columns, a column shows the largest of its calls.

    `behind` names what the bars behind turnfold's stand for.
    """
    peak = max(max(bar.sent, bar.everything) for bar in bars)
    unit = max(1, min(peak, budget)) / BUDGET_ROW
    labels = {row: f"{round(row * unit):,}" for row in (BUDGET_ROW, BUDGET_ROW // 2)}
    margin = len(labels[BUDGET_ROW])
    count = min(len(bars) * _THICKEST, _WIDEST, max(10, width - margin - 5))
    count -= count % len(bars) if count > len(bars) else 0
    groups = [
        bars[(start := i * len(bars) // count) : max(start + 1, (i + 1) * len(bars) // count)]
        for i in range(count)
    ]
    columns = [Bar(*map(max, zip(*group, strict=True))) for group in groups]
    text = Text(no_wrap=True, overflow="crop")
    for row in range(ROWS if peak > budget else BUDGET_ROW, 0, -1):
        text.append(f"  {labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}", "dim")
        for column in columns:
            text.append(*_cell(column.sent / unit - row + 1, column.everything / unit - row + 1))
        text.rstrip()
        text.append("\n")
    text.append(f"  {0:>{margin}} └", "dim")
    thickness = max(1, count // len(bars))
    for place, column in enumerate(columns):
        text.append(*(("▲", "yellow") if column.folded and not place % thickness else ("─", "dim")))
    last = f"{len(bars):,}" if len(bars) > 1 else ""
    text.append(f"\n{'':>{margin + 4}}call 1 {last:>{max(0, count - 7)}}".rstrip(), "dim")
    text.append(f"\n{'':>{margin + 4}}")
    for mark, style, meaning in (("█", "cyan", "turnfold"), ("░", "dim", behind)):
        text.append(mark, style).append(f" {meaning}   ", "dim")
    return text.append("▲", "yellow").append(" fold", "dim")


def _cell(sent: float, everything: float) -> tuple[str, str]:
    """One character, given how much of its height each bar fills."""
    if sent >= 0.75 or (sent >= 0.5 and everything >= 1):
        return "█", "cyan"
    if everything >= 1 or (sent < 0.25 and everything >= 0.5):
        return "░", "dim"
    return ("▄", "cyan") if sent >= 0.25 else (" ", "")
