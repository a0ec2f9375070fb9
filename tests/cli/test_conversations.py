import gzip
import json
import os
from pathlib import Path

import pytest

import turnfold
from tests.support import validators
from tests.support.commands import command
from tests.support.runs import as_lines, chat_run, listing, saved

STEERING = "\x1b[2J\x1b]0;title\x07 \x9b31m [bold]marked[/bold] [/oops] \u202eevil \ud800 \0 \r"


@pytest.fixture
def till(store, monkeypatch):
    """A conversation of 13 calls with folds, in the default store."""
    monkeypatch.setenv("TURNFOLD_STORE", store)
    conversation = turnfold.open("till", budget=1_500)
    for message in chat_run(12):
        if message["role"] == "assistant":
            conversation.prompt()
        conversation.append(message)
    return conversation


def test_list_gives_each_conversation_with_its_counts(till):
    turnfold.open("other").user("Hello")
    folds = sum(bool(till.prompt_at(n).fold_reason) for n in range(1, 14))
    other, row = command("list", "--json").json
    assert (other["name"], row["messages"], row["calls"], row["folds"]) == ("other", 27, 13, folds)
    _, line = command("list", "--prefix", "ti").out.splitlines()
    assert line.split()[:4] == ["till", "27", "13", str(folds)]


@pytest.mark.parametrize(
    "arguments",
    ["show a", "timeline a", "search a word", "recall a bb2", "export a", "delete a"],
)
def test_looking_creates_neither_a_store_nor_a_conversation(arguments):
    assert command(*arguments.split()).problem.startswith("turnfold: There is no ")
    assert command("list", "--json").json == []
    assert not Path(os.environ["TURNFOLD_STORE"]).exists()
    turnfold.open("b")
    assert "no conversation named 'a'" in command(*arguments.split()).problem
    assert turnfold.conversations() == ["b"]


def test_show_prints_every_message_with_its_ref(till):
    text = command("show", "till").out
    assert all(f"{message.role} · {message.ref} ·" in text for message in till.messages)
    assert "value_0_19 = compute" in text
    assert [m["original"] for m in command("show", "till", "--json").json["history"]] == chat_run(
        12
    )


def test_show_prints_a_past_prompt_and_builds_no_new_one(till):
    assert command("show", "till", "--call", "9", "--json").json == till.prompt_at(9).to_openai()
    assert (
        command("show", "till", "--format", "anthropic").json == till.prompt_at(13).to_anthropic()
    )
    text = command("show", "till", "--call", "2").out
    assert text.startswith(f"Call 2: {till.prompt_at(2).tokens} of 1,500 tokens")
    assert "value_0_1 " in text
    assert "value_1_1 " not in text
    assert till.prompt_count == 13


def test_explain_gives_the_fate_of_each_message(till):
    outcomes = list(till.prompt_at(13).explain().messages)
    listed = command("show", "till", "--explain", "--json").json["messages"]
    assert [(m["ref"], m["fate"]) for m in listed] == [(m.ref, m.fate) for m in outcomes]
    rows = command("show", "till", "--call", "13", "--explain").out.splitlines()[-len(outcomes) :]
    assert [row.split()[0:4:3] for row in rows] == [[m.ref, m.fate] for m in outcomes]


def test_a_call_or_a_context_that_is_not_there_is_named(till):
    assert "numbered 1 to 13" in command("show", "till", "--call", "14").problem
    assert "no context named 'side'" in command("show", "till", "--context", "side").problem
    assert till.contexts.get_context_names() == ["main"]


def test_search_finds_a_ref_that_recall_prints_whole(till):
    hit = command("search", "till", "value_3_7", "--limit", "3", "--json").json[0]
    assert hit["ref"] in command("search", "till", "value_3_7", '"unclosed').out
    assert command("recall", "till", hit["ref"]).out == till.recall(hit["ref"]) + "\n"
    assert command("recall", "till", till.messages[3].ref).out == listing(0) + "\n"
    assert "Nothing in this conversation" in command("recall", "till", "nope").problem


