import gc
import os
import random
import resource
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import turnfold
from tests.support import faults
from tests.support.stores import query
from turnfold.errors import InvalidInput, NotFound, StoreError
from turnfold.store import database, upkeep
from turnfold.store.database import connect


@pytest.fixture
def file(tmp_path):
    return tmp_path / "store.db"


def contents(store):
    return [message.content for message in turnfold.open("c", store=store).messages]


def closed_store(file):
    conversation = turnfold.open("c", store=f"{file}.live")
    conversation.user("kept")
    upkeep.back_up(conversation._log.database, file)


def test_a_full_disk_is_a_clear_error_and_writing_resumes_once_there_is_room(file):
    def fill(tell):
        conversation, chance = turnfold.open("c", store=file), random.Random(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, most))
        try:
            while True:
                tell(conversation.user(chance.randbytes(9_000).hex()).content)
        except StoreError as error:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            tell(conversation.user(str(error)).content)

    acknowledged = faults.hear_rest(*faults.start(fill))
    assert "disk is not full" in acknowledged[-1] and contents(file) == acknowledged
    assert upkeep.check(connect(file)).problems == []


def test_a_read_only_folder_is_a_clear_error_and_a_backup_there_can_be_read():
    def as_a_plain_user(tell, folder):
        if os.geteuid() == 0:
            os.setuid(65_534)
        tell(contents(folder / "old.db"))
        for name in ("new.db", "old.db"):
            with pytest.raises(StoreError) as raised:
                turnfold.open("c", store=folder / name).user("more")
            tell(str(raised.value))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        closed_store(folder / "old.db")
        before = (folder / "old.db").read_bytes()
        (folder / "old.db").chmod(0o444)
        folder.chmod(0o555)
        read, new, old = faults.hear_rest(*faults.start(as_a_plain_user, folder))
        assert read == ["kept"] and "Permission denied" in new and "cannot be written" in old
        assert (folder / "old.db").read_bytes() == before


def newer(file):
    closed_store(file)
    query(str(file), "UPDATE turnfold_format SET version_num = '9999'")


def cut_short(file):
    closed_store(file)
    os.truncate(file, 5_000)


def garbled(file):
    closed_store(file)
    file.write_bytes(file.read_bytes().replace(b"CREATE INDEX", b"CREATE \xffNDEX"))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_text("my notes\n" * 200), "not a turnfold store"),
        (lambda file: file.write_text("x"), "not a turnfold store"),
        (lambda file: query(str(file), "CREATE TABLE orders (id)"), "another program's database"),
        (newer, "from a newer turnfold"),
        (cut_short, "is damaged"),
        (garbled, "is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_as_it_was(file, make, cause):
    make(file)
    before = file.read_bytes(), file.stat().st_mode, sorted(file.parent.iterdir())
    with pytest.raises(StoreError, match=cause):
        turnfold.open("c", store=file)
    assert (file.read_bytes(), file.stat().st_mode, sorted(file.parent.iterdir())) == before


def test_a_store_that_is_deleted_while_in_use_is_noticed(file):
    old = turnfold.open("c", store=file)
    old.user("gone")
    file.unlink()
    with pytest.raises(StoreError, match="deleted or moved"):
        old.user("into the void")
    turnfold.open("c", store=file).user("anew")
    with pytest.raises(NotFound):
        old.user("into a stranger")
    assert contents(file) == ["anew"]


def test_a_store_that_is_replaced_by_its_backup_is_followed(file):
    conversation = turnfold.open("c", store=file)
    conversation.user("backed up")
    upkeep.back_up(connect(file), file.with_name("copy.db"))
    conversation.user("later")
    file.with_name("copy.db").replace(file)
    conversation.user("restored")
    assert [message.content for message in conversation.messages] == ["backed up", "restored"]
    assert upkeep.check(connect(file)).problems == []


@pytest.mark.parametrize("place", [".turnfold/turnfold.db", "a [1]*.db", "old/a.db", "new/a.db"])
def test_a_store_is_private_and_out_of_git_and_hides_nothing_else(tmp_path, place):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "old").mkdir()
    file = tmp_path / place
    turnfold.open("c", store=file).user("private")
    modes = [Path(f"{file}{end}").stat().st_mode & 0o777 for end in ("", "-wal", "-shm")]
    assert modes == [0o600] * 3
    mine = file.with_name("a 1x.db")
    mine.touch()
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path)
    assert listed.decode().splitlines() == [str(mine.relative_to(tmp_path))]


def test_a_store_is_never_made_where_git_would_see_it(tmp_path):
    def on_a_full_disk(tell):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        with pytest.raises(StoreError, match="cannot be made"):
            turnfold.open("c", store=file)
        tell("refused")

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    file, exclude = tmp_path / "s.db", tmp_path / ".git" / "info" / "exclude"
    before = exclude.read_bytes()
    assert faults.hear_rest(*faults.start(on_a_full_disk)) == ["refused"]
    assert not file.exists() and exclude.read_bytes() == before


def test_a_store_that_is_older_than_its_repository_is_kept_out_once_it_is_opened(tmp_path):
    closed_store(tmp_path / "live" / "s.db")
    (tmp_path / "live" / "s.db").rename(tmp_path / "s.db")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert contents(tmp_path / "s.db") == ["kept"]
    assert not subprocess.check_output(
        ["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path
    )


def test_a_backup_that_has_no_room_names_its_own_file_and_leaves_none(file):
    def on_a_full_disk(tell):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        with pytest.raises(StoreError) as raised:
            upkeep.back_up(connect(file), file.with_name("copy.db"))
        tell(str(raised.value))

    turnfold.open("c", store=file).user("kept")
    (error,) = faults.hear_rest(*faults.start(on_a_full_disk))
    assert "copy.db was not written" in error and not file.with_name("copy.db").exists()


def test_a_cache_is_stored_without_a_flush_and_the_next_commit_has_one(file, monkeypatch):
    monkeypatch.delenv("TURNFOLD_SYNC", raising=False)
    opened = connect(file)
    for flush, level in ((False, 1), (True, 2)):
        with opened.session(write=True, flush=flush):
            assert opened.link.execute("PRAGMA synchronous") == [(level,)]


@pytest.mark.parametrize(("setting", "level"), [("", 2), ("NORMAL", 1)])
def test_the_sync_setting_reaches_sqlite(file, monkeypatch, setting, level):
    monkeypatch.setenv("TURNFOLD_SYNC", setting)
    with (opened := connect(file)).session():
        assert opened.link.execute("PRAGMA synchronous") == [(level,)]


def test_an_unknown_sync_setting_is_refused(file, monkeypatch):
    monkeypatch.setenv("TURNFOLD_SYNC", "ful")
    with pytest.raises(InvalidInput, match="TURNFOLD_SYNC"):
        connect(file)


def test_only_a_few_unused_stores_stay_open(tmp_path):
    held = turnfold.open("c", store=tmp_path / "held.db")
    for number in range(database.KEPT_OPEN + 5):
        turnfold.open("c", store=tmp_path / f"{number}.db")
    gc.collect()
    assert len(list(tmp_path.glob("*-wal"))) == database.KEPT_OPEN + 1
    assert connect(tmp_path / "held.db") is held._log.database


def test_a_store_that_is_let_go_holds_no_file_open_and_still_works(file):
    conversation = turnfold.open("c", store=file)
    conversation.user("before")
    connect(file).let_go()
    assert [path.name for path in file.parent.glob("store.db*")] == ["store.db"]
    conversation.user("after")
    assert contents(file) == ["before", "after"]
