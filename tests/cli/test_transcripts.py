import gzip
import json
import os
from pathlib import Path

import pytest

import turnfold
from tests.support import validators
from tests.support.commands import command
from tests.support.runs import as_lines, chat_run, saved, step
from turnfold.replay.transcripts import whole

CHECKS = {
    "openai": validators.check_openai,
    "responses": validators.check_responses,
    "anthropic": validators.check_anthropic,
    "gemini": validators.check_gemini,
}


def request(format, steps=30):
    return whole(turnfold.open(store=":memory:").extend(chat_run(steps)[:-1]), format)


def test_replay_shows_the_figures_of_its_json_within_80_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    path = saved(tmp_path, chat_run(100))
    ran, report = (command("replay", path, "--budget", "3k", *more) for more in ([], ["--json"]))
    rows = [line.split() for line in ran.out.splitlines()]
    policies = report.json["policies"].values()
    assert ["peak", "tokens", *(f"{p['peak_tokens']:,}" for p in policies)] in rows
    assert ["bill", *(f"{p['bill']}%" for p in policies)] in rows
    assert all(word in ran.out for word in ("cache share", "starved calls", "█", "▲", "--open"))
    assert ran.out.splitlines()[-1] == "Best: --budget 3k."
    assert max(map(len, ran.out.splitlines())) <= 80
    assert ran.err == f"[1/1] {path}: 101 calls\n"


def test_replay_touches_no_store_unless_asked(tmp_path):
    assert command("replay", saved(tmp_path, chat_run())).status == 0
    assert not Path(os.environ["TURNFOLD_STORE"]).exists()


@pytest.mark.parametrize("budget", ["32000", "32k", "32K", "32,000"])
def test_a_budget_can_be_typed_in_several_ways(tmp_path, budget):
    path = saved(tmp_path, chat_run(1))
    assert command("replay", path, "--budget", budget, "--json").json["budget"] == 32_000


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--budget", "lots"], "as in 32000 or 32k"),
        (["--budget", "20"], "Raise it to at least"),
        (["--cache-read", "nan"], "A price must be"),
        (["--cache-write", "-1"], "A price must be"),
    ],
)
def test_replay_refuses_a_bad_option_in_one_line(tmp_path, options, named):
    assert named in command("replay", saved(tmp_path, chat_run()), *options).problem


def test_the_cheaper_a_cached_token_the_less_a_fold_saves(tmp_path):
    def bill(price):
        options = "--budget", "2k", "--json", "--cache-read", price
        ran = command("replay", saved(tmp_path, chat_run(30)), *options)
        return ran.json["policies"]["turnfold"]["bill"]

    assert bill(1) < 100 < bill(0)


def test_rules_for_results_reach_the_replay(tmp_path):
    path = saved(tmp_path, chat_run(30))
    plain, ruled = (
        command("replay", path, "--json", *more).json for more in ([], ["--results", "read=latest"])
    )
    assert plain["budget"] == "auto"
    assert (
        ruled["policies"]["turnfold"]["peak_tokens"]
        < plain["policies"]["turnfold"]["peak_tokens"] / 2
    )


def test_history_that_forks_share_is_counted_once(tmp_path):
    def session(*turns):
        said = [(role, f"{role} {turn}") for turn in turns for role in ("user", "assistant")]
        return as_lines({"type": role, "message": {"content": text}} for role, text in said)

    for name, turns in {"a": (1, 2, 3, 4), "b": (1, 2, 3), "c": (1, 2, 5), "d": (6, 6)}.items():
        saved(tmp_path, session(*turns), f"logs/{name}.jsonl")
    report = command("replay", tmp_path / "logs", "--json").json
    assert [run["calls"] for run in report["runs"]] == [4, 0, 1, 2]


def test_an_export_is_replayed_with_its_pins_and_its_other_state_is_named(tmp_path):
    source = turnfold.open("till")
    source.pin("Never close the shop.")
    source.plan.load_or_init("Mend it")
    source.extend(chat_run(1))
    exported = command("export", "till").out
    ran = command("replay", "-", "--name", "again", stdin=exported)
    assert "Never close the shop." in str(turnfold.open("again").prompt_at(1).to_openai())
    assert "plan event" in ran.err
    assert "1 pin" in command("fit", "-", stdin=exported).err


@pytest.mark.parametrize("format", CHECKS)
def test_replay_stays_within_the_budget_in_each_format(format):
    body = json.dumps(request(format))
    report = command("replay", "-", "--budget", "2k", "--json", stdin=body).json
    ours = report["policies"]["turnfold"]
    assert report["calls"] == 30
    assert ours["folds"] > 0
    assert 1_000 < ours["peak_tokens"] <= 2_000 < report["policies"]["client"]["peak_tokens"]


