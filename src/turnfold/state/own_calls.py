"""Whether what a model did with the notes or the plan tool still stands.

It does not once its turn has been taken back. But an edit further up takes back all that follows,
and then records the same call and result again, and with them it stands again.
"""

from collections.abc import Iterable
from typing import ClassVar

from turnfold.events.core import Abandoned, Rewound
from turnfold.events.log import Log, Record, View
from turnfold.messages import ToolCall, arguments_of
from turnfold.state.conversion import as_text, fingerprint
from turnfold.state.visibility import is_taken_back

NOTES_TOOL = "turnfold_notes"
PLAN_TOOL = "turnfold_plan"


class OwnCalls(View):
    """When each call of those tools had a result in one context.

    It is loaded only where a turn was taken back, or a history is private.
    """

    version: ClassVar[int] = 2

    waiting: dict[str, str] = {}
    answered: dict[str, list[int]] = {}

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("message", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        if not (message := record.message):
            return
        self.waiting |= {call.id: key for call in message.tool_calls if (key := _key_of(call))}
        for result in message.tool_results:
            if (key := self.waiting.pop(result.call_id, "")) and not result.is_error:
                self.answered.setdefault(key, []).append(record.seq)


def call_key(what: str, text: str = "") -> str:
    """For a note, its key and text. For the plan tool, the action, and the note of a mark."""
    return fingerprint(what.strip(), text)


def has_call(log: Log, context: str, key: str, after: int = 0) -> bool:
    """Whether the context's history has that call, answered after the event `after`."""
    answered = log.view(OwnCalls, context).answered.get(key, [])
    return any(seq > after and not is_taken_back(log, seq, context) for seq in answered)


def is_undone(log: Log, seq: int, context: str, key: str) -> bool:
    """For the event at `seq`, which that call made in `context`."""
    return is_taken_back(log, seq, context) and not has_call(log, context, key, after=seq)


def took_back_since(log: Log, context: str, since: int) -> bool:
    records = log.read("history", context, after=since)
    return any(isinstance(record.event, Rewound | Abandoned) for record in records)


def _key_of(call: ToolCall) -> str:
    if call.name not in (NOTES_TOOL, PLAN_TOOL) or not (given := arguments_of(call)):
        return ""
    if call.name == NOTES_TOOL:
        return call_key(str(given.get("key")), as_text(given.get("text"), "A note"))
    note = given.get("note") if given.get("action") != "add" else ""
    return call_key(f"{PLAN_TOOL} {given.get('action')}", str(note or ""))
