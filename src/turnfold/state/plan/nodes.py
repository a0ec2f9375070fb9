"""Goal, Task and Subtask as users hold them. `attaching` says how they come to follow the log."""

from collections.abc import Iterable, Mapping
from typing import Any

from turnfold.state.plan.actions import Action, actions_in
from turnfold.state.plan.attaching import Field, Link, Node, attached
from turnfold.state.plan.events import Status
from turnfold.state.plan.guarded import GuardedList
from turnfold.state.plan.standing import Standing

_MARK = "mark_subtask_complete(), advance_to_next_subtask() or release()"


def listed(items: Any) -> list[Any]:
    """A list of them, where one may stand alone. What is neither is refused when it is added."""
    if items is None:
        return []
    if isinstance(items, Iterable) and not isinstance(items, str | Mapping):
        return list(items)
    return [items]


def _dependencies(standing: Standing, link: Link) -> list[Any]:
    ids = (standing.tree.subtasks[number].id for number in link.subtask(standing).depends_on)
    return GuardedList(ids, "Subtask.depends_on", "replan()")


def _actions(standing: Standing, link: Link) -> list[Action]:
    stints = link.subtask(standing).stints
    actions = (action for stint in stints for _, action in actions_in(standing.log, stint))
    return GuardedList(actions, "Subtask.actions", "record_action()")


class Subtask(Node):
    """One piece of work. `depends_on` names others: by object, by id or by description."""

    __slots__ = ()
    _shown = ("id", "description", "status")

    id = Field[str](lambda s, link: link.subtask(s).id, "replan()")
    description = Field[str](lambda s, link: link.subtask(s).description, "replan()")
    depends_on = Field[list[Any]](_dependencies, "replan()")
    status = Field[Status](lambda s, link: s.status(link.subtask(s)), _MARK)
    attempts = Field[int](lambda s, link: link.subtask(s).attempts, _MARK, 0)
    failure_reason = Field[str](lambda s, link: s.reason(link.subtask(s).failure), _MARK)
    outcome = Field[str](lambda s, link: s.reason(link.subtask(s).outcome), _MARK)
    worker = Field[str](lambda s, link: link.subtask(s).worker, "claim() or release()")
    actions = Field[list[Action]](_actions, "record_action()", [])

    def __init__(
        self,
        description: str,
        *,
        depends_on: "Iterable[Subtask | str] | Subtask | str" = (),
        id: str = "",
        status: Status = "pending",
    ) -> None:
        needs = listed(depends_on)
        super().__init__(description=description, depends_on=needs, id=id, status=status)

    @property
    def task(self) -> "Task | None":
        if self._link is None:
            return None
        return self._link.read(lambda s, link: attached(Task, link.to(link.subtask(s).task)))


Subtasks = Iterable[Subtask | str | Mapping[str, Any]]


def _subtasks(standing: Standing, link: Link) -> list[Subtask]:
    def add(new: list[Subtask]) -> list[Subtask]:
        link.builder.add_subtasks(link, new)
        return link.read(_subtasks)

    numbers = link.task(standing).subtasks
    nodes = (attached(Subtask, link.to(number)) for number in numbers)
    return GuardedList(nodes, "Task.subtasks", "subtasks.append() or replan()", add)


class Task(Node):
    """A part of the goal. Its status follows from those of its subtasks."""

    __slots__ = ()

    description = Field[str](lambda s, link: link.task(s).description, "add_task()")
    subtasks = Field[list[Subtask]](_subtasks, "subtasks.append() or replan()")
    status = Field[Status](lambda s, link: s.task_status(link.task(s)), _MARK, "pending")
    failure_reason = Field[str](lambda s, link: s.reason(link.task(s).failure), _MARK)
    outcome = Field[str](lambda s, link: s.task_outcome(link.task(s)), _MARK)
    replans = Field[int](lambda s, link: link.task(s).replans, "replan()", 0)

    def __init__(self, description: str, subtasks: Subtasks = ()) -> None:
        super().__init__(description=description, subtasks=listed(subtasks))


def _tasks(standing: Standing, link: Link) -> list[Task]:
    def add(new: list[Task]) -> list[Task]:
        link.builder.add_tasks(link, new)
        return link.read(_tasks)

    nodes = (attached(Task, link.to(task.number)) for task in standing.tree.tasks)
    return GuardedList(nodes, "Goal.tasks", "add_task() or replan()", add)


class Goal(Node):
    __slots__ = ()

    description = Field[str](lambda s, link: s.goal, "load_or_init()")
    tasks = Field[list[Task]](_tasks, "add_task() or replan()")
    status = Field[Status](lambda s, link: s.goal_status(), _MARK, "pending")

    def __init__(self, description: str, tasks: Iterable[Task] = ()) -> None:
        super().__init__(description=description, tasks=listed(tasks))
