"""A conversation's plan. Every change answers with the plan as it then stands."""

from copy import copy
from types import SimpleNamespace
from typing import Annotated, Any, Self

from fastapi import Depends, Query
from msgspec import Meta
from msgspec.structs import asdict

from turnfold.messages import Json
from turnfold.server.api.endpoints import Body, Deferred, Reply, Routes
from turnfold.server.api.parameters import (
    find_context,
)
from turnfold.state import plan as library
from turnfold.state.plan.progress import DEFAULT_LEASE
from turnfold.state.plan.tree import Status

route = Routes("/api/conversations/{name}/plan", "plan")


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

    @classmethod
    def now(cls, plan: library.Plan, **outcome: Any) -> Self:
        known = plan.to_dict()
        if goal := known["goal"]:  # msgspec takes fields by their Python names only from objects
            for task in goal["tasks"]:
                task["subtasks"] = [SimpleNamespace(**subtask) for subtask in task["subtasks"]]
            goal["tasks"] = [SimpleNamespace(**task) for task in goal["tasks"]]
        return cls.of(known, **outcome)


class Resumed(Plan):
    resumed: bool


class Advanced(Plan):
    advanced: bool


class Claimed(Plan):
    """`claimed` is a subtask's id, or null if none could be had."""

    claimed: str | None


class Compact(Reply):
    text: str


class NewSubtask(Body):
    """`dependsOn` names others by id or by description."""

    description: str
    id: str = ""
    depends_on: tuple[str, ...] = ()


async def _plan(context: Annotated[Deferred, Depends(find_context)]) -> Deferred:
    # A context's own plan remembers each thread's claim, and a thread here serves anyone.
    return Deferred(lambda: copy(context().plan))


ThePlan = Annotated[library.Plan, Depends(_plan)]
Subtasks = tuple[str | NewSubtask, ...]
TaskName = Annotated[str | int, Meta(description="A task's description, or its place from 0.")]
SubtaskName = Annotated[str, Meta(description="A subtask's id or description.")]
MaxChars = Annotated[int, Query(alias="maxChars", ge=0, le=10**9)]


@route("GET")
def get_plan(plan: ThePlan) -> Plan:
    """Get the plan"""
    return Plan.now(plan)


@route("GET", "/compact")
def get_compact_context(plan: ThePlan, max_chars: MaxChars = 2_000) -> Compact:
    """Get what the next step needs to know, as text"""
    return Compact(plan.get_compact_context(max_chars))


@route("PUT")
def set_goal(plan: ThePlan, *, goal: str) -> Resumed:
    """Resume this goal, or start it in the place of any other"""
    return Resumed.now(plan, resumed=plan.load_or_init(goal))


@route("DELETE")
def drop_goal(plan: ThePlan, reason: str = "") -> Plan:
    """Drop the goal"""
    plan.drop_goal(reason)
    return Plan.now(plan)


@route("POST", "/tasks")
def add_task(
    plan: ThePlan,
    *,
    description: str,
    subtasks: Subtasks = (),
    before: TaskName | None = None,
    again: bool = False,
) -> Plan:
    """Add a task. Without `again`, one that the goal has gains only the subtasks that it lacks"""
    plan.add_task(description, _drafts(subtasks), before=before, again=again)
    return Plan.now(plan)


@route("POST", "/move")
def move_task(plan: ThePlan, *, task: TaskName, before: TaskName | None = None) -> Plan:
    """Put a task before another, or else at the end"""
    plan.move_task(task, before)
    return Plan.now(plan)


@route("POST", "/cancel")
def cancel_task(plan: ThePlan, *, task: TaskName | None = None, reason: str = "") -> Plan:
    """Call off what is left of a task, by default the one at hand"""
    plan.cancel_task(task, reason=reason)
    return Plan.now(plan)


@route("POST", "/replan")
def replan(
    plan: ThePlan, *, subtasks: Subtasks, task: TaskName | None = None, reason: str = ""
) -> Plan:
    """Replace what is left of a task, by default the one at hand"""
    plan.replan(_drafts(subtasks), task, reason=reason)
    return Plan.now(plan)


@route("POST", "/mark")
def mark_subtask(
    plan: ThePlan, *, subtask: SubtaskName | None = None, success: bool = True, reason: str = ""
) -> Plan:
    """Say how a subtask went, by default the active one"""
    plan.mark_subtask_complete(success, reason, subtask=subtask)
    return Plan.now(plan)


@route("POST", "/advance")
def advance(plan: ThePlan) -> Advanced:
    """Move to the next subtask that can start"""
    return Advanced.now(plan, advanced=plan.advance_to_next_subtask())


@route("POST", "/claim")
def claim(
    plan: ThePlan,
    *,
    worker: str | None = None,
    subtask: SubtaskName | None = None,
    lease: float = DEFAULT_LEASE,
) -> Claimed:
    """Take a subtask that no other worker has, by default the first. `lease` is in seconds"""
    taken = plan.claim(worker, subtask=subtask, lease=lease)
    return Claimed.now(plan, claimed=taken.id if taken else None)


@route("POST", "/release")
def release(plan: ThePlan, *, subtask: SubtaskName | None = None) -> Plan:
    """Make a claimed, failed or blocked subtask pending again, by default the active one"""
    plan.release(subtask)
    return Plan.now(plan)


@route("PATCH", "/probes")
def update_probes(plan: ThePlan, *, probes: Json) -> Plan:
    """Record checks of the real world. They merge with earlier ones; null removes one"""
    plan.update_probe_state(probes)
    return Plan.now(plan)


def _drafts(subtasks: Subtasks) -> list[str | Json]:
    return [each if isinstance(each, str) else asdict(each) for each in subtasks]
