import os
import poplib
import re
import signal
import subprocess
import tempfile

import pytest

import turnfold
from tests.support.commands import command
from turnfold.cli import demo_agent


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working folder, which also takes temporary files and the default store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path


def test_the_demo_is_really_killed_and_leaves_nothing_behind(empty_folder, monkeypatch):
    started = []

    class Watched(subprocess.Popen):
        def __enter__(self):
            started.append(self)
            return self

    monkeypatch.setattr(subprocess, "Popen", Watched)
    ran = command("demo")
    killed, resumed = started
    assert (ran.status, ran.err, resumed.returncode) == (0, "", 0)
    assert killed.returncode == (-signal.SIGKILL if os.name == "posix" else 1)
    assert f"Process {killed.pid} is killed" in ran.out
    assert "A scripted agent" in ran.out
    story, next_steps = ran.out.split("\nNext\n")
    assert " demo --open" in next_steps
    assert max(map(len, story.splitlines())) <= 80
    assert list(empty_folder.iterdir()) == []


def test_what_the_demo_tells_is_what_its_conversation_holds(empty_folder):
    told = " ".join(command("demo", "--save").out.split())
    demo = turnfold.open("demo")
    prompts = [demo.prompt_at(n) for n in range(1, demo.prompt_count + 1)]
    folds = sum(bool(prompt.fold_reason) for prompt in prompts)
    assert folds >= 2
    assert f"{max(prompt.tokens for prompt in prompts):,} tokens of 8,000" in told
    assert f"over {len(prompts)} calls and {folds} folds" in told

    assert sum("outcome unknown" in message.text for message in demo.messages) == 1
    assert demo.loops.get_loop_summary()["total_loops"] == 1
    assert [subtask.status for subtask in demo.plan.goal.tasks[0].subtasks] == ["completed"] * 5
    limits = {each["module"]: each["bytes"] for each in demo.values.get_history("limits")}
    assert limits["poplib.py"] == poplib._MAXLINE

    quoted = demo.messages[-1].content
    path, ref = re.search(r"with which (\S+) refuses.* recalls (\w+)\.", told).groups()
    assert quoted.startswith("raise ")
    assert quoted in (demo_agent.LIBRARY / path).read_text("utf-8")
    assert quoted in demo.recall(ref)
    assert "no longer in the prompt" in told


def test_a_python_without_its_source_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr("turnfold.cli.demo.LIBRARY", tmp_path)
    assert "lacks it" in command("demo").problem