def test_the_timeline_interleaves_contexts():
    conversation = turnfold.open("work")
    conversation.user("one")
    conversation.contexts.get_context("side").user("two")
    conversation.assistant("three")
    rows = [line.split() for line in command("timeline", "work").out.splitlines()[1:]]
    assert [(row[1], row[-1]) for row in rows[-2:]] == [("side", "two"), ("main", "three")]
    (only,) = command("timeline", "work", "--context", "side", "--json").json
    assert (only["text"], only["timestamp"][-6:]) == ("two", "+00:00")


def test_recorded_text_cannot_steer_the_terminal():
    conversation = turnfold.open("odd")
    ref = conversation.user(STEERING).ref
    conversation.prompt()
    lookers = ["show", "show --call 1", "timeline", "search marked", f"recall {ref}", "export"]
    for looker in lookers:
        verb, *rest = looker.split()
        text = command(verb, "odd", *rest).out
        assert "[bold]marked[/bold]" in text
        assert text.replace("\n", "").isprintable()
    assert command("recall", "odd", ref, "--json").json["text"] == STEERING


def test_delete_erases_only_the_one_named(till):
    turnfold.open("other")
    assert command("delete", "till").status == 0
    assert turnfold.conversations() == ["other"]


@pytest.mark.parametrize("format", ["openai", "responses", "anthropic"])
def test_messages_are_exported_as_a_valid_request_with_nothing_folded(till, format):
    till.user("Thanks")
    ran = command("export", "till", "--format", format)
    getattr(validators, f"check_{format}")(ran.json)
    assert command("import", "-", "--name", "back", stdin=ran.out).status == 0
    back = turnfold.open("back").messages
    assert [(m.role, m.text) for m in back] == [(m.role, m.text) for m in till.messages]


def test_an_export_file_is_private_and_never_replaces_another(till, tmp_path):
    path = tmp_path / "till.jsonl.gz"
    assert command("export", "till", "-o", path) == (0, "", "")
    assert "File exists" in command("export", "till", "-o", path).problem
    assert gzip.decompress(path.read_bytes()).decode() == command("export", "till").out
    assert os.name != "posix" or path.stat().st_mode & 0o077 == 0


def test_an_export_can_be_replayed_under_another_budget(till):
    report = command("replay", "-", "--json", stdin=command("export", "till").out).json
    assert (report["calls"], report["policies"]["turnfold"]["folds"]) == (13, 0)


def test_a_transcript_is_imported_under_its_files_name_and_only_once(tmp_path, store):
    path = saved(tmp_path, chat_run(), "mend.traj.json")
    assert command("import", path, "--store", store).out == "Imported 'mend': 9 messages.\n"
    assert (
        "already a conversation named 'mend'" in command("import", path, "--store", store).problem
    )
    assert [m.original for m in turnfold.open("mend", store=store).messages] == chat_run()


def test_an_import_of_several_runs_stores_all_or_none(tmp_path, store):
    path = saved(tmp_path, as_lines([chat_run(2), chat_run(1)]), "day.jsonl")
    turnfold.open("day-2", store=store)
    assert "'day-2'" in command("import", path, "--store", store).problem
    assert turnfold.conversations(store) == ["day-2"]
    rows = command("import", path, "--store", store, "--name", "eve", "--json").json
    assert [(row["name"], row["messages"]) for row in rows] == [("eve-1", 7), ("eve-2", 5)]


def test_a_failed_import_does_not_even_make_a_store(tmp_path):
    path = saved(tmp_path, as_lines([*chat_run(), {"role": "user"}]))
    assert "line 10: message.content must be" in command("import", path).problem
    assert "--name" in command("import", "-", stdin=json.dumps(chat_run())).problem
    assert not Path(os.environ["TURNFOLD_STORE"]).exists()


def test_export_writes_the_plan_and_loops_as_files(till, tmp_path):
    till.plan.load_or_init("Mend the till")
    assert command("export", "till", "--state", tmp_path / "state").status == 0
    written = sorted(path.name for path in (tmp_path / "state").iterdir())
    assert written == ["history.jsonl", "loops.json", "state.json"]
    assert "Mend the till" in (tmp_path / "state" / "state.json").read_text()
