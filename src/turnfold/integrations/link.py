"""A conversation as a framework uses it: the framework runs the tools and brings their results."""

import inspect
import threading
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnfold.conversation import own_tools
from turnfold.conversation.context import Context, engine_of
from turnfold.conversation.conversation import open
from turnfold.errors import InvalidInput, check_name
from turnfold.formats.reading import read_all
from turnfold.messages import Format, Json
from turnfold.state.loops import wording

ATTEMPTS = 4
"""How often one request is made while the provider finds it too long."""


class Setup:
    """What an integration was given. It opens nothing until asked, which is off the event loop."""

    def __init__(self, given: Context | str | None, plan: bool, notes: bool, settings: Json):
        if unknown := settings.keys() - (inspect.signature(open).parameters.keys() - {"name"}):
            raise InvalidInput(f"'{min(unknown)}' is not a setting of turnfold.open.")
        if isinstance(given, Context):
            if settings:
                raise InvalidInput(f"The conversation is open: give {min(settings)} to open().")
        elif given is not None:
            check_name(given, "A conversation's name")
        self.name = given.name if isinstance(given, Context) else given
        self.tools = own_tools.schemas(plan, notes)
        self._open = given if isinstance(given, Context) else None
        self._settings = settings
        self._lock = threading.Lock()

    @property
    def functions(self) -> list[Json]:
        """The name, description and parameters of each tool that turnfold answers."""
        return [tool["function"] for tool in self.tools]

    def conversation(self, otherwise: str = "default") -> Context:
        """The one that was named, else a new handle on `otherwise`."""
        if self.name is None:
            return open(otherwise, **self._settings)
        with self._lock:
            self._open = self._open or open(self.name, **self._settings)
            return self._open


def answer(conversation: Context, name: str, arguments: Json) -> tuple[str, bool]:
    """The result of one of turnfold's tools, and whether it is an error."""
    engine = engine_of(conversation)
    return own_tools.answer(engine.core, engine.context, name, arguments)


def refusal(conversation: Context, name: str, arguments: Any) -> str:
    """What to answer in place of running a blocked call; empty if it may run."""
    verdict = conversation.loops.check(name, arguments)
    return "" if verdict else wording.refusal(verdict.reason)


def usage(model: object, input_tokens: int | None) -> Json:
    return {"model": model if isinstance(model, str) else "", "input_tokens": input_tokens or 0}


def record(
    conversation: Context, values: Sequence[Json], used: Json | None, format: Format | None = None
) -> None:
    """Append messages. `used`, from `usage`, belongs to the last reply among them."""
    messages = read_all(values, format)
    replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
    if used and replies:
        response = {"model": used["model"], "usage": {"input_tokens": used["input_tokens"]}}
        messages[replies[-1]] = replace(messages[replies[-1]], response=response)
    engine_of(conversation).recorder.record(messages)
