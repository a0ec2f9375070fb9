"""Matching a caller's own list of messages against the history, to record only what is new."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from turnfold.conversation.core import Core
from turnfold.conversation.recording import Recorder
from turnfold.formats.reading import MADE_ID, read, require_list
from turnfold.messages import (
    OWN_TOOLS,
    Format,
    Media,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
)
from turnfold.state.history import History, forwards, message_of


def essence(message: Message, hidden: set[str] | frozenset[str] = frozenset()) -> str:
    """What a message says, however it is spelled, without the calls and results in `hidden`.

    A turn has the same essence whether it comes as one message or, joined, as several.
    """
    said = [part for part in message.parts if isinstance(part, Text | Media | Opaque)]
    if message.role == "assistant":
        calls = (_call(call) for call in message.tool_calls if call.id not in hidden)
        return "".join(chain(("".join(_content(part).split()) for part in said), calls))
    results = (_result(r) for r in message.tool_results if r.call_id not in hidden)
    words = "" if message.role == "tool" else _framed(message.role, *map(_content, said))
    return "".join(results) + words


def _framed(kind: str, *fields: str) -> str:
    return f" {kind}:" + "".join(f"{len(field)}:{field}" for field in fields if field) + " "


def _content(part: Part) -> str:
    if isinstance(part, Media):
        return part.url or _canonical(part.raw)
    if isinstance(part, Opaque):
        return _canonical({k: v for k, v in part.raw.items() if k not in ("id", "status")})
    return part.text if isinstance(part, Text) else ""


def _canonical(value: Any) -> str:
    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            kept = ((k, v) for k, v in item.items() if v is not None and k != "cache_control")
            return {key: cleaned(inner) for key, inner in kept}
        return [cleaned(inner) for inner in item] if isinstance(item, list) else item

    return json.dumps(cleaned(value), sort_keys=True)


def _given(call_id: str) -> str:
    return "" if call_id.startswith(MADE_ID) else call_id


def _call(call: ToolCall) -> str:
    arguments = arguments_of(call)
    text = call.arguments if arguments is None else json.dumps(arguments, sort_keys=True)
    return _framed("call", _given(call.id), call.name, text)


def _result(result: ToolResult) -> str:
    return _framed("result", _given(result.call_id), *map(_content, result.content))


class Syncer:
    """Remembers the last list, so that only what follows the part in common is read again."""

    def __init__(self, core: Core, context: str, recorder: Recorder) -> None:
        self._log = core.log
        self._context = context
        self._recorder = recorder
        self._values: list[Any] = []
        self._read: list[list[Message]] = []
        self._agreed: list[tuple[int, int, int]] = []
        """Places where the two matched: how many of theirs, how many of ours, our last `seq`."""

    def sync(self, history: Iterable[Any], format: Format | None) -> list[Message]:
        values = list(require_list(history))
        with self._log.writing():
            try:
                return self._sync(values, format)
            except BaseException:
                self._values, self._read, self._agreed = [], [], []
                raise

    def _sync(self, values: list[Any], format: Format | None) -> list[Message]:
        same = 0
        while same < min(len(values), len(self._values)) and values[same] == self._values[same]:
            same += 1
        unchanged = sum(map(len, self._read[:same]))
        del self._values[same:], self._read[same:]
        for index, value in enumerate(values[same:], same):
            self._read.append(read(value, f"messages[{index}]", format))
            self._values.append(_copy(value))
        theirs = list(chain.from_iterable(self._read))
        lead = next((i for i, m in enumerate(theirs) if m.role != "system"), len(theirs))
        if lead:
            self._recorder.set_system(theirs[:lead])
        spans = self._log.view(History, self._context).spans
        while self._agreed and not (
            lead < self._agreed[-1][0] <= unchanged
            and any(span.first <= self._agreed[-1][2] <= span.last for span in reversed(spans))
        ):
            self._agreed.pop()
        taken, kept, _ = self._agreed[-1] if self._agreed else (lead, 0, 0)
        ours = [(record.seq, message_of(record)) for record in forwards(self._log, spans, kept)]
        taken, kept = self._match(theirs, taken, ours, kept)
        self._recorder.rewind(kept)
        return self._recorder.record(theirs[taken:])

    def _match(
        self, theirs: Sequence[Message], taken: int, ours: list[tuple[int, Message]], kept: int
    ) -> tuple[int, int]:
        """How many messages of each side say the same. `ours` starts at position `kept`."""
        known = {call.id for message in theirs[taken:] for call in message.tool_calls}
        keys = list(_our_essences([message for _, message in ours], known))
        at, done, place, left, right = taken, 0, 0, "", ""
        while True:
            if not left:
                if at == len(theirs):
                    break
                left, at = essence(theirs[at]), at + 1
            elif not right:
                if place == len(ours):
                    break
                right, place = keys[place], place + 1
            elif left.startswith(right) or right.startswith(left):
                common = min(len(left), len(right))
                left, right = left[common:], right[common:]
                if not left and not right:
                    taken, done = at, place
                    self._agreed.append((taken, kept + done, ours[done - 1][0]))
            else:
                break
        # What follows and says nothing stays: turnfold's own exchanges, and repeated reasoning.
        while done < len(ours) and not keys[done]:
            message = ours[done][1]
            if taken < len(theirs) and theirs[taken].parts == message.parts:
                taken += 1
            elif not (
                message.tool_calls or message.tool_results or _leads_to_own(ours, keys, done)
            ):
                break
            done += 1
        return taken, kept + done


def _our_essences(ours: Sequence[Message], known: set[str]) -> Iterator[str]:
    """Essences without turnfold's own exchanges, unless the caller has those too."""
    hidden: set[str] = set()
    for message in ours:
        for call in message.tool_calls:
            own = call.name in OWN_TOOLS and call.id not in known
            (hidden.add if own else hidden.discard)(call.id)
        answers = message.tool_results
        hidden.update(r.call_id for r in answers if r.name in OWN_TOOLS and r.call_id not in known)
        yield essence(message, hidden)


def _leads_to_own(ours: list[tuple[int, Message]], keys: list[str], place: int) -> bool:
    following = place + 1
    return following < len(ours) and not keys[following] and bool(ours[following][1].tool_calls)


def _copy(value: Any) -> Any:
    """A copy to compare with next time, since the caller may change the original in place."""
    if hasattr(value, "model_copy"):
        return value.model_copy(deep=True)
    try:
        return msgspec.to_builtins(value)
    except (TypeError, ValueError):
        return copy.deepcopy(value)
