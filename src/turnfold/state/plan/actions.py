"""The tool calls made for a subtask. They are read from the log when asked for, never kept."""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import asdict, replace

from turnfold.calls.outcomes import error_of
from turnfold.events.log import Log, Record
from turnfold.messages import Json, ToolCall, arguments_of, text_of
from turnfold.state.history import History, message_of
from turnfold.state.loops.events import Acted
from turnfold.state.own_calls import PLAN_TOOL
from turnfold.state.plan.tree import Stint, Tree
from turnfold.text import shorten

MOST_SEARCHED = 1_200
"""How many messages back the latest actions are looked for."""


class Action(Struct, frozen=True):
    """A tool call. `args` is text when it was no JSON object; `result` is None until it comes."""

    name: str
    args: Any = {}
    result: str | None = None
    error: str = ""
    time: datetime | None = None


def actions_in(log: Log, stints: Iterable[Stint]) -> list[Action]:
    return [action for stint in stints for _, action in _numbered(log, stint)]


def _numbered(log: Log, stint: Stint) -> list[tuple[int, Action]]:
    """The actions of a stint with their `seq`, oldest first. Rewound messages are left out."""
    upto = stint.upto or log.head
    found: list[tuple[int, Action]] = []
    waiting: dict[str, list[int]] = {}
    answering = False
    for record in _visible(log, stint.context, stint.after, log.head):
        message = message_of(record)
        # The last turn's results may come after the stint has ended.
        if record.seq > upto and (not waiting or message.role == "assistant"):
            break
        if message.role == "assistant" and answering:
            for call in message.tool_calls:  # some servers use an id again in a later turn
                waiting.pop(call.id, None)
        answering = message.role != "assistant"
        for call in _calls(record):
            waiting.setdefault(call.id, []).append(len(found))
            found.append((record.seq, Action(call.name, _args(call), time=record.timestamp)))
        for result in message.tool_results:
            if places := waiting.get(result.call_id):
                place, text = places.pop(0), text_of(result)
                error = _error(text, result.is_error)
                found[place] = found[place][0], replace(found[place][1], result=text, error=error)
                if not places:
                    del waiting[result.call_id]
    recorded = log.read("action", stint.context, after=stint.after, upto=upto)
    return list(heapq.merge(found, map(_recorded, recorded), key=lambda pair: pair[0]))


def latest_actions(log: Log, stints: Sequence[Stint], count: int) -> list[Action]:
    found: list[Action] = []
    for stint in reversed(stints[-count - 1 :]):
        upto = stint.upto or log.head
        said = _visible(log, stint.context, stint.after, upto, reverse=True)
        recorded = log.read("action", stint.context, after=stint.after, upto=upto, reverse=True)
        newest = heapq.merge(said, recorded, key=lambda record: -record.seq)
        calling = (r.seq for r in islice(newest, MOST_SEARCHED) if not r.message or _calls(r))
        if seqs := list(islice(calling, count - len(found))):
            found = (actions_in(log, [Stint(stint.context, seqs[-1] - 1, upto)]) + found)[-count:]
    return found


def action_history(log: Log, contexts: Iterable[str]) -> list[Json]:
    """Every action in order. Those made for the current goal name their task and subtask."""
    tree = log.view(Tree)
    found: list[tuple[int, Json]] = []
    for context in contexts:
        own = [(s, node) for node in tree.subtasks for s in node.stints if s.context == context]
        own.sort(key=lambda pair: pair[0].after)
        for seq, action in _numbered(log, Stint(context, 0)):
            data = asdict(action) | {"time": action.time and action.time.isoformat()}
            data |= {"context": context, "task": None, "subtask": None}
            if begun := bisect.bisect_left(own, seq, key=lambda pair: pair[0].after):
                stint, node = own[begun - 1]
                if not stint.upto or seq <= stint.upto:
                    data |= {"task": tree.tasks[node.task].description, "subtask": node.description}
            found.append((seq, data))
    return [data for _, data in sorted(found, key=lambda pair: pair[0])]


def _visible(
    log: Log, context: str, after: int, upto: int, *, reverse: bool = False
) -> Iterator[Record]:
    spans = [span for span in log.view(History, context).spans if span.context == context]
    for span in reversed(spans) if reverse else spans:
        first, last = max(after, span.first - 1), min(upto, span.last)
        yield from log.read("message", context, after=first, upto=last, reverse=reverse)


def _calls(record: Record) -> list[ToolCall]:
    return [call for call in message_of(record).tool_calls if call.name != PLAN_TOOL]


def _error(text: str, flagged: bool) -> str:
    """Only a plain failure counts here: the result is shown in any case."""
    if named := error_of(text, flagged):
        return named[0]
    return (shorten(text, 160) or "failed") if flagged else ""


def _args(call: ToolCall) -> Any:
    arguments = arguments_of(call)
    return call.arguments if arguments is None else arguments


def _recorded(record: Record) -> tuple[int, Action]:
    event = cast(Acted, record.event)
    args = _args(ToolCall("", event.name, event.arguments))
    return record.seq, Action(event.name, args, event.result, event.error, record.timestamp)
