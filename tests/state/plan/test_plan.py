"""The tree, and working through it alone."""

import copy
import json
import operator

import pytest

import turnfold
from turnfold import Goal, InvalidInput, NotFound, Subtask, Task


@pytest.fixture
def conversation():
    conversation = turnfold.open(store=":memory:")
    conversation.plan.load_or_init("Ship the parser")
    conversation.plan.add_task("Write it", ["Lexer", "Grammar"])
    conversation.plan.add_task("Release it", ["Tag"])
    return conversation


@pytest.fixture
def plan(conversation):
    return conversation.plan


def statuses(plan):
    return [subtask.status for task in plan.goal.tasks for subtask in task.subtasks]


def test_subtasks_are_worked_in_order_across_tasks(plan):
    places = []
    while True:
        places.append((plan.active.description, plan.current_task_idx, plan.current_subtask_idx))
        plan.mark_subtask_complete(True, f"made {plan.active.id}")
        if not plan.advance_to_next_subtask():
            break
        assert plan.active.status == plan.goal.status == "in_progress"
    assert places == [("Lexer", 0, 0), ("Grammar", 0, 1), ("Tag", 1, 0)]
    assert plan.goal.status == "completed"
    assert plan.goal.tasks[0].outcome == "made 1.2"


def test_a_finished_plan_answers_calmly_and_can_grow(conversation, plan):
    for _ in range(5):
        plan.mark_subtask_complete(True)
        plan.advance_to_next_subtask()
    assert (plan.active, plan.ready(), plan.claim()) == (None, [], None)
    assert conversation.loops.record_action("ls")
    assert "All tasks are completed." in plan.get_compact_context()
    with pytest.raises(InvalidInput, match="No task is left"):
        plan.replan(["More"])
    plan.add_task("Announce it", ["Write a post"])
    assert plan.active.description == "Write a post"


def test_the_same_goal_resumes_and_another_inherits_nothing(conversation, plan):
    old = plan.goal
    plan.update_probe_state({"built": True})
    for _ in range(3):
        conversation.loops.record_action("ls")
    assert plan.load_or_init(" Ship  the parser\n") is True
    assert not conversation.loops.check("ls")
    assert plan.load_or_init("Ship the printer") is False
    assert (plan.goal.tasks, plan.probe_state, plan.active) == ([], {}, None)
    assert conversation.loops.record_action("ls")
    assert len(old.tasks[0].subtasks[0].actions) == 3
    with pytest.raises(InvalidInput, match="another goal"):
        old.tasks.append(Task("Late"))


def test_a_second_failure_blocks_the_subtask_and_hands_the_problem_up(conversation, plan):
    subtask = plan.active
    plan.mark_subtask_complete(False, "no tokens")
    assert (subtask.status, subtask.attempts, subtask.failure_reason) == ("failed", 1, "no tokens")
    conversation.loops.record_action("edit")
    assert subtask.status == "in_progress"
    plan.mark_subtask_complete(False, "bad regex")
    assert (subtask.status, subtask.attempts) == ("blocked", 2)
    assert (subtask.task.status, subtask.task.failure_reason) == ("blocked", "bad regex")
    verdict = conversation.loops.verdict
    assert (verdict.level, verdict.kind) == ("block", "escalation")
    assert "bad regex" in verdict.reason
    assert subtask not in plan.ready()
    plan.release(subtask)
    assert (plan.active, subtask.status, subtask.task.status) == (subtask, "pending", "pending")


def test_the_number_of_failures_can_be_set(conversation, plan):
    conversation.loops.configure(failures=1)
    plan.mark_subtask_complete(False)
    assert plan.active.status == "blocked"


def test_replan_replaces_what_is_left_of_the_task(conversation, plan):
    plan.mark_subtask_complete(True)
    plan.advance_to_next_subtask()
    plan.mark_subtask_complete(False, "ambiguous")
    plan.mark_subtask_complete(False, "ambiguous")
    task = plan.replan(["Use a library", "Wrap it"])
    assert [s.description for s in task.subtasks] == ["Lexer", "Use a library", "Wrap it"]
    assert (task.status, task.replans, plan.current_subtask_idx) == ("in_progress", 1, 1)
    assert conversation.loops.verdict.level == "ok"
    assert plan.advance_to_next_subtask()
    assert plan.active.description == "Use a library"
    plan.add_task("Write it", ["Lexer", "Grammar"])
    assert len(task.subtasks) == 3


def test_replan_can_name_its_task(plan):
    plan.replan(["Upload"], task="Release it")
    plan.replan(["Sign", "Upload"], plan.goal.tasks[1])
    assert [s.description for s in plan.goal.tasks[1].subtasks] == ["Sign", "Upload"]
    assert plan.active.description == "Lexer"
    with pytest.raises(NotFound):
        plan.replan(["x"], task="No such task")


def test_advancing_without_finishing_ends_and_leaves_the_work_ready(plan):
    assert [plan.advance_to_next_subtask() for _ in range(4)] == [True, True, False, False]
    assert statuses(plan) == ["pending", "pending", "in_progress"]
    assert [s.description for s in plan.ready()] == ["Lexer", "Grammar"]


def test_the_same_action_in_each_subtask_is_no_loop(conversation, plan):
    for _ in range(3):
        assert conversation.loops.record_action("run_tests", {}, "passed")
        plan.mark_subtask_complete(True)
        plan.advance_to_next_subtask()


