"""Plans that change: by the program, and by a model, whose calls are scripted."""

import sys

import pytest

import turnfold
from tests.state.plan.test_source import call, text_of, tool
from turnfold import InvalidInput, NotFound, Subtask, Task


@pytest.fixture
def conversation():
    conversation = turnfold.open(store=":memory:")
    conversation.user("Move the shop.")
    conversation.plan.load_or_init("Move the shop")
    conversation.plan.add_task("Copy", ["Files", "Database"])
    conversation.plan.add_task("Switch", ["DNS"])
    conversation.plan.add_task("Tell", ["Mail"])
    return conversation


@pytest.fixture
def plan(conversation):
    return conversation.plan


def work_through(plan):
    done = []
    while plan.active:
        done.append(plan.active.description)
        plan.mark_subtask_complete()
        plan.advance_to_next_subtask()
    return done


def tasks(plan):
    return [(task.description, task.status) for task in plan.goal.tasks]


@pytest.mark.parametrize(
    ("change", "order"),
    [
        (lambda p: p.add_task("New", ["N"], before="Tell"), "Files Database DNS N Mail"),
        (lambda p: p.add_task("New", ["N"], before=0), "N Files Database DNS Mail"),
        (lambda p: p.add_task("Tell", ["Mail"], before=0), "Files Database DNS Mail"),
        (lambda p: p.add_task("Copy", ["Files"], again=True), "Files Database DNS Mail Files"),
        (lambda p: p.move_task("Tell", before="Switch"), "Files Database Mail DNS"),
        (lambda p: p.move_task(p.goal.tasks[2], before="Copy"), "Mail Files Database DNS"),
        (lambda p: p.move_task("Copy"), "DNS Mail Files Database"),
        (lambda p: p.move_task("Copy", "Copy"), "Files Database DNS Mail"),
        (lambda p: p.cancel_task(), "DNS Mail"),
        (lambda p: p.cancel_task("Switch"), "Files Database Mail"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("begun", [False, True])
def test_work_follows_the_changed_order(conversation, plan, change, order, begun):
    if begun:
        call(conversation, "ls")
    change(plan)
    assert work_through(plan) == order.split()
    assert plan.goal.status == "completed"


def test_places_follow_the_order_and_ids_stay(plan):
    plan.move_task("Copy")
    assert [task["description"] for task in plan.to_dict()["goal"]["tasks"]][::2] == [
        "Switch",
        "Copy",
    ]
    assert (plan.current_task_idx, plan.active.id) == (0, "2.1")
    assert "Task 1/3: Switch" in plan.get_compact_context()
    assert plan.replan(["Post"], task=1).description == "Tell"


def test_a_claim_is_not_disturbed_by_a_move(plan):
    claimed = plan.claim()
    plan.move_task("Copy")
    assert plan.active == claimed


def test_a_change_that_names_no_task_records_nothing(plan):
    before = plan.to_dict()
    for change in (
        lambda: plan.add_task("New", ["N"], before="Nothing"),
        lambda: plan.move_task("Copy", before=3),
        lambda: plan.cancel_task(True),
    ):
        with pytest.raises(NotFound):
            change()
    assert plan.to_dict() == before


@pytest.mark.parametrize("how", ["cancel_task", "replan"])
def test_a_task_that_was_called_off_is_never_done(plan, how):
    plan.mark_subtask_complete(True, "copied")
    getattr(plan, how)(*[[]] * (how == "replan"), "Copy", reason="no need")
    assert "Cancelled: Copy → no need" in plan.get_compact_context()
    assert work_through(plan) == ["DNS", "Mail"]
    assert tasks(plan) == [("Copy", "cancelled"), ("Switch", "completed"), ("Tell", "completed")]
    assert plan.get_compact_context().endswith("No task is left.")
    with pytest.raises(InvalidInput, match="already completed"):
        plan.cancel_task("Tell")
    plan.replan(["Database"], "Copy")
    assert work_through(plan) == ["Database"]
    assert tasks(plan)[0] == ("Copy", "completed")


def test_what_needs_cancelled_work_is_cancelled_and_its_worker_is_told(conversation, plan):
    plan.add_task("Check", [Subtask("Ping", depends_on="DNS"), Subtask("Sign", depends_on="Ping")])
    worker = conversation.contexts.get_context("worker").plan
    worker.claim(subtask="DNS")
    plan.cancel_task("Switch")
    assert [status for _, status in tasks(plan)] == ["pending", "cancelled"] * 2
    with pytest.raises(InvalidInput, match="was cancelled"):
        worker.mark_subtask_complete()
    with pytest.raises(InvalidInput, match="was cancelled"):
        plan.add_task("More", [Subtask("Log", depends_on="Ping")])
    for task in ("Copy", "Tell"):
        plan.cancel_task(task)
    assert plan.goal.status == "cancelled"


def test_a_dropped_goal_is_gone_and_the_model_hears_of_it(conversation, plan):
    goal = plan.goal
    conversation.prompt()
    plan.drop_goal("we are staying")
    assert (plan.goal, plan.active, goal.status) == (None, None, "cancelled")
    assert text_of(conversation.prompt()).count("Cancelled: Move the shop → we are staying") == 1
    assert plan.load_or_init("Move the shop") is False
    assert plan.get_compact_context() == "Goal: Move the shop"


def test_a_finished_goal_is_dropped_without_a_word(plan):
    goal = plan.goal
    work_through(plan)
    plan.drop_goal()
    assert (plan.get_compact_context(), goal.status) == ("", "completed")


def test_changes_outlast_a_snapshot(store):
    plan = turnfold.open(store=store).plan
    plan.load_or_init("Many")
    for n in range(120):
        plan.add_task(f"task {n}", [f"step {n}"], before=0 if n else None)
    plan.cancel_task("task 7")
    again = turnfold.open(store=store).plan
    again.add_task("task 3", ["step 3"])
    assert again.to_dict() == plan.to_dict()
    assert (len(again.goal.tasks), again.active.description) == (120, "step 119")


@pytest.mark.parametrize(
    "add",
    [
        lambda c, name: c.plan.add_task(name, ["Run", Subtask("Check", depends_on="Run")]),
        lambda c, name: c.plan.add_task(name, ["Run"], before="Tell"),
        lambda c, name: c.plan.goal.tasks.append(Task(name, ["Run"])),
        lambda c, name: tool(c, "add", task=name, subtasks=["Run"]),
    ],
    ids=["add_task", "before", "append", "tool"],
)
@pytest.mark.parametrize("done", [0, 150])
def test_adding_a_task_runs_no_more_code_in_a_large_plan(conversation, plan, add, done):
    def calls_to_add(name):
        add(conversation, f"before {name}")
        calls = []
        sys.setprofile(lambda frame, *_: calls.append("state.plan" in frame.f_globals["__name__"]))
        add(conversation, name)
        sys.setprofile(None)
        return sum(calls)

    def grow(tasks, done):
        for _ in range(tasks):
            plan.add_task("More", ["Run"], again=True)
        for _ in range(done):
            plan.mark_subtask_complete()
            plan.advance_to_next_subtask()

    grow(20, done // 15)
    early = calls_to_add("early")
    grow(300, done)
    assert calls_to_add("late") < 1.5 * early


def test_a_model_inserts_moves_cancels_and_drops(conversation, plan):
    said = tool(conversation, "add", task="Back up", before="Copy").content
    assert "(now): Back up" in said and said.endswith("Other tasks: Copy; Switch; Tell")
    assert tool(conversation, "move", task="Copy").content.endswith("Switch; Tell; Copy")
    assert "Cancelled: Tell → no" in tool(conversation, "cancel", task="Tell", note="no").content
    assert tool(conversation, "cancel", task=2).is_error
    assert "There is no goal now." in tool(conversation, "drop").content
    assert tool(conversation, "done").is_error


@pytest.mark.parametrize("outcome", ["done", "failed"])
def test_a_task_that_the_model_adds_again_is_done_again(conversation, plan, outcome):
    plan.drop_goal()
    tool(conversation, "add", task="Run tests", subtasks=["pytest"])
    tool(conversation, outcome, note="Two fail.")
    tool(conversation, "add", task="Fix", subtasks=["Edit"])
    tool(conversation, "add", task="Run tests", subtasks=["pytest"])
    assert work_through(plan)[-2:] == ["Edit", "pytest"]


def test_a_model_adds_to_an_open_task_and_is_told_of_a_repeat(conversation, plan):
    tool(conversation, "add", task="Copy", subtasks=["Database", "Images"])
    assert "Nothing was added" in tool(conversation, "add", task="Tell", subtasks=["Mail"]).content
    assert work_through(plan) == ["Files", "Database", "Images", "DNS", "Mail"]


def test_new_work_does_not_tick_off_a_job_that_the_user_called_off(conversation, plan):
    conversation.user("Stop, we are staying. Translate the menu instead.")
    refused = tool(conversation, "add", goal="Translate the menu", task="Translate")
    assert refused.is_error and "action=drop" in refused.content
    tool(conversation, "add", task="Translate", subtasks=["Starters", "Mains"])
    assert tool(conversation, "done").is_error
    assert not tool(conversation, "done", subtask="Starters").is_error
    assert [s.description for s in plan.ready()] == ["Files", "Database", "DNS", "Mail", "Mains"]
    tool(conversation, "drop")
    assert "Goal: Menu" in tool(conversation, "add", goal="Menu", task="Mains").content


def test_a_word_from_the_user_alone_does_not_hold_up_the_plan(conversation, plan):
    conversation.user("Go on.")
    assert "Done: Files" in tool(conversation, "done").content


def test_a_model_cannot_shed_its_blocks_by_dropping_the_goal(conversation):
    for _ in range(3):
        call(conversation, "ls")
    tool(conversation, "drop")
    tool(conversation, "add", goal="Something else", task="Other")
    assert not conversation.loops.check("ls")


@pytest.fixture
def planned_by_a_model():
    conversation = turnfold.open(store=":memory:")
    conversation.user("Go.")
    arguments = {"action": "add", "goal": "Open locker 7291", "task": "Walk"}
    conversation.assistant("", [{"id": "c1", "name": "turnfold_plan", "arguments": arguments}])
    conversation.dispatch(conversation.pending_calls[0])
    return conversation


def test_a_plan_from_a_turn_that_was_taken_back_never_reaches_a_model(planned_by_a_model):
    conversation = planned_by_a_model
    worker = conversation.contexts.get_context("worker")
    assert "7291" in text_of(worker.prompt())
    conversation.rewind(1)
    assert "7291" not in text_of(conversation.prompt()) + text_of(worker.prompt())
    assert tool(conversation, "done").is_error
    assert "no plan yet" in tool(conversation, "show").content
    assert "7291" not in text_of(conversation.prompt(focus=True))


def test_a_plan_outlives_an_edit_further_up_that_keeps_its_call(planned_by_a_model):
    conversation = planned_by_a_model
    conversation.sync([{"role": "user", "content": "Go on."}, *conversation.messages[1:]])
    assert "Done: Walk" in tool(conversation, "done").content
    kept = len(conversation.messages)
    tool(conversation, "add", task="Run")
    conversation.rewind(kept)  # which takes back only the later call
    assert "Done: Walk" in tool(conversation, "show").content


@pytest.mark.parametrize("marks", [["done"], ["done"] * 3, ["failed"], ["failed", "failed"]])
@pytest.mark.parametrize("then", ["prompt", "tool"])
def test_marks_from_turns_that_were_taken_back_are_undone(conversation, plan, marks, then):
    tool(conversation, "done", note="copied")
    kept, before = len(conversation.messages), plan.get_compact_context()
    for action in marks:
        tool(conversation, action, note="code 7291")
    worker = conversation.contexts.get_context("worker")
    assert "7291" in text_of(worker.prompt())
    conversation.rewind(kept)
    if then == "tool":
        assert tool(conversation, "show").content.startswith(before)
    assert before in text_of(conversation.prompt())
    assert "7291" not in text_of(conversation.prompt()) + text_of(worker.prompt())
    assert (plan.get_compact_context(), plan.active.attempts) == (before, 0)
    assert conversation.prompt() == conversation.prompt()
    assert work_through(plan) == ["Database", "DNS", "Mail"]


def test_an_edit_further_up_keeps_the_marks_whose_calls_it_keeps(conversation, plan):
    for note in ("one", "two"):
        arguments = {"action": "done", "note": note}
        conversation.assistant("", [{"id": note, "name": "turnfold_plan", "arguments": arguments}])
        conversation.dispatch(conversation.pending_calls[0])
    conversation.sync([{"role": "user", "content": "Move it."}, *conversation.messages[1:3]])
    conversation.prompt()
    assert [subtask.outcome for subtask in plan.goal.tasks[0].subtasks] == ["one", ""]


def test_a_rewind_leaves_the_programs_marks(conversation, plan):
    call(conversation, "ls")
    plan.mark_subtask_complete(True, "copied")
    conversation.rewind(1)
    assert "Subtask 1/2 (completed)" in text_of(conversation.prompt())
