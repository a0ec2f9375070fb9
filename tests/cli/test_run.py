"""`turnfold run` and `turnfold chat` as processes, with a scripted model and the real kernel."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import command
from tests.support.planners import agent, plan, python
from tests.support.standin import Call, Failure, Reply, StandIn

# A shell's background job inherits SIGINT as ignored, and Python would then leave it so.
MAIN = """import signal, turnfold.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
turnfold.cli.main()"""


@pytest.fixture(autouse=True)
def _work_folders_stay_out_of_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launch():
    def launch(provider, *options, stderr=subprocess.PIPE, words=("run", "Count it")):
        command = [sys.executable, "-c", MAIN, *words, *server(provider), *options]
        environment = os.environ | {"OPENAI_API_KEY": "scripted", "TERM": "xterm"}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.Popen(command, env=environment, text=True, **streams)

    return launch


def server(provider):
    return "--model", "scripted", "--base-url", provider.openai_url, "--unsafe-run-unconfined"


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


@pytest.mark.parametrize(
    ("stop", "code", "parallel"), [(signal.SIGKILL, -9, "1"), (signal.SIGINT, 130, "2")]
)
def test_the_same_command_resumes_at_the_same_subtask(launch, tmp_path, stop, code, parallel):
    (tmp_path / "data.txt").write_text("one two three")
    once = python("print(len(open('data.txt').read().split()), file=open('count.txt', 'a'))")
    script = agent(
        [plan("First"), plan("Second", task="Later")],
        closing=["There are three."],
        First=[once, "Counted."],
        Second=[Reply("Three words.", stall_after=0)],
    )
    options = ("--file", "data.txt", "--window", "4k", "--json", "--parallel", parallel)
    with StandIn(script) as provider:
        first = launch(provider, *options)
        assert provider.stalled.wait(120)
        kernels = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(stop)
        assert finish(first)[0] == code
        provider.resume.set()
        status, out, err = finish(launch(provider, *options))
    outcome = json.loads(out)
    assert (status, outcome["answer"], outcome["steps"]) == (0, "There are three.", 2)
    assert provider.requests[-2].text.count("Subtask 2.1.") == 1
    assert "variables and imports are gone" in provider.requests[-1].text
    assert (tmp_path / outcome["files"][0]).read_text() == "3\n"
    assert "✓ 1.1 First" in err
    assert "step 1 of 100" in err
    assert kernels
    for kernel in kernels:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert kernel.status() == psutil.STATUS_ZOMBIE


def test_a_second_run_in_the_same_folder_is_refused_and_a_limit_has_its_own_code(launch):
    with StandIn([Reply(calls=[plan("Work")], stall_after=0)]) as provider:
        first = launch(provider, "--max-steps", "1")
        assert provider.stalled.wait(120)
        status, _, err = finish(launch(provider))
        assert (status, "Another run is working" in err) == (1, True)
        provider.resume.set()
        status, out, err = finish(first)
    assert (status, out) == (3, "")
    assert "step limit of 1" in err


def test_a_terminal_shows_the_plan_and_the_budget_and_a_failure_exits_with_1(launch):
    ours, theirs = os.openpty()
    with StandIn(agent(plan("Work"), Work=["Done.\x1b]0;title\x07"])) as provider:
        process = launch(provider, "--expect", "out.png", "--max-replans", "0", stderr=theirs)
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4_096):
                shown += chunk
        os.close(ours)
        assert finish(process)[0] == 1
    for text in (
        "▶ 1.1 Work",
        "└── → 1.1 Work [",
        "✓ 1.1 Work",
        "step 3 of 100",
        " of 32,000",
        "out.png exists",
    ):
        assert text in shown.decode()


def test_a_wrong_model_name_is_one_line(launch):
    with StandIn([Failure(404, "model not found")]) as provider:
        status, _, err = finish(launch(provider))
    assert status == 1
    assert err.count("\n") == 1
    assert "has no model 'scripted'" in err


@pytest.mark.parametrize("path", ["../out.png", "."])
def test_an_expected_file_outside_the_work_folder_is_refused_at_once(tmp_path, path):
    with StandIn([]) as provider:
        ran = command(
            "run", "Plot", *server(provider), "--workdir", tmp_path / "work", "--expect", path
        )
    assert "is not in the work folder" in ran.problem
    assert not provider.requests


def test_an_expected_file_may_be_named_as_the_user_sees_it(tmp_path):
    write = Call("write_file", {"path": "out.txt", "content": "text"})
    with StandIn(agent(plan("Work"), Work=[write, "Done."])) as provider:
        made = tmp_path / "work" / "out.txt"
        ran = command(
            "run", "Write", *server(provider), "--workdir", made.parent, "--expect", made, "--json"
        )
    assert (ran.json["status"], ran.json["files"]) == ("completed", [str(made)])


def test_a_failing_check_fails_the_run_and_a_question_has_its_own_code():
    with StandIn(["Done.", "Which file?"]) as provider:
        options = ("--check", "echo two failed; exit 1", "--max-replans", "0")
        failed = command("run", "Mend it", *server(provider), *options)
        asked = command("run", "Sum it", *server(provider), "--name", "a b")
    assert (failed.status, failed.out, "exit code 1: two failed" in failed.err) == (1, "", True)
    assert (asked.status, asked.out, "--name 'a b'" in asked.err) == (4, "Which file?\n", True)


def test_a_run_needs_a_goal_and_a_store_out_of_the_models_reach():
    with StandIn([]) as provider:
        assert command("run", *server(provider)).status == 2
        ran = command("run", "Go", *server(provider), "--workdir", ".", "--store", "all.db")
    assert "where the model could read it" in ran.problem


def test_a_chat_takes_files_along_the_way_and_outlasts_mistakes(tmp_path):
    (tmp_path / "my data.csv").write_text("x\n1\n")
    typed = (
        "\n/file none.csv\n/file my data.csv\n/oops\n/resume\nSum it\n/resume\n/plan\n/quit\nUnsaid"
    )
    with StandIn(["Hello.\x1b[2J", Failure(400, "overloaded"), "It is 1."]) as provider:
        ran = command("chat", "Hi", *server(provider), stdin=typed)
        assert (ran.status, ran.out) == (0, "Hello.\\x1b[2J\nIt is 1.\n")
        assert command("chat", *server(provider), stdin="Thanks!").status == 0
    for text in ("no readable file", "Added", "nothing to resume", "overloaded", "no plan"):
        assert text in ran.err
    assert len(provider.requests) == 4
    assert all(text in provider.requests[-1].text for text in ("my data.csv", "It is 1."))


def test_a_chat_streams_and_ctrl_c_ends_only_the_reply(launch):
    with StandIn([Reply("Once upon a time", stall_after=2), "The end."]) as provider:
        chat = launch(provider, words=("chat", "Tell a story"))
        assert chat.stdout.read(4) == "Once"
        chat.send_signal(signal.SIGINT)
        assert provider.requests[0].hung_up.wait(120)
        out, err = chat.communicate("/resume\n", timeout=120)
    assert (chat.returncode, "The end." in out, "Interrupted. /resume" in err) == (0, True, True)
    assert provider.requests[1].turns == provider.requests[0].turns
