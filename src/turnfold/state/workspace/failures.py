"""Reading an error, as an exception or as the text that a tool returned."""

import ast
import json
import re
import traceback
from contextlib import suppress

from turnfold.calls.outcomes import has_failed
from turnfold.errors import InvalidInput
from turnfold.messages import ToolResult, leaves, text_of

QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""

_HEAD, _TAIL = 4_000, 16_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_RAISED = re.compile(
    r"^(?:E +|[ |]*)(?:[\w.]+\.)?\w*(?:Error|Exception|Expired|Timeout|BadZipFile)(?::|$|\()",
    re.MULTILINE,
)
_OS_ERROR = re.compile(
    r": (?:No such file or directory|Permission denied)$|\[Errno \d+\]",
    re.MULTILINE | re.IGNORECASE,
)
_MISSING = [
    rf"(?:No such file(?: or directory)?|cannot find the \w+ specified): b?({QUOTED})",
    rf"(?:can't open file|cannot (?:access|stat|open)) ({QUOTED}).{{0,30}}No such file",
    rf"^[\w./-]+: (?:line \d+: |can't read )?({QUOTED}|[^:\n]+): No such file or directory",
    rf"(?:[Ff]ile|[Pp]ath) b?({QUOTED}|[^\n]{{1,300}}?) (?:does not exist|(?:was )?not found)",
    rf"(?:[Nn]o such file(?: or directory)?|[Ff]ile not found|ENOENT.*, open)[: ]+({QUOTED}|.+)",
    rf"FileNotFoundError: (?:\[Errno 2\] )?(?!No such file)(?:[^'\"\n]*({QUOTED})|(.+))",
]


def error_text(error: object) -> str:
    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception(error))
    elif isinstance(error, bytes):
        error = error.decode(errors="replace")
    elif isinstance(error, list) and all(isinstance(line, str) for line in error):
        error = "\n".join(error)  # as Jupyter gives a traceback
    if not isinstance(error, str):
        raise InvalidInput(f"Give an exception or a traceback's text, not {type(error).__name__}.")
    if error.startswith("{") and len(error) < _HEAD + _TAIL:
        with suppress(ValueError, RecursionError):
            pairs = [pair for pair in leaves(json.loads(error)) if isinstance(pair[1], str)]
            error = "\n".join(f"{key}:\n{text}" for key, text in pairs if text)
    if len(error) > _HEAD + _TAIL:
        error = f"{error[:_HEAD]}\n{error[-_TAIL:]}"
    return _COLOUR.sub("", error).replace("\r\n", "\n")


def failure_of(result: ToolResult) -> str:
    """The error's text, or nothing if the call succeeded.

    An exception that was printed needs advice even where a pipe has hidden the exit code.
    """
    raw = text_of(result)
    text = error_text(raw)
    # Unpacking JSON drops its exit code, and may bring its error to the front.
    failed = has_failed(raw, result.is_error) or has_failed(text, False)
    if failed or _RAISED.search(text) or _OS_ERROR.search(text):
        return text or "Error"
    return ""


def statements(text: str) -> list[str]:
    """What each exception of a chain says, the last first; or else the whole text."""
    starts = [found.start() for found in _RAISED.finditer(text)][-5:]
    said = [text[start : start + _HEAD].partition("\n\n")[0] for start in reversed(starts)]
    return [part.partition("\nTraceback")[0] for part in said] or [text]


def missing_path(statement: str) -> str | None:
    """The path that was not found; empty if the error gives none, None if it is another error."""
    if not re.search("No such|no such|not found|NotFound|not exist|cannot find", statement):
        return None
    for pattern in _MISSING:
        if found := re.search(pattern, statement, re.MULTILINE):
            return unquoted(found[found.lastindex or 1].strip().removesuffix(" not found."))
    return "" if re.search("FileNotFoundError|No such file", statement) else None


def unquoted(text: str) -> str:
    if re.fullmatch(QUOTED, text):
        # An unknown escape, as in a Windows path that was not written by repr, would warn.
        if not re.search(r"\\[^\\'\"nrtxu]", text.replace("\\\\", "")):
            with suppress(ValueError, SyntaxError):
                return str(ast.literal_eval(text))
        return text[1:-1]
    return text