def test_replay_walks_a_folder_and_tells_of_all_that_it_passes_over(tmp_path):
    saved(tmp_path, chat_run(1), "logs/a.json")
    saved(tmp_path, gzip.compress(as_lines(chat_run(2)).encode()), "logs/deep/b.JSONL.gz")
    saved(tmp_path, {"name": "a package"}, "logs/package.json")
    saved(tmp_path, "Notes", "logs/README.md")
    ran = command("replay", tmp_path / "logs", "--json")
    assert [run["calls"] for run in ran.json["runs"]] == [2, 3]
    assert [Path(each["source"]).name for each in ran.json["skipped"]] == ["package.json"]
    assert "package.json holds no messages" in ran.err
    assert "Left out: 1 other file." in ran.err


def test_a_broken_file_fails_the_replay_but_the_others_are_measured(tmp_path):
    saved(tmp_path, as_lines(chat_run())[:-5], "logs/a.jsonl")
    saved(tmp_path, chat_run(), "logs/b.json")
    ran = command("replay", tmp_path / "logs", "--json")
    assert (ran.status, json.loads(ran.out)["calls"]) == (1, 4)
    assert "a.jsonl, line 9: the last line is cut short" in ran.err


def test_a_run_without_a_reply_has_nothing_to_measure(tmp_path):
    assert "no call to measure" in command("replay", saved(tmp_path, chat_run()[:2])).out


def test_replay_reports_loops_as_plain_text(tmp_path):
    stuck = [m for n in range(5) for m in step(n, {"x": "[red]a"}, "No.", "\x1b[2Jmake")]
    ran = command("replay", saved(tmp_path, [*chat_run(0)[:-1], *stuck]))
    assert "1 loop seen, which wasted 4 tool calls" in ran.out
    assert "[red]a" in ran.out
    assert "\x1b" not in ran.out


def test_a_saved_replay_has_every_prompt_and_overwrites_nothing(tmp_path, store):
    path = saved(tmp_path, chat_run(20), "till.json")
    options = ("--budget", "2k", "--save", "--store", store, "--json")
    first, second = (command("replay", path, *options).json["runs"][0] for _ in range(2))
    assert [first["saved_as"], second["saved_as"]] == ["till", "till-2"]
    kept = turnfold.open("till", store=store)
    assert [message.original for message in kept.messages] == chat_run(20)
    assert (kept.prompt_count, kept.budget) == (21, 2_000)


def test_open_saves_and_starts_the_inspector_on_the_longest_run(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr("turnfold.cli.replay.open_inspector", lambda *given: opened.append(given))
    paths = [saved(tmp_path, chat_run(steps), f"{steps}.json") for steps in (1, 3, 2)]
    assert command("replay", *paths, "--open", "--port", 9000).status == 0
    assert (opened, turnfold.conversations()) == ([(None, "3", 9000)], ["1", "2", "3"])


@pytest.mark.parametrize("format", CHECKS)
def test_fit_gives_a_request_back_with_its_other_fields(tmp_path, format):
    body = {**request(format), "model": "m", "temperature": 0}
    fitted = command("fit", saved(tmp_path, body), "--budget", "2,000").json
    CHECKS[format](fitted)
    assert validators.count_tokens(fitted) <= 2_000 < validators.count_tokens(body)
    key = {"responses": "input", "gemini": "contents"}.get(format, "messages")
    assert {**fitted, key: None} == {**body, key: None}


def test_fit_reads_standard_input_and_gives_a_list_for_a_list():
    assert command("fit", "-", "--budget", "8k", stdin=as_lines(chat_run())).json == chat_run()
    short = command("fit", "-", "--budget", "1k", stdin=json.dumps(chat_run(20))).json
    assert short == turnfold.fit(chat_run(20), 1_000)


def test_fit_takes_rules_for_results():
    first = chat_run(20)[3]["content"]
    options = ("--budget", "3k", "--results", "read=latest")
    short = command("fit", "-", *options, stdin=json.dumps(chat_run(20))).json
    assert sum(message["content"] in (first, chat_run(20)[-4]["content"]) for message in short) == 0


def test_fit_counts_the_system_prompt_beside_the_messages():
    body = {"instructions": "Be careful. " * 500, "input": "Hello"}
    assert "Raise it" in command("fit", "-", "--budget", "1k", stdin=json.dumps(body)).problem
