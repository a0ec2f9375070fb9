"""From a file's text to JSON values that know where they stood."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import MAX_DEPTH
from turnfold.replay.decoding import File, decode_file, read_file
from turnfold.text import shorten

MAX_BYTES = 1024 * 1024 * 1024
"""The largest file, once it is unpacked."""

_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|traj))+(\.gz)?$", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # joined files bring their byte-order marks along
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")
_decoder = json.JSONDecoder()


class NoTranscript(InvalidInput):
    """The file is not broken, but holds something other than a run."""


@dataclass(frozen=True, slots=True)
class Node:
    """A value, reached by `path` from the one that starts at `start` in the file."""

    value: Any
    file: File
    start: int
    path: tuple[str | int, ...] = ()

    def get(self, key: str) -> Any:
        return self.value.get(key) if isinstance(self.value, dict) else None

    def at(self, key: str) -> "Node":
        return Node(self.get(key), self.file, self.start, (*self.path, key))

    def items(self) -> list["Node"]:
        if not isinstance(self.value, list):
            raise self.error(f"{self.field} must be a list.")
        listed = enumerate(self.value)
        return [Node(value, self.file, self.start, (*self.path, i)) for i, value in listed]

    def holding(self, value: Any) -> "Node":
        return replace(self, value=value)

    @property
    def field(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        path = "".join(steps)
        return f"messages{path}" if path.startswith("[") else path[1:] or "message"

    def error(self, problem: str) -> InvalidInput:
        offset = self.start
        for step in self.path:
            members = dict(_members(self.file.text, offset))
            if step not in members:
                break
            offset = members[step]
        return self.file.error(offset, problem)


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """The key and offset of each member of the valid JSON value at `start`."""
    at, index = start + 1, 0
    while text[start] in "[{" and text[at := _skip(_BETWEEN_MEMBERS, text, at)] not in "]}":
        key = index
        if text[start] == "{":
            key, at = _decoder.raw_decode(text, at)
            at = _skip(_BETWEEN_MEMBERS, text, at)
        yield key, at
        at, index = _decoder.raw_decode(text, at)[1], index + 1


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def load(path: str | os.PathLike[str]) -> list[Node]:
    """The values of a file, or the items of its one array. "-" is standard input."""
    return _values(read_file(path, MAX_BYTES))


def decode(data: bytes, name: str) -> list[Node]:
    return _values(decode_file(data, name, MAX_BYTES))


def _values(file: File) -> list[Node]:
    nodes, at = [], 0
    while (at := _skip(_BETWEEN_VALUES, file.text, at)) < len(file.text):
        value, end = _value(file, at)
        nodes.append(Node(value, file, at))
        at = end
    if not nodes:
        raise NoTranscript(f"{file.name} is empty.")
    is_array = len(nodes) == 1 and isinstance(nodes[0].value, list) and nodes[0].value
    return nodes[0].items() if is_array else nodes


def _value(file: File, start: int) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(file.text, start)
    except json.JSONDecodeError as error:
        raise _syntax_error(file, start, error) from error
    except RecursionError as error:
        problem = f"this is nested deeper than the limit of {MAX_DEPTH} levels."
        raise file.error(start, problem) from error
    except ValueError as error:
        raise file.error(start, "a number has too many digits. Write it as text.") from error


def _syntax_error(file: File, start: int, error: json.JSONDecodeError) -> InvalidInput:
    text, at = file.text, error.pos
    end = len(text.rstrip().rstrip("\0"))
    if text[start] == "\0" and start >= end:
        return file.error(start, "the file ends in NUL bytes, as after a crash. Remove this line.")
    line_end = end if (found := text.find("\n", start, end)) < 0 else found
    # A line of JSON Lines that stops early is found out only on the next one.
    next_value = _skip(_BETWEEN_VALUES, text, line_end)
    is_line = text.startswith('{"', start) and (at == line_end or text.startswith("{", next_value))
    if is_line and line_end <= at and line_end < end:
        return file.error(start, "this line is cut short. Complete it or remove it.")
    ran_out = error.msg.startswith("Unterminated") or re.fullmatch(r"[\w\\.+-]{0,8}", text[at:end])
    if ran_out and text[start] in "[{":
        cure = "Remove that line" if start and line_end == end else "Use a complete copy"
        return file.error(end, f"the last line is cut short, as after a crash. {cure}.")
    column = at - text.rfind("\n", 0, at)
    cause = error.msg.removesuffix(" at")
    near = shorten(text[at : at + 200].partition("\n")[0], 30)
    return file.error(at, f"this is not JSON. {cause} at column {column}, near {near!r}.")


def stem(name: str) -> str:
    """A file's name without its folder and suffixes."""
    base = Path(name).name
    return _SUFFIX.sub("", base) or base


def files_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that are named like transcripts, and the others. Both are sorted."""

    def refuse(error: OSError) -> None:
        raise InvalidInput(f"{error.filename} cannot be read: {error.strerror}.")

    walk = os.walk(folder, onerror=refuse)
    found = sorted(Path(parent, name) for parent, _, names in walk for name in names)
    named = {path for path in found if _SUFFIX.search(path.name) and path.is_file()}
    return [p for p in found if p in named], [p for p in found if p not in named]
