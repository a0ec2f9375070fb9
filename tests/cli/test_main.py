import os
import signal
import subprocess
import sys

import pytest
import typer

import turnfold
from tests.support.commands import command
from tests.support.runs import chat_run, saved
from turnfold.cli import COMMANDS, commands
from turnfold.cli.app import rules_in

TURNFOLD = [sys.executable, "-m", "turnfold"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def test_the_version_is_printed():
    assert command("--version") == (0, f"turnfold {turnfold.__version__}\n", "")


def test_no_arguments_give_the_help():
    assert command() == command("--help")
    assert "replay" in command().out


def test_the_help_lists_every_command_with_the_module_that_has_it():
    loaded = typer.main.get_command(commands()).commands
    homes = {
        name: (each.callback or each.commands["list"].callback) for name, each in loaded.items()
    }
    assert {name: home.__module__.rpartition(".")[2] for name, home in homes.items()} == {
        name: module for name, (module, _) in COMMANDS.items()
    }


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["reply"], "'reply'"),
        (["show"], "turnfold show --help"),
        (["list", "--jsn"], "--jsn"),
        (["show", "a", "--call", "x\x1b[2J"], "--call"),
    ],
)
def test_a_usage_error_is_one_line(arguments, named):
    ran = command(*arguments)
    assert ran.status == 2
    assert named in ran.problem
    assert "\x1b" not in ran.problem


def test_help_loads_nothing_that_is_slow():
    script = (
        "import atexit, sys; from turnfold.cli import main; "
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main(['--help'])"
    )
    ran = subprocess.run([sys.executable, "-c", script], text=True, check=True, **PIPES)
    slow = {"sqlalchemy", "alembic", "toktok", "fastapi", "openai", "anthropic", "rich"}
    assert "typer" in ran.stderr.split()
    assert not slow & set(ran.stderr.split())


@pytest.mark.parametrize("steps", [1, 100])
def test_a_closed_pipe_ends_it_quietly(tmp_path, steps):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*TURNFOLD, "fit", saved(tmp_path, chat_run(steps))]
    ran = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (1, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        ran = subprocess.run([*TURNFOLD, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert ran.returncode == 1
    assert ran.stderr == b"turnfold: Reading or writing failed: No space left on device.\n"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_ends_it_quietly(tmp_path):
    arguments = [*TURNFOLD, "replay", saved(tmp_path, chat_run()), "-"]

    def heed_interrupts():  # a shell's background job inherits them as ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, preexec_fn=heed_interrupts, **PIPES
    ) as process:
        assert process.stderr.readline().startswith(b"[1/2]")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert process.stdout.read() + process.stderr.read() == b""


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_terminal_that_is_not_utf8_gets_stand_ins(tmp_path, encoding):
    path = saved(tmp_path, chat_run(20), "雪.json")
    ran = command("replay", path, "--budget", "2k", encoding=encoding)
    assert ran.status == 0
    assert ran.out.startswith("\\u96ea ")
    assert "####" in ran.out
    assert "\\u2" not in ran.out


def test_rules_for_results_are_given_apart_or_with_commas():
    assert rules_in(["a=keep, b_*=latest", "c=keep"]) == {"a": "keep", "b_*": "latest", "c": "keep"}
    assert rules_in(None) is None
    for wrong in ("keep", "a=drop", "a=keep,"):
        with pytest.raises(turnfold.InvalidInput, match="TOOL=keep"):
            rules_in([wrong])
