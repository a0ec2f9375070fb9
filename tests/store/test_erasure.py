"""What is deleted leaves no trace, however busy the store is and however full its disk."""

import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

import turnfold
from tests.support import faults
from tests.support.stores import everything_in, query
from turnfold import projects
from turnfold.store import erasure, index, scrub, upkeep
from turnfold.store.database import connect


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNFOLD_SYNC", "normal")
    return str(tmp_path / "store.db")


def interleaved(file):
    """Writers who take turns make SQLite move rows between pages, and leave copies behind."""
    chance = random.Random(2)
    users = [turnfold.open(f"zq{n}x", store=file) for n in range(12)]
    with connect(file).session(write=True):
        for _ in range(3_000):
            n = chance.randrange(len(users))
            users[n].values.set(f"zq{n}x-{chance.randrange(99_999)}@example.com", 1)
    return users


def traces(file, upto):
    return [n for n in map(int, re.findall(rb"zq(\d+)x", everything_in(file))) if n < upto]


def test_the_copies_that_sqlite_leaves_are_wiped_without_rewriting_the_file(file, monkeypatch):
    users = interleaved(file)
    with monkeypatch.context() as patch:
        patch.setattr(scrub, "scrub", lambda database, seconds: scrub.make_room(database))
        for gone, user in enumerate(users[:-2], 1):
            user.delete()
            if traces(file, gone):
                break
    assert traces(file, gone), "or this test proves nothing"
    pages = query(file, "PRAGMA page_count")
    for n in range(gone, len(users) - 1):
        users[n].delete()
        assert not traces(file, n + 1)
    assert query(file, "PRAGMA page_count") == pages
    assert upkeep.check(connect(file)).problems == []


def test_other_processes_write_on_meanwhile_and_bring_no_trace_back(file):
    def keep_writing(tell, name):
        conversation, chance, count = turnfold.open(name, store=file), random.Random(name), 0
        while not stop.exists():
            conversation.values.add(f"key{chance.randrange(99_999)}", count := count + 1)
            if count == 1:
                tell("started")
        tell(count)

    users, stop = interleaved(file), Path(file).with_name("stop")
    writers = {name: faults.start(keep_writing, name) for name in ("zq10x", "zq11x")}
    for _, pipe in writers.values():
        faults.hear(pipe)
    try:
        for user in users[:10]:
            user.delete()
    finally:
        stop.touch()
    for name, writer in writers.items():
        (count,) = faults.hear_rest(*writer)
        values = turnfold.open(name, store=file).values
        assert sum(len(values.get_history(key)) for key in values if key[0] == "k") == count
    assert not traces(file, 10) and upkeep.check(connect(file)).problems == []


def test_erasing_keeps_this_process_s_hold_on_the_file(file):
    kept = turnfold.open("kept", store=file)
    turnfold.open("doomed", store=file).delete()
    # A program that believed itself the last to close would take the log away.
    script = "import sqlite3, sys; "
    script += "(c := sqlite3.connect(sys.argv[1])).execute('PRAGMA user_version'); c.close()"
    subprocess.run([sys.executable, "-c", script, file], check=True)
    kept.user("still here")
    assert Path(f"{file}-wal").exists()


