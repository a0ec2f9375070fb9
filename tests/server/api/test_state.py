"""The routes that change a plan, values and loops."""

import pytest

import turnfold

C = "/api/conversations/talk"


@pytest.fixture
def conversation(store):
    return turnfold.open("talk", store=store)


def test_tasks_are_inserted_moved_and_cancelled_and_the_goal_dropped(http, conversation):
    def change(route, **body):
        tasks = http.post(f"{C}/plan/{route}", json=body).json()["goal"]["tasks"]
        return [task["description"] + "!" * (task["status"] == "cancelled") for task in tasks]

    conversation.plan.load_or_init("Ship")
    change("tasks", description="Test", subtasks=["pytest"])
    assert change("tasks", description="Fix", before="Test") == ["Fix", "Test"]
    assert change("tasks", description="Fix", again=True) == ["Fix", "Test", "Fix"]
    assert change("move", task="Test", before=0) == ["Test", "Fix", "Fix"]
    assert change("cancel", task="Test", reason="later") == ["Test!", "Fix", "Fix"]
    assert http.post(f"{C}/plan/move", json={"task": "Nothing"}).status_code == 404
    assert http.delete(f"{C}/plan", params={"reason": "called off"}).json()["goal"] is None


def test_a_key_is_removed_and_its_history_names_the_writer(http, conversation):
    conversation.values.add("k", 1)
    assert http.get(f"{C}/values/k/history").json()["items"][0]["context"] == "main"
    assert [http.delete(f"{C}/values/k").status_code for _ in "12"] == [200, 404]


def test_a_request_does_not_inherit_the_claim_of_the_one_before(http, conversation):
    conversation.plan.load_or_init("Ship")
    conversation.plan.add_task("Write", ["a", "b"])
    claims = [http.post(f"{C}/plan/claim", json={"subtask": "a"}).json() for _ in range(4)]
    assert [claim["claimed"] for claim in claims] == ["1.1", None, None, None]
