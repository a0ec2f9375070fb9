import json
import sys
import uuid
from pathlib import Path

import pytest

import turnfold
from turnfold.tokens import o200k

ID = "550e8400-e29b-41d4-a716-446655440000"
KEY = "file-Xk29fPq81LmZ"
ULID = "01ARZ3NDEKTSV4RRFFQ69G5FAV"


@pytest.fixture
def conversation(store):
    return turnfold.open(store=store)


def names(workspace, files):
    return [path.removeprefix("/home/user/") for path in workspace.update_uploaded_files(files)]


def shown(conversation, text):
    conversation.user(text)
    content = conversation.prompt().to_openai()["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (f"{ID}__sales.csv", "sales.csv"),
        (f"/nowhere/{ID.replace('-', '')}_sales.csv", "sales.csv"),
        ("a1b2c3d4__sales.csv", "sales.csv"),
        ({"file_id": f"{ID}__sales.csv"}, "sales.csv"),
        ({"filename": "17__sales.csv", "file_id": 17}, "sales.csv"),
        ({"filename": "sales.csv", "file_id": uuid.UUID(ID), "size": 2_500}, "sales.csv"),
        ("20240101__sales.csv", "20240101__sales.csv"),
        (f"{ID}.csv", "upload.csv"),
        ({"filename": f"sales-{ID}.csv", "file_id": ID}, "sales.csv"),
        ({"filename": "file-Xk29fPq81LmZ_sales.csv", "file_id": "file-Xk29fPq81LmZ"}, "sales.csv"),
        ({"filename": "report_2024.csv", "file_id": "report_2024"}, "report_2024.csv"),
        ("my__notes.txt", "my__notes.txt"),
        ({"filename": "../../etc/x.csv"}, "x.csv"),
        ({"filename": "C:\\Users\\me\\x.csv"}, "x.csv"),
        ({"filename": "a\nb\0\ud800.csv"}, "a_b__.csv"),
        ({"filename": "é" * 500 + ".csv"}, "é" * 118 + ".csv"),
    ],
    ids=range(16),
)
def test_a_file_gets_a_clean_name_inside_the_folder(workspace, given, name):
    assert workspace.update_uploaded_files([given]) == [f"/home/user/{name}"]
    text = workspace.generate_system_context()
    assert f"- {name} (" in text
    assert text.endswith("Use these paths exactly.")


def test_files_of_one_name_get_distinct_paths_that_never_change(workspace):
    files = [{"filename": name, "file_id": f"id-{n}"} for n, name in enumerate(["a.csv"] * 2)]
    assert names(workspace, files) == ["a.csv", "a_2.csv"]
    assert names(workspace, [files[1], "A.CSV", "a_2.csv"]) == ["a_2.csv", "A_3.CSV", "a_2_2.csv"]
    twins = [{"filename": "b.csv", "size": 1}, {"filename": "b.csv", "size": 2}]
    assert names(workspace, twins) == names(workspace, twins[::-1])[::-1] == ["b.csv", "b_2.csv"]


