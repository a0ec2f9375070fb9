"""A conversation's named streams, and the one timeline across them."""

import heapq
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, cast

from msgspec.structs import replace

from turnfold.conversation.context import Context, engine_of, log_of
from turnfold.conversation.core import Core
from turnfold.conversation.dispatch import running
from turnfold.conversation.messages import handed_out
from turnfold.errors import InvalidInput, NotFound, check_name
from turnfold.events.core import Abandoned, Branched, ContextConfigured, ContextOpened, Rewound
from turnfold.messages import Message, text_of
from turnfold.state.history import Call, History, backwards, message_of, recorded
from turnfold.state.visibility import Setup
from turnfold.store.journal import Journal
from turnfold.tokens import parse_size

MAIN = "main"
_NUMBERED = re.compile(r"_tmp_(\d{1,18})")


class Contexts:
    def __init__(self, core: Core, main: Context) -> None:
        self._core = core
        self._log = core.log
        self._open = weakref.WeakValueDictionary({MAIN: main})
        self._main = main  # keeps its weak entry alive

    def get_context(
        self,
        name: str = MAIN,
        *,
        branch_from: str | Context | None = None,
        temporary: bool = False,
        budget: int | str | None = None,
        window: int | str | None = None,
        model: str | None = None,
        isolated: bool = False,
    ) -> Context:
        """The context of that name. With `branch_from`, a new one starts with that one's history.

        `budget`, `window` and `model` are stored, and can be changed. The other options count only
        when this call makes the context.
        """
        check_name(name, "A context's name")
        wanted = _own_settings(name, budget, window, model)
        with self._log.reading():
            if _exists(self._log, name) and not isolated and not self._change(wanted):
                return self._handle(name)
        with self._log.writing():
            if not _exists(self._log, name):
                temporary = temporary or bool(_NUMBERED.fullmatch(name))
                self._make(name, branch_from, temporary, bool(isolated))
            elif isolated and not self._log.view(Setup, name).isolated:
                raise InvalidInput(f"'{name}' was made without isolation. Choose another name.")
            if change := self._change(wanted):
                self._log.emit(change)
            return self._handle(name)

    def no_context(
        self,
        *,
        branch_from: str | Context | None = None,
        budget: int | str | None = None,
        window: int | str | None = None,
        model: str | None = None,
        isolated: bool = False,
    ) -> Context:
        """A new temporary context, which is recorded like any other."""
        with self._log.writing():
            return self.get_context(
                self._free_name(),
                branch_from=branch_from,
                budget=budget,
                window=window,
                model=model,
                isolated=isolated,
            )

    @contextmanager
    def attempt(
        self,
        request: str | list[Any],
        *,
        parent: str | Context = MAIN,
        name: str | None = None,
        budget: int | str | None = None,
        window: int | str | None = None,
        model: str | None = None,
        isolated: bool = False,
    ) -> Iterator[Context]:
        """Work on a temporary branch that starts with `request`.

        When the block ends, the parent gets the request and the branch's final reply. Inside a
        tool call, it gets the reply as that call's result instead. If the block raises, or the
        branch has no final reply, the parent gets nothing.
        """
        with self._log.writing():
            parent = require(self._log, parent)
            if name is not None and _exists(self._log, check_name(name, "A context's name")):
                raise InvalidInput(f"There is already a context named '{name}'. Choose another.")
            branch = self.get_context(
                name or self._free_name(),
                branch_from=parent,
                temporary=True,
                budget=budget,
                window=window,
                model=model,
                isolated=isolated,
            )
            asked = branch.user(request)
            served = self._served(parent, asked.content)
        try:
            yield branch
        except Exception as error:
            with self._log.writing():
                branch.tool(f"{type(error).__name__}: {error}", name="attempt", is_error=True)
                self._log.emit(Abandoned(branch.name))
            raise
        with self._log.writing():
            replies = (m for m in reversed(branch.messages) if m.role == "assistant")
            # A rewind may have uncovered a reply of the parent's.
            if not branch.finished or (reply := next(replies)).context != branch.name:
                return
            if served is None:
                answer = {"role": "assistant", "content": reply.content}
                self._handle(parent).extend([asked, answer])
            elif started := running(served):
                started.answer = reply.content
            elif self._log.view(History, parent).waiting(served.id):
                self._handle(parent).tool(reply.content, served.name, served.id)

    def get_context_names(self) -> list[str]:
        """Every name, in the order made."""
        return [MAIN, *(event.context for event in self._opened())]

    def get_temp_contexts(self) -> dict[str, Context]:
        with self._log.reading():
            return {e.context: self._handle(e.context) for e in self._opened() if e.temporary}

    def get_full_context(self, names: Iterable[str | Context] | None = None) -> list[Message]:
        """Every message ever recorded, once each and in order, or those of some contexts."""
        with self._log.reading():
            several = isinstance(names, Iterable) and not isinstance(names, str)
            chosen = cast(Iterable[str | Context], names if several else [names])
            keys: Iterable[str | None] = (
                [None] if names is None else {require(self._log, c) for c in chosen}
            )
            streams = [recorded(self._log, key) for key in keys]
            records = heapq.merge(*streams, key=lambda record: record.seq)
            return [handed_out(message_of(record)) for record in records]

    def _opened(self) -> list[ContextOpened]:
        with self._log.reading():
            events = (record.event for record in self._log.read("context"))
            return [event for event in events if isinstance(event, ContextOpened)]

    def _handle(self, name: str) -> Context:
        return self._open.get(name) or self._open.setdefault(name, Context(self._core, name))

    def _free_name(self) -> str:
        newest_first = (record.event.key for record in self._log.read("context", reverse=True))
        last = next(filter(None, map(_NUMBERED.fullmatch, newest_first)), None)
        names = (f"_tmp_{number}" for number in count(int(last[1]) + 1 if last else 0))
        return next(name for name in names if not _exists(self._log, name))

    def _make(
        self, name: str, origin: str | Context | None, temporary: bool, isolated: bool
    ) -> None:
        log = self._log
        if origin is None:
            log.emit(ContextOpened(name, temporary, isolated=isolated))
            return
        parent = require(log, origin)
        setup, was = log.view(Setup, parent), log.view(History, parent)
        log.emit(ContextOpened(name, temporary, parent, isolated or setup.isolated, setup.private))
        _inherit(log, name, setup)
        spans = tuple(was.spans)
        log.emit(Branched(name, parent, tuple(was.system), spans, was.tokens))
        if self._open_calls(parent):
            # That turn is the parent's to finish. Here its calls would look cut off.
            older = (record for record in backwards(log, spans) if record.seq < was.calls[0].seq)
            before = (record.seq for record in older if message_of(record).role != "assistant")
            log.emit(Rewound(name, next(before, 0), compacted=True))

    def _change(self, wanted: ContextConfigured) -> ContextConfigured | None:
        """The event that gives a context the wanted settings, unless it has them."""
        now = replace(self._log.view(Setup, wanted.context).own, context=wanted.context)
        size = wanted if wanted.budget or wanted.window or wanted.auto else now
        change = replace(size, model=wanted.model or now.model)
        return None if change == now else change

    def _open_calls(self, context: str) -> list[Call]:
        """The calls that are running or about to. One that a crash has cut off is neither."""
        history = self._log.view(History, context)
        calls = [c for c in history.calls if not c.result and (running(c) or not c.runner)]
        return [] if calls and message_of(self._log.get(history.last)).role == "user" else calls

    def _served(self, parent: str, request: str) -> Call | None:
        """The call inside which an attempt is made: a running one, and the one that asks for it."""

        def fit(call: Call) -> tuple[bool, bool]:
            asking = text_of(message_of(self._log.get(call.seq)).parts[call.part])
            return bool(call.runner), request in asking

        return max(self._open_calls(parent), key=fit, default=None)


