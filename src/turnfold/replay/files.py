"""From a file as people save it to its text, and on to JSON values that know where they stood."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import MAX_DEPTH
from turnfold.text import shorten

MAX_BYTES = 1024 * 1024 * 1024
"""The largest file, once it is unpacked."""

_UNPACK = "Unpack it first; only gzip is read as it is."
_NOT_TEXT = {
    b"PK\x03\x04": f"is a zip archive. {_UNPACK}",
    b"BZh": f"is packed with bzip2. {_UNPACK}",
    b"\xfd7zXZ": f"is packed with xz. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"is packed with zstd. {_UNPACK}",
    b"%PDF-": "is a PDF. Extract its text first.",
    b"SQLite format 3\0": "is a database. If it is a store, use: turnfold export NAME --store FILE",
}
_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|traj))+(\.gz)?$", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # joined files bring their byte-order marks along
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")
_decoder = json.JSONDecoder()


class NoTranscript(InvalidInput):
    """The file is not broken, but holds something other than a run."""


@dataclass(frozen=True, slots=True)
class File:
    name: str
    text: str

    def error(self, offset: int, problem: str) -> InvalidInput:
        line = self.text.count("\n", 0, offset) + 1
        return InvalidInput(f"{self.name}, line {line}: {problem}")


def read_file(path: str | os.PathLike[str], limit: int) -> File:
    """`limit` is in bytes, once the file is unpacked. "-" is standard input."""
    name = "standard input" if path == "-" else os.fspath(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
        else:
            with open(os.path.expanduser(name), "rb") as file:  # noqa: PTH111, PTH123
                data = file.read(limit + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= limit:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"{name} is a damaged or incomplete gzip file: {error}.") from error
    except OSError as error:
        raise InvalidInput(f"{name} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise InvalidInput(f"{name} is over the limit of {limit:,} bytes. Split it.")
    for magic, problem in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidInput(f"{name} {problem}")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        raise _encoding_error(name, error) from error
    # JSON allows a carriage return only between values, so this changes none of them.
    return File(name, text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n"))


def _encoding_error(name: str, error: UnicodeDecodeError) -> InvalidInput:
    before = error.object[: error.start].decode(error.encoding, "replace")
    problem = f"byte 0x{error.object[error.start]:02x} is not UTF-8. Save it as UTF-8."
    if error.reason in ("unexpected end of data", "truncated data"):
        problem = "the file ends in the middle of a character. It was cut short, or is not UTF-8."
    return File(name, before).error(len(before), problem)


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

    def each(self, key: str) -> list["Node"]:
        """The items of a field that may be missing."""
        return self.at(key).items() if self.get(key) else []

    def text(self, key: str) -> str:
        """A field that is text, or else nothing."""
        return value if isinstance(value := self.get(key), str) else ""

    def word(self, key: str) -> str:
        """A field that names a kind or a role, fit to be compared and shown."""
        return shorten(self.text(key), 40).lower()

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
    return values_in(read_file(path, MAX_BYTES))


def values_in(file: File) -> list[Node]:
    """The values of a file, or the items of its one array."""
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
