import json
import logging
import signal
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import turnfold


@pytest.fixture
def conversation(store):
    return turnfold.open(store=store)


def messages(context):
    return context.prompt().to_openai()["messages"]


def recorded(conversation):
    with conversation._log.reading():
        return repr([record.event for record in conversation._log.read(None)])


CHANGES = {
    "/home/user/sales.csv": lambda w: w.update_uploaded_files(["sales.csv"]),
    "Python: 3.12": lambda w: w.update_sandbox({"python_version": "3.12"}),
    "trend.png (plot): By month; path: /tmp/trend.png": lambda w: w.add_generated_artifact(
        {"name": "trend.png", "type": "plot", "path": "/tmp/trend.png", "description": "By month"}
    ),
    "eda: No gaps": lambda w: w.record_analysis(type="eda", summary="No gaps"),
    "shop (sqlite): shop.db; tables: a, b": lambda w: w.add_database_connection(
        name="shop", type="sqlite", connection="shop.db", tables=("a", "b")
    ),
    "environment variable: MAPS_KEY": lambda w: w.add_api_credential(
        {"service": "Maps", "endpoint": "https://maps.example"}, env_var="MAPS_KEY"
    ),
    "Forest; saved at: /home/user/m.pkl; features: x, y; accuracy: 0.75": (
        lambda w: w.record_model_training(
            model_type="Forest",
            features=pd.Index(["x", "y"]),
            saved_path="m.pkl",
            accuracy=np.float32(0.75),
        )
    ),
}


def test_an_empty_workspace_says_nothing(conversation, workspace):
    conversation.user("Hello")
    assert workspace.generate_system_context() == ""
    assert set(workspace.get_summary().values()) == {0}
    assert messages(conversation) == [{"role": "user", "content": "Hello"}]


def test_each_change_arrives_once_as_a_notice_and_the_prefix_holds(conversation, workspace):
    conversation.user("Go.")
    prompts = [messages(conversation)]
    for expected, change in CHANGES.items():
        change(workspace)
        prompts.append(messages(conversation))
        assert [text for text in CHANGES if text in prompts[-1][-1]["content"]] == [expected]
    assert all(later[:-1] == earlier for earlier, later in pairwise(prompts))


def test_the_brief_holds_the_system_context(conversation, workspace, caplog):
    with caplog.at_level(logging.INFO, "turnfold"):
        for change in CHANGES.values():
            change(workspace)
    conversation.user("Go.")
    text, summary = workspace.generate_system_context(), workspace.get_summary()

    assert all(expected in text for expected in CHANGES)
    assert text in messages(conversation)[0]["content"]
    assert len(caplog.records) == len(CHANGES)
    assert {summary[kind] for kind in workspace.to_dict() if kind != "sandbox"} == {1}
    assert len(text) / 5 < summary["tokens"] < len(text) / 2
    assert json.loads(json.dumps(workspace.to_dict(), allow_nan=False)) == workspace.to_dict()


def test_reset_clears_the_workspace_and_the_next_prompt(conversation, workspace):
    for change in CHANGES.values():
        change(workspace)
    conversation.user("Go.")
    conversation.prompt()
    workspace.reset()

    assert workspace.generate_system_context() == ""
    assert set(workspace.get_summary().values()) == {0}
    assert messages(conversation) == [{"role": "user", "content": "Go."}]


def test_entries_are_replaced_by_identity_and_the_sandbox_is_merged(workspace):
    for description in ("old", "new"):
        workspace.add_generated_artifact(path="a.png", description=description)
        workspace.record_analysis(summary="same")
    workspace.update_sandbox(limits={"memory": "1 GB"}, packages={"pandas": "3"})
    workspace.update_sandbox(limits={"timeout": 5})
    workspace.to_dict()["artifacts"][0].clear()
    state = workspace.to_dict()

    assert state["artifacts"] == [{"name": "a.png", "path": "a.png", "description": "new"}]
    assert len(state["analyses"]) == 2
    assert state["sandbox"]["limits"] == {"memory": "1 GB", "timeout": 5}
    assert "packages: pandas 3" in workspace.generate_system_context()


