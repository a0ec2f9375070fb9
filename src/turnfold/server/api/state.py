"""A conversation's state: its values, plan, loops and workspace."""

from copy import copy
from datetime import datetime
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, get_args

from fastapi import Depends, Query
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict
from pydantic.alias_generators import to_camel

from turnfold.errors import NotFound
from turnfold.messages import Json
from turnfold.server.api.endpoints import Body, Deferred, Reply, Routes
from turnfold.server.api.parameters import (
    Page,
    Paging,
    Segment,
    TheContext,
    TheConversation,
    find_context,
)
from turnfold.state import plan as library
from turnfold.state.plan.progress import DEFAULT_LEASE
from turnfold.state.plan.tree import Status
from turnfold.state.values import as_json

ROUTES = value_route, plan_route, loop_route, workspace_route = [
    Routes(f"/api/conversations/{{name}}/{part}", part)
    for part in ("values", "plan", "loops", "workspace")
]

# Values


class Value(Reply):
    """What JSON cannot hold, such as a date or bytes stored from Python, is given as text."""

    key: str
    value: Any


class PastValue(Reply):
    value: Any
    timestamp: datetime
    context: str | None
    taken_back: bool


@value_route("GET")
def list_values(conversation: TheConversation, paging: Paging) -> Page[Value]:
    """List each key's latest value"""
    values = conversation.values
    return paging.page(Value(key, as_json(values.get(key))) for key in values.keys()[paging.slice])


@value_route("PATCH")
def update_values(conversation: TheConversation, *, values: Json) -> None:
    """Set several keys, all or none"""
    conversation.values.update(values)


@value_route("GET", "/{key}")
def get_value(conversation: TheConversation, key: Segment) -> Value:
    """Get a key's latest value"""
    if key not in conversation.values:
        raise NotFound(f"The key {key!r:.80} has no value.")
    return Value(key, as_json(conversation.values.get(key)))


@value_route("PUT", "/{key}")
def set_value(conversation: TheConversation, key: Segment, *, value: Any) -> Value:
    """Replace a key's history with one value"""
    conversation.values.set(key, value)
    return Value(key, value)


@value_route("POST", "/{key}")
def add_value(conversation: TheConversation, key: Segment, *, value: Any) -> Value:
    """Append a value to a key's history"""
    conversation.values.add(key, value)
    return Value(key, value)


@value_route("DELETE", "/{key}")
def remove_value(conversation: TheConversation, key: Segment) -> None:
    """Remove a key and its history"""
    if not conversation.values.remove(key):
        raise NotFound(f"The key {key!r:.80} has no value.")


@value_route("PATCH", "/{key}")
def configure_key(
    conversation: TheConversation,
    key: Segment,
    *,
    show_in_brief: bool | UnsetType = UNSET,
    limit: int | UnsetType | None = UNSET,
) -> None:
    """Show a key to the model or hide it, or keep only its newest values. Null lifts a `limit`"""
    values = conversation.values
    if limit is not UNSET:
        values.limit_history(limit, key)
    if show_in_brief is not UNSET:
        (values.show_in_brief if show_in_brief else values.hide_from_brief)(key)


@value_route("GET", "/{key}/history")
def get_value_history(
    conversation: TheConversation, key: Segment, paging: Paging
) -> Page[PastValue]:
    """List a key's values, oldest first"""
    history = conversation.values.get_timed_history(key)[paging.slice]
    return paging.page(PastValue.of(timed, value=as_json(timed.value)) for timed in history)


# The plan. Every change answers with the plan as it then stands.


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


@plan_route("GET")
def get_plan(plan: ThePlan) -> Plan:
    """Get the plan"""
    return Plan.now(plan)


@plan_route("GET", "/compact")
def get_compact_context(plan: ThePlan, max_chars: MaxChars = 2_000) -> Compact:
    """Get what the next step needs to know, as text"""
    return Compact(plan.get_compact_context(max_chars))


@plan_route("PUT")
def set_goal(plan: ThePlan, *, goal: str) -> Resumed:
    """Resume this goal, or start it in the place of any other"""
    return Resumed.now(plan, resumed=plan.load_or_init(goal))


@plan_route("DELETE")
def drop_goal(plan: ThePlan, reason: str = "") -> Plan:
    """Drop the goal"""
    plan.drop_goal(reason)
    return Plan.now(plan)


