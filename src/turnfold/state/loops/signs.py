"""Reading one call or one result: what makes it the same as another, and what it says."""

import functools
import hashlib
import json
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
    safe_text,
    shorten,
)

_OWN_VOICE = "[turnfold"
_EDGE = 64 * 1024
_COMMENTARY = frozenset({"thought", "thoughts", "reasoning", "rationale", "explanation"})
_COMMANDS = ("command", "cmd", "code", "script")

# Every branch starts after one digit, which lets the engine skip other text at C speed.
_CLOCK = re.compile(
    r"""\d(?<![\d.]\d)(?:
        \d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?(?:[.,]\d{1,9})?
      | \d?:\d\d:\d\d(?:[.,]\d{1,9})?(?![:\d])
      | (?<![A-Za-z_]\d)\d{0,9}(?:\.\d{1,12})?(?:(?:h\d\d?)?m\ ?\d\d?(?:\.\d{1,9})?)?\ ?
        (?:[nµum]?s|(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?)\b
    )""",
    re.VERBOSE | re.ASCII,
)
_CLOCK_FIELD = re.compile(
    r"((?:time(?:stamp)?|duration|elapsed|took|latency|_at|_ms|\bts)(?:_[a-z]{1,8})?"
    r"""["']? ?[:=] ?["']?)\d[\d.]{0,30}""",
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
    r"\W{0,4}(?:\w*(?:error|exception)\b(?!\W{1,4}(?:null|none|false|0)\b)|fatal\b|fail(?:ed|ure)\b"
    r"|traceback \(most|\d+ (?:tests? )?failed)",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(
    r"error|exception|fail|fatal|panic|denied|not found|no such|cannot|can't|invalid|timed out"
)
_RAISED = re.compile(r"^(?:E +)?[\w.]{0,80}(?:Error|Exception)\b.*", re.MULTILINE)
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
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(_jsonable, value), key=repr)
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return _jsonable(value.model_dump()) if hasattr(value, "model_dump") else str(value)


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
    """The same for results that differ only in durations and timestamps."""
    if len(text) <= 2 * _EDGE:
        return digest(_timeless(text.strip()))
    # Cut at line ends, so that a longer duration near the top does not shift the middle.
    start = max(text.rfind("\n", 0, 200), 0)
    head = "\n".join(text[start : _EDGE // 2].split("\n", 50)[:50])
    tail = "\n".join(text[-_EDGE // 2 :].rsplit("\n", 50)[-50:])
    start += len(head)
    return digest(_timeless(text[:start]), text[start : -len(tail) or None], _timeless(tail))


def _timeless(text: str) -> str:
    text = _CLOCK.sub("#", text)
    if len(text) <= 600:
        return _CLOCK_FIELD.sub(r"\1#", text)
    return _CLOCK_FIELD.sub(r"\1#", text)


def is_pending(text: str) -> bool:
    edges = text if len(text) <= 400 else f"{text[:200]}\n{text[-200:]}"
    return bool(_PENDING.search(edges.lower()))


def is_ours(text: str) -> bool:
    """Whether turnfold wrote this in the tool's place, so that it says nothing of the tool."""
    return text.startswith(_OWN_VOICE)


def is_refusal(text: str, opening: str) -> bool:
    """Whether a blocked call's result says that it was not run, in our words or the caller's."""
    return opening in text[:400] or (len(text) < 400 and bool(_REFUSED.search(text)))


def error_of(text: str, flagged: bool) -> str:
    """The line that names a failed result's error. Empty when it did not fail, or names none."""
    edges = text if len(text) <= 4_000 else f"{text[:1_000]}\n{text[-3_000:]}"
    if not (flagged or has_failed(edges)):
        return ""
    if raised := _RAISED.findall(edges):
        return shorten(raised[-1], 160)
    lines = (line.strip() for line in _MARKUP.sub("", _EXIT.sub("", edges)).splitlines())
    worded = [line for line in lines if any(map(str.isalpha, line))]
    named = next((line for line in worded if _ERROR_LINE.search(line.lower())), "")
    return shorten(named or (worded[0] if len(worded) == 1 else ""), 160)


def has_failed(text: str) -> bool:
    if code := _EXIT.search(text[:60]) or _EXIT.search(text[-60:]):
        return code[1] != "0"
    return bool(_OPENS_BADLY.match(text)) or "Traceback (most recent call last)" in text[:200]


def error_key(error: str) -> str:
    return digest(_POSITION.sub("#", _CLOCK.sub("#", error))) if error else ""


def user_speaks(message: Message) -> bool:
    """Whether a person said something. Harnesses send tagged reminders along with results."""
    if message.role not in ("user", "tool"):
        return False
    texts = (part.text.strip() for part in message.parts if isinstance(part, Text))
    said = [text for text in texts if text and not is_ours(text)]
    if message.tool_results:
        return any(not (text[0] == "<" and text[-1] == ">") for text in said)
    return bool(said) or any(isinstance(part, Media) for part in message.parts)
