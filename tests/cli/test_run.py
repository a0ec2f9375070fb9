"""`turnfold run` as a real process, with a scripted model and the real kernel."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import command
from tests.support.planners import agent, plan, python, subtask
from tests.support.standin import Call, Failure, Reply, StandIn


@pytest.fixture
def launch(tmp_path):
    def launch(provider, *options, stderr=subprocess.PIPE):
        command = [sys.executable, "-m", "turnfold", "run", "Count it", "--model", "scripted"]
        command += ["--base-url", provider.openai_url, "--unsafe-run-unconfined", *options]
        environment = os.environ | {"OPENAI_API_KEY": "scripted", "TERM": "xterm"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **streams)

    return launch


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
        plan(subtask("First", ["count.txt"]), "Second"),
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
    assert (status, outcome["answer"], outcome["steps"]) == (0, "Three words.", 1)
    assert provider.requests[-1].text.count("subtask 1.2 now") == 1
    assert "variables and imports are gone" in provider.requests[-1].text
    assert (tmp_path / outcome["files"][0]).read_text() == "3\n"
    assert "✓ 1.1 First" in err
    assert "step 1 of 100" in err
    assert kernels
    for kernel in kernels:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert kernel.status() == psutil.STATUS_ZOMBIE


def test_a_second_run_in_the_same_folder_is_refused_and_a_limit_has_its_own_code(launch):
    with StandIn([Reply(plan("Work"), stall_after=0)]) as provider:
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
        "✗ 1.1 Work",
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
        server = ("--model", "scripted", "--base-url", provider.openai_url)
        ran = command("run", "Plot", *server, "--workdir", tmp_path / "work", "--expect", path)
    assert "is not in the work folder" in ran.problem
    assert not provider.requests


def test_an_expected_file_may_be_named_as_the_user_sees_it(tmp_path):
    write = Call("write_file", {"path": "out.txt", "content": "text"})
    with StandIn(agent(plan("Work"), Work=[write, "Done."])) as provider:
        server = ("--model", "scripted", "--base-url", provider.openai_url)
        made = tmp_path / "work" / "out.txt"
        ran = command("run", "Write", *server, "--workdir", made.parent, "--expect", made, "--json")
    assert (ran.json["status"], ran.json["files"]) == ("completed", [str(made)])