def test_a_long_read_delays_the_wiping_which_the_next_opening_finishes(file, monkeypatch):
    monkeypatch.setattr(erasure, "SCRUB_SECONDS", 0)
    monkeypatch.setattr(erasure, "RESUME_SECONDS", 0)
    doomed = turnfold.open("zq1x", store=file)
    with closing(sqlite3.connect(file)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM turnfold_events").fetchall()
        with pytest.warns(UserWarning, match="was deleted, but traces.*long read"):
            doomed.delete()
    assert turnfold.conversations(file) == [] and traces(file, 2)
    turnfold.open("next", store=file)
    assert not traces(file, 2)


@pytest.mark.parametrize("step", ["_purge", "_drop_rows"])
def test_an_erasure_that_is_killed_is_finished_by_the_next_opening(store, monkeypatch, step):
    def die(tell):
        setattr(erasure, step, lambda *_: os._exit(0))
        doomed.delete()

    monkeypatch.setattr(erasure, "RESUME_SECONDS", 0)
    (doomed := turnfold.open("zq1x", store=store)).user("zq1x")
    faults.hear_rest(*faults.start(die))
    assert turnfold.conversations(store) == [] and traces(store, 2)
    with pytest.raises(turnfold.NotFound):
        doomed.user("more")
    turnfold.open("next", store=store)
    assert not traces(store, 2)


@pytest.mark.parametrize("what", ["conversation", "user", "project"])
def test_nothing_is_left_of_a_conversation_a_user_or_a_project(store, monkeypatch, tmp_path, what):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", 10)
    whose = {"user": "zq2x", "project": "zq3x", "memory": True, "store": store}
    projects.add_items("zq3x", {"name": "zq3x", "content": "zq3x"}, store=store)
    doomed, kept = turnfold.open("zq1x", **whose), turnfold.open("kept", store=store, user="bob")
    for number in range(20):
        doomed.user(f"zq1x {number}")
        kept.user(f"harmless {number}")
    (upload := doomed.folder / "upload.txt").write_text("zq1x")
    assert doomed.search("zq1x") and turnfold.open("zq2x", **whose).search("zq1x")
    assert set(traces(store, 4)) == {1, 2, 3}
    if what == "conversation":
        doomed.delete()
    elif what == "user":
        assert turnfold.delete_user("zq2x", store=store) == 2
    else:
        assert projects.delete_project("zq3x", store=store) == 2
    assert not traces(store, {"conversation": 2, "user": 3, "project": 4}[what])
    assert not upload.exists() and len(kept.search("harmless", 30)) == 20


@pytest.mark.parametrize("way", ["remove", "replace", "evict"])
def test_an_item_that_goes_leaves_no_text(store, way):
    projects.add_items("p", {"id": "a", "name": "Card", "content": "zq1x"}, store=store)
    assert traces(store, 2)
    if way == "remove":
        projects.remove_item("p", "a", store=store)
    elif way == "replace":
        projects.update_item("p", "a", content="new", store=store)
    else:
        projects.add_items("p", {"name": "Big", "tokens": 100_000}, evict=True, store=store)
    assert not traces(store, 2)


@pytest.mark.parametrize("table", ["events", "conversations"])
def test_rows_that_will_not_go_end_the_erasure_with_a_warning(file, table):
    doomed = turnfold.open("c", store=file)
    trigger = f"BEFORE DELETE ON turnfold_{table} BEGIN SELECT RAISE(IGNORE); END"
    query(file, f"CREATE TRIGGER as_if_damaged {trigger}")
    with pytest.warns(UserWarning, match="is damaged"):
        doomed.delete()


def test_threads_take_turns_with_the_raw_file_where_folders_cannot_be_locked(file, monkeypatch):
    def slowly(*arguments):
        inside.append(None)
        time.sleep(0.05)
        most.append(len(inside))
        inside.pop()
        return zero_gaps(*arguments)

    inside, most, zero_gaps = [], [], scrub._zero_gaps
    monkeypatch.setattr(scrub, "_zero_gaps", slowly)
    monkeypatch.setattr(scrub.files, "locked", nullcontext)  # as on Windows
    test_threads_can_erase_at_once(file)
    assert max(most) == 1


def test_a_file_that_took_the_store_s_place_is_never_written_raw(file):
    driver = connect(file).driver
    Path(f"{file}.new").write_bytes(b"another")
    Path(f"{file}.new").replace(file)
    with pytest.raises(turnfold.StoreError, match="was replaced"):
        driver.raw()


def test_the_cells_of_a_page_with_a_damaged_header_are_not_taken_for_its_gap():
    header = bytes([0x0D, 0, 0, 0, 1]) + (4_000).to_bytes(2) + b"\0" + (3_000).to_bytes(2)
    assert scrub._gap(header.ljust(4_096, b"x")) == range(10, 3_000)


def test_threads_can_erase_at_once(store):
    doomed = [turnfold.open(f"zq{n}x", store=store, user="ann") for n in range(8)]
    threads = [threading.Thread(target=each.delete) for each in doomed]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not traces(store, 8)


FILL_AND_PRUNE = """
import os, time, turnfold, warnings
from turnfold.store import upkeep
from turnfold.store.database import connect

warnings.simplefilter("error")
store = "/mnt/s.db"
old = turnfold.open("old", store=store)
try:
    while True:
        old.values.set("k", os.urandom({size}))
except turnfold.StoreError as error:
    print(error)
print(list(upkeep.prune(connect(store), time.time_ns() // 1_000)))
turnfold.open("new", store=store).values.set("k", os.urandom(2_000_000))
print(upkeep.check(connect(store)).problems)
"""


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
@pytest.mark.parametrize("size", [5_000, 200_000])
def test_a_store_that_has_filled_its_disk_says_so_and_can_be_pruned(size):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "12000000", "--tmpfs", "/mnt"]
    script = FILL_AND_PRUNE.format(size=size)
    error, *rest = subprocess.check_output([*small_disk, sys.executable, "-c", script]).splitlines()
    assert b"disk that holds /mnt/s.db is full, so nothing of this call was stored" in error
    assert rest == [b"['old']", b"[]"]
