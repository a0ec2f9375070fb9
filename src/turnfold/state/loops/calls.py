"""Reading one call: what makes it the same as another, and whether it may change anything."""

import functools
import json
import re

from msgspec import Struct

from turnfold.messages import OWN_TOOLS, Json, ToolCall, arguments_of
from turnfold.state.converting import fingerprint
from turnfold.text import safe_text, shorten

_COMMENTARY = frozenset({"thought", "thoughts", "reasoning", "rationale", "explanation"})
_COMMANDS = ("command", "cmd", "code", "script")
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


class Call(Struct, array_like=True):
    name: str
    key: str
    """The same for identical calls."""
    label: str
    looks: bool
    """Whether it plainly changes nothing. When in doubt, it may."""
    scripted: bool
    """Whether it runs commands, which may change things even though it fails."""
    turn: int = 0


def read_call(name: str, text: str) -> Call:
    """`text` has the arguments. Their order, their spacing and commentary do not count."""
    arguments = arguments_of(ToolCall("", name, text))
    if arguments is not None:
        remarks = _COMMENTARY | {"description"} if "command" in arguments else _COMMENTARY
        arguments = {k: v for k, v in arguments.items() if k not in remarks} or arguments
        text = json.dumps(arguments, sort_keys=True, ensure_ascii=False) if arguments else ""
    command = _command_of(arguments or {})
    return Call(
        name,
        key=fingerprint(name, text.strip()),
        label=safe_text(f"{shorten(name, 64)}({shorten(text, 120)})"),
        looks=_is_looking_tool(name) or _is_looking_command(command),
        scripted=bool(command),
    )


def _command_of(arguments: Json) -> str:
    for key in _COMMANDS:
        if isinstance(command := arguments.get(key), str):
            return command
    return ""


@functools.lru_cache(maxsize=512)
def _is_looking_tool(name: str) -> bool:
    if name in OWN_TOOLS:
        return True
    words = [word.lower() for word in _WORDS.findall(name[:200])]
    return any(map(_LOOKING.fullmatch, words)) and not any(map(_CHANGING.fullmatch, words))


def _is_looking_command(command: str) -> bool:
    if not command or len(command) > 2_000 or _SHELL_WRITES.search(command):
        return False
    programs = (part.split()[0] for part in _SHELL_JOINS.split(command) if part.strip())
    return all(map(_LOOKING.fullmatch, programs))
