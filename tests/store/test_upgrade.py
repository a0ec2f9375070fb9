import json
import os
import signal

import pytest
import sqlalchemy

import turnfold
from tests.stores.freeze import FOLDER, contents
from tests.support import faults
from tests.support.stores import query
from turnfold.errors import StoreError
from turnfold.store import catalog, database, schema, upgrade
from turnfold.store.connections import Link


def layout(store):
    url = store.replace(":", "+psycopg:", 1) if "://" in store else f"sqlite:///{store}"
    found = sqlalchemy.inspect(sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool))
    aspects = ("columns", "pk_constraint", "foreign_keys", "indexes", "unique_constraints")
    described = [sorted(getattr(found, f"get_multi_{aspect}")().items()) for aspect in aspects]
    return repr(described), sorted(found.get_table_names(sqlite_include_internal=True))


def test_the_migrations_make_the_same_tables_as_a_new_store(store, request, tmp_path):
    other = request.getfixturevalue("postgres").new_store() if "://" in store else f"{store}2"
    database.connect(other)
    driver = database._driver(store)
    driver.prepare(create=True)
    upgrade.migrate(Link(driver), driver)
    assert set(layout(store)[1]) >= set(schema.metadata.tables)
    assert layout(store) == layout(other)
    assert query(store, "SELECT * FROM turnfold_format") == [(schema.FORMAT,)]


def test_an_older_store_is_migrated_when_opened_and_the_old_version_then_refuses_it(
    store, tmp_path
):
    turnfold.open("c", store=store).user("kept")
    with faults.next_format(tmp_path):
        assert turnfold.open("c", store=store).messages[0].content == "kept"
    assert query(store, "SELECT note FROM turnfold_events WHERE seq = 2") == [("message",)]
    with pytest.raises(StoreError, match="from a newer turnfold"):
        turnfold.open("c", store=store)


def test_a_migration_that_fails_changes_nothing(store, tmp_path):
    turnfold.open("c", store=store).user("kept")
    before = layout(store)
    failing = faults.next_format(tmp_path, then="op.drop_table('no_such_table')")
    with failing, pytest.raises(StoreError, match="is as it was"):
        turnfold.open("c", store=store)
    assert layout(store) == before
    assert turnfold.open("c", store=store).messages[0].content == "kept"


def test_a_migration_that_is_killed_leaves_one_format_or_the_other(store, request, tmp_path):
    files = (f"{store}{number}" for number in range(9))
    new = request.getfixturevalue("postgres").new_store if "://" in store else files.__next__
    counts = faults.kill_migrations(new, tmp_path, kills=3)
    assert counts.get("migrated", 0) + counts.get("as it was", 0) == 3


@pytest.mark.parametrize("killed_at", [None, "UPDATE turnfold_conversations", "DROP TABLE"])
def test_the_first_format_migrates_whole_also_after_a_kill_part_way(store, killed_at):
    def migrate_and_die(tell):
        def after(connection, cursor, statement, *rest):
            if killed_at in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", after)
        database.connect(store)

    faults.released_store(store, FOLDER / "0001.db")
    if killed_at:
        before = layout(store)
        faults.hear_rest(*faults.start(migrate_and_die))
        assert layout(store) == before
    assert contents(store) == json.loads((FOLDER / "0001.json").read_text())
    (row,) = catalog.find(database.connect(store), project="shop")
    assert [(row.head, row.updated)] == query(
        store, "SELECT max(seq), max(time) FROM turnfold_events"
    )