def test_actions_come_from_messages_and_from_record_action(conversation, plan):
    lexer = plan.active
    conversation.loops.record_action("write", {"path": "l.py"}, "error", "disk full")
    conversation.assistant(tool_calls=[{"name": n, "arguments": "{bad"} for n in ("a", "b")])
    conversation.tool("No such file", is_error=True)
    assert lexer.actions[-1].result is None
    plan.advance_to_next_subtask()
    conversation.tool("late")
    conversation.loops.record_action("next")
    assert [(a.name, a.args, a.result, a.error) for a in lexer.actions] == [
        ("write", {"path": "l.py"}, "error", "disk full"),
        ("a", "{bad", "No such file", "No such file"),
        ("b", "{bad", "late", ""),
    ]
    assert lexer.actions[0].time.tzinfo
    assert [action.name for action in plan.active.actions] == ["next"]
    conversation.rewind(0)
    assert [action.name for action in lexer.actions] == ["write"]


def test_appending_attaches_and_never_doubles(plan):
    for _ in range(2):
        task, subtask = Task("Document it", ["Test", "Fix", "Test"]), Subtask("Publish")
        plan.goal.tasks.append(task)
        task.subtasks.append(subtask)
        task.subtasks += ["Rest"]
    assert len(plan.goal.tasks) == 3
    assert [s.description for s in task.subtasks] == ["Test", "Fix", "Test", "Publish", "Rest"]
    plan.mark_subtask_complete(True, subtask=subtask)
    assert subtask.status == "completed"


def test_a_whole_goal_can_be_given(plan):
    goal = Goal("Cook", [Task("Soup", [Subtask("Shop", status="completed"), Subtask("Boil")])])
    assert plan.load_or_init(goal) is False
    assert (plan.goal, plan.active.description) == (goal, "Boil")


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda plan: setattr(plan.active, "status", "completed"), "mark_subtask_complete"),
        (lambda plan: setattr(plan.goal, "description", "x"), "load_or_init"),
        (lambda plan: setattr(plan.goal.tasks[0], "subtasks", []), "replan"),
        (lambda plan: plan.goal.tasks.pop(), "replan"),
        (lambda plan: operator.delitem(plan.goal.tasks[0].subtasks, 0), "replan"),
        (lambda plan: plan.active.actions.append(None), "record_action"),
        (lambda plan: plan.active.depends_on.append("2.1"), "replan"),
        (lambda plan: plan.probe_state.update(a=True), "update_probe_state"),
    ],
)
def test_other_changes_to_attached_state_name_the_method(plan, change, names):
    before = plan.to_dict()
    with pytest.raises(InvalidInput, match=names):
        change(plan)
    assert plan.to_dict() == before


@pytest.mark.parametrize(
    "wrong",
    [
        lambda plan: plan.load_or_init(""),
        lambda plan: plan.load_or_init(" \n"),
        lambda plan: plan.load_or_init(None),
        lambda plan: plan.add_task(""),
        lambda plan: plan.add_task("x" * 10_001),
        lambda plan: plan.add_task("New", [""]),
        lambda plan: plan.add_task("New", 5),
        lambda plan: plan.add_task("New", [{"name": "x"}]),
        lambda plan: plan.add_task("New", [Subtask("x", id="1.1")]),
        lambda plan: plan.add_task("New", [Subtask("x", depends_on=["nothing"])]),
        lambda plan: plan.add_task("New", map(str, range(5_000))),
        lambda plan: plan.goal.tasks.extend([Task("Fine"), Task("")]),
        lambda plan: plan.mark_subtask_complete("Lexer"),
        lambda plan: plan.claim(lease=-1),
        lambda plan: plan.update_probe_state(["a"]),
        lambda plan: plan.update_probe_state(dict.fromkeys(range(1_001), True)),
    ],
)
def test_bad_input_is_refused_and_records_nothing(plan, wrong):
    before = plan.to_dict()
    with pytest.raises(InvalidInput):
        wrong(plan)
    assert plan.to_dict() == before


def test_a_plan_needs_a_goal_first():
    plan = turnfold.open(store=":memory:").plan
    assert (plan.goal, plan.get_compact_context()) == (None, "")
    assert plan.advance_to_next_subtask() is False
    with pytest.raises(InvalidInput, match="load_or_init"):
        plan.add_task("Write it")
    with pytest.raises(InvalidInput, match="no active subtask"):
        plan.mark_subtask_complete(True)


def test_probes_merge_and_none_removes_one(plan):
    plan.update_probe_state({"a": True, "b": False, "files": ["x"]})
    plan.update_probe_state({"a": None, "b": True})
    assert copy.deepcopy(plan.probe_state) == {"b": True, "files": ["x"]}


def test_odd_text_is_kept_exactly_and_shown_safely(store):
    odd = "a\0b\ud800c"
    plan = turnfold.open(store=store).plan
    plan.load_or_init(odd)
    plan.add_task(odd, [odd])
    plan.update_probe_state({odd: odd})
    plan.mark_subtask_complete(False, odd)
    again = turnfold.open(store=store).plan
    assert again.load_or_init(odd)
    assert again.active.failure_reason == again.active.description == again.probe_state[odd] == odd
    assert b"\0" not in again.get_compact_context().encode()
    assert json.loads(json.dumps(again.to_dict())) == again.to_dict()


def test_a_copy_is_unattached_and_keeps_what_it_saw(plan):
    before = copy.deepcopy(plan.goal)
    plan.mark_subtask_complete(True)
    assert before.tasks[0].subtasks[0].status == "pending"
    assert copy.deepcopy(plan.goal).tasks[0].subtasks[0].attempts == 1
