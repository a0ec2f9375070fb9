"""Reading an error, from an exception or a tool's result, and counting those about wrong paths."""

import ast
import json
import re
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar

from turnfold.calls.outcomes import has_failed
from turnfold.errors import InvalidInput
from turnfold.events.log import Log, Record, View
from turnfold.messages import Message, ToolResult, leaves, text_of
from turnfold.state.workspace.entries import masked
from turnfold.state.workspace.facts import Noted, PathMissed, Reset, Uploaded, basename
from turnfold.text import without_colours

QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""

_ASKED = ""
"""Stands for the context of an error that a caller asked about."""
_HEAD, _TAIL = 4_000, 16_000
_RAISED = re.compile(
    r"^(?:E +|[ |]*)(?:[\w.]+\.)?\w*(?:Error|Exception|Expired|Timeout|BadZipFile)(?::|$|\()",
    re.MULTILINE,
)
_OS_ERROR = re.compile(
    r": (?:No such file or directory|Permission denied)$|\[Errno \d+\]",
    re.MULTILINE | re.IGNORECASE,
)
MISSING = "No such|no such|not found|NotFound|not exist|cannot find"
_MISSING_PATH = [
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
    if not isinstance(error, str):
        raise InvalidInput(f"Give an exception or a traceback's text, not {type(error).__name__}.")
    if error.startswith("{") and len(error) < _HEAD + _TAIL:
        with suppress(ValueError, RecursionError):
            pairs = [pair for pair in leaves(json.loads(error)) if isinstance(pair[1], str)]
            error = "\n".join(f"{key}:\n{text}" for key, text in pairs if text)
    if len(error) > _HEAD + _TAIL:
        error = f"{error[:_HEAD]}\n{error[-_TAIL:]}"
    return without_colours(error).replace("\r\n", "\n")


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
    if not re.search(MISSING, statement):
        return None
    for pattern in _MISSING_PATH:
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


def wrong_path(error: str) -> str | None:
    paths = (path for path in map(missing_path, statements(error)) if path is not None)
    return next(map(masked, paths), None)


class Misses(View):
    """Loaded only for `get_summary`.

    An error is recovered from when a later call in its context names a known file and succeeds.
    One that is in no message is also recovered from when an analysis is recorded.
    """

    version: ClassVar[int] = 2

    errors: int = 0
    recovered: int = 0
    names: set[str] = set()
    unrecovered: dict[str, int] = {}
    trying: dict[str, list[str]] = {}
    """By context, the ids of the calls that name a known file; "" for a reply that does."""
    once: tuple[str, str] | None = None
    """The last error's context and path, while it has come only as a result or as a question."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("workspace", ""), ("message", None)]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Uploaded():
                self.names |= {basename(file.placed) or file.name for file in event.files}
            case Noted(kind="analysis"):
                self.recovered += self.unrecovered.pop(_ASKED, 0)
            case Noted():
                if path := event.fields.get("path") or event.fields.get("saved_path"):
                    self.names.add(basename(str(path)))
            case PathMissed():
                self._miss(_ASKED, event.path)
            case Reset():
                self.errors, self.recovered, self.once = 0, 0, None
                self.names, self.unrecovered, self.trying = set(), {}, {}
            case _ if record.message:
                self._follow(record.message)

    def _miss(self, context: str, path: str) -> None:
        once, self.once = self.once, None
        if once and once[1] == path and (once[0] == _ASKED) != (context == _ASKED):
            if context == _ASKED or not self.unrecovered.get(_ASKED):
                return
            self.unrecovered[_ASKED] -= 1
        else:
            self.errors, self.once = self.errors + 1, (context, path)
        self.unrecovered[context] = self.unrecovered.get(context, 0) + 1

    def _follow(self, message: Message) -> None:
        context = message.context
        if message.role == "assistant":
            self.trying.pop(context, None)
            if self.unrecovered.get(context) or self.unrecovered.get(_ASKED):
                calls = message.tool_calls
                texts = {call.id: Message("assistant", (call,)).text for call in calls}
                tries = (texts or {"": message.content}).items()
                self.trying[context] = [i for i, t in tries if any(n in t for n in self.names)]
        for result in message.tool_results:
            if error := failure_of(result):
                if (path := wrong_path(error)) is not None:
                    self._miss(context, path)
            elif {result.call_id, ""}.intersection(self.trying.get(context, ())):
                self.recovered += self.unrecovered.pop(context, 0) + self.unrecovered.pop(_ASKED, 0)
                self.once = None
