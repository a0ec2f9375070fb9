"""The commands that look after a store."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from turnfold.cli.app import (
    AsJson,
    Prefix,
    Store,
    Yes,
    app,
    argument,
    confirm_erasure,
    option,
    time_ago,
)
from turnfold.cli.terminal import print_json, printable
from turnfold.conversation.conversation import delete_user, existing
from turnfold.errors import InvalidInput
from turnfold.store import catalog, upkeep
from turnfold.store.database import connect
from turnfold.text import counted


@app.command()
def check(store: Store = None, as_json: AsJson = False) -> None:
    """Verify a store: its file, and every event in it. Exits with 1 if it is damaged."""
    database = connect(store, create=False)
    found = upkeep.check(database)
    if as_json:
        print_json({"ok": not found.problems, **asdict(found)})
    elif found.problems:
        print(printable("\n".join([*found.problems, f"{database.place} is damaged."])))
    else:
        held = f"{counted(found.conversations, 'conversation')}, {counted(found.events, 'event')}"
        print(printable(f"{database.place} is OK: {held}."))
    raise typer.Exit(1 if found.problems else 0)


@app.command()
def backup(
    file: Annotated[Path, argument("FILE", "The new file to write.")], store: Store = None
) -> None:
    """Copy a store to a file, safely even while it is being written."""
    database = connect(store, create=False)
    upkeep.back_up(database, file.expanduser())
    print(printable(f"Backed up {database.place} to {file}."))


@app.command()
def prune(
    older_than: Annotated[str, option("AGE", "Time since the last event: 30d, 12h or 2w.")],
    prefix: Prefix = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them; delete nothing.")] = False,
    store: Store = None,
) -> None:
    """Delete the conversations that have been idle for a given time."""
    before = time_ago(older_than)
    database, done = connect(store, create=False), 0
    if dry_run:
        names = iter([row.name for row in catalog.find(database, prefix, idle_since=before)])
    else:
        names = upkeep.prune(database, before, prefix)
    for name in names:
        print(printable(name))
        done += 1
    print(f"{'Would delete' if dry_run else 'Deleted'} {counted(done, 'conversation')}.")


@app.command()
def delete(
    name: Annotated[str | None, argument("[NAME]", "The conversation.")] = None,
    user: Annotated[str | None, option("ID", "All of this user's, instead of one.")] = None,
    project: Annotated[str | None, option("ID", "With --user: only in this project.")] = None,
    yes: Yes = False,
    store: Store = None,
) -> None:
    """Erase a conversation with all its contexts and state, or all of a user's."""
    if name is not None and user is None and project is None:
        conversation = existing(name, store)
        confirm_erasure(f"'{name}'", yes)
        conversation.delete()
        print(f"Deleted '{name}'.")
    elif name is None and user is not None:
        confirm_erasure(f"every conversation of '{user}'", yes)
        print(f"Deleted {counted(delete_user(user, project, store=store), 'conversation')}.")
    else:
        raise InvalidInput("Give a conversation's name, or else --user.")
