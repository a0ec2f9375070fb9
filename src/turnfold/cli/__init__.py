"""Commands and terminal output.

A module adds its commands to `app` when it is imported. Only the one that is asked for is imported,
and `turnfold --help` imports none, so that it stays quick.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import typer

from turnfold.cli.app import app, new_app
from turnfold.cli.terminal import complain, suit_streams
from turnfold.errors import TurnfoldError

COMMANDS = {
    "demo": ("demo", "Watch a scripted agent fold, get killed, resume and recall."),
    "wrap": ("wrap", "Run an agent with turnfold between it and its model."),
    "replay": ("replay", "Price recorded runs with and without turnfold."),
    "fit": ("files", "Fit messages to a budget."),
    "list": ("conversations", "List a store's conversations."),
    "show": ("conversations", "Show a conversation, or what the model saw at one call."),
    "timeline": ("conversations", "Show the messages of all contexts in time order."),
    "search": ("conversations", "Search one conversation, or all."),
    "recall": ("conversations", "Print the whole text behind a ref."),
    "fork": ("conversations", "Make a new conversation, as one stood before a model call."),
    "export": ("files", "Write a conversation's whole log as JSON Lines."),
    "import": ("files", "Add an export or a transcript to the store."),
    "delete": ("store", "Erase a conversation, or all of a user's."),
    "stats": ("stats", "Show what model calls used and cost."),
    "plan": ("plan", "Draw a conversation's plan."),
    "project": ("project", "Keep items under one budget, shared by conversations."),
    "serve": ("serve", "Serve the HTTP API, the web inspector and the proxy."),
    "run": ("run", "Run the agent on a goal."),
    "chat": ("run", "Talk to the agent."),
    "mcp": ("serve", "Serve a conversation to an MCP client."),
    "check": ("store", "Verify a store."),
    "backup": ("store", "Copy a store to a file."),
    "prune": ("store", "Delete the conversations that have been idle for a given time."),
}
"""Each command's module, and its line in `turnfold --help`."""
_INTERRUPTED = 130


def commands(only: str = "") -> typer.Typer:
    """`app` with that command loaded, or with all if there is no such."""
    for name in [only] if only in COMMANDS else COMMANDS:
        import_module(f"{__name__}.{COMMANDS[name][0]}")
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    suit_streams()
    try:
        asked = sys.argv[1:] if arguments is None else arguments
        chosen = _menu() if COMMANDS.keys().isdisjoint(asked) else commands(asked[0])
        # None lets Typer read the arguments itself, and so expand wildcards on Windows.
        status = chosen(arguments if asked else ["--help"], "turnfold", standalone_mode=False)
        sys.stdout.flush()
    except TurnfoldError as error:
        _fail(str(error))
    except typer.TyperException as error:
        _fail(_usage_problem(error), error.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(_INTERRUPTED)
    except OSError as error:
        # What is still in the buffer would fail again, noisily, when Python exits.
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(f"{error.filename or 'Reading or writing'} failed: {error.strerror or error}.")
    sys.exit(status if isinstance(status, int) else 0)


def _menu() -> typer.Typer:
    """The commands by name only, which is enough for the help and for a mistyped one."""
    menu = new_app()
    for name, (_, summary) in COMMANDS.items():
        menu.command(name, help=summary)(lambda: None)
    return menu


def _usage_problem(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "turnfold"
    problem = error.format_message().strip()
    if problem.startswith("Usage:"):  # a group of commands, given none, answers with its help
        print(problem, file=sys.stderr)
        sys.exit(error.exit_code)
    stop = "" if problem.endswith((".", "?", ")")) else "."
    return f"{problem}{stop} See: {command} --help"


def _fail(problem: str, status: int = 1) -> NoReturn:
    complain(problem)
    sys.exit(status)
