"""What the manual shows keeps working: no such name, argument, flag or route may go.

To pin what a change adds, and rewrite docs/signatures.md: python -m tests.test_public_surface
"""

import importlib
import inspect
import re
from pathlib import Path

import typer

import turnfold
from turnfold.cli import commands
from turnfold.server.app import create_app

PINNED = Path(__file__).with_name("public_surface.txt")
ROOT = Path(__file__).parents[1]
SIGNATURES = ROOT / "docs" / "signatures.md"
PAGES = {ROOT / "README.md", *(ROOT / "docs").glob("*.md")} - {SIGNATURES}
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
CODE = " ".join(code for _, code in re.findall(r"(`+)(.+?)\1", MANUAL, re.DOTALL))
SHOWN = {*re.findall(r"\w+", CODE), *re.findall(r"(?<!\w)--?\w[\w-]*", CODE)}
UNDOCUMENTED = {"edited", "parts", "raw", "tool_results", "stands", "bound", "declared"}
MODULES = ["turnfold", "turnfold.aio", "turnfold.projects", "turnfold.runtime"] + [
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
    """The path of the thing and of each member that the manual shows, with its function if any."""
    yield path, thing if inspect.isfunction(thing) else None
    if inspect.isclass(thing):
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("turnfold")]
        names = {name for kind in ours for name in (*vars(kind), *inspect.get_annotations(kind))}
        if thing not in HANDED_OUT and "__init__" in names and inspect.isfunction(thing.__init__):
            yield path, thing.__init__
        for name in sorted(name for name in names & SHOWN - UNDOCUMENTED if name[0] != "_"):
            member = inspect.getattr_static(thing, name, None)
            yield f"{path}.{name}", member if inspect.isfunction(member) else None


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts if flag in SHOWN and flag[0] == "-")
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


_open = turnfold.open(store=":memory:")
STATE = {n: type(getattr(_open, n)) for n in ("plan", "loops", "values", "contexts", "workspace")}
HANDED_OUT = {turnfold.Conversation, turnfold.Context, turnfold.Prompt, *STATE.values()}


def library():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in STATE.items():
        yield from members(f"conversation.{name}", kind)


def signatures():
    """The page that gives each public function's signature, as the code has it."""
    sections = {}
    for path, function in dict.fromkeys(pair for pair in library() if pair[1]):
        owner, _, name = path.rpartition(".")
        if owner == "turnfold.Conversation" and function is getattr(turnfold.Context, name, None):
            continue
        text = re.sub(
            r"<built-in function (\w+)>|<function (\w+) at \w+>",
            r"\1\2",
            str(inspect.signature(function)),
        )
        text = re.sub(r"\*<class .(\w+).>|~(?=T)|'(?=Iterable)|(?<=str)'", r"\1", text)
        text = re.sub(r"\b(?:turnfold|collections|typing)(?:\.[a-z_]+)*\.(?=[A-Z])", "", text)
        text = re.sub(
            r"\(self(?:, /)?(?:, )?|<object object at \w+>",
            lambda m: "(" if m[0][0] == "(" else "...",
            text,
        )
        start = "async " * inspect.iscoroutinefunction(function)
        sections.setdefault(owner, []).append(f"{start}{name}{text}")
    opening = (
        "# Signatures\n\nEvery public function and method, written from the code. The "
        "[reference](reference.md) and the other pages say what they do.\nA `Conversation` is also "
        "a `Context`.\n"
    )
    blocks = (
        f"## {owner}\n\n```py\n" + "\n".join(lines) + "\n```\n" for owner, lines in sections.items()
    )
    return "\n".join([opening, *blocks])


def surface():
    for path, function in library():
        yield path
        yield from arguments(path, function) if function else ()
    yield from flags("$ turnfold", typer.main.get_command(commands()))
    for path, methods in create_app(":memory:").openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def test_the_public_surface_is_exactly_what_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - present, "Released names are gone"
    assert not present - pinned, "New names are a promise: pin them, or make them private"


def test_the_page_of_signatures_is_as_the_code_has_them():
    assert SIGNATURES.read_text(encoding="utf-8") == signatures()


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(set(surface()))) + "\n")
    SIGNATURES.write_text(signatures(), encoding="utf-8")
