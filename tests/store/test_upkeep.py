import time

import pytest

import turnfold
from tests.support.commands import command
from tests.support.stores import query
from turnfold.store import journal


def test_check_counts_a_sound_store_and_names_what_is_damaged(store):
    for name in ("a", "b", "c"):
        turnfold.open(name, store=store).extend([{"role": "user", "content": name}] * 2)
    sound = {"ok": True, "conversations": 3, "events": 9, "problems": []}
    assert command("check", "--store", store, "--json").json == sound
    where = "WHERE seq = 2 AND conversation ="
    query(store, f"UPDATE turnfold_events SET body = substr(body, 1, 6) {where} 1")
    query(store, f"DELETE FROM turnfold_events {where} 2")
    ran = command("check", "--store", store)
    assert ran.status == 1
    assert "Event 2 of 'a' is damaged" in ran.out and "Event 2 of 'b' is missing" in ran.out


@pytest.mark.parametrize("words", [["check"], ["backup", "x.db"], ["prune", "--older-than", "1d"]])
def test_upkeep_makes_no_store(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    assert "There is no store at" in command(*words, "--store", "typo/s.db").problem
    assert list(tmp_path.iterdir()) == []


def test_a_backup_of_a_live_store_is_whole_and_private_and_overwrites_nothing(tmp_path):
    turnfold.open("c").user("still in the write-ahead log")
    copy = tmp_path / "backups" / "copy.db"
    assert command("backup", copy).status == 0
    assert copy.stat().st_mode & 0o777 == 0o600
    assert "exists already" in command("backup", copy).problem
    assert turnfold.open("c", store=copy).messages[0].content == "still in the write-ahead log"


def test_prune_goes_by_the_last_event(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_now", lambda: int((time.time() - 40 * 86_400) * 1e6))
        for name in ("idle", "other", "revived"):
            turnfold.open(name, store=store).user("long ago")
    turnfold.open("revived", store=store).user("today")

    def prune(*options):
        return command("prune", "--store", store, "--older-than", *options).out.splitlines()

    assert prune("6w") == prune("999999999w") == ["Deleted 0 conversations."]
    assert prune("30 days", "--dry-run") == ["idle", "other", "Would delete 2 conversations."]
    assert prune("30d", "--prefix", "id") == ["idle", "Deleted 1 conversation."]
    assert turnfold.conversations(store) == ["other", "revived"]


@pytest.mark.parametrize("age", ["6m", "-1d", "soon", "1y"])
def test_an_unclear_age_is_refused(age):
    assert "Give an age" in command("prune", f"--older-than={age}").problem


def test_disk_grows_with_the_text(tmp_path):
    conversation, sizes, raw = turnfold.open("c", budget=8_000), [], 0
    for step in range(600):
        output = "".join(f"{step * line % 997} checked in module {line}\n" for line in range(70))
        conversation.assistant("", [{"name": "test", "arguments": {"run": step}}])
        raw += len(conversation.tool(output).content)
        conversation.prompt()
        if step in (299, 599):
            command("backup", tmp_path / f"{step}.db")
            sizes.append((tmp_path / f"{step}.db").stat().st_size)
    assert sizes[1] < 2.2 * sizes[0] and sizes[1] < 1.5 * raw
