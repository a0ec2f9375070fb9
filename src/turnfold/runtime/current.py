"""The runtime that is running now, for tools that were not handed it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnfold import Context, Conversation, Message, NotFound
from turnfold.runtime.asking import Asker

if TYPE_CHECKING:
    from turnfold.runtime.runtime import Runtime


@dataclass(frozen=True)
class Running:
    runtime: "Runtime"
    asker: Asker
    kernel: int = 0
    in_tool: bool = False


RUNNING: ContextVar[Running | None] = ContextVar("turnfold_runtime", default=None)


@contextmanager
def running(state: Running) -> Iterator[None]:
    token = RUNNING.set(state)
    try:
        yield
    finally:
        RUNNING.reset(token)


class ContextMap(Mapping[str, Context]):
    """A conversation's contexts by name, as they stand."""

    def __init__(self, conversation: Callable[[], Conversation]) -> None:
        self._conversation = conversation

    def __getitem__(self, name: str) -> Context:
        contexts = self._conversation().contexts
        if name not in contexts.get_context_names():
            raise KeyError(name)
        return contexts.get_context(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._conversation().contexts.get_context_names())

    def __len__(self) -> int:
        return len(self._conversation().contexts.get_context_names())


def get_runtime() -> "Runtime":
    """The runtime whose tool is running, or whose `with` block this is."""
    if state := RUNNING.get():
        return state.runtime
    raise NotFound("No runtime is running. Call this from a tool, or inside `with runtime:`.")


CTX = ContextMap(lambda: get_runtime().conversation)


def get_context(name: str = "main") -> Context:
    return get_runtime().get_context(name)


def no_context() -> Context:
    return get_runtime().no_context()


def get_full_context(names: Iterable[str] | None = None) -> list[Message]:
    return get_runtime().get_full_context(names)


def get_context_names() -> list[str]:
    return get_runtime().get_context_names()


def get_temp_contexts() -> dict[str, Context]:
    return get_runtime().get_temp_contexts()
