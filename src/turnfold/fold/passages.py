"""Reading a message once, into the passages that a digest may quote and what each would give."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from turnfold.messages import Message, Reasoning, ToolCall, arguments_of, leaves, text_of

MOST_CHARACTERS = 120_000
PASSAGE = 320
LONGEST_LINE = 480
SHORTEST_LINE = 12

_WORD = re.compile(r"[\w/][\w/.\-]{3,200}\w")
_CODE_LIKE = re.compile(r"[/_]|\w\.\w|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")
_FILE = re.compile(r"[\w\-]+\.[A-Za-z]\w{0,5}$")
_GUTTER = re.compile(r"\s*(?:[\w./\-]+[:-])?\d+(?:\t|[:→|│-])|[+>-]")
_NOISE = re.compile(r"\x1b|\r.|[\x00-\x08]|(?:[=#█▉━.\-] ?){40}.*\d%")


@dataclass(slots=True)
class Passage:
    """Some neighbouring lines of one part, or a stretch of one very long line."""

    part: int
    start: int
    end: int
    first: int
    last: int
    tokens: float
    lines: frozenset[str]
    names: frozenset[str]


@dataclass(slots=True)
class Reading:
    texts: list[str]
    """Each part's text, to which passages point."""
    passages: list[Passage]
    names: frozenset[str]


def names_in(text: str) -> frozenset[str]:
    """Words that must be copied and cannot be guessed: paths, symbols and ids."""
    words = set(_WORD.findall(text))
    return frozenset(w for w in words if not (w.isalpha() and w.islower()) and _CODE_LIKE.search(w))


def files_in(names: frozenset[str]) -> frozenset[str]:
    return frozenset(match[0] for name in names if (match := _FILE.search(name)))


def line_key(line: str) -> str:
    """A line without its number, diff sign and spacing, so that it is known in any view."""
    gutter = _GUTTER.match(line)
    return " ".join((line[gutter.end() :] if gutter else line).split())


def values_of(call: ToolCall) -> list[str]:
    arguments = arguments_of(call)
    if arguments is None:
        return [call.arguments]
    return [value for _, value in leaves(arguments) if isinstance(value, str)]


def read(message: Message, size: int) -> Reading:
    texts = [text_of(part) for part in message.parts]
    density = min(1.0, size / max(1, sum(map(len, texts))))
    passages, line = list[Passage](), 1
    for index, (part, text) in enumerate(zip(message.parts, texts, strict=True)):
        if text and not isinstance(part, Reasoning):
            passages += _passages(index, text[:MOST_CHARACTERS], line, density)
        line += text.count("\n") + 1 if text else 0
    return Reading(texts, passages, frozenset().union(*(passage.names for passage in passages)))


def _passages(part: int, text: str, number: int, density: float) -> Iterator[Passage]:
    def made(start: int, end: int, first: int, last: int, keys: list[str]) -> Passage:
        lines = frozenset(key for key in keys if len(key) >= SHORTEST_LINE)
        tokens = (end - start) * density + 1
        return Passage(part, start, end, first, last, tokens, lines, names_in(text[start:end]))

    noisy = _NOISE.search(text) is not None
    at, start, first, keys = 0, 0, number, list[str]()
    for line in text.split("\n"):
        end = at + len(line)
        apart = len(line) > LONGEST_LINE or (noisy and _NOISE.search(line))
        if keys and (
            apart or at - start >= PASSAGE or (at - start > PASSAGE // 2 and not keys[-1])
        ):
            yield made(start, at - 1, first, number - 1, keys)
            keys = []
        if not keys:
            start, first = at, number
        if not apart:
            keys.append(line_key(line))
        while len(line) > LONGEST_LINE and at < end:
            cut = max(text.rfind(mark, at + PASSAGE // 2, at + PASSAGE) for mark in ("},", ". "))
            cut = cut + 2 if cut > 0 else text.rfind(" ", at + PASSAGE // 2, at + PASSAGE) + 1
            cut = end if end - at <= PASSAGE else min(end, cut or at + PASSAGE)
            yield made(at, cut, number, number, [text[at:cut]])
            at = cut
        at, number = end + 1, number + 1
    if keys:
        yield made(start, at - 1, first, number - 1, keys)
