"""The plan. Every change answers with the plan as it then stands."""

from copy import copy
from typing import Annotated

from fastapi import Query
from msgspec.structs import asdict

from turnfold.messages import Json
from turnfold.server.api.routing import Body, Reply, Routes
from turnfold.server.api.scope import CONVERSATION, ContextName, Name, context_of
from turnfold.server.opened import Opened
from turnfold.state import plan as library
from turnfold.state.plan.progress import DEFAULT_LEASE
from turnfold.state.plan.tree import Status

route = Routes(CONVERSATION + "/plan", "plan")


class Subtask(Reply):
    id: str
    description: str
    status: Status
    depends_on: list[str]
    attempts: int
    failure_reason: str
    outcome: str
    worker: str


class Task(Reply):
    description: str
    status: Status
    failure_reason: str
    outcome: str
    replans: int
    subtasks: list[Subtask]


class Goal(Reply):
    description: str
    status: Status
    tasks: list[Task]


class Plan(Reply):
    """`active` is the id of the context's subtask. `ready` has those that can start."""

    goal: Goal | None
    active: str | None
    ready: list[str]
    probe_state: Json


class Resumed(Plan):
    resumed: bool


class Advanced(Plan):
    advanced: bool


class Claimed(Plan):
    """`claimed` is a subtask's id, or null if none could be had."""

    claimed: str | None


class Compact(Reply):
    text: str


class NewGoal(Body):
    goal: str


class NewSubtask(Body):
    """`dependsOn` names others by id or by description."""

    description: str
    id: str = ""
    depends_on: tuple[str, ...] = ()


class NewTask(Body):
    """`before` is a task's description or its place from 0. `again` adds it even if it is there."""

    description: str
    subtasks: tuple[str | NewSubtask, ...] = ()
    before: str | int | None = None
    again: bool = False


class Move(Body):
    """Each is a description or a place from 0. Without `before`, the task goes to the end."""

    task: str | int
    before: str | int | None = None


class Cancellation(Body):
    """`task` is a description or a place from 0. By default it is the one at hand."""

    task: str | int | None = None
    reason: str = ""


class Replanning(Body):
    """`task` is a description or a place from 0. By default it is the one at hand."""

    subtasks: tuple[str | NewSubtask, ...]
    task: str | int | None = None
    reason: str = ""


class Choice(Body):
    """`subtask` is an id or a description. By default it is the active one."""

    subtask: str | None = None


class Marking(Choice):
    success: bool = True
    reason: str = ""


class Claim(Body):
    """Without `subtask`, the first that is ready. `lease` is in seconds."""

    worker: str | None = None
    subtask: str | None = None
    lease: float = DEFAULT_LEASE


class Probes(Body):
    """They merge with earlier ones; null removes one."""

    probes: Json


@route("GET")
def get_plan(opened: Opened, name: Name, context: ContextName = "main") -> Plan:
    """Get the plan"""
    return Plan.picked(_fields(_plan(opened, name, context)))


@route("GET", "/compact")
def get_compact_context(
    opened: Opened,
    name: Name,
    context: ContextName = "main",
    max_chars: Annotated[int, Query(alias="maxChars", ge=0, le=10**9)] = 2_000,
) -> Compact:
    """Get what the next step needs to know, as text"""
    return Compact(_plan(opened, name, context).get_compact_context(max_chars))


@route("PUT")
def set_goal(opened: Opened, name: Name, body: NewGoal, context: ContextName = "main") -> Resumed:
    """Resume this goal, or start it in the place of any other"""
    plan = _plan(opened, name, context)
    resumed = plan.load_or_init(body.goal)
    return Resumed.picked(_fields(plan), resumed=resumed)


@route("DELETE")
def drop_goal(opened: Opened, name: Name, reason: str = "", context: ContextName = "main") -> Plan:
    """Drop the goal"""
    plan = _plan(opened, name, context)
    plan.drop_goal(reason)
    return Plan.picked(_fields(plan))


@route("POST", "/tasks")
def add_task(opened: Opened, name: Name, body: NewTask, context: ContextName = "main") -> Plan:
    """Add a task

    One that the goal already has gains only the subtasks that it lacks.
    """
    plan = _plan(opened, name, context)
    plan.add_task(body.description, _subtasks(body.subtasks), before=body.before, again=body.again)
    return Plan.picked(_fields(plan))


@route("POST", "/move")
def move_task(opened: Opened, name: Name, body: Move, context: ContextName = "main") -> Plan:
    """Put a task before another"""
    plan = _plan(opened, name, context)
    plan.move_task(body.task, body.before)
    return Plan.picked(_fields(plan))


@route("POST", "/cancel")
def cancel_task(
    opened: Opened, name: Name, body: Cancellation, context: ContextName = "main"
) -> Plan:
    """Call off what is left of a task"""
    plan = _plan(opened, name, context)
    plan.cancel_task(body.task, reason=body.reason)
    return Plan.picked(_fields(plan))


@route("POST", "/replan")
def replan(opened: Opened, name: Name, body: Replanning, context: ContextName = "main") -> Plan:
    """Replace what is left of a task"""
    plan = _plan(opened, name, context)
    plan.replan(_subtasks(body.subtasks), body.task, reason=body.reason)
    return Plan.picked(_fields(plan))


@route("POST", "/mark")
def mark_subtask(opened: Opened, name: Name, body: Marking, context: ContextName = "main") -> Plan:
    """Say how a subtask went"""
    plan = _plan(opened, name, context)
    plan.mark_subtask_complete(body.success, body.reason, subtask=body.subtask)
    return Plan.picked(_fields(plan))


@route("POST", "/advance")
def advance(opened: Opened, name: Name, context: ContextName = "main") -> Advanced:
    """Move to the next subtask that can start"""
    plan = _plan(opened, name, context)
    advanced = plan.advance_to_next_subtask()
    return Advanced.picked(_fields(plan), advanced=advanced)


@route("POST", "/claim")
def claim(opened: Opened, name: Name, body: Claim, context: ContextName = "main") -> Claimed:
    """Take a subtask that no other worker has"""
    plan = _plan(opened, name, context)
    taken = plan.claim(body.worker, subtask=body.subtask, lease=body.lease)
    return Claimed.picked(_fields(plan), claimed=taken.id if taken else None)


@route("POST", "/release")
def release(opened: Opened, name: Name, body: Choice, context: ContextName = "main") -> Plan:
    """Make a claimed, failed or blocked subtask pending again"""
    plan = _plan(opened, name, context)
    plan.release(body.subtask)
    return Plan.picked(_fields(plan))


@route("PATCH", "/probes")
def update_probes(opened: Opened, name: Name, body: Probes, context: ContextName = "main") -> Plan:
    """Record checks of the real world"""
    plan = _plan(opened, name, context)
    plan.update_probe_state(body.probes)
    return Plan.picked(_fields(plan))


def _plan(opened: Opened, name: str, context: str) -> library.Plan:
    # A context's own plan remembers each thread's claim, and a thread here serves anyone.
    return copy(context_of(opened, name, context).plan)


def _subtasks(given: tuple[str | NewSubtask, ...]) -> list[str | Json]:
    return [each if isinstance(each, str) else asdict(each) for each in given]


def _fields(plan: library.Plan) -> Json:
    def task(fields: Json) -> Task:
        return Task.picked(fields, subtasks=list(map(Subtask.picked, fields["subtasks"])))

    fields = plan.to_dict()
    if goal := fields["goal"]:
        fields["goal"] = Goal.picked(goal, tasks=list(map(task, goal["tasks"])))
    return fields
