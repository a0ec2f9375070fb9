"""The real kernel, in real bubblewrap. Isolation is tried on files and a socket made here."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from turnfold import InvalidInput
from turnfold.runtime import Execution, LocalSandbox, SandboxError
from turnfold.runtime.sandbox import confinement, kernel

needs_bubblewrap = pytest.mark.skipif(
    not confinement.find_bubblewrap(), reason="bubblewrap does not work here"
)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / ".turnfold").mkdir()
    (folder / ".turnfold" / "turnfold.db").write_text("the store")
    (folder / "ipykernel.py").write_text("raise SystemExit('not the real one')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_SECRET", "swordfish")
        sandbox = LocalSandbox(folder, memory_mb=600, output_chars=400, approve=lambda code: True)
        yield sandbox
        sandbox.close()


@pytest.fixture
def unconfined(monkeypatch):
    monkeypatch.setattr(confinement, "find_bubblewrap", lambda: None)


def test_variables_last_from_one_cell_to_the_next(box):
    assert box.run("x = 20\nprint('set')").output == "set\n"
    assert box.run("x + 22").output == "42\n"


def test_code_can_import_from_the_work_folder(box):
    box.write("mine.py", io.BytesIO(b"N = 7"))
    assert box.run("import mine; mine.N").output == "7\n"


def test_an_error_names_the_line_and_keeps_what_was_printed(box):
    execution = box.run("import json\nprint('before')\njson.loads('{')")
    assert execution.output == "before\n"
    assert "line 3\n    json.loads('{')" in execution.error
    assert "JSONDecodeError" in execution.error
    assert "decoder.py" not in execution.error


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("Markdown('Total: 42')", "Total: 42"),
        ("HTML('<b>42</b>')", "<b>42</b>"),
        ("JSON({'total': 42})", '{"total": 42}'),
        ("bar = display(0, display_id=True)\nfor n in range(300): bar.update(n)", "0\n299\n"),
        ("import numpy; numpy.int64(42)", "42\n"),
        ("len?", "number of items"),
    ],
)
def test_all_that_a_cell_shows_is_output(box, code, shown):
    box.run("from IPython.display import HTML, JSON, Markdown")
    assert shown in box.run(code).output


def test_a_jpeg_that_is_shown_is_an_image(box):
    code = """import io, IPython.display, PIL.Image
PIL.Image.new("RGB", (9, 9)).save(file := io.BytesIO(), "JPEG")
IPython.display.Image(file.getvalue())"""
    assert box.run(code).images[0].startswith(b"\xff\xd8")


def test_a_cell_after_exit_gets_a_new_kernel(box):
    assert box.run("gone = 1; print('bye'); exit()") == Execution("bye\n")
    assert box.run("'gone' in dir()").output.endswith("files remain.]\nFalse\n")


def test_ctrl_c_stops_the_code_and_keeps_the_variables(box):
    def interrupt(prompt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        return ""

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        box.run("kept = 2; input()\nwhile True: pass", answer=interrupt)
    signal.signal(signal.SIGUSR1, before)
    assert box.run("kept").output == "2\n"


@needs_bubblewrap
def test_a_new_kernel_finds_the_font_list_built_and_cannot_change_it(box):
    code = """import glob, os
(fonts,) = glob.glob(os.environ["MPLCONFIGDIR"] + "/fontlist-*.json")
print("DejaVu" in open(fonts).read())
open(fonts, "w")"""
    execution = box.run(code, kernel=1)
    assert (execution.output, "Read-only" in execution.error) == ("True\n", True)


def test_the_description_is_what_code_finds(box):
    told = box.describe()
    found = box.run(
        "import os, platform; print(os.getcwd().replace(os.sep, '/'), platform.python_version())"
    )
    assert found.output.split() == [told["folder"], told["python_version"]]
    assert "pandas" in told["packages"]


@needs_bubblewrap
def test_code_sees_only_the_work_folder(box, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    assert box.describe()["folder"] == "/home/user"
    for path in (tmp_path / "private.txt", box.folder / "ipykernel.py", ".turnfold/turnfold.db"):
        assert "FileNotFoundError" in box.run(f"open({str(path)!r})").error
    read_only = "import os, json; os.statvfs(json.__file__).f_flag & os.ST_RDONLY"
    assert box.run(read_only).output == "1\n"


@needs_bubblewrap
def test_code_has_no_network(box):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert "ConnectionRefusedError" in box.run(connect).error


def test_code_gets_none_of_the_users_environment(box):
    assert box.run("import os; 'A_SECRET' in os.environ").output == "False\n"


def test_long_output_keeps_its_beginning_and_end(box):
    output = box.run("for n in range(20_000): print(n)").output
    assert output.startswith("0\n1\n")
    assert output.endswith("19999\n")
    assert "characters of output left out" in output
    assert len(output) < 500


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernel is restarted")
def test_too_much_memory_is_an_error_that_keeps_the_variables(box):
    assert "MemoryError" in box.run("kept = 1; big = bytearray(2**30)").error
    assert box.run("kept").output == "1\n"


def test_the_memory_limit_holds_for_child_processes_together(box):
    child = "import time; b = b'x' * 2**28; time.sleep(100)"
    code = f"""import subprocess, sys
