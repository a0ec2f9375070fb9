import base64
import random
import threading

import pytest

import turnfold
from tests.support.stores import query
from turnfold.conversation.conversation import existing
from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.events.core import ContextOpened, Created, Pinned
from turnfold.events.log import Record
from turnfold.state.history import History
from turnfold.store.database import connect
from turnfold.store.journal import Journal


def contents(conversation):
    return [message.content for message in conversation.messages]


def stored_bytes(store):
    tables = ("events", "blobs", "snapshots", "segments")
    sums = (query(store, f"SELECT sum(length(body)) FROM turnfold_{name}") for name in tables)
    return sum(rows[0][0] or 0 for rows in sums)


@pytest.mark.parametrize("padding", [0, 10_000])
def test_nuls_surrogates_and_huge_numbers_come_back_exactly(store, padding):
    text = "a\0b\0 \ud83d lone" + "x" * padding
    message = {"role": "user", "content": text, "extra": {"k\udc80": [2**70, -(2**70), 1.5]}}
    turnfold.open("c", store=store).append(message)
    again = turnfold.open("c", store=store)
    assert again.messages[0].original == message
    sent = again.prompt().to_openai()["messages"][0]["content"]
    assert sent.startswith("a\ufffdb\ufffd \ufffd lone")


def test_an_image_that_is_sent_three_times_is_stored_once(store):
    data = base64.b64encode(random.Random(1).randbytes(1_500_000)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    conversation = turnfold.open("c", store=store)
    for turn in range(3):
        conversation.user([{"type": "text", "text": f"look {turn}"}, image])
        conversation.prompt()
        conversation.assistant("seen")
    assert 1_500_000 < stored_bytes(store) < len(data)
    assert turnfold.open("c", store=store).messages[4].original["content"][1] == image


def test_a_very_long_key_can_be_stored_and_found(store):
    log, key = Journal(connect(store), "c"), random.Random(1).randbytes(5_000).hex()
    with log.writing():
        log.emit(ContextOpened(key))
        log.emit(ContextOpened(key + "x"))
    again = Journal(connect(store), "c")
    with again.reading():
        assert [record.seq for record in again.read("context", key)] == [2]


def test_an_imported_log_keeps_its_mark_and_time(store):
    Journal(connect(store), "c", first=Record(1, 1_000, Created("zz")))
    with pytest.raises(InvalidInput, match="already a conversation"):
        Journal(connect(store), "c", first=Record(1, 5, Created("bb")))
    log = Journal(connect(store), "c")
    with log.writing():
        assert log.emit(Pinned("x"), at=2_000).time == 2_000
        assert (log.ref(2), log.get(1).time) == ("zz2", 1_000)


def test_a_block_that_fails_stores_nothing(store):
    conversation = turnfold.open("c", store=store)
    conversation.user("kept")
    with pytest.raises(KeyboardInterrupt), conversation._log.writing():
        conversation.user("lost")
        conversation.prompt()
        raise KeyboardInterrupt
    conversation.assistant("next")
    assert contents(conversation) == contents(existing("c", store)) == ["kept", "next"]
    assert conversation.prompt().number == 1


def test_an_inner_block_that_fails_takes_back_only_its_own_events(store):
    conversation = turnfold.open("c", store=store)
    with conversation._log.writing():
        conversation.user("before")
        with pytest.raises(ValueError), conversation._log.writing():
            conversation.user("half")
            raise ValueError
        assert contents(conversation) == ["before"]
        conversation.user("after")
    assert contents(conversation) == contents(existing("c", store)) == ["before", "after"]


def test_events_undone_by_an_outer_transaction_are_not_mistaken_for_their_successors(store):
    conversation, other = turnfold.open("c", store=store), turnfold.open("c", store=store)
    with pytest.raises(ValueError), connect(store).session(write=True):
        conversation.user("undone")
        raise ValueError
    other.user("real")
    assert contents(conversation) == ["real"]


def test_a_swallowed_database_error_cannot_commit_half_a_transaction(store):
    conversation = turnfold.open("c", store=store)
    with pytest.raises(StoreError), conversation._log.writing():
        conversation.user("half")
        with pytest.raises(StoreError):
            conversation._log.database.link.execute("SELECT * FROM no_such_table")
    assert contents(conversation) == []


def test_a_reader_is_held_still_while_another_writes_and_snapshots(store, monkeypatch):
    monkeypatch.setattr("turnfold.store.views.SNAPSHOT_EVERY", 3)
    writer = turnfold.open("c", store=store)
    for number in range(10):
        writer.user(str(number))
    reader = Journal(connect(store), "c")
    with reader.reading():
        thread = threading.Thread(target=lambda: [writer.user("later") for _ in range(4)])
        thread.start()
        thread.join()
        assert reader.view(History, "main").length == 10
    with reader.reading():
        assert reader.view(History, "main").length == 14


def test_reopening_reads_a_snapshot_and_not_the_log(store):
    conversation = turnfold.open("c", store=store)
    conversation.extend([{"role": "user", "content": str(number)} for number in range(500)])
    log = Journal(connect(store), "c")
    with log.reading():
        assert log.view(History, "main").length == 500
    assert len(log._records.cached) < 10


def test_a_damaged_snapshot_is_made_again_from_the_log(store):
    conversation = turnfold.open("c", store=store)
    conversation.extend([{"role": "user", "content": str(number)} for number in range(250)])
    query(store, "UPDATE turnfold_snapshots SET body = substr(body, 1, 9)")
    assert len(turnfold.open("c", store=store).messages) == 250


def test_a_handle_does_not_reach_a_new_conversation_of_the_same_name(store):
    old, stale = turnfold.open("c", store=store), turnfold.open("c", store=store)
    old.user("old")
    old.delete()
    turnfold.open("c", store=store).user("new")
    with pytest.raises(NotFound, match="was deleted"):
        stale.user("more")
    assert contents(existing("c", store)) == ["new"]


def test_threads_that_open_and_write_at_once_lose_nothing(store):
    def work(worker):
        for number in range(5):
            turnfold.open("c", store=store).user(f"{worker}-{number}")

    threads = [threading.Thread(target=work, args=(worker,)) for worker in range(40)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = [f"{worker}-{number}" for worker in range(40) for number in range(5)]
    assert sorted(contents(existing("c", store))) == sorted(expected)


def test_looking_makes_no_store(store):
    assert turnfold.conversations(store) == []
    with pytest.raises(NotFound, match="There is no store at"):
        existing("c", store)
    with pytest.raises(NotFound, match="There is no store at"):
        connect(store, create=False)
