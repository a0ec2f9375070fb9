"""The chart of a step's time. It has no background, and its colours suit light and dark pages."""

import math

Series = dict[str, dict[int, float]]
"""By contender, the milliseconds at each number of steps."""

_INK = "#7a7f87"
_COLOURS = ("#2f81f7", "#c9700f", "#a371f7", _INK)
_PANEL, _LEFT, _WIDTH, _TOP, _HEIGHT = 376, 70, 270, 78, 190


def chart(panels: dict[str, Series]) -> str:
    """Panels side by side, on shared logarithmic axes."""
    points = [p for series in panels.values() for line in series.values() for p in line.items()]
    sizes, times = sorted({size for size, _ in points}), [time for _, time in points]
    low, high = math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 1
    title = "Mean CPU time of one step. Both axes are logarithmic."

    def x(size: int) -> float:
        return _WIDTH * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1)

    def y(time: float) -> float:
        return _HEIGHT * (high - math.log10(time)) / (high - low)

    width, height = _PANEL * len(panels), _TOP + _HEIGHT + 48
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{_INK}">',
        f"<title>{title}</title>",
        _text(8, 16, title, "start"),
    ]
    colours = dict(zip(next(iter(panels.values())), _COLOURS, strict=True))
    left = 8
    for label, colour in colours.items():
        parts.append(f'<rect x="{left}" y="34" width="16" height="4" fill="{colour}"/>')
        parts.append(_text(left + 22, 40, label, "start"))
        left += 48 + 7 * len(label)
    for place, (heading, series) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({place * _PANEL + _LEFT} {_TOP})">')
        parts.append(_text(_WIDTH / 2, -10, heading))
        for time in (10.0**power for power in range(low, high + 1)):
            parts.append(f'<path d="M0 {y(time):.1f}h{_WIDTH}" stroke="{_INK}" opacity=".3"/>')
            parts.append(_text(-8, y(time) + 4, f"{time:,g} ms", "end"))
        parts += [_text(x(size), _HEIGHT + 18, f"{size:,}") for size in sizes]
        parts.append(_text(_WIDTH / 2, _HEIGHT + 38, "steps so far"))
        for label, line in reversed(series.items()):
            spots = [(f"{x(size):.1f}", f"{y(time):.1f}") for size, time in line.items()]
            path, colour = " ".join(map(",".join, spots)), colours[label]
            parts.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
            )
            parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in spots]
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'
