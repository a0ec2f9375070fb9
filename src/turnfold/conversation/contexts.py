"""A conversation's named streams, and the one timeline across them."""

import heapq
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from turnfold.conversation.context import Context, engine_of, log_of
from turnfold.conversation.core import Core
from turnfold.conversation.messages import handed_out
from turnfold.errors import InvalidInput, NotFound, check_name
from turnfold.events.core import Branched, ContextOpened
from turnfold.messages import Message
from turnfold.state.history import History, message_of, recorded
from turnfold.store.journal import Journal

MAIN = "main"
_NUMBERED = re.compile(r"_tmp_(\d{1,18})")


class Contexts:
    def __init__(self, core: Core, main: Context) -> None:
        self._core = core
        self._log = core.log
        self._open = weakref.WeakValueDictionary({MAIN: main})
        self._main = main  # keeps its weak entry alive

    def get_context(
        self, name: str = MAIN, *, branch_from: str | Context | None = None, temporary: bool = False
    ) -> Context:
        """The context of that name. The options count only when this call makes it.

        With `branch_from`, it starts with that context's history as it now stands, uncopied.
        """
        check_name(name, "A context's name")
        with self._log.reading():
            if _exists(self._log, name):
                return self._handle(name)
        with self._log.writing():
            if not _exists(self._log, name):
                self._make(name, branch_from, temporary or bool(_NUMBERED.fullmatch(name)))
            return self._handle(name)

    def no_context(self, *, branch_from: str | Context | None = None) -> Context:
        """A new temporary context, which is recorded like any other."""
        with self._log.writing():
            newest_first = (record.event.key for record in self._log.read("context", reverse=True))
            last = next(filter(None, map(_NUMBERED.fullmatch, newest_first)), None)
            number = int(last[1]) + 1 if last else 0
            while _exists(self._log, f"_tmp_{number}"):
                number += 1
            return self.get_context(f"_tmp_{number}", branch_from=branch_from, temporary=True)

    @contextmanager
    def attempt(
        self, request: str | list[Any], *, parent: str | Context = MAIN, name: str | None = None
    ) -> Iterator[Context]:
        """Work on a temporary branch that starts with `request`.

        When the block ends, the parent gets the request and the branch's final reply. If it
        raises, or the branch has no final reply, the parent gets nothing.
        """
        with self._log.writing():
            parent = require(self._log, parent)
            if name is None:
                branch = self.no_context(branch_from=parent)
            elif _exists(self._log, check_name(name, "A context's name")):
                raise InvalidInput(f"There is already a context named '{name}'. Choose another.")
            else:
                branch = self.get_context(name, branch_from=parent, temporary=True)
            asked = branch.user(request)
        try:
            yield branch
        except Exception as error:
            branch.tool(f"{type(error).__name__}: {error}", name="attempt", is_error=True)
            raise
        with self._log.writing():
            if branch.finished:
                reply = next(m for m in reversed(branch.messages) if m.role == "assistant")
                if reply.context == branch.name:  # else a rewind uncovered one of the parent's
                    answer = {"role": "assistant", "content": reply.content}
                    self.get_context(parent).extend([asked, answer])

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
            return [cast(ContextOpened, record.event) for record in self._log.read("context")]

    def _handle(self, name: str) -> Context:
        return self._open.get(name) or self._open.setdefault(name, Context(self._core, name))

    def _make(self, name: str, origin: str | Context | None, temporary: bool) -> None:
        parent = None if origin is None else require(self._log, origin)
        self._log.emit(ContextOpened(name, temporary))
        if parent is not None:
            was = self._log.view(History, parent)
            system, spans, asks = tuple(was.system), tuple(was.spans), tuple(was.asks)
            self._log.emit(Branched(name, parent, system, spans, was.tokens, asks, was.compaction))


def require(log: Journal, given: str | Context) -> str:
    """The name of a context that exists."""
    if isinstance(given, Context):
        if log_of(given).name != log.name:
            raise InvalidInput(f"{given!r} belongs to another conversation.")
        given = engine_of(given).context
    if not _exists(log, check_name(given, "A context's name")):
        raise NotFound(f"'{log.name}' has no context named '{given}'.")
    return given


def _exists(log: Journal, name: str) -> bool:
    return name == MAIN or any(True for _ in log.read("context", name))
