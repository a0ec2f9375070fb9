"""Recognising a provider's "too long", in an exception, an error body or a stream event.

Every server and gateway has its own words, so this looks for the idea: that what was sent is
measured and found too large, and that waiting would not help.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from turnfold.formats.plain import field_of

_NEAR = r"[^\"{}\n]{0,70}?"
_SENT = r"\b(?:prompt|inputs?|context|conversation|messages|request|history|sequence)\b(?![\[.]\w)"
_ROOM = (
    r"context (?:length|window|size|limit)|(?:prompt|input|sequence|model) (?:token )?(?:len|limit)"
    r"|token (?:limit|count)|tokens? (?:allowed|maximum)|n ctx|num ctx"
)
_OVER = r"exceed|too (?:long|large|big)|(?:long|larg|great|bigg)er than|overflow|(?:not|n't) fit"
_TOO_LONG = re.compile(
    rf"(?:{_OVER}|\bover\b|beyond|reached|out of){_NEAR}(?:{_ROOM})"
    rf"|(?:{_ROOM}){_NEAR}(?:{_OVER}|reached|is full|exhausted)"
    rf"|{_SENT}(?: (?!took)\w+){{0,2}} (?:too (?:long|large|big)|overflow)"
    rf"|{_SENT}{_NEAR}tokens\b{_NEAR}(?:{_OVER}|must be <|must have less|>|limit is|at most)"
    rf"|{_SENT} (?:length|size){_NEAR}(?:{_OVER}|should be)"
    r"|max(?:imum)? (?:allowed )?(?:context|prompt|input|sequence) (?:length|window|size|tokens)"
    r"|too many (?:\w+ )?tokens"
    r"|(?:reduce|shorten) (?:the|your) (?:length of the )?(?:prompt|input|messages)"
)
_TOO_HEAVY = re.compile(r"request too large|too (?:many|much) (?:images|media)|many-image")
_NOT_THE_PROMPT = re.compile(
    r"rate ?limit|\b[rt]p[md]\b|per (?:min|hour|day|sec)|quota|credits|throttl|please wait"
    r"|deadline|max(?:imum)? (?:allowed )?(?:number of )?(?:output|completion) tokens(?! \()"
)
_N = r"(\d[\d,]{0,14})"
_LIMITS = (
    rf"maximum context length (?:is|of) {_N}",
    rf"tokens > {_N} maximum",
    rf"\+ [\d,]+ > {_N}",
    rf"n ctx\W+{_N}",
    rf"exceeds the maximum[^(]{{0,40}}\({_N}\)",
    rf"{_N} maximum context",
    r"(?:limit|context (?:length|window|size)|max\w* (?:\w+ ){1,2}length|<=)"
    r"(?: is| of)?[ :(]+(\d[\d,]{3,14})",
)
_COUNTS = (
    rf"too long: {_N} tokens",
    rf"limit: {_N} \+",
    rf"(?:resulted in|contains) {_N} tokens",
    rf"\({_N} in the messages",
    rf"n prompt tokens\W+{_N}",
    rf"(?:request|input) \({_N} tokens",
    rf"input token count \({_N}\)",
)
_REPLIES = (rf"\+ {_N} >", rf"{_N} in the (?:completion|output)", rf"requested {_N} output tokens")
_MOST_WRAPPED = 32


class Overflow(Struct, frozen=True):
    """The model's window, the prompt's true size and the room asked for the reply; 0 if untold."""

    limit: int
    count: int
    reply: int
    of_bytes: bool = False
    """Whether it had too many bytes or images, which tells nothing of the window."""


def read_overflow(error: Any) -> Overflow | None:
    """Of an error and those that it wraps, the reading that tells most."""
    found = filter(None, map(_read, _unwrapped(error)))
    return max(found, key=lambda each: (bool(each.limit), each.of_bytes), default=None)


def _unwrapped(error: Any) -> Iterator[Any]:
    errors = [error]
    for each in errors:
        yield each
        if isinstance(each, BaseException) and len(errors) < _MOST_WRAPPED and not _is_other(each):
            # A context is no cause: the error may come from a retry made while handling it.
            inner = (each.__cause__, *getattr(each, "exceptions", ()), *each.args)
            errors += [one for one in inner if isinstance(one, BaseException)]


def _read(error: Any) -> Overflow | None:
    text = _words(error)
    is_heavy = _status(error) == 413 or bool(_TOO_HEAVY.search(text))
    if _is_other(error) or not (is_heavy or _TOO_LONG.search(text)):
        return None

    def number(patterns: tuple[str, ...]) -> int:
        matches = (re.search(pattern, text) for pattern in patterns)
        return next((int(match[1].replace(",", "")) for match in matches if match), 0)

    if is_heavy and "token" not in text and "context" not in text:
        return Overflow(0, 0, 0, of_bytes=True)
    return Overflow(number(_LIMITS), number(_COUNTS), number(_REPLIES))


def _is_other(error: Any) -> bool:
    return _status(error) in (401, 402, 429) or bool(_NOT_THE_PROMPT.search(_words(error)))


def _status(error: Any) -> Any:
    return getattr(error, "status_code", None) or getattr(error, "code", None)


def _words(error: Any) -> str:
    """All that an error says, its class and codes included, as lower-case words."""
    if field_of(error, "type") == "response.failed":  # the rest of it echoes the request
        error = field_of(field_of(error, "response"), "error")
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", type(error).__name__)
    said = (name, str(error)[:4_000], str(getattr(error, "body", ""))[:4_000])
    return "\n".join(said).lower().replace("_", " ").replace("`", "")
