"""Whatever was released keeps working: no name, argument, flag or route may go.

To pin what a change adds: python -m tests.test_public_surface > tests/public_surface.txt
"""

import importlib
import inspect
from pathlib import Path

import typer

import turnfold
from turnfold.cli import commands
from turnfold.server.app import create_app

PINNED = Path(__file__).with_name("public_surface.txt")
UNDOCUMENTED = {"edited", "parts", "raw", "tool_results"}
MODULES = ["turnfold", "turnfold.projects", "turnfold.runtime"] + [
    f"turnfold.integrations.{name}" for name in ("langchain", "mcp", "openai_agents", "pydantic_ai")
]


def arguments(path, function):
    """A line for each argument, with its place, so that new ones can be added after them."""
    for place, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        if name != "self":
            named = given.kind in (given.KEYWORD_ONLY, given.VAR_KEYWORD)
            optional = " optional" if given.default is not given.empty else ""
            yield f"{path}({name}) {'keyword' if named else f'at {place}'}{optional}"


def members(path, thing):
    yield path
    if inspect.isfunction(thing):
        yield from arguments(path, thing)
    elif inspect.isclass(thing):
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("turnfold")]
        names = {name for kind in ours for name in vars(kind) if not name.startswith("_")}
        fields = (name for kind in ours for name in inspect.get_annotations(kind))
        names = (names | {name for name in fields if not name.startswith("_")}) - UNDOCUMENTED
        if thing not in HANDED_OUT and inspect.isfunction(thing.__init__):
            yield from arguments(path, thing.__init__)
        for name in names:
            member = inspect.getattr_static(thing, name, None)
            yield from members(f"{path}.{name}", member if inspect.isfunction(member) else None)


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


_open = turnfold.open(store=":memory:")
STATE = {n: type(getattr(_open, n)) for n in ("plan", "loops", "values", "contexts", "workspace")}
HANDED_OUT = {turnfold.Conversation, turnfold.Context, turnfold.Prompt, *STATE.values()}


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in STATE.items():
        yield from members(f"conversation.{name}", kind)
    yield from flags("$ turnfold", typer.main.get_command(commands()))
    for path, methods in create_app(":memory:").openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def test_the_public_surface_is_exactly_what_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - present, "Released names are gone"
    assert not present - pinned, "New names are a promise: pin them, or make them private"


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
