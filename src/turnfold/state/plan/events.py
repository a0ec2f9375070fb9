"""Changes to the plan. Tasks and subtasks go by their number within the goal, from 0."""

from typing import Literal

from msgspec import Struct

from turnfold.events.log import Event
from turnfold.messages import Json

Status = Literal["pending", "in_progress", "completed", "failed", "blocked"]


class GoalSet(Event, frozen=True, tag="plan.goal_set"):
    description: str


class TaskAdded(Event, frozen=True, tag="plan.task_added"):
    description: str


class Draft(Struct, frozen=True, omit_defaults=True):
    id: str
    description: str
    depends_on: tuple[int, ...] = ()
    status: Status = "pending"


class SubtasksAdded(Event, frozen=True, tag="plan.subtasks_added"):
    task: int
    subtasks: tuple[Draft, ...]


class Replanned(Event, frozen=True, tag="plan.replanned"):
    """Whatever depended on a dropped subtask now depends on all the new ones."""

    task: int
    subtasks: tuple[Draft, ...]
    dropped: tuple[int, ...]
    reason: str = ""


Hold = Literal["first", "offered", "advanced", "claimed"]
"""How a context came to a subtask. One that is only "first" in the plan, or "offered" after a
change, is free for others to claim until the context calls a tool."""


class Started(Event, frozen=True, tag="plan.started"):
    context: str
    subtask: int
    how: Hold
    worker: str = ""
    lease: float = 0.0
    takes_over: bool = False


class Left(Event, frozen=True, tag="plan.left"):
    """The context is through with its subtask, and has no other to go to."""

    context: str


class Marked(Event, frozen=True, tag="plan.marked"):
    subtask: int
    status: Status
    reason: str = ""


class Released(Event, frozen=True, tag="plan.released"):
    subtask: int


class Probed(Event, frozen=True, tag="plan.probed"):
    """A value of None removes its probe."""

    values: Json
