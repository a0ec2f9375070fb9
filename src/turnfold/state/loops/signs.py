"""Reading one call or one result: what makes it the same as another, and what it says."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping, Set
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import MAX_CHARACTERS
from turnfold.messages import (
    OWN_TOOLS,
    Json,
    Media,
    Message,
    Opaque,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
)
from turnfold.text import safe_text, shorten

_OWN_VOICE = "[turnfold"
_SEARCHED = 128 * 1024
_EDGE_LINES = 50
_COMMENTARY = frozenset({"thought", "thoughts", "reasoning", "rationale", "explanation"})
_COMMANDS = ("command", "cmd", "code", "script")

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
    r"|is (?:running|processing|starting))\b|^\W*(?:running|processing|waiting)\W*$"
)
_REFUSED = re.compile(r"\b(?:refused|blocked)\b.*\b(?:loop|repeat)|^\W*(?:refused|blocked)\b", re.I)
_EXIT = re.compile(r"(?:exit(?:ed with)?|return)[ _]?(?:code|status)\W{1,3}?(-?\d+)", re.I)
_OPENS_BADLY = re.compile(
    r"\W{0,4}(?:\w{0,60}(?:error|exception)\b(?!\W{1,4}(?:null|none|false|0)\b)|fatal\b"
    r"|fail(?:ed|ure)\b|traceback \(most)",
    re.IGNORECASE,
)
_SAYS_FAILED = re.compile(
    r"(?:Error|Exception|ERROR|error|Failure|fatal): |\bFAIL(?:ED)?\b|Traceback \(most"
    r"|\b[1-9]\d{0,5} (?:tests? )?fail(?:ed|ing|ures?)\b"
    r"|\b(?:[Dd]id not|[Cc]ould not|[Uu]nable to)\b"
)
_ERROR_LINE = re.compile(
    r"error|exception|fail|fatal|panic|denied|no such|invalid|timed out|unable to"
    r"|not found|(?:did|could|can) ?not|can't"
)
_RAISED = re.compile(r"^(?:E +)?[\w.]{0,80}(?:Error|Exception|\.error)\b.*", re.MULTILINE)
_MARKUP = re.compile(r"</?[a-z_]{1,30}>")
_POSITION = re.compile(r"(?<=line )\d+|(?<=:)\d+(?=[:)])|0x[0-9a-f]+")

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOOKING = re.compile(
    "get|read|list|ls|search|find|grep|rg|glob|view|show|look|lookup|fetch|describe|inspect|cat"
    "|head|tail|stat|status|think|pwd|wc|nl|diff|tree|which|cd|echo"
)
_CHANGING = re.compile(
    "write|edit|create|update|set|delete|remove|replace|insert|add|run|exec|apply|save|move|fix"
)
_SHELL_JOINS = re.compile(r"&&|\|\||[|;\n]")
_SHELL_WRITES = re.compile(r"(?<!2)>|\$\(|`| -(?:delete|exec)")


def digest(*texts: str) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(text.encode("utf-8", "surrogatepass"))
        hashed.update(b"\0")
    return hashed.hexdigest()[:16]


def as_text(value: Any, what: str) -> str:
    """Text as it is, and anything else as JSON, in which what JSON lacks is spelled out."""
    try:
        text = value if isinstance(value, str) else json.dumps(_jsonable(value), ensure_ascii=False)
    except (RecursionError, ValueError):
        raise InvalidInput(f"{what} cannot be recorded: too deep, or circular.") from None
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{what} cannot be recorded: over {MAX_CHARACTERS:,} characters.")
    return text


def _jsonable(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(_jsonable, value), key=repr)
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    for name in ("model_dump", "tolist"):  # pydantic's and numpy's
        if callable(convert := getattr(value, name, None)) and not isinstance(value, type):
            return _jsonable(convert())
    return str(value)


def read_call(name: str, text: str) -> tuple[str, str, Json | None]:
    """A call's identity, a line that shows it, and the arguments that count."""
    arguments = arguments_of(ToolCall("", name, text))
    if arguments is not None:
        remarks = _COMMENTARY | {"description"} if "command" in arguments else _COMMENTARY
        arguments = {k: v for k, v in arguments.items() if k not in remarks} or arguments
        text = json.dumps(arguments, sort_keys=True, ensure_ascii=False) if arguments else ""
    label = safe_text(f"{shorten(name, 64)}({shorten(text, 120)})")
    return digest(name, text.strip()), label, arguments


