"""Dependencies, several workers, and processes that are killed."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from turnfold import InvalidInput, Subtask


def planned(subtasks, store=":memory:"):
    conversation = turnfold.open("work", store=store)
    conversation.plan.load_or_init("Build")
    conversation.plan.add_task("All", subtasks)
    return conversation


def ready(plan):
    return [subtask.description for subtask in plan.ready()]


def worker(conversation, name):
    return conversation.contexts.get_context(name).plan


def test_a_subtask_is_ready_when_all_that_it_needs_is_completed():
    a = Subtask("a")
    last = {"description": "d", "depends_on": ["B", "c"]}
    plan = planned([last, a, Subtask("b", id="B", depends_on=a), Subtask("c", depends_on="a")]).plan
    order = []
    while plan.active:
        order.append(plan.active.description)
        plan.mark_subtask_complete(True)
        order.append(ready(plan))
        plan.advance_to_next_subtask()
    assert order == ["a", ["b", "c"], "b", ["c"], "c", ["d"], "d", []]


@pytest.mark.parametrize("length", [1, 2, 2_000])
def test_a_cycle_is_refused(length):
    plan = planned(["first"]).plan
    ring = [Subtask(f"s{n}", depends_on=[f"s{(n + 1) % length}"]) for n in range(length)]
    with pytest.raises(InvalidInput, match=r"cycle: 's\d+' needs 's\d+'"):
        plan.add_task("Ring", ring)
    assert len(plan.goal.tasks) == 1


def test_what_needed_a_replaced_subtask_needs_its_replacements():
    plan = planned(["old"]).plan
    (later,) = plan.add_task("Later", [Subtask("later", depends_on="old")]).subtasks
    with pytest.raises(InvalidInput, match="cycle"):
        plan.replan([Subtask("new", depends_on=later)])
    task = plan.replan(["one", "two"])
    assert later.depends_on == [subtask.id for subtask in task.subtasks]
    assert ready(plan) == ["one", "two"]


def test_a_goal_is_blocked_once_nothing_else_can_be_done():
    plan = planned(["a", Subtask("b", depends_on="a"), "c"]).plan
    plan.mark_subtask_complete(False)
    plan.mark_subtask_complete(False)
    assert plan.advance_to_next_subtask()
    assert (plan.active.description, plan.goal.status) == ("c", "in_progress")
    plan.mark_subtask_complete(True)
    assert not plan.advance_to_next_subtask()
    assert plan.goal.status == "blocked"


def test_each_context_has_its_own_subtask_and_actions():
    conversation = planned(["a", "b"])
    one, two = worker(conversation, "one"), worker(conversation, "two")
    a, b = one.claim(), two.claim()
    assert (one.active, two.active, conversation.plan.active) == (a, b, None)
    assert (one.claim(subtask=b), conversation.plan.claim(), a.worker) == (None, None, "one")
    assert one.claim(subtask=a) == a
    conversation.contexts.get_context("two").loops.record_action("ls")
    assert (len(a.actions), len(b.actions)) == (0, 1)
    one.replan(["c"])
    assert [subtask.description for subtask in a.task.subtasks] == ["b", "c"]


def test_the_first_subtask_cannot_be_claimed_once_work_on_it_has_begun():
    conversation = planned(["a", "b"])
    conversation.assistant(tool_calls=[{"name": "ls", "arguments": {}}])
    assert worker(conversation, "one").claim().description == "b"


def test_threads_that_share_a_context_each_finish_their_own_claim():
    plan = planned(list("abcd")).plan
    all_claimed = threading.Barrier(4, timeout=60)

    def work(_):
        subtask = plan.claim()
        all_claimed.wait()
        plan.mark_subtask_complete(True, subtask.description)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [subtask.outcome for subtask in plan.goal.tasks[0].subtasks] == list("abcd")


CLAIMER = """
import sys, turnfold
plan = turnfold.open("work", store=sys.argv[1]).plan
print("ready", flush=True)
input()
while subtask := plan.claim():
    print(subtask.description)
"""


def test_processes_never_claim_the_same_subtask(store):
    planned([str(n) for n in range(150)], store)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    claimers = [subprocess.Popen([sys.executable, "-c", CLAIMER, store], **pipes) for _ in range(3)]
    for claimer in claimers:
        claimer.stdout.readline()
    for claimer in claimers:
        print(file=claimer.stdin, flush=True)
    claimed = [int(line) for claimer in claimers for line in claimer.communicate()[0].split()]
    assert sorted(claimed) == list(range(150))


def test_a_silent_workers_claim_is_taken_over_and_it_can_no_longer_finish():
    conversation = planned(["a"])
    dead, heir = worker(conversation, "dead"), worker(conversation, "heir")
    subtask = dead.claim(lease=0)
    assert heir.claim() == subtask
    assert (dead.active, subtask.worker, ready(dead)) == (None, "heir", [])
    with pytest.raises(InvalidInput, match="taken over"):
        dead.mark_subtask_complete(True)


def test_recording_anything_renews_a_lease(monkeypatch):
    conversation = planned(["a"])
    busy = conversation.contexts.get_context("busy")
    busy.plan.claim(lease=1e-6)
    said = busy.user("Still here.")
    monkeypatch.setattr("time.time", said.timestamp.timestamp)
    assert conversation.plan.ready() == []
    monkeypatch.setattr("time.time", lambda: said.timestamp.timestamp() + 1)
    assert ready(conversation.plan) == ["a"]


def test_release_frees_a_claim_at_once():
    conversation = planned(["a"])
    subtask = worker(conversation, "dead").claim()
    conversation.plan.release(subtask.id)
    assert worker(conversation, "heir").claim() == subtask


KILLED = """
import json, os, signal, sys
from turnfold import ContextManager

def repeat(ctx):
    ctx.record_action("ls", {}, "same")

STEPS = [
    lambda ctx: ctx.add_task("Write", ["Lexer", "Grammar"]),
    lambda ctx: ctx.add_task("Release", ["Tag"]),
    repeat, repeat, repeat,
    lambda ctx: ctx.mark_subtask_complete(True, "done"),
    lambda ctx: ctx.advance_to_next_subtask(),
    lambda ctx: ctx.mark_subtask_complete(False, "once"),
    lambda ctx: ctx.mark_subtask_complete(False, "twice"),
    lambda ctx: ctx.replan(["Library"]),
    lambda ctx: ctx.mark_subtask_complete(True),
    lambda ctx: ctx.advance_to_next_subtask(),
    lambda ctx: ctx.mark_subtask_complete(True),
    lambda ctx: ctx.advance_to_next_subtask(),
]

def report(ctx):
    seen = [ctx.conversation.plan.to_dict(), ctx.get_loop_summary(), ctx.get_compact_context()]
    print(json.dumps(seen), flush=True)

# Each step has a process of its own. This one never opens the store, so they inherit nothing.
for step in STEPS:
    if not os.fork():
        ctx = ContextManager(store=sys.argv[1])
        ctx.load_or_init("Ship the parser")
        report(ctx)
        step(ctx)
        report(ctx)
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
"""


def test_a_process_killed_at_each_point_resumes_there_with_the_same_blocks(store):
    run = subprocess.run([sys.executable, "-c", KILLED, store], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    at_death, on_resuming = reports[1::2], reports[2::2]
    assert on_resuming == at_death[:-1]
    active = [plan["active"] for plan, *_ in at_death]
    assert active == ["1.1"] * 6 + ["1.2"] * 3 + ["1.3"] * 2 + ["2.1"] * 2 + [None]
    assert [len(loops["blocked_actions"]) for _, loops, _ in at_death] == [0] * 4 + [1] * 10
