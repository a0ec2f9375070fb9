"""A named stream of messages, and the prompts built from it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from turnfold.conversation import own_tools
from turnfold.conversation.core import Core
from turnfold.conversation.dispatch import Dispatcher, tool_message
from turnfold.conversation.matcher import Syncer
from turnfold.conversation.messages import Messages, handed_out
from turnfold.conversation.prompt import Prompt
from turnfold.conversation.prompter import Prompter
from turnfold.conversation.recorder import Recorder
from turnfold.errors import InvalidInput
from turnfold.events.sources import Hit
from turnfold.formats.overflow import read_overflow
from turnfold.formats.reader import chat_calls, read, read_all
from turnfold.formats.streams import Assembler
from turnfold.messages import Format, Json, Message, ToolCall
from turnfold.state.history import message_of
from turnfold.state.loops import Loops
from turnfold.state.plan import Plan
from turnfold.state.values import Values
from turnfold.store.journal import Journal

if TYPE_CHECKING:  # asyncio is slow to import, and most programs never ask for it
    from turnfold.conversation.aio import Aio

T = TypeVar("T")


class Engine:
    """What works behind one context. It is not public."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.recorder = Recorder(core)
        self.prompter = Prompter(core)
        self.syncer = Syncer(core, self.recorder)
        self.dispatcher = Dispatcher(core, self.recorder)