def test_many_entries_are_counted_but_not_all_listed(workspace):
    for n in range(120):
        workspace.record_analysis(type="step", summary=f"number {n} " + "word " * 300)
    text = workspace.generate_system_context()
    assert workspace.get_summary()["analyses"] == 120
    assert workspace.get_summary()["tokens"] <= 2_000
    assert f"({120 - text.count('- step')} more" in text
    assert "number 119" in text


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.add_generated_artifact({}),
        lambda w: w.record_analysis("text"),
        lambda w: w.update_sandbox(folder=3),
        lambda w: w.update_sandbox(packages=3),
        lambda w: w.record_model_training(model_type="m", saved_path=["a"]),
        lambda w: w.add_api_credential(service="s", env_var="sk-live-123"),
        lambda w: w.add_section("Title", "not a function"),
        lambda w: w.generate_error_recovery_context(None),
    ],
)
def test_bad_input_is_refused(workspace, change):
    with pytest.raises(turnfold.InvalidInput):
        change(workspace)
    assert workspace.generate_system_context() == ""


@pytest.mark.parametrize(
    ("connection", "shown"),
    [
        ("postgresql://ann:Xq7z@db:5432/shop", "postgresql://ann:***@db:5432/shop"),
        ("mysql+pymysql://ann:Xq7z@/#: ?Xq7z@db/shop", "mysql+pymysql://ann:***@db/shop"),
        (f"mysql://ann:{'Xq7z' * 300}@db", "mysql://ann:***@db"),
        ("redis://:Xq7z@db", "redis://:***@db"),
        ("postgres://ann@corp:123/Xq7z@db", "postgres://ann@corp:***@db"),
        ("https://db/x?user=ann&password=Xq7z&v=1", "https://db/x?user=ann&password=***&v=1"),
        ("https://Xq7zXq7zXq7zXq7z@git.example/x", "https://***@git.example/x"),
        ("host=db password='Xq7z Xq7z' user=ann", "host=db password=*** user=ann"),
        ("Server=db;PWD={Xq7z;Xq7z};UID=ann", "Server=db;PWD=***;UID=ann"),
        ("ann:Xq7z@tcp(db)/shop", "ann:***@tcp(db)/shop"),
        ("jdbc:oracle:thin:ann/Xq7z@db:1521", "jdbc:oracle:thin:ann/***@db:1521"),
        ({"host": "db", "password": "Xq7z"}, "host db, password ***"),
        ("postgresql://ann:${DB_PASSWORD}@db", "postgresql://ann:${DB_PASSWORD}@db"),
        ("https://db:8443/x?mail=a@b.example", "https://db:8443/x?mail=a@b.example"),
        ("Server=db;Password=a&Xq7z Xq7z;UID=ann", "Server=db;Password=***;UID=ann"),
        ("Password=a Xq7z;UID=ann", "Password=***;UID=ann"),
        ("odbc:///?c=UID%3Dann%3BPWD%3DXq7z%3BA%3Db", "UID%3Dann%3BPWD%3D***%3BA%3Db"),
        ("KeyName=Root;SharedAccessKey=Xq7z=", "KeyName=Root;SharedAccessKey=***"),
        ("PGPASSWORD=Xq7z psql -h db", "PGPASSWORD=*** psql -h db"),
        ("mysql -u ann -pXq7z -P3306 shop", "mysql -u ann -p*** -P3306 shop"),
        ("mongosh --password Xq7z db", "mongosh --password *** db"),
        ("curl -u ann:Xq7z https://db", "curl -u ann:*** https://db"),
        ("user: ann, password: Xq7z", "user: ann, password: ***"),
        ("X-Api-Key: Xq7z", "X-Api-Key: ***"),
        ("Authorization: Bearer Xq7zXq7z", "Authorization: Bearer ***"),
        (
            "https://db/?sv=1&sig=Xq7z&X-Amz-Security-Token=Xq7z",
            "sv=1&sig=***&X-Amz-Security-Token=***",
        ),
        ('{"clientSecret": "Xq7z", "host": "db"}', '"clientSecret": ***, "host": "db"'),
        ("host=db bypass=on monkey=1 keyspace=shop", "host=db bypass=on monkey=1 keyspace=shop"),
    ],
    ids=range(28),
)
def test_a_password_is_neither_stored_shown_nor_logged(conversation, caplog, connection, shown):
    with caplog.at_level(logging.DEBUG, "turnfold"):
        conversation.workspace.add_database_connection(connection=connection)
    assert shown in conversation.workspace.generate_system_context()
    assert "Xq7z" not in recorded(conversation) + caplog.text


@pytest.mark.parametrize(
    "name", ["dbPass", "secretAccessKey", "refreshToken", "api_keys", "AUTH", "API key", "pwd"]
)
def test_a_field_that_holds_a_credential_is_not_recorded(conversation, workspace, name):
    workspace.add_api_credential({name: "Xq7z", "service": "s", "nested": [{name: ["Xq7z"]}]})
    assert "Xq7z" not in recorded(conversation)