for p in [subprocess.Popen([sys.executable, "-c", {child!r}]) for _ in range(3)]: p.wait()"""
    assert "more than the limit of 600 MB" in box.run(code).error


def test_a_kernel_that_dies_is_restarted_and_the_files_remain(box):
    died = box.run("open('kept.txt', 'w').write('k'); gone = 1; import os; os._exit(1)")
    assert "died" in died.error
    assert box.run("import os; os.path.exists('kept.txt'), 'gone' in dir()").output == (
        "(True, False)\n"
    )


def test_a_kernel_outlives_the_thread_that_started_it_and_has_its_own_variables(box):
    thread = threading.Thread(target=lambda: box.run("lane = 1", kernel=1))
    thread.start()
    thread.join()
    assert "NameError" in box.run("lane").error
    assert box.run("lane", kernel=1).output == "1\n"


def test_slow_code_is_interrupted_and_deaf_code_is_killed(tmp_path, monkeypatch):
    sandbox = LocalSandbox(tmp_path, timeout=2, approve=lambda code: True)
    assert "limit of 2 seconds" in sandbox.run("kept = 1\nwhile True: pass").error
    assert sandbox.run("kept").output == "1\n"
    monkeypatch.setattr("turnfold.runtime.sandbox.kernel.GRACE_SECONDS", 0.2)
    deaf = sandbox.run("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(100)")
    assert "limit of 2 seconds" in deaf.error
    assert "afresh" in deaf.error


def test_a_kernel_that_cannot_start_says_so(tmp_path):
    with pytest.raises(SandboxError, match=r"did not start.*5 MB"):
        LocalSandbox(tmp_path, memory_mb=5, approve=lambda code: True).run("1")


def test_without_bubblewrap_each_execution_needs_a_yes(tmp_path, unconfined):
    asked = []
    sandbox = LocalSandbox(tmp_path, approve=lambda code: asked.append(code) or "yes" in code)
    assert "declined" in sandbox.run("open('no', 'w')").error
    pid = int(sandbox.run("open('yes', 'w'); import os; os.getpid()").output)
    sandbox.close()
    assert len(asked) == 2
    assert list(sandbox.files()) == ["yes"]
    assert sandbox.describe()["folder"] == tmp_path.as_posix()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("transport", sorted({kernel.TRANSPORT, "tcp"}))
def test_an_unconfined_kernel_leaves_no_process_and_nothing_in_a_long_temporary_folder(
    tmp_path, unconfined, monkeypatch, transport
):
    monkeypatch.setattr(kernel, "TRANSPORT", transport)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 25)))
    Path(tempfile.tempdir).mkdir()
    sandbox = LocalSandbox(tmp_path / "work", approve=lambda code: True)
    code = """import os, subprocess, sys
