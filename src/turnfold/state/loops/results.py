"""Reading one result: what makes it the same as another, and whether it is evidence at all."""

import re

from turnfold.calls.outcomes import exit_code
from turnfold.messages import Media, Opaque, Text, ToolResult
from turnfold.state.converting import fingerprint

_OWN_VOICE = "[turnfold"
_SEARCHED = 128 * 1024
_EDGE_LINES = 50

# These start with a set of characters, which lets the engine skip other text quickly.
_CLOCK = re.compile(
    r"""\d(?<![\d.]\d)(?:
        \d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?(?:[.,]\d{1,9})?
      | \d?:\d\d:\d\d(?:[.,]\d{1,9})?(?![:\d])
      | (?<![A-Za-z_]\d)\d{0,9}(?:\.\d{1,12})?(?:(?:h\d\d?)?m\ ?\d\d?(?:\.\d{1,9})?)?\ ?
        (?:[nµum]?s|(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?)\b
    )""",
    re.VERBOSE | re.ASCII,
)
_CLOCK_FIELD = re.compile(r"""[:=] ?["']?\d[\d.]{0,30}""")
_CLOCK_NAME = re.compile(
    r"""(?:time(?:stamp)?|duration|elapsed|took|latency|_at|_ms|\bts)"""
    r"""(?:_?(?:[mn]?s|sec(?:ond)?s?))?["']? ?$""",
    re.IGNORECASE,
)
_PENDING = re.compile(
    r"\b(?:still (?:\w+ing|in)|pending|in[ _-]progress|queued|not (?:yet )?(?:ready|done|finished)"
    r"|please wait|try again (?:later|in)|(?:status|state)\W{1,5}(?:running|processing|waiting)"
    r"|eta|(?:time|seconds?|minutes?) (?:left|remaining)"
    r"|is (?:running|processing|starting))\b|^\W*(?:running|processing|waiting)\W*$"
)
_REFUSED = re.compile(r"\b(?:refused|blocked)\b.*\b(?:loop|repeat)|^\W*(?:refused|blocked)\b", re.I)
_POSITION = re.compile(r"(?<=line )\d+|(?<=:)\d+(?=[:)])|0x[0-9a-f]+")


def result_text(result: ToolResult) -> str:
    """The result's text, with a fingerprint in the place of each image or other block."""
    return "\n".join(map(_content_text, result.content))


def _content_text(part: Text | Media | Opaque) -> str:
    if isinstance(part, Text):
        return part.text
    content = part.url if isinstance(part, Media) and part.url else repr(part.raw)
    return f"[{part.kind} {fingerprint(content)}]"


def result_key(text: str) -> str:
    """The same for results that differ only in durations and timestamps.

    Of a huge result, only the first and last lines are searched for those.
    """
    if len(text) <= _SEARCHED:
        return fingerprint(_timeless(text.strip()))
    head = "\n".join(text[: _SEARCHED // 2].split("\n", _EDGE_LINES)[:_EDGE_LINES])
    tail = "\n".join(text[-_SEARCHED // 2 :].rsplit("\n", _EDGE_LINES)[-_EDGE_LINES:])
    return fingerprint(_timeless(head), text[len(head) : len(text) - len(tail)], _timeless(tail))


def _timeless(text: str) -> str:
    return _CLOCK_FIELD.sub(_without_time, _CLOCK.sub("#", text))


def _without_time(field: re.Match[str]) -> str:
    name = field.string[max(0, field.start() - 24) : field.start()]
    return "#" if _CLOCK_NAME.search(name) else field[0]


def is_pending(text: str) -> bool:
    edges = text if len(text) <= 400 else f"{text[:200]}\n{text[-200:]}"
    return bool(_PENDING.search(edges.lower()))


def is_ours(text: str) -> bool:
    """Whether turnfold wrote this in the tool's place, so that it says nothing of the tool."""
    return text.startswith(_OWN_VOICE)


def is_refusal(text: str) -> bool:
    """Whether a blocked call's result says, in the caller's own words, that it was not run."""
    return len(text) < 400 and bool(_REFUSED.search(text))


def is_harmless(error: str, text: str) -> bool:
    """Whether a command printed this error and still succeeded, which makes it mere noise."""
    return exit_code(text) == "0" and error.removesuffix("…") in " ".join(text[:2_000].split())


def error_key(error: list[str]) -> str:
    """The same for errors that differ only in times, line numbers and addresses."""
    lines = [_POSITION.sub("#", _CLOCK.sub("#", line)) for line in error]
    return fingerprint(*lines) if lines else ""
