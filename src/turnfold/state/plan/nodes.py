"""Goal, Task and Subtask as users hold them.

One that a user makes is plain data. Once it is added to a plan it is attached: it reads its
fields from the log, so it is always current, and it changes only through the plan's methods.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from turnfold.state.plan.actions import Action, actions_in
from turnfold.state.plan.events import Status
from turnfold.state.plan.guarded import GuardedList, refuse
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import SubtaskNode, TaskNode

if TYPE_CHECKING:
    from turnfold.state.plan.plan import Plan

T = TypeVar("T")
_MARK = "mark_subtask_complete(), advance_to_next_subtask() or release()"


@dataclass(frozen=True, slots=True)
class Link:
    plan: "Plan"
    goal: int
    number: int = 0

    def subtask(self, standing: Standing) -> SubtaskNode:
        return standing.tree.subtasks[self.number]

    def task(self, standing: Standing) -> TaskNode:
        return standing.tree.tasks[self.number]


class _Field(Generic[T]):
    """`default` is what an unattached node has, unless the field is one that it was given."""

    def __init__(self, read: Callable[[Standing, Link], T], remedy: str, default: Any = "") -> None:
        self._read, self._remedy, self._default = read, remedy, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._what = name, f"{owner.__name__}.{name}"

    def __get__(self, node: "Node | None", owner: type) -> T:
        if node is None:
            return cast(T, self)
        if (link := node._link) is None:
            return cast(T, node._given.get(self._name, copy.copy(self._default)))
        with link.plan._log.reading():
            return self._read(Standing(link.plan._log, link.goal), link)

    def __set__(self, node: "Node", value: T) -> None:
        if node._link is None and self._name in node._given:
            node._given[self._name] = value
        # `tasks += [...]` has already been recorded when it comes to assign the list back.
        elif not (isinstance(value, GuardedList) and value == self.__get__(node, type(node))):
            refuse(self._what, self._remedy)

    def __delete__(self, node: "Node") -> None:
        refuse(self._what, self._remedy)


class Node:
    __slots__ = ("_given", "_link")
    _shown: ClassVar[tuple[str, ...]] = ("description", "status")

    def __init__(self, **given: Any) -> None:
        self._given = given
        self._link: Link | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node) or type(other) is not type(self):
            return NotImplemented
        if self._link and other._link:
            return self._identity() == other._identity()
        return self._link is other._link and self._given == other._given

    def __hash__(self) -> int:
        return hash(str(getattr(self, "description", "")).strip())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy or a pickle is unattached, and holds the fields as they now stand."""
        names = (name for name, each in vars(type(self)).items() if isinstance(each, _Field))
        given = {name: getattr(self, name) for name in names} if self._link else dict(self._given)
        return None, {"_given": given, "_link": None}

    def _identity(self) -> tuple[str, int]:
        link = cast(Link, self._link)
        return link.plan._log.ref(link.goal), link.number

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        return f"{type(self).__name__}({fields})"


N = TypeVar("N", bound=Node)


def attached(kind: type[N], link: Link) -> N:
    node = kind.__new__(kind)
    node._given, node._link = {}, link
    return node


def listed(items: Any) -> list[Any]:
    """A list of them, where one may stand alone. What is neither is refused when it is added."""
    if isinstance(items, str | Mapping | Node):
        return [items]
    return list(items) if isinstance(items, Iterable) else [] if items is None else [items]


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

    id = _Field[str](lambda s, link: link.subtask(s).id, "replan()")
    description = _Field[str](lambda s, link: link.subtask(s).description, "replan()")
    depends_on = _Field[list[Any]](_dependencies, "replan()")
    status = _Field[Status](lambda s, link: s.status(link.subtask(s)), _MARK)
    attempts = _Field[int](lambda s, link: link.subtask(s).attempts, _MARK, 0)
    failure_reason = _Field[str](lambda s, link: s.reason(link.subtask(s).failure), _MARK)
    outcome = _Field[str](lambda s, link: s.reason(link.subtask(s).outcome), _MARK)
    worker = _Field[str](lambda s, link: worker_of(link.subtask(s)), "claim() or release()")
    actions = _Field[list[Action]](_actions, "record_action()", [])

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
        if (link := self._link) is None:
            return None
        with link.plan._log.reading():
            number = link.subtask(Standing(link.plan._log, link.goal)).task
        return attached(Task, Link(link.plan, link.goal, number))


Subtasks = Iterable[Subtask | str | Mapping[str, Any]]


def worker_of(node: SubtaskNode) -> str:
    return node.claim.worker or node.claim.context if node.claim else ""


def _subtasks(standing: Standing, link: Link) -> list[Subtask]:
    def add(new: list[Subtask]) -> list[Subtask]:
        task = attached(Task, link)
        link.plan._add_subtasks(task, new)
        return task.subtasks

    numbers = link.task(standing).subtasks
    nodes = (attached(Subtask, Link(link.plan, link.goal, number)) for number in numbers)
    return GuardedList(nodes, "Task.subtasks", "subtasks.append() or replan()", add)


class Task(Node):
    """A part of the goal. Its status follows from those of its subtasks."""

    __slots__ = ()

    description = _Field[str](lambda s, link: link.task(s).description, "add_task()")
    subtasks = _Field[list[Subtask]](_subtasks, "subtasks.append() or replan()")
    status = _Field[Status](lambda s, link: s.task_status(link.task(s)), _MARK, "pending")
    failure_reason = _Field[str](lambda s, link: s.reason(link.task(s).failure), _MARK)
    outcome = _Field[str](lambda s, link: s.task_outcome(link.task(s)), _MARK)
    replans = _Field[int](lambda s, link: link.task(s).replans, "replan()", 0)

    def __init__(self, description: str, subtasks: Subtasks = ()) -> None:
        super().__init__(description=description, subtasks=listed(subtasks))


def _tasks(standing: Standing, link: Link) -> list[Task]:
    def add(new: list[Task]) -> list[Task]:
        with link.plan._log.writing():
            link.plan._require_current(link)
            link.plan._add_tasks(new)
        return attached(Goal, link).tasks

    nodes = (attached(Task, Link(link.plan, link.goal, t.number)) for t in standing.tree.tasks)
    return GuardedList(nodes, "Goal.tasks", "add_task() or replan()", add)


class Goal(Node):
    __slots__ = ()

    description = _Field[str](lambda s, link: s.goal, "load_or_init()")
    tasks = _Field[list[Task]](_tasks, "add_task() or replan()")
    status = _Field[Status](lambda s, link: s.goal_status(), _MARK, "pending")

    def __init__(self, description: str, tasks: Iterable[Task] = ()) -> None:
        super().__init__(description=description, tasks=listed(tasks))
