"""Bringing a store to the current format, or refusing one that is not ours to touch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import ClauseElement, StaticPool, create_engine, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.schema import CreateIndex, CreateTable

from turnfold.errors import StoreError
from turnfold.store import schema
from turnfold.store.connections import Link
from turnfold.store.driver import Driver

FORMAT = select(schema.version)
MIGRATIONS = Path(__file__).with_name("migrations")
_ADVISORY_LOCK = int.from_bytes(b"turnfold")


def ensure_current(link: Link, driver: Driver, create: bool) -> None:
    found = _format_of(link, driver)
    if found is None and not create:
        raise driver.missing()
    driver.adopt(link.execute)
    if found is None:
        with _alone(link, driver):
            found = _format_of(link, driver) or _create(link, driver)  # another may have been first
    if found != schema.FORMAT:
        migrate(link, driver)


def migrate(link: Link, driver: Driver) -> None:
    """Run the migrations that the store lacks, all or none. It closes the link."""
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    # Rebuilding a table must not delete the rows that refer to it.
    link.execute("SELECT 1" if driver.remote else "PRAGMA foreign_keys=OFF")
    if driver.remote:
        link.connection.seconds = math.inf  # a large store may take long
    url = f"{driver.dialect.name}+{driver.dialect.driver}://"
    engine = create_engine(url, creator=lambda: link.connection, poolclass=StaticPool)
    try:
        with engine.connect() as connection, connection.begin(), _alone(link, driver):
            _format_of(link, driver)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
    except (SQLAlchemyError, CommandError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise StoreError(
            f"The store at {driver.place} could not be brought to format {schema.FORMAT}, "
            f"and is as it was: {cause}"
        ) from error
    finally:
        link.close()


@contextmanager
def _alone(link: Link, driver: Driver) -> Iterator[None]:
    with link.transaction():
        if driver.remote:
            link.execute(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        link.changed = True
        yield


def _create(link: Link, driver: Driver) -> str:
    """The same tables as the migrations make, without the cost of loading Alembic."""
    for table in schema.metadata.sorted_tables:
        definitions: list[ClauseElement] = [CreateTable(table), *map(CreateIndex, table.indexes)]
        for definition in definitions:
            link.execute(str(definition.compile(dialect=driver.dialect)))
    link.execute(f"INSERT INTO {schema.VERSION_TABLE} VALUES ('{schema.FORMAT}')")
    return schema.FORMAT


def _format_of(link: Link, driver: Driver) -> str | None:
    place = driver.place
    tables = [name for (name,) in link.execute(driver.tables)]
    if schema.VERSION_TABLE not in tables:
        if tables:
            raise StoreError(f"{place} is another program's database. Choose a different store.")
        return None
    rows = link.execute(f"SELECT version_num FROM {schema.VERSION_TABLE}")
    if len(rows) != 1:
        raise StoreError(f"The store at {place} has lost its format. Restore it from a backup.")
    found = str(rows[0][0])
    if found > schema.FORMAT:
        raise StoreError(f"{place} has format {found!r}, from a newer turnfold. Upgrade turnfold.")
    return found
