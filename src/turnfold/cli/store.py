"""Commands that look after a store."""

import re
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.terminal import print_json, printable
from turnfold.errors import InvalidInput
from turnfold.text import counted

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)")
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3_600, "days": 86_400, "weeks": 604_800}

Yes = Annotated[bool, typer.Option("--yes", "-y", help="At a terminal, do not ask.")]


@app.command()
def check(store: Store = None, as_json: AsJson = False) -> None:
    """Verify a store: its file, and every event in it. Exits with 1 if it is damaged."""
    from turnfold.store import upkeep
    from turnfold.store.database import connect

    database = connect(store, create=False)
    checked = upkeep.check(database)
    if as_json:
        counts = {"conversations": checked.conversations, "events": checked.events}
        print_json({"ok": not checked.problems, **counts, "problems": checked.problems})
    elif checked.problems:
        _say(*checked.problems, f"{database.place} is damaged.")
    else:
        held = (
            f"{counted(checked.conversations, 'conversation')}, {counted(checked.events, 'event')}"
        )
        _say(f"{database.place} is OK: {held}.")
    raise typer.Exit(1 if checked.problems else 0)


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The new file to write.")],
    store: Store = None,
) -> None:
    """Copy a store to a file, safely even while it is being written."""
    from turnfold.store import upkeep
    from turnfold.store.database import connect

    database = connect(store, create=False)
    upkeep.back_up(database, file.expanduser())
    _say(f"Backed up {database.place} to {file}.")


@app.command()
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Time since the last event: 30d, 12h or 2w.")
    ],
    prefix: Annotated[str, typer.Option(help="Only names that start with this.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them; delete nothing.")] = False,
    store: Store = None,
) -> None:
    """Delete the conversations that have been idle for a given time."""
    from turnfold.store import catalog, upkeep
    from turnfold.store.database import connect

    before = _time_ago(older_than)
    if not prefix.isprintable():
        raise InvalidInput("--prefix must be printable text, as names are.")
    database, done = connect(store, create=False), 0
    if dry_run:
        names = iter([row.name for row in catalog.find(database, prefix, idle_since=before)])
    else:
        names = upkeep.prune(database, before, prefix)
    for name in names:
        _say(name)
        done += 1
    _say(f"{'Would delete' if dry_run else 'Deleted'} {counted(done, 'conversation')}.")


def confirm_erasure(what: str, yes: bool) -> None:
    asks = not yes and sys.stdin is not None and sys.stdin.isatty()
    if asks and not typer.confirm(f"Erase {what} for good?", err=True):
        raise InvalidInput("Nothing was deleted.")


def time_of(when: str) -> int:
    """The time that an age or a date names. A date without a zone is local."""
    if re.match(r"\d{4}-", when):
        try:
            return int(datetime.fromisoformat(when).timestamp() * 1_000_000)
        except (ValueError, OverflowError):
            raise InvalidInput(f"Give a date such as 2026-03-01, not {when!r}.") from None
    return _time_ago(when)


def _time_ago(age: str) -> int:
    """In microseconds, as events have it."""
    found = _AGE.fullmatch(age.strip().lower())
    unit = (found[2] or "days") if found else ""
    # "m" could mean months, and taking it for minutes would delete far too much.
    sizes = [size for name, size in _UNITS.items() if name.startswith(unit) and unit != "m"]
    if not found or not sizes:
        raise InvalidInput(f"Give an age such as 30d, 12h, 90min or 2w, not {age!r}.")
    return int((time.time() - float(found[1]) * sizes[0]) * 1_000_000)


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)))