def only_looks(name: str, arguments: Json | None) -> bool:
    """Whether a call plainly changes nothing. When in doubt, it may."""
    if name in OWN_TOOLS or _is_looking_name(name):
        return True
    command = command_of(arguments)
    if not command or len(command) > 2_000 or _SHELL_WRITES.search(command):
        return False
    programs = (part.split()[0] for part in _SHELL_JOINS.split(command) if part.strip())
    return all(map(_LOOKING.fullmatch, programs))


def command_of(arguments: Json | None) -> str:
    found = (arguments.get(key) for key in _COMMANDS) if arguments else ()
    return next((command for command in found if isinstance(command, str)), "")


@functools.lru_cache(maxsize=512)
def _is_looking_name(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name[:200])]
    return any(map(_LOOKING.fullmatch, words)) and not any(map(_CHANGING.fullmatch, words))


def result_text(result: ToolResult) -> str:
    """The result's text, with a fingerprint in the place of each image or other block."""
    return "\n".join(map(_content_text, result.content))


def _content_text(part: Text | Media | Opaque) -> str:
    if isinstance(part, Text):
        return part.text
    content = part.url if isinstance(part, Media) and part.url else repr(part.raw)
    return f"[{part.kind} {digest(content)}]"


def result_key(text: str) -> str:
    """The same for results that differ only in durations and timestamps.

    Of a huge result, only the first and last lines are searched for those.
    """
    if len(text) <= _SEARCHED:
        return digest(_timeless(text.strip()))
    head = "\n".join(text[: _SEARCHED // 2].split("\n", _EDGE_LINES)[:_EDGE_LINES])
    tail = "\n".join(text[-_SEARCHED // 2 :].rsplit("\n", _EDGE_LINES)[-_EDGE_LINES:])
    return digest(_timeless(head), text[len(head) : len(text) - len(tail)], _timeless(tail))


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


def error_of(text: str, flagged: bool, looks: bool = False) -> list[str]:
    """The lines that name a failed result's error, the most telling first. Else none.

    What a call that only `looks` returns may well mention errors without being one.
    """
    edges = text if len(text) <= 4_000 else f"{text[:1_000]}\n{text[-3_000:]}"
    code = exit_code(text)
    # A harness may put a line of its own before a short error.
    openings = text.split("\n", 2)[:2] if len(text) <= 400 else [edges]
    declared = flagged or (not code and any(map(_OPENS_BADLY.match, openings)))
    if not (declared or (code != "0" if code else not looks and _says_failed(edges))):
        return []
    if raised := _RAISED.findall(edges):
        return [shorten(raised[-1], 160)]
    lines = (line.strip() for line in _MARKUP.sub("", _EXIT.sub("", edges)).splitlines())
    worded = [line for line in lines if any(map(str.isalpha, line))]
    named = [
        # A line that ends in a colon only announces the error.
        shorten(" ".join(worded[place : place + 1 + line.endswith(":")]), 160)
        for place, line in enumerate(worded)
        if _ERROR_LINE.search(line.lower())
    ]
    if declared and not code:
        return named[:1] or [shorten(line, 160) for line in worded[:1]]
    return named[-1:] + named[:-1][:4] or [shorten(w, 160) for w in worded if len(worded) == 1]


def exit_code(text: str) -> str:
    found = _EXIT.search(text[:60]) or _EXIT.search(text[-60:])
    return found[1] if found else ""


def is_harmless(error: str, text: str) -> bool:
    """Whether a command printed this error and still succeeded, which makes it mere noise."""
    return exit_code(text) == "0" and error.removesuffix("…") in " ".join(text[:2_000].split())


def _says_failed(text: str) -> bool:
    return bool(_SAYS_FAILED.search(text, 0, 300) or _SAYS_FAILED.search(text, len(text) - 300))


def error_key(error: list[str]) -> str:
    return digest(*(_POSITION.sub("#", _CLOCK.sub("#", line)) for line in error)) if error else ""


def user_speaks(message: Message) -> bool:
    """Whether a person said something. Harnesses send tagged reminders along with results."""
    if message.role not in ("user", "tool"):
        return False
    texts = (part.text.strip() for part in message.parts if isinstance(part, Text))
    said = [text for text in texts if text and not is_ours(text)]
    if message.tool_results:
        return any(not (text[0] == "<" and text[-1] == ">") for text in said)
    return bool(said) or any(isinstance(part, Media) for part in message.parts)
