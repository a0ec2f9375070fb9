"""Writing to the terminal, so that recorded text cannot steer it."""

import codecs
import io
import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

import typer
from msgspec import Struct
from msgspec.structs import asdict

from turnfold.text import shorten

if TYPE_CHECKING:
    from rich.console import Console

_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_ASCII = {"…": "...", **dict(zip("█▄░▲─│┤└├·✓✗→▶←", "#_.^-||++-+x>><", strict=True))}
_NARROWEST_TEXT = 30


def printable(text: str) -> str:
    """The text with control codes, direction overrides and lone surrogates spelled out."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup. Pass recorded text through `printable` first."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return asdict(value) if isinstance(value, Struct) else list(value)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], clips: bool = False) -> None:
    """A line for each row, for grep. With `clips`, the last column is cut to the terminal."""
    sides = [">" if isinstance(cell, int) else "<" for cell in (rows[0] if rows else header)]
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if sides[-1] == "<":
        widths[-1] = 0
    room = get_terminal_size((120, 0)).columns - sum(width + 2 for width in widths[:-1])
    for line in lines:
        if clips:
            line[-1] = shorten(line[-1], max(room, _NARROWEST_TEXT))
        cells = zip(line, sides, widths, strict=True)
        text = "  ".join(f"{cell:{side}{width or ''}}" for cell, side, width in cells)
        typer.secho(text, bold=True if line is lines[0] else None)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else one_line(str(value))


def complain(problem: str) -> None:
    """One line on standard error: a failure, or something that must not pass in silence."""
    print(f"turnfold: {one_line(problem)}", file=sys.stderr)


def suit_streams() -> None:
    """Let a terminal that is not UTF-8 show stand-ins for the characters that it lacks."""

    def stand_ins(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        lacking = error.object[error.start : error.end]
        return "".join(_IN_ASCII.get(char) or ascii(char)[1:-1] for char in lacking), error.end

    codecs.register_error("turnfold", stand_ins)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="turnfold")
