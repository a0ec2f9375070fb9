"""A bad day on PostgreSQL: a lock that is never let go, a server that falls silent, a pooler."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support import faults
from tests.support.stores import pgbouncer, query, relay
from turnfold import StoreBusy, StoreError, projects
from turnfold.store.connections import Link
from turnfold.store.database import connect


def wait_until(condition):
    deadline = time.monotonic() + faults.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def queued(database, key):
    return len(database._pool._queues.get(key, ()))


def test_writers_that_wait_for_one_project_take_one_connection_and_go_in_order(postgres):
    import psycopg

    store = postgres.new_store()
    projects.set_budget("busy", 1_000, store=store)
    database, waiting = connect(store), []
    with ThreadPoolExecutor(20) as threads, psycopg.connect(store) as stalled:
        stalled.execute("SELECT 1 FROM turnfold_projects FOR UPDATE")
        for n in range(20):
            item = {"name": str(n), "tokens": 1}
            waiting.append(threads.submit(projects.add_items, "busy", item, store=database))
            wait_until(lambda n=n: queued(database, "project busy") == n + 1)
        assert turnfold.open("other", store=store).user("unhindered")
        assert len(database._pool.held) == 1
        database.ping()
    items = projects.calculate_budget("busy", store=store).items
    assert [item.name for item in items] == [str(n) for n in range(20)]


def test_waiting_ends_in_an_error_that_says_nothing_was_stored(store):
    conversation, database = turnfold.open("c", store=store), connect(store)
    database.limit_waiting(0.05)
    with conversation._log.writing(), ThreadPoolExecutor() as threads:
        for handle in (conversation, threads.submit(turnfold.open, "c", store=store).result()):
            with pytest.raises(StoreBusy, match="Nothing of this call was stored"):
                threads.submit(handle.user, "late").result()
    assert not conversation.messages


def test_a_queue_that_has_stalled_refuses_newcomers_at_once(store, monkeypatch):
    monkeypatch.setattr("turnfold.store.connections._STALLED_SECONDS", 0)
    database = connect(store)
    database.limit_waiting(faults.PATIENCE)

    def write():
        with database.session(write=True, lock="k"):
            pass

    with ThreadPoolExecutor(9) as threads, database.session(write=True, lock="k"):
        waiting = [threads.submit(write) for _ in range(8)]
        wait_until(lambda: queued(database, "k" if database.driver.remote else "") == 9)
        assert isinstance(threads.submit(write).exception(), StoreBusy)
    assert not any(each.exception() for each in waiting)


def test_a_server_that_falls_silent_gives_an_error_and_is_used_again_when_it_speaks(
    postgres, monkeypatch
):
    for name, seconds in (("ANSWER_SECONDS", 0.3), ("RECONNECT_SECONDS", 0.2)):
        monkeypatch.setattr(f"turnfold.store.postgres.{name}", seconds)
    flowing = threading.Event()
    flowing.set()
    with relay(postgres.port, flowing) as port:
        store = postgres.new_store().replace(f":{postgres.port}/", f":{port}/")
        conversation = turnfold.open("c", store=store)
        connect(store).limit_waiting(0.2)
        conversation.user("before")
        flowing.clear()
        with pytest.raises(StoreError, match="gave no answer"):
            conversation.user("lost")
        with pytest.raises(StoreError, match="cannot be reached"):
            connect(conversation._log.database).ping()
        flowing.set()
        connect(store).limit_waiting(60)
        conversation.user("after")
        assert [message.content for message in conversation.messages] == ["before", "after"]


def test_a_change_to_a_project_that_is_cut_off_is_made_again(postgres, monkeypatch):
    store, send = postgres.new_store(), Link._send
    projects.set_budget("p", 10, store=store)

    def cut_off(link, sql, parameters):
        if sql.startswith("UPDATE turnfold_projects"):
            monkeypatch.undo()
            send(link, "SELECT pg_terminate_backend(pg_backend_pid())", None)
        return send(link, sql, parameters)

    monkeypatch.setattr(Link, "_send", cut_off)
    projects.add_items("p", {"name": "once", "tokens": 1}, store=store)
    assert Link._send is send and projects.calculate_budget("p", store=store).used_tokens == 1


def test_it_works_behind_a_pooler_and_leaves_nothing_on_its_connections(postgres):
    with pgbouncer(postgres) as store:
        assert faults.race_writers(store, 4, 10)["stored"] == 40
        assert query(store, "SHOW lock_timeout") == [("0",)]
        assert query(store, "SELECT name FROM pg_prepared_statements") == []


def test_errors_that_callers_may_see_name_no_host_or_user(postgres):
    store = postgres.new_store()
    for _ in ("before there is a store", "and after"):
        with pytest.raises(turnfold.NotFound) as raised:
            turnfold.open("absent", store=store, create=False)
        assert "127.0.0.1" not in str(raised.value) and "tester" not in str(raised.value)
        turnfold.open("c", store=store)
