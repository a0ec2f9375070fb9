import asyncio
import functools
import socket
import threading
import traceback

import pytest

import turnfold
from tests.support import faults
from tests.support.stores import PASSWORD
from turnfold.errors import InvalidInput, StoreError
from turnfold.store import upkeep
from turnfold.store.connections import Interrupted, Link
from turnfold.store.database import connect


def contents(store):
    return [message.content for message in turnfold.open("c", store=store).messages]


def test_kills_lose_nothing_that_was_acknowledged(store):
    assert faults.kill_agents(store, kills=6)["acknowledged"] >= 6


def test_four_processes_all_reach_one_conversation(store):
    assert faults.race_writers(store, 4, 25) == {"writers": 4, "stored": 100, "calls repeated": 0}


def test_sixteen_processes_make_one_file_and_wait_their_turn(tmp_path):
    assert faults.race_writers(str(tmp_path / "new" / "s.db"), 16, 5)["stored"] == 80


def test_writers_carry_on_while_postgres_restarts(postgres):
    counts = faults.race_writers(postgres.new_store(), 16, 10, names=16, upsets=[postgres.restart])
    assert (counts["stored"], counts["calls repeated"]) == (160, 0)


def test_a_forked_child_can_use_its_parents_conversation_while_a_thread_does_too(store):
    conversation, done, written = turnfold.open("c", store=store), threading.Event(), []

    def keep_writing():
        while not done.wait(0.001):
            written.append(conversation.user(f"parent {len(written)}").content)

    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        for number in range(4):
            child = faults.start(lambda tell, n: tell(conversation.user(n).content), str(number))
            assert faults.hear_rest(*child) == [str(number)]
    finally:
        done.set()
        thread.join()
    assert sorted(contents(store)) == sorted([*written, *"0123"])


def test_cancelled_async_calls_are_stored_whole_or_not_at_all(store):
    conversation = turnfold.open("c", store=store)

    async def cancel_many():
        for number in range(20):
            pair = [{"role": role, "content": str(number)} for role in ("user", "assistant")]
            task = asyncio.ensure_future(conversation.aio.extend(pair))
            await asyncio.sleep(number % 4 / 2_000)
            task.cancel()
        await conversation.aio.extend([{"role": "user", "content": "last"}] * 2)

    asyncio.run(cancel_many())
    stored = contents(store)
    assert stored[::2] == stored[1::2] and stored.count("last") == 2
    assert upkeep.check(connect(store)).problems == []


def elsewhere(store):
    """The same store through other connections and queues, as on another machine."""
    return f"{store}&keepalives=1"


def drop_connections(postgres):
    mine = "pg_stat_activity WHERE application_name = 'turnfold'"
    postgres.execute(f"SELECT pg_terminate_backend(pid, 60000) FROM {mine} AND state <> 'idle'")


def test_an_append_that_is_cut_off_is_tried_again(postgres):
    store = postgres.new_store()
    conversation = turnfold.open("c", store=store)
    with conversation._log.writing():
        for text in ("cut before a statement", "cut before the commit"):
            conversation.user(text)
            drop_connections(postgres)
    assert contents(store) == ["cut before a statement", "cut before the commit"]


def test_a_cut_off_transaction_stores_nothing_if_another_writer_came_between(postgres):
    store = postgres.new_store()
    conversation, other = (
        turnfold.open("c", store=store),
        turnfold.open("c", store=elsewhere(store)),
    )
    with pytest.raises(Interrupted, match="Nothing of this call"), conversation._log.writing():
        conversation.user("mine")
        drop_connections(postgres)
        thread = threading.Thread(target=functools.partial(other.user, "theirs"))
        thread.start()
        thread.join()
    assert [message.content for message in conversation.messages] == ["theirs"]


def test_a_commit_whose_answer_is_lost_is_stored_once(postgres, monkeypatch):
    store, send = postgres.new_store(), Link._send
    conversation = turnfold.open("c", store=store)

    def lose_the_answer(link, sql, parameters):
        rows = send(link, sql, parameters)
        if sql == "COMMIT":
            monkeypatch.undo()
            send(link, "SELECT pg_terminate_backend(pg_backend_pid())", None)
        return rows

    monkeypatch.setattr(Link, "_send", lose_the_answer)
    conversation.user("once")
    assert Link._send is send and contents(store) == ["once"]


def test_a_server_that_stays_down_gives_an_error_until_it_is_back(postgres, monkeypatch):
    monkeypatch.setattr("turnfold.store.postgres.RECONNECT_SECONDS", 0.05)
    store = postgres.new_store()
    conversation = turnfold.open("c", store=store)
    postgres.stop()
    try:
        with pytest.raises(StoreError, match="cannot be reached"):
            conversation.user("lost")
    finally:
        postgres.start()
    conversation.user("kept")
    assert contents(store) == ["kept"]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:SECRET@127.0.0.1:{port}/postgres",
        "postgres://tester@127.0.0.1:{port}/postgres?password=SECRET",
        "postgresql+psycopg://tester:SECRET@127.0.0.1:{closed}/postgres",
        "postgresql://tester:a@SECRET@127.0.0.1:{closed}/postgres",
        "postgresql://tester:a/SECRET@127.0.0.1:{closed}/postgres",
        "postgresql://tester:SECRET%zz@127.0.0.1:{closed}/postgres",
        "mysql://tester:SECRET@127.0.0.1:{closed}/db",
        "host=127.0.0.1 port={closed} password=SECRET",
    ],
)
def test_no_error_shows_the_password(postgres, url):
    with socket.socket() as deaf, pytest.raises((StoreError, InvalidInput)) as raised:
        deaf.bind(("127.0.0.1", 0))
        turnfold.open(store=url.format(port=postgres.port, closed=deaf.getsockname()[1]))
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_the_place_of_a_store_has_no_password(postgres):
    place = connect(postgres.new_store()).place
    assert place == postgres.url.replace(f":{PASSWORD}", "")
