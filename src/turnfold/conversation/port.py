"""The one interface through which the ways in drive a conversation.

A proxy, an adapter and the HTTP API all do the same three things: `begin` a model call with the
caller's history and tools, record the `reply`, or learn that the request was `refused`. Each method
is whole in itself, so its caller takes no lock and knows nothing of the log.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

from turnfold.conversation import own_tools
from turnfold.conversation.context import Context, engine_of
from turnfold.conversation.contexts import private_context
from turnfold.conversation.dispatch import Started, tool_message
from turnfold.conversation.matcher import Difference
from turnfold.conversation.prompt import Prompt, event_of, messages_of
from turnfold.errors import InvalidInput, NotFound
from turnfold.events.core import Served, ThreadJoined
from turnfold.formats.reader import read_all
from turnfold.messages import Format, Json, Message, ToolCall, arguments_of
from turnfold.state.history import forwards, message_of
from turnfold.state.loops import refusal
from turnfold.state.values.events import Choices
from turnfold.state.visibility import reaches_model
from turnfold.store.database import Database

_BATCH = 100


class KeyReused(InvalidInput):
    """An idempotency key came again with other messages."""


class Moved(Exception):
    """Another caller has changed the history under a guarded port."""


class _Undo(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Status:
    """Where a context stands, read at one moment."""

    budget: int
    model: str
    project: str
    system: int
    """How many of the messages are the system prompt."""
    messages: int
    prompts: int
    finished: bool
    is_limited: bool
    """Whether the budget is all that the model takes."""
    is_cut: bool
    """Whether the server has turned out to cut long prompts silently."""

    @property
    def length(self) -> int:
        return self.messages - self.system


class Port:
    """Where callers may overlap, each makes a `guarded` port of its own.

    That remembers the history as it last saw or left it, and raises `Moved` when asked to build on
    one that another caller has changed since.
    """

    def __init__(self, context: Context, *, guarded: bool = False) -> None:
        self.context = context
        self._engine = engine_of(context)
        self._core, self._log = self._engine.core, self._engine.core.log
        self._guarded = guarded
        self._seen: tuple[int, ...] | None = None

    # One model call

    def begin(
        self,
        history: Sequence[Any],
        tools: Iterable[Any] | None,
        format: Format | None = None,
        *,
        found: Difference | None = None,
        keep_system: bool = True,
        exact: bool = False,
        beside: int = 0,
    ) -> Prompt:
        """Make the history match the caller's, and build a prompt for exactly that history.

        The prompt leaves room for `beside` tokens, which the caller adds to the request itself.
        """
        tools = None if tools is None else list(tools)
        while True:
            with self._log.writing():
                self.sync(history, format, found=found, keep_system=keep_system, exact=exact)
                last = self._core.history.last
            prompt, found = self._engine.prompter.prompt(tools, beside=beside), None
            if event_of(prompt).upto == last:  # else another caller came between
                return prompt

    def prompt(self, tools: Iterable[Any] | None) -> Prompt:
        prompt = self.context.prompt(tools)
        with self._log.reading(), self._guard():
            return prompt

    def placed(self, prompt: Prompt) -> list[tuple[Message, int | None]]:
        """After an exact `begin`: what the model reads, each with its place in the given list."""
        places = self._engine.syncer.places
        return [(m, places.get(self._log.seq_of(m.ref))) for m in messages_of(prompt)]

    def reply(
        self, values: Iterable[Any], format: Format | None = None, response: Json | None = None
    ) -> list[Message]:
        """Record messages. `response`, with its model and usage, belongs to their last reply."""
        messages = read_all(values, format)
        replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
        if response and replies:
            messages[replies[-1]] = replace(messages[replies[-1]], response=response)
        return self._record(messages)

    def set_aside(self, reply: Any, response: Json | None = None) -> None:
        """Record a reply that answers no recorded history. It counts as usage, for no model."""
        with self._log.writing():
            name = f"side-{self._log.head}"
            Port(private_context(self.context, name, isolated=True)).reply([reply], None, response)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is recorded in this block is undone when it ends."""
        with suppress(_Undo), self._log.writing():
            yield
            raise _Undo

    def refused(self, error: object) -> bool:
        """Learn from a provider's error. True if the next prompt will be shorter for it."""
        return self.context.overflowed(error)

    def limit(self, tokens: int) -> None:
        """Keep later prompts within `tokens`, in place of what earlier refusals taught."""
        self._engine.recorder.limit(tokens)

    # Histories

    def compare(
        self, history: Sequence[Any], format: Format | None = None, *, exact: bool = False
    ) -> Difference:
        """What `sync` would do. Pass it on as `found`, and the list is not read again."""
        with self._log.reading():
            self._seen = self._position
            return self._engine.syncer.compare(list(history), format, exact)

    def sync(
        self,
        history: Sequence[Any],
        format: Format | None = None,
        *,
        found: Difference | None = None,
        keep_system: bool = True,
        exact: bool = False,
    ) -> list[Message]:
        """Without `keep_system`, a list that has no system prompt clears the recorded one."""
        if self._guarded and found and len(found.new) > _BATCH:
            self._record_slowly(found)
            with self._log.reading(), self._guard():
                found = self.compare(history, format, exact=exact)
        with self._log.writing(), self._guard():
            new = self._engine.syncer.sync(history, format, found, exact)
            if not keep_system and self._core.history.system:
                first = read_all(history[:1], format)
                if not first or first[0].role != "system":
                    self._engine.recorder.clear_system(format)
            return new

    def compact(self, kept: int) -> None:
        """Fold all but the first `kept` messages, which the caller has replaced with a summary."""
        with self._log.writing(), self._guard():
            self._engine.recorder.rewind(kept, compacted=True)

    def record_once(
        self, values: Iterable[Any], format: Format | None, key: str, digest: str
    ) -> list[Message]:
        """Record messages, unless a request with this key has. `digest` stands for its body."""
        log = self._log
        with log.writing():
            if first := next(log.read("request", key), None):
                served = cast(Served, first.event)
                if served.digest != digest:
                    raise KeyReused("That key was used for other messages. Choose a new one.")
                return [message_of(log.get(seq)) for seq in served.messages]
            new = self.reply(values, format)
            log.emit(Served(key, digest, tuple(log.seq_of(message.ref) for message in new)))
            return new

    def after(self, kept: int, most: int | None = None) -> list[Message]:
        """The history beyond its first `kept` messages, the system prompt aside."""
        with self._log.reading():
            records = forwards(self._log, self._core.history.spans, kept)
            return list(map(message_of, islice(records, most)))

    @property
    def system(self) -> list[Message]:
        with self._log.reading():
            return [message_of(self._log.get(seq)) for seq in self._core.history.system]

    def set_system(self, messages: Sequence[Message]) -> None:
        if messages:
            self._engine.recorder.set_system(messages)
        else:
            self._engine.recorder.clear_system()

    def join(self, thread: str, agent: str = "") -> tuple[str, str]:
        """The framework's thread and agent that the context records: the first that asked."""
        with self._log.writing():
            if self._core.setup.thread is None:
                self._log.emit(ThreadJoined(self._core.context, thread, agent))
            return self._core.setup.thread or (thread, agent)

    @property
    def thread(self) -> str:
        with self._log.reading():
            return (self._core.setup.thread or ("", ""))[0]

    # Tool calls that the caller runs

    def start(self, call: Any) -> Message | Started:
        """The call's result if it needs no running. Else it is handed out, this once."""
        begun = self._engine.dispatcher.start(call, can_run=True)
        if isinstance(begun, Started):
            begun.release()
        return begun

    def answer(self, name: str, arguments: Json) -> tuple[str, bool]:
        """The result of one of turnfold's tools, and whether it is an error. It is not recorded."""
        return own_tools.answer(self._core, name, arguments)

    def answer_all(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Answer calls to turnfold's tools, and record the results."""
        results = []
        for call in calls:
            text, failed = self.answer(call.name, arguments_of(call) or {})
            results.append(tool_message(text, call.name, call.id, failed))
        return self.reply(results) if results else []

    def may_read(self, message: Message) -> bool:
        """Whether this context's model may get a recorded message, as it could by a recall."""
        with self._log.reading():
            record = self._log.get(self._log.seq_of(message.ref))
            return reaches_model(self._log, record, self.context.name)

    def refusal(self, name: str, arguments: Any) -> str:
        """What to answer in place of running a blocked call; empty if it may run."""
        return refusal(self.context.loops.check(name, arguments))

    # Where it stands

    @property
    def status(self) -> Status:
        with self._log.reading():
            settings, history = self._core.settings, self._core.history
            has_window = bool(settings.window) or (settings.auto and not settings.lacks_window)
            return Status(
                settings.budget,
                settings.given_model or settings.replying_model,
                settings.project,
                len(history.system),
                len(history.system) + history.length,
                self._core.sent.count,
                history.finished,
                settings.budget == settings.ceiling or has_window,
                bool(settings.learned.window),
            )

    @property
    def exists(self) -> bool:
        """False once the conversation is deleted, even if another has taken its name."""
        try:
            with self._log.reading():
                return True
        except NotFound:
            return False

    @property
    def store(self) -> Database:
        return self._log.database

    @property
    def notes_ref(self) -> str:
        """The ref that recalls all saved notes; empty if there are none."""
        with self._log.reading():
            choices = self._log.view(Choices)
            return self._log.ref(choices.last_shown) if choices.shown else ""

    def has_context(self, name: str) -> bool:
        with self._log.reading():
            return any(True for _ in self._log.read("context", name))

    def count(self, text: str) -> int:
        return self._core.count(text)

    def expected(self, tokens: int) -> int:
        """What the provider is expected to count for text that we count as `tokens`."""
        with self._log.reading():
            return self._core.correction.apply(tokens)

    @property
    def _position(self) -> tuple[int, ...]:
        return self._core.history.last, *self._core.history.system

    @contextmanager
    def _guard(self) -> Iterator[None]:
        if self._guarded and self._seen not in (None, self._position):
            raise Moved
        yield
        self._seen = self._position

    def _record(self, messages: Sequence[Message]) -> list[Message]:
        if not self._guarded:
            return self._engine.recorder.record(messages)
        with self._log.writing(), self._guard():
            return self._engine.recorder.record(messages)

    def _record_slowly(self, found: Difference) -> None:
        """A long history goes in a batch at a time, since SQLite has one writer for everyone."""
        with self._log.writing(), self._guard():
            if found.system:
                self._engine.recorder.set_system(found.system)
            if found.rewind:
                self._log.emit(found.rewind)
        for start in range(0, len(found.new), _BATCH):
            self._record(found.new[start : start + _BATCH])
