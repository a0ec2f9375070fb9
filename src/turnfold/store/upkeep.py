"""Checking, backing up and pruning a store, all of which are safe while it is in use."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.store import catalog, erasure, files, scrub, upgrade
from turnfold.store.database import Database
from turnfold.store.journal import Journal


class Checked(Struct):
    conversations: int = 0
    events: int = 0
    problems: list[str] = []


def check(database: Database) -> Checked:
    """Verify the file's structure, and that every event is there, intact and readable."""
    checked = Checked()
    try:
        checked.problems += _faults_of_file(database)
        names = [row.name for row in catalog.find(database)]
    except StoreError as error:
        checked.problems.append(str(error))
        return checked
    for name in names:
        try:
            with (log := Journal(database, name, create=False)).reading():
                checked.events += _read_whole(log)
        except StoreError as error:
            checked.problems.append(str(error))
        except NotFound:
            if name not in [row.name for row in catalog.find(database, name, limit=1)]:
                continue  # it was deleted meanwhile
            checked.problems.append(f"The events of '{name}' are missing.")
        checked.conversations += 1
    return checked


def _faults_of_file(database: Database) -> list[str]:
    if database.driver.remote:
        return []
    with database.session():
        faults = [row[0] for row in database.link.execute("PRAGMA integrity_check(10)")]
        if database.link.execute("PRAGMA foreign_key_check"):
            faults.append("some rows belong to a conversation or project that is missing")
    return [f"The file is damaged: {fault}" for fault in faults if fault != "ok"]


def _read_whole(log: Journal) -> int:
    present = (record.seq for record in log.read(None))
    for seq in range(1, log.head + 1):
        if next(present, None) != seq:
            raise StoreError(f"Event {seq} of '{log.name}' is missing.")
    return log.head


def back_up(database: Database, target: Path) -> None:
    """Copy the store as it stands at one moment. The copy appears whole, or not at all."""
    if database.driver.remote:
        raise InvalidInput("Back up a PostgreSQL store with: pg_dump --table='turnfold_*' URL")
    if target.is_symlink() or target.exists():
        raise InvalidInput(f"{target} exists already. Name a new file for the backup.")
    target = target.resolve()
    try:
        files.make_folder(target)
        with files.drafted(target) as draft, database.session():
            draft.touch(0o600)
            # Straight on the connection, or a fault of the backup's disk is put down to ours.
            database.run(upgrade.FORMAT)
            database.link.connection.execute("VACUUM INTO ?", [str(draft)])
            with closing(sqlite3.connect(draft)) as copy:
                if copy.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                    raise StoreError(f"{database.place} is damaged. Run: turnfold check")
            files.remove_side_files(target)
        files.flush_folders(target)
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
            raise database.driver.explain(error) from error
        raise StoreError(
            f"The backup at {target} was not written: {getattr(error, 'strerror', error)}. "
            "Check that its folder can be written, and that its disk is not full."
        ) from error


def prune(database: Database, time: int, prefix: str = "") -> Iterator[str]:
    """Delete the conversations whose last event is older than `time`, and name each."""
    yield from erasure.erase_all(database, prefix, idle_since=time)
    scrub.compact(database)
