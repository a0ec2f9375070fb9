"""The workspace follows real files as they are changed, moved and deleted."""

import shutil
from pathlib import Path

import pytest

import turnfold
from turnfold.runtime import LocalSandbox


@pytest.fixture(params=["a folder", "a sandbox"])
def sales(request, conversation, workspace, upload, sandbox):
    if request.param == "a sandbox":
        workspace.follow(LocalSandbox(sandbox))
    path = Path(upload("sales.csv", "region,sum\nNorth,1\n"))
    upload("costs.csv", "item,cost\nInk,2\n")
    workspace.record_analysis(type="total", summary="sales.csv adds up to 1")
    workspace.record_analysis(type="cost", summary="costs.csv adds up to 2")
    workspace.record_analysis(type="margin", summary="It is negative")
    conversation.user("Go.")
    conversation.prompt()
    return path


def news(conversation):
    conversation.user("And now?")
    messages = conversation.prompt().to_openai()["messages"]
    asked = max(n for n, message in enumerate(messages) if "And now?" in str(message["content"]))
    return str(messages[asked:]).partition("[turnfold notice]")[2]


def test_a_changed_file_is_read_again_and_its_analyses_are_marked(conversation, workspace, sales):
    sales.write_text("region;total\nNorth;10\n")
    told = news(conversation)
    assert "changed on the disk" in told and "total" in told and "sep=" in told
    assert told.count("may be out of date, since sales.csv changed") == 2
    assert "costs.csv" not in told
    assert news(conversation) == ""
    workspace.record_analysis(type="total", summary="sales.csv adds up to 10")
    assert "out of date" not in news(conversation)


def test_a_file_that_is_only_touched_is_no_news(conversation, sales):
    sales.write_bytes(sales.read_bytes())
    assert news(conversation) == ""


def test_a_moved_file_is_found(conversation, workspace, sales, sandbox):
    (sandbox / "raw").mkdir()
    moved = shutil.move(sales, sandbox / "raw" / "old.csv")
    workspace.add_generated_artifact(path=moved)  # as a runtime does with each new file
    assert f"moved from {sales}" in news(conversation)
    assert workspace.to_dict()["files"][-1]["path"] == str(moved)
    advice = workspace.generate_error_recovery_context(
        FileNotFoundError(2, "No such file", str(sales))
    )
    assert advice.startswith(f"The file is at {moved}")
    assert news(conversation) == ""


def test_a_deleted_file_is_gone_until_it_is_back(conversation, sales):
    content = sales.read_bytes()
    sales.unlink()
    assert "gone from the disk" in (told := news(conversation)) and "read_csv" not in told
    sales.write_bytes(content)
    assert "gone from" not in (told := news(conversation)) and "read_csv" in told


def test_artifacts_are_followed_too(conversation, workspace, sales, sandbox):
    def state():
        (artifact,) = workspace.to_dict()["artifacts"]
        return Path(artifact["path"]).name, artifact.get("state", "").partition(" ")[0]

    (plot := sandbox / "a.png").write_bytes(b"1")
    workspace.add_generated_artifact(path="a.png")
    assert state() == ("a.png", "")
    plot.write_bytes(b"22")
    workspace.add_generated_artifact(path="a.png")
    assert state() == ("a.png", "")
    plot.write_bytes(b"333")
    assert state() == ("a.png", "changed")
    plot = plot.rename(sandbox / "b.png")
    assert state() == state() == ("b.png", "moved")
    plot.unlink()
    assert state() == ("b.png", "gone")


@pytest.mark.parametrize("linked", ["the file", "its folder"])
def test_a_link_out_of_the_folder_is_never_read(workspace, sandbox, tmp_path, linked):
    for folder, header in ((sandbox / "data", "a,b"), (tmp_path / "private", "secret,word")):
        folder.mkdir()
        (folder / "x.csv").write_text(f"{header}\n1,2\n")
    workspace.update_uploaded_files({"source": sandbox / "data/x.csv", "path": "data/x.csv"})
    workspace.to_dict()
    tail = "x.csv" if linked == "the file" else ""
    (sandbox / "data" / tail).rename(tmp_path / "away")
    (sandbox / "data" / tail).symlink_to(tmp_path / "private" / tail)
    assert "secret" not in workspace.generate_system_context()


def test_a_file_that_was_only_named_is_followed_but_not_read(workspace, sandbox):
    (path,) = workspace.update_uploaded_files(["a.csv"])
    assert workspace.to_dict()["files"][0]["state"] == ""
    for text in ("secret,word\n", "secret,word\n1,2\n"):
        Path(path).write_text(text)
        shown = workspace.generate_system_context()
    assert "changed on the disk" in shown and "secret" not in shown


def test_a_new_upload_of_other_content_marks_analyses(tmp_path):
    workspace, source = turnfold.open(store=":memory:").workspace, tmp_path / "a.csv"
    for text, marks in (("x\n1\n", 0), ("x\n1\n", 0), ("x\n2\n", 2)):
        source.write_text(text)
        workspace.update_uploaded_files(source)
        assert workspace.generate_system_context().count("out of date") == marks
        workspace.record_analysis(summary="The sum is 1")