def private_context(parent: Context, name: str, *, isolated: bool, **settings: Any) -> Context:
    """The context for one of a client's or a framework's agents, made on first use.

    It shares no message with any other context. `settings` are `budget`, `window` and `model`.
    """
    core, above = engine_of(parent).core, engine_of(parent).core.context
    with core.log.writing():
        if not _exists(core.log, check_name(name, "A context's name")):
            isolated = isolated or core.setup.isolated
            core.log.emit(ContextOpened(name, False, above, isolated, private=True))
            _inherit(core.log, name, core.setup)
        return Contexts(core, Context(core, MAIN)).get_context(name, **settings)


def _inherit(log: Journal, name: str, parent: Setup) -> None:
    if parent.own.context:
        log.emit(replace(parent.own, context=name))


def _own_settings(
    name: str, budget: int | str | None, window: int | str | None, model: str | None
) -> ContextConfigured:
    tokens, window_tokens, auto = parse_size(budget, window)
    if name == MAIN and (budget, window, model) != (None, None, None):
        raise InvalidInput(f"The settings of '{MAIN}' are the conversation's: give them to open().")
    model = check_name(model, "A model's name") if model else ""
    return ContextConfigured(name, tokens, window_tokens, model, auto)


def require(log: Journal, given: str | Context) -> str:
    """The name of a context that exists."""
    if isinstance(given, Context):
        if log_of(given).name != log.name:
            raise InvalidInput(f"{given!r} belongs to another conversation.")
        given = engine_of(given).core.context
    if not _exists(log, check_name(given, "A context's name")):
        raise NotFound(f"'{log.name}' has no context named '{given}'.")
    return given


def _exists(log: Journal, name: str) -> bool:
    return name == MAIN or any(True for _ in log.read("context", name))
