"""Reading a message once, into the passages that a fold may quote and what each would give."""

import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

from msgspec import Struct

from turnfold.calls.effects import NO_EFFECT, Effect, effect_of
from turnfold.messages import Part, Reasoning, ToolCall, ToolResult, arguments_of, leaves

MOST_CHARACTERS = 120_000
PASSAGE = 200
LONGEST_LINE = 480
SHORTEST_LINE = 16
TARGET = 240

_SEARCH = ("<< SEARCH", "-- SEARCH")
_REPLACED = re.compile(r"(?i)old|search|before|original")  # the argument that an edit removes
PADDING = re.compile(r"^ +(?=\d+[\t→|│])", re.MULTILINE)
_WORD = re.compile(r"[\w/][\w/.\-]{3,200}\w")
_CODE_LIKE = re.compile(r"[/_]|\w\.\w|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")
_FILE = re.compile(r"(?:^|/)([\w\-.]+\.[A-Za-z][a-z]{0,4})$")
_GUTTER = re.compile(r"^(?: *+(?:[\w./]{1,200}+[:-])??\d++[\t:→|│-]|[+>-])", re.MULTILINE)
_NOISE = re.compile(r"[\x00-\x08\x1b█▉━]|\r[^\n]")


class Passage(Struct, eq=False, gc=False):
    """Some neighbouring lines of one part, or a stretch of one very long line."""

    start: int
    end: int
    first: int
    last: int
    tokens: float
    lines: tuple[str, ...]
    names: tuple[str, ...]


@dataclass(slots=True)
class Reading:
    """One part of a message."""

    text: str
    tokens: float
    passages: list[Passage] = field(default_factory=list)
    names: frozenset[str] = frozenset()
    files: frozenset[str] = frozenset()
    gist: str = ""
    """A call's arguments, without the long text that it carries."""
    values: frozenset[str] = frozenset()
    """The paths, commands and queries among them, which a later call may repeat whole."""
    effect: Effect = NO_EFFECT
    topic: str = ""
    """What a call is about. A later call on the same topic gives the newer view of it."""
    removes: frozenset[str] = frozenset()
    """The lines that it takes out of its file."""
    is_page: bool = False
    """Whether this is a web page's text, whose lines are not those of the message."""


def names_in(text: str) -> tuple[str, ...]:
    """Words that must be copied and cannot be guessed: paths, symbols and ids. Each comes once."""
    return tuple(dict.fromkeys(chain.from_iterable(map(_names_of, _WORD.findall(text)))))


@lru_cache(maxsize=20_000)
def _names_of(word: str) -> tuple[str, ...]:
    pieces = word.split(".") if "." in word and "/" not in word else ()
    return tuple(filter(_CODE_LIKE.search, (word, *(p for p in pieces if len(p) > 4))))


def files_in(names: Iterable[str]) -> frozenset[str]:
    return frozenset(match[1] for name in names if "." in name and (match := _FILE.search(name)))


def line_keys(text: str) -> list[str]:
    """Each line without its number, diff sign and indent, so that it is known in any view."""
    return [line.strip() for line in _GUTTER.sub("", text).split("\n")]


def read(part: Part, text: str, density: float, line: int) -> Reading:
    """`text` is the part's, has `density` tokens a character, and starts at that `line`."""
    reading, spans = Reading(text, len(text) * density), [(0, len(text))]
    if isinstance(part, ToolCall):
        spans = _read_call(part, reading)
    elif isinstance(part, Reasoning):
        spans, reading.names = [], frozenset(names_in(text[-4_000:]))
    for start, end in spans:
        first = line + text.count("\n", 0, start)
        reading.passages += _passages(text, start, min(end, MOST_CHARACTERS), first, density)
    reading.names = reading.names.union(*[passage.names for passage in reading.passages])
    if not isinstance(part, ToolCall | ToolResult):
        reading.files = files_in(reading.names)
    return reading


def _read_call(call: ToolCall, reading: Reading) -> list[tuple[int, int]]:
    """Fills in what the call does, and gives the spans that may be quoted: never replaced text."""
    arguments = arguments_of(call)
    effect = reading.effect = effect_of(call.name, call.arguments)
    subject = effect.check or effect.writes or (effect.shows_file and [effect.shows_file])
    name, about = ("", subject) if subject else (call.name, effect.arguments)
    reading.topic = (
        "screen" if effect.shows_screen else f"{zlib.crc32(ascii((name, about)).encode()):x}"
    )
    values = [("", call.arguments)] if arguments is None else list(leaves(arguments))
    whole = reading.text[:MOST_CHARACTERS]
    gist, old, new = list[str](), set[str](), set[str]()
    spans, start = list[tuple[int, int]](), whole.find("\n") + 1
    for key, value in values[:2_000]:
        if not isinstance(value, str):
            if value is not None and value is not False and key != "timeout" and len(gist) < 6:
                gist.append(f"{key}={value}")
            continue
        if not (text := value[:MOST_CHARACTERS].strip()):
            continue
        if effect.writes and _REPLACED.match(key):
            if (at := whole.find(f"\n{key}:", max(0, start - 1))) >= 0:
                if old:
                    spans.append((start, at))
                start = at + len(key) + len(value) + 4
            old.update(line_keys(text))
            continue
        lines, is_patch = text.split("\n"), "\n@@" in text
        is_sought = False  # between "<<<<<<< SEARCH" and "======="
        for line, line_key in zip(lines, line_keys(text), strict=True):
            is_sought = (is_sought or line.endswith(_SEARCH)) and not line.startswith("=====")
            (old if is_sought or (is_patch and line.startswith("-")) else new).add(line_key)
        heads = [line for line in lines if line.startswith(("*** ", "+++ ")) and "." in line]
        head = (" ".join(heads[:4]) if heads else lines[0])[:TARGET]
        if len(gist) < 6 and not (old and gist):
            gist.append(head if head == text else f"{head} …")
        elif old and not start:  # an edit so short that its line can tell what it wrote
            gist.append(f"{key}: {head}")
    reading.gist = ", ".join(gist)[: 2 * TARGET]
    reading.values = frozenset(v for v in gist if len(v) >= SHORTEST_LINE and v[-1] != "…")
    reading.names = frozenset(names_in(reading.gist))
    reading.files = files_in(reading.names)
    reading.removes = frozenset(line for line in old - new if len(line) >= SHORTEST_LINE)
    is_told = not old and all(len(str(value)) < 20 or value in gist for _, value in values)
    if is_told or (old and not start):
        return []
    return [*spans, (start, len(reading.text) - 2 * bool(start))]


def _passages(text: str, at: int, stop: int, number: int, density: float) -> Iterator[Passage]:
    def made(start: int, end: int, first: int, last: int, keys: list[str]) -> Passage:
        lines = tuple({key: None for key in keys if len(key) >= SHORTEST_LINE})
        tokens = (end - start) * density + 1
        return Passage(start, end, first, last, tokens, lines, names_in(text[start:end]))

    if not (span := text[at:stop]):
        return
    noisy = _NOISE.search(span) is not None
    start, first, keys = at, number, list[str]()
    for line, key in zip(span.split("\n"), line_keys(span), strict=True):
        end = at + len(line)
        apart = len(line) > LONGEST_LINE or (noisy and _NOISE.search(line))
        if keys and (apart or at - start >= PASSAGE):
            yield made(start, at - 1, first, number - 1, keys)
            keys = []
        if not keys:
            start, first = at, number
        if not apart:
            keys.append(key)
        elif len(line) > LONGEST_LINE:
            for left, right in _stretches(text, at, end):
                yield made(left, right, number, number, [text[left:right].strip()])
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