def test_local_files_are_told_apart_by_where_they_are(workspace, tmp_path):
    paths = [tmp_path / folder / "a.csv" for folder in "xy"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(f"{path.parent.name},z\n1,2\n")
    assert names(workspace, [*paths, paths[0]]) == ["a.csv", "a_2.csv", "a.csv"]
    paths[0].write_text("new,z\n1,2\n")
    assert names(workspace, paths[0]) == ["a.csv"]
    assert [file["columns"][0] for file in workspace.to_dict()["files"]] == ["y", "new"]


def test_a_repeated_upload_merges_and_is_no_news(conversation, workspace, tmp_path):
    (source := tmp_path / "a.csv").write_text("x;y\n1;2\n")
    workspace.update_uploaded_files([{"source": source, "file_id": ID}])
    conversation.user("Go.")
    first = conversation.prompt()
    workspace.update_uploaded_files([{"filename": "a.csv", "file_id": ID}])
    assert conversation.prompt().number == first.number
    assert "sep=';'" in workspace.generate_system_context()


def test_a_placed_file_stays_and_others_follow_the_folder(workspace):
    files = ["a.csv", {"path": "/home/user/a.csv", "file_id": ID}, {"path": "/mnt/b.csv"}]
    assert names(workspace, files) == ["a_2.csv", "a.csv", "/mnt/b.csv"]
    workspace.update_sandbox(folder="C:\\work\\")
    paths = [file["path"] for file in workspace.to_dict()["files"]]
    assert paths == ["C:\\work\\a_2.csv", "/home/user/a.csv", "/mnt/b.csv"]


@pytest.mark.parametrize("name", ["part_{}.csv", "same.csv"])
def test_adding_a_file_runs_no_more_code_among_many(workspace, name):
    def calls_to_add(*numbers):
        calls = []
        sys.setprofile(lambda frame, *_: calls.append(".workspace" in frame.f_globals["__name__"]))
        workspace.update_uploaded_files({"filename": name.format(n), "file_id": n} for n in numbers)
        sys.setprofile(None)
        return sum(calls)

    calls_to_add(0, 1)
    early = calls_to_add(2)
    calls_to_add(*range(3, 150))
    assert calls_to_add(150) < 1.5 * early


def test_an_upload_never_lands_on_an_artifact(workspace):
    workspace.add_generated_artifact(path="out.csv")
    assert names(workspace, ["out.csv"]) == ["out_2.csv"]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({}, "names no file"),
        (None, "must be a name"),
        ({"filename": ".."}, "names no file"),
        ({"filename": 3}, "filename must be text"),
        ({"filename": "a", "size": -1}, "size"),
        ({"filename": "a", "source": "/no/such/file"}, "no file at"),
        (Path(), "not a regular file"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named_and_nothing_is_stored(workspace, bad, problem):
    with pytest.raises(turnfold.InvalidInput, match=rf"files\[1\].*{problem}"):
        workspace.update_uploaded_files(["good.csv", bad])
    assert workspace.generate_system_context() == ""


def test_ids_are_replaced_in_text_but_not_in_calls_or_the_log(conversation, workspace):
    workspace.update_uploaded_files([f"{ID}__sales.csv"])
    text = f"Open /home/user/{ID}__sales.csv"
    conversation.user(text)
    conversation.assistant(f"It is {ID}.", [{"name": "run", "arguments": {"id": ID}}])
    conversation.tool(json.dumps(f"Files:\n{ID}__sales.csv"))
    prompt = conversation.prompt()

    *_, asked, called, answered = prompt.to_openai()["messages"]
    assert asked["content"] == "Open /home/user/sales.csv"
    assert called["content"] == "It is sales.csv."
    assert json.loads(answered["content"]) == "Files:\nsales.csv"
    assert conversation.messages[0].content == text
    for request in (prompt.to_openai(), prompt.to_anthropic(), prompt.to_responses()):
        assert json.dumps(request).count(ID) == 1
    assert ID in called["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize(
    ("file_id", "text", "expected"),
    [
        (KEY, f"See {KEY}, {KEY}2 and pro{KEY}", f"See é b.csv, {KEY}2 and pro{KEY}"),
        (KEY, f"请看{KEY}的内容", "请看é b.csv的内容"),
        (KEY, f"{KEY}__é b.csv {KEY}.csv", "é b.csv é b.csv"),
        (KEY, f"{KEY}/%C3%A9%20b.csv {KEY}_\\u00e9 b.csv", "é b.csv é b.csv"),
        (ULID, f"{ULID} is ready", "é b.csv is ready"),
        ("7", "7 rows in 7__é b.csv", "7 rows in é b.csv"),
        ("data", "the data is there", "the data is there"),
    ],
    ids=range(7),
)
def test_only_whole_registered_ids_are_replaced(conversation, workspace, file_id, text, expected):
    workspace.update_uploaded_files([{"filename": "é b.csv", "file_id": file_id}])
    assert shown(conversation, text) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"filename": f"{ID}.csv"},
        {"filename": f"sales-{ID}.csv", "file_id": ID},
        {"filename": "sales.csv", "file_id": f"{ID}__sales.csv"},
        {"filename": "sales.csv", "file_id": f"{ID}__other.csv"},
    ],
    ids=range(4),
)
def test_every_form_of_a_stored_name_becomes_the_clean_one(conversation, workspace, record):
    (name,) = names(workspace, [record])
    said = shown(conversation, " or ".join([*record.values(), ID]))
    assert said.split(" or ") == [name] * (len(record) + 1)


