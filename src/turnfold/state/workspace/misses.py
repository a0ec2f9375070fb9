"""Counting wrong-path errors, and those that were recovered from."""

from collections.abc import Iterable
from typing import ClassVar

from turnfold.events.log import Log, Record, View
from turnfold.messages import Message
from turnfold.state.workspace.facts import Noted, PathMissed, Reset, Uploaded, basename
from turnfold.state.workspace.failures import failure_of, missing_path, statements
from turnfold.state.workspace.secrets import without_passwords

_ASKED = ""
"""Stands for the context of an error that a caller asked about."""


def wrong_path(error: str) -> str | None:
    paths = (path for path in map(missing_path, statements(error)) if path is not None)
    return next(map(without_passwords, paths), None)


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