@plan_route("POST", "/tasks")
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


@plan_route("POST", "/move")
def move_task(plan: ThePlan, *, task: TaskName, before: TaskName | None = None) -> Plan:
    """Put a task before another, or else at the end"""
    plan.move_task(task, before)
    return Plan.now(plan)


@plan_route("POST", "/cancel")
def cancel_task(plan: ThePlan, *, task: TaskName | None = None, reason: str = "") -> Plan:
    """Call off what is left of a task, by default the one at hand"""
    plan.cancel_task(task, reason=reason)
    return Plan.now(plan)


@plan_route("POST", "/replan")
def replan(
    plan: ThePlan, *, subtasks: Subtasks, task: TaskName | None = None, reason: str = ""
) -> Plan:
    """Replace what is left of a task, by default the one at hand"""
    plan.replan(_drafts(subtasks), task, reason=reason)
    return Plan.now(plan)


@plan_route("POST", "/mark")
def mark_subtask(
    plan: ThePlan, *, subtask: SubtaskName | None = None, success: bool = True, reason: str = ""
) -> Plan:
    """Say how a subtask went, by default the active one"""
    plan.mark_subtask_complete(success, reason, subtask=subtask)
    return Plan.now(plan)


@plan_route("POST", "/advance")
def advance(plan: ThePlan) -> Advanced:
    """Move to the next subtask that can start"""
    return Advanced.now(plan, advanced=plan.advance_to_next_subtask())


@plan_route("POST", "/claim")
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


@plan_route("POST", "/release")
def release(plan: ThePlan, *, subtask: SubtaskName | None = None) -> Plan:
    """Make a claimed, failed or blocked subtask pending again, by default the active one"""
    plan.release(subtask)
    return Plan.now(plan)


@plan_route("PATCH", "/probes")
def update_probes(plan: ThePlan, *, probes: Json) -> Plan:
    """Record checks of the real world. They merge with earlier ones; null removes one"""
    plan.update_probe_state(probes)
    return Plan.now(plan)


def _drafts(subtasks: Subtasks) -> list[str | Json]:
    return [each if isinstance(each, str) else asdict(each) for each in subtasks]


# Loops


class Verdict(Reply):
    level: Literal["ok", "warn", "block"]
    kind: str
    reason: str


class Loop(Reply):
    kind: str
    level: str
    description: str
    actions: list[str]
    count: int
    wasted: int
    refused: int
    ref: str


class BlockedAction(Reply):
    id: str
    name: str
    action: str
    kind: str
    description: str
    ref: str


class Loops(Reply):
    """`verdict` is the judgement after the latest message. `loops` has only the newest."""

    verdict: Verdict
    loops: list[Loop]
    blocked_actions: list[BlockedAction]
    loop_counts: dict[str, int]
    total_loops: int
    wasted_calls: int


class Thresholds(Body):
    """For every tool, or only for `tool`. What is left out or null keeps its value."""

    tool: str | None = None
    repeats: int | None = None
    rounds: int | None = None
    poll: bool | None = None
    poll_repeats: int | None = None
    ceiling: int | None = None
    strict: bool | None = None
    read_only: bool | None = None
    errors: int | None = None
    revisits: int | None = None
    failures: int | None = None


class Lifted(Reply):
    lifted: int


@loop_route("GET")
def get_loops(context: TheContext) -> Loops:
    """Get the verdict, the loops seen and the blocks in force"""
    return Loops.of(context.loops.get_loop_summary(), verdict=context.loops.verdict)


@loop_route("PATCH")
def configure_loops(conversation: TheConversation, *, body: Thresholds) -> None:
    """Set thresholds"""
    given = {field: value for field, value in asdict(body).items() if value is not None}
    conversation.loops.configure(**given)


@loop_route("POST", "/check")
def check_call(context: TheContext, *, name: str, arguments: Any = None) -> Verdict:
    """Ask whether a call may run, recording nothing"""
    return Verdict.of(context.loops.check(name, arguments))


@loop_route("POST", "/actions")
def record_action(
    context: TheContext, *, name: str, arguments: Any = None, result: Any = "", error: str = ""
) -> Verdict:
    """Record a call and its result, for callers who keep no messages"""
    context.loops.record_action(name, arguments, result, error)
    return Verdict.of(context.loops.verdict)