@pytest.mark.parametrize(
    "file_id", [1048213, 2**62, "INV-2024-001", "SKU12345678901234", "a1b2c3d4", "9f" * 32]
)
def test_an_id_that_could_mean_something_else_stays_everywhere(conversation, workspace, file_id):
    workspace.update_uploaded_files([{"filename": "scan.pdf", "file_id": file_id}])
    text = f"Order {file_id} is unpaid.\n{file_id},900\n{file_id}  scan.pdf\n{file_id}__other.pdf"
    assert shown(conversation, text) == text


@pytest.mark.parametrize(
    "data",
    [
        "id,name\n{id},scan.pdf",
        "n\tid\n1\t{id}",
        "| 1 | {id} |",
        "0  {id}  900",
        '{{"document": "{id}"}}',
        "select * from files where id = '{id}'",
        "https://example.org/files/{id}__scan.pdf?id={id}",
        "Made {id}__thumbnail.png",
    ],
)
def test_a_random_id_stays_where_it_is_data(conversation, workspace, data):
    workspace.update_uploaded_files([{"filename": "scan.pdf", "file_id": ID}])
    assert shown(conversation, data.format(id=ID)) == data.format(id=ID)


def test_only_a_path_object_or_a_source_is_read(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (local := tmp_path / "accounts.csv").write_text("admin,hunter\nbackup,swordfish\n")
    named = [local.name, str(local), {"filename": str(local)}, {"filename": "b.csv", "path": local}]
    for given in named:
        workspace.update_uploaded_files([given])
    assert {(f["size"], *f["columns"]) for f in workspace.to_dict()["files"]} == {(None,)}
    for given in (local, {"source": str(local)}):
        workspace.reset()
        workspace.update_uploaded_files([given])
        assert workspace.to_dict()["files"][0]["columns"] == ["admin", "hunter"]


def test_a_real_name_that_looks_like_another_files_id_is_kept(conversation, workspace):
    workspace.update_uploaded_files([{"filename": "a.csv", "file_id": KEY}, f"{KEY}.csv"])
    assert shown(conversation, f"{KEY} and {KEY}.csv") == f"a.csv and {KEY}.csv"


def test_each_id_of_two_namesakes_gives_its_own_file(conversation, workspace):
    other = uuid.UUID(int=10**30)
    workspace.update_uploaded_files([f"{ID}__a.csv", f"{other}__a.csv"])
    assert shown(conversation, f"{other}__a.csv, {ID}__a.csv") == "a_2.csv, a.csv"


def test_ids_stay_hidden_after_a_reset_and_in_a_fold(store):
    conversation = turnfold.open(store=store, budget=1_500)
    conversation.workspace.update_uploaded_files([f"{ID}__sales.csv"])
    conversation.workspace.record_analysis(type="eda", summary="x" * 120 + f" {ID}" * 30)
    conversation.user(f"Study {ID}__sales.csv")
    for n in range(12):
        conversation.assistant("", [{"name": "read", "arguments": {"page": n}}])
        conversation.tool(f"Error in {ID}__sales.csv at {n}\n" * 60)
        if n == 6:
            conversation.workspace.reset()
        assert ID[:8] not in json.dumps(conversation.prompt().to_openai())


def test_a_real_path_that_holds_an_id_is_left_working(conversation, workspace, caplog):
    path = f"/mnt/{ID}__sales.csv"
    assert workspace.update_uploaded_files([{"path": path}]) == [path]
    assert f"pd.read_csv('{path}')" in workspace.generate_system_context()
    assert shown(conversation, f"{ID} is at {path}") == f"sales.csv is at {path}"
    assert "the model will see it" in caplog.text


def test_a_thousand_files_are_bounded_and_can_be_recalled(conversation, workspace):
    workspace.update_uploaded_files(f"{uuid.UUID(int=n)}__part_{n}.csv" for n in range(1_000))
    workspace.add_database_connection(name="shop", tables=[f"table_{n}" for n in range(5_000)])
    text = workspace.generate_system_context()

    assert o200k(text) <= 2_000
    assert o200k(workspace.generate_system_context(max_tokens=400)) <= 400
    assert "shop" in text
    assert "pd.read_csv('/home/user/part_999.csv')" in text
    left_out = int(text.split("- (")[1].split()[0])
    assert left_out + text.count("- /home/user/") + text.count("path: ") == 1_000
    conversation.user("Go.")
    ref = json.dumps(conversation.prompt().to_openai()).split("Recall ref ")[1].split()[0]
    assert conversation.recall(ref).count("load: ") == 1_000
