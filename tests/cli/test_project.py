import gzip
import json

import pytest

from tests.support.commands import command
from turnfold import projects


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Gives all that the command printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        ran = command("project", *arguments)
        return ran.out + ran.err

    return run


def test_every_operation_has_a_command(run, tmp_path):
    (tmp_path / "style.md").write_text("Use tabs.")
    assert "no projects" in run("list")
    assert "0 of 2,000 tokens" in run("budget", "p", "2k")
    assert "style.md" in run("add", "p", "style.md", "--id", "style", "--pin")
    run("add", "p", "--name", "Old", "--type", "repo", "--tokens", "1,500")
    assert "Budget exceeded" in run("add", "p", "--name", "New", "--tokens", "1k")
    assert "Evicted Old" in run("add", "p", "--name", "New", "--id", "n", "--tokens=1k", "--evict")
    changed = json.loads(run("update", "p", "n", "--content", "one two", "--pin", "--json"))
    assert (changed["item"]["pinned"], changed["budget"]["usedTokens"]) == (True, 5)
    assert run("show", "p", "style").endswith("\nUse tabs.\n")
    assert "2 of 2,000 tokens" in run("remove", "p", "style")
    assert [item["id"] for item in json.loads(run("show", "p", "--json"))["items"]] == ["n"]
    assert run("list").split()[-4:] == ["p", "2", "2,000", "1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_is_read_in_any_unicode_encoding(run, tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café 你好\n".encode(encoding))
    run("add", "p", "a.txt", "--id", "a")
    assert projects.get_item("p", "a").content == "café 你好\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"one\ncaf\xe9s", "line 2: byte 0xe9 is not UTF-8"),
        (b"%PDF-1.7", "is a PDF"),
        (None, "No such"),
    ],
)
def test_a_file_that_is_not_text_is_refused_and_nothing_is_added(run, tmp_path, data, cause):
    (tmp_path / "good").write_text("fine")
    if data:
        (tmp_path / "bad").write_bytes(data)
    assert cause in run("add", "p", "good", "bad")
    assert projects.calculate_budget("p").items == []


def test_an_item_cannot_steer_the_terminal(run):
    projects.add_items("p", [{"id": "a", "name": "\x1b[2J\nname", "content": "\x1b[31m\ud800"}])
    assert run("show", "p", "a").endswith("\\x1b[2J name\n\n\\x1b[31m\\ud800\n")


@pytest.mark.parametrize(
    "data",
    [b"a\r\nb\r\n", b"a\rb\r", gzip.compress(b"a\nb\n", mtime=0)],
    ids=["crlf", "cr", "gzip"],
)
def test_line_endings_and_gzip_make_no_difference(run, tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    run("add", "p", "a.txt", "--id", "a")
    assert projects.get_item("p", "a").content == "a\nb\n"


def test_an_empty_file_is_not_added_in_silence():
    ran = command("project", "add", "p", "-")
    assert (ran.status, "standard input is empty" in ran.err) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("list", 0),
        ("show p", 0),
        ("budget p", 0),
        ("show p a", 1),
        ("update p a --pin", 1),
        ("remove p a", 1),
    ],
)
def test_a_command_that_adds_nothing_makes_no_store(tmp_path, arguments, status):
    ran = command("project", *arguments.split(), "--store", tmp_path / "new" / "store.db")
    assert (ran.status, "There " in ran.err) == (status, True)
    assert list(tmp_path.iterdir()) == []
