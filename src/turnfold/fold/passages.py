"""Reading a message once, into the passages that a digest may quote and what each would give."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from turnfold.messages import (
    Message,
    Reasoning,
    ToolCall,
    ToolResult,
    arguments_of,
    leaves,
    text_of,
)

MOST_CHARACTERS = 120_000
PASSAGE = 200
LONGEST_LINE = 480
SHORTEST_LINE = 16
TARGET = 240

_WORD = re.compile(r"[\w/][\w/.\-]{3,200}\w")
_CODE_LIKE = re.compile(r"[/_]|\w\.\w|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")
_FILE = re.compile(r"[\w\-]+\.[A-Za-z][a-z]{0,4}$")
_GUTTER = re.compile(r"\s*(?:[\w./\-]{1,200}[:-])?\d+(?:\t|[:→|│-])|[+>-]")
PADDING = re.compile(r"^ +(?=\d+[\t→|│])", re.MULTILINE)
_NOISE = re.compile(r"\x1b|\r[^\n]|[\x00-\x08]|[█▉━]{8}|\d%\|")
_OLD_TEXT = re.compile(r"old|search|before|original", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class Passage:
    """Some neighbouring lines of one part, or a stretch of one very long line."""

    start: int
    end: int
    first: int
    last: int
    tokens: float
    lines: frozenset[str]
    names: frozenset[str]


@dataclass(slots=True)
class Reading:
    """One part of a message."""

    text: str = ""
    passages: list[Passage] = field(default_factory=list)
    names: frozenset[str] = frozenset()
    gist: str = ""
    """A call's arguments, without the long text that it carries."""
    values: frozenset[str] = frozenset()
    """The paths, commands and queries among them, which a later call may repeat whole."""
    files: frozenset[str] = frozenset()
    writes: bool = False
    removes: frozenset[str] = frozenset()
    """The lines that it takes out of its file."""


def names_in(text: str) -> frozenset[str]:
    """Words that must be copied and cannot be guessed: paths, symbols and ids."""
    words = set(_WORD.findall(text))
    words.update([p for w in words if "." in w and "/" not in w for p in w.split(".") if p[4:]])
    return frozenset(w for w in words if not (w.isalpha() and w.islower()) and _CODE_LIKE.search(w))


def files_in(names: frozenset[str]) -> frozenset[str]:
    return frozenset(match[0] for name in names if "." in name and (match := _FILE.search(name)))


def line_key(line: str) -> str:
    """A line without its number, diff sign and spacing, so that it is known in any view."""
    gutter = _GUTTER.match(line)
    return " ".join((line[gutter.end() :] if gutter else line).split())


def read(message: Message, sizes: list[int]) -> list[Reading]:
    readings, line = [], 1
    for part, size in zip(message.parts, sizes, strict=True):
        text = text_of(part)
        if isinstance(part, Reasoning):
            reading = Reading(text, names=names_in(text[-4_000:]))
        else:
            reading = read_text(text, line, min(1.0, size / (len(text) or 1)))
        if isinstance(part, ToolCall):
            _read_call(part, reading)
        elif not isinstance(part, ToolResult):
            reading.files = files_in(reading.names)
        readings.append(reading)
        line += text.count("\n") + 1 if text else 0
    return readings


def read_text(text: str, line: int = 1, density: float = 0.25) -> Reading:
    """`density` is the text's tokens for each character."""
    passages = list(_passages(text[:MOST_CHARACTERS], line, density)) if text else []
    return Reading(text, passages, frozenset().union(*(passage.names for passage in passages)))


def _read_call(call: ToolCall, reading: Reading) -> None:
    arguments = arguments_of(call)
    values = [("", call.arguments)] if arguments is None else list(leaves(arguments))
    gist, old, new = list[str](), set[str](), set[str]()
    for key, value in values:
        text = str(value)[:MOST_CHARACTERS].strip()
        lines = text.split("\n")
        if _OLD_TEXT.match(key) and len(values) > 2:
            old.update(map(line_key, lines))
            continue
        is_patch = "\n@@" in text
        for line in lines:
            (old if is_patch and line.startswith("-") else new).add(line_key(line))
        reading.writes = reading.writes or len(lines) > 3
        heads = [line for line in lines if line.startswith(("*** ", "+++ ")) and "." in line]
        head = " ".join(heads[:4]) if heads else lines[0]
        if isinstance(value, str) and head and len(gist) < 6 and not (old and gist):
            gist.append(head[:TARGET] + " …" * (head[:TARGET] != text))
    reading.gist = ", ".join(gist)[: 2 * TARGET]
    reading.values = frozenset(v for v in gist if len(v) >= SHORTEST_LINE and v[-1] != "…")
    reading.files = files_in(names_in(reading.gist))
    reading.writes = reading.writes or bool(old)
    reading.removes = frozenset(line for line in old - new if len(line) >= SHORTEST_LINE)


def _passages(text: str, number: int, density: float) -> Iterator[Passage]:
    def made(start: int, end: int, first: int, last: int, keys: list[str]) -> Passage:
        lines = frozenset(key for key in keys if len(key) >= SHORTEST_LINE)
        tokens = (end - start) * density + 1
        return Passage(start, end, first, last, tokens, lines, names_in(text[start:end]))

    noisy = _NOISE.search(text) is not None
    at, start, first, keys = 0, 0, number, list[str]()
    for line in text.split("\n"):
        end = at + len(line)
        apart = len(line) > LONGEST_LINE or (noisy and _NOISE.search(line))
        if keys and (apart or at - start >= PASSAGE):
            yield made(start, at - 1, first, number - 1, keys)
            keys = []
        if not keys:
            start, first = at, number
        if not apart:
            keys.append(line_key(line))
        elif len(line) > LONGEST_LINE:
            for left, right in _stretches(text, at, end):
                yield made(left, right, number, number, [text[left:right]])
        at, number = end + 1, number + 1
    if keys:
        yield made(start, at - 1, first, number - 1, keys)


def _stretches(text: str, at: int, end: int) -> Iterator[tuple[int, int]]:
    """A long line in pieces that end with an object, a sentence or at least a word."""
    while end - at > PASSAGE * 3 // 2:
        ends = (text.rfind(m, at + PASSAGE // 2, at + PASSAGE * 3 // 2) for m in ("},", ". ", " "))
        cut = next((found + 1 for found in ends if found > 0), at + PASSAGE)
        yield at, cut
        at = cut
    yield at, end
