"""Writing to the terminal, so that recorded text cannot steer it."""

import codecs
import io
import json
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_ASCII = {"…": "...", **dict(zip("█▄░▲─│┤└├·✓✗→", "#_.^-||++-+x>", strict=True))}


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
    print(json.dumps(value, indent=2))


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
