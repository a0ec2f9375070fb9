"""The tool calls made for a subtask. They are read from the log when asked for, never kept."""

import bisect
import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, islice, takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from turnfold.calls.outcomes import error_of
from turnfold.events.log import Log, Record
from turnfold.messages import Json, ToolCall, ToolResult, arguments_of, text_of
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


def actions_in(log: Log, stints: Sequence[Stint], latest: int | None = None) -> list[Action]:
    """Oldest first: all of them, or only so many of the `latest`."""
    stints, most = (stints[-latest - 1 :], MOST_SEARCHED) if latest else (stints, None)
    found = (action for stint in stints[::-1] for _, action in _newest_first(log, stint, most))
    return list(islice(found, latest))[::-1]


def action_history(log: Log, contexts: Iterable[str]) -> list[Json]:
    """Every action in order. Those made for the current goal name their task and subtask."""
    tree = log.view(Tree)
    found: list[tuple[int, Json]] = []
    for context in contexts:
        own = [(s, node) for node in tree.subtasks for s in node.stints if s.context == context]
        own.sort(key=lambda pair: pair[0].after)
        for seq, action in reversed(list(_newest_first(log, Stint(context, 0), None))):
            data = asdict(action) | {"time": action.time and action.time.isoformat()}
            data |= {"context": context, "task": None, "subtask": None}
            if begun := bisect.bisect_left(own, seq, key=lambda pair: pair[0].after):
                stint, node = own[begun - 1]
                if not stint.upto or seq <= stint.upto:
                    data |= {"task": tree.tasks[node.task].description, "subtask": node.description}
            found.append((seq, data))
    return [data for _, data in sorted(found, key=lambda pair: pair[0])]


def _newest_first(log: Log, stint: Stint, most: int | None) -> Iterator[tuple[int, Action]]:
    """The actions in a stint's last `most` events, with their `seq`. None that was rewound."""
    context, upto = stint.context, stint.upto or log.head
    # The last turn's results may come after the stint has ended.
    later = _visible(log, context, upto, log.head)
    late = list(takewhile(lambda record: message_of(record).role != "assistant", later))
    said = chain(late[::-1], _visible(log, context, stint.after, upto, reverse=True))
    recorded = log.read("action", context, after=stint.after, upto=upto, reverse=True)
    results: defaultdict[str, deque[ToolResult]] = defaultdict(deque)  # an id may be used twice
    for record in islice(heapq.merge(said, recorded, key=lambda record: -record.seq), most):
        if isinstance(event := record.event, Acted):
            call = ToolCall("", event.name, event.arguments)
            yield record.seq, _action(call, event.result, event.error, record)
            continue
        for result in reversed(message_of(record).tool_results):
            results[result.call_id].append(result)
        for call in reversed(message_of(record).tool_calls):
            text, error = _outcome(results[call.id].popleft()) if results[call.id] else (None, "")
            if call.name != PLAN_TOOL:
                yield record.seq, _action(call, text, error, record)


def _visible(
    log: Log, context: str, after: int, upto: int, *, reverse: bool = False
) -> Iterator[Record]:
    spans = [span for span in log.view(History, context).spans if span.context == context]
    for span in reversed(spans) if reverse else spans:
        first, last = max(after, span.first - 1), min(upto, span.last)
        yield from log.read("message", context, after=first, upto=last, reverse=reverse)


def _outcome(result: ToolResult) -> tuple[str, str]:
    """Its text and its error. Only a plain failure counts here: the text is shown in any case."""
    text = text_of(result)
    flagged = (shorten(text, 160) or "failed") if result.is_error else ""
    return text, next(iter(error_of(text, result.is_error)), flagged)


def _action(call: ToolCall, result: str | None, error: str, record: Record) -> Action:
    args = arguments_of(call)
    return Action(
        call.name, call.arguments if args is None else args, result, error, record.timestamp
    )