@loop_route("DELETE", "/blocks")
def lift_blocks(context: TheContext) -> Lifted:
    """Lift every block"""
    return Lifted(context.loops.unblock())


@loop_route("DELETE", "/blocks/{block}")
def lift_block(context: TheContext, block: Segment) -> Lifted:
    """Lift one block by its id, or those of one tool by its name"""
    if not (lifted := context.loops.unblock(block)):
        raise NotFound(f"Nothing is blocked under {block!r:.80}. It may have lifted already.")
    return Lifted(lifted)


# The workspace

Kind = Literal["artifacts", "analyses", "databases", "apis", "models"]
Fields = Annotated[Json, Meta(examples=[{"name": "chart.png", "summary": "Sales by month"}])]

# Entries may have any fields, such as a model's metrics, so only the known ones are respelled.
_TO_CAMEL = {
    each: to_camel(each) for each in ("env_var", "model_type", "python_version", "saved_path")
}
_TO_SNAKE = {camel: snake for snake, camel in _TO_CAMEL.items()}


class File(Reply):
    """`load` is a line of Python that reads it, and `state` what has become of it on the disk."""

    name: str
    path: str
    type: str
    size: int | None
    columns: list[str]
    load: str
    notes: list[str]
    sheets: list[Json]
    state: str


class Workspace(Reply):
    """`text` is what a model is shown."""

    text: str
    sandbox: Json
    files: list[File]
    artifacts: list[Json]
    analyses: list[Json]
    databases: list[Json]
    apis: list[Json]
    models: list[Json]
    wrong_path_errors: int
    recovered: int


class Upload(Body):
    # The library's `source` and `path` are left out: it would read the server's own files.
    filename: str
    size: int | None = None
    type: str | None = None
    file_id: str | None = None


class Placed(Reply):
    """Where in the sandbox to copy each file."""

    paths: list[str]


class Advice(Reply):
    advice: str


@workspace_route("GET")
def get_workspace(conversation: TheConversation) -> Workspace:
    """Get all that the workspace holds"""
    workspace = conversation.workspace
    known, text = workspace.to_dict(), workspace.generate_system_context()
    known["sandbox"] = _spelled(known["sandbox"], _TO_CAMEL)
    for kind in get_args(Kind):
        known[kind] = [_spelled(entry, _TO_CAMEL) for entry in known[kind]]
    return Workspace.of(workspace.get_summary() | known, text=text)


@workspace_route("DELETE")
def reset_workspace(conversation: TheConversation) -> None:
    """Clear the workspace"""
    conversation.workspace.reset()


@workspace_route("POST", "/files")
def add_files(conversation: TheConversation, *, files: list[Upload]) -> Placed:
    """Register uploaded files by name"""
    return Placed(conversation.workspace.update_uploaded_files(map(asdict, files)))


@workspace_route("PATCH", "/sandbox")
def update_sandbox(conversation: TheConversation, *, body: Fields) -> None:
    """Describe the sandbox, with any of `folder`, `pythonVersion`, `limits` and `packages`"""
    conversation.workspace.update_sandbox(_spelled(body, _TO_SNAKE))


@workspace_route("POST", "/recovery")
def advise_on_error(conversation: TheConversation, *, error: str) -> Advice:
    """Get advice on an error's text, such as a traceback, from what is known"""
    return Advice(conversation.workspace.generate_error_recovery_context(error))


@workspace_route("POST", "/entries/{kind}")
def add_entry(conversation: TheConversation, kind: Kind, *, body: Fields) -> None:
    """Record an artifact, an analysis, a database, an API or a trained model

    Artifacts take `name`, `type`, `path`, `description`; analyses `type`, `summary`; databases
    `name`, `type`, `connection`, `tables`, `envVar`; APIs `service`, `endpoint`, `usage`, `envVar`;
    models `modelType`, `features`, `savedPath` and any metrics.
    """
    workspace = conversation.workspace
    methods = {
        "artifacts": workspace.add_generated_artifact,
        "analyses": workspace.record_analysis,
        "databases": workspace.add_database_connection,
        "apis": workspace.add_api_credential,
        "models": workspace.record_model_training,
    }
    methods[kind](_spelled(body, _TO_SNAKE))


def _spelled(fields: Json, spellings: dict[str, str]) -> Json:
    return {spellings.get(name, name): value for name, value in fields.items()}
