"""What an adapter was given, and the context to which each of its runs belongs.

A thread of the framework is a conversation. The first agent to speak in it has the main context.
Any other, such as a second node of a graph or an agent inside a tool, has a private context there.
In doubt a run gets a conversation of its own, so that two people's histories are never joined.
"""

import inspect
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from turnfold.conversation import own_tools
from turnfold.conversation.context import Context
from turnfold.conversation.contexts import private_context
from turnfold.conversation.conversation import Conversation, existing, open, require_user
from turnfold.errors import InvalidInput, NotFound, check_name
from turnfold.integrations.mirror import Mirror
from turnfold.messages import Json
from turnfold.recent import Recent

_KEPT_OPEN = 64
_FOR_EACH_RUN = ("user", "project")
_FOR_EACH_CONTEXT = ("budget", "window", "model")


@dataclass(eq=False)
class Place:
    """Where a run is recorded, and what decided that."""

    mirror: Mirror
    name: str
    thread: str
    settings: Json
    setup: "Setup"
    is_subagent: bool = False


@dataclass(eq=False)
class Caller:
    """A tool call that is running. An agent that starts inside it is its subagent."""

    place: Place
    tool: str
    call_id: str


caller = ContextVar[Caller | None]("turnfold_caller", default=None)


@contextmanager
def calling(place: Place, tool: str, call_id: str) -> Iterator[None]:
    token = caller.set(Caller(place, tool, call_id))
    try:
        yield
    finally:
        caller.reset(token)


class Setup:
    """It opens nothing until asked, which is off the event loop."""

    def __init__(self, given: Context | str | None, plan: bool, notes: bool, settings: Json):
        if unknown := settings.keys() - (inspect.signature(open).parameters.keys() - {"name"}):
            raise InvalidInput(f"'{min(unknown)}' is not a setting of turnfold.open.")
        if isinstance(given, Context):
            if settings:
                raise InvalidInput(f"The conversation is open: give {min(settings)} to open().")
        elif given is not None:
            check_name(given, "A conversation's name")
        self.name = given.name if isinstance(given, Context) else given or ""
        self.functions: list[Json] = [tool["function"] for tool in own_tools.schemas(plan, notes)]
        """The name, description and parameters of each tool that turnfold answers."""
        self._given = Mirror(given) if isinstance(given, Context) else None
        self._settings, self._has_state = settings, plan or notes
        self._open = Recent[Mirror](_KEPT_OPEN)
        self._lock = threading.RLock()

    def place(
        self,
        thread: str = "",
        agent: str = "",
        about: Any = None,
        known: str = "",
        *,
        may_serve: bool = True,
    ) -> Place:
        """Where a run belongs. `about` is what the functions for `user` and `project` are given.

        `known` is the conversation that a run with no thread has been seen to continue.
        Unless it `may_serve` as a subagent, a run inside a tool call is placed like any other.
        """
        settings = self._settings_for(about)
        if may_serve and (above := caller.get()) and self._serves(above.place, thread, settings):
            return self.below(above, isolated=not self._has_state, settings=settings)
        own_name = thread or known.removeprefix(f"{self.name}/") or new_name()
        name = self.name or own_name
        with self._lock:
            while True:
                main = self._main(name, settings)
                first = main.port.join(thread, agent) if thread else (main.port.thread, agent)
                if first[0] == thread:
                    break
                if self._given:
                    raise InvalidInput(
                        f"The conversation '{name}' records another thread. To serve several, "
                        "give the adapter a name or none, in place of an open conversation."
                    )
                name = f"{name}/{own_name}"
            mirror = main if first[1] == agent else self.beside(name, main, f"agent {agent}")
        return Place(mirror, name, thread, settings, self)

    def below(self, call: Caller, *, isolated: bool, settings: Json) -> Place:
        """The place of the subagent that serves this call."""
        above, label = call.place, ascii(f"{call.tool} {call.call_id}")[1:-1][:150]
        path = f"{above.mirror.path[-200:]}/{label}".lstrip("/")
        own = {key: settings[key] for key in _FOR_EACH_CONTEXT if key in settings}
        context = private_context(above.mirror.context, path, isolated=isolated, **own)
        return Place(Mirror(context, path), above.name, above.thread, above.settings, self, True)

    def beside(self, name: str, main: Mirror, path: str) -> Mirror:
        """A private context of the conversation, which shares its pins and state."""
        with self._lock:
            mirror = self._open.get(name, path)
            if not (mirror and mirror.port.exists):
                mirror = Mirror(private_context(main.context, path.strip(), isolated=False), path)
            return self._open.put(mirror, name, path)

    def _settings_for(self, about: Any) -> Json:
        settings = dict(self._settings)
        if callable(settings.get("project")):
            settings.setdefault("user", "")  # or else a run could move a thread to its own tenant
        for key in _FOR_EACH_RUN:
            if callable(choose := settings.get(key)):
                settings[key] = "" if (chosen := choose(about)) is None else str(chosen)
        if settings.get("user") == "":
            settings.pop("memory", None)  # a visitor has nothing to be remembered by
        return settings

    def _serves(self, above: Place, thread: str, settings: Json) -> bool:
        """Whether a run inside a tool call asks for nothing but the caller's conversation."""
        shared = (key for key in settings if key not in _FOR_EACH_CONTEXT)
        return (
            (above.setup is self or self.name in ("", above.name))
            and thread in ("", above.thread)
            and all(settings[key] == above.settings.get(key) for key in shared)
        )

    def _main(self, name: str, settings: Json) -> Mirror:
        if self._given:
            return self._given
        mirror = self._open.get(name, "")
        if not (mirror and mirror.port.exists and _is_theirs(mirror.context, settings)):
            with suppress(NotFound):  # with no user named, `open` would move it to this project
                if (known := existing(name, settings.get("store"))).project:
                    require_user(known, known.user_id, settings.get("project"))
            mirror = Mirror(open(name, **settings))  # which refuses someone else's
        return self._open.put(mirror, name, "")


def _is_theirs(context: Context, settings: Json) -> bool:
    conversation = cast(Conversation, context)
    is_user = settings.get("user") in (None, conversation.user_id)
    return is_user and settings.get("project") in (None, conversation.project)


def new_name() -> str:
    return f"run-{uuid.uuid4()}"
