"""Shortening text and arguments to a number of tokens, with a mark where something is missing."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from turnfold.fold import wording
from turnfold.messages import ToolCall, arguments_of
from turnfold.tokens import Count

_TROUBLE = re.compile(r"rror\b|ERROR|xception\b|FAIL|[Ff]ailed|Traceback|[Ff]atal|FATAL|panic:")
_MOST_TROUBLE = 2_000
_LINE = 240


def shares(sizes: Sequence[int], room: int) -> list[int]:
    """Divides `room` evenly, and gives what the small do not need to the large."""
    given = [0] * len(sizes)
    for place, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        given[index] = min(sizes[index], max(0, room) // (len(sizes) - place))
        room -= given[index]
    return given


def shrink(make: Callable[[int], str], characters: int, tokens: int, count: Count) -> str | None:
    """About the longest `make(n)` that is within `tokens`, or None if even `make(0)` is not."""
    n = min(characters, max(0, tokens) * 8)
    while True:
        text = make(n)
        size = count(text)
        if size <= tokens:
            return text
        if n == 0:
            return None
        n = max(0, min(n - 1, int(n * 0.96 * tokens / size)))


def clip(
    text: str, tokens: int, count: Count, ref: str = "", *, line: int = 1, opening: int = 0
) -> str | None:
    """The head, the error lines and the tail. `line` numbers the first line, unless it is 0.

    The head has at least `opening` characters before anything else gets any.
    """
    trouble = _trouble(text)

    def keeping(characters: int) -> str:
        if characters >= len(text):
            return text
        head = max(characters // 2, min(characters, opening))
        tail = len(text) - (characters - head) * 3 // 5
        spare, middle = characters - head - (len(text) - tail), []
        for start, end in trouble:
            if head < start and end < tail and (spare := spare - (end - start) - 40) >= 0:
                middle.append((start, end))
        unused = max(0, spare)
        head, tail = _line_end(text, head + unused // 2, opening), tail - unused // 2
        spans = [(0, head), *sorted(middle), (_line_start(text, tail), len(text))]
        return _joined(text, spans, ref, line)

    return shrink(keeping, len(text), tokens, count)


def clip_arguments(call: ToolCall, tokens: int, count: Count, ref: str) -> str | None:
    """The arguments as JSON of the same shape, with their long values cut short."""
    mark, arguments = wording.left_out(ref), arguments_of(call)

    def cut(value: Any, length: int) -> Any:
        if isinstance(value, dict):
            return {key: cut(item, length) for key, item in value.items()}
        if isinstance(value, list):
            most = 3 + length // 40
            kept = [cut(item, length) for item in value[:most]]
            return [*kept, mark] if len(value) > most else kept
        is_long = isinstance(value, str) and len(value) > length + 2 * len(mark)
        return value[:length] + mark if is_long else value

    def dumped(value: Any) -> Callable[[int], str]:
        return lambda length: json.dumps(cut(value, length), ensure_ascii=False)

    size = len(call.arguments)
    shaped = shrink(dumped(arguments), size, tokens, count) if arguments else None
    return shaped or shrink(dumped({"input": call.arguments}), size, tokens, count)


def _trouble(text: str) -> list[tuple[int, int]]:
    """Lines that tell of an error, each once: the first and the last ahead of those between."""
    lines: dict[str, tuple[int, int]] = {}
    for match in islice(_TROUBLE.finditer(text), _MOST_TROUBLE):
        at = match.start()
        start = max(text.rfind("\n", max(0, at - _LINE), at) + 1, at - _LINE, 0)
        end = text.find("\n", at, at + _LINE)
        end = min(len(text), at + _LINE) if end < 0 else end
        lines.setdefault(text[start:end], (start, end))
    spans = list(lines.values())
    return spans[:3] + spans[3:][::-1]


def _line_end(text: str, at: int, least: int) -> int:
    end = text.rfind("\n", max(least, at * 3 // 4), at + 1)
    return at if end < 0 else end


def _line_start(text: str, at: int) -> int:
    start = text.find("\n", max(0, at - 1), at + (len(text) - at) // 3)
    return at if start < 0 else start + 1


def _joined(text: str, spans: list[tuple[int, int]], ref: str, line: int) -> str:
    out, at, is_numbered = [], 0, bool(line)
    for start, end in spans:
        if start > at + 1:
            first = line + (text[at] == "\n")
            line += text.count("\n", at, start)
            lines = (first, line - (text[start - 1] == "\n")) if is_numbered else ()
            out.append(f"\n{wording.left_out(ref, *lines)}\n")
            at = start
        if end > at:
            out.append(text[at:end])
            line += text.count("\n", at, end)
            at = end
    return "".join(out).strip("\n")
