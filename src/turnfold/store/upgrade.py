"""Bringing a store to the current format, or refusing one that is not ours to touch."""

import sqlite3
import time
from pathlib import Path

from sqlalchemy import Connection, Engine, insert, inspect, select
from sqlalchemy.exc import OperationalError

from turnfold.errors import StoreError
from turnfold.store import schema

SEARCH_TABLE = (
    "CREATE VIRTUAL TABLE turnfold_search "
    "USING fts5(terms, content='', tokenize='porter unicode61')"
)


def ensure_current(engine: Engine, place: str) -> None:
    with engine.connect() as connection:
        if _format_of(connection, place) == schema.FORMAT:
            return
        _use_wal(connection)
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        found = _format_of(connection, place)  # another process may have got here first
        if found is None:
            # The same tables as the migrations make, without the cost of loading Alembic.
            schema.metadata.create_all(connection, checkfirst=False)
            connection.exec_driver_sql(SEARCH_TABLE)
            connection.execute(insert(schema.version).values(version_num=schema.FORMAT))
        elif found != schema.FORMAT:
            migrate(connection)
        connection.commit()


def migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    command.upgrade(config, "head")


def _format_of(connection: Connection, place: str) -> str | None:
    tables = inspect(connection).get_table_names()
    if schema.VERSION_TABLE not in tables:
        if tables:
            raise StoreError(f"{place} is another program's database. Choose a different store.")
        return None
    found: str = connection.execute(select(schema.version)).scalar_one()
    if found > schema.FORMAT:
        raise StoreError(f"{place} has format {found}, from a newer turnfold. Upgrade turnfold.")
    return found


def _use_wal(connection: Connection) -> None:
    # This pragma does not wait for a busy database as other statements do.
    for attempts_left in reversed(range(500)):
        try:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            return
        except OperationalError as error:
            busy = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            if not busy or not attempts_left:
                raise
            time.sleep(0.02)
