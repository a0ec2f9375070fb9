"""The methods of loop detection, and the detector that needs no conversation."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Unpack

from turnfold.errors import InvalidInput
from turnfold.events.log import Event
from turnfold.formats.call_ids import name_parts, with_ids
from turnfold.formats.reader import read
from turnfold.messages import Json, Message
from turnfold.state.conversion import as_text
from turnfold.state.loops.events import Acted, Lifted, LimitsSet
from turnfold.state.loops.limits import Thresholds, checked
from turnfold.state.loops.steps import read_call
from turnfold.state.loops.trail import Block, Loop, Place, Trail, Verdict
from turnfold.state.loops.watch import Watch


class Detector:
    """A subclass says where the watch is kept."""

    _context = "main"

    def _watching(self, *, write: bool = False) -> AbstractContextManager[Watch]:
        raise NotImplementedError

    def _tell(self, event: Event) -> None:
        raise NotImplementedError

    @property
    def verdict(self) -> Verdict:
        """The judgement after the latest message or recorded action."""
        with self._watching() as watch:
            return watch.trail.verdict

    def check(self, name: str, args: Any = None) -> Verdict:
        """Whether this call may run: false, with a `reason`, if it is blocked. Records nothing."""
        name, arguments = _tool(name), _arguments(args)
        with self._watching() as watch:
            return watch.check(name, arguments)

    def record_action(
        self, name: str, args: Any = None, result: Any = "", error_msg: Any = ""
    ) -> bool:
        """Record a call and its result without messages. False means that the call is blocked."""
        output = "" if result is None else as_text(result, "The result")
        error = as_text(error_msg, "The error") if error_msg else ""
        acted = Acted(self._context, _tool(name), _arguments(args), output, error)
        with self._watching(write=True) as watch:
            self._tell(acted)
            return bool(watch.trail.verdict)

    def unblock(self, name: str | None = None, args: Any = None) -> int:
        """Lift one call's block, a tool's, or with no name, all. Returns how many were lifted.

        `name` may also be a block's `id` or `action`, as `get_loop_summary` gives them.
        """
        if name is not None or args is not None:
            name = _tool(name)
        key = None if args is None else read_call(name or "", _arguments(args)).key
        with self._watching(write=True) as watch:
            calls = [block.call for block in watch.trail.blocks.values()]
            named = [call for call in calls if name in (None, call.name, call.key, call.label)]
            if keys := tuple(call.key for call in named if key in (None, call.key)):
                self._tell(Lifted(self._context, keys))
            return len(keys)

    def configure(self, tool: str | None = None, **thresholds: Unpack[Thresholds]) -> None:
        """Set thresholds for all tools or for one. They apply to the calls that follow."""
        tool = "" if tool is None else _tool(tool)
        wanted = checked(thresholds, tool)
        with self._watching(write=True) as watch:
            now = watch.allowances.chosen.get(tool, {})
            if changed := {name: value for name, value in wanted.items() if now.get(name) != value}:
                self._tell(LimitsSet(tool, changed))

    def get_loop_summary(self) -> Json:
        """The newest loops, how often each action took part in one, and the blocks in force."""
        with self._watching() as watch:
            return {
                "loops": [_loop_data(loop) for loop in watch.tally.loops],
                "loop_counts": dict(watch.tally.counts),
                "blocked_actions": [_block_data(block) for block in watch.trail.blocks.values()],
                "total_loops": watch.tally.total,
                "wasted_calls": watch.tally.wasted,
            }


class LoopDetector(Detector):
    """Loop detection in memory, for any agent: give it each message, or each action."""

    def __init__(self, **thresholds: Unpack[Thresholds]) -> None:
        self._watch = Watch()
        self._lock = threading.RLock()
        self._heard = 0
        self.configure(**thresholds)

    def append(self, message: Any) -> Verdict:
        """Take in a message or a whole response, in any format, and return the verdict."""
        messages = [message] if isinstance(message, Message) else read(message)
        with self._watching() as watch:
            self._heard += 1
            for index, each in enumerate(messages):
                ids = name_parts(each, f"{self._heard}_{index}", _waiting(watch.trail))
                watch.hear(with_ids(each, ids), Place(self._heard, each.ref))
            return watch.trail.verdict

    @contextmanager
    def _watching(self, *, write: bool = False) -> Iterator[Watch]:
        with self._lock:
            yield self._watch

    def _tell(self, event: Event) -> None:
        if isinstance(event, Acted):
            self._heard += 1
        self._watch.take(event, Place(self._heard))


def _waiting(trail: Trail) -> Iterator[tuple[str, str]]:
    """The id and the name of each unanswered call of the newest turn."""
    for call_id, calls in trail.open.items():
        if calls[0].turn == trail.turn:
            yield call_id, calls[0].name


def _tool(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InvalidInput(f"A tool's name must be text, and not blank: got {ascii(name)[:80]}.")
    return name


def _arguments(args: Any) -> str:
    return "{}" if args is None else as_text(args, "The arguments")


def _loop_data(loop: Loop) -> Json:
    return {
        "kind": loop.kind,
        "level": loop.level,
        "description": loop.what,
        "actions": list(loop.calls),
        "count": loop.count,
        "wasted": loop.wasted,
        "refused": loop.refused,
        "seq": loop.at.seq,
        "ref": loop.at.ref,
    }


def _block_data(block: Block) -> Json:
    return {
        "id": block.call.key,
        "name": block.call.name,
        "action": block.call.label,
        "kind": block.kind,
        "description": block.what,
        "seq": block.at.seq,
        "ref": block.at.ref,
    }
