"""The work folder: whose it is, the copies of uploads in it, and what git will run there."""

import io
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import turnfold
from tests.support.standin import Call
from turnfold.runtime import LocalSandbox, Runtime
from turnfold.runtime.sandbox import confinement

needs_bubblewrap = pytest.mark.skipif(
    not confinement.find_bubblewrap(), reason="bubblewrap does not work here"
)


def git(folder, *arguments):
    command = ["git", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def runtime_for(conversation=None, folder=None):
    return Runtime(
        lambda prompt, schema: "Scripted.", conversation, sandbox=folder and LocalSandbox(folder)
    )


def saved(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "conversations",
    [
        [("default", ":memory:"), ("default", ":memory:")],
        [("same", "one.db"), ("same", "two.db")],
        [("Ann", "one.db"), ("ann", "one.db")],
    ],
)
def test_two_conversations_never_share_a_folder(conversations):
    first, second = (runtime_for(turnfold.open(name, store=store)) for name, store in conversations)
    first.execute("write_file", path="private.txt", content="mine")
    assert second.execute("list_files") == "There are no files."


@pytest.mark.parametrize("folder", [None, ".", "inner"])
def test_a_copy_is_private_out_of_git_and_deleted_with_its_conversation(tmp_path, folder):
    git(".", "init")
    runtime = runtime_for(turnfold.open("pay", store=".turnfold/turnfold.db"), folder)
    runtime.upload(source := saved(tmp_path / "pay [1].csv", "salary\n91000\n"))
    copy = runtime.sandbox.folder / source.name
    assert copy.stat().st_mode & 0o777 == 0o600
    assert git(".", "add", "--all", "--dry-run") == ""
    runtime.conversation.delete()
    assert (copy.exists(), source.exists()) == (False, True)


def test_the_copies_of_a_conversation_in_memory_go_with_the_process_and_its_work_stays():
    saved("data.csv", "x\n1\n")
    program = """from turnfold.runtime import Runtime
runtime = Runtime(print)
runtime.upload("data.csv")
runtime.execute("write_file", path="made.txt", content="")"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert [path.name for path in Path(".turnfold/work").glob("*/default/*")] == ["made.txt"]


def test_an_upload_leaves_a_namesake_alone_and_deletion_leaves_the_users_files(tmp_path):
    theirs, own = saved("work/data.csv", "theirs\n1\n"), saved("work/own.csv", "own\n2\n")
    os.utime(source := saved(tmp_path / "data.csv", "uploaded\n3\n"), (1, 1))
    runtime = runtime_for(turnfold.open("names"), "work")
    paths = runtime.upload([source, own])
    assert [Path(path).name for path in paths] == ["data_2.csv", "own.csv"]
    assert runtime.upload([source, own]) == paths
    assert runtime.execute("read_file", path=paths[0]) == "uploaded\n3\n"
    assert {file["path"] for file in runtime.conversation.workspace.to_dict()["files"]} == {*paths}
    runtime.conversation.delete()
    assert sorted(Path("work").iterdir()) == [theirs, own]
    assert theirs.read_text() == "theirs\n1\n"


def test_an_original_that_the_user_moves_onto_its_copy_is_not_deleted():
    runtime, source = runtime_for(turnfold.open("moved"), "work"), saved("data.csv", "x\n1\n")
    runtime.upload(source)
    source.replace("work/data.csv")
    runtime.conversation.delete()
    assert Path("work/data.csv").exists()


def test_a_changed_source_replaces_its_copy_whatever_its_date():
    runtime, source = runtime_for(), saved("data.txt", "first")
    paths = runtime.upload(source)
    os.utime(saved(source, "later"), (1, 1))
    assert runtime.upload(source) == paths
    assert runtime.execute("read_file", path="data.txt") == "later"
    with pytest.raises(turnfold.InvalidInput, match="no file"):
        runtime.upload("none.txt")


def test_a_copy_that_the_agent_changed_serves_a_resumed_run_and_no_later_one(start, sandbox):
    clean = Call("write_file", {"path": "data.txt", "content": "cleaned"})
    runtime, source = start([clean], sandbox=sandbox, max_steps=1), saved("data.txt", "raw")
    (path,) = runtime.upload(source)
    assert runtime.run("Clean it").status == "step_limit"
    assert runtime.upload(source) == [path]
    assert runtime.run("Clean it")
    assert runtime.execute("read_file", path=path) == "cleaned"
    runtime.conversation.assistant("That is what it holds.")
    assert runtime.execute("read_file", path=runtime.upload(source)[0]) == "raw"
    assert runtime.execute("read_file", path=path) == "cleaned"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository with a nested one, a pointer file, a bare one, and settings that reach out."""
    root = tmp_path_factory.mktemp("project")
    for arguments in (
        ["."],
        ["libs/inner"],
        ["--separate-git-dir", "kept", "linked"],
        ["--bare", "bare"],
    ):
        git(root, "init", *arguments)
    for name in ("hooks/pre-commit", "shared.cfg", "tools/filter.sh", "tools/hook.sh"):
        saved(root / name, "")
    (root / "libs/inner/.git/hooks/pre-commit").symlink_to(root / "tools/hook.sh")
    git(root, "config", "core.hooksPath", "hooks")
    git(root, "config", "filter.mine.clean", "sh tools/filter.sh")
    for name in ("shared.cfg", "absent.cfg"):
        git(root, "config", "--add", "include.path", f"../{name}")
    sandbox = LocalSandbox(root)
    yield sandbox
    sandbox.close()


GITS_OWN = [
    *(".git/config", ".git/hooks/pre-push", "libs/inner/.git/config", "linked/.git", "kept/config"),
    *(
        "bare/config",
        "hooks/pre-commit",
        "hooks/new",
        "shared.cfg",
        "tools/filter.sh",
        "tools/hook.sh",
    ),
]


@pytest.mark.parametrize("path", [*GITS_OWN, "absent.cfg", "new/.git", "new/.GIT/config"])
def test_the_file_tools_refuse_what_git_reads(project, path):
    with pytest.raises(PermissionError, match="belongs to git"):
        project.write(path, io.BytesIO(b"changed"))


@needs_bubblewrap
@pytest.mark.parametrize("path", GITS_OWN)
def test_code_cannot_change_what_git_reads(project, path):
    assert "Read-only file system" in project.run(f"open({path!r}, 'a')").error


@needs_bubblewrap
@pytest.mark.parametrize("path", [".git", "linked/.git", "libs", "libs/inner"])
def test_code_cannot_move_a_repository_aside(project, path):
    assert "busy" in project.run(f"import os; os.rename({path!r}, {path!r} + '2')").error


@needs_bubblewrap
def test_code_reads_the_repository_and_writes_everything_else(project):
    execution = project.run("open('libs/inner/a.py', 'w').close()\n!git -C libs/inner status -s")
    assert (execution.error, execution.output.split()) == ("", ["??", "a.py"])


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "made"),
    [
        ("!git init -q fresh", "fresh/.git"),
        ("!git init -q --bare mirror", "mirror/HEAD"),
        ("open('absent.cfg', 'w').close()", "absent.cfg"),
    ],
)
def test_what_code_makes_for_git_to_read_is_renamed(project, code, made):
    assert f"renamed: {made}." in project.run(code).error
    assert not (project.folder / made).exists()
    assert (project.folder / f"{made}.disabled-1").exists()


@needs_bubblewrap
def test_a_repository_that_the_user_makes_between_cells_stays_and_is_protected(project):
    project.run("1")
    git(project.folder, "init", "users")
    assert "Read-only file system" in project.run("open('users/.git/config', 'a')").error
    assert (project.folder / "users/.git/config").exists()


@needs_bubblewrap
def test_code_stands_still_between_cells(project):
    before = set(psutil.Process().children(recursive=True))
    project.run("import subprocess; child = subprocess.Popen(['sleep', '100'])")
    (child,) = (
        p for p in set(psutil.Process().children(recursive=True)) - before if p.name() == "sleep"
    )
    while child.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    assert project.run("child.terminate(); child.wait()").output == "-15\n"