class Context:
    """Get one from `turnfold.open` or `conversation.contexts`. Safe to share between threads."""

    def __init__(self, core: Core, name: str) -> None:
        self._core, self._log = core.seen_from(name), core.log
        self._engine = Engine(self._core)

    @property
    def name(self) -> str:
        return self._core.context

    def append(self, message: Any, *, format: Format | None = None) -> Message | None:
        """Record a message or a whole response. Returns the last message in it, if any.

        `format` is needed only to say whose unknown fields a plain text message carries.
        """
        return next(reversed(self._recorded(read(message, format=format))), None)

    def extend(self, messages: Iterable[Any], *, format: Format | None = None) -> list[Message]:
        """Record them all, or none."""
        return self._recorded(read_all(messages, format))

    def record(self, stream: Iterable[T]) -> Iterator[T]:
        """Yield an SDK stream's chunks, and append the reply if the stream brings all of it.

        If the caller stops reading, the text so far is appended, marked as cut off.
        """
        assembler, call, so_far = Assembler(), self.prompt_count, None
        try:
            for chunk in stream:
                assembler.feed(chunk)
                yield chunk
        except GeneratorExit:
            # A generator may be closed long after, when the conversation has moved on.
            so_far = assembler.cut_off if self.prompt_count == call else None
            raise
        finally:
            if reply := assembler.response or so_far:
                self.append(reply)

    def sync(self, history: Iterable[Any], *, format: Format | None = None) -> list[Message]:
        """Make the history match the caller's own list, and return what was new in it."""
        return [handed_out(message) for message in self._engine.syncer.sync(history, format)]

    def rewind(self, length: int) -> None:
        """Keep the first `length` of `messages` and hide the rest. The system prompt stays."""
        if type(length) is not int or length < 0:
            raise InvalidInput(f"rewind takes how many messages to keep, not {length!r}.")
        with self._log.writing():
            self._engine.recorder.rewind(max(0, length - len(self._core.history.system)))

    def system(self, content: str | list[Any]) -> Message:
        """Before the first turn, part of the system prompt. Later, a notice in its place."""
        return self._say({"role": "system", "content": content})

    def user(self, content: str | list[Any]) -> Message:
        return self._say({"role": "user", "content": content})

    def assistant(
        self, content: str | list[Any] | None = "", tool_calls: Iterable[Any] | None = None
    ) -> Message:
        """Each call is in a provider's shape, or just `{"name": ..., "arguments": ...}`."""
        calls = {"tool_calls": chat_calls(tool_calls)} if tool_calls else {}
        return self._say({"role": "assistant", "content": content, **calls})

    def tool(
        self,
        content: Any,
        name: str | None = None,
        tool_call_id: str | None = None,
        *,
        is_error: bool = False,
    ) -> Message:
        """Without an id, this answers the first pending call, or the first of that name."""
        return self._say(tool_message(content, name, tool_call_id, is_error))

    @property
    def messages(self) -> Sequence[Message]:
        return Messages(self._log, self._core.context)

    @property
    def is_new(self) -> bool:
        """Whether there is no message beyond the system prompt."""
        with self._log.reading():
            return not self._core.history.spans

    @property
    def finished(self) -> bool:
        """Whether the history ends in a reply that asks for no tool."""
        with self._log.reading():
            return self._core.history.finished

    @property
    def pending_calls(self) -> list[ToolCall]:
        """The calls of the newest turn that have no result."""
        with self._log.reading():
            waiting = [call for call in self._core.history.calls if not call.result]
            parts = [message_of(self._log.get(call.seq)).parts[call.part] for call in waiting]
            return cast(list[ToolCall], parts)

    @property
    def prompt_count(self) -> int:
        with self._log.reading():
            return self._core.sent.count

    def prompt(
        self, tools: Iterable[Any] | None = None, *, focus: bool = False, fold: bool = False
    ) -> Prompt:
        """The next prompt. With `fold`, a folded one even if it would fit.

        With `focus`, it has only the standing context, the requests, the state and the newest step.
        """
        return self._engine.prompter.prompt(tools, focus=focus, fold=fold)

    def prompt_at(self, n: int) -> Prompt:
        """Prompt number `n`, exactly as it was built."""
        return self._engine.prompter.prompt_at(n)

    def overflowed(self, error: object) -> bool:
        """Whether this is a provider's "too long". If so, later prompts are made to fit."""
        overflow = read_overflow(error)
        if overflow is None or 0 < overflow.limit <= overflow.reply:
            return False  # when the reply alone was given the whole window, no prompt can fit
        self._engine.recorder.overflowed(overflow)
        return True

    def tools(self, plan: bool = False, notes: bool = False) -> list[Json]:
        """Schemas of the tools that `dispatch` answers by itself."""
        return own_tools.schemas(plan, notes)

    def dispatch(self, call: Any, run: Callable[[str, Json], Any] | None = None) -> Message:
        """Guard a call, run it at most once with `run(name, arguments)`, and record the result."""
        return handed_out(self._engine.dispatcher.dispatch(call, run))

    def recall(self, ref: str) -> str:
        """The whole original text behind a ref."""
        return self._core.recall(ref)

    def search(self, query: str, limit: int = 10) -> list[Hit]:
        """Matches in every context of this conversation, best first. Any text is a valid query."""
        return self._core.search(query, limit)

    @cached_property
    def plan(self) -> Plan:
        """The conversation's plan, with this context's active subtask."""
        return Plan(self._log, self._core.context)

    @cached_property
    def values(self) -> Values:
        """The conversation's values, whose history tells which context wrote each."""
        return Values(self._log, self._core.context)

    @cached_property
    def loops(self) -> Loops:
        return Loops(self._log, self._core.context)

    @cached_property
    def aio(self) -> "Aio":
        """The same methods as awaitables, run off the event loop."""
        from turnfold.conversation.aio import Aio

        return Aio(self, self._engine.dispatcher)

    def _say(self, message: Json) -> Message:
        return self._recorded(read(message))[0]

    def _recorded(self, messages: list[Message]) -> list[Message]:
        return [handed_out(message) for message in self._engine.recorder.record(messages)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Every call has committed, and connections are shared, so little is left to do."""
        if sys.platform == "win32":
            self._log.database.let_go()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def engine_of(context: Context) -> Engine:
    """How turnfold's own ways in reach what the public methods do not offer."""
    return context._engine  # noqa: SLF001


def log_of(context: Context) -> Journal:
    return engine_of(context).core.log
