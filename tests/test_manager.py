import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import turnfold
from turnfold import ContextManager, InvalidInput
from turnfold.state.values import Values
from turnfold.state.workspace import Workspace

EXAMPLE = """
from turnfold import ContextManager, Subtask, Task

ctx = ContextManager()
ctx.load_or_init("Ship the parser")
task = Task(description="Write it")
task.subtasks = [Subtask(description="Lexer"), Subtask(description="Grammar")]
ctx.state.goal.tasks.append(task)
allowed = ctx.record_action(name="write_file", args={"path": "lexer.py"}, result="success")
print(ctx.get_compact_context(max_chars=2000))
"""


def test_a_script_resumes_in_a_new_process_without_doubling_its_task():
    for _ in range(2):
        subprocess.run([sys.executable, "-c", EXAMPLE], check=True, capture_output=True)
    ctx = ContextManager()
    assert ctx.load_or_init("Ship the parser") is True
    (task,) = ctx.state.goal.tasks
    assert [len(subtask.actions) for subtask in task.subtasks] == [2, 0]
    assert (ctx.state.current_task_idx, ctx.state.current_subtask_idx) == (0, 0)


def test_it_touches_no_disk_until_it_has_a_name():
    ctx, thing = ContextManager(), object()
    ctx.add("thing", thing)
    assert ctx.get("thing") is thing
    assert ctx.record_action("ls")
    with pytest.raises(InvalidInput, match="goal"):
        ctx.load_or_init("")
    assert not Path(os.environ["TURNFOLD_STORE"]).exists()


def test_load_or_init_carries_over_what_it_holds_and_doubles_nothing(store):
    for resumed in (False, True):
        ctx = ContextManager(store=store)
        ctx.limit_history(2, "score")
        for score in (1, 2, 3):
            ctx.add("score", score)
        ctx.update_uploaded_files([{"filename": "sales.csv"}])
        ctx.add_section("Weather", lambda: "sunny")
        ctx.update_probe_state({"built": True})
        ctx.configure(repeats=2)
        ctx.conversation.user("Hello")
        ctx.conversation.pin("No tabs.")
        assert ctx.load_or_init("Ship it") is resumed
        assert "sunny" in ctx.generate_system_context()
    again = ContextManager(ctx.conversation.name, store)
    again.add("score", 4)
    assert again.get_history("score") == [3, 4]
    assert "sales.csv" in again.generate_system_context()
    assert again.state.probe_state == {"built": True}
    assert [message.content for message in again.conversation.messages] == ["Hello"]
    assert list(again.conversation.pins.values()) == ["No tabs."]
    assert [again.record_action("ls") for _ in range(2)] == [True, False]


def test_resuming_adds_to_a_stored_history():
    for value in ("first", "second"):
        ctx = ContextManager()
        ctx.add("run", value)
        ctx.load_or_init("Ship it")
    assert ctx.get_history("run") == ["first", "second"]


def test_an_equal_set_in_another_order_is_not_carried_twice():
    for numbers in ([0, 8], [8, 0]):
        ctx = ContextManager()
        ctx.set("seen", set(numbers))
        ctx.load_or_init("Ship it")
    assert ctx.get_history("seen") == [{0, 8}]


def test_a_value_that_cannot_go_to_disk_is_named_and_nothing_is_lost():
    ctx, thing = ContextManager(), object()
    ctx.update({"kept": 1, "handle": thing})
    with pytest.raises(InvalidInput, match=r"'handle'.*object"):
        ctx.load_or_init("Ship it")
    assert ctx.get("handle") is thing
    assert turnfold.conversations() == []
    ctx.set("handle", "closed")
    assert ctx.load_or_init("Ship it") is False
    assert (ctx.get("kept"), ctx.get("handle")) == (1, "closed")


def test_with_a_memory_store_any_value_is_carried():
    ctx, thing = ContextManager(store=":memory:"), object()
    ctx.add("thing", thing)
    assert [ctx.load_or_init("Ship it") for _ in range(2)] == [False, True]
    assert ctx.get("thing") is thing


def test_each_goal_gets_its_own_conversation_unless_a_name_was_given():
    goals = ["Ship it", "ship it!", "!!!", "x" * 500 + "a", "x" * 500 + "b", "\0\ud800"]
    ctx, named = ContextManager(), ContextManager("mine")
    assert [ctx.load_or_init(goal) for goal in goals * 2] == [False] * 6 + [True] * 6
    assert not any(named.load_or_init(goal) for goal in goals * 2)
    assert len(turnfold.conversations()) == 7


def test_state_shows_loops_and_refuses_changes():
    ctx = ContextManager()
    for _ in range(3):
        ctx.record_action("ls")
    assert (ctx.state.loop_counts, ctx.state.blocked_actions) == ({"ls()": 3}, ["ls()"])
    with pytest.raises(InvalidInput, match="unblock"):
        ctx.state.blocked_actions.clear()
    with pytest.raises(InvalidInput, match="advance_to_next_subtask"):
        ctx.state.current_subtask_idx = 1
    assert ctx.unblock(ctx.state.blocked_actions[0]) == 1


@pytest.mark.parametrize("part", [Values, Workspace])
def test_it_offers_the_methods_of_values_and_workspace_with_their_signatures(part):
    for name, method in inspect.getmembers(part, inspect.isfunction):
        if not name.startswith("_") and name != "to_dict":
            assert inspect.signature(getattr(ContextManager, name)) == inspect.signature(method)