def test_a_plain_credential_is_masked_in_any_entry(conversation, workspace):
    workspace.update_sandbox(env={"HF_TOKEN": "Xq7z", "LANG": "C"})
    workspace.record_analysis(summary=f"Used password=Xq7z and sk-{'Xq7z' * 6}; max_tokens=5")
    workspace.record_model_training(model_type="sk-learn-gradient-boosting", pad_token="<pad>")
    assert "Xq7z" not in recorded(conversation)
    for kept in ("LANG C", "max_tokens=5", "sk-learn-gradient-boosting", "<pad>"):
        assert kept in workspace.generate_system_context()


def test_a_key_appears_only_by_its_variable(conversation, workspace, monkeypatch):
    monkeypatch.setenv("MAPS_KEY", "Xq7z-from-environment")
    workspace.add_api_credential(
        service="Maps", usage="Send Xq7z-from-environment", env_var="MAPS_KEY"
    )
    workspace.add_api_credential(service="Mail", api_key="Xq7z", usage="Bearer Xq7z-12345")
    workspace.add_api_credential(service="Pay", usage="api_key=os.environ['PAY_KEY']")
    workspace.record_analysis(summary="Read postgres://ann:Xq7z@db; primary key=id")
    text = workspace.generate_system_context()

    assert "Xq7z" not in recorded(conversation)
    assert "Send $MAPS_KEY" in text
    assert "os.environ['PAY_KEY']" in text
    assert "primary key=id" in text


def test_a_field_may_have_the_name_of_what_is_described(workspace):
    workspace.add_api_credential(service="Maps", credential="MAPS_KEY")
    workspace.add_database_connection(name="main", database="shop")
    text = workspace.generate_system_context()
    assert "- Maps; credential in environment variable: MAPS_KEY" in text
    assert "- main; database: shop" in text


def test_an_added_section_is_in_the_brief_and_its_changes_are_notices(conversation, store):
    def branch():
        return conversation.values.get("branch")

    conversation.values.set("branch", "main")
    conversation.workspace.add_section("Git", branch)
    conversation.user("Go.")
    first = messages(conversation)
    assert "Git:\n```quoted\nmain\n```" in first[0]["content"]
    assert conversation.workspace.generate_system_context() == "Git:\nmain"

    again = turnfold.open(store=store)
    again.workspace.add_section("Git", branch)
    assert messages(again) == first
    conversation.values.set("branch", "fix")
    assert messages(again)[:-1] == first
    assert "fix" in messages(conversation)[-1]["content"]
    assert conversation.prompt_count == 2


def test_a_section_that_missed_a_fold_is_told_when_it_is_back(conversation, store):
    conversation.workspace.add_section("Git", lambda: "on main")
    conversation.user("Go.")
    conversation.prompt()
    assert "on main" not in json.dumps(messages(turnfold.open(store=store, system="New rules.")))
    assert "on main" in messages(conversation)[-1]["content"]


def test_a_failing_extension_is_logged_and_stops_nothing(conversation, workspace, caplog):
    workspace.add_section("Broken", lambda: 1 / 0)
    workspace.add_recovery_rule(lambda error: 1 / 0)
    conversation.user("Go.")
    assert messages(conversation) == [{"role": "user", "content": "Go."}]
    assert "import numpy" in workspace.generate_error_recovery_context("name 'np' is not defined")
    assert "ZeroDivisionError" in caplog.text


KILLED = """
import os, signal, sys, turnfold
conversation = turnfold.open(store=sys.argv[1])
conversation.workspace.update_uploaded_files({"filename": "sales.csv", "file_id": "file-9x7Kq2Lm"})
conversation.workspace.generate_error_recovery_context("No such file or directory: 'sale.csv'")
conversation.workspace.get_summary()
conversation.values.limit_history(2)
conversation.values.show_in_brief("step")
for step in range(150):
    conversation.values.add("step", step)
conversation.workspace.record_analysis(type="eda", summary="No gaps")
with conversation.contexts.attempt("Plot file-9x7Kq2Lm") as branch:
    branch.assistant("half done")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_everything_survives_a_kill(store):
    assert subprocess.run([sys.executable, "-c", KILLED, store]).returncode == -signal.SIGKILL
    conversation = turnfold.open(store=store)
    summary = conversation.workspace.get_summary()
    sent = json.dumps(messages(conversation.contexts.get_temp_contexts()["_tmp_0"]))

    assert conversation.is_new
    assert conversation.values.get_history("step") == [148, 149]
    assert (summary["files"], summary["wrong_path_errors"], summary["recovered"]) == (1, 1, 1)
    for text in ("step: 149", "No gaps", "/home/user/sales.csv", "Plot sales.csv", "half done"):
        assert text in sent