os.makedirs(cache := os.environ["XDG_CACHE_HOME"], exist_ok=True)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid, cache)"""
    pid, cache = sandbox.run(code).output.split()
    child = psutil.Process(int(pid))
    sandbox.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            pass
    assert not Path(cache).parent.exists()


def test_a_kernel_on_loopback_is_encrypted(tmp_path, unconfined, monkeypatch):
    monkeypatch.setattr(kernel, "TRANSPORT", "tcp")
    sandbox = LocalSandbox(tmp_path, approve=lambda code: True)
    code = "import zmq; get_ipython().kernel.parent.shell_socket.mechanism == zmq.CURVE"
    assert sandbox.run(code).output == "True\n"
    sandbox.close()


def test_a_terminal_that_has_ended_counts_as_none(tmp_path, unconfined, monkeypatch):
    ended = io.StringIO()
    ended.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", ended)
    with pytest.raises(SandboxError, match="no terminal"):
        LocalSandbox(tmp_path).run("1")


@pytest.mark.parametrize("name", ["NUL", "con.txt", "a/COM1", "a.txt:stream", ".turnfold./a"])
def test_names_that_windows_takes_for_something_else_are_refused_there(tmp_path, monkeypatch, name):
    sandbox = LocalSandbox(tmp_path)
    monkeypatch.setattr("turnfold.runtime.sandbox.folder.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(PermissionError, match="cannot name a file on Windows"):
        sandbox.write(name, io.BytesIO(b"text"))
    with pytest.raises(PermissionError, match="outside the work folder"):
        sandbox.write("../a", io.BytesIO(b"text"))
    sandbox.write("new/console.txt", io.BytesIO(b"a\r\n\x1a\n"))
    with sandbox.read("new/console.txt") as file:
        assert file.read() == b"a\r\n\x1a\n"
    assert list(sandbox.files()) == ["new/console.txt"]


def test_without_bubblewrap_or_a_terminal_nothing_runs(tmp_path, unconfined):
    with pytest.raises(SandboxError, match="--unsafe-run-unconfined"):
        LocalSandbox(tmp_path).run("open('made', 'w')")
    assert not list(tmp_path.iterdir())


def test_the_question_shows_control_codes_and_defaults_to_no(
    tmp_path, unconfined, monkeypatch, capsys
):
    typed = io.StringIO("\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    assert "declined" in LocalSandbox(tmp_path).run("a = 1 #\x1b[2K\rb = 2").error
    assert r"a = 1 #\x1b[2K\rb = 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path",
    [
        "../secret",
        "sub/../../secret",
        "link",
        "folder/secret",
        ".turnfold/turnfold.db",
        ".TurnFold/a",
        None,
    ],
)
def test_files_cannot_leave_the_work_folder(tmp_path, path):
    (tmp_path / "secret").write_text("secret")
    sandbox = LocalSandbox(tmp_path / "work")
    (sandbox.folder / "link").symlink_to(tmp_path / "secret")
    (sandbox.folder / "folder").symlink_to(tmp_path)
    path = path or str(tmp_path / "secret")
    with pytest.raises(PermissionError, match="outside the work folder"):
        sandbox.read(path)
    with pytest.raises(PermissionError, match="outside the work folder"):
        sandbox.write(path, io.BytesIO(b"changed"))
    assert (tmp_path / "secret").read_text() == "secret"
    assert sandbox.files() == {}


def test_files_are_reached_by_the_paths_that_code_uses(tmp_path):
    sandbox = LocalSandbox(tmp_path)
    home = sandbox.describe()["folder"]
    sandbox.write(f"{home}/new/é 'a'.txt", io.BytesIO(b"text"))
    (tmp_path / "link").symlink_to("new/é 'a'.txt")
    os.mkfifo(tmp_path / "pipe")
    with sandbox.read("link") as file:
        assert file.read() == b"text"
    assert list(sandbox.files()) == ["new/é 'a'.txt"]
    with pytest.raises(OSError, match="not a regular file"):
        sandbox.read("pipe")
    with pytest.raises(FileNotFoundError, match="new/none"):
        sandbox.read("new/none")


@pytest.mark.parametrize("limit", [{"timeout": 0}, {"memory_mb": "1G"}, {"output_chars": -1}])
def test_a_bad_limit_is_refused(tmp_path, limit):
    with pytest.raises(InvalidInput, match=next(iter(limit))):
        LocalSandbox(tmp_path, **limit)


@needs_bubblewrap
def test_a_virtual_environment_in_the_work_folder_is_read_only(tmp_path, monkeypatch):
    (tmp_path / ".venv").mkdir()
    monkeypatch.setattr("sys.prefix", str(tmp_path / ".venv"))
    launch = confinement.confined(confinement.find_bubblewrap(), tmp_path, tmp_path, 2**20)
    command = [*launch.command, "-c", "open('.venv/added.pth', 'w')"]
    ran = subprocess.run(command, env=launch.environment, capture_output=True, text=True)
    assert "Read-only file system" in ran.stderr
