"""The `turnfold` command, and the options that its subcommands share."""

import re
import sys
import time
from datetime import datetime
from typing import Annotated, Any, Literal

import typer

import turnfold
from turnfold.errors import InvalidInput

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)")
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3_600, "days": 86_400, "weeks": 604_800}


def option(metavar: str, help: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, **settings)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


Api = Literal["openai", "responses", "anthropic", "gemini"]
Name = Annotated[str, argument("NAME", "The conversation's name.")]
Store = Annotated[
    str | None,
    option("PATH|URL", "The store. Default: $TURNFOLD_STORE, else .turnfold/turnfold.db."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Open = Annotated[bool, typer.Option("--open", help="Open the result in the web inspector.")]
Port = Annotated[int | None, option("NUMBER", "The port for --open.", min=0, max=65_535)]
Prefix = Annotated[str, option("TEXT", "Only names that start so.")]
Results = Annotated[
    list[str] | None, option("TOOL=RULE", "As in get_policy=keep,browser_*=latest.")
]
Since = Annotated[str | None, option("AGE|DATE", "Only since 2d, 12h or 2026-03-01.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="At a terminal, do not ask.")]


def rules_in(results: list[str] | None) -> dict[str, Any] | None:
    """What `--results` says, as `open` takes it."""
    pairs = [each.rpartition("=") for given in results or () for each in given.split(",")]
    if any(not tool.strip() or rule.strip() not in ("keep", "latest") for tool, _, rule in pairs):
        raise InvalidInput("--results takes TOOL=keep or TOOL=latest, as in browser_*=latest.")
    return {tool.strip(): rule.strip() for tool, _, rule in pairs} or None


def time_of(since: str | None) -> int:
    """The time that `--since` names, or 0. A date without a zone is local."""
    if since and re.match(r"\d{4}-", since):
        try:
            return int(datetime.fromisoformat(since).timestamp() * 1_000_000)
        except (ValueError, OverflowError):
            raise InvalidInput(f"Give a date such as 2026-03-01, not {since!r}.") from None
    return time_ago(since) if since else 0


def time_ago(age: str) -> int:
    """In microseconds, as events have it."""
    found = _AGE.fullmatch(age.strip().lower())
    unit = (found[2] or "days") if found else ""
    # "m" could mean months, and taking it for minutes would delete far too much.
    sizes = [size for name, size in _UNITS.items() if name.startswith(unit) and unit != "m"]
    if not found or not sizes:
        raise InvalidInput(f"Give an age such as 30d, 12h, 90min or 2w, not {age!r}.")
    return max(0, int((time.time() - float(found[1]) * sizes[0]) * 1_000_000))


def confirm_erasure(what: str, yes: bool) -> None:
    asks = not yes and sys.stdin is not None and sys.stdin.isatty()
    if asks and not typer.confirm(f"Erase {what} for good?", err=True):
        raise InvalidInput("Nothing was deleted.")


def _turnfold(
    command: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """The context engine for LLM agents: one durable log in, a prompt that fits out."""
    if version:
        print(f"turnfold {turnfold.__version__}")
        raise typer.Exit
    if not command.invoked_subcommand:
        command.fail("Missing command.")


def new_app() -> typer.Typer:
    return typer.Typer(
        callback=_turnfold,
        invoke_without_command=True,
        subcommand_metavar="COMMAND [ARGS]...",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = new_app()
