"""Keeping a framework's messages in a conversation, for LangChain and Pydantic AI.

Each is recorded in a provider's shape, with the framework's own form of it under `NATIVE`. One that
a prompt shows unchanged goes back in that form, so signatures, media and metadata survive.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from turnfold.conversation.context import Context
from turnfold.conversation.prompt import messages_of
from turnfold.formats.parsing import parse
from turnfold.formats.writing import PAUSE
from turnfold.integrations import link
from turnfold.messages import NATIVE, Json, Message, Text, ToolCall, arguments_of

Convert = Callable[[Any], list[Json]]
_KEPT_OPEN = 64


def native(framework: str, key: str, form: Json | None) -> Json:
    """The field for a recorded message. `key` tells it from another that says the same."""
    return {NATIVE: {"framework": framework, "key": key, "form": form}}


def key_of(recorded: Json) -> str:
    return str(recorded.get(NATIVE, {}).get("key", ""))


def form_of(message: Message, framework: str) -> Json | None:
    kept = message.original.get(NATIVE, {})
    return kept["form"] if kept.get("framework") == framework else None


def additions(message: Message) -> list[str] | None:
    """The notices that a prompt has added to a message, or None if it has changed it otherwise."""
    if message.edited or not message.original:
        return None
    was: Sequence[Any] = parse(message.original, message.format or "openai").parts
    now: Sequence[Any] = message.parts
    if message.role == "tool":
        was, now = getattr(was[0], "content", ()), message.tool_results[0].content
    if tuple(now[: len(was)]) != tuple(was):
        return None
    return [part.text for part in now[len(was) :] if isinstance(part, Text)]


def reply(blocks: list[Json], calls: list[ToolCall], thinking: str, *, signed: bool) -> Json:
    """A model's turn. Signed thinking takes Anthropic's shape, whose rules a fold then keeps."""
    if signed:
        uses = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)}
            for call in calls
        ]
        thought = {"type": "thinking", "thinking": thinking, "signature": ""}
        return {"role": "assistant", "content": [thought, *blocks, *uses]}
    functions = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    fields = {"tool_calls": functions, "reasoning_content": thinking}
    return {
        "role": "assistant",
        "content": content(blocks),
        **{k: v for k, v in fields.items() if v},
    }


def content(blocks: list[Json]) -> str | list[Json]:
    plain = len(blocks) <= 1 and all(block["type"] == "text" for block in blocks)
    return "".join(block["text"] for block in blocks) if plain else blocks


def unreadable(kind: str, data: Any) -> Json:
    """A block that only the framework understands. It is recorded so that it is counted."""
    return {"type": "framework_block", "kind": kind, "data": data}


class Mirror:
    """One conversation, following one framework's list of messages."""

    def __init__(self, conversation: Context, convert: Convert) -> None:
        self.conversation = conversation
        self._convert = convert
        self._lock = threading.Lock()
        self._converted: dict[int, tuple[Any, list[Json]]] = {}
        self._before: tuple[str, list[Json]] = ("", [])

    def prompt(self, system: list[Json], messages: Sequence[Any], tools: Any) -> list[Message]:
        """Record what is new, and return what the model is to read."""
        with self._lock:
            # Each object is held, so that its id cannot pass to another.
            known = self._converted
            self._converted = {id(m): known.get(id(m)) or (m, self._convert(m)) for m in messages}
            given = [each for m in messages for each in self._converted[id(m)][1]]
            lead = list(takewhile(lambda each: each["role"] == "system", given))
            turns = given[len(lead) :]
            self.conversation.sync([*system, *lead, *self._earlier(turns), *turns])
            shown = messages_of(self.conversation.prompt(tools))
        return [message for message in shown if message is not PAUSE]

    def replied(self, messages: Sequence[Any], used: Json | None) -> None:
        values = [each for message in messages for each in self._convert(message)]
        link.record(self.conversation, values, used)

    def ended(self, messages: Sequence[Any]) -> None:
        """Record the results among a run's last messages, which no request has brought."""
        waiting = {call.id for call in self.conversation.pending_calls}
        values = (each for message in messages for each in self._convert(message))
        self.conversation.extend([each for each in values if each.get("tool_call_id") in waiting])

    def _earlier(self, turns: list[Json]) -> list[Json]:
        """The recorded history that comes before the framework's list.

        A list whose first message is recorded stands there. One with no reply in it is a new run's
        input, and follows everything. Any other is the caller's whole history.
        """
        key = key_of(turns[0]) if turns else ""
        if turns and (not key or key == self._before[0]):
            return self._before[1] if key else []
        history = self.conversation.messages
        recorded = [message.original for message in history]
        start = len(list(takewhile(lambda message: message.role == "system", history)))
        is_input = all(turn["role"] != "assistant" for turn in turns)
        places = (place for place, each in enumerate(recorded) if key and key_of(each) == key)
        self._before = key, recorded[start : next(places, len(recorded) if is_input else start)]
        return self._before[1]


class Mirrors:
    """The mirrors in use, by name. One agent may serve many conversations."""

    def __init__(self, setup: link.Setup, convert: Convert) -> None:
        self._setup, self._convert = setup, convert
        self._open = OrderedDict[str, Mirror]()
        self._lock = threading.Lock()

    def __call__(self, name: str) -> Mirror:
        name = self._setup.name or name
        with self._lock:
            if name not in self._open:
                self._open[name] = Mirror(self._setup.conversation(name), self._convert)
            self._open.move_to_end(name)
            if len(self._open) > _KEPT_OPEN:
                self._open.popitem(last=False)
            return self._open[name]
