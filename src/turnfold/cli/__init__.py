"""Commands and terminal output.

Each module in `_MODULES` adds its commands to `app` when it is imported. They import what does the
work inside the command, so that `--help` stays quick.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import typer

from turnfold.cli.app import app
from turnfold.cli.terminal import complain, suit_streams
from turnfold.errors import TurnfoldError

_MODULES = (
    "demo",
    "wrap",
    "transcripts",
    "conversations",
    "stats",
    "plan",
    "serve",
    "project",
    "run",
    "mcp",
    "store",
)
_INTERRUPTED = 130


def commands() -> typer.Typer:
    for name in _MODULES:
        import_module(f"{__name__}.{name}")
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    suit_streams()
    try:
        asked = sys.argv[1:] if arguments is None else arguments
        # None lets Typer read the arguments itself, and so expand wildcards on Windows.
        status = commands()(arguments if asked else ["--help"], "turnfold", standalone_mode=False)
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


def _usage_problem(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "turnfold"
    problem = error.format_message().strip()
    if problem.startswith("Usage:"):  # a group of commands, given none, answers with its help
        print(problem, file=sys.stderr)
        sys.exit(error.exit_code)
    return (
        f"{problem if problem.endswith(('.', '?', ')')) else problem + '.'} See: {command} --help"
    )


def _fail(problem: str, status: int = 1) -> NoReturn:
    complain(problem)
    sys.exit(status)
